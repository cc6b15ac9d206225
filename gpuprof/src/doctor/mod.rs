//! Tries tracing, counters and DCP fields here, and says why any of them does not work.
//!
//! It needs no privilege and changes nothing. Like any use of counters, or of DCP fields before Hopper, it holds the
//! node's counters for a moment.
//!
//! ```no_run
//! use gpuprof::doctor::Capability;
//!
//! let report = gpuprof::doctor();
//! print!("{report}");
//! if !report.works(Capability::Counters) {
//!     report.snapshot().save("snapshot.json")?;
//! }
//! # Ok::<(), gpuprof::Error>(())
//! ```

mod probe;
mod report;
mod running;

use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, Instant};

pub use report::{Capability, Report};
pub use running::serve;

use crate::device::EngineAddress;
use crate::diagnosis::Snapshot;
use crate::diagnosis::snapshot::{Gathering, Source, Trouble};
use probe::Probe;
use running::{Outcome, Running};

/// With less time than this, a healthy driver on many GPUs may not have started.
const AMPLE: Duration = Duration::from_secs(10);

/// Tries each capability in this process, in under two seconds. [`Doctor`] has the options.
pub fn doctor() -> Report {
    Doctor::new().run()
}

/// How to run the doctor.
#[derive(Clone, Debug)]
pub struct Doctor {
    timeout: Duration,
    /// The program and arguments of a child.
    child: Option<(OsString, Vec<OsString>)>,
}

impl Default for Doctor {
    fn default() -> Self {
        Self::new()
    }
}

impl Doctor {
    /// Probes on threads of this process, for two seconds at most.
    ///
    /// They start CUDA and load NVIDIA's libraries for good, and one that runs out of time is left running.
    pub fn new() -> Self {
        Self { timeout: Duration::from_secs(2), child: None }
    }

    /// Bounds the whole run, to a day at most. A probe that runs out of time is a warning, or from 10 s on a failure.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Duration::from_secs(86_400)), ..self }
    }

    /// Runs each probe in a child process, so that no broken library can crash or hang this one.
    ///
    /// A child is `program` with `arguments` and one more, which it must pass to [`serve`].
    pub fn in_children<A: Into<OsString>>(
        self,
        program: impl Into<OsString>,
        arguments: impl IntoIterator<Item = A>,
    ) -> Self {
        Self { child: Some((program.into(), arguments.into_iter().map(Into::into).collect())), ..self }
    }

    /// Tries each capability, and diagnoses the failures.
    pub fn run(&self) -> Report {
        let began = Instant::now();
        let at = |share: f64| began + self.timeout.mul_f64(share);
        // Counters are the slowest to start. The last tenth is for ending the children and reporting.
        let (counters_due, due) = (at(0.6), at(0.9));

        let host = Gathering::start(&[Source::Host, Source::Engine]);
        let facts = self.start(Probe::Facts);
        let mut trace = self.start(Probe::Trace);
        // Counters rule out a trace in the same process, and a watch anywhere on the node.
        let mut outcomes = Vec::new();
        let mut free = self.child.is_some() || trace.wait(counters_due);
        if free {
            let counters = self.start(Probe::Counters).finish(counters_due, self.lateness());
            free = counters.let_go;
            outcomes.push(counters);
        }
        let mut snapshot = host.finish(counters_due);
        if free {
            outcomes.extend(self.watch(&snapshot, due));
        }
        outcomes.insert(0, trace.finish(due, self.lateness()));
        outcomes.insert(0, facts.finish(due, self.lateness()));

        outcomes.into_iter().for_each(|outcome| outcome.add_to(&mut snapshot));
        Report::from(snapshot)
    }

    /// Tries the routes to DCP fields in a watch's own order, until one works.
    fn watch(&self, host: &Snapshot, due: Instant) -> Vec<Outcome> {
        let routes = match (EngineAddress::configured(), host.host_engine.clone()) {
            (Some(Ok(address)), _) => vec![Probe::Engine(address.to_string())],
            (Some(Err(_)), _) => vec![Probe::Engine(std::env::var("GPUPROF_DCGM_HOST").unwrap_or_default())],
            // A second engine could only fight the first for the counters.
            (None, Some(address)) => vec![Probe::Engine(address), Probe::Nvml],
            (None, None) => vec![Probe::Nvml, Probe::Embedded],
        };
        let mut outcomes: Vec<Outcome> = Vec::new();
        let mut routes = routes.into_iter().peekable();
        while let Some(route) = routes.next().filter(|_| !outcomes.iter().any(Outcome::has_worked)) {
            // A route that hangs leaves time for the next.
            let share = if routes.peek().is_some() { 0.6 } else { 1.0 };
            let now = Instant::now();
            let due = now + due.saturating_duration_since(now).mul_f64(share);
            outcomes.push(self.start(route).finish(due, self.lateness()));
        }
        outcomes
    }

    fn lateness(&self) -> Trouble {
        if self.timeout < AMPLE { Trouble::CutOff } else { Trouble::NoAnswer }
    }

    fn start(&self, probe: Probe) -> Running {
        match &self.child {
            Some((program, arguments)) => Running::in_child(probe, Command::new(program).args(arguments)),
            None => Running::on_thread(probe),
        }
    }
}
