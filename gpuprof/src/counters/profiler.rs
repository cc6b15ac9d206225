//! CUPTI's range profiler on one context.

use std::ffi::CString;
use std::ptr::NonNull;
use std::sync::Arc;

use cupti_sys::*;

use super::Values;
use super::fault::Fault;
use super::gpu::{self, Live};
use super::host::{Host, owned};
use super::request::{Plan, Request};
use crate::callbacks::{Context, Lifeline};
use crate::load::{Cupti, Failure, call};

/// Builds a params struct for the profiler's object, and calls with it unless the object has gone. The result holds what
/// CUPTI wrote.
macro_rules! on_object {
    ($self:ident . $function:ident ( $params:ident { $($field:ident : $value:expr),* $(,)? } )) => {{
        let cupti = $self.cupti;
        let mut params = $params { pRangeProfilerObject: $self.object, $($field: $value,)* ..$params::new() };
        $self.lifeline.check().and_then(|()| call!(cupti.$function(&mut params))).map(|()| params)
    }};
}

/// How ranges are made, and how many there may be between two decodes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mode {
    /// One for each kernel, which CUPTI replays.
    PerKernel { capacity: usize },
    /// Pushed and popped by the program, which repeats its work for each pass.
    User { capacity: usize, depth: u16 },
}

/// The plan for a request on the GPU of `context`.
pub(super) fn plan(cupti: &'static Cupti, request: &Request, context: Live<'_>) -> Result<Arc<Plan>, Fault> {
    let chip = gpu::chip(cupti, context.device()?)?;
    Plan::get(cupti, request, &chip, context.availability()?)
}

/// It holds the node's counters until it is closed or dropped.
#[derive(Debug)]
pub(super) struct Profiler {
    cupti: &'static Cupti,
    /// Null once disabled.
    object: *mut CUpti_RangeProfiler_Object,
    pub context: Context,
    pub lifeline: Lifeline,
    pub plan: Arc<Plan>,
    host: Host,
    /// The counter data image. CUPTI keeps the pointer and writes through it, so it is not a `Box`.
    image: NonNull<[u8]>,
    started: bool,
    open_ranges: usize,
}

// SAFETY: the object belongs to a context and not to a thread, and the image is this value's own.
unsafe impl Send for Profiler {}

impl Profiler {
    /// # Safety
    ///
    /// While the profiler lives, a subscription has the resource domain, and makes the destruction of the context wait for
    /// any call of the profiler on another thread.
    pub(super) unsafe fn enable(
        cupti: &'static Cupti,
        plan: Arc<Plan>,
        context: Live<'_>,
        mode: Mode,
    ) -> Result<Self, Fault> {
        let host = plan.host(cupti)?;
        let (context, lifeline) = (context.context, Lifeline::new(Some(context.context)));
        let mut params = CUpti_RangeProfiler_Enable_Params {
            ctx: context.as_raw(),
            ..CUpti_RangeProfiler_Enable_Params::new()
        };
        // SAFETY: the context is alive, and the plan shows that the profiler API is initialised.
        unsafe { call!(cupti.cuptiRangeProfilerEnable(&mut params)) }?;
        let (object, image) = (params.pRangeProfilerObject, NonNull::from(Box::leak(Box::<[u8]>::default())));
        let mut profiler =
            Self { cupti, object, context, lifeline, plan, host, image, started: false, open_ranges: 0 };
        profiler.configure(mode)?;
        Ok(profiler)
    }

