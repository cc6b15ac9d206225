//! Runs a probe on a thread or in a child process, and stops waiting for it at a deadline.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use super::probe::{Note, Probe};
use crate::diagnosis::snapshot::{Attempt, Installed, Trouble};
use crate::diagnosis::{Library, Snapshot};
use crate::watch::Watcher;

/// Starts each of a child's notes. The libraries print to the same pipe.
const MARK: &str = "gpuprof-note ";
const MOST_OUTPUT: u64 = 16 << 20;
/// How long a killed child is given to end. One that is stuck in the driver never does.
const GRACE: Duration = Duration::from_millis(30);

enum Heard {
    Note(Note),
    /// Any other line of a child's output.
    Noise(String),
}

pub(super) struct Running {
    heard: Receiver<Heard>,
    child: Option<Child>,
    /// The step under way, until the probe has a result.
    step: Option<Attempt>,
    last_words: Option<String>,
    outcome: Outcome,
}

/// What a probe found.
pub(super) struct Outcome {
    facts: Snapshot,
    attempts: Vec<Attempt>,
    loaded: Option<(Library, Installed)>,
    /// Whether the probe is sure to have no hold on the counters.
    pub let_go: bool,
}

impl Outcome {
    pub(super) fn has_worked(&self) -> bool {
        self.attempts.iter().any(Attempt::has_worked)
    }

    pub(super) fn add_to(self, snapshot: &mut Snapshot) {
        snapshot.absorb(self.facts);
        snapshot.record(self.attempts);
        self.loaded.into_iter().for_each(|(library, copy)| snapshot.correct(library, copy));
    }
}

impl Running {
    pub(super) fn on_thread(probe: Probe) -> Self {
        Self::start(&probe.clone(), |sender| {
            spawn(move || {
                let embedded = probe.run(|note| drop(sender.send(Heard::Note(note))));
                embedded.map(Watcher::finish);
            })?;
            Ok(None)
        })
    }

    pub(super) fn in_child(probe: Probe, command: &mut Command) -> Self {
        Self::start(&probe, |sender| {
            let (output, input) = io::pipe()?;
            spawn(move || listen(output, &sender))?;
            command.arg(serde_json::to_string(&probe)?).stdin(Stdio::null());
            let child = command.stdout(input.try_clone()?).stderr(input).spawn();
            // The pipe ends only once the command has given up its copies.
            command.stdout(Stdio::null()).stderr(Stdio::null());
            child.map(Some)
        })
    }

    fn start(probe: &Probe, launch: impl FnOnce(Sender<Heard>) -> io::Result<Option<Child>>) -> Self {
        let (sender, heard) = mpsc::channel();
        let outcome = Outcome { facts: Snapshot::empty(), attempts: Vec::new(), loaded: None, let_go: true };
        let mut running = Self { heard, child: None, step: probe.first_step(), last_words: None, outcome };
        match launch(sender) {
            Ok(child) => running.child = child,
            Err(error) => running.cut_short(Trouble::NotStarted, vec![error.to_string()]),
        }
        running
    }

    /// Takes in what the probe tells until `deadline`, and returns whether it has ended.
    pub(super) fn wait(&mut self, deadline: Instant) -> bool {
        loop {
            match self.heard.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Heard::Note(Note::Facts(facts))) => self.outcome.facts.absorb(*facts),
                Ok(Heard::Note(Note::Step(step))) => self.step = Some(step),
                Ok(Heard::Note(Note::Loaded(library, copy))) => self.outcome.loaded = Some((library, copy)),
                Ok(Heard::Note(Note::Ended(attempts))) => {
                    (self.step, self.outcome.attempts) = (None, attempts)
                }
                Ok(Heard::Noise(line)) => self.last_words = Some(line),
                Err(why) => return why == RecvTimeoutError::Disconnected,
            }
        }
    }

    /// `late` is the trouble of a probe that has not ended by `deadline`.
    pub(super) fn finish(mut self, deadline: Instant, late: Trouble) -> Outcome {
        let ended = self.wait(deadline);
        let killed = self.child.is_some();
        let status = self.child.take().and_then(end);
        let before_cupti = self.step.as_ref().is_some_and(|step| step.library == Library::Cuda);
        self.outcome.let_go = ended || self.step.is_none() || status.is_some() || (killed && before_cupti);
        if ended {
            let status = status.map(|status| match status.signal() {
                Some(_) => format!("it ended by {status}"),
                None => format!("it ended with {status}"),
            });
            let last_words = self.last_words.take().map(|line| format!("its last line: {line}"));
            self.cut_short(Trouble::Crashed, status.into_iter().chain(last_words).collect());
        } else {
            self.cut_short(late, Vec::new());
        }
        self.outcome
    }

    /// Records the step under way, if there is one, as a failure.
    fn cut_short(&mut self, trouble: Trouble, details: Vec<String>) {
        self.outcome.attempts.extend(self.step.take().map(|step| step.cut_short(trouble, details)));
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("gpuprof-doctor".into()).spawn(work).map(drop)
}

fn listen(output: impl Read, sender: &Sender<Heard>) {
    let lines = BufReader::new(output.take(MOST_OUTPUT)).split(b'\n').map_while(Result::ok);
    for line in lines.filter(|line| !line.is_empty()) {
        let line = String::from_utf8_lossy(&line);
        let note = line.strip_prefix(MARK).and_then(|json| serde_json::from_str(json).ok());
        if sender.send(note.map_or_else(|| Heard::Noise(line.into()), Heard::Note)).is_err() {
            return;
        }
    }
}

/// Kills the child if it still runs, and gives its status unless it lingers.
fn end(mut child: Child) -> Option<ExitStatus> {
    let _ = child.kill();
    let (sender, status) = mpsc::channel();
    spawn(move || drop(sender.send(child.wait()))).ok()?;
    status.recv_timeout(GRACE).ok()?.ok()
}

/// Runs the probe that [`Doctor::in_children`](super::Doctor::in_children) asked this process for, and exits.
pub fn serve(probe: &str) -> ! {
    let no_core = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the one pointer is valid for its call. A crash now leaves no file, and the probe ends with the doctor.
    unsafe {
        libc::setrlimit(libc::RLIMIT_CORE, &no_core);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
    }
    let tell = |note| {
        let line = serde_json::to_string(&note).map(|json| format!("\n{MARK}{json}\n"));
        let _ = io::stdout().write_all(line.unwrap_or_default().as_bytes());
    };
    let served = serde_json::from_str::<Probe>(probe).map(|probe| probe.run(tell));
    // SAFETY: `_exit` has no preconditions. It skips the libraries' exit handlers, which are slow and can hang.
    unsafe { libc::_exit(if served.is_ok() { 0 } else { 2 }) }
}
