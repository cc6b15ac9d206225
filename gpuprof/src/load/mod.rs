//! Finds and loads NVIDIA's libraries, and checks the statuses that they return.

mod failure;

pub use failure::Library;
pub(crate) use failure::{Failure, Reason, check};
