//! A long trace: memory stays flat, and every kernel is accounted for.

use anyhow::{Context, Result, ensure};
use gpuprof::trace::{Kinds, Tracer};

use crate::gpu::Gpu;

const ROUNDS: usize = 1000;
/// Each round launches this many kernels one by one, and as many again in graphs.
const SINGLES: usize = 5000;
const GRAPH: usize = 100;
const MAX_GROWTH_MIB: u64 = 32;

fn resident_mib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(kib.context("no VmRSS")?.parse::<u64>()? / 1024)
}

pub fn soak() -> Result<()> {
    let gpu = Gpu::new()?;
    let graph = gpu.graph(GRAPH)?;
    // With kernels alone, every lost record is a kernel.
    let recording = Tracer::new().kinds(Kinds::KERNELS).summary_only().start()?;
    let mut settled = 0;
    for round in 0..ROUNDS {
        (0..SINGLES / GRAPH).try_for_each(|_| graph.launch())?;
        gpu.run(SINGLES)?;
        if round == ROUNDS / 10 {
            settled = resident_mib()?;
        }
    }
    let last = resident_mib()?;
    let trace = recording.finish()?;
    let summary = trace.summary();
    let launched = (2 * SINGLES * ROUNDS) as u64;
    let delivered = summary.kernel("idle").map_or(0, |row| row.count);
    let lost = summary.losses.dropped + summary.losses.unfinished;
    let figures = format!(
        "{delivered} of {launched} kernels delivered, {lost} counted as lost; {settled} MiB, then {last} MiB"
    );
    ensure!(delivered > 0 && delivered + lost == launched && last <= settled + MAX_GROWTH_MIB, "{figures}");
    println!("{figures}");
    Ok(())
}
