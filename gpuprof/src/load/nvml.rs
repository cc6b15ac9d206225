//! libnvidia-ml.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use once_cell::sync::OnceCell;

use super::search::{Opened, open_driver};
use super::{Failure, Found, Library, Reason, check};

/// NVML, initialised. It is never shut down, since an embedded DCGM engine shares it.
pub(crate) fn nvml() -> Result<&'static Nvml, Failure> {
    static NVML: OnceCell<Nvml> = OnceCell::new();
    NVML.get_or_try_init(|| {
        let path = open()?.path;
        checked("nvmlInit_v2", Nvml::builder().lib_path(path.as_os_str()).init())
    })
}

/// NVML's file. Its version is a string, which [`nvml`] gives.
pub(crate) fn nvml_found() -> Option<Found> {
    Some(Found { path: open().ok()?.path, version: None })
}

/// As [`check`], for a call made through nvml-wrapper.
pub(crate) fn checked<T>(call: &'static str, result: Result<T, NvmlError>) -> Result<T, Failure> {
    match result {
        Ok(value) => check(Library::Nvml, call, 0).map(|()| value),
        Err(NvmlError::FailedToLoadSymbol(_)) => {
            Err(Failure::new(Library::Nvml, call, Reason::MissingSymbol))
        }
        Err(error) => {
            let status = u32::from(error) as i32;
            check(Library::Nvml, call, status).and(Err(Failure::new(
                Library::Nvml,
                call,
                Reason::Status(status),
            )))
        }
    }
}

fn open() -> Result<Opened, Failure> {
    open_driver(Library::Nvml, "libnvidia-ml.so.1", "nvmlInit_v2")
}
