//! The CUDA driver.

use once_cell::sync::OnceCell;

use super::search::{not_loaded, open_driver};
use super::{Failure, Library, Loaded, call};

pub(crate) type Cuda = Loaded<cupti_sys::Cuda>;

/// The driver, initialised and with at least one GPU.
pub(crate) fn cuda() -> Result<&'static Cuda, Failure> {
    static INITIALISED: OnceCell<()> = OnceCell::new();
    let cuda = uninitialised()?;
    // Not under the cell's lock: cuInit runs callbacks, and whatever they call may come back here.
    if INITIALISED.get().is_none() {
        // SAFETY: cuInit takes no pointers, and may be called any number of times.
        unsafe { call!(cuda.cuInit(0)) }?;
        let _ = INITIALISED.set(());
    }
    Ok(cuda)
}

/// The driver's library. Its version is 0 where it gives none, as the toolkit's stub does.
pub(super) fn uninitialised() -> Result<&'static Cuda, Failure> {
    static CUDA: OnceCell<Cuda> = OnceCell::new();
    CUDA.get_or_try_init(|| {
        let opened = open_driver(Library::Cuda, "libcuda.so.1", "cuInit")?;
        // SAFETY: it is libcuda, whose functions have the declared signatures.
        let table = unsafe { cupti_sys::Cuda::from_library(opened.handle) }
            .map_err(|error| not_loaded(Library::Cuda, vec![error.to_string()]))?;
        let cuda = Loaded { table, library: Library::Cuda, path: opened.path, version: 0 };
        let mut version = 0;
        // SAFETY: the pointer is valid, and this call needs no cuInit.
        let known = unsafe { call!(cuda.cuDriverGetVersion(&mut version)) }.is_ok();
        Ok(Loaded { version: if known { version as u32 } else { 0 }, ..cuda })
    })
}
