//! Warns when a GPU is in no state to be measured.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nvml_wrapper_sys::bindings::nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE;

use crate::device::{self, Handle, output};
use crate::load::{self, call};

const CHECK_EVERY: Duration = Duration::from_millis(50);
/// About once for each benchmark, whose bounds a measurement is not told.
const WARN_EVERY: Duration = Duration::from_secs(8);

/// NVML's reasons for a lowered clock, less those that mean idle or set on purpose.
const THROTTLES: [(u64, &str); 5] = [
    (0x04, "its power cap"),
    (0x08, "a hardware slowdown"),
    (0x20, "heat"),
    (0x40, "overheating"),
    (0x80, "the power brake"),
];

#[derive(Debug)]
struct Watched {
    gpu: Handle,
    /// The MIG device if there is one: work in other instances does not disturb it.
    own_part: Handle,
    warned: Cell<Option<Instant>>,
}

/// The GPUs that a benchmark has used, by CUDA ordinal. One that NVML does not know has no entry to check.
#[derive(Debug, Default)]
pub(super) struct Conditions {
    gpus: RefCell<BTreeMap<u32, Option<Watched>>>,
    checked: Cell<Option<Instant>>,
}

impl Conditions {
    pub(super) fn watch(&self, ordinal: u32) {
        self.gpus.borrow_mut().entry(ordinal).or_insert_with(|| {
            let (gpus, uuids) = (device::gpus().ok()?, device::cuda_uuids().ok()?);
            let found = device::by_uuid(&gpus, uuids.get(ordinal as usize)?)?;
            let gpu = &gpus[found.gpu];
            let own_part = found.mig_device.map_or(gpu.handle, |at| gpu.mig_devices[at].handle);
            Some(Watched { gpu: gpu.handle, own_part, warned: Cell::new(None) })
        });
    }

    /// Call it while the GPU is still at work, since NVML tells only of the present.
    pub(super) fn check(&self) {
        let gpus = self.gpus.borrow();
        if gpus.is_empty() || self.checked.get().is_some_and(|checked| checked.elapsed() < CHECK_EVERY) {
            return;
        }
        self.checked.set(Some(Instant::now()));
        for (ordinal, gpu) in gpus.iter().filter_map(|(ordinal, gpu)| Some((ordinal, gpu.as_ref()?))) {
            if gpu.warned.get().is_some_and(|warned| warned.elapsed() < WARN_EVERY) {
                continue;
            }
            for trouble in [gpu.throttled(), gpu.shared()].into_iter().flatten() {
                eprintln!("gpuprof: warning: GPU {ordinal} is {trouble}, which can distort this benchmark");
                gpu.warned.set(Some(Instant::now()));
            }
        }
    }
}

impl Watched {
    fn throttled(&self) -> Option<String> {
        let nvml = load::nvml().ok()?;
        // SAFETY: the handle and the pointer are valid.
        let mask = output(0, |mask| unsafe {
            call!(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self.gpu.0, mask))
        })
        .ok()?;
        let reasons: Vec<_> =
            THROTTLES.iter().filter(|(bit, _)| mask & bit != 0).map(|(_, reason)| *reason).collect();
        (!reasons.is_empty()).then(|| format!("throttled by {}", reasons.join(" and ")))
    }

    /// By count alone, since NVML's process ids are the host's and mean nothing in a container.
    fn shared(&self) -> Option<String> {
        let (nvml, mut count) = (load::nvml().ok()?, 0);
        // SAFETY: with a count of 0 nothing is written to the list, and the count needed comes back.
        let asked = unsafe {
            call!(nvml.nvmlDeviceGetComputeRunningProcesses_v3(
                self.own_part.0,
                &mut count,
                std::ptr::null_mut()
            ))
        };
        let counted = asked.is_err_and(|failure| failure.status() == Some(INSUFFICIENT_SIZE as i32));
        (counted && count > 1).then(|| format!("shared among {count} processes"))
    }
}
