//! The program behind the GPU kit's `run` script: it runs each step in a process of its own, and reports.

mod benchmarks;
mod dcp;
mod gpu;
mod overhead;
mod peers;
mod probes;
mod raw;
mod refusals;
mod report;
mod soak;
mod steps;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Checks gpuprof on this node's GPU. It changes nothing on the node.
#[derive(Parser)]
#[command(name = "run", bin_name = "run")]
struct Args {
    /// Where to leave report.txt and results.tar.gz
    #[arg(default_value = "gpu-kit-results")]
    out_dir: PathBuf,
    /// Runs only this step; may be repeated
    #[arg(long, value_name = "NAME")]
    step: Vec<String>,
    /// Lists the steps
    #[arg(long)]
    list: bool,
}

fn main() -> Result<ExitCode> {
    if sim::in_role() {
        return Ok(sim::main(steps::roles()));
    }
    let args = Args::parse();
    let mut steps = steps::all()?;
    if args.list {
        steps.iter().for_each(|step| println!("{}", step.name));
        return Ok(ExitCode::SUCCESS);
    }
    for name in &args.step {
        let known = steps.iter().find(|step| step.name.eq_ignore_ascii_case(name));
        known.with_context(|| format!("there is no step {name}; `run --list` shows them"))?;
    }
    steps.retain(|step| {
        args.step.is_empty() || args.step.iter().any(|name| step.name.eq_ignore_ascii_case(name))
    });
    report::run(steps, &args.out_dir)
}
