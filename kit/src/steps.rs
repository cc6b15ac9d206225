//! The list of steps, and what they share.
//!
//! A step is a function in [`STEPS`]. It passes by returning `Ok`, is skipped by [`sim::ignore`], and its last line
//! of output goes in the table. Files that it leaves in its working folder go in the archive.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sim::Test;

use crate::{benchmarks, dcp, overhead, peers, probes, refusals, soak};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It holds gpuprof to a goal.
    Check,
    /// It records what NVIDIA's libraries do. Whatever that is, it is an answer.
    Question,
}

type Body = fn() -> Result<()>;

/// A step's name, kind, seconds allowed and body.
type Entry = (&'static str, Kind, u64, Body);

/// These run first, in case time runs out; then the test binaries, [`SLOW_STEPS`] and the benchmarks.
const STEPS: &[Entry] = &[
    ("node", Kind::Question, 20, node),
    ("doctor", Kind::Check, 20, doctor),
    ("callback-profiling", Kind::Check, 30, callback_profiling),
    ("permission", Kind::Check, 30, refusals::permission),
    ("conflict", Kind::Check, 30, refusals::conflict),
    ("second-subscriber", Kind::Check, 20, refusals::second_subscriber),
    ("dcp-embedded", Kind::Check, 30, dcp::embedded),
    ("dcp-standalone", Kind::Check, 30, dcp::standalone),
    ("dcp-nvml", Kind::Check, 30, dcp::nvml),
    ("dcp-libdcgm-3.2", Kind::Check, 30, dcp::with_own_libdcgm),
    ("dcp-routes-agree", Kind::Check, 5, dcp::routes_agree),
    ("injection", Kind::Check, 20, injection),
    ("events", Kind::Check, 20, peers::events),
    ("watch-beside-counters", Kind::Question, 30, probes::watch_beside_counters),
    ("unsubscribe-waits", Kind::Question, 15, probes::unsubscribe_waits),
    ("trace-after-finalize", Kind::Question, 15, probes::trace_after_finalize),
    ("counters-beside-tracing", Kind::Question, 15, probes::counters_beside_tracing),
    ("tracing-beside-counters", Kind::Question, 15, probes::tracing_beside_counters),
    ("ranges-after-restart", Kind::Question, 15, probes::ranges_after_restart),
    ("counters-on-two-contexts", Kind::Question, 15, probes::counters_on_two_contexts),
    ("activity-fixture", Kind::Question, 15, probes::activity_fixture),
    ("counter-fixture", Kind::Question, 15, probes::counter_fixture),
];

const SLOW_STEPS: &[Entry] = &[
    ("start-up", Kind::Check, 40, overhead::start_up),
    ("launch-cost", Kind::Check, 60, overhead::launch_cost),
    ("soak", Kind::Check, 90, soak::soak),
    ("ncu-values", Kind::Check, 40, peers::ncu_values),
    ("ncu-speed", Kind::Check, 60, peers::ncu_speed),
    ("torch-kernels", Kind::Check, 60, peers::torch_kernels),
    ("torch-speed", Kind::Check, 90, peers::torch_speed),
];

/// The second processes that steps start.
const HELPERS: &[(&str, Body)] = &[
    ("hold-counters", refusals::hold_counters),
    ("large-kernels", peers::large_kernels),
    ("small-kernels", peers::small_kernels),
    ("one-kernel", overhead::one_kernel),
    ("time-launches", overhead::time_launches),
    ("benchmark", benchmarks::benchmark),
];

pub struct Step {
    pub name: String,
    pub kind: Kind,
    pub timeout: Duration,
    pub command: Command,
}

pub fn all() -> Result<Vec<Step>> {
    let step =
        |name, kind, seconds, command| Step { name, kind, timeout: Duration::from_secs(seconds), command };
    let listed = |&(name, kind, seconds, _): &Entry| step(name.to_owned(), kind, seconds, sim::role(name));
    let mut steps: Vec<_> = STEPS.iter().map(listed).collect();
    for (name, path) in programs("tests")? {
        let mut command = Command::new(path);
        // Failures are otherwise printed at the end, which a step that runs out of time never reaches.
        command.arg("--nocapture");
        steps.push(step(format!("tests-{name}"), Kind::Check, 180, command));
    }
    steps.extend(SLOW_STEPS.iter().map(listed));
    for (name, path) in programs("benches")? {
        let mut command = sim::role("benchmark");
        command.arg(path);
        steps.push(step(format!("bench-{name}"), Kind::Check, 60, command));
    }
    Ok(steps)
}

pub fn roles() -> impl Iterator<Item = Test> {
    let bodies =
        STEPS.iter().chain(SLOW_STEPS).map(|&(name, .., body)| (name, body)).chain(HELPERS.iter().copied());
    bodies.map(|(name, body)| Test::role(name, body)).chain([sim::engine::role()])
}

/// The programs in one of the kit's folders, by name.
fn programs(folder: &str) -> Result<Vec<(String, PathBuf)>> {
    let folder = sim::root().with_file_name(folder);
    let entries = fs::read_dir(&folder).context("this is not a GPU kit; `cargo xtask gpu-kit` builds one")?;
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    let mut programs = entries.map(|entry| entry.map(named)).collect::<Result<Vec<_>, _>>()?;
    programs.sort();
    Ok(programs)
}

/// An argument that was added to [`sim::role`].
pub fn argument() -> Result<String> {
    std::env::args().nth(3).context("this role takes an argument")
}

/// Copies what a command printed to the step's log.
pub fn logged(command: &Command, output: Output) -> Output {
    let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    println!("$ {command:?}\n{out}{err}[{}]", output.status);
    output
}

/// Runs a command to its end. The step is skipped if its program is not installed.
pub fn attempt(command: &mut Command) -> Result<Output> {
    match command.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            sim::ignore(format!("{} is not installed", command.get_program().display()))
        }
        output => Ok(logged(command, output?)),
    }
}

