//! What the doctor found, as text and as JSON.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::diagnosis::snapshot::What;
use crate::diagnosis::text::printable;
use crate::diagnosis::{Cause, Diagnosis, Kind, Snapshot};

/// Something that gpuprof can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Capability {
    /// Traces and callbacks.
    Tracing,
    /// Hardware counters for kernels.
    Counters,
    /// DCP fields, by any route.
    Dcp,
}

impl Capability {
    const ALL: [Self; 3] = [Self::Tracing, Self::Counters, Self::Dcp];

    fn takes(self, what: What) -> bool {
        match self {
            Self::Tracing => what == What::Trace,
            Self::Counters => what == What::Counters,
            Self::Dcp => what.is_watch(),
        }
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tracing => "tracing",
            Self::Counters => "counters",
            Self::Dcp => "DCP fields",
        })
    }
}

/// Which capabilities work, and a finding for each cause and warning.
///
/// It prints as a checklist and the findings, and serialises as `gpuprof doctor --json` prints it. `Report::from` a
/// [`Snapshot`] diagnoses that, and consults nothing else.
#[derive(Clone, Debug)]
pub struct Report {
    snapshot: Snapshot,
    findings: Vec<Diagnosis>,
}

/// A line of the checklist.
#[derive(Serialize)]
struct Check {
    capability: Capability,
    /// Null if it was not tried, or ran out of time.
    works: Option<bool>,
    route: Option<What>,
    cause: Option<Cause>,
}

impl From<Snapshot> for Report {
    fn from(snapshot: Snapshot) -> Self {
        Self { findings: snapshot.diagnose(), snapshot }
    }
}

impl Report {
    /// Whether `capability` was tried, and worked.
    pub fn works(&self, capability: Capability) -> bool {
        self.check(capability).works == Some(true)
    }

    /// The causes of failure, most important first, then the warnings.
    pub fn findings(&self) -> &[Diagnosis] {
        &self.findings
    }

    /// The facts and attempts behind the findings.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The first finding's exit status, as [`Error::exit_status`](crate::Error::exit_status). Warnings give 0.
    pub fn exit_status(&self) -> u8 {
        self.findings.first().map_or(0, |finding| finding.kind().exit_status())
    }

    /// The same text as `Display` gives, with a terminal's colours.
    pub fn coloured(&self) -> impl fmt::Display {
        Text { report: self, coloured: true }
    }

    fn check(&self, capability: Capability) -> Check {
        let route = match capability {
            Capability::Dcp => self.snapshot.working_route(),
            _ => [What::Trace, What::Counters]
                .into_iter()
                .find(|&what| capability.takes(what) && self.snapshot.worked(what)),
        };
        let finding =
            self.findings.iter().find(|finding| finding.explains().any(|what| capability.takes(what)));
        let cause = finding.map(Diagnosis::cause);
        let works = match cause {
            None => route.map(|_| true),
            Some(Cause::NoAnswer | Cause::OutOfTime) => None,
            Some(_) => Some(false),
        };
        Check { capability, works, route: route.filter(|route| route.is_watch()), cause }
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json<'a> {
            checks: [Check; 3],
            findings: &'a [Diagnosis],
        }
        let checks = Capability::ALL.map(|capability| self.check(capability));
        Json { checks, findings: &self.findings }.serialize(serializer)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text { report: self, coloured: false }.fmt(f)
    }
}

const BOLD: &str = "1";
const RED: &str = "1;31";
const GREEN: &str = "1;32";
const YELLOW: &str = "1;33";

struct Text<'a> {
    report: &'a Report,
    coloured: bool,
}

impl Text<'_> {
    fn paint(&self, style: &str, text: impl fmt::Display) -> String {
        if self.coloured { format!("\x1b[{style}m{text}\x1b[0m") } else { text.to_string() }
    }

    fn check(&self, check: &Check) -> String {
        let snapshot = &self.report.snapshot;
        let mark = match check.works {
            Some(true) => self.paint(GREEN, " ok "),
            Some(false) => self.paint(RED, "FAIL"),
            None => self.paint(YELLOW, " ?? "),
        };
        let detail = match (check.cause, check.route, check.works) {
            (Some(cause), ..) => cause.to_string(),
            (_, Some(What::WatchStandalone), _) => match &snapshot.host_engine {
                Some(address) => format!("through the host engine at {}", printable(address)),
                None => "through a host engine".into(),
            },
            (_, Some(What::WatchNvml), _)
                if snapshot.host_engine.is_some() && snapshot.failed(What::WatchStandalone) =>
            {
                "through NVML, but not through the host engine".into()
            }
            (_, Some(What::WatchNvml), _) => "through NVML".into(),
            (_, Some(_), _) => "through an embedded engine".into(),
            (.., None) => "not tried".into(),
            _ => String::new(),
        };
        format!("[{mark}] {:12}{detail}", check.capability).trim_end().to_owned()
    }
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for model in self.report.snapshot.gpu_models() {
            writeln!(f, "{}", self.paint(BOLD, printable(&model)))?;
        }
        for capability in Capability::ALL {
            writeln!(f, "{}", self.check(&self.report.check(capability)))?;
        }
        for finding in &self.report.findings {
            let style = if finding.kind() == Kind::Warning { YELLOW } else { RED };
            writeln!(f, "\n{}: {finding}", self.paint(style, finding.kind()))?;
        }
        Ok(())
    }
}
