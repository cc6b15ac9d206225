//! Where GPU time went: kernels, copies and calls, timed by the GPU itself. It needs no privilege.
//!
//! ```no_run
//! # fn encode() {}
//! # fn decode() {}
//! # fn main() -> gpuprof::Result<()> {
//! let ((), trace) = gpuprof::trace(|| {
//!     encode();
//!     let _decode = gpuprof::scope("decode");
//!     decode();
//! });
//! let trace = trace?;
//! println!("{}", trace.summary());
//! trace.save("forward.pftrace")?; // or .json, for tools that read PyTorch's traces
//! # Ok(())
//! # }
//! ```
//!
//! For long runs, a [`Tracer`] streams to files or to your own [`Sink`], or keeps only the last few seconds. Traces may
//! overlap: each holds all of the process's work in its time, and [`Scope`]s tell requests apart. Memory is bounded, the
//! program's threads never wait for a consumer, and whatever is lost is counted in [`Losses`].

mod attribute;
mod batch;
mod bell;
mod collector;
mod cupti;
mod engine;
mod export;
mod feed;
mod finished;
mod info;
mod name;
mod pipeline;
mod readings;
mod record;
mod recording;
pub(crate) mod scope;
mod session;
mod sink;
mod store;
mod summary;
mod tracer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use batch::Batch;
pub use engine::detach;
pub use export::{Export, Format, Journal};
#[doc(hidden)]
pub use feed::Feed;
pub use finished::Trace;
pub use info::{Gpu, Info, Losses};
pub use record::{Activity, Call, Counter, Kernel, Kinds, Memory, Queue, Record, Transfer, Visit, Wait};
pub use recording::Recording;
pub use scope::{Entered, Scope, scope};
pub use sink::Sink;
pub use summary::{GpuTime, Row, Summarizer, Summary};
pub use tracer::Tracer;

/// Traces the process while `work` runs, then waits for the GPU work launched meanwhile.
///
/// `work` always runs and its output always comes back, even where tracing fails. The errors are those of
/// [`Tracer::start`] and [`Recording::finish`].
pub fn trace<T>(work: impl FnOnce() -> T) -> (T, crate::Result<Trace>) {
    Tracer::new().run(work)
}

/// None of the program's code runs under these locks, so a poisoned one holds nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
