//! A simulated GPU node, and the harness that runs each test on it or on a real GPU.
//!
//! ```no_run
//! use sim::{Cupti, Node, Test};
//!
//! fn main() -> std::process::ExitCode {
//!     sim::main([
//!         Test::new("adds_vectors", || assert!(sim::example("vector_add").status().unwrap().success()))
//!             .cupti(Cupti::SIMULATED),
//!         Test::new("is_refused", || assert!(!sim::example("callback_profiling").status().unwrap().success()))
//!             .on([Node::denied()]),
//!     ])
//! }
//! ```

mod build;
mod cache;
pub mod control;
pub mod engine;
mod harness;
mod node;
pub mod nvtx;
mod process;
mod replay;
mod supervise;
pub mod wheels;

pub use harness::{Test, in_role, main};
pub use node::{Node, Running, simulated};
pub use process::{Holder, cli, example, hold, role, root, target, unprivileged};
pub use supervise::{Ending, ignore, supervise};
pub use wheels::Cupti;
