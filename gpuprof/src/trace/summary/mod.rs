//! Totals and percentiles of a trace.

mod busy;
mod scopes;
mod stats;
mod summarizer;
mod table;

use std::time::Duration;

use serde::Serialize;
pub use summarizer::Summarizer;

use super::Losses;

/// Where GPU time went. It prints as tables of the 20 largest rows; `{:#}` prints every row, with whole names.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// By name, the largest total first.
    pub kernels: Vec<Row>,
    /// Copies and memsets by direction and kind of memory, the largest total first.
    pub transfers: Vec<Row>,
    /// The scopes that launched GPU work, each followed by those inside it. A sample is the GPU time of one
    /// [`Scope`](super::Scope), inner ones included.
    pub scopes: Vec<Row>,
    /// Each GPU that did any work.
    pub gpus: Vec<GpuTime>,
    /// What the trace lacks.
    pub losses: Losses,
    /// Whether the trace ended without being finished.
    pub cut_short: bool,
}

impl Summary {
    /// The kernel of this whole name.
    pub fn kernel(&self, name: &str) -> Option<&Row> {
        self.kernels.iter().find(|row| row.name == name)
    }

    /// The scope at a path of names from the outermost, such as `["forward", "attention"]`.
    pub fn scope<S: AsRef<str>>(&self, path: impl IntoIterator<Item = S>) -> Option<&Row> {
        let (mut rows, mut found) = (&self.scopes[..], None);
        for (depth, name) in path.into_iter().enumerate() {
            let mut inside = rows.iter().take_while(|row| row.depth >= depth);
            let at = inside.position(|row| row.depth == depth && row.name == name.as_ref())?;
            (found, rows) = (Some(&rows[at]), &rows[at + 1..]);
        }
        found
    }

    /// The sum over all kernels, copies and memsets. Where they overlap, it exceeds the time that GPUs were busy.
    pub fn total(&self) -> Duration {
        self.kernels.iter().chain(&self.transfers).fold(Duration::ZERO, |sum, row| sum + row.total)
    }
}

/// The durations of one kernel, transfer or scope. Percentiles are exact up to 128 samples, and then within 1%.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// Its name.
    pub name: String,
    /// For a scope, how many are around it.
    pub depth: usize,
    /// The number of samples.
    pub count: u64,
    /// Their sum.
    pub total: Duration,
    /// Their mean.
    pub mean: Duration,
    /// Their median.
    pub p50: Duration,
    /// Their 99th percentile.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
    /// `total` as a fraction of [`Summary::total`].
    pub share: f64,
    /// For a transfer, the bytes written.
    pub bytes: Option<u64>,
}

impl Row {
    /// For a transfer, its bandwidth while it ran.
    pub fn bytes_per_second(&self) -> Option<f64> {
        self.bytes.filter(|_| !self.total.is_zero()).map(|bytes| bytes as f64 / self.total.as_secs_f64())
    }
}

/// How one process kept one GPU, from the start of its first work there to the end of its last.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GpuTime {
    /// The process.
    pub pid: u32,
    /// The GPU's number in that process's CUDA order.
    pub device: u32,
    /// Its model.
    pub name: Option<String>,
    /// While at least one kernel, copy or memset ran.
    pub busy: Duration,
    /// The rest.
    pub idle: Duration,
}
