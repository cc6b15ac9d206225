//! Collects hardware counters for each kernel that a closure launches.
//!
//! Usage: `callback_profiling [METRIC...]`. A metric may also be a preset, such as `speed-of-light`.

mod common;

use std::process::ExitCode;

use gpuprof::Counters;

const DEFAULT_METRICS: [&str; 3] =
    ["sm__ctas_launched.sum", "smsp__inst_executed.sum", "gpu__time_duration.sum"];

fn add_and_subtract() -> common::Result<()> {
    let mut vectors = common::Vectors::new()?;
    vectors.add()?;
    vectors.verify(4)?;
    vectors.subtract()?;
    vectors.verify(2)
}

fn main() -> ExitCode {
    let metrics: Vec<String> = std::env::args().skip(1).collect();
    let counters = if metrics.is_empty() { Counters::new(DEFAULT_METRICS) } else { Counters::new(metrics) };

    match counters.per_kernel(add_and_subtract) {
        (Ok(()), Ok(profile)) => {
            println!("{profile}");
            ExitCode::SUCCESS
        }
        (_, Err(error)) => {
            eprintln!("callback_profiling: {error}");
            ExitCode::from(error.exit_status())
        }
        (Err(error), _) => {
            eprintln!("callback_profiling: {error}");
            ExitCode::FAILURE
        }
    }
}
