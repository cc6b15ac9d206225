//! The CUDA driver.

use std::cell::Cell;

use once_cell::sync::OnceCell;

use super::search::{not_loaded, open_driver};
use super::{Failure, Library, Loaded, call};

pub(crate) type Cuda = Loaded<cupti_sys::Cuda>;

thread_local! {
    static INSIDE_INIT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `start` where the driver cannot be asked anything yet: in the `InitializeInjection` of a library named by
/// `CUDA_INJECTION64_PATH`. Traces, counters and callbacks that it starts skip their checks of the driver.
///
/// # Safety
///
/// The driver has called this library's `InitializeInjection`. With no driver, some CUPTI releases crash.
pub unsafe fn during_cuda_init<T>(start: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            INSIDE_INIT.set(self.0);
        }
    }
    let _restore = Restore(INSIDE_INIT.replace(true));
    start()
}

pub(crate) fn inside_cuda_init() -> bool {
    INSIDE_INIT.get()
}

/// The driver, initialised and with at least one GPU.
pub(crate) fn cuda() -> Result<&'static Cuda, Failure> {
    static INITIALISED: OnceCell<()> = OnceCell::new();
    let cuda = uninitialised()?;
    // Not under the cell's lock: cuInit runs callbacks, and whatever they call may come back here.
    if INITIALISED.get().is_none() {
        if !inside_cuda_init() {
            // SAFETY: cuInit takes no pointers, and may be called any number of times.
            unsafe { call!(cuda.cuInit(0)) }?;
        }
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
