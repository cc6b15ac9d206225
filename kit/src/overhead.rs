//! What a launch costs the host, before, during and after a trace, and what `gpuprof run` adds to a start.

use std::time::Instant;

use anyhow::Result;
use gpuprof::trace::Tracer;

use crate::gpu::Gpu;
use crate::raw::Raw;
use crate::steps::{argument, judge_timing, seconds, stdout};

const STATES: [&str; 5] = ["untraced", "bare", "traced", "stopped", "detached"];
const ROUNDS: usize = 5;
const BATCHES: usize = 200;
/// Fewer than the driver queues, so that the host never waits for the GPU.
const LAUNCHES: usize = 500;

/// Prints the nanoseconds that a launch takes, in the median batch, in one of [`STATES`].
pub fn time_launches() -> Result<()> {
    let (gpu, state) = (Gpu::new()?, argument()?);
    gpu.run(LAUNCHES)?;
    let recording = (state == "traced").then(|| Tracer::new().summary_only().start()).transpose()?;
    if state == "bare" {
        Raw::load()?.trace(false)?;
    }
    if state == "stopped" || state == "detached" {
        let (launched, trace) = gpuprof::trace(|| gpu.run(LAUNCHES));
        launched.and(trace.map_err(Into::into))?;
    }
    if state == "detached" {
        // SAFETY: no other thread uses CUDA, and the GPU is idle.
        unsafe { gpuprof::trace::detach() }?;
    }
    let mut batches = Vec::new();
    for _ in 0..BATCHES {
        let start = Instant::now();
        gpu.launch(LAUNCHES)?;
        batches.push(start.elapsed());
        gpu.stream.synchronize()?;
    }
    recording.map(|recording| recording.finish()).transpose()?;
    batches.sort();
    println!("{}", batches[BATCHES / 2].as_nanos() as f64 / LAUNCHES as f64);
    Ok(())
}

/// CUPTI leaves its mark on a process, so each state has a process of its own in each round.
pub fn launch_cost() -> Result<()> {
    let mut best = [f64::MAX; STATES.len()];
    for _ in 0..ROUNDS {
        for (best, state) in best.iter_mut().zip(STATES) {
            *best = best.min(stdout(sim::role("time-launches").arg(state))?.trim().parse()?);
        }
    }
    let [untraced, bare, traced, stopped, detached] = best;
    judge_timing(
        traced <= 1.1 * bare && detached <= 1.01 * untraced,
        &format!(
            "traced {:.2}x a bare client; against {untraced:.0} ns untraced, {:.2}x traced, {:.3}x stopped, {:.3}x detached",
            traced / bare,
            traced / untraced,
            stopped / untraced,
            detached / untraced,
        ),
    )
}

/// The shortest of programs. With an argument, a bare client traces it.
pub fn one_kernel() -> Result<()> {
    let raw = argument().ok().map(|_| Raw::load()).transpose()?;
    raw.map(|raw| raw.trace(false)).transpose()?;
    Gpu::new()?.run(1)?;
    raw.map(Raw::flush).transpose().map(drop)
}

pub fn start_up() -> Result<()> {
    let (mut bare, mut ours) = (f64::MAX, f64::MAX);
    for _ in 0..ROUNDS {
        let mut program = sim::role("one-kernel");
        ours = ours.min(seconds(
            sim::cli().args(["run", "--"]).arg(program.get_program()).args(program.get_args()),
        )?);
        bare = bare.min(seconds(program.arg("bare"))?);
    }
    let added = 1e3 * (ours - bare);
    judge_timing(
        added < 100.0,
        &format!("`gpuprof run` adds {added:.0} ms to a bare client's {:.0} ms", 1e3 * bare),
    )
}
