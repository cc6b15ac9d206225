//! What deserves a look though nothing failed.

use super::Verdict;
use crate::diagnosis::Cause;
use crate::diagnosis::host::{Container, Host};
use crate::diagnosis::snapshot::known;

/// The variables in which launchers give the number of ranks.
pub const RANKS: &[&str] = &["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"];

/// How it shows that a job sees GPUs that it was not given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leak {
    OutsideList,
    BeyondGrant,
    PodSeesAll,
}

pub fn unallocated_gpus(host: &Host<'_>) -> Option<(Verdict, Leak)> {
    let visible = host.variable("NVIDIA_VISIBLE_DEVICES").unwrap_or_default().to_lowercase();
    let in_pod = host.container == Some(Container::Kubernetes);
    let leak = if sees_outside(host, &visible) {
        Leak::OutsideList
    } else if host.number("SLURM_GPUS_ON_NODE").is_some_and(|granted| host.gpus.len() > granted) {
        Leak::BeyondGrant
    } else if in_pod && visible == "all" && host.driver_tmpfs && !host.gpus.is_empty() {
        Leak::PodSeesAll
    } else {
        return None;
    };
    Some((Cause::GpusNotAllocated.proven_if(leak != Leak::PodSeesAll), leak))
}

/// Whether `list` is of UUIDs, and leaves out a GPU that NVML sees.
fn sees_outside(host: &Host<'_>, list: &str) -> bool {
    const LONGEST: usize = 1 << 16;
    // CDI puts a vendor and a class before the name, and an old form of a MIG name holds its GPU's.
    let names =
        list.split(',').filter_map(|entry| entry.rsplit('=').next()?.split('/').next()).map(str::trim);
    let names = names.map(|name| if name.starts_with("mig-gpu-") { &name[4..] } else { name });
    let (gpus, others): (Vec<_>, Vec<_>) =
        names.filter(|name| !name.is_empty()).partition(|name| name.starts_with("gpu-"));
    if list.len() > LONGEST
        || gpus.len() + others.len() == 0
        || !others.iter().all(|name| name.starts_with("mig-"))
    {
        return false;
    }
    let unlisted = host.gpus.iter().filter(|gpu| {
        let uuid = gpu.uuid.as_deref().map(str::to_lowercase);
        uuid.is_some_and(|uuid| !gpus.iter().any(|listed| uuid.starts_with(listed)))
    });
    // An instance's UUID does not tell its GPU, so each may stand for any one that has MIG on.
    let (whole, divided): (Vec<_>, Vec<_>) = unlisted.partition(|gpu| gpu.mig == Some(false));
    !whole.is_empty() || divided.len() > others.len()
}

pub fn ptrace_scope(host: &Host<'_>) -> Option<u32> {
    host.snapshot.files.get(known::PTRACE_SCOPE)?.trim().parse().ok()
}

/// The `uevent` file of an Elastic Fabric Adapter.
pub fn efa_device<'a>(host: &Host<'a>) -> Option<&'a str> {
    let mut devices = host.snapshot.files.iter().filter(|(path, _)| path.starts_with(known::INFINIBAND));
    devices
        .find(|(_, text)| text.lines().any(|line| line.trim() == "DRIVER=efa"))
        .map(|(path, _)| path.as_str())
}

pub(super) fn ptrace(host: &Host<'_>) -> Option<Verdict> {
    let has_ranks = RANKS.iter().any(|name| host.number(name).is_some_and(|ranks| ranks > 1));
    (ptrace_scope(host)? >= 1 && (has_ranks || efa_device(host).is_some()))
        .then(|| Cause::PtraceRestricted.proven())
}
