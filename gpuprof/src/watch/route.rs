//! The three ways to a field's values, and the choice among them.

use std::fmt;

use super::feed::Wish;
use super::lease::Lease;
use super::tap::Fault;
use super::{Watch, Watcher, catalog, nvml, threads};
use crate::claim::{Claim, Use};
use crate::device::EngineAddress;
use crate::diagnosis::{self, Tried};
use crate::load::Library;
use crate::{Error, Result};

/// Where a watch gets its values.
///
/// Unless [`Watch::route`] says otherwise, it takes the engine that `GPUPROF_DCGM_HOST` names, and no other route.
/// Without that variable it takes the first of these that works. It never embeds an engine beside one that answers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// A running host engine at `host`, `host:port` or a socket's path. This needs libdcgm, and no privilege.
    ///
    /// By default a watch looks at `127.0.0.1:5555` and `/tmp/nv-hostengine`.
    Engine(String),
    /// NVML's GPM, for fields 1001 to 1016 from Hopper on. This needs neither DCGM nor privilege.
    Nvml,
    /// An engine inside this process. Before Hopper, DCP fields need privilege and take the node's counter lock.
    Embedded,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Engine(address) => write!(f, "the DCGM host engine at {address}"),
            Self::Nvml => f.write_str("NVML"),
            Self::Embedded => f.write_str("an embedded DCGM engine"),
        }
    }
}

/// A [`Route`] whose address has been read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Engine(EngineAddress),
    Nvml,
    Embedded,
}

impl Target {
    pub(super) fn engine(address: &str) -> Result<Self> {
        address.parse().map(Self::Engine).map_err(Error::InvalidInput)
    }

    pub(super) fn configured() -> Result<Option<Self>> {
        Ok(EngineAddress::configured().transpose().map_err(Error::InvalidInput)?.map(Self::Engine))
    }

    pub(super) fn route(&self) -> Route {
        match self {
            Self::Engine(address) => Route::Engine(address.to_string()),
            Self::Nvml => Route::Nvml,
            Self::Embedded => Route::Embedded,
        }
    }

    pub(super) fn explain(&self, fault: Fault) -> Error {
        explain_all(vec![(self.clone(), fault)])
    }

    fn tried(&self, library: Library) -> Tried {
        match self {
            Self::Engine(address) if library == Library::Dcgm => Tried::WatchStandalone(address.to_string()),
            Self::Embedded if library == Library::Dcgm => Tried::WatchEmbedded,
            _ => Tried::WatchNvml,
        }
    }
}

pub(super) fn start(watch: &Watch) -> Result<Watcher> {
    let forced = match &watch.route {
        Some(Route::Engine(address)) => Some(Target::engine(address)?),
        Some(Route::Nvml) => Some(Target::Nvml),
        Some(Route::Embedded) => Some(Target::Embedded),
        None => Target::configured()?,
    };
    if let Some(target) = forced {
        return take(&target, watch).map_err(|fault| target.explain(fault));
    }
    let engine = EngineAddress::running().map(Target::Engine);
    let nvml = watch.fields.iter().all(|&field| catalog::gpm_metric(field).is_some()).then_some(Target::Nvml);
    let embedded = engine.is_none().then_some(Target::Embedded);
    let mut faults = Vec::new();
    for target in [engine, nvml, embedded].into_iter().flatten() {
        match take(&target, watch) {
            Ok(watcher) => return Ok(watcher),
            Err(Fault::Failed(failure)) if failure.call == nvml::SUPPORT_CALL => {}
            // An embedded engine would meet the same refusal, and a wrong request is wrong on any route.
            Err(
                fault @ (Fault::Refused(_) | Fault::Other(Error::InvalidInput(_) | Error::Incomplete(_))),
            ) => {
                return Err(target.explain(fault));
            }
            Err(fault) if threads::forked() => return Err(target.explain(fault)),
            Err(fault) => faults.push((target, fault)),
        }
    }
    Err(explain_all(faults))
}

fn take(target: &Target, watch: &Watch) -> Result<Watcher, Fault> {
    let claim = (*target == Target::Embedded).then(|| Claim::take(Use::EmbeddedWatch)).transpose()?;
    let lease = Lease::start(target, Wish::Watch(watch.clone()), watch.timeout)?;
    Ok(Watcher::new(lease, watch, claim))
}

fn explain_all(faults: Vec<(Target, Fault)>) -> Error {
    let mut failures = Vec::new();
    for (target, fault) in faults {
        match fault {
            Fault::Failed(failure) | Fault::Refused(failure) => {
                failures.push((target.tried(failure.library), failure))
            }
            Fault::Other(error) => return error,
        }
    }
    diagnosis::explain_all(failures)
}
