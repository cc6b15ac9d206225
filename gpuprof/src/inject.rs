//! For a tool that profiles other programs, as `gpuprof run` does.
//!
//! The driver loads the library that `CUDA_INJECTION64_PATH` names into each CUDA process, and calls it from `cuInit`:
//!
//! ```no_run
//! #[unsafe(no_mangle)]
//! extern "C" fn InitializeInjection() -> std::ffi::c_int {
//!     let tracer = gpuprof::Tracer::new().stream_to(format!("{}.json", std::process::id()));
//!     // SAFETY: this is the driver's call.
//!     match unsafe { gpuprof::inject::during_cuda_init(|| tracer.start()) } {
//!         Ok(recording) => std::mem::forget(recording),
//!         Err(error) => eprintln!("{error}"),
//!     }
//!     1
//! }
//! ```

use std::path::PathBuf;

use crate::diagnosis::{Tried, explain};
pub use crate::load::during_cuda_init;
use crate::{Result, load};

/// The libcupti that suits this machine, for another process's `GPUPROF_CUPTI_LIB` and `NVTX_INJECTION64_PATH`.
///
/// # Errors
///
/// [`Error::Setup`](crate::Error::Setup) with no driver or no such library.
pub fn cupti_path() -> Result<PathBuf> {
    load::cupti_file().map_err(|failure| explain(Tried::Trace, failure))
}
