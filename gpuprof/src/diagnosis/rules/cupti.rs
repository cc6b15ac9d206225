//! Failures of CUPTI, over a driver that works.

use super::{Verdict, access, holder};
use crate::diagnosis::host::{Host, Release, VOLTA};
use crate::diagnosis::snapshot::{Attempt, Trouble, What, known};
use crate::diagnosis::status::cupti::*;
use crate::diagnosis::{Cause, Library};

pub(super) fn fault(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let Some(status) = attempt.status() else { return unusable(host, attempt) };
    let cause = match status {
        INSUFFICIENT_PRIVILEGES => return access::refusal(host, attempt),
        HARDWARE_BUSY => return Some(holder::busy(host, attempt)),
        MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED | DISABLED | OLD_PROFILER_API_INITIALIZED => {
            return Some(holder::subscriber(host, attempt));
        }
        VIRTUALIZED_DEVICE_NOT_SUPPORTED | VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES => Cause::VirtualGpu,
        CONFIDENTIAL_COMPUTING_NOT_SUPPORTED => Cause::ConfidentialComputing,
        CMP_DEVICE_NOT_SUPPORTED => Cause::MiningGpu,
        MIG_DEVICE_NOT_SUPPORTED => Cause::MigUnsupported,
        SLI_DEVICE_NOT_SUPPORTED => Cause::SliUnsupported,
        WSL_DEVICE_NOT_SUPPORTED => Cause::WslUnsupported,
        UM_PROFILING_NOT_SUPPORTED_WITH_MPS => Cause::MpsUnsupported,
        INVALID_DEVICE | API_NOT_IMPLEMENTED | NOT_COMPATIBLE | NOT_INITIALIZED | NOT_SUPPORTED
        | INVALID_CHIP_NAME | UNKNOWN => {
            return misfit(host, attempt).or_else(|| counters_refused(host, attempt, status));
        }
        _ => return Some(misfit(host, attempt)?.cause.likely()),
    };
    Some(cause.proven())
}

/// For a library that could not be loaded, or lacks a function.
fn unusable(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let lacks_call = attempt.trouble == Some(Trouble::MissingSymbol);
    if is_newer_than_driver(host) && !lacks_call {
        return Some(Cause::CuptiNewerThanDriver.proven());
    }
    if attempt.trouble == Some(Trouble::NotLoaded) || !(lacks_call || host.has(Library::Cupti)) {
        // A library that has just traced was found, whether or not the snapshot lists it.
        let traced = attempt.trouble.is_none() && host.snapshot.worked(What::Trace);
        return Some(if traced { Cause::CuptiTooOld.likely() } else { Cause::CuptiNotFound.proven() });
    }
    let first = first_release(attempt);
    match host.cupti_release() {
        Some(release) if release < first.max(host.cupti_for_gpus()) => Some(Cause::CuptiTooOld.proven()),
        // The Range Profiler API came with an update of 12.6 that kept its number.
        Some(Release::COUNTERS) if first == Release::COUNTERS => Some(Cause::CuptiTooOld.likely()),
        Some(_) => None,
        None => Some(if lacks_call || first == Release::COUNTERS {
            Cause::CuptiTooOld.likely()
        } else {
            Cause::CuptiNotFound.likely()
        }),
    }
}

fn first_release(attempt: &Attempt) -> Release {
    if attempt.what == What::Trace { Release::OLDEST } else { Release::COUNTERS }
}

fn is_newer_than_driver(host: &Host<'_>) -> bool {
    let newer = host.cupti_major().zip(host.driver_major()).is_some_and(|(cupti, driver)| cupti > driver);
    newer && !host.snapshot.worked(What::Trace)
}

/// Whether this CUPTI is the wrong one for the driver, the GPU or the task.
fn misfit(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    if attempt.what != What::Catalog && is_newer_than_driver(host) {
        return Some(Cause::CuptiNewerThanDriver.proven());
    }
    let too_old = host.cupti_release()? < first_release(attempt).max(host.cupti_for_gpus());
    too_old.then(|| Cause::CuptiTooOld.proven())
}

/// Weighs the causes that only counters have.
fn counters_refused(host: &Host<'_>, attempt: &Attempt, status: i32) -> Option<Verdict> {
    let nvperf = host.snapshot.library(Library::Cupti).and_then(|cupti| cupti.nvperf);
    let before_volta = host.gpus.iter().any(|gpu| gpu.is_before(VOLTA));
    let under_mps = host.running(known::MPS).next().is_some()
        || host.variable("CUDA_MPS_PIPE_DIRECTORY").is_some_and(|folder| !folder.is_empty());
    let mps = under_mps.then(|| Cause::MpsUnsupported.likely());
    match (attempt.what, status) {
        (What::Counters | What::Catalog, NOT_INITIALIZED) if nvperf == Some(false) => {
            Some(Cause::NvperfMissing.proven())
        }
        // Tracing shares every other cause of this status.
        (What::Counters, NOT_INITIALIZED) if nvperf.is_none() && host.snapshot.worked(What::Trace) => {
            Some(Cause::NvperfMissing.likely())
        }
        (What::Counters, INVALID_DEVICE | NOT_SUPPORTED | INVALID_CHIP_NAME) if before_volta => {
            Some(Cause::GpuLacksCounters.proven())
        }
        (What::Counters, NOT_SUPPORTED) => mps,
        (What::Counters, UNKNOWN) => holder::busy_or_denied(host, attempt).or(mps),
        _ => None,
    }
}
