//! One try at a capability, and how it ended.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use crate::diagnosis::{Library, Tried};
use crate::load::{Failure, Reason};

/// In the order in which their findings are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum What {
    Trace,
    Counters,
    Catalog,
    WatchStandalone,
    WatchNvml,
    WatchEmbedded,
}

impl What {
    pub(crate) fn is_watch(self) -> bool {
        matches!(self, Self::WatchStandalone | Self::WatchNvml | Self::WatchEmbedded)
    }
}

impl fmt::Display for What {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Trace => "tracing",
            Self::Counters => "counters",
            Self::Catalog => "the metric catalog",
            Self::WatchStandalone => "a watch through a host engine",
            Self::WatchNvml => "a watch through NVML",
            Self::WatchEmbedded => "a watch through an embedded engine",
        })
    }
}

/// Why a failure has no status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Trouble {
    NotLoaded,
    MissingSymbol,
    InProcess,
    Forked,
    /// This and the rest are a probe's.
    NotStarted,
    Crashed,
    NoAnswer,
    /// It was stopped sooner than a healthy driver may answer.
    CutOff,
    Blank,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub what: What,
    pub library: Library,
    /// A missing key was not observed, whereas null is a failure with no status.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    status: Option<Option<i32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Trouble>,
    /// The host engine's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    /// The places that were searched for a library, or what a probe left behind.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<i32>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl Attempt {
    pub(crate) fn worked(tried: Tried, library: Library) -> Self {
        let (what, address) = match tried {
            Tried::Trace => (What::Trace, None),
            Tried::Counters => (What::Counters, None),
            Tried::Catalog => (What::Catalog, None),
            Tried::WatchEmbedded => (What::WatchEmbedded, None),
            Tried::WatchStandalone(address) => (What::WatchStandalone, Some(address)),
            Tried::WatchNvml => (What::WatchNvml, None),
        };
        let status = Some(Some(0));
        Self { what, library, status, call: None, trouble: None, address, holder: None, details: Vec::new() }
    }

    pub(crate) fn failed(tried: Tried, failure: Failure) -> Self {
        let status = Some(failure.status());
        let (trouble, details) = match failure.reason {
            Reason::Status(_) => (None, Vec::new()),
            Reason::NotLoaded(places) => (Some(Trouble::NotLoaded), places),
            Reason::MissingSymbol => (Some(Trouble::MissingSymbol), Vec::new()),
            Reason::InProcess => (Some(Trouble::InProcess), Vec::new()),
            Reason::Forked => (Some(Trouble::Forked), Vec::new()),
        };
        let (call, holder) = (Some(failure.call.to_owned()), failure.holder);
        Self { status, call, trouble, holder, details, ..Self::worked(tried, failure.library) }
    }

    /// The step of an attempt that loads and starts `library`.
    pub(crate) fn loading(tried: Tried, library: Library) -> Self {
        Self { call: Some("dlopen".into()), ..Self::worked(tried, library) }
    }

    pub(crate) fn is_loading(&self) -> bool {
        self.call.as_deref() == Some("dlopen")
    }

    /// The step of a watch that sets it up, once its engine has shown life.
    pub(crate) fn setting_up(self) -> Self {
        Self { call: Some("dcgmWatchFields".into()), ..self }
    }

    /// The same attempt, had it ended with no status.
    pub(crate) fn cut_short(self, trouble: Trouble, details: Vec<String>) -> Self {
        Self { status: Some(None), trouble: Some(trouble), details, ..self }
    }

    pub(crate) fn status(&self) -> Option<i32> {
        self.status.flatten()
    }

    pub(crate) fn has_worked(&self) -> bool {
        self.status == Some(Some(0))
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.status.is_some() && !self.has_worked()
    }

    pub(crate) fn is_in_process(&self) -> bool {
        matches!(self.trouble, Some(Trouble::InProcess | Trouble::Forked))
    }
}