/// Runs a command that must succeed, and returns its standard output.
pub fn stdout(command: &mut Command) -> Result<String> {
    let output = attempt(command)?;
    succeeded(output)
}

/// The standard output of a command that has to have succeeded.
pub fn succeeded(output: Output) -> Result<String> {
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} ({})", complaint.lines().next().unwrap_or_default(), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// The seconds that a command takes to succeed.
pub fn seconds(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    stdout(command)?;
    Ok(start.elapsed().as_secs_f64())
}

/// Ends a step whose goal is a time, which only a real GPU can meet or miss.
pub fn judge_timing(met: bool, figures: &str) -> Result<()> {
    if sim::simulated() {
        sim::ignore(format!("not testable on the simulator: {figures}"));
    }
    ensure!(met, "{figures}");
    println!("{figures}");
    Ok(())
}

fn node() -> Result<()> {
    let mut nvidia_smi = Command::new("nvidia-smi");
    if let Ok(output) = nvidia_smi.output() {
        logged(&nvidia_smi, output);
    }
    println!("{}", crate::gpu::Gpu::new()?.describe()?);
    Ok(())
}

fn doctor() -> Result<()> {
    let (mut doctor, engine) = (sim::cli(), sim::engine::Engine::on_socket(&[]));
    doctor.envs(engine.iter().map(|engine| ("GPUPROF_DCGM_HOST", engine.address())));
    let start = Instant::now();
    let status = attempt(doctor.args(["doctor", "--save", "snapshot.json"]))?.status;
    let seconds = start.elapsed().as_secs_f64();
    // A refusal of the node's is a right answer too.
    ensure!(matches!(status.code(), Some(0 | 3 | 4)), "the doctor ended with {status}");
    judge_timing(seconds < 2.0, &format!("{status}, after {seconds:.2} s"))
}

fn callback_profiling() -> Result<()> {
    const METRIC: &str = "sm__ctas_launched.sum";
    refusals::need_counters()?;
    let table = stdout(sim::example("callback_profiling").arg(METRIC))?;
    let rows: Vec<_> = table.lines().filter(|line| line.contains(METRIC)).collect();
    ensure!(rows.len() == 2, "{} launches were profiled, not 2", rows.len());
    ensure!(
        rows.iter().all(|row| row.split_whitespace().any(|word| word == "196")),
        "not 196 blocks: {rows:?}"
    );
    println!("196 blocks for each of 2 launches");
    Ok(())
}

fn injection() -> Result<()> {
    stdout(sim::cli().args(["run", "-o", "trace.json", "--"]).arg(sim::example("vector_add").get_program()))?;
    let kernels = peers::kernels_in("trace.json")?;
    ensure!(kernels.contains_key("vector_add"), "the trace holds {kernels:?}");
    println!("the driver takes the gpuprof binary as its injection library");
    Ok(())
}
