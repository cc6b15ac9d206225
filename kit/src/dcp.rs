//! The tensor pipes' activity, idle and under load, by each route to the DCP fields.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use sim::engine::{self, Engine};

use crate::gpu::Gpu;
use crate::steps::{attempt, stdout, succeeded};

const IDLE: f64 = 0.05;
const BUSY: f64 = 0.3;
const AGREEMENT: f64 = 0.1;
const AMPERE: i32 = 8;
pub const HOPPER: i32 = 9;

pub fn embedded() -> Result<()> {
    idle_then_loaded(&["--embedded"], AMPERE)
}

pub fn standalone() -> Result<()> {
    let engine = Engine::on_socket(&[])?;
    idle_then_loaded(&["--host", engine.address()], AMPERE)
}

pub fn nvml() -> Result<()> {
    idle_then_loaded(&["--nvml"], HOPPER)
}

/// Whether the kit's libdcgm, which the other tests use with no GPU, reads GPM on this driver.
pub fn with_own_libdcgm() -> Result<()> {
    let library = sim::root().with_file_name("lib").join("libdcgm.so.3");
    // SAFETY: this step's process has no other thread yet.
    unsafe { std::env::set_var("GPUPROF_DCGM_LIB", library) };
    idle_then_loaded(&["--embedded"], HOPPER)
}

/// Compares what the steps for the three routes left in their folders.
pub fn routes_agree() -> Result<()> {
    let read = |route| fs::read_to_string(format!("../dcp-{route}/loaded")).ok()?.parse().ok();
    let values: Vec<f64> = ["embedded", "standalone", "nvml"].into_iter().filter_map(read).collect();
    if values.len() < 2 {
        sim::ignore("not testable: fewer than two routes gave a value in this run");
    }
    ensure!(values.iter().all(|a| values.iter().all(|b| a - b <= AGREEMENT)), "they read {values:.3?}");
    println!("{values:.3?}");
    Ok(())
}

pub fn dmon(route: &[&str], readings: u32) -> std::process::Command {
    let mut command = sim::cli();
    command.args(["dmon", "-e", "1004", "-d", "250", "-c", &readings.to_string()]).args(route);
    command.env("GPUPROF_CALL_LOG", "calls.log");
    command
}

/// The highest reading in `dmon`'s table. The load is on one GPU, and the others may be idle.
pub fn highest(table: &str) -> Option<f64> {
    let rows = table.lines().filter(|line| line.starts_with("GPU"));
    rows.filter_map(|row| row.split_whitespace().last()?.parse().ok()).max_by(f64::total_cmp)
}

fn idle_then_loaded(route: &[&str], oldest: i32) -> Result<()> {
    let gpu = Gpu::new()?;
    if gpu.architecture()? < oldest {
        sim::ignore(format!("not testable: it needs compute capability {oldest}.0"));
    }
    // The simulator's load is a setting, which no kernel changes.
    let set_load = |percent| if sim::simulated() { engine::set_load(percent) } else { Ok(()) };
    set_load(0)?;
    let idle = attempt(&mut dmon(route, 4));
    set_load(100)?;
    let idle = idle?;
    if idle.status.code() == Some(3) {
        sim::ignore("not testable: this user may not read DCP fields by this route");
    }
    let idle = highest(&succeeded(idle)?).context("no value while idle")?;

    let done = AtomicBool::new(false);
    let table = std::thread::scope(|scope| {
        let reader = scope.spawn(|| (stdout(&mut dmon(route, 6)), done.store(true, Ordering::Relaxed)).0);
        gpu.load_tensor_pipes(|| done.load(Ordering::Relaxed))?;
        reader.join().expect("the reader does not panic")
    })?;
    let loaded = highest(&table).context("no value under load")?;
    fs::write("loaded", loaded.to_string())?;
    let figures = format!("tensor pipes active: {idle:.3} idle, {loaded:.3} under load");
    ensure!(idle < IDLE && loaded > BUSY, "{figures}");
    println!("{figures}");
    Ok(())
}
