//! Which GPUs and MIG devices `CUDA_VISIBLE_DEVICES` leaves to this process.

use std::env;

use super::{Gpu, output};
use crate::load::{self, Failure, call};

/// A GPU with all that is on it, or one MIG device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Usable {
    /// The position in the list of GPUs.
    pub gpu: usize,
    /// The position in that GPU's `mig_devices`.
    pub mig_device: Option<usize>,
}

/// What this process may use of `gpus`.
pub(crate) fn usable(gpus: &[Gpu]) -> Vec<Usable> {
    let Some(list) = env::var_os("CUDA_VISIBLE_DEVICES") else {
        return (0..gpus.len()).map(whole).collect();
    };
    let list = list.to_string_lossy();
    // CUDA numbers the fastest GPU first, and only it knows which that is. It is asked no more than it must be,
    // since a process that has initialised CUDA cannot use it in a forked child.
    let numbered_like_nvml = gpus.iter().all(|gpu| gpu.name == gpus[0].name)
        || env::var_os("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let has_numbers = list.split(',').any(|entry| entry.trim().parse::<usize>().is_ok());
    if has_numbers
        && !numbered_like_nvml
        && let Ok(uuids) = cuda_uuids()
    {
        return uuids.iter().filter_map(|uuid| by_uuid(gpus, uuid)).collect();
    }
    parse(gpus, &list)
}

/// As CUDA does, it stops at the first entry that names nothing.
fn parse(gpus: &[Gpu], list: &str) -> Vec<Usable> {
    let entry = |entry: &str| match entry.trim().parse() {
        Ok(index) => (index < gpus.len()).then(|| whole(index)),
        Err(_) => by_path(gpus, entry.trim()).or_else(|| by_uuid(gpus, entry.trim())),
    };
    list.split(',').map_while(entry).collect()
}

fn whole(gpu: usize) -> Usable {
    Usable { gpu, mig_device: None }
}

/// The one device whose UUID starts so, with or without its `GPU-` or `MIG-`.
pub(crate) fn by_uuid(gpus: &[Gpu], start: &str) -> Option<Usable> {
    let start = start.to_ascii_lowercase();
    let fits = |uuid: &Option<String>| {
        let uuid = uuid.as_deref().unwrap_or_default().to_ascii_lowercase();
        start.len() > 4 && (uuid.starts_with(&start) || uuid.get(4..) == Some(&start))
    };
    let mut found = gpus.iter().enumerate().flat_map(|(at, gpu)| {
        let parts = gpu.mig_devices.iter().enumerate().filter(|(_, device)| fits(&device.uuid));
        let parts = parts.map(move |(part, _)| Usable { gpu: at, mig_device: Some(part) });
        parts.chain(fits(&gpu.uuid).then(|| whole(at)))
    });
    found.next().filter(|_| found.next().is_none())
}

/// The older name of a MIG device: `MIG-GPU-uuid/gpu instance/compute instance`.
fn by_path(gpus: &[Gpu], path: &str) -> Option<Usable> {
    let mut parts = path.strip_prefix("MIG-")?.split('/');
    let gpu = by_uuid(gpus, parts.next()?)?.gpu;
    let ids = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
    let at = gpus[gpu]
        .mig_devices
        .iter()
        .position(|device| (device.gpu_instance, device.compute_instance) == ids)?;
    Some(Usable { gpu, mig_device: Some(at) })
}

/// The UUID of each of CUDA's devices, by ordinal, without its `GPU-` or `MIG-`.
pub(crate) fn cuda_uuids() -> Result<Vec<String>, Failure> {
    let cuda = load::cuda()?;
    // SAFETY: the pointer is valid for the call.
    let count = output(0, |count| unsafe { call!(cuda.cuDeviceGetCount(count)) })?;
    let uuid = |ordinal| {
        // SAFETY: the pointers are valid for the calls.
        let uuid = unsafe {
            let device = output(0, |device| call!(cuda.cuDeviceGet(device, ordinal)))?;
            output(cupti_sys::CUuuid::default(), |uuid| call!(cuda.cuDeviceGetUuid_v2(uuid, device)))?
        };
        let hex = format!("{:032x}", u128::from_be_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])));
        Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    };
    (0..count).map(uuid).collect()
}

#[cfg(test)]
mod tests {
    use super::super::{Handle, MigDevice};
    use super::*;

    fn node() -> Vec<Gpu> {
        let handle = Handle(std::ptr::null_mut());
        let gpu = |index, uuid: &str, mig_devices| Gpu {
            handle,
            index,
            uuid: Some(uuid.to_owned()),
            name: None,
            compute_capability: None,
            pci_bus_id: None,
            mig: None,
            mig_slots: 0,
            mig_devices,
            gpm: false,
        };
        let uuid = Some("MIG-cc00".to_owned());
        let part = MigDevice { handle, uuid, name: None, gpu_instance: 7, compute_instance: 0 };
        vec![gpu(0, "GPU-aa01", vec![]), gpu(1, "GPU-aa02", vec![]), gpu(2, "GPU-bb00", vec![part])]
    }

    #[test]
    fn reads_the_list_as_cuda_does() {
        let part = Usable { gpu: 2, mig_device: Some(0) };
        for (list, expected) in [
            ("2, 0", vec![whole(2), whole(0)]),
            ("1,-1,0", vec![whole(1)]),
            ("0,3,1", vec![whole(0)]),
            ("GPU-AA02,GPU-b", vec![whole(1), whole(2)]),
            ("GPU-aa", vec![]),
            ("MIG-cc00", vec![part]),
            ("MIG-GPU-bb00/7/0", vec![part]),
            ("", vec![]),
            ("NoDevFiles", vec![]),
        ] {
            assert_eq!(parse(&node(), list), expected, "{list}");
        }
    }
}
