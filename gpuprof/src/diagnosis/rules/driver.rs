//! Faults of the driver, its device nodes and its libraries, which stop whatever stands on them.

use super::Verdict;
use crate::diagnosis::host::{Host, parse};
use crate::diagnosis::snapshot::{Attempt, What, known};
use crate::diagnosis::status::{cuda, cupti, dcgm, nvml};
use crate::diagnosis::{Cause, Library};

pub(super) fn fault(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    // A client's driver is not its engine's, and the catalog needs none.
    if matches!(attempt.what, What::WatchStandalone | What::Catalog) {
        return None;
    }
    let Some(status) = attempt.status() else { return missing_library(host, attempt) };
    if let Some(verdict) = named_by_status(attempt.library, status) {
        return Some(verdict);
    }
    if has_worked(host, attempt) {
        return None;
    }
    if is_denial(attempt.library, status) {
        return closed_control_node(host);
    }
    if !is_failure_to_start(attempt.library, status) {
        return None;
    }
    let needed = library_below(attempt);
    if host.stubs_folder(needed).is_some() {
        return Some(Cause::StubDriverLibrary.proven());
    }
    if host.lacks(needed) && attempt.library != needed {
        return Some(absent(host, needed));
    }
    closed_control_node(host)
        .or_else(|| hidden_gpus(host, attempt, status))
        .or_else(|| closed_gpu_node(host, needed))
        .or_else(|| mismatch(host))
        .or_else(|| no_gpu(host, attempt.library, status))
}

fn named_by_status(library: Library, status: i32) -> Option<Verdict> {
    Some(match (library, status) {
        (Library::Cuda, cuda::STUB_LIBRARY) => Cause::StubDriverLibrary.proven(),

        (Library::Cuda, cuda::DEVICE_UNAVAILABLE) => Cause::GpuExclusive.likely(),
        (Library::Cuda, cuda::SYSTEM_NOT_READY) => Cause::FabricNotReady.likely(),
        (Library::Cuda, cuda::SYSTEM_DRIVER_MISMATCH | cuda::COMPAT_NOT_SUPPORTED_ON_DEVICE)
        | (Library::Nvml, nvml::LIB_RM_VERSION_MISMATCH) => Cause::DriverLibraryMismatch.proven(),
        (Library::Nvml, nvml::GPU_IS_LOST | nvml::RESET_REQUIRED) => Cause::GpuLost.proven(),
        _ => return None,
    })
}

/// Whether `status` is what a library says when the driver below it does not work.
fn is_failure_to_start(library: Library, status: i32) -> bool {
    match library {
        Library::Cuda => matches!(
            status,
            cuda::NOT_INITIALIZED
                | cuda::NO_DEVICE
                | cuda::INVALID_DEVICE
                | cuda::OPERATING_SYSTEM
                | cuda::NOT_PERMITTED
                | cuda::UNKNOWN
        ),
        Library::Cupti => matches!(status, cupti::NOT_INITIALIZED | cupti::UNKNOWN),
        Library::Nvml => matches!(
            status,
            nvml::UNINITIALIZED
                | nvml::NO_PERMISSION
                | nvml::NOT_FOUND
                | nvml::DRIVER_NOT_LOADED
                | nvml::LIBRARY_NOT_FOUND
                | nvml::OPERATING_SYSTEM
                | nvml::UNKNOWN
        ),
        Library::Dcgm => {
            matches!(
                status,
                dcgm::INIT_ERROR | dcgm::NVML_ERROR | dcgm::GROUP_IS_EMPTY | dcgm::NVML_NOT_LOADED
            )
        }
    }
}

/// Whether `status` may mean that the counters were refused, in which case a closed driver is the first thing to fix.
fn is_denial(library: Library, status: i32) -> bool {
    matches!(
        (library, status),
        (Library::Cupti, cupti::INSUFFICIENT_PRIVILEGES)
            | (Library::Dcgm, dcgm::REQUIRES_ROOT | dcgm::NO_PERMISSION | dcgm::PROFILING_LIBRARY_ERROR)
    )
}

/// The one of the driver's two libraries that `attempt` stands on.
fn library_below(attempt: &Attempt) -> Library {
    match attempt.library {
        Library::Cuda | Library::Cupti => Library::Cuda,
        Library::Nvml | Library::Dcgm => Library::Nvml,
    }
}

/// Whether another attempt has shown that the driver works through the same library.
fn has_worked(host: &Host<'_>, attempt: &Attempt) -> bool {
    let peers = match library_below(attempt) {
        Library::Cuda => [What::Trace, What::Counters],
        _ => [What::WatchNvml, What::WatchEmbedded],
    };
    peers.into_iter().any(|what| host.snapshot.worked(what))
}

