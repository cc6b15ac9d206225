//! Joins each failed attempt with the host's facts, and names its cause.
//!
//! The rules are pure. An attempt decides whether something works; facts only explain a failure, or warn.

pub(super) mod access;
mod cupti;
mod dcp;
mod driver;
mod holder;
pub(super) mod warnings;

use super::host::Host;
use super::snapshot::{Attempt, Trouble, What};
use super::status;
use super::{Cause, Holder, Kind, Library};

/// What the rules make of one attempt.
#[derive(Debug)]
pub(super) struct Verdict {
    pub cause: Cause,
    pub certain: bool,
    pub holder: Option<Holder>,
}

impl Cause {
    fn proven(self) -> Verdict {
        self.proven_if(true)
    }

    fn likely(self) -> Verdict {
        self.proven_if(false)
    }

    fn proven_if(self, certain: bool) -> Verdict {
        Verdict { cause: self, certain, holder: None }
    }
}

/// A cause, with all the attempts that it explains.
#[derive(Debug)]
pub(super) struct Case<'a> {
    pub kind: Kind,
    pub verdict: Verdict,
    pub attempts: Vec<&'a Attempt>,
}

impl Case<'_> {
    pub fn tried(&self, what: What) -> bool {
        self.attempts.iter().any(|attempt| attempt.what == what)
    }
}

/// Every finding, most important first.
pub(super) fn cases<'a>(host: &Host<'a>) -> Vec<Case<'a>> {
    let dcp_works = host.snapshot.working_route().is_some();
    let failed = host.snapshot.attempts.iter().filter(|attempt| attempt.has_failed());
    let mut judged: Vec<_> = failed
        .filter(|attempt| !(dcp_works && attempt.what.is_watch()))
        .map(|attempt| (attempt, judge(host, attempt).unwrap_or_else(|| Cause::Unknown.proven())))
        .collect();

    // That a route does not exist here is news only where no route got any further.
    let furthest = judged.iter().filter(|(attempt, _)| attempt.what.is_watch());
    let furthest = furthest.map(|(_, verdict)| progress(verdict.cause)).max();
    judged.retain(|(attempt, verdict)| !attempt.what.is_watch() || Some(progress(verdict.cause)) == furthest);
    judged.sort_by_key(|(attempt, verdict)| (urgency(verdict.cause, kind(attempt, verdict)), attempt.what));

    let mut cases: Vec<Case<'a>> = Vec::new();
    for (attempt, verdict) in judged {
        let kind = kind(attempt, &verdict);
        match cases.iter_mut().find(|case| (case.kind, case.verdict.cause) == (kind, verdict.cause)) {
            Some(case) => {
                case.attempts.push(attempt);
                case.verdict.certain |= verdict.certain;
            }
            None => cases.push(Case { kind, verdict, attempts: vec![attempt] }),
        }
    }
    let warnings = [warnings::unallocated_gpus(host).map(|(verdict, _)| verdict), warnings::ptrace(host)];
    let warn = |verdict| Case { kind: Kind::Warning, verdict, attempts: Vec::new() };
    cases.extend(warnings.into_iter().flatten().map(warn));
    cases
}

fn judge(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    match attempt.trouble {
        Some(Trouble::InProcess) => {
            let holder = attempt.holder.as_deref().map(|name| Holder::new(name, None, None));
            return Some(Verdict { holder, ..Cause::InProcessConflict.proven() });
        }
        Some(Trouble::Forked) => return Some(Cause::ForkedChild.proven()),
        Some(Trouble::Crashed) => return Some(Cause::LibraryCrashed.proven()),
        Some(Trouble::NoAnswer | Trouble::CutOff) => return Some(unanswered(host, attempt)),
        Some(Trouble::Blank) => return Some(Cause::FieldsBlank.proven()),
        Some(Trouble::Other)
            if attempt.what == What::WatchStandalone && host.snapshot.host_engine.is_none() =>
        {
            return Some(Cause::NoHostEngine.likely());
        }
        Some(Trouble::NotStarted | Trouble::Other) => return None,
        Some(Trouble::NotLoaded | Trouble::MissingSymbol) | None => {}
    }
    driver::fault(host, attempt).or_else(|| match attempt.library {
        Library::Cuda => None,
        Library::Cupti => cupti::fault(host, attempt),
        Library::Nvml => dcp::nvml_fault(host, attempt),
        Library::Dcgm => dcp::dcgm_fault(host, attempt),
    })
}

/// A probe that ran out of time shows a fault only if a healthy host would have been faster.
fn unanswered(host: &Host<'_>, attempt: &Attempt) -> Verdict {
    let is_client = attempt.what == What::WatchStandalone;
    // Finding the libraries waits for no GPU.
    let may_be_slow = attempt.trouble == Some(Trouble::CutOff) && host.snapshot.libraries.is_some();
    match attempt.call {
        // It got no further than waiting for the engine's first sign of life.
        None if is_client => Cause::HostEngineFrozen.likely(),
        _ if may_be_slow => Cause::OutOfTime.proven(),
        _ if is_client && !attempt.is_loading() => Cause::HostEngineFrozen.likely(),
        _ => Cause::NoAnswer.proven(),
    }
}

/// How far a watch got before this stopped it.
fn progress(cause: Cause) -> u8 {
    match cause {
        Cause::GpuLacksGpm => 0,
        Cause::NoHostEngine => 1,
        Cause::DcgmNotFound => 2,
        _ => 3,
    }
}

/// What stops everything comes first, and what says least comes last.
fn urgency(cause: Cause, kind: Kind) -> u8 {
    match cause {
        Cause::NoDriver
        | Cause::NoGpu
        | Cause::DriverLibraryMismatch
        | Cause::DeviceCgroupLost
        | Cause::DeviceNodeDenied
        | Cause::GpuLost => 0,
        Cause::Unknown | Cause::NoAnswer if kind == Kind::Other => 2,
        Cause::OutOfTime => 3,
        _ => 1,
    }
}

/// Where the facts fit nothing, the kind is the status's own.
fn kind(attempt: &Attempt, verdict: &Verdict) -> Kind {
    use status::{cuda, cupti, dcgm, nvml};
    match (attempt.library, attempt.status().filter(|_| verdict.cause == Cause::Unknown)) {
        (Library::Cuda, Some(cuda::NOT_PERMITTED))
        | (Library::Cupti, Some(cupti::INSUFFICIENT_PRIVILEGES))
        | (Library::Nvml, Some(nvml::NO_PERMISSION))
        | (Library::Dcgm, Some(dcgm::REQUIRES_ROOT | dcgm::NO_PERMISSION)) => Kind::Permission,
        (Library::Cuda, Some(cuda::NOT_SUPPORTED))
        | (Library::Cupti, Some(cupti::NOT_SUPPORTED))
        | (Library::Dcgm, Some(dcgm::NOT_SUPPORTED | dcgm::GPU_NOT_SUPPORTED)) => Kind::Unsupported,
        _ => verdict.cause.kind(),
    }
}
