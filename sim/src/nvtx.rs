//! NVTX ranges through NVIDIA's own library, for a process on a simulated node.
//!
//! As in any program, they reach CUPTI only if `NVTX_INJECTION64_PATH` names it before the first call.
//!
//! ```no_run
//! sim::nvtx::range("forward", || println!("launch here"));
//! ```

use std::ffi::{c_char, c_int};

use crate::build::NVTX_LIBRARY;
use crate::control::{call, text};

/// Runs `body` inside a range.
pub fn range<R>(name: &str, body: impl FnOnce() -> R) -> R {
    let name = text(name);
    call!(NVTX_LIBRARY, nvtxRangePushA(name.as_ptr() => *const c_char) -> c_int);
    let output = body();
    call!(NVTX_LIBRARY, nvtxRangePop() -> c_int);
    output
}
