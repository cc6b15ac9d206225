//! The metrics of a chip, by name.

use std::fmt;

use super::fault::Fault;
use super::host::{self, Host, Names};
use super::pattern::Pattern;
use super::request::Request;
use super::{Metric, gpu};
use crate::diagnosis::{Tried, explain};
use crate::load::{self, Cupti, Failure};
use crate::{Error, Result};

/// Longer than any metric's name. It bounds the search for the nearest ones.
const MAX_NAME: usize = 256;

/// The three families of metrics, which take different suffixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MetricKind {
    /// A count of events, rolled up over units by `.sum`, `.avg`, `.min` or `.max`.
    Counter,
    /// A quotient of two counters: `.ratio` or `.pct`.
    Ratio,
    /// How near a unit came to its peak, such as `.avg.pct_of_peak_sustained_elapsed`.
    Throughput,
}

impl MetricKind {
    const ALL: [Self; 3] = [Self::Counter, Self::Ratio, Self::Throughput];

    fn usual_suffix(self) -> &'static str {
        match self {
            Self::Counter => ".sum",
            Self::Ratio => ".ratio",
            Self::Throughput => ".avg.pct_of_peak_sustained_elapsed",
        }
    }
}

impl fmt::Display for MetricKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Counter => "counter",
            Self::Ratio => "ratio",
            Self::Throughput => "throughput",
        })
    }
}

/// An entry of a [`Catalog`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// A full name, ready to collect. Where none was asked for, it has the usual suffix of its kind.
    pub name: String,
    /// Its family.
    pub kind: MetricKind,
    /// CUPTI's word for its unit, such as `byte` or `percent`. Empty for a plain number.
    pub unit: String,
    /// NVIDIA's explanation.
    pub text: String,
}

/// Every metric of one chip. It needs CUPTI 12.6 or later, but no GPU and no privilege.
///
/// ```no_run
/// # fn main() -> gpuprof::Result<()> {
/// let catalog = gpuprof::counters::Catalog::for_chip("GH100")?;
/// for metric in catalog.search("dram__bytes")? {
///     println!("{} ({}): {}", metric.name, metric.unit, metric.text);
/// }
/// println!("{} passes", catalog.passes(["dram__bytes.sum", "smsp__inst_executed.sum"])?);
/// # Ok(())
/// # }
/// ```
pub struct Catalog {
    cupti: &'static Cupti,
    chip: String,
    host: Host,
    /// Sorted without regard to letter case.
    bases: Vec<(String, MetricKind)>,
}

impl Catalog {
    /// The chips that the installed CUPTI knows, such as `GA100` (A100) and `GH100` (H100, H200).
    pub fn chips() -> Result<Vec<String>> {
        load::cupti_offline().and_then(host::chips).map_err(|failure| explain(Tried::Catalog, failure))
    }

    /// The catalog of one of [`chips`](Self::chips), in any letter case.
    pub fn for_chip(chip: &str) -> Result<Self> {
        let (chips, chip) = (Self::chips()?, chip.trim().to_ascii_uppercase());
        if !chips.contains(&chip) {
            return Err(Error::InvalidInput(format!(
                "this CUPTI knows no chip named {chip:?}. An A100 is GA100, an H100 GH100 and a B200 GB100; it knows {}",
                chips.join(", ")
            )));
        }
        load::cupti_offline()
            .and_then(|cupti| Self::open(cupti, &chip, None))
            .map_err(|failure| explain(Tried::Catalog, failure))
    }

    /// The catalog of the GPU with this CUDA ordinal.
    pub fn for_device(ordinal: u32) -> Result<Self> {
        load::cupti()
            .and_then(|cupti| Self::open(cupti, &gpu::chip(cupti, ordinal)?, None))
            .map_err(|failure| explain(Tried::Counters, failure))
    }

    pub(super) fn open(
        cupti: &'static Cupti,
        chip: &str,
        availability: Option<&[u8]>,
    ) -> Result<Self, Failure> {
        let host = Host::new(cupti, chip, availability)?;
        let mut bases = Vec::new();
        for kind in MetricKind::ALL {
            bases.extend(host.base_metrics(kind)?.into_iter().map(|name| (name, kind)));
        }
        bases.sort_by_cached_key(|(name, _)| name.to_ascii_lowercase());
        Ok(Self { cupti, chip: chip.to_owned(), host, bases })
    }

