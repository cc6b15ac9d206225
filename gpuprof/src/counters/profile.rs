//! The results of profiling each kernel.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::Values;

/// The process that launched a kernel.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Process {
    pub id: u32,
    pub name: String,
    pub host: String,
}

impl Process {
    pub(super) fn this() -> Arc<Self> {
        static THIS: LazyLock<Arc<Process>> = LazyLock::new(|| {
            let read = |path| std::fs::read_to_string(path).unwrap_or_default().trim_end().to_owned();
            Arc::new(Process {
                id: std::process::id(),
                name: read("/proc/self/comm"),
                host: read("/proc/sys/kernel/hostname"),
            })
        });
        THIS.clone()
    }
}

/// Everything about a profiled launch but its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Origin {
    pub index: u64,
    pub name: Arc<str>,
    pub process: Arc<Process>,
    pub chip: Arc<str>,
    pub device: u32,
    pub context: u32,
    pub stream: u32,
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

/// One launch and its counters. Printed, it is a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kernel {
    pub(super) origin: Origin,
    pub(super) values: Values,
}

impl Kernel {
    /// Its place among the profiled launches, from 0.
    pub fn index(&self) -> u64 {
        self.origin.index
    }

    /// The demangled name.
    pub fn name(&self) -> &str {
        &self.origin.name
    }

    /// The CUDA ordinal of its GPU.
    pub fn device(&self) -> u32 {
        self.origin.device
    }

    /// Blocks in x, y and z.
    pub fn grid(&self) -> [u32; 3] {
        self.origin.grid
    }

    /// Threads of a block in x, y and z.
    pub fn block(&self) -> [u32; 3] {
        self.origin.block
    }

    /// The value of `metric`, or `None` if it was not asked for or the GPU gave none.
    pub fn get(&self, metric: &str) -> Option<f64> {
        self.values.get(metric)
    }

    /// All its values, and the verdicts of presets.
    pub fn values(&self) -> &Values {
        &self.values
    }
}

/// Why a launch ran without being profiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SkipReason {
    /// It may wait for another kernel, as NCCL's do, and would hang under replay.
    WouldHang,
    /// It was a graph, whose kernels cannot be told apart.
    Graph,
    /// A stream capture was under way, which profiling would have broken.
    Capture,
    /// CUPTI cannot profile it: it spans several GPUs, or its thread has no context.
    Unsupported,
    /// Other threads' launches kept the GPU for longer than the timeout.
    Busy,
    /// The cap on collected kernels was reached.
    Limit,
    /// It came from another thread than the closure's.
    OtherThread,
    /// The filters by name, skip and count passed it over.
    Filtered,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::WouldHang => "could hang under replay",
            Self::Graph => "a graph launch",
            Self::Capture => "during a stream capture",
            Self::Unsupported => "a launch that CUPTI cannot profile",
            Self::Busy => "other threads kept the GPU",
            Self::Limit => "past the cap on collected kernels; raise `limit`, or `stream` the results",
            Self::OtherThread => "from another thread; `start` covers them all",
            Self::Filtered => "filtered out",
        })
    }
}

/// The launches of one kernel that were skipped for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Skipped {
    /// The kernel's demangled name, or `(graph)`.
    pub name: String,
    /// Why.
    pub reason: SkipReason,
    /// How many launches.
    pub launches: u64,
}

/// Profiled kernels in order of launch, and the launches that were left out. Printed, it is a table for each kernel,
/// and up to ten names for each reason to skip; `{:.5}` prints the first five tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub(super) kernels: Vec<Kernel>,
    pub(super) skipped: Vec<Skipped>,
    /// How many more kernels went to a sink.
    pub(super) streamed: u64,
}

impl Profile {
    /// The kernels that were profiled and not streamed.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// Every launch that was not profiled, with the reason.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// Whether launches were left out because the [cap](super::Counters::limit) was reached.
    pub fn is_capped(&self) -> bool {
        self.skipped.iter().any(|skipped| skipped.reason == SkipReason::Limit)
    }
}

/// Joins the profiles of several stretches or processes, in the order given.
impl FromIterator<Profile> for Profile {
    fn from_iter<I: IntoIterator<Item = Profile>>(profiles: I) -> Self {
        let (mut kernels, mut counts, mut streamed) = (Vec::new(), BTreeMap::new(), 0);
        for profile in profiles {
            kernels.extend(profile.kernels);
            streamed += profile.streamed;
            for Skipped { name, reason, launches } in profile.skipped {
                *counts.entry((reason, name)).or_default() += launches;
            }
        }
        let skipped = counts.into_iter().map(|((reason, name), launches)| Skipped { name, reason, launches });
        Self { kernels, skipped: skipped.collect(), streamed }
    }
}

impl IntoIterator for Profile {
    type Item = Kernel;
    type IntoIter = std::vec::IntoIter<Kernel>;

    fn into_iter(self) -> Self::IntoIter {
        self.kernels.into_iter()
    }
}

impl<'a> IntoIterator for &'a Profile {
    type Item = &'a Kernel;
    type IntoIter = std::slice::Iter<'a, Kernel>;

    fn into_iter(self) -> Self::IntoIter {
        self.kernels.iter()
    }
}
