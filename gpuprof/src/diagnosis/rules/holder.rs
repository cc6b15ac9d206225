//! Who holds the node's counters.

use super::{Verdict, access};
use crate::diagnosis::host::Host;
use crate::diagnosis::snapshot::{Attempt, Process, What, known};
use crate::diagnosis::{Cause, Holder};

/// For a status that says that the counters are busy.
pub(super) fn busy(host: &Host<'_>, attempt: &Attempt) -> Verdict {
    in_sight(host, attempt).unwrap_or_else(|| Cause::CountersHeldElsewhere.proven())
}

/// For a status that may mean a conflict or a missing privilege. A holder in sight comes first.
pub(super) fn busy_or_denied(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    let holder = in_sight(host, attempt).map(|verdict| Verdict { certain: false, ..verdict });
    holder.or_else(|| access::likely_refusal(host, attempt))
}

fn in_sight(host: &Host<'_>, attempt: &Attempt) -> Option<Verdict> {
    profiler(host).or_else(|| {
        let holder = Some(engine(host, attempt).filter(|_| !host.all_have_gpm())?);
        Some(Verdict { holder, ..Cause::HostEngineHoldsCounters.likely() })
    })
}

pub(super) fn profiler(host: &Host<'_>) -> Option<Verdict> {
    let process = host.running(known::PROFILERS).next()?;
    let holder = Some(Holder::new(&process.name, process.pid, None));
    Some(Verdict { holder, ..Cause::ProfilerHoldsCounters.likely() })
}

fn engine(host: &Host<'_>, attempt: &Attempt) -> Option<Holder> {
    let mut engines: Vec<_> = host.running(known::ENGINES).collect();
    // Of these only nv-hostengine takes connections.
    engines.sort_by_key(|process| process.name != known::HOST_ENGINE);
    if attempt.what == What::WatchStandalone {
        // The engine that this is a client of is never the holder, and the first nv-hostengine may be that one.
        let own = engines.first().is_some_and(|process| process.name == known::HOST_ENGINE);
        let other = engines[usize::from(own)..].last()?;
        return Some(Holder::new(&other.name, only_pid(&engines, other), None));
    }
    let address = host.snapshot.host_engine.as_deref();
    match engines.first().filter(|process| address.is_none() || process.name == known::HOST_ENGINE) {
        Some(process) => Some(Holder::new(&process.name, only_pid(&engines, process), address)),
        None => address.map(|address| Holder::new("the DCGM host engine", None, Some(address))),
    }
}

/// Among several of one name, there is no telling which it is.
fn only_pid(engines: &[&Process], engine: &Process) -> Option<u32> {
    engine.pid.filter(|_| engines.iter().filter(|other| other.name == engine.name).count() == 1)
}

/// The other CUPTI tool in the process: the one that CUPTI names, else the one that the driver was told to load.
pub(super) fn subscriber(host: &Host<'_>, attempt: &Attempt) -> Verdict {
    let tools = [
        ("nsight-systems", "nsys"),
        ("libtoolsinjection", "nsys"),
        ("nsight-compute", "ncu"),
        ("libcuda-injection", "ncu"),
        ("sanitizer", "compute-sanitizer"),
        ("gpuprof", "gpuprof"),
    ];
    let injected = host.variable("CUDA_INJECTION64_PATH").filter(|path| !path.is_empty()).map(|path| {
        let lower = path.to_lowercase();
        tools.into_iter().find(|(mark, _)| lower.contains(mark)).map_or(path, |(_, tool)| tool)
    });
    let holder = attempt.holder.as_deref().or(injected).map(|name| Holder::new(name, None, None));
    Verdict { holder, ..Cause::SecondSubscriber.proven() }
}
