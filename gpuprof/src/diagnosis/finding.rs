//! A failure with its cause, evidence and remedy.

use std::fmt;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::host::Host;
use super::rules::{self, Case};
use super::snapshot::{Attempt, What};
use super::text::printable;
use super::{Cause, Kind, Library, Snapshot, evidence, remedies};

/// Why something failed, or why the doctor warns.
///
/// It prints as its summary, evidence and remedy, and serialises as a finding of `gpuprof doctor --json`.
#[derive(Clone)]
pub struct Diagnosis(Arc<Finding>);

#[derive(Serialize)]
struct Finding {
    kind: Kind,
    cause: Cause,
    certain: bool,
    summary: String,
    evidence: Vec<String>,
    remedy: String,
    holder: Option<Holder>,
    #[serde(skip)]
    attempts: Vec<Attempt>,
    #[serde(skip)]
    snapshot: Arc<Snapshot>,
}

/// Whoever has what a call wanted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// A program's name, such as `ncu`, or a description.
    pub name: String,
    /// Its process, where that is in sight.
    pub pid: Option<u32>,
    /// Where it takes connections, if it is a host engine.
    pub address: Option<String>,
}

impl Holder {
    pub(super) fn new(name: &str, pid: Option<u32>, address: Option<&str>) -> Self {
        Self { name: printable(name), pid, address: address.map(printable) }
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.pid.iter().try_for_each(|pid| write!(f, " (pid {pid})"))?;
        self.address.iter().try_for_each(|address| write!(f, " at {address}"))
    }
}

impl Snapshot {
    /// The findings, most important first. Nothing but the snapshot is consulted.
    pub(crate) fn diagnose(&self) -> Vec<Diagnosis> {
        let snapshot = Arc::new(self.clone());
        let host = Host::new(&snapshot);
        rules::cases(&host).into_iter().map(|case| Diagnosis::new(&host, case, snapshot.clone())).collect()
    }
}

impl Diagnosis {
    fn new(host: &Host<'_>, case: Case<'_>, snapshot: Arc<Snapshot>) -> Self {
        let advice = remedies::advise(host, &case);
        let hedge = if case.verdict.certain { "" } else { "most likely, " };
        Self(Arc::new(Finding {
            kind: case.kind,
            cause: case.verdict.cause,
            certain: case.verdict.certain,
            summary: printable(&format!("{hedge}{}", advice.summary)),
            evidence: evidence::of(host, &case).iter().map(|line| printable(line)).collect(),
            remedy: advice.remedy,
            holder: case.verdict.holder,
            attempts: case.attempts.into_iter().cloned().collect(),
            snapshot,
        }))
    }

    /// The class of the cause.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The cause, to branch on.
    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    /// Whether the facts prove the cause. If not, it is the likeliest one, and the summary says so.
    pub fn is_certain(&self) -> bool {
        self.0.certain
    }

    /// The cause in one line.
    pub fn summary(&self) -> &str {
        &self.0.summary
    }

    /// The failed calls and the facts behind the cause, a line each.
    pub fn evidence(&self) -> &[String] {
        &self.0.evidence
    }

    /// What to do on this platform, least privilege first. Lines to paste are indented.
    pub fn remedy(&self) -> &str {
        &self.0.remedy
    }

    /// For a conflict, the other party, where it is in sight.
    pub fn holder(&self) -> Option<&Holder> {
        self.0.holder.as_ref()
    }

    /// The library that failed. A warning about the host has none.
    pub fn library(&self) -> Option<Library> {
        Some(self.0.attempts.first()?.library)
    }

    /// The C function that failed, or `dlopen`.
    pub fn call(&self) -> Option<&str> {
        self.0.attempts.first()?.call.as_deref()
    }

    /// The library's raw status. There is none where the library or the function is missing.
    pub fn status(&self) -> Option<i32> {
        self.0.attempts.first()?.status()
    }

    /// The facts that this was drawn from, to [save](Snapshot::save) for a bug report or an administrator.
    pub fn snapshot(&self) -> &Snapshot {
        &self.0.snapshot
    }

    /// What this kept from working.
    pub(crate) fn explains(&self) -> impl Iterator<Item = What> {
        self.0.attempts.iter().map(|attempt| attempt.what)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", self.summary(), self.cause())?;
        self.evidence().iter().try_for_each(|line| write!(f, "\n  - {line}"))?;
        write!(f, "\n{}", self.remedy())
    }
}

// `unwrap` and a `main` that returns an error print this, and their reader wants the remedy.
impl fmt::Debug for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Diagnosis {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}
