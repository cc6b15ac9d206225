//! The raw outcome of a call that failed, before any diagnosis.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Library {
    /// The CUDA driver, libcuda.
    Cuda,
    /// libcupti.
    Cupti,
    /// libnvidia-ml.
    Nvml,
    /// libdcgm.
    Dcgm,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cuda => "CUDA",
            Self::Cupti => "CUPTI",
            Self::Nvml => "NVML",
            Self::Dcgm => "DCGM",
        })
    }
}

/// A failed call. It is cheap to make, also inside a callback; `diagnosis::explain` turns it into an error.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub library: Library,
    /// The C function, or `dlopen`.
    pub call: &'static str,
    pub reason: Reason,
    /// Whoever is known to hold what the call wanted, such as the subscriber that CUPTI names.
    pub holder: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Reason {
    /// The library's own status.
    Status(i32),
    /// No usable copy: one line for each place that was tried, with what was wrong there.
    NotLoaded(Vec<String>),
    /// The library is loaded, but lacks the function.
    MissingSymbol,
    /// Another part of gpuprof in this process, named by `holder`, rules the call out.
    InProcess,
    /// This process was forked from the one that started the library.
    Forked,
}

impl Failure {
    pub(crate) fn new(library: Library, call: &'static str, reason: Reason) -> Self {
        Self { library, call, reason, holder: None }
    }

    pub(crate) fn in_process(library: Library, holder: &str) -> Self {
        Self { holder: Some(holder.to_owned()), ..Self::new(library, "start", Reason::InProcess) }
    }

    /// CUPTI's threads do not survive a fork, so a child cannot use what its parent loaded.
    pub(crate) fn forked() -> Self {
        Self::new(Library::Cupti, "start", Reason::Forked)
    }

    pub(crate) fn status(&self) -> Option<i32> {
        match self.reason {
            Reason::Status(status) => Some(status),
            _ => None,
        }
    }
}

static CALL_LOG: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = super::variable("GPUPROF_CALL_LOG")?;
    File::options().create(true).append(true).open(path).ok()
});

/// Turns a call's status into a result, and appends it to `GPUPROF_CALL_LOG` if that is set.
pub(crate) fn check(library: Library, call: &'static str, status: i32) -> Result<(), Failure> {
    if let Some(mut log) = CALL_LOG.as_ref() {
        // One write, so that lines of different threads and processes stay whole.
        let _ = log.write_all(format!("{} {library} {call} {status}\n", std::process::id()).as_bytes());
    }
    match status {
        0 => Ok(()),
        _ => Err(Failure::new(library, call, Reason::Status(status))),
    }
}
