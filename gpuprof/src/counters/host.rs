//! CUPTI's host object, which knows a chip's metrics and needs no GPU.

use std::ffi::{CStr, CString, c_char};

use cupti_sys::*;

use super::MetricKind;
use crate::load::{self, Cupti, Failure, call};

/// Metric names as an array of C strings.
#[derive(Debug)]
pub(super) struct Names(Vec<CString>);

impl Names {
    pub(super) fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(c_string).collect())
    }

    /// The pointers are valid while `self` is.
    pub(super) fn pointers(&self) -> Vec<*const c_char> {
        self.0.iter().map(|name| name.as_ptr()).collect()
    }
}

/// A name with a NUL in it becomes the empty one, which nothing has.
fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// # Safety
///
/// `pointer` is null or a C string.
pub(super) unsafe fn owned(pointer: *const c_char) -> String {
    if pointer.is_null() {
        String::new()
    } else {
        // SAFETY: the caller's promise.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
    }
}

/// # Safety
///
/// `list` points at `count` C strings.
unsafe fn all_owned(list: *const *const c_char, count: usize) -> Vec<String> {
    // SAFETY: the caller's promise.
    (0..count).map(|at| unsafe { owned(*list.add(at)) }).collect()
}

pub(super) fn chips(cupti: &Cupti) -> Result<Vec<String>, Failure> {
    load::load_nvperf_host(cupti);
    let mut params = CUpti_Profiler_Host_GetSupportedChips_Params::new();
    // SAFETY: the struct is sized, and on success holds a list of that length.
    unsafe {
        call!(cupti.cuptiProfilerHostGetSupportedChips(&mut params))?;
        Ok(all_owned(params.ppChipNames, params.numChips))
    }
}

#[derive(Debug)]
pub(super) struct Host {
    cupti: &'static Cupti,
    object: *mut CUpti_Profiler_Host_Object,
    /// CUPTI's headers do not say that it copies these.
    _inputs: (CString, Option<Vec<u8>>),
}

// SAFETY: the object belongs to no thread. It is not `Sync`, so one thread uses it at a time.
unsafe impl Send for Host {}

impl Host {
    pub(super) fn new(
        cupti: &'static Cupti,
        chip: &str,
        availability: Option<&[u8]>,
    ) -> Result<Self, Failure> {
        load::load_nvperf_host(cupti);
        let inputs = (c_string(chip), availability.map(<[u8]>::to_vec));
        let mut params = CUpti_Profiler_Host_Initialize_Params {
            profilerType: CUPTI_PROFILER_TYPE_RANGE_PROFILER,
            pChipName: inputs.0.as_ptr(),
            pCounterAvailabilityImage: inputs.1.as_ref().map_or(std::ptr::null(), |image| image.as_ptr()),
            ..CUpti_Profiler_Host_Initialize_Params::new()
        };
        // SAFETY: the inputs outlive the object, and an availability image is always one that CUPTI made.
        unsafe { call!(cupti.cuptiProfilerHostInitialize(&mut params)) }?;
        Ok(Self { cupti, object: params.pHostObject, _inputs: inputs })
    }

    pub(super) fn base_metrics(&self, kind: MetricKind) -> Result<Vec<String>, Failure> {
        let Self { cupti, object, .. } = *self;
        let mut params = CUpti_Profiler_Host_GetBaseMetrics_Params {
            pHostObject: object,
            metricType: raw(kind),
            ..CUpti_Profiler_Host_GetBaseMetrics_Params::new()
        };
        // SAFETY: the object is live, and on success the struct holds a list of that length.
        unsafe {
            call!(cupti.cuptiProfilerHostGetBaseMetrics(&mut params))?;
            Ok(all_owned(params.ppMetricNames, params.numMetrics))
        }
    }

    /// The endings that a metric takes, each with its leading dot. Before 13.0, `name` needs one of them already.
    pub(super) fn suffixes(&self, kind: MetricKind, name: &str) -> Result<Vec<String>, Failure> {
        let (Self { cupti, object, .. }, name) = (self, c_string(name));
        let mut params = CUpti_Profiler_Host_GetSubMetrics_Params {
            pHostObject: *object,
            metricType: raw(kind),
            pMetricName: name.as_ptr(),
            ..CUpti_Profiler_Host_GetSubMetrics_Params::new()
        };
        // SAFETY: the object and the name are live, and on success the struct holds a list of that length.
        unsafe {
            call!(cupti.cuptiProfilerHostGetSubMetrics(&mut params))?;
            Ok(all_owned(params.ppSubMetrics, params.numOfSubmetrics))
        }
    }

