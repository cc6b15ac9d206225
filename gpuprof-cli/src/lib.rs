//! The `gpuprof` command: diagnose, monitor and profile NVIDIA GPUs.

mod dmon;
mod doctor;
mod metrics;
mod run;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use anstyle::AnsiColor;
use clap::{Parser, Subcommand};
use gpuprof::Error;

/// Diagnose, monitor and profile NVIDIA GPUs.
#[derive(Debug, Parser)]
#[command(name = "gpuprof", version)]
#[command(after_help = "Exit status: 0 fine, 1 other failure, 2 usage, 3 permission, 4 conflict.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Try tracing, counters and DCP fields, and say why any of them does not work.
    Doctor(doctor::Args),
    /// Print DCGM fields at an interval, as `dcgmi dmon` does.
    Dmon(dmon::Args),
    /// List a GPU's hardware metrics, or count the passes that a set of them takes.
    Metrics(metrics::Args),
    /// Trace a CUDA program, or collect its kernels' counters, without changing it.
    Run(run::Args),
    /// Summarise or convert a .gpuprof journal.
    Report(run::report::Args),
}

/// Runs the command that this process's arguments name, and returns its exit status.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Doctor(args) => doctor::run(args),
        Command::Dmon(args) => dmon::run(args),
        Command::Metrics(args) => metrics::run(args),
        Command::Run(args) => run::run(args),
        Command::Report(args) => run::report::run(args),
    };
    match outcome {
        Ok(status) => status,
        // The reader has seen enough, as in `gpuprof metrics | head`.
        Err(Error::Io { source, .. }) if source.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            let style = AnsiColor::Red.on_default().bold();
            let _ = writeln!(anstream::stderr(), "{style}error:{style:#} {error}");
            ExitCode::from(error.exit_status())
        }
    }
}

/// The error for a failed write to standard output.
fn stdout_error(source: std::io::Error) -> Error {
    Error::Io { path: "standard output".into(), source }
}

/// Seconds, or a number with a unit.
fn time(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let text = text.trim().to_ascii_lowercase();
    let time = match text.parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Ok(_) => Err("give a time above 0".to_owned()),
        Err(_) => humantime::parse_duration(&text).map_err(|error| error.to_string()),
    };
    time.and_then(|time| if time <= YEAR { Ok(time) } else { Err("the most is a year".to_owned()) })
}
