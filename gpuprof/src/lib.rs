//! Profile a program's own NVIDIA GPU work.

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
pub use trace::{Trace, Tracer, scope, trace};
pub use watch::{Field, Watch};
