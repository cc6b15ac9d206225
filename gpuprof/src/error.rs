//! The library's error type.

use std::path::PathBuf;
use std::time::Duration;

use crate::diagnosis::Diagnosis;

/// A result whose error is gpuprof's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why profiling failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This process may not use the counters or the device: ERR_NVGPUCTRPERM.
    #[error("{0}")]
    PermissionDenied(Diagnosis),
    /// Another engine, profiler or subscriber holds what was needed.
    #[error("{0}")]
    Conflict(Diagnosis),
    /// This GPU or platform cannot do it.
    #[error("{0}")]
    Unsupported(Diagnosis),
    /// A driver or library is missing, or does not fit.
    #[error("{0}")]
    Setup(Diagnosis),
    /// A call failed for another reason.
    #[error("{0}")]
    Other(Diagnosis),
    /// The GPU has no metric of this name.
    #[error("{chip} has no metric {name:?}{}", did_you_mean(.nearest))]
    UnknownMetric {
        /// The name that was asked for.
        name: String,
        /// The chip whose catalog was searched, such as `GH100`.
        chip: String,
        /// The nearest real names.
        nearest: Vec<String>,
    },
    /// An argument or an input cannot be used. The text says why.
    #[error("{0}")]
    InvalidInput(String),
    /// One of the program's closures panicked inside a callback or a sink. The text is the panic's message.
    #[error("a callback panicked: {0}")]
    Panicked(String),
    /// The measurement could not be completed, though no call failed. The text says why.
    #[error("{0}")]
    Incomplete(String),
    /// A wait reached its bound.
    #[error("{what} took more than {after:?}")]
    Timeout {
        /// What was waited for.
        what: String,
        /// The bound.
        after: Duration,
    },
    /// A file could not be read or written.
    #[error("{}: {source}", .path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        source: std::io::Error,
    },
}

fn did_you_mean(nearest: &[String]) -> String {
    match nearest {
        [] => String::new(),
        _ => format!("; did you mean {}?", nearest.join(" or ")),
    }
}

impl Error {
    /// The exit status for a program that stops on this error: 2 for bad input, 3 for permission, 4 for a conflict, else 1.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::UnknownMetric { .. } | Self::InvalidInput(_) => 2,
            Self::PermissionDenied(_) => 3,
            Self::Conflict(_) => 4,
            _ => 1,
        }
    }
}
