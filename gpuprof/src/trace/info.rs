//! What is known of a trace besides its records.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The process, its GPUs, and what the trace lacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Info {
    /// The process's id.
    pub pid: u32,
    /// The program's file name.
    pub program: String,
    /// The process's rank in a distributed job, from [`Tracer::rank`](super::Tracer::rank).
    pub rank: Option<u32>,
    /// As `cuptiGetVersion` gives it.
    pub cupti_version: u32,
    /// When tracing began, on the records' clock.
    pub start: Duration,
    /// The GPUs that CUDA sees.
    pub gpus: Vec<Gpu>,
    /// What is missing so far.
    pub losses: Losses,
    /// Whether the trace ended without being finished: by an exit, a crash or a failure.
    pub cut_short: bool,
}

/// A GPU as CUPTI describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gpu {
    /// Its number in CUDA's order.
    pub device: u32,
    /// Its model.
    pub name: String,
    /// Its UUID as NVML writes it, `GPU-` and all. A MIG instance has that of its whole GPU.
    pub uuid: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Its compute capability: major and minor.
    pub compute_capability: (u32, u32),
    /// How many SMs it has.
    pub multiprocessors: u32,
}

/// What a trace lacks, by cause. It prints as one line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Losses {
    /// Records that came faster than they could be collected.
    pub dropped: u64,
    /// Records with no valid times: mostly GPU work that had not ended when the wait for it did.
    pub unfinished: u64,
    /// Records that are in the summary, but did not fit the [memory limit](super::Tracer::memory_limit).
    pub over_limit: u64,
    /// Records that are in the summary, but that a sink was too slow for; of several sinks, the slowest.
    pub slow_sink: u64,
    /// Kernels, copies and memsets that are in the trace, but whose scope could not be told.
    pub unknown_scope: u64,
    /// Bytes of CUPTI's buffers that CUPTI itself could not read.
    pub unreadable_bytes: u64,
}

impl Losses {
    /// Whether nothing is missing.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.dropped = self.dropped.saturating_add(other.dropped);
        self.unfinished = self.unfinished.saturating_add(other.unfinished);
        self.over_limit = self.over_limit.saturating_add(other.over_limit);
        self.slow_sink = self.slow_sink.saturating_add(other.slow_sink);
        self.unknown_scope = self.unknown_scope.saturating_add(other.unknown_scope);
        self.unreadable_bytes = self.unreadable_bytes.saturating_add(other.unreadable_bytes);
    }
}

impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.dropped, "dropped"),
            (self.unfinished, "unfinished"),
            (self.over_limit, "over the memory limit"),
            (self.slow_sink, "missed by a slow sink"),
            (self.unknown_scope, "of unknown scope"),
            (self.unreadable_bytes, "bytes unreadable"),
        ];
        let parts: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect();
        f.write_str(&if parts.is_empty() { "none".to_owned() } else { parts.join(", ") })
    }
}

/// The warning that summaries and files show for a trace that is not whole.
pub(super) fn warning(losses: &Losses, cut_short: bool) -> Option<String> {
    match (cut_short, losses.is_empty()) {
        (false, true) => None,
        (true, true) => Some("The trace was cut short.".to_owned()),
        (false, false) => Some(format!("Incomplete records: {losses}.")),
        (true, false) => Some(format!("The trace was cut short. Incomplete records: {losses}.")),
    }
}
