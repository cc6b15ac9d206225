//! The ways in which a node refuses its counters. Every call made on the way is logged with its status.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Output;

use anyhow::{Result, bail, ensure};
use gpuprof::{Callbacks, Counters, Error};
use sim::Holder;

use crate::gpu::Gpu;
use crate::raw::Raw;
use crate::steps::{attempt, logged, stdout};

const DENIED: i32 = 3;
const CONFLICT: i32 = 4;

/// Runs `callback_profiling` through `run`. Returns its exit status, and the CUPTI calls that failed.
fn profile(run: impl FnOnce(&mut std::process::Command) -> Result<Output>) -> Result<(Option<i32>, String)> {
    // Another user has to be able to write the log.
    let folder = tempfile::tempdir()?;
    let log = folder.path().join("calls");
    fs::write(&log, "")?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    fs::set_permissions(&log, Permissions::from_mode(0o666))?;
    let output = run(sim::example("callback_profiling").env("GPUPROF_CALL_LOG", &log))?;
    let calls = fs::read_to_string(log)?;
    fs::write("calls.log", &calls)?;
    let failed = calls.lines().filter(|line| !line.ends_with(" 0")).filter_map(|line| line.split_once(' '));
    let of_cupti = failed.filter_map(|(_, call)| call.strip_prefix("CUPTI "));
    Ok((output.status.code(), of_cupti.take(3).collect::<Vec<_>>().join(", ")))
}

pub fn permission() -> Result<()> {
    match profile(|command| Ok(logged(command, sim::unprivileged(command)?)))? {
        (Some(DENIED), failed) => println!("PermissionDenied, from {failed}"),
        (Some(0), _) if !sim::simulated() => {
            sim::ignore("not testable: the driver lets an ordinary user have the counters")
        }
        (status, failed) => bail!("exit status {status:?}, not {DENIED}, after {failed}"),
    }
    Ok(())
}

/// Skips the step unless this user can have the counters.
pub fn need_counters() -> Result<()> {
    if attempt(&mut sim::example("callback_profiling"))?.status.code() == Some(DENIED) {
        sim::ignore("not testable: this user may not have the counters");
    }
    Ok(())
}

pub fn hold_counters() -> Result<()> {
    let gpu = Gpu::new()?;
    let profiling = Counters::new(["sm__ctas_launched.sum"]).start()?;
    gpu.run(1)?;
    sim::hold();
    profiling.finish()?;
    Ok(())
}

pub fn conflict() -> Result<()> {
    need_counters()?;
    let holder = Holder::start(&mut sim::role("hold-counters"))?;
    let (status, failed) = profile(attempt)?;
    holder.release()?;
    ensure!(status == Some(CONFLICT), "exit status {status:?}, not {CONFLICT}, after {failed}");
    stdout(&mut sim::example("callback_profiling"))?;
    println!("Conflict, from {failed}; fine once the holder has gone");
    Ok(())
}

pub fn second_subscriber() -> Result<()> {
    let raw = Raw::load()?;
    let first = raw.subscribe(None)?;
    match Callbacks::new().on_launch(|_| {}).subscribe() {
        Err(Error::Conflict(why)) => println!("{why}"),
        other => bail!("the second subscriber got {other:?}"),
    }
    raw.unsubscribe(first)?;
    Callbacks::new().on_launch(|_| {}).subscribe()?.finish()?;
    println!("Conflict; fine once the first subscriber has gone");
    Ok(())
}
