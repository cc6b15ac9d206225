//! `gpuprof run`: profiles a program that knows nothing of gpuprof.
//!
//! The driver injects this binary into each CUDA process of the command, where [`injected`] writes to a [`spool`]. When
//! they have all ended, [`results`] turns that into the summary and the files.

mod injected;
mod output;
mod progress;
mod rank;
pub mod report;
mod results;
mod spool;
mod supervise;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};

use gpuprof::{Callbacks, Counters, Error, Result};
use output::Output;
use rank::Rank;
use serde::{Deserialize, Serialize};

/// Carries the [`Settings`] to the command's processes.
const SETTINGS: &str = "GPUPROF_RUN";
const INJECTION: &str = "CUDA_INJECTION64_PATH";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Save the trace as .json, .json.gz or .pftrace; or with --metrics, the counters as .csv
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace files that exist
    #[arg(short, long, requires = "output")]
    force: bool,
    #[command(flatten)]
    counters: CounterArgs,
    /// Start this long after the command does, such as 30 or 500ms
    #[arg(long, value_name = "TIME", value_parser = crate::time)]
    delay: Option<Duration>,
    /// Stop after this long, and let the command run on
    #[arg(long, value_name = "TIME", value_parser = crate::time)]
    duration: Option<Duration>,
    /// The library to inject, in place of this binary
    #[arg(long, value_name = "FILE")]
    inject: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Debug, clap::Args, Serialize, Deserialize)]
struct CounterArgs {
    /// Collect these metrics or presets for each kernel, instead of tracing
    #[arg(long, value_name = "A,B")]
    metrics: Vec<String>,
    /// Only for kernels whose name matches; `*` stands for any text and `|` separates alternatives
    #[arg(long, value_name = "PATTERN", requires = "metrics")]
    kernel: Option<String>,
    /// Pass over the first N of those launches, in each process
    #[arg(long, value_name = "N", requires = "metrics")]
    skip: Option<u64>,
    /// Profile at most N launches in each process [default: 10000]
    #[arg(long, value_name = "N", requires = "metrics")]
    count: Option<u64>,
}

impl CounterArgs {
    const DEFAULT_COUNT: u64 = 10_000;

    /// `None` means tracing.
    fn counters(&self) -> Option<Counters> {
        let counters = Counters::new(&self.metrics).kernels(self.kernel.as_deref().unwrap_or_default());
        let counters = counters.skip(self.skip.unwrap_or(0)).count(self.count.unwrap_or(Self::DEFAULT_COUNT));
        (!self.metrics.is_empty()).then(|| counters.limit(u64::MAX))
    }
}

/// What an injected process is to do.
#[derive(Debug, Serialize, Deserialize)]
struct Settings {
    spool: OsString,
    counters: CounterArgs,
    /// Whether a trace is saved. A summary needs fewer kinds of record.
    saves: bool,
    from: SystemTime,
    until: Option<SystemTime>,
    is_windowed: bool,
}

/// Standard output is the program's own, and a closed standard error must not end anything.
fn say(text: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn run(args: Args) -> Result<ExitCode> {
    let counters = args.counters.counters();
    let output = args.output.map(|path| Output::new(path, args.force)).transpose()?;
    if let Some(output) = &output {
        output.check(counters.is_some(), Rank::of_this_process())?;
    }
    let library = library(args.inject)?;
    let cupti = supervise::out_of_signals_way(|| check(counters))?;
    let spool = spool::create(output.as_ref().map(Output::path))?;

    let from = SystemTime::now() + args.delay.unwrap_or_default();
    let settings = Settings {
        spool: spool.path().into(),
        counters: args.counters,
        saves: output.is_some(),
        from,
        until: args.duration.map(|duration| from + duration),
        is_windowed: args.delay.or(args.duration).is_some(),
    };
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).env(INJECTION, library);
    // NVTX must reach the same copy of CUPTI that traces.
    command.env("GPUPROF_CUPTI_LIB", &cupti).env("NVTX_INJECTION64_PATH", &cupti);
    command.env(
        SETTINGS,
        serde_json::to_string(&settings).map_err(|error| Error::InvalidInput(error.to_string()))?,
    );

    let status = match supervise::run(&mut command, |pid| spool::has_process(spool.path(), pid)) {
        Ok(status) => status,
        Err(error) => {
            say(format_args!("gpuprof: cannot run {}: {error}", args.command[0].display()));
            // As a shell would.
            return Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    let presented = results::present(&settings, output.as_ref());
    if presented.inspect_err(|error| say(format_args!("gpuprof: {error}"))).unwrap_or(false) {
        drop(spool);
    } else {
        say(format_args!("gpuprof: what was recorded is kept in {}", spool.keep().display()));
    }
    Ok(supervise::pass_on(status))
}

fn library(named: Option<PathBuf>) -> Result<PathBuf> {
    let path = match named {
        Some(path) => path,
        None if cfg!(self_injecting) => "/proc/self/exe".into(),
        None => {
            return Err(Error::Incomplete(
                "this gpuprof cannot inject itself, because it was built with LTO or by a linker that cannot make it a shared \
                 library. Install it again with CARGO_PROFILE_RELEASE_LTO=off, or build a library for --inject:\n    \
                 cargo rustc --release -p gpuprof-cli --lib --crate-type cdylib"
                    .into(),
            ));
        }
    };
    path.canonicalize().map_err(|source| Error::Io { path, source })
}

/// Finds what can be known to fail before the program runs, and the libcupti for it to use.
fn check(counters: Option<Counters>) -> Result<PathBuf> {
    let cupti = gpuprof::inject::cupti_path()?;
    match counters {
        // The ranks of a job would find each other holding the counters.
        Some(counters) if Rank::of_this_process().is_some_and(|rank| rank.has_peers) => {
            drop(counters.per_kernel(|| ()).1?)
        }
        Some(counters) => drop(counters.start()?.finish()?),
        // Starting the driver can take seconds, so tracing is tried only where another tool seems to be present.
        None if std::env::var_os(INJECTION).is_some() => Callbacks::new().subscribe()?.finish()?,
        None => {}
    }
    Ok(cupti)
}
