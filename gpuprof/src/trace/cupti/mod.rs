//! The part of tracing that faces CUPTI.

pub mod activities;
pub mod buffers;
pub mod clock;
pub mod decode;
mod names;
mod walk;

pub use names::gives_work;
