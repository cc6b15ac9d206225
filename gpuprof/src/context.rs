//! Reaches the program's CUDA contexts from gpuprof's own threads.

use std::ptr::null_mut;

use cupti_sys::CUdevice;

use crate::callbacks::Context;
use crate::load::{Cuda, Failure, call};

/// The calling thread's current context.
pub(crate) fn current(cuda: &Cuda) -> Result<Option<Context>, Failure> {
    let mut raw = null_mut();
    // SAFETY: the pointer is valid.
    unsafe { call!(cuda.cuCtxGetCurrent(&mut raw)) }.map(|()| Context::new(raw))
}

/// Runs `work` with `context` current on this thread.
///
/// # Safety
///
/// `context` is not destroyed meanwhile.
pub(crate) unsafe fn within<T>(
    cuda: &Cuda,
    context: Context,
    work: impl FnOnce() -> T,
) -> Result<T, Failure> {
    // SAFETY: the caller's promise.
    unsafe { call!(cuda.cuCtxPushCurrent_v2(context.as_raw())) }?;
    let output = work();
    // SAFETY: the pointer is valid, and this pops what was pushed above.
    unsafe { call!(cuda.cuCtxPopCurrent_v2(&mut null_mut())) }.map(|()| output)
}

/// A GPU's primary context, which lives at least as long as this does.
#[derive(Debug)]
pub(crate) struct Primary {
    cuda: &'static Cuda,
    device: CUdevice,
    pub context: Context,
}

impl Primary {
    /// Creates the context if the program has not.
    pub(crate) fn retain(cuda: &'static Cuda, device: CUdevice) -> Result<Option<Self>, Failure> {
        let mut raw = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(cuda.cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        Ok(Context::new(raw).map(|context| Self { cuda, device, context }))
    }

    /// Those that the program has in use.
    pub(crate) fn active(cuda: &'static Cuda) -> Result<Vec<Self>, Failure> {
        let (mut count, mut all) = (0, Vec::new());
        // SAFETY: the pointer is valid.
        unsafe { call!(cuda.cuDeviceGetCount(&mut count)) }?;
        for device in 0..count {
            let (mut flags, mut active) = (0, 0);
            // SAFETY: the pointers are valid.
            unsafe { call!(cuda.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
            if active != 0 {
                all.extend(Self::retain(cuda, device)?);
            }
        }
        Ok(all)
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        let cuda = self.cuda;
        // SAFETY: it gives back this value's own reference.
        let _ = unsafe { call!(cuda.cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}
