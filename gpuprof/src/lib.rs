//! Profile a program's own NVIDIA GPU work, and learn exactly why when the machine refuses.
//!
//! ```no_run
//! use gpuprof::{Counters, Error};
//!
//! # fn forward() {}
//! # fn main() -> gpuprof::Result<()> {
//! // Where did the time go? This needs no privilege.
//! let (_output, trace) = gpuprof::trace(|| forward());
//! let trace = trace?;
//! println!("{}", trace.summary());
//! trace.save("forward.json")?;
//!
//! // What limits each kernel?
//! match Counters::new(["speed-of-light"]).per_kernel(|| forward()).1 {
//!     Ok(profile) => println!("{profile}"),
//!     Err(Error::PermissionDenied(why)) => eprintln!("{}", why.remedy()),
//!     Err(Error::Conflict(why)) => eprintln!("the counters are held by {:?}", why.holder()),
//!     Err(other) => return Err(other),
//! }
//! # Ok(())
//! # }
//! ```
//!
//! | To learn | Use | Privilege |
//! |---|---|---|
//! | Where the GPU's time went | [`trace()`], [`Tracer`] and [`scope`] | None |
//! | What limits a kernel | [`Counters`] | The driver's, by default |
//! | How much of each GPU is in use | [`Watch`] | None from Hopper on, or through a host engine |
//! | Each launch or CUDA call, as it happens | [`Callbacks`] | None |
//! | What works on this machine, and why not | [`doctor()`] | None |
//!
//! NVIDIA's libraries are found and loaded at run time, so building needs no CUDA toolkit. gpuprof sees all of the
//! process's GPU work, whichever crate or library launched it.
//!
//! # Features
//!
//! - `criterion`: the module `criterion`, with measurements of GPU time and of hardware counters.
//! - `tracing`: the module `tracing`, with a layer that turns spans into scopes.

pub mod callbacks;
mod claim;
mod context;
pub mod counters;
#[cfg(feature = "criterion")]
pub mod criterion;
mod device;
pub mod diagnosis;
pub mod doctor;
mod error;
pub mod inject;
mod load;
pub mod trace;
#[cfg(feature = "tracing")]
pub mod tracing;
pub mod watch;

pub use callbacks::{Callbacks, Domains};
pub use counters::Counters;
pub use doctor::doctor;
pub use error::{Error, Result};
pub use trace::{Scope, Trace, Tracer, scope, trace};
pub use watch::{Field, Watch};