    /// The chip's name.
    pub fn chip(&self) -> &str {
        &self.chip
    }

    /// The metrics whose names match `pattern`, or failing that, whose explanations do. It matches anywhere and in any
    /// letter case; `*` stands for any text and `|` separates alternatives. An empty pattern lists them all.
    pub fn search(&self, pattern: &str) -> Result<Vec<Description>> {
        let pattern = Pattern::new(pattern);
        let describe = |(base, kind): &(String, MetricKind)| self.description(usual_name(base, *kind), *kind);
        let named = self.bases.iter().filter(|(base, kind)| pattern.matches(&usual_name(base, *kind)));
        let mut found = named.map(describe).collect::<Result<Vec<_>, _>>();
        if found.as_ref().is_ok_and(Vec::is_empty) {
            let all = self.bases.iter().map(describe);
            found = all
                .filter(|entry| entry.as_ref().map_or(true, |entry| pattern.matches(&entry.text)))
                .collect();
        }
        found.map_err(|failure| explain(Tried::Catalog, failure))
    }

    /// One metric, with or without a suffix.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownMetric`], with the nearest real names.
    pub fn describe(&self, name: &str) -> Result<Description> {
        let describe = || -> Result<_, Fault> {
            let (name, kind) = match self.base_of(name.trim()) {
                Some((base, kind, "")) => (usual_name(base, kind), kind),
                _ => self.spell(name.trim())?,
            };
            Ok(self.description(name, kind)?)
        };
        describe().map_err(|fault| fault.explain(Tried::Catalog))
    }

    /// The endings that a metric takes, such as `.sum` and `.sum.per_second`.
    pub fn suffixes(&self, metric: &Description) -> Result<Vec<String>> {
        self.host.suffixes(metric.kind, &metric.name).map_err(|failure| explain(Tried::Catalog, failure))
    }

    /// How many times a kernel must run for these metrics to be collected together. They are named as for
    /// [`Counters::new`](super::Counters::new).
    pub fn passes(&self, metrics: impl IntoIterator<Item = impl AsRef<str>>) -> Result<usize> {
        let passes =
            || -> Result<_, Fault> { Ok(self.schedule(&Request::new(metrics).metrics(self)?, None)?.1) };
        passes().map_err(|fault| fault.explain(Tried::Catalog))
    }

    /// The config image for these metrics, and its passes.
    pub(super) fn schedule(
        &self,
        metrics: &[Metric],
        availability: Option<&[u8]>,
    ) -> Result<(Vec<u8>, usize), Fault> {
        if metrics.is_empty() {
            return Err(Error::InvalidInput("no metric was named".into()).into());
        }
        let add = |metrics: &[Metric]| -> Result<Result<Host, Failure>, Failure> {
            let names = Names::new(metrics.iter().map(Metric::name));
            Ok(Host::new(self.cupti, &self.chip, availability)?.with_metrics(&names))
        };
        let refusal = match add(metrics)? {
            Ok(host) => return Ok(host.config_image()?),
            Err(refusal) => refusal,
        };
        let of_a_metric = [cupti_sys::CUPTI_ERROR_INVALID_PARAMETER, cupti_sys::CUPTI_ERROR_NOT_SUPPORTED];
        if of_a_metric.iter().any(|status| refusal.status() == Some(status.0 as i32)) {
            for (at, metric) in metrics.iter().enumerate() {
                if add(&metrics[..=at])?.is_err() {
                    let company = if add(&metrics[at..=at])?.is_ok() {
                        " together with the metrics before it; those of NVLink, PCIe and C2C mix with no others"
                    } else {
                        ""
                    };
                    let why = format!(
                        "{} cannot collect {} for a kernel or range{company}",
                        self.chip,
                        metric.name()
                    );
                    return Err(Error::InvalidInput(why).into());
                }
            }
        }
        Err(refusal.into())
    }

