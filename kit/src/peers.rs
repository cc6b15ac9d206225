//! gpuprof beside CUDA's events, `ncu` and `torch.profiler`, on the same work.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::sys::CUevent_flags;
use gpuprof::Counters;
use serde_json::Value;

use crate::gpu::{Gpu, example};
use crate::refusals::need_counters;
use crate::steps::{argument, attempt, judge_timing, seconds, stdout};

/// Each metric, and how far it may be from `ncu`'s value.
const TOLERANCES: [(&str, f64); 4] = [
    ("sm__ctas_launched.sum", 0.0),
    ("smsp__inst_executed.sum", 0.0),
    ("gpu__time_duration.sum", 0.05),
    ("dram__bytes_read.sum", 0.05),
];
const ONE_PASS: &str = TOLERANCES[0].0;

fn within(ours: f64, theirs: f64, tolerance: f64) -> bool {
    (ours - theirs).abs() <= tolerance * theirs
}

pub fn events() -> Result<()> {
    let gpu = Gpu::new()?;
    let event = || gpu.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
    let (by_events, trace) = gpuprof::trace(|| {
        // The first kernel keeps the stream busy, so that the events hold none of the second's launch.
        gpu.spin(Duration::from_millis(200))?;
        let start = event()?;
        gpu.spin(Duration::from_millis(20))?;
        anyhow::Ok(f64::from(start.elapsed_ms(&event()?)?) * 1e3)
    });
    trace?.save("trace.json")?;
    let durations = kernels_in("trace.json")?.remove("spin").context("the kernel was not traced")?;
    let (ours, theirs) = (durations.into_iter().fold(f64::MAX, f64::min), by_events?);
    let figures = format!("{ours:.0} us in the trace, {theirs:.0} us between events");
    ensure!(within(ours, theirs, 0.01), "{figures}");
    println!("{figures}");
    Ok(())
}

/// Does `work` bare, for `ncu` to profile, or if the role's argument names metrics, prints them as `ncu` would.
fn profiled(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let Ok(metrics) = argument() else { return work() };
    let (output, profile) = Counters::new(metrics.split(',')).per_kernel(work);
    profile?.write_csv(std::io::stdout())?;
    output
}

/// The vectors are far larger than any L2 cache, so that the bytes read do not depend on what it held.
pub fn large_kernels() -> Result<()> {
    profiled(|| {
        let mut vectors = example::Vectors::on(0, 1 << 26).map_err(|error| anyhow!(error))?;
        vectors
            .add()
            .and_then(|()| vectors.subtract())
            .and_then(|()| vectors.verify(2))
            .map_err(|error| anyhow!(error))
    })
}

pub fn small_kernels() -> Result<()> {
    profiled(|| Gpu::new()?.run(1000))
}

fn ncu(role: &str, metrics: &str) -> Command {
    let (mut ncu, role) = (Command::new("ncu"), sim::role(role));
    ncu.args("--csv --print-units base --clock-control none --cache-control none --metrics".split(' '));
    ncu.arg(metrics).arg(role.get_program()).args(role.get_args());
    ncu
}

/// The values in the output of `ncu --csv`, by launch and metric.
fn values(output: &str) -> Result<BTreeMap<(String, String), f64>> {
    let table: Vec<_> = output.lines().filter(|line| !line.starts_with("==")).collect();
    let mut values = BTreeMap::new();
    for row in csv::Reader::from_reader(table.join("\n").as_bytes()).deserialize() {
        let mut row: BTreeMap<String, String> = row?;
        let mut column = |name| row.remove(name).with_context(|| format!("no column {name}"));
        values.insert(
            (column("ID")?, column("Metric Name")?),
            column("Metric Value")?.replace(',', "").parse()?,
        );
    }
    Ok(values)
}

pub fn ncu_values() -> Result<()> {
    need_counters()?;
    let metrics = TOLERANCES.map(|(metric, _)| metric).join(",");
    let ours = values(&stdout(sim::role("large-kernels").arg(&metrics))?)?;
    ensure!(ours.len() == 2 * TOLERANCES.len(), "gpuprof gave {ours:?}");
    let theirs = values(&stdout(&mut ncu("large-kernels", &metrics))?)?;
    ensure!(ours.keys().eq(theirs.keys()), "ncu gave {theirs:?}");
    for (((launch, metric), ours), theirs) in ours.iter().zip(theirs.into_values()) {
        let tolerance = BTreeMap::from(TOLERANCES)[metric.as_str()];
        ensure!(
            within(*ours, theirs, tolerance),
            "{metric} of launch {launch} is {ours}, and {theirs} in ncu"
        );
    }
    println!("counts are equal; times and bytes are within 5%");
    Ok(())
}

pub fn ncu_speed() -> Result<()> {
    need_counters()?;
    let ours = seconds(sim::role("small-kernels").arg(ONE_PASS))?;
    let theirs = seconds(&mut ncu("small-kernels", ONE_PASS))?;
    judge_timing(ours <= theirs / 2.0, &format!("1,000 kernels take {ours:.2} s, and {theirs:.2} s in ncu"))
}

