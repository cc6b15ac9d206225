//! `gpuprof doctor`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use gpuprof::Error;
use gpuprof::diagnosis::Snapshot;
use gpuprof::doctor::{self, Doctor, Report};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the checks and findings as JSON.
    #[arg(long)]
    json: bool,
    /// Also write the facts to FILE, for a bug report or an administrator.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Diagnose the facts in FILE, and try nothing here.
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Give up after this long, such as 10 or 500ms. A cold driver with many GPUs can need more.
    #[arg(long, value_name = "TIME", default_value = "2", value_parser = timeout, conflicts_with = "from")]
    timeout: Duration,
    /// Makes this process one of the doctor's children.
    #[arg(long, hide = true)]
    probe: Option<String>,
}

fn timeout(text: &str) -> Result<Duration, String> {
    Some(crate::time(text)?).filter(|time| !time.is_zero()).ok_or("give a time above 0".into())
}

pub fn run(args: Args) -> gpuprof::Result<ExitCode> {
    if let Some(probe) = &args.probe {
        doctor::serve(probe);
    }
    let report = match &args.from {
        Some(path) => Report::from(Snapshot::load(path)?),
        None => {
            let program = std::env::current_exe()
                .map_err(|source| Error::Io { path: "/proc/self/exe".into(), source })?;
            Doctor::new().timeout(args.timeout).in_children(program, ["doctor", "--probe"]).run()
        }
    };
    // The report is worth printing even where the file cannot be written, and the reverse.
    let saved = args.save.map_or(Ok(()), |path| report.snapshot().save(path));
    let mut out = anstream::stdout().lock();
    let printed = match args.json {
        true => {
            serde_json::to_writer_pretty(&mut out, &report).map_err(Into::into).and_then(|()| writeln!(out))
        }
        false => write!(out, "{}", report.coloured()),
    };
    saved?;
    match printed {
        // A reader that stops early, as `head` does, does not make the host healthy.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(crate::stdout_error(error)),
        _ => Ok(ExitCode::from(report.exit_status())),
    }
}
