//! Failures of a watch, through DCGM or NVML.

use super::{Verdict, access, holder};
use crate::diagnosis::host::Host;
use crate::diagnosis::snapshot::{Attempt, Gpu, Trouble, What};
use crate::diagnosis::status::{dcgm, nvml};
use crate::diagnosis::{Cause, Library};

pub(super) fn nvml_fault(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let in_gpm = attempt.call.as_ref().is_none_or(|call| call.contains("Gpm"));
    match attempt.status() {
        None | Some(nvml::NOT_SUPPORTED | nvml::FUNCTION_NOT_FOUND) => Some(Cause::GpuLacksGpm.proven()),
        Some(nvml::NO_PERMISSION) if in_gpm && !host.sees_no_gpu() => Some(Cause::GpmDenied.proven()),
        Some(nvml::IN_USE) => holder::profiler(host).or(Some(Cause::GpmBusy.proven())),
        Some(_) => None,
    }
}

pub(super) fn dcgm_fault(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let Some(status) = attempt.status() else {
        return (attempt.trouble != Some(Trouble::MissingSymbol)).then(|| Cause::DcgmNotFound.proven());
    };
    let cause = match status {
        dcgm::IN_USE => return Some(holder::busy(host, attempt)),
        dcgm::PROFILING_LIBRARY_ERROR => {
            return holder::busy_or_denied(host, attempt).or(Some(Cause::CountersHeldElsewhere.likely()));
        }
        dcgm::MODULE_NOT_LOADED => return module_not_loaded(host, attempt),
        dcgm::PROFILING_NOT_SUPPORTED => {
            return Some(Cause::GpuLacksDcp.proven_if(host.gpus.iter().any(Gpu::lacks_dcp)));
        }
        dcgm::PROFILING_MULTI_PASS => Cause::SeveralPasses,
        dcgm::GROUP_INCOMPATIBLE => Cause::MixedGpuModels,
        dcgm::MAX_LIMIT => Cause::HostEngineFull,
        dcgm::PAUSED => Cause::HostEnginePaused,
        dcgm::GPU_IS_LOST | dcgm::RESET_REQUIRED => Cause::GpuLost,
        dcgm::NO_DATA if attempt.call.is_some() => return Some(blank_gpm(host, attempt)),
        _ if attempt.what == What::WatchStandalone => return as_client(host, attempt, status),
        _ => return as_engine(host, attempt, status),
    };
    Some(cause.proven())
}

/// An engine got only blanks from GPM. On a GPU of this host, the watch has seen NVML give it a sample, so GPM is free.
fn blank_gpm(host: &Host<'_>, attempt: &Attempt) -> Verdict {
    match attempt.what {
        What::WatchStandalone if host.all_have_gpm() => Cause::HostEngineUnprivileged.likely(),
        _ => Cause::GpmBusy.likely(),
    }
}

/// The privilege that counts is the engine's, never this process's.
fn as_client(host: &Host<'_>, attempt: &Attempt, status: i32) -> Option<Verdict> {
    let address = host.engine_of(attempt);
    let listens = address.is_some() && address == host.snapshot.host_engine.as_deref();
    Some(match status {
        dcgm::REQUIRES_ROOT | dcgm::NO_PERMISSION => Cause::HostEngineUnprivileged.proven(),
        dcgm::INSUFFICIENT_DRIVER_VERSION if host.restricted == Some(false) => Cause::DriverTooOld.likely(),
        dcgm::INSUFFICIENT_DRIVER_VERSION => Cause::HostEngineUnprivileged.likely(),
        dcgm::VER_MISMATCH | dcgm::FUNCTION_NOT_FOUND => Cause::DcgmVersionMismatch.proven(),
        dcgm::CONNECTION_NOT_VALID if address.and_then(|socket| host.opening(socket)) == Some("EACCES") => {
            Cause::HostEngineSocketDenied.proven()
        }
        dcgm::TIMEOUT | dcgm::CONNECTION_NOT_VALID if listens => {
            Cause::HostEngineFrozen.proven_if(status == dcgm::TIMEOUT)
        }
        dcgm::TIMEOUT => Cause::HostEngineFrozen.likely(),
        dcgm::CONNECTION_NOT_VALID => Cause::NoHostEngine.proven(),
        _ => return None,
    })
}

fn as_engine(host: &Host<'_>, attempt: &Attempt, status: i32) -> Option<Verdict> {
    // This check is DCGM's own, and unlike the driver's it goes by the uid.
    let wants_root =
        (host.has_mig() && host.uid.is_some_and(|uid| uid != 0)).then(|| Cause::MigNeedsRoot.proven());
    match status {
        dcgm::REQUIRES_ROOT | dcgm::NO_PERMISSION => access::refusal(host, attempt).or(wants_root),
        dcgm::INIT_ERROR if host.has_mig() => access::likely_refusal(host, attempt).or(wants_root),
        dcgm::INSUFFICIENT_DRIVER_VERSION => {
            holder::busy_or_denied(host, attempt).or(Some(Cause::DriverTooOld.likely()))
        }
        _ => None,
    }
}

fn module_not_loaded(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let lacking = host.gpus.iter().filter(|gpu| gpu.lacks_dcp()).count();
    let installed = host.snapshot.library(Library::Dcgm).and_then(|dcgm| dcgm.profiling_module);
    // A host engine may run from another installation than this client's.
    let embedded = attempt.what == What::WatchEmbedded;
    match installed {
        // Installing the module would not help.
        _ if lacking > 0 && lacking == host.gpus.len() => Some(Cause::GpuLacksDcp.proven()),
        Some(false) => Some(Cause::DcgmModuleMissing.proven_if(embedded)),
        _ if lacking > 0 => Some(Cause::GpuLacksDcp.likely()),
        Some(true) if embedded => None,
        _ => Some(Cause::DcgmModuleMissing.likely()),
    }
}
