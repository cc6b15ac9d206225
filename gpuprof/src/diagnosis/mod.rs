//! Why profiling failed, and how to fix it.
//!
//! One status has many causes, so a failure is joined with facts about the host: the driver's access rule, this
//! process's capabilities, its container, and who else is there. The facts are gathered only after a failure.
//! Gathering needs no privilege, changes nothing, and takes two seconds at most.
//!
//! ```no_run
//! use gpuprof::Error;
//! use gpuprof::callbacks::Callbacks;
//! use gpuprof::diagnosis::Cause;
//!
//! match Callbacks::new().subscribe() {
//!     Ok(_subscription) => println!("profiling"),
//!     Err(Error::PermissionDenied(why)) => eprintln!("{}", why.remedy()),
//!     Err(Error::Conflict(why)) => eprintln!("held by {:?}", why.holder()),
//!     Err(Error::Setup(why)) if why.cause() == Cause::NoDriver => eprintln!("running on the CPU"),
//!     Err(error) => eprintln!("{error}"),
//! }
//! ```

mod cause;
mod evidence;
mod finding;
mod host;
mod remedies;
mod rules;
pub(crate) mod snapshot;
mod status;
pub(crate) mod text;

use std::cell::Cell;
use std::time::{Duration, Instant};

pub use cause::{Cause, Kind};
pub use finding::{Diagnosis, Holder};
pub use snapshot::Snapshot;
use snapshot::{Attempt, Gathering};

use crate::Error;
use crate::load::Failure;
pub use crate::load::Library;

/// How long a failed call waits for facts. Only a sick driver makes it wait this long.
const PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    static GATHERS: Cell<bool> = const { Cell::new(true) };
}

/// What was being tried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Tried {
    /// Tracing or callbacks.
    Trace,
    Counters,
    /// Reading the metric catalog, which needs no driver.
    Catalog,
    WatchEmbedded,
    /// A watch through the host engine at this address.
    WatchStandalone(String),
    WatchNvml,
}

/// Gathers the host's facts and names the cause. Never call it from inside a CUPTI callback.
pub(crate) fn explain(tried: Tried, failure: Failure) -> Error {
    explain_all(vec![(tried, failure)])
}

/// As [`explain`], where several routes to one capability all failed.
pub(crate) fn explain_all(failures: Vec<(Tried, Failure)>) -> Error {
    let attempts: Vec<_> =
        failures.into_iter().map(|(tried, failure)| Attempt::failed(tried, failure)).collect();
    // The host cannot explain a refusal from within, and a forked child must not take its parent's locks.
    let from_within = attempts.iter().all(Attempt::is_in_process) || crate::load::forked();
    let mut snapshot = Snapshot::empty();
    if GATHERS.get() && !from_within {
        snapshot = Gathering::start(snapshot::SOURCES).finish(Instant::now() + PATIENCE);
    }
    snapshot.record(attempts);
    match snapshot.diagnose().into_iter().find(|finding| finding.kind() != Kind::Warning) {
        Some(finding) => finding.into(),
        None => Error::Incomplete("there was no way to try this".into()),
    }
}

/// Runs `work`, whose errors are then diagnosed with no facts: for a caller that wants only their attempts.
pub(crate) fn without_facts<T>(work: impl FnOnce() -> T) -> T {
    let before = GATHERS.replace(false);
    let output = work();
    GATHERS.set(before);
    output
}
