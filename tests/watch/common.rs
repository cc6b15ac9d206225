//! What the tests share.

use std::process::{Command, Output};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpuprof::Error;
use gpuprof::watch::{Entity, Field, Reading, Route, Watch, Watcher};
use sim::engine::Engine;
use sim::{Node, Test};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const FAST: Duration = Duration::from_millis(100);
/// Any GPU has it, and it needs no privilege.
pub const TEMPERATURE: Field = Field::new(150);

pub fn roles() -> Vec<Test> {
    vec![
        sim::engine::role(),
        Test::role("embedded-watch", hold_embedded),
        Test::role("client-watch", hold_client),
    ]
}

fn hold_embedded() -> Result {
    let mut watcher = dcp(Route::Embedded).start()?;
    next(&mut watcher)?;
    sim::hold();
    Ok(())
}

fn hold_client() -> Result {
    let mut watcher = Watch::new(Field::DCP).every(FAST).start()?;
    next(&mut watcher)?;
    sim::hold();
    Ok(())
}

/// Eight H100s, each cut into seven.
pub fn full_mig_node() -> Node {
    Node::h100().gpus(8).set("MIG", 7)
}

pub fn through(engine: &Engine) -> Route {
    Route::Engine(engine.address().into())
}

pub fn dcp(route: Route) -> Watch {
    Watch::new(Field::DCP).every(FAST).route(route)
}

pub fn temperature(engine: &Engine) -> Watch {
    Watch::new([TEMPERATURE]).every(FAST).route(through(engine))
}

/// A real node may lack DCGM's profiling module, or the privilege.
pub fn start_or_ignore(watch: Watch) -> gpuprof::Result<Watcher> {
    match watch.start() {
        Err(error @ (Error::Setup(_) | Error::PermissionDenied(_))) if !sim::simulated() => {
            sim::ignore(error)
        }
        other => other,
    }
}

pub fn next(watcher: &mut Watcher) -> gpuprof::Result<Reading> {
    watcher.next().expect("the watch goes on")
}

pub fn status(error: &Error) -> Option<i32> {
    error.diagnosis()?.status()
}

pub fn names(reading: &Reading) -> Vec<String> {
    reading.rows().map(|row| row.entity().to_string()).collect()
}

/// What the simulator reports as an entity's SM activity.
pub fn simulated_sm_active(entity: &Entity) -> f64 {
    0.8 * (1.0
        - 0.05 * f64::from(entity.gpu)
        - entity.gpu_instance.map_or(0.0, |id| 0.005 * f64::from(id - 6)))
}

/// Whether each entity has its own value, and no other's.
pub fn is_as_simulated(reading: &Reading) -> bool {
    reading.rows().all(|row| {
        let value = row.get(Field::SM_ACTIVE).unwrap().as_f64();
        value.is_some_and(|value| (value - simulated_sm_active(row.entity())).abs() < 1e-9)
    })
}

/// Waits, generously, for something to become true.
#[track_caller]
pub fn eventually(mut is_true: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_true() {
        assert!(Instant::now() < deadline, "it never happened");
        sleep(Duration::from_millis(20));
    }
}

/// Waits for a reading of the simulated values that was taken after this call.
#[track_caller]
pub fn assert_goes_on(watcher: &Watcher) {
    let since = std::time::SystemTime::now() + FAST;
    let is_new = |reading: Reading| {
        reading.samples().all(|sample| sample.time() > Some(since)) && is_as_simulated(&reading)
    };
    eventually(|| watcher.latest().ok().flatten().is_some_and(is_new));
}

/// The threads of this process that gpuprof started, and those that they did.
pub fn watch_threads() -> usize {
    threads_named("gpuprof-watch")
}

pub fn threads_named(wanted: &str) -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("comm")).ok());
    names.filter(|name| name.trim() == wanted).count()
}

/// The bytes that this process has taken from `malloc`, libdcgm's among them.
pub fn heap() -> i64 {
    // SAFETY: `mallinfo` has no preconditions.
    let info = unsafe { libc::mallinfo() };
    i64::from(info.uordblks) + i64::from(info.hblkhd)
}

/// Runs a command, checks its exit status, and gives all that it printed.
#[track_caller]
pub fn expect_status(command: &mut Command, status: i32) -> String {
    expect_output(command.output().unwrap(), status)
}

#[track_caller]
pub fn expect_output(output: Output, status: i32) -> String {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(status), "{}\n{text}", output.status);
    text
}
