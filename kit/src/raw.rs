//! A bare CUPTI client, for baselines and for what gpuprof itself refuses to try.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use cupti_sys::*;

use crate::gpu::Gpu;

const BUFFER_WORDS: usize = 16 << 10;
pub const METRIC: &CStr = c"sm__ctas_launched.sum";

static KEEP: AtomicBool = AtomicBool::new(false);
static KEPT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Calls CUPTI. A failure names the call and its status.
macro_rules! call {
    ($raw:ident . $name:ident($($argument:expr),*)) => {{
        let function = *$raw.0.$name.as_ref().ok().context(concat!("this CUPTI has no ", stringify!($name)))?;
        // SAFETY: every use passes what NVIDIA's header asks for, with pointers that outlive CUPTI's use of them.
        let status = unsafe { function($($argument),*) }.0;
        ensure!(status == 0, "{} returned {status}", stringify!($name));
    }};
    // A call with a struct of parameters gives that struct back.
    ($raw:ident . $name:ident $params:ident { $($field:ident: $value:expr),* }) => {{
        let mut params = $params { $($field: $value,)* ..$params::new() };
        call!($raw.$name(&mut params));
        params
    }};
}

#[derive(Clone, Copy)]
pub struct Raw(&'static Cupti);

impl Raw {
    /// The libcupti that gpuprof picks.
    pub fn load() -> Result<Self> {
        // SAFETY: it is libcupti, and gpuprof has found that the driver suits it.
        Ok(Self(Box::leak(Box::new(unsafe { Cupti::new(gpuprof::inject::cupti_path()?) }?))))
    }

    pub fn version(self) -> Result<u32> {
        let mut version = 0;
        call!(self.cuptiGetVersion(&mut version));
        Ok(version)
    }

    /// Subscribes, with `on_launch` to be called on entry to `cuLaunchKernel`.
    pub fn subscribe(self, on_launch: Option<fn()>) -> Result<CUpti_SubscriberHandle> {
        unsafe extern "C" fn callback(
            closure: *mut c_void,
            _: CUpti_CallbackDomain,
            _: u32,
            data: *const c_void,
        ) {
            // SAFETY: the only callback enabled is a driver call's, and only with a `fn()` as the user data.
            unsafe {
                if (*data.cast::<CUpti_CallbackData>()).callbackSite == CUPTI_API_ENTER {
                    std::mem::transmute::<*mut c_void, fn()>(closure)();
                }
            }
        }
        let (mut subscriber, closure) =
            (null_mut(), on_launch.map_or(null_mut(), |closure| closure as *mut c_void));
        call!(self.cuptiSubscribe(&mut subscriber, Some(callback), closure));
        if on_launch.is_some() {
            let launch = CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel.0;
            call!(self.cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, launch));
        }
        Ok(subscriber)
    }

    pub fn unsubscribe(self, subscriber: CUpti_SubscriberHandle) -> Result<()> {
        call!(self.cuptiUnsubscribe(subscriber));
        Ok(())
    }

    /// Traces the kinds that gpuprof does by default. Buffers are thrown away, unless `keep`.
    pub fn trace(self, keep: bool) -> Result<()> {
        unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
            let words = Box::into_raw(Box::<[u64; BUFFER_WORDS]>::new_uninit());
            // SAFETY: CUPTI passes three valid pointers.
            unsafe { (*buffer, *size, *max_records) = (words.cast(), BUFFER_WORDS * 8, 0) };
        }
        unsafe extern "C" fn take_back(_: CUcontext, _: u32, buffer: *mut u8, _: usize, valid: usize) {
            // SAFETY: `lend` made the buffer, CUPTI wrote its first `valid` bytes, and now gives it up.
            unsafe {
                if KEEP.load(Ordering::Relaxed) {
                    KEPT.lock().expect("no holder panics").extend(std::slice::from_raw_parts(buffer, valid));
                }
                drop(Box::from_raw(buffer.cast::<std::mem::MaybeUninit<[u64; BUFFER_WORDS]>>()));
            }
        }
        KEEP.store(keep, Ordering::Relaxed);
        call!(self.cuptiActivityRegisterCallbacks(Some(lend), Some(take_back)));
        for kind in [
            CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
            CUPTI_ACTIVITY_KIND_MEMCPY,
            CUPTI_ACTIVITY_KIND_MEMCPY2,
            CUPTI_ACTIVITY_KIND_MEMSET,
            CUPTI_ACTIVITY_KIND_MEMORY2,
            CUPTI_ACTIVITY_KIND_SYNCHRONIZATION,
            CUPTI_ACTIVITY_KIND_DRIVER,
            CUPTI_ACTIVITY_KIND_RUNTIME,
        ] {
            call!(self.cuptiActivityEnable(kind));
        }
        Ok(())
    }

    /// The records kept since the last call, end to end, and how many are of kernels with times.
    pub fn flush(self) -> Result<(Vec<u8>, usize)> {
        call!(self.cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED.0));
        let mut records = std::mem::take(&mut *KEPT.lock().expect("no holder panics"));
        let next =
            *self.0.cuptiActivityGetNextRecord.as_ref().ok().context("no cuptiActivityGetNextRecord")?;
        let (mut record, mut kernels) = (null_mut(), 0);
        // SAFETY: the bytes are whole records, which malloc aligned, and a record's kind says what it is.
        unsafe {
            while !records.is_empty() && next(records.as_mut_ptr(), records.len(), &mut record).0 == 0 {
                let is_kernel = { (*record).kind } == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
                kernels += usize::from(is_kernel && (*record.cast::<CUpti_ActivityKernel8>()).end != 0);
            }
        }
        Ok((records, kernels))
    }

    pub fn finalize(self) -> Result<()> {
        call!(self.cuptiFinalize());
        Ok(())
    }

    /// Enables the Range Profiler on a GPU's context, for [`METRIC`]. It stays enabled until the process ends.
    pub fn profiler(self, gpu: &Gpu) -> Result<Profiler> {
        // This loads the nvperf libraries. The calls below give the status of any refusal.
        let _ = gpuprof::counters::Catalog::for_device(0);
        gpu.stream.context().bind_to_thread()?;
        let (mut metrics, context) = ([METRIC.as_ptr()], gpu.stream.context().cu_ctx().cast());
        let names = metrics.as_mut_ptr();
        call!(self.cuptiProfilerInitialize CUpti_Profiler_Initialize_Params {});
        let chip = call!(self.cuptiDeviceGetChipName CUpti_Device_GetChipName_Params {}).pChipName;
        let host = call!(self.cuptiProfilerHostInitialize CUpti_Profiler_Host_Initialize_Params {
            profilerType: CUPTI_PROFILER_TYPE_RANGE_PROFILER, pChipName: chip, pCounterAvailabilityImage: null()
        }).pHostObject;
        let object = call!(self.cuptiRangeProfilerEnable CUpti_RangeProfiler_Enable_Params { ctx: context })
            .pRangeProfilerObject;
        call!(self.cuptiProfilerHostConfigAddMetrics CUpti_Profiler_Host_ConfigAddMetrics_Params {
            pHostObject: host, ppMetricNames: names, numMetrics: 1
        });
        let size = call!(self.cuptiProfilerHostGetConfigImageSize CUpti_Profiler_Host_GetConfigImageSize_Params { pHostObject: host }).configImageSize;
        let config = vec![0; size].leak();
        call!(self.cuptiProfilerHostGetConfigImage CUpti_Profiler_Host_GetConfigImage_Params {
            pHostObject: host, configImageSize: size, pConfigImage: config.as_mut_ptr()
        });
        let size = call!(self.cuptiRangeProfilerGetCounterDataSize CUpti_RangeProfiler_GetCounterDataSize_Params {
            pRangeProfilerObject: object, pMetricNames: names, numMetrics: 1, maxNumOfRanges: 2, maxNumRangeTreeNodes: 2
        }).counterDataSize;
        let image = vec![0; size].leak().as_mut_ptr();
        call!(self.cuptiRangeProfilerCounterDataImageInitialize CUpti_RangeProfiler_CounterDataImage_Initialize_Params {
            pRangeProfilerObject: object, counterDataSize: size, pCounterData: image
        });
        call!(self.cuptiRangeProfilerSetConfig CUpti_RangeProfiler_SetConfig_Params {
            pRangeProfilerObject: object, configSize: config.len(), pConfig: config.as_ptr(),
            counterDataImageSize: size, pCounterDataImage: image, range: CUPTI_AutoRange, replayMode: CUPTI_KernelReplay,
            maxRangesPerPass: 2, numNestingLevels: 1, minNestingLevel: 1, targetNestingLevel: 1
        });
        Ok(Profiler { raw: self, host, object, image, size })
    }
}