    fn configure(&mut self, mode: Mode) -> Result<(), Failure> {
        let (range, replay, capacity, depth) = match mode {
            Mode::PerKernel { capacity } => (CUPTI_AutoRange, CUPTI_KernelReplay, capacity, 1),
            Mode::User { capacity, depth } => (CUPTI_UserRange, CUPTI_UserReplay, capacity, depth),
        };
        let mut names = self.plan.names.pointers();
        // SAFETY: the object and the names are live.
        let size = unsafe {
            on_object!(self.cuptiRangeProfilerGetCounterDataSize(
                CUpti_RangeProfiler_GetCounterDataSize_Params {
                    pMetricNames: names.as_mut_ptr(),
                    numMetrics: names.len(),
                    maxNumOfRanges: capacity,
                    maxNumRangeTreeNodes: capacity as u32,
                }
            ))
        }?;
        self.image = NonNull::from(Box::leak(vec![0; size.counterDataSize].into_boxed_slice()));
        self.clear()?;
        // SAFETY: both images stay alive and in place until the object is disabled.
        unsafe {
            on_object!(self.cuptiRangeProfilerSetConfig(CUpti_RangeProfiler_SetConfig_Params {
                configSize: self.plan.config_image.len(),
                pConfig: self.plan.config_image.as_ptr(),
                counterDataImageSize: self.image.len(),
                pCounterDataImage: self.image.as_ptr().cast(),
                range: range,
                replayMode: replay,
                maxRangesPerPass: capacity,
                numNestingLevels: depth,
                minNestingLevel: 1,
                targetNestingLevel: 1,
            }))
        }
        .map(drop)
    }

    fn clear(&mut self) -> Result<(), Failure> {
        // SAFETY: the object is live, and the image has the size that CUPTI asked for.
        unsafe {
            on_object!(self.cuptiRangeProfilerCounterDataImageInitialize(
                CUpti_RangeProfiler_CounterDataImage_Initialize_Params {
                    counterDataSize: self.image.len(),
                    pCounterData: self.image.as_ptr().cast(),
                }
            ))
        }
        .map(drop)
    }

    pub(super) fn is_started(&self) -> bool {
        self.started
    }

    pub(super) fn start(&mut self) -> Result<(), Failure> {
        // SAFETY: the object is live.
        unsafe { on_object!(self.cuptiRangeProfilerStart(CUpti_RangeProfiler_Start_Params {})) }?;
        self.started = true;
        Ok(())
    }

    /// Ends a pass, and says whether it was the last one needed.
    pub(super) fn stop(&mut self) -> Result<bool, Failure> {
        // SAFETY: the object is live.
        let stopped = unsafe { on_object!(self.cuptiRangeProfilerStop(CUpti_RangeProfiler_Stop_Params {})) }?;
        self.started = false;
        Ok(stopped.isAllPassSubmitted != 0)
    }

    /// Ranges are named by number, so that no name of the program's can be cut short, merged or split by CUPTI.
    pub(super) fn push(&mut self, number: usize) -> Result<(), Failure> {
        let name = CString::new(number.to_string()).unwrap_or_default();
        // SAFETY: the object and the name are live.
        unsafe {
            on_object!(self.cuptiRangeProfilerPushRange(CUpti_RangeProfiler_PushRange_Params {
                pRangeName: name.as_ptr()
            }))
        }?;
        self.open_ranges += 1;
        Ok(())
    }

    pub(super) fn pop(&mut self) -> Result<(), Failure> {
        // SAFETY: the object is live.
        unsafe { on_object!(self.cuptiRangeProfilerPopRange(CUpti_RangeProfiler_PopRange_Params {})) }?;
        self.open_ranges -= 1;
        Ok(())
    }

    pub(super) fn in_range(&self) -> bool {
        self.open_ranges > 0
    }

    /// The values of the `expected` kernels since the last call, in order of launch. It synchronises the context.
    pub(super) fn take_kernels(&mut self, expected: usize) -> Result<Vec<Values>, Fault> {
        self.decode(expected)?;
        // SAFETY: the image holds that many ranges.
        let values = (0..expected).map(|range| unsafe { self.values(range) }).collect::<Result<_, _>>()?;
        self.clear()?;
        Ok(values)
    }

