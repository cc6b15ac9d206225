//! The facts of a host, as they are gathered, saved and read back.

mod attempt;
mod file;
mod gather;
pub(super) mod known;

use std::collections::BTreeMap;

pub(crate) use attempt::{Attempt, Trouble, What};
pub(crate) use gather::{Gathering, SOURCES, Source, installed};
use serde::{Deserialize, Serialize};

use super::Library;

const FORMAT: u64 = 1;

/// What was tried on a host, and the facts that bear on it. `docs/doctor.md` gives the file's format.
///
/// It holds allow-listed variables only, and no command lines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    snapshot: u64,
    #[serde(default)]
    pub(crate) env: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) files: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) opens: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) libraries: Option<Libraries>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) gpus: Option<Vec<Gpu>>,
    #[serde(default)]
    pub(crate) processes: Vec<Process>,
    pub(crate) host_engine: Option<String>,
    #[serde(default)]
    pub(crate) attempts: Vec<Attempt>,
}

/// One that is absent was not found.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Libraries {
    #[serde(skip_serializing_if = "Option::is_none")]
    cuda: Option<Installed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cupti: Option<Installed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nvml: Option<Installed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dcgm: Option<Installed>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Installed {
    pub path: Option<String>,
    pub version: Option<Version>,
    /// DCGM's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profiling_module: Option<bool>,
    /// Whether CUPTI's helpers for counters are beside it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvperf: Option<bool>,
}

/// A version as its library gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a version, as a whole number or a string")]
pub(crate) enum Version {
    Number(u32),
    Text(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Gpu {
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub compute_capability: Option<String>,
    pub mig: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: Option<u32>,
    #[serde(default)]
    pub name: String,
}

impl Snapshot {
    /// Nothing observed.
    pub(crate) fn empty() -> Self {
        Self {
            snapshot: FORMAT,
            env: BTreeMap::new(),
            files: BTreeMap::new(),
            opens: BTreeMap::new(),
            libraries: None,
            gpus: None,
            processes: Vec::new(),
            host_engine: None,
            attempts: Vec::new(),
        }
    }

    pub(crate) fn library(&self, library: Library) -> Option<&Installed> {
        let libraries = self.libraries.as_ref()?;
        match library {
            Library::Cuda => libraries.cuda.as_ref(),
            Library::Cupti => libraries.cupti.as_ref(),
            Library::Nvml => libraries.nvml.as_ref(),
            Library::Dcgm => libraries.dcgm.as_ref(),
        }
    }

    /// Adds what another thread or process has observed.
    pub(crate) fn absorb(&mut self, other: Self) {
        self.env.extend(other.env);
        self.files.extend(other.files);
        self.opens.extend(other.opens);
        self.processes.extend(other.processes);
        self.attempts.extend(other.attempts);
        self.gpus = other.gpus.or(self.gpus.take());
        self.host_engine = other.host_engine.or(self.host_engine.take());
        self.libraries = other.libraries.or(self.libraries.take());
    }

    /// Puts the copy that a probe loaded in place of the one that was expected to load.
    pub(crate) fn correct(&mut self, library: Library, copy: Installed) {
        let Some(libraries) = &mut self.libraries else { return };
        *match library {
            Library::Cuda => &mut libraries.cuda,
            Library::Cupti => &mut libraries.cupti,
            Library::Nvml => &mut libraries.nvml,
            Library::Dcgm => &mut libraries.dcgm,
        } = Some(copy);
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}