pub struct Profiler {
    raw: Raw,
    host: *mut CUpti_Profiler_Host_Object,
    object: *mut CUpti_RangeProfiler_Object,
    image: *mut u8,
    size: usize,
}

impl Profiler {
    /// Starts the profiler, launches one block and stops it.
    pub fn launch(&self, gpu: &Gpu) -> Result<()> {
        let Self { raw, object, .. } = *self;
        gpu.stream.context().bind_to_thread()?;
        call!(raw.cuptiRangeProfilerStart CUpti_RangeProfiler_Start_Params { pRangeProfilerObject: object });
        gpu.run(1)?;
        call!(raw.cuptiRangeProfilerStop CUpti_RangeProfiler_Stop_Params { pRangeProfilerObject: object });
        Ok(())
    }

    /// Decodes, and returns how many ranges the image then holds.
    pub fn decode(&self) -> Result<usize> {
        let Self { raw, object, image, size, .. } = *self;
        call!(raw.cuptiRangeProfilerDecodeData CUpti_RangeProfiler_DecodeData_Params { pRangeProfilerObject: object });
        let info = call!(raw.cuptiRangeProfilerGetCounterDataInfo CUpti_RangeProfiler_GetCounterDataInfo_Params {
            pCounterDataImage: image, counterDataImageSize: size
        });
        Ok(info.numTotalRanges)
    }

    /// Profiles one launch of one block. Returns the blocks counted, and the counter image.
    pub fn count(self, gpu: &Gpu) -> Result<(f64, Vec<u8>)> {
        self.launch(gpu)?;
        ensure!(self.decode()? > 0, "no range was recorded");
        let Self { raw, host, image, size, .. } = self;
        let (mut metrics, mut blocks) = ([METRIC.as_ptr()], f64::NAN);
        call!(raw.cuptiProfilerHostEvaluateToGpuValues CUpti_Profiler_Host_EvaluateToGpuValues_Params {
            pHostObject: host, pCounterDataImage: image, counterDataImageSize: size,
            ppMetricNames: metrics.as_mut_ptr(), numMetrics: 1, pMetricValues: &mut blocks
        });
        // SAFETY: the image was leaked with this size, and the stopped profiler does not write to it.
        Ok((blocks, unsafe { std::slice::from_raw_parts(image, size) }.to_vec()))
    }
}
