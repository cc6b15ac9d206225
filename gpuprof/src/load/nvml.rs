//! libnvidia-ml.

use std::ffi::CStr;
use std::path::PathBuf;

use nvml_wrapper_sys::bindings::NvmlLib;
use once_cell::sync::OnceCell;

use super::search::{Opened, not_loaded, open_driver, release_in_name};
use super::{Failure, Library, Loaded, call};

pub(crate) type Nvml = Loaded<NvmlLib>;

static NVML: OnceCell<Nvml> = OnceCell::new();

/// NVML, initialised. It is never shut down, since an embedded DCGM engine shares it.
pub(crate) fn nvml() -> Result<&'static Nvml, Failure> {
    NVML.get_or_try_init(|| {
        let opened = open()?;
        // By path, since these bindings take the handles of another release of libloading.
        // SAFETY: it is NVML, loaded for good, and its functions have the declared signatures.
        let table = unsafe { NvmlLib::new(&opened.path) }
            .map_err(|error| not_loaded(Library::Nvml, vec![error.to_string()]))?;
        let nvml = Loaded { table, library: Library::Nvml, path: opened.path, version: 0 };
        // SAFETY: it takes no arguments.
        unsafe { call!(nvml.nvmlInit_v2()) }?;
        Ok(nvml)
    })
}

/// The file's name gives the library's own release, also when that is why it refuses to start.
pub(super) fn seen() -> Option<(PathBuf, Option<String>)> {
    let path = open().ok()?.path;
    let release = release_in_name(&path).filter(|release| release.contains('.')).or_else(|| {
        let (nvml, mut text) = (NVML.get()?, [0u8; 80]);
        // SAFETY: the buffer is as long as stated.
        unsafe { call!(nvml.nvmlSystemGetDriverVersion(text.as_mut_ptr().cast(), text.len() as u32)) }
            .ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
    });
    Some((path, release))
}

fn open() -> Result<Opened, Failure> {
    open_driver(Library::Nvml, "libnvidia-ml.so.1", "nvmlInit_v2")
}