    /// The metric that `name` means, which must have its suffix.
    pub(super) fn resolve(&self, name: &str) -> Result<Metric, Fault> {
        let (name, kind) = self.spell(name)?;
        let Description { name, unit, .. } = self.description(name, kind)?;
        Ok(Metric::new(name, unit))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.base_of(name).is_some()
    }

    fn description(&self, name: String, kind: MetricKind) -> Result<Description, Failure> {
        let (base, suffix) = self.base_of(&name).map_or((&*name, ""), |(base, _, suffix)| (base, suffix));
        let (text, unit) = self.host.properties(&usual_name(base, kind))?;
        Ok(Description { unit: unit_with(unit, suffix), name, kind, text })
    }

    /// `name` in the catalog's own letter case.
    fn spell(&self, name: &str) -> Result<(String, MetricKind), Fault> {
        let mut nearest = match self.base_of(name) {
            Some((base, kind, "")) => vec![usual_name(base, kind)],
            Some((base, kind, suffix)) => {
                let suffixes = self.host.suffixes(kind, &usual_name(base, kind))?;
                if let Some(real) = suffixes.iter().find(|real| real.eq_ignore_ascii_case(suffix)) {
                    return Ok((format!("{base}{real}"), kind));
                }
                closest(suffix, &suffixes, |real| real)
                    .into_iter()
                    .map(|real| format!("{base}{real}"))
                    .collect()
            }
            None => self.nearest(name)?,
        };
        nearest.dedup();
        Err(Error::UnknownMetric { name: name.to_owned(), chip: self.chip.clone(), nearest }.into())
    }

    /// The metrics nearest to an unknown one, with the suffix that was typed where they take it.
    fn nearest(&self, name: &str) -> Result<Vec<String>, Failure> {
        let (stem, suffix) = name.split_at(name.find('.').unwrap_or(name.len()));
        let complete = |(base, kind): &(String, MetricKind)| {
            let suffixes = self.host.suffixes(*kind, &usual_name(base, *kind))?;
            let kept = suffixes.iter().find(|real| real.eq_ignore_ascii_case(suffix));
            Ok(kept.map_or_else(|| usual_name(base, *kind), |real| format!("{base}{real}")))
        };
        closest(stem, &self.bases, |(base, _)| base).into_iter().map(complete).collect()
    }

    /// Splits a name into a base metric and the rest. Some bases hold dots of their own.
    fn base_of<'a>(&self, name: &'a str) -> Option<(&str, MetricKind, &'a str)> {
        name.match_indices('.').map(|(at, _)| at).chain([name.len()]).take(4).find_map(|end| {
            let wanted = name[..end].to_ascii_lowercase();
            let at = self.bases.binary_search_by(|(base, _)| base.to_ascii_lowercase().cmp(&wanted)).ok()?;
            Some((self.bases[at].0.as_str(), self.bases[at].1, &name[end..]))
        })
    }
}

fn usual_name(base: &str, kind: MetricKind) -> String {
    format!("{base}{}", kind.usual_suffix())
}

/// What a suffix makes of its metric's unit. CUPTI 13.1 gives the same unit whatever the suffix.
fn unit_with(unit: String, suffix: &str) -> String {
    match suffix.rsplit('.').next().unwrap_or_default() {
        last if last.starts_with("pct") => "percent".to_owned(),
        "per_second" => format!("{unit}/second"),
        "per_cycle_active" | "per_cycle_elapsed" | "peak_sustained" => format!("{unit}/cycle"),
        _ => unit,
    }
}

/// Up to three of `options`, those most like `typed` first.
fn closest<'a, T>(typed: &str, options: &'a [T], text: fn(&T) -> &String) -> Vec<&'a T> {
    if typed.len() > MAX_NAME {
        return Vec::new();
    }
    let typed = typed.to_ascii_lowercase();
    let likeness = |option| strsim::normalized_levenshtein(&typed, text(option));
    let mut scored: Vec<_> = options.iter().map(|option| (likeness(option), option)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(3).filter(|(likeness, _)| *likeness >= 0.4).map(|(_, option)| option).collect()
}

impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Catalog").field("chip", &self.chip).field("metrics", &self.bases.len()).finish()
    }
}
