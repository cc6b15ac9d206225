//! Profile a program's own NVIDIA GPU work.

pub mod callbacks;
mod claim;
mod context;
pub mod counters;
mod device;
pub mod diagnosis;
pub mod doctor;
mod error;
mod load;
pub mod trace;
#[cfg(feature = "tracing")]
pub mod tracing;
pub mod watch;

pub use callbacks::{Callbacks, Domains};
pub use counters::Counters;
pub use error::{Error, Result};
