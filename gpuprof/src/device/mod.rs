//! The node as this process sees it: its GPUs, which of them it may use, and its DCGM host engine.

mod engine;
mod visible;

use std::ffi::c_char;
use std::ptr;

use nvml_wrapper_sys::bindings::{
    NVML_DEVICE_MIG_ENABLE, NVML_GPM_SUPPORT_VERSION, nvmlDevice_t, nvmlGpmSupport_t, nvmlPciInfo_t,
};

pub(crate) use engine::EngineAddress;
#[cfg(feature = "criterion")]
pub(crate) use visible::cuda_uuids;
pub(crate) use visible::{Usable, by_uuid, usable};

use crate::load::{self, Failure, Nvml, call};

/// NVML's handle of a GPU or a MIG device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle(pub nvmlDevice_t);

// SAFETY: NVML is thread-safe, and is never shut down, so a handle stays valid on any thread.
unsafe impl Send for Handle {}

/// A GPU that NVML sees. A fact that NVML will not give is absent.
#[derive(Clone, Debug)]
pub(crate) struct Gpu {
    pub handle: Handle,
    /// NVML's index, which follows the PCI bus and need not be CUDA's or DCGM's.
    pub index: u32,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub compute_capability: Option<(u32, u32)>,
    pub pci_bus_id: Option<String>,
    pub mig: Option<bool>,
    /// How many MIG devices it can hold.
    pub mig_slots: u32,
    pub mig_devices: Vec<MigDevice>,
    /// Whether NVML can read its DCP fields, as from Hopper on.
    pub gpm: bool,
}

/// A compute instance within a GPU instance: what CUDA takes for a device under MIG.
#[derive(Clone, Debug)]
pub(crate) struct MigDevice {
    pub handle: Handle,
    pub uuid: Option<String>,
    /// Such as `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
    pub name: Option<String>,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// The GPUs that this process can open. One that a cgroup or a fault closes to it is left out.
pub(crate) fn gpus() -> Result<Vec<Gpu>, Failure> {
    let nvml = load::nvml()?;
    // SAFETY: the pointer is valid for the call.
    let count = output(0, |count| unsafe { call!(nvml.nvmlDeviceGetCount_v2(count)) })?;
    let mut gpus = Vec::new();
    let mut refusal = None;
    for index in 0..count {
        // SAFETY: the pointer is valid for the call.
        match output(ptr::null_mut(), |out| unsafe { call!(nvml.nvmlDeviceGetHandleByIndex_v2(index, out)) })
        {
            Ok(handle) => gpus.push(describe(nvml, index, Handle(handle))),
            Err(failure) => refusal = Some(failure),
        }
    }
    refusal.filter(|_| gpus.is_empty()).map_or(Ok(gpus), Err)
}

fn describe(nvml: &Nvml, index: u32, handle: Handle) -> Gpu {
    let device = handle.0;
    // SAFETY: the handle is NVML's, each pointer is valid for its call, and all zeros is a valid `nvmlPciInfo_t`.
    unsafe {
        let mig = output((0, 0), |(now, pending)| call!(nvml.nvmlDeviceGetMigMode(device, now, pending)));
        let mig = mig.ok().map(|(now, _)| now == NVML_DEVICE_MIG_ENABLE);
        let mig_slots = match mig {
            Some(true) => {
                output(0, |out| call!(nvml.nvmlDeviceGetMaxMigDeviceCount(device, out))).unwrap_or(0)
            }
            _ => 0,
        };
        let capability = output((0, 0), |(major, minor)| {
            call!(nvml.nvmlDeviceGetCudaComputeCapability(device, major, minor))
        });
        let pci = output(std::mem::zeroed::<nvmlPciInfo_t>(), |out| {
            call!(nvml.nvmlDeviceGetPciInfo_v3(device, out))
        });
        let support = nvmlGpmSupport_t { version: NVML_GPM_SUPPORT_VERSION, isSupportedDevice: 0 };
        let support = output(support, |out| call!(nvml.nvmlGpmQueryDeviceSupport(device, out)));
        Gpu {
            handle,
            index,
            uuid: uuid(nvml, handle),
            name: name(nvml, handle),
            compute_capability: capability.ok().map(|(major, minor)| (major as u32, minor as u32)),
            pci_bus_id: pci.ok().map(|pci| dcgm_sys::text(&pci.busId).into_owned()),
            mig,
            mig_slots,
            mig_devices: (0..mig_slots).filter_map(|slot| mig_device(nvml, handle, slot).ok()).collect(),
            gpm: support.is_ok_and(|support| support.isSupportedDevice != 0),
        }
    }
}

fn mig_device(nvml: &Nvml, gpu: Handle, slot: u32) -> Result<MigDevice, Failure> {
    // SAFETY: the handles are NVML's, and each pointer is valid for its call.
    unsafe {
        let device =
            output(ptr::null_mut(), |out| call!(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu.0, slot, out)))?;
        Ok(MigDevice {
            handle: Handle(device),
            uuid: uuid(nvml, Handle(device)),
            name: name(nvml, Handle(device)),
            gpu_instance: output(0, |out| call!(nvml.nvmlDeviceGetGpuInstanceId(device, out)))?,
            compute_instance: output(0, |out| call!(nvml.nvmlDeviceGetComputeInstanceId(device, out)))?,
        })
    }
}

fn uuid(nvml: &Nvml, device: Handle) -> Option<String> {
    // SAFETY: the handle is NVML's, and the buffer has that length.
    text(|buffer, length| unsafe { call!(nvml.nvmlDeviceGetUUID(device.0, buffer, length)) })
}

fn name(nvml: &Nvml, device: Handle) -> Option<String> {
    // SAFETY: the handle is NVML's, and the buffer has that length.
    text(|buffer, length| unsafe { call!(nvml.nvmlDeviceGetName(device.0, buffer, length)) })
}

fn text(get: impl FnOnce(*mut c_char, u32) -> Result<(), Failure>) -> Option<String> {
    let buffer = output([0; 96], |buffer| get(buffer.as_mut_ptr(), buffer.len() as u32)).ok()?;
    Some(dcgm_sys::text(&buffer).into_owned())
}

/// The result of a C call that writes it through a pointer.
pub(crate) fn output<T>(mut value: T, get: impl FnOnce(&mut T) -> Result<(), Failure>) -> Result<T, Failure> {
    get(&mut value).map(|()| value)
}
