//! Raw bindings to the part of NVIDIA's libdcgm that watches fields, for DCGM 3 and 4.
//!
//! Nothing is linked: [`Dcgm`] is a table of function pointers, filled at run time. Each entry is a `Result`, so a
//! symbol that a release lacks is an error of that call alone. For a safe API, use the `gpuprof` crate.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // SAFETY: this is NVIDIA's library, whose initialisers do no harm.
//! let dcgm = unsafe { dcgm_sys::Dcgm::new("libdcgm.so.4") }?;
//! let version_info = dcgm.dcgmVersionInfo.as_ref().map_err(|error| error.to_string())?;
//! let mut info = dcgm_sys::dcgmVersionInfo_v2::new();
//! // SAFETY: the pointer is valid for the call.
//! let status = unsafe { version_info(&mut info) };
//! println!("status {}: {}", status.0, dcgm_sys::text(&info.rawBuildInfoString));
//! // libdcgm must never be unloaded.
//! std::mem::forget(dcgm);
//! # Ok(())
//! # }
//! ```
//!
//! The declarations come from this crate's own header, `include/dcgm.h`. C enums are integer newtypes: an unknown
//! value is data. A struct with a version tag has a `new` that sets it.

use std::borrow::Cow;
use std::ffi::c_char;

#[allow(missing_docs, missing_debug_implementations, nonstandard_style)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    include!("bindings.rs");
}

pub use bindings::*;

macro_rules! versioned {
    ($($name:ident = $version:literal),*) => {$(
        impl $name {
            /// All zeros, with the version tag set. libdcgm refuses any other tag with `DCGM_ST_VER_MISMATCH`.
            pub fn new() -> Self {
                Self { version: size_of::<Self>() as u32 | $version << 24, ..Self::default() }
            }
        }
    )*};
}

versioned!(
    dcgmConnectV2Params_v2 = 2,
    dcgmVersionInfo_v2 = 2,
    dcgmMigHierarchy_v2 = 2,
    dcgmAllFieldGroup_v1 = 1
);

/// The text in one of libdcgm's character arrays: up to the first NUL, or all of it where there is none.
pub fn text(array: &[c_char]) -> Cow<'_, str> {
    let length = array.iter().position(|&character| character == 0).unwrap_or(array.len());
    // SAFETY: `c_char` and `u8` have one layout, and `length` is within the array.
    String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(array.as_ptr().cast(), length) })
}
