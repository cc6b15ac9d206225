//! Hardware counters for each kernel, or for named ranges.
//!
//! ```no_run
//! use gpuprof::Counters;
//!
//! # fn run_kernels() {}
//! # fn main() -> gpuprof::Result<()> {
//! let (_output, kernels) = Counters::new(["sm__ctas_launched.sum", "dram__bytes.sum"]).per_kernel(|| run_kernels());
//! for kernel in kernels? {
//!     println!("{} {:?}", kernel.name(), kernel.get("dram__bytes.sum"));
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Counters need CUPTI 12.6 or later, and by default the driver lets only privileged processes read them; a refusal is
//! [`Error::PermissionDenied`](crate::Error::PermissionDenied), with the remedy for this host. While they are being
//! collected, this process holds the node's counters, profiled kernels run one at a time, and no trace can run.

mod bench;
mod catalog;
mod exit;
mod fault;
mod filter;
mod gate;
mod gpu;
mod host;
mod pattern;
mod preset;
mod profile;
mod profiler;
mod profiling;
mod ranges;
mod report;
mod request;
mod session;
mod settle;
mod values;

use std::time::Duration;

pub use catalog::{Catalog, Description, MetricKind};
use filter::Filter;
use pattern::Pattern;
pub use preset::Preset;
pub use profile::{Kernel, Profile, SkipReason, Skipped};
pub use profiling::Profiling;
use profiling::WithoutContext;
pub use ranges::{Range, Ranges};
use request::Request;
pub use values::{Metric, Values};

use crate::{Result, callbacks};

/// Which metrics to collect, and for which launches.
#[derive(Clone, Debug)]
#[must_use = "nothing is collected until `per_kernel`, `start`, `stream` or `ranges`"]
pub struct Counters {
    request: Request,
    filter: Filter,
    timeout: Duration,
}

impl Counters {
    /// Collects these metrics. An item is a metric's full name as the [`Catalog`] gives it, a [`Preset`]'s name, or a
    /// list of them with commas between. Letter case does not matter.
    pub fn new(metrics: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let filter = Filter {
            names: Pattern::new(""),
            hanging: Some(Pattern::new(filter::COLLECTIVES)),
            skip: 0,
            count: u64::MAX,
            limit: 10_000,
            thread: None,
        };
        Self { request: Request::new(metrics), filter, timeout: Duration::from_secs(60) }
    }

    /// Collects a preset's metrics, and gives its verdict with each result.
    pub fn preset(preset: Preset) -> Self {
        Self::new([preset.to_string()])
    }

    /// Profiles only kernels whose demangled name matches, anywhere and in any letter case. `*` stands for any text, and
    /// `|` separates alternatives.
    pub fn kernels(mut self, pattern: &str) -> Self {
        self.filter.names = Pattern::new(pattern);
        self
    }

    /// Passes over the first `launches` that would have been profiled.
    pub fn skip(mut self, launches: u64) -> Self {
        self.filter.skip = launches;
        self
    }

    /// Profiles no more than this many launches, and then gives the counters back.
    pub fn count(mut self, launches: u64) -> Self {
        self.filter.count = launches;
        self
    }

    /// Caps the kernels held in memory, at 10,000 by default. Later launches are [skipped](Profile::is_capped).
    /// [`stream`](Self::stream) has no cap.
    pub fn limit(mut self, kernels: u64) -> Self {
        self.filter.limit = kernels;
        self
    }

    /// Names the kernels that wait for other kernels, and so must not be replayed, by a pattern as for
    /// [`kernels`](Self::kernels). It replaces the default, which is
    /// `nccl|nvshmem|deep_ep|cross_device_reduce|all_reduce|allreduce`. An empty pattern leaves none out.
    pub fn never_replay(mut self, pattern: &str) -> Self {
        self.filter.hanging = (!pattern.trim().is_empty()).then(|| Pattern::new(pattern));
        self
    }

    /// Bounds the wait for results, and a launch's wait for another thread's. The default is a minute.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Profiles each kernel that `work` launches on this thread. `work` always runs and its output always comes back,
    /// even where profiling fails.
    pub fn per_kernel<T>(mut self, work: impl FnOnce() -> T) -> (T, Result<Profile>) {
        self.filter.thread = Some(callbacks::this_thread());
        let profiling = Profiling::start(self, None, WithoutContext::Wait);
        (work(), profiling.and_then(Profiling::finish))
    }

    /// Profiles each kernel of the whole process, on every thread, context and GPU, until [`Profiling::finish`].
    ///
    /// It tries the counters at once. If the program has no context yet, it makes one on the first GPU for that moment.
    ///
    /// # Errors
    ///
    /// [`PermissionDenied`](crate::Error::PermissionDenied); [`Conflict`](crate::Error::Conflict), also beside a trace or
    /// other counters in this process; [`UnknownMetric`](crate::Error::UnknownMetric).
    pub fn start(self) -> Result<Profiling> {
        Profiling::start(self, None, WithoutContext::Borrow)
    }

    /// As [`start`](Self::start), but hands each kernel to `sink` and keeps none.
    ///
    /// Kernels arrive in batches, in launch order for each GPU: at a launch, once a tenth of a second has passed, at
    /// [`take`](Profiling::take) and [`finish`](Profiling::finish), and when the process exits. Launches wait for `sink`. If it panics, profiling stops
    /// with [`Panicked`](crate::Error::Panicked).
    pub fn stream(self, sink: impl FnMut(Kernel) + Send + 'static) -> Result<Profiling> {
        Profiling::start(self.limit(u64::MAX), Some(Box::new(sink)), WithoutContext::Borrow)
    }

    /// Measures the ranges that `work` marks, each as a whole, so that its kernels may overlap.
    ///
    /// `work` runs once unmeasured, then once for each pass at each level of nesting, and must do the same each time.
    /// The output is that of its last run. A range counts all the work in the context that is current after the first run,
    /// and a launch of `work` into another context inside a range is an error. The filters do not apply.
    ///
    /// ```no_run
    /// # use gpuprof::{Counters, counters::Preset};
    /// # fn attention() {}
    /// # fn mlp() {}
    /// # fn main() -> gpuprof::Result<()> {
    /// let (_output, ranges) = Counters::preset(Preset::SpeedOfLight).ranges(|ranges| {
    ///     ranges.range("layer", || {
    ///         ranges.range("attention", || attention());
    ///         ranges.range("mlp", || mlp());
    ///     })
    /// });
    /// for range in ranges? {
    ///     println!("{range}");
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn ranges<T>(self, work: impl FnMut(&Ranges<'_>) -> T) -> (T, Result<Vec<Range>>) {
        ranges::measure(&self, work)
    }
}
