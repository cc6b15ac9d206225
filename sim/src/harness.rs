//! Runs each test in a process of its own, since CUPTI's and DCGM's state is per process.

use std::collections::HashSet;
use std::env;
use std::fmt;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio, Termination};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Cupti, Node, Running};

/// The first argument of a child of the harness. The second names the test or role to run.
pub(crate) const CHILD: &str = "--in-process";
/// The exit status of a test that cannot run here. Its last line of output says why.
const IGNORED: i32 = 77;

/// A test, or a role that tests start as a second process.
pub struct Test {
    name: String,
    body: Box<dyn FnOnce() -> ExitCode>,
    is_role: bool,
    /// Empty for a test that needs no node.
    nodes: Vec<Node>,
    simulator_only: bool,
    timeout: Duration,
}

impl Test {
    /// A test that runs on a simulated H100, or on the real GPU when `GPUPROF_TEST_GPU` is set.
    ///
    /// `body` returns `()` or a `Result`.
    pub fn new<R: Termination>(name: impl Into<String>, body: impl FnOnce() -> R + 'static) -> Self {
        Self {
            name: name.into(),
            body: Box::new(|| body().report()),
            is_role: false,
            nodes: vec![Node::h100()],
            simulator_only: false,
            timeout: Duration::from_secs(120),
        }
    }

    /// Not a test: code that [`role`](crate::role) runs as another process.
    pub fn role<R: Termination>(name: impl Into<String>, body: impl FnOnce() -> R + 'static) -> Self {
        Self { is_role: true, ..Self::new(name, body) }
    }

    /// Runs once on each of `nodes`.
    ///
    /// A real GPU stands in only for a plain [`Node::h100`] or [`Node::a100`] with no settings.
    pub fn on(self, nodes: impl IntoIterator<Item = Node>) -> Self {
        Self { nodes: nodes.into_iter().collect(), ..self }
    }

    /// Runs once with each of `releases`, on each of the nodes given so far.
    pub fn cupti(self, releases: impl IntoIterator<Item = Cupti>) -> Self {
        let with = |release| self.nodes.iter().map(move |node| node.clone().cupti(release));
        Self { nodes: releases.into_iter().flat_map(with).collect(), ..self }
    }

    /// Runs on the machine as it is, with no simulated library in sight.
    pub fn without_node(self) -> Self {
        self.on([])
    }

    /// Is ignored on a real GPU.
    pub fn simulator_only(self) -> Self {
        Self { simulator_only: true, ..self }
    }

    /// Fails after this long, rather than after two minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn trials(self, on_gpu: bool, nocapture: bool) -> Vec<Trial> {
        let run = Arc::new(Run { name: self.name.clone(), timeout: self.timeout, nocapture });
        let trial = |name: String, node: Option<Node>| {
            let run = run.clone();
            Trial::ignorable_test(name, move || Ok(run.on(node).map_err(|error| format!("{error:#}"))?))
        };
        let needs_settings = !self.nodes.is_empty() && !self.nodes.iter().any(Node::is_ordinary);
        if on_gpu && (self.simulator_only || needs_settings) {
            return vec![Trial::ignorable_test(self.name, || {
                Ok(Completion::ignored_with("needs the simulator"))
            })];
        }
        if on_gpu || self.nodes.len() <= 1 {
            return vec![trial(self.name, self.nodes.into_iter().find(|_| !on_gpu))];
        }
        let label =
            |(index, node): (usize, Node)| trial(format!("{} [{index}: {node}]", self.name), Some(node));
        self.nodes.into_iter().enumerate().map(label).collect()
    }
}

impl fmt::Debug for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Test").field("name", &self.name).finish_non_exhaustive()
    }
}

/// The `main` of a test binary with `harness = false`. It takes libtest's arguments.
pub fn main(tests: impl IntoIterator<Item = Test>) -> ExitCode {
    let tests: Vec<Test> = tests.into_iter().collect();
    let mut names = HashSet::new();
    for test in &tests {
        assert!(names.insert(&test.name), "two tests are named {}", test.name);
    }
    if env::args_os().nth(1).is_some_and(|first| first == CHILD) {
        let name = env::args().nth(2).expect("a name follows");
        let test = tests.into_iter().find(|test| test.name == name);
        return (test.unwrap_or_else(|| panic!("no test or role is named {name}")).body)();
    }
    let mut arguments = Arguments::from_args();
    let on_gpu = env::var_os("GPUPROF_TEST_GPU").is_some();
    if on_gpu {
        // A real node has one set of counters.
        arguments.test_threads = Some(1);
    }
    let tests = tests.into_iter().filter(|test| !test.is_role);
    let trials = tests.flat_map(|test| test.trials(on_gpu, arguments.nocapture)).collect();
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Ends the running test, which is reported as ignored for this reason.
pub fn ignore(reason: impl fmt::Display) -> ! {
    println!("\n{}", reason.to_string().replace('\n', " "));
    std::process::exit(IGNORED)
}

struct Run {
    name: String,
    timeout: Duration,
    nocapture: bool,
}

impl Run {
    fn on(&self, node: Option<Node>) -> Result<Completion> {
        let node = node.map(|node| node.start()).transpose()?;
        let log = tempfile::NamedTempFile::new()?;
        let mut command = self.command(node.as_ref())?;
        command.stdin(Stdio::null()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        let status = wait(command.spawn().context("cannot start the test's process")?, self.timeout)?;
        let output = String::from_utf8_lossy(&fs::read(log.path())?).into_owned();
        if self.nocapture {
            print!("{output}");
        }
        match status {
            Some(status) if status.success() => Ok(Completion::Completed),
            Some(status) if status.code() == Some(IGNORED) => {
                Ok(Completion::ignored_with(output.lines().last().unwrap_or_default()))
            }
            Some(status) => bail!("{status}\n{output}"),
            None => bail!("still running after {:?}\n{output}", self.timeout),
        }
    }

    fn command(&self, node: Option<&Running>) -> Result<Command> {
        let wrapper = env::var("GPUPROF_TEST_WRAPPER").unwrap_or_default();
        let mut words: Vec<_> = wrapper.split_whitespace().map(Into::into).collect();
        words.push(env::current_exe()?);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args([CHILD, &self.name]).process_group(0);
        if let Some(node) = node {
            node.apply(&mut command);
        }
        // In a group of its own the test misses Ctrl-C, so it ends with the harness instead.
        // SAFETY: `prctl` is one system call, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        Ok(command)
    }
}

/// Waits for a test, then ends whatever it left running. `None` means that it timed out.
fn wait(mut child: Child, timeout: Duration) -> Result<Option<ExitStatus>> {
    let deadline = Instant::now() + timeout;
    let ended = loop {
        // SAFETY: all zeroes is a valid `siginfo_t`, and `waitid` writes only to it. With `WNOWAIT` the
        // child keeps its id, so the group killed below is still its own.
        let ended = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, child.id(), &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
            info.si_pid() != 0
        };
        if ended || Instant::now() > deadline {
            break ended;
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    // SAFETY: `killpg` takes no pointer.
    unsafe { libc::killpg(child.id().cast_signed(), libc::SIGKILL) };
    let status = child.wait()?;
    Ok(ended.then_some(status))
}
