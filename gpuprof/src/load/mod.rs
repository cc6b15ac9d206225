//! Finds and loads NVIDIA's libraries, and checks the statuses that they return.
//!
//! A library that loaded stays for the life of the process. A failure is not remembered, so a later try can work.

mod cuda;
mod cupti;
mod dcgm;
mod failure;
mod folders;
mod nvml;
mod search;
mod seen;

use std::ops::Deref;
use std::path::PathBuf;

pub use cuda::during_cuda_init;
pub(crate) use cuda::{Cuda, cuda, inside_cuda_init};
pub(crate) use cupti::{Cupti, cupti, cupti_file, cupti_offline, forked, load_nvperf, load_nvperf_host};
pub(crate) use dcgm::{Dcgm, dcgm};
pub use failure::Library;
pub(crate) use failure::{Failure, Reason, check};
pub(crate) use nvml::{Nvml, nvml};
pub(crate) use seen::{Version, seen};

/// A library's function table, and where it came from.
pub(crate) struct Loaded<T> {
    table: T,
    pub library: Library,
    pub path: PathBuf,
    /// As the library numbers itself: 12040 for CUDA 12.4, 24 for CUPTI 12.6, 3 or 4 for DCGM; 0 if unknown.
    pub version: u32,
}

impl<T> Deref for Loaded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.table
    }
}

impl<T> std::fmt::Debug for Loaded<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} at {}", self.library, self.version, self.path.display())
    }
}

/// A library's status type, whose 0 is success.
pub(crate) trait Status {
    fn code(self) -> i32;
}

impl Status for cupti_sys::CUresult {
    fn code(self) -> i32 {
        self.0 as i32
    }
}

impl Status for cupti_sys::CUptiResult {
    fn code(self) -> i32 {
        self.0 as i32
    }
}

impl Status for dcgm_sys::dcgmReturn_t {
    fn code(self) -> i32 {
        self.0
    }
}

impl Status for nvml_wrapper_sys::bindings::nvmlReturn_t {
    fn code(self) -> i32 {
        self as i32
    }
}

/// Calls a function of a [`Loaded`] library and checks its status: `call!(cupti.cuptiFinalize())`.
///
/// It needs an `unsafe` block. In a forked child, where CUPTI hangs, a CUPTI call fails without being made.
macro_rules! call {
    ($loaded:ident . $function:ident ( $($argument:expr),* $(,)? )) => {{
        use $crate::load::{Failure, Library, Reason, Status};
        let name = stringify!($function);
        match &$loaded.$function {
            _ if $loaded.library == Library::Cupti && $crate::load::forked() => Err(Failure::forked()),
            Ok(function) => $crate::load::check($loaded.library, name, Status::code(function($($argument),*))),
            Err(_) => Err(Failure::new($loaded.library, name, Reason::MissingSymbol)),
        }
    }};
}
pub(crate) use call;

/// A variable's value without the spaces around it. An empty one counts as unset, and so does any in a set-uid or
/// `setcap` program, where whoever sets it could otherwise run their own code with the program's privileges.
fn variable(name: &str) -> Option<std::ffi::OsString> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: getauxval has no preconditions.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let value = std::env::var_os(name).filter(|_| !privileged)?;
    Some(std::ffi::OsStr::from_bytes(value.as_bytes().trim_ascii()).to_owned())
        .filter(|value| !value.is_empty())
}