    /// The values of the ranges pushed with the numbers below `expected`, in that order. It synchronises the context.
    pub(super) fn take_ranges(&mut self, expected: usize) -> Result<Vec<Values>, Fault> {
        self.decode(expected)?;
        let mut values = vec![None; expected];
        for range in 0..expected {
            // SAFETY: the image holds that many ranges.
            let (name, found) = unsafe { (self.range_name(range)?, self.values(range)?) };
            let number = name.rsplit('/').next().and_then(|number| number.parse::<usize>().ok());
            if let Some(slot) = number.and_then(|number| values.get_mut(number)) {
                *slot = Some(found);
            }
        }
        values
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(|| Fault::incomplete("CUPTI gave other ranges than were pushed"))
    }

    /// Fails unless the image then holds exactly `expected` ranges, for any other count cannot be paired with its work.
    fn decode(&mut self, expected: usize) -> Result<(), Fault> {
        let cupti = self.cupti;
        let mut info = CUpti_RangeProfiler_GetCounterDataInfo_Params {
            pCounterDataImage: self.image.as_ptr().cast(),
            counterDataImageSize: self.image.len(),
            ..CUpti_RangeProfiler_GetCounterDataInfo_Params::new()
        };
        // SAFETY: the object is live, and the image is whole.
        let dropped = unsafe {
            let decoded =
                on_object!(self.cuptiRangeProfilerDecodeData(CUpti_RangeProfiler_DecodeData_Params {}))?;
            call!(cupti.cuptiRangeProfilerGetCounterDataInfo(&mut info))?;
            decoded.numOfRangeDropped
        };
        if (info.numTotalRanges, dropped) != (expected, 0) {
            return Err(Fault::incomplete(format!(
                "CUPTI measured {} ranges and dropped {dropped} where {expected} were expected, so no value can be \
                 paired with its work",
                info.numTotalRanges
            )));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The image holds more than `range` ranges.
    unsafe fn values(&self, range: usize) -> Result<Values, Failure> {
        // SAFETY: the caller's promise. CUPTI writes to the image only in calls that take `&mut self`.
        let numbers = unsafe { self.host.evaluate(self.image.as_ref(), range, &self.plan.names) }?;
        Ok(Values::new(self.plan.metrics.clone(), &self.plan.request.presets, numbers))
    }

    /// # Safety
    ///
    /// The image holds more than `range` ranges.
    unsafe fn range_name(&self, range: usize) -> Result<String, Failure> {
        let cupti = self.cupti;
        let mut params = CUpti_Profiler_Host_GetRangeName_Params {
            pCounterDataImage: self.image.as_ptr().cast(),
            counterDataImageSize: self.image.len(),
            rangeIndex: range,
            delimiter: c"/".as_ptr(),
            ..CUpti_Profiler_Host_GetRangeName_Params::new()
        };
        // SAFETY: the caller's promise. The name is a C string from `malloc`, which is the caller's to free.
        unsafe {
            call!(cupti.cuptiProfilerHostGetRangeName(&mut params))?;
            let name = owned(params.pRangeName);
            libc::free(params.pRangeName.cast_mut().cast());
            Ok(name)
        }
    }

    /// Gives the counters back.
    pub(super) fn close(mut self) -> Result<(), Failure> {
        self.disable()
    }

    fn disable(&mut self) -> Result<(), Failure> {
        while self.open_ranges > 0 && self.pop().is_ok() {}
        if self.started && self.open_ranges == 0 {
            let _ = self.stop();
        }
        // SAFETY: the object is live, and is forgotten once this succeeds.
        unsafe { on_object!(self.cuptiRangeProfilerDisable(CUpti_RangeProfiler_Disable_Params {})) }?;
        self.object = std::ptr::null_mut();
        Ok(())
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        if self.object.is_null() || self.disable().is_ok() {
            // SAFETY: it came from a `Box`, and CUPTI has let go of it.
            drop(unsafe { Box::from_raw(self.image.as_ptr()) });
        } else {
            // CUPTI may still use both images.
            std::mem::forget(self.plan.clone());
        }
    }
}
