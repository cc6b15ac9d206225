//! What a trace is made of.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Scope;

bitflags::bitflags! {
    /// Which activities a trace records. Fewer kinds cost the program less. The default is all but [`NVTX`](Self::NVTX).
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Kinds: u32 {
        /// Kernels, including those of graphs.
        const KERNELS = 1;
        /// Copies to, from, within and between GPUs.
        const COPIES = 1 << 1;
        /// Memsets.
        const MEMSETS = 1 << 2;
        /// Allocations and frees.
        const MEMORY = 1 << 3;
        /// Waits for events, streams and contexts.
        const WAITS = 1 << 4;
        /// Calls of the CUDA driver and runtime.
        const CALLS = 1 << 5;
        /// [Scopes](Scope). To find the scope of GPU work, CUPTI must time calls even without [`CALLS`](Self::CALLS).
        const SCOPES = 1 << 6;
        /// NVTX ranges, as scopes. `NVTX_INJECTION64_PATH` must name libcupti before the program's first NVTX call.
        const NVTX = 1 << 7;
        /// Everything that keeps a GPU busy.
        const GPU = Self::KERNELS.bits() | Self::COPIES.bits() | Self::MEMSETS.bits();
    }
}

impl Default for Kinds {
    fn default() -> Self {
        Self::all() - Self::NVTX
    }
}

/// One thing that happened, lent by a [`Trace`](super::Trace) or a [`Batch`](super::Batch).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The kernel's demangled name, the function, the scope, or a description such as `Memcpy HtoD (Pinned -> Device)`.
    pub name: &'a str,
    /// When it began, on CUPTI's clock: since the Unix epoch, except under WSL2.
    pub start: Duration,
    /// How long it took. Zero for allocations, frees and counters.
    pub duration: Duration,
    /// The number that a call shares with the work that it caused.
    pub correlation: Option<u32>,
    /// The innermost scope around the call that caused this. For [`Activity::Scope`], that scope. Calls have none.
    pub scope: Option<&'a Scope>,
    /// What it was.
    pub activity: &'a Activity,
}

/// The kind of a [`Record`], with its details.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activity {
    /// A kernel ran.
    Kernel(Kernel),
    /// Memory was copied.
    Memcpy(Transfer),
    /// Memory was filled.
    Memset(Transfer),
    /// Memory was allocated.
    Allocation(Memory),
    /// Memory was freed.
    Free(Memory),
    /// A thread or a stream waited for the GPU.
    Wait(Wait),
    /// The program called CUDA.
    Call(Call),
    /// A thread was inside a scope.
    Scope(Visit),
    /// A value that the program added to the trace, such as a DCP field.
    Counter(Counter),
}

impl Activity {
    /// Where it ran, if it kept a GPU busy: a kernel, a copy or a memset.
    #[inline]
    pub fn queue(&self) -> Option<Queue> {
        match self {
            Self::Kernel(Kernel { queue, .. })
            | Self::Memcpy(Transfer { queue, .. })
            | Self::Memset(Transfer { queue, .. }) => Some(*queue),
            _ => None,
        }
    }

    /// The kinds that ask for this record. Counters need no asking.
    pub(super) fn kinds(&self) -> Kinds {
        match self {
            Self::Kernel(_) => Kinds::KERNELS,
            Self::Memcpy(_) => Kinds::COPIES,
            Self::Memset(_) => Kinds::MEMSETS,
            Self::Allocation(_) | Self::Free(_) => Kinds::MEMORY,
            Self::Wait(_) => Kinds::WAITS,
            Self::Call(_) => Kinds::CALLS,
            Self::Scope(Visit { nvtx: false, .. }) => Kinds::SCOPES,
            Self::Scope(Visit { nvtx: true, .. }) => Kinds::NVTX,
            Self::Counter(_) => Kinds::empty(),
        }
    }
}

/// A stream on a GPU, by CUPTI's ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Queue {
    /// The GPU's number in CUDA's order.
    pub device: u32,
    /// The context.
    pub context: u32,
    /// The stream. The default stream has a number too, often 7.
    pub stream: u32,
}

/// A kernel's launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Kernel {
    /// Where it ran.
    pub queue: Queue,
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u16; 3],
    /// Registers of a thread.
    pub registers: u16,
    /// Shared memory of a block, static and dynamic.
    pub shared_bytes: u32,
    /// The graph that it was a node of.
    pub graph: Option<std::num::NonZeroU32>,
}

/// A copy or a memset. The record's name gives the direction and the kinds of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Transfer {
    /// Where it ran.
    pub queue: Queue,
    /// How much it wrote.
    pub bytes: u64,
    /// The graph that it was a node of.
    pub graph: Option<std::num::NonZeroU32>,
}

/// A block of memory. The record's name gives its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Memory {
    /// The GPU's number in CUDA's order.
    pub device: u32,
    /// Its address.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
}

/// A wait. The record's name says for what, such as `Stream Sync`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The GPU, where CUPTI has said which one the context is on.
    pub device: Option<u32>,
    /// The context.
    pub context: u32,
    /// The stream, if the wait concerned one.
    pub stream: Option<u32>,
}

/// A call of the CUDA driver or runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Call {
    /// The system's id of the calling thread.
    pub thread: u32,
    /// Whether the function is the runtime's, not the driver's.
    pub runtime: bool,
    /// CUPTI's id of the function.
    pub id: u32,
    /// What it returned: a `CUresult` or a `cudaError_t`.
    pub status: u32,
    /// Whether the function can give work to a GPU, so that an arrow starts from it.
    pub(super) launches: bool,
}

/// A thread's stay in a scope. An async span makes one for each poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Visit {
    /// The system's id of the thread.
    pub thread: u32,
    /// Whether the scope is an NVTX range.
    pub nvtx: bool,
    /// Whether every scope that the thread entered later had ended first.
    pub(super) nested: bool,
}

/// A sample on a counter track.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counter {
    /// The GPU's number in CUDA's order, if CUDA sees that GPU.
    pub device: Option<u32>,
    /// The value, which is finite.
    pub value: f64,
}
