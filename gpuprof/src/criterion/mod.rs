//! Measurements for the `criterion` crate: GPU time and hardware counters. They need the feature `criterion`.
//!
//! ```no_run
//! use criterion::Criterion;
//! use gpuprof::criterion::{ColdL2, GpuTime};
//!
//! # fn launch() {}
//! fn main() -> gpuprof::Result<()> {
//!     let mut criterion = Criterion::default().with_measurement(GpuTime::new()?).configure_from_args();
//!     criterion.bench_function("warm", |bencher| bencher.iter(|| launch()));
//!     criterion.bench_function("cold", |bencher| bencher.iter_cold(|| launch()));
//!     Ok(())
//! }
//! ```
//!
//! The routine only launches its work, and need not wait for it. [`GpuTime`] needs no privilege; [`GpuCounter`] needs what
//! [`Counters`](crate::Counters) do. Both warn on standard error while the GPU is throttled or shared.
//!
//! # Panics
//!
//! Criterion has no way to pass on an error, so a measurement that fails part-way panics with it. So does a sample that ran
//! nothing on the GPU.

mod cold;
mod conditions;
mod counter;
mod time;

pub use cold::ColdL2;
pub use counter::GpuCounter;
pub use time::GpuTime;

use crate::{Error, Result};

fn or_panic<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("gpuprof: {error}"))
}

fn nothing_ran() -> Error {
    Error::Incomplete("an iteration of the benchmark ran nothing on the GPU".into())
}

/// Criterion divides by the spread of its samples, and its plots panic where that is zero. This moves a value by less than
/// one part in a billion, far below what criterion prints or takes for a change.
fn spread(value: f64) -> f64 {
    use std::sync::atomic::{AtomicU32, Ordering};
    static SAMPLE: AtomicU32 = AtomicU32::new(0);
    let step = SAMPLE.fetch_add(1, Ordering::Relaxed).wrapping_mul(37) % 101;
    value * (1.0 + (f64::from(step) - 50.0) * 1e-11)
}