    /// The description and the unit of a metric, named in full.
    pub(super) fn properties(&self, name: &str) -> Result<(String, String), Failure> {
        let (Self { cupti, object, .. }, name) = (self, c_string(name));
        let mut params = CUpti_Profiler_Host_GetMetricProperties_Params {
            pHostObject: *object,
            pMetricName: name.as_ptr(),
            ..CUpti_Profiler_Host_GetMetricProperties_Params::new()
        };
        // SAFETY: the object and the name are live, and what comes back is null or a C string.
        unsafe {
            call!(cupti.cuptiProfilerHostGetMetricProperties(&mut params))?;
            Ok((owned(params.pDescription), owned(params.pDimUnit)))
        }
    }

    /// It consumes the object because one refused name spoils it for good.
    pub(super) fn with_metrics(self, names: &Names) -> Result<Self, Failure> {
        let (cupti, mut pointers) = (self.cupti, names.pointers());
        let mut params = CUpti_Profiler_Host_ConfigAddMetrics_Params {
            pHostObject: self.object,
            ppMetricNames: pointers.as_mut_ptr(),
            numMetrics: pointers.len(),
            ..CUpti_Profiler_Host_ConfigAddMetrics_Params::new()
        };
        // SAFETY: the object and the names are live.
        unsafe { call!(cupti.cuptiProfilerHostConfigAddMetrics(&mut params)) }?;
        Ok(self)
    }

    /// The schedule that collects the metrics added, and how many passes it takes.
    pub(super) fn config_image(&self) -> Result<(Vec<u8>, usize), Failure> {
        let Self { cupti, object, .. } = *self;
        let mut size = CUpti_Profiler_Host_GetConfigImageSize_Params {
            pHostObject: object,
            ..CUpti_Profiler_Host_GetConfigImageSize_Params::new()
        };
        // SAFETY: the object is live.
        unsafe { call!(cupti.cuptiProfilerHostGetConfigImageSize(&mut size)) }?;
        let mut image = vec![0; size.configImageSize];
        let bytes = image.as_mut_ptr();
        let mut fill = CUpti_Profiler_Host_GetConfigImage_Params {
            pHostObject: object,
            configImageSize: image.len(),
            pConfigImage: bytes,
            ..CUpti_Profiler_Host_GetConfigImage_Params::new()
        };
        let mut passes = CUpti_Profiler_Host_GetNumOfPasses_Params {
            configImageSize: image.len(),
            pConfigImage: bytes,
            ..CUpti_Profiler_Host_GetNumOfPasses_Params::new()
        };
        // SAFETY: the image has the size that CUPTI asked for, and is filled before it is read.
        unsafe {
            call!(cupti.cuptiProfilerHostGetConfigImage(&mut fill))?;
            call!(cupti.cuptiProfilerHostGetNumOfPasses(&mut passes))?;
        }
        Ok((image, passes.numOfPasses))
    }

    /// One range's values. A metric that was not collected is NaN.
    ///
    /// # Safety
    ///
    /// `image` is a whole counter data image that holds more than `range` ranges.
    pub(super) unsafe fn evaluate(
        &self,
        image: &[u8],
        range: usize,
        names: &Names,
    ) -> Result<Vec<f64>, Failure> {
        let (cupti, mut pointers) = (self.cupti, names.pointers());
        let mut values = vec![f64::NAN; pointers.len()];
        let mut params = CUpti_Profiler_Host_EvaluateToGpuValues_Params {
            pHostObject: self.object,
            pCounterDataImage: image.as_ptr(),
            counterDataImageSize: image.len(),
            rangeIndex: range,
            ppMetricNames: pointers.as_mut_ptr(),
            numMetrics: pointers.len(),
            pMetricValues: values.as_mut_ptr(),
            ..CUpti_Profiler_Host_EvaluateToGpuValues_Params::new()
        };
        // SAFETY: the caller's promise, and there is room for a value of each name.
        unsafe { call!(cupti.cuptiProfilerHostEvaluateToGpuValues(&mut params)) }?;
        Ok(values)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let cupti = self.cupti;
        let mut params = CUpti_Profiler_Host_Deinitialize_Params {
            pHostObject: self.object,
            ..CUpti_Profiler_Host_Deinitialize_Params::new()
        };
        // SAFETY: the object is live, and is not used again.
        let _ = unsafe { call!(cupti.cuptiProfilerHostDeinitialize(&mut params)) };
    }
}

fn raw(kind: MetricKind) -> CUpti_MetricType {
    match kind {
        MetricKind::Counter => CUPTI_METRIC_TYPE_COUNTER,
        MetricKind::Ratio => CUPTI_METRIC_TYPE_RATIO,
        MetricKind::Throughput => CUPTI_METRIC_TYPE_THROUGHPUT,
    }
}
