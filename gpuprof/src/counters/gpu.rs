//! What counters need to know of a GPU and its contexts.

use std::ptr::null_mut;

use cupti_sys::*;

use super::host::owned;
use crate::callbacks::{Context, Stream};
use crate::load::{self, Cuda, Cupti, Failure, Library, Reason, call};

/// Fails on a CUPTI before 12.6, which has no range profiler.
pub(super) fn require_range_profiler(cupti: &Cupti) -> Result<(), Failure> {
    let missing = |_| Failure::new(Library::Cupti, "cuptiRangeProfilerEnable", Reason::MissingSymbol);
    cupti.cuptiRangeProfilerEnable.as_ref().map(drop).map_err(missing)
}

/// The chip of the GPU with this ordinal, once the profiler is initialised and known to support that GPU.
pub(super) fn chip(cupti: &Cupti, device: u32) -> Result<String, Failure> {
    require_range_profiler(cupti)?;
    load::load_nvperf(cupti);
    let mut support = CUpti_Profiler_DeviceSupported_Params {
        cuDevice: device as CUdevice,
        api: CUPTI_PROFILER_RANGE_PROFILING,
        ..CUpti_Profiler_DeviceSupported_Params::new()
    };
    // SAFETY: the structs are sized. Nothing follows a failed initialisation, after which other calls can crash.
    unsafe {
        call!(cupti.cuptiProfilerInitialize(&mut CUpti_Profiler_Initialize_Params::new()))?;
        call!(cupti.cuptiProfilerDeviceSupported(&mut support))?;
    }
    if let Some(status) = refusal(&support) {
        return Err(Failure::new(
            Library::Cupti,
            "cuptiProfilerDeviceSupported",
            Reason::Status(status.0 as i32),
        ));
    }
    let mut name = CUpti_Device_GetChipName_Params {
        deviceIndex: device as usize,
        ..CUpti_Device_GetChipName_Params::new()
    };
    // SAFETY: the struct is sized, and the name that comes back is a C string.
    unsafe {
        call!(cupti.cuptiDeviceGetChipName(&mut name))?;
        Ok(owned(name.pChipName))
    }
}

/// The status that CUPTI's other calls give for the same reason.
fn refusal(support: &CUpti_Profiler_DeviceSupported_Params) -> Option<CUptiResult> {
    let refused = |level| {
        matches!(level, CUPTI_PROFILER_CONFIGURATION_UNSUPPORTED | CUPTI_PROFILER_CONFIGURATION_DISABLED)
    };
    let vgpu_disabled = support.vGpu == CUPTI_PROFILER_CONFIGURATION_DISABLED;
    let reasons = [
        (refused(support.sli), CUPTI_ERROR_SLI_DEVICE_NOT_SUPPORTED),
        (vgpu_disabled, CUPTI_ERROR_VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES),
        (refused(support.vGpu), CUPTI_ERROR_VIRTUALIZED_DEVICE_NOT_SUPPORTED),
        (refused(support.confidentialCompute), CUPTI_ERROR_CONFIDENTIAL_COMPUTING_NOT_SUPPORTED),
        (refused(support.cmp), CUPTI_ERROR_CMP_DEVICE_NOT_SUPPORTED),
        (refused(support.wsl), CUPTI_ERROR_WSL_DEVICE_NOT_SUPPORTED),
    ];
    let reason = reasons.into_iter().find_map(|(applies, status)| applies.then_some(status));
    refused(support.isSupported).then(|| reason.unwrap_or(CUPTI_ERROR_NOT_SUPPORTED))
}

/// A context that is known to be alive for `'a`: a callback's own, or one that this thread has made current.
#[derive(Clone, Copy, Debug)]
pub(super) struct Live<'a> {
    pub context: Context,
    cupti: &'a Cupti,
}

impl<'a> Live<'a> {
    /// # Safety
    ///
    /// `context` is not destroyed while the result is in use.
    pub(super) unsafe fn new(cupti: &'a Cupti, context: Context) -> Self {
        Self { context, cupti }
    }

    /// The CUDA ordinal of its GPU.
    pub(super) fn device(self) -> Result<u32, Failure> {
        let (cupti, mut device) = (self.cupti, 0);
        // SAFETY: the context is alive.
        unsafe { call!(cupti.cuptiGetDeviceId(self.context.as_raw(), &mut device)) }.map(|()| device)
    }

    /// The numbers by which traces and `ncu` know the context and one of its streams.
    ///
    /// # Safety
    ///
    /// `stream` is alive.
    pub(super) unsafe fn ids(self, stream: Stream) -> Result<(u32, u32), Failure> {
        let (cupti, context, mut ids) = (self.cupti, self.context.as_raw(), (0, 0));
        let raw =
            if matches!(stream, Stream::LEGACY | Stream::PER_THREAD) { null_mut() } else { stream.as_raw() };
        // SAFETY: the context and the stream are alive.
        unsafe {
            call!(cupti.cuptiGetContextId(context, &mut ids.0))?;
            call!(cupti.cuptiGetStreamIdEx(context, raw, (stream == Stream::PER_THREAD).into(), &mut ids.1))?;
        }
        Ok(ids)
    }

    /// Which counters its GPU has. CUPTI may refuse while a profiler is enabled there.
    pub(super) fn availability(self) -> Result<Vec<u8>, Failure> {
        let cupti = self.cupti;
        let mut params = CUpti_Profiler_GetCounterAvailability_Params {
            ctx: self.context.as_raw(),
            ..CUpti_Profiler_GetCounterAvailability_Params::new()
        };
        // SAFETY: the context is alive, and with no buffer the call only gives the size.
        unsafe { call!(cupti.cuptiProfilerGetCounterAvailability(&mut params)) }?;
        let mut image = vec![0; params.counterAvailabilityImageSize];
        params.pCounterAvailabilityImage = image.as_mut_ptr();
        // SAFETY: the buffer has that size.
        unsafe { call!(cupti.cuptiProfilerGetCounterAvailability(&mut params)) }.map(|()| image)
    }
}

/// Whether work sent to `stream` now would go into a capture, or collide with one.
///
/// # Safety
///
/// `stream` is alive.
pub(super) unsafe fn is_capturing(cuda: &Cuda, stream: Stream) -> bool {
    let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise.
    match unsafe { call!(cuda.cuStreamIsCapturing(stream.as_raw(), &mut status)) } {
        Ok(()) => status != CU_STREAM_CAPTURE_STATUS_NONE,
        Err(failure) => failure.status() == Some(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT.0 as i32),
    }
}
