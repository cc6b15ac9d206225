//! Runs each test in a process of its own, since CUPTI's and DCGM's state is per process.

use std::collections::HashSet;
use std::env;
use std::fmt;
use std::process::{Command, ExitCode, Termination};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Cupti, Ending, Node, supervise};

/// The first argument of a child of the harness. The second names the test or role to run.
pub(crate) const CHILD: &str = "--in-process";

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

/// Whether this process was started to run one test or role, which [`main`] then does.
pub fn in_role() -> bool {
    env::args_os().nth(1).is_some_and(|first| first == CHILD)
}

/// The `main` of a test binary with `harness = false`. It takes libtest's arguments.
pub fn main(tests: impl IntoIterator<Item = Test>) -> ExitCode {
    let tests: Vec<Test> = tests.into_iter().collect();
    let mut names = HashSet::new();
    for test in &tests {
        assert!(names.insert(&test.name), "two tests are named {}", test.name);
    }
    if in_role() {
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

struct Run {
    name: String,
    timeout: Duration,
    nocapture: bool,
}

impl Run {
    fn on(&self, node: Option<Node>) -> Result<Completion> {
        let wrapper = env::var("GPUPROF_TEST_WRAPPER").unwrap_or_default();
        let mut words: Vec<_> = wrapper.split_whitespace().map(Into::into).collect();
        words.push(env::current_exe()?);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args([CHILD, &self.name]);
        let node = node.map(|node| node.start()).transpose()?;
        if let Some(node) = &node {
            node.apply(&mut command);
        }
        let (ending, output) = supervise(&mut command, self.timeout)?;
        if self.nocapture {
            print!("{output}");
        }
        match ending {
            Ending::Passed => Ok(Completion::Completed),
            Ending::Ignored(reason) => Ok(Completion::ignored_with(reason)),
            Ending::Failed(how) => bail!("{how}\n{output}"),
        }
    }
}
