//! Questions about NVIDIA's libraries that only a GPU can answer, and raw data for tests to use without one.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaContext;
use sim::Holder;

use crate::dcp::{HOPPER, dmon, highest};
use crate::gpu::Gpu;
use crate::raw::{METRIC, Profiler, Raw};
use crate::refusals::need_counters;
use crate::steps::{attempt, logged};

/// A refusal is as good an answer as a success.
fn answer(attempt: Result<String>) -> Result<()> {
    println!("{}", attempt.unwrap_or_else(|error| format!("no: {error:#}")));
    Ok(())
}

pub fn watch_beside_counters() -> Result<()> {
    if Gpu::new()?.architecture()? < HOPPER {
        sim::ignore("not testable: it needs a GPU with GPM");
    }
    need_counters()?;
    let mut answers = Vec::new();
    for route in ["--nvml", "--embedded"] {
        let mut watch = dmon(&[route], 10);
        let watching = watch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        thread::sleep(Duration::from_millis(1500));
        let counters =
            attempt(sim::example("callback_profiling").env("GPUPROF_CALL_LOG", "calls.log"))?.status;
        let blanks =
            String::from_utf8(logged(&watch, watching.wait_with_output()?).stdout)?.matches("N/A").count();

        let holder = Holder::start(&mut sim::role("hold-counters"))?;
        let value = highest(&String::from_utf8(attempt(&mut dmon(&[route], 2))?.stdout)?);
        holder.release()?;
        let late = if value.is_some() { "reads" } else { "reads nothing" };
        answers.push(format!("{route}: counters after a watch end with {counters}, leaving {blanks} blanks; a watch after counters {late}"));
    }
    println!("{}", answers.join(". "));
    Ok(())
}

pub fn unsubscribe_waits() -> Result<()> {
    const INSIDE: u8 = 1;
    const LEFT: u8 = 2;
    static CALLBACK: AtomicU8 = AtomicU8::new(0);
    let (gpu, raw) = (Gpu::new()?, Raw::load()?);
    let subscriber = raw.subscribe(Some(|| {
        CALLBACK.store(INSIDE, Ordering::SeqCst);
        thread::sleep(Duration::from_secs(1));
        CALLBACK.store(LEFT, Ordering::SeqCst);
    }))?;
    let launcher = thread::spawn(move || gpu.run(1));
    while CALLBACK.load(Ordering::SeqCst) == 0 && !launcher.is_finished() {
        thread::yield_now();
    }
    ensure!(CALLBACK.load(Ordering::SeqCst) == INSIDE, "the callback was not caught running");
    raw.unsubscribe(subscriber)?;
    let waited = CALLBACK.load(Ordering::SeqCst) == LEFT;
    launcher.join().expect("the launcher does not panic")?;
    answer(Ok(if waited { "yes" } else { "no: it returned while a callback ran" }.into()))
}

pub fn trace_after_finalize() -> Result<()> {
    let (gpu, raw) = (Gpu::new()?, Raw::load()?);
    let graph = gpu.graph(2)?;
    let traced_kernels = || {
        raw.subscribe(None)?;
        raw.trace(true)?;
        graph.launch()?;
        gpu.run(1)?;
        anyhow::Ok(raw.flush()?.1)
    };
    ensure!(traced_kernels()? == 3, "the first trace is incomplete");
    raw.finalize()?;
    answer(
        traced_kernels().map(|kernels| format!("{kernels} of 3 kernels were traced, 2 of them in a graph")),
    )
}

fn with_counters() -> Result<(Gpu, Raw)> {
    need_counters()?;
    Ok((Gpu::new()?, Raw::load()?))
}

pub fn counters_beside_tracing() -> Result<()> {
    let (gpu, raw) = with_counters()?;
    raw.trace(true)?;
    answer(raw.profiler(&gpu).and_then(|profiler| counted_and_traced(&gpu, raw, profiler)))
}

fn counted_and_traced(gpu: &Gpu, raw: Raw, profiler: Profiler) -> Result<String> {
    Ok(format!("{} of 1 blocks counted, {} of 1 kernels traced", profiler.count(gpu)?.0, raw.flush()?.1))
}

pub fn counters_on_two_contexts() -> Result<()> {
    let (first, raw) = with_counters()?;
    let second = Gpu::on(CudaContext::new_non_primary(0, 0)?)?;
    let on_first = raw.profiler(&first)?;
    answer(raw.profiler(&second).and_then(|on_second| {
        let first = on_first.count(&first).context("on the first")?.0;
        Ok(format!(
            "{first} and {} of 1 blocks counted",
            on_second.count(&second).context("on the second")?.0
        ))
    }))
}

pub fn ranges_after_restart() -> Result<()> {
    let (gpu, raw) = with_counters()?;
    let profiler = raw.profiler(&gpu)?;
    profiler.launch(&gpu)?;
    answer(
        profiler.launch(&gpu).and_then(|()| Ok(format!("{} of 2 ranges were decoded", profiler.decode()?))),
    )
}

pub fn tracing_beside_counters() -> Result<()> {
    let (gpu, raw) = with_counters()?;
    let profiler = raw.profiler(&gpu)?;
    answer(raw.trace(true).and_then(|()| counted_and_traced(&gpu, raw, profiler)))
}

pub fn activity_fixture() -> Result<()> {
    let (gpu, raw) = (Gpu::new()?, Raw::load()?);
    raw.trace(true)?;
    gpu.stream.clone_dtoh(&gpu.stream.alloc_zeros::<u8>(64)?)?;
    gpu.graph(2)?.launch()?;
    gpu.run(2)?;
    let (records, kernels) = raw.flush()?;
    ensure!(kernels == 4, "{kernels} of 4 kernels were traced");
    save("activity", raw, &records)
}

pub fn counter_fixture() -> Result<()> {
    let (gpu, raw) = with_counters()?;
    let (blocks, image) = raw.profiler(&gpu)?.count(&gpu)?;
    ensure!(blocks == 1.0, "{METRIC:?} is {blocks}, not 1");
    save("counters", raw, &image)
}

fn save(what: &str, raw: Raw, bytes: &[u8]) -> Result<()> {
    let name =
        format!("{}{what}-cupti-{}.bin", if sim::simulated() { "simulated-" } else { "" }, raw.version()?);
    fs::write(&name, bytes)?;
    println!("{name}, {} bytes", bytes.len());
    Ok(())
}
