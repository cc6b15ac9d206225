//! The library's error type.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use crate::diagnosis::{Diagnosis, Kind};

/// A result whose error is gpuprof's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why profiling failed.
///
/// The first five variants hold a [`Diagnosis`], and print its cause, evidence and remedy. They mean the same
/// whether CUPTI, DCGM or NVML failed.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This process may not use the counters or the device: ERR_NVGPUCTRPERM.
    #[doc(alias = "ERR_NVGPUCTRPERM", alias = "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES")]
    #[error("permission denied: {0}")]
    PermissionDenied(Diagnosis),
    /// Another engine, profiler or subscriber holds what was needed.
    #[doc(alias = "CUPTI_ERROR_HARDWARE_BUSY", alias = "DCGM_ST_IN_USE")]
    #[error("conflict: {0}")]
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
    #[error("a callback or a sink panicked: {0}")]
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
        // Raw, so that it is not also the `source()`, which reporters such as anyhow would print again.
        r#source: io::Error,
    },
}

fn did_you_mean(nearest: &[String]) -> String {
    match nearest {
        [] => String::new(),
        _ => format!("; did you mean {}?", nearest.join(" or ")),
    }
}

impl Error {
    /// The cause, evidence and remedy, where one of NVIDIA's libraries failed.
    pub fn diagnosis(&self) -> Option<&Diagnosis> {
        match self {
            Self::PermissionDenied(why)
            | Self::Conflict(why)
            | Self::Unsupported(why)
            | Self::Setup(why)
            | Self::Other(why) => Some(why),
            _ => None,
        }
    }

    /// The exit status for a program that stops on this error: 2 for bad input, 3 for permission, 4 for a
    /// conflict, else 1.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::UnknownMetric { .. } | Self::InvalidInput(_) => 2,
            _ => self.diagnosis().map_or(1, |why| why.kind().exit_status()),
        }
    }
}

/// The variant and the message, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = match self {
            Self::PermissionDenied(_) => "PermissionDenied",
            Self::Conflict(_) => "Conflict",
            Self::Unsupported(_) => "Unsupported",
            Self::Setup(_) => "Setup",
            Self::Other(_) => "Other",
            Self::UnknownMetric { .. } => "UnknownMetric",
            Self::InvalidInput(_) => "InvalidInput",
            Self::Panicked(_) => "Panicked",
            Self::Incomplete(_) => "Incomplete",
            Self::Timeout { .. } => "Timeout",
            Self::Io { .. } => "Io",
        };
        match self.diagnosis() {
            Some(why) => write!(f, "{variant}: {why}"),
            None => write!(f, "{variant}: {self}"),
        }
    }
}

impl From<Diagnosis> for Error {
    fn from(why: Diagnosis) -> Self {
        match why.kind() {
            Kind::Permission => Self::PermissionDenied(why),
            Kind::Conflict => Self::Conflict(why),
            Kind::Unsupported => Self::Unsupported(why),
            Kind::Setup => Self::Setup(why),
            Kind::Other | Kind::Warning => Self::Other(why),
        }
    }
}

// Written out because `io::Error` is not `Clone`.
impl Clone for Error {
    fn clone(&self) -> Self {
        match self {
            Self::PermissionDenied(why) => Self::PermissionDenied(why.clone()),
            Self::Conflict(why) => Self::Conflict(why.clone()),
            Self::Unsupported(why) => Self::Unsupported(why.clone()),
            Self::Setup(why) => Self::Setup(why.clone()),
            Self::Other(why) => Self::Other(why.clone()),
            Self::UnknownMetric { name, chip, nearest } => {
                Self::UnknownMetric { name: name.clone(), chip: chip.clone(), nearest: nearest.clone() }
            }
            Self::InvalidInput(text) => Self::InvalidInput(text.clone()),
            Self::Panicked(text) => Self::Panicked(text.clone()),
            Self::Incomplete(text) => Self::Incomplete(text.clone()),
            Self::Timeout { what, after } => Self::Timeout { what: what.clone(), after: *after },
            Self::Io { path, source } => {
                let described = || io::Error::new(source.kind(), source.to_string());
                let source = source.raw_os_error().map_or_else(described, io::Error::from_raw_os_error);
                Self::Io { path: path.clone(), source }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_from_main_reads_as_a_sentence_with_its_cause_once() {
        let error = Error::Io { path: "a/b.json".into(), source: io::Error::other("no such folder") };
        assert_eq!(format!("{error:?}"), "Io: a/b.json: no such folder");
        assert!(std::error::Error::source(&error).is_none());
    }
}