/// The microseconds of each kernel in a Chrome trace, by name.
pub fn kernels_in(path: &str) -> Result<BTreeMap<String, Vec<f64>>> {
    let trace: Value =
        serde_json::from_slice(&fs::read(path).with_context(|| format!("cannot read {path}"))?)?;
    let mut kernels = BTreeMap::<_, Vec<_>>::new();
    for event in
        trace["traceEvents"].as_array().into_iter().flatten().filter(|event| event["cat"] == "kernel")
    {
        let (name, duration) =
            event["name"].as_str().zip(event["dur"].as_f64()).context("a malformed kernel")?;
        kernels.entry(name.to_owned()).or_default().push(duration);
    }
    Ok(kernels)
}

#[derive(Clone, Copy)]
enum Tracer {
    None,
    Gpuprof,
    Torch,
}

/// Runs `model.py`. A tracer saves to `trace`.
fn model(shape: &str, tracer: Tracer, trace: &str) -> Command {
    let mut command = match tracer {
        Tracer::Gpuprof => sim::cli(),
        Tracer::None | Tracer::Torch => Command::new("python3"),
    };
    match tracer {
        Tracer::None => command.args(["model.py", shape]),
        Tracer::Gpuprof => command.args(["run", "-o", trace, "--", "python3", "model.py", shape]),
        Tracer::Torch => command.args(["model.py", shape, trace]),
    };
    command
}

fn need_torch() -> Result<()> {
    let check = "import torch; assert torch.cuda.is_available()";
    if sim::simulated() || !attempt(Command::new("python3").args(["-c", check]))?.status.success() {
        sim::ignore("python3 has no PyTorch that can use this GPU");
    }
    Ok(fs::write("model.py", include_str!("model.py"))?)
}

pub fn torch_kernels() -> Result<()> {
    need_torch()?;
    stdout(&mut model("gpu-bound", Tracer::Gpuprof, "ours.json"))?;
    stdout(&mut model("gpu-bound", Tracer::Torch, "theirs.json"))?;
    let [ours, theirs] = [kernels_in("ours.json")?, kernels_in("theirs.json")?];
    // The two demanglers spell template arguments differently, so only what comes before them is compared.
    let counts = |kernels: &BTreeMap<String, Vec<f64>>| {
        let mut counts = BTreeMap::<String, usize>::new();
        for (name, times) in kernels {
            *counts.entry(name.split(['<', '(']).next().unwrap_or(name).to_owned()).or_default() +=
                times.len();
        }
        counts
    };
    ensure!(
        !ours.is_empty() && counts(&ours) == counts(&theirs),
        "{:?} against {:?}",
        counts(&ours),
        counts(&theirs)
    );
    let [ours, theirs] = [ours, theirs].map(|kernels| kernels.values().flatten().sum::<f64>());
    let figures = format!("the same kernels, for {ours:.0} us here and {theirs:.0} us in torch.profiler");
    ensure!(within(ours, theirs, 0.03), "{figures}");
    println!("{figures}");
    Ok(())
}

pub fn torch_speed() -> Result<()> {
    need_torch()?;
    let traces = tempfile::tempdir()?;
    let (mut whole, mut steps) = ([f64::MAX; 3], [f64::MAX; 2]);
    for round in 0..2 {
        for (index, tracer) in [Tracer::None, Tracer::Gpuprof, Tracer::Torch].into_iter().enumerate() {
            let trace = |shape| format!("{}/{shape}-{round}-{index}.json", traces.path().display());
            whole[index] = whole[index].min(seconds(&mut model("launch-bound", tracer, &trace("launch")))?);
            if let Some(least) = steps.get_mut(index) {
                let printed = stdout(&mut model("gpu-bound", tracer, &trace("gpu")))?;
                *least = least.min(printed.lines().next().unwrap_or_default().parse()?);
            }
        }
    }
    let (ours, theirs, slowdown) =
        (whole[1] - whole[0], whole[2] - whole[0], 100.0 * (steps[1] / steps[0] - 1.0));
    judge_timing(
        ours <= theirs / 3.0 && slowdown < 0.5,
        &format!(
            "launch-bound: adds {ours:.2} s, and torch.profiler {theirs:.2} s; GPU-bound: {slowdown:.2}% slower"
        ),
    )
}

#[test]
fn reads_ncus_table() -> Result<()> {
    let output = "==PROF== Connected\n\"ID\",\"Kernel Name\",\"Metric Name\",\"Metric Unit\",\"Metric Value\"\n\
                  \"0\",\"f(int, int)\",\"dram__bytes_read.sum\",\"byte\",\"1,024\"\n";
    assert_eq!(values(output)?, BTreeMap::from([(("0".into(), "dram__bytes_read.sum".into()), 1024.0)]));
    Ok(())
}
