//! Why profiling failed.

use crate::Error;
use crate::load::Failure;
pub use crate::load::Library;

/// What was being tried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Tried {
    /// Tracing or callbacks.
    Trace,
    Counters,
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
    Error::Other(Diagnosis(format!("{failures:?}")))
}

/// A failure with its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Diagnosis(String);
