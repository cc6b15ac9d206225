//! Reaches the program's CUDA contexts from gpuprof's own threads.

use std::ptr::null_mut;

use cupti_sys::{
    CU_STREAM_CAPTURE_STATUS_NONE, CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_INVALID_CONTEXT, CUdevice,
};

use crate::callbacks::{Context, Stream};
use crate::load::{Cuda, Failure, call};

/// The calling thread's current context, unless it has been destroyed: a released primary context stays current.
pub(crate) fn current(cuda: &Cuda) -> Result<Option<Context>, Failure> {
    let gone =
        [CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_CONTEXT_IS_DESTROYED].map(|status| Some(status.0 as i32));
    let (mut raw, mut capture) = (null_mut(), CU_STREAM_CAPTURE_STATUS_NONE);
    // SAFETY: the pointers are valid. The second call is one that changes nothing and needs a live context.
    let asked = unsafe {
        call!(cuda.cuCtxGetCurrent(&mut raw))?;
        call!(cuda.cuStreamIsCapturing(Stream::LEGACY.as_raw(), &mut capture))
    };
    Ok(Context::new(raw).filter(|_| !asked.is_err_and(|failure| gone.contains(&failure.status()))))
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