/// For an attempt that could not load its library, or found a function missing.
fn missing_library(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let needed = library_below(attempt);
    if attempt.library != needed {
        // Installing CUPTI or DCGM is no help while the driver below it is missing.
        let no_driver = host.lacks(Library::Cuda) && host.lacks(Library::Nvml) && host.gpus.is_empty();
        let no_cuda = needed == Library::Cuda && host.lacks(needed);
        return ((no_driver || no_cuda) && !has_worked(host, attempt)).then(|| absent(host, needed));
    }
    match host.has(needed) {
        true => host.stubs_folder(needed).map(|_| Cause::StubDriverLibrary.proven()),
        false => Some(absent(host, needed)),
    }
}

fn absent(host: &Host<'_>, library: Library) -> Verdict {
    let other = if library == Library::Cuda { Library::Nvml } else { Library::Cuda };
    let contained = host.container.is_some() || host.driver_tmpfs;
    let has_other = host.has(other) && host.stubs_folder(other).is_none();
    match library {
        _ if !has_other && host.gpus.is_empty() => {
            Cause::NoDriver.proven_if(host.snapshot.libraries.is_some())
        }
        Library::Cuda if contained => Cause::ComputeNotMounted.proven(),
        _ => Cause::DriverLibraryMissing.proven(),
    }
}

fn closed_control_node(host: &Host<'_>) -> Option<Verdict> {
    match host.opening(known::CONTROL_NODE)? {
        "EACCES" => Some(Cause::DeviceNodeDenied.proven()),
        "EPERM" => Some(Cause::DeviceCgroupLost.proven()),
        _ => None,
    }
}

/// EPERM on a GPU's node is no fault: that is how a scheduler keeps a job from the GPUs of others.
fn closed_gpu_node(host: &Host<'_>, library: Library) -> Option<Verdict> {
    let mut used = host.device_nodes().filter(|(node, _)| library == Library::Cuda || !node.contains("uvm"));
    used.any(|(_, outcome)| outcome == "EACCES")
        .then(|| Cause::DeviceNodeDenied.proven_if(host.sees_no_gpu()))
}

fn hidden_gpus(host: &Host<'_>, attempt: &Attempt, status: i32) -> Option<Verdict> {
    let certain = match (attempt.library, status) {
        (Library::Cuda, cuda::NO_DEVICE | cuda::INVALID_DEVICE) => true,
        (Library::Cupti, _) => false,
        _ => return None,
    };
    // CUDA reads the list up to its first invalid entry.
    let first = host.variable("CUDA_VISIBLE_DEVICES")?.split(',').next()?.trim().to_lowercase();
    let uuids = host.gpus.iter().map(|gpu| gpu.uuid.as_deref().map(str::to_lowercase));
    let names_one = match first.parse::<usize>() {
        Ok(index) => index < host.gpus.len(),
        Err(_) if first.starts_with("mig-") => host.has_mig(),
        Err(_) => {
            first.starts_with("gpu-") && { uuids }
                .any(|uuid| uuid.is_none_or(|uuid| uuid.starts_with(&first)))
        }
    };
    (!host.gpus.is_empty() && !names_one).then(|| Cause::GpusHidden.proven_if(certain))
}

/// NVML shows no GPU over a module of another release, whatever status the library above it then gives.
fn mismatch(host: &Host<'_>) -> Option<Verdict> {
    let (module, library) =
        (parse::numbers(host.kernel_driver?), parse::numbers(&host.version(Library::Nvml)?));
    (host.sees_no_gpu() && library.len() > 1 && module != library)
        .then(|| Cause::DriverLibraryMismatch.likely())
}

fn no_gpu(host: &Host<'_>, library: Library, status: i32) -> Option<Verdict> {
    let says_so = (library, status) == (Library::Cuda, cuda::NO_DEVICE);
    if says_so && !host.gpus.is_empty() && host.gpus.iter().all(|gpu| gpu.has_mig()) {
        return Some(Cause::NoGpu.likely());
    }
    // An NVML that is missing shows no GPU either.
    let none_seen = host.sees_no_gpu() && !host.lacks(Library::Nvml);
    match (library, status) {
        (Library::Nvml, nvml::DRIVER_NOT_LOADED) => Some(Cause::NoDriver.proven()),
        _ if !host.gpus.is_empty() || !(says_so || none_seen) => None,
        _ if !host.has_kernel_driver() && !host.snapshot.files.is_empty() => Some(Cause::NoDriver.proven()),
        (Library::Cuda, cuda::NO_DEVICE) => Some(Cause::NoGpu.proven()),
        (Library::Nvml, nvml::NOT_FOUND)
        | (Library::Cupti, cupti::NOT_INITIALIZED)
        | (Library::Dcgm, dcgm::INIT_ERROR | dcgm::GROUP_IS_EMPTY | dcgm::NVML_NOT_LOADED) => {
            Some(Cause::NoGpu.likely())
        }
        _ => None,
    }
}
