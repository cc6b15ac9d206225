//! Raw bindings to NVIDIA's CUPTI, and to the few CUDA driver calls that a profiler needs.
//!
//! Nothing is linked: [`Cupti`] and [`Cuda`] are tables of function pointers, filled at run time. Each entry is a
//! `Result`, so a symbol that a release lacks is an error of that call alone. For a safe API, use the `gpuprof` crate.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // SAFETY: this is NVIDIA's library, and a working driver is installed; without one, CUPTI 13.2 crashes.
//! let cupti = unsafe { cupti_sys::Cupti::new("libcupti.so.13") }?;
//! let get_version = cupti.cuptiGetVersion.as_ref().map_err(|error| error.to_string())?;
//! let mut version = 0;
//! // SAFETY: the pointer is valid for the call.
//! let status = unsafe { get_version(&mut version) };
//! println!("status {}, version {version}", status.0);
//! // CUPTI must never be unloaded.
//! std::mem::forget(cupti);
//! # Ok(())
//! # }
//! ```
//!
//! The declarations come from CUDA 13.0's headers, and tests check their layouts against other releases. Activity
//! records only grow at the end, so each is declared in its CUDA 11.8 form, which every later record starts with. C
//! enums are integer newtypes: an unknown value is data. A struct with a `structSize` has a `new` that sets it.

macro_rules! sized {
    ($params:ident, $size:ident) => {
        impl $params {
            /// All zeros, with `structSize` set.
            pub fn new() -> Self {
                Self { structSize: $size as usize, ..Self::default() }
            }
        }
    };
}

#[allow(missing_docs, missing_debug_implementations, nonstandard_style)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    include!("bindings/types.rs");
    include!("bindings/cuda.rs");
    include!("bindings/cupti.rs");
}

pub use bindings::*;
