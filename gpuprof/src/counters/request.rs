//! What was asked for, and the plan that collects it on one chip.

use std::sync::{Arc, Mutex, PoisonError};

use super::fault::Fault;
use super::host::{Host, Names};
use super::{Catalog, Metric, Preset};
use crate::load::Cupti;

/// How many plans are kept for reuse. Building one takes up to 20 ms.
const KEPT_PLANS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Request {
    pub names: Vec<String>,
    pub presets: Vec<Preset>,
}

impl Request {
    /// From names as people type them: each item may be a list, separated by commas or spaces.
    pub(super) fn new(items: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut request = Self::default();
        for item in items {
            let names = item.as_ref().split(|c: char| c == ',' || c.is_whitespace());
            for name in names.filter(|name| !name.is_empty()) {
                match name.parse() {
                    Ok(preset) if request.presets.contains(&preset) => {}
                    Ok(preset) => request.presets.push(preset),
                    Err(_) => request.names.push(name.to_owned()),
                }
            }
        }
        request
    }

    /// The metrics to collect on this chip, each once.
    pub(super) fn metrics(&self, catalog: &Catalog) -> Result<Vec<Metric>, Fault> {
        let of_presets = self.presets.iter().flat_map(|preset| preset.metrics(catalog));
        let mut metrics = Vec::new();
        for name in of_presets.chain(self.names.iter().map(String::as_str)) {
            let metric = catalog.resolve(name)?;
            if !metrics.contains(&metric) {
                metrics.push(metric);
            }
        }
        Ok(metrics)
    }
}

/// A request, scheduled for one chip.
#[derive(Debug)]
pub(super) struct Plan {
    pub request: Request,
    pub chip: Arc<str>,
    /// Which counters this GPU has. It differs between GPUs of one chip, as under MIG.
    availability: Vec<u8>,
    pub metrics: Arc<[Metric]>,
    pub names: Names,
    pub config_image: Vec<u8>,
    pub passes: usize,
}

impl Plan {
    pub(super) fn get(
        cupti: &'static Cupti,
        request: &Request,
        chip: &str,
        availability: Vec<u8>,
    ) -> Result<Arc<Self>, Fault> {
        static PLANS: Mutex<Vec<Arc<Plan>>> = Mutex::new(Vec::new());
        let mut plans = PLANS.lock().unwrap_or_else(PoisonError::into_inner);
        let same = |plan: &&Arc<Self>| {
            &*plan.chip == chip && plan.request == *request && plan.availability == availability
        };
        if let Some(plan) = plans.iter().find(same) {
            return Ok(plan.clone());
        }
        let catalog = Catalog::open(cupti, chip, Some(&availability))?;
        let metrics = request.metrics(&catalog)?;
        let (config_image, passes) = catalog.schedule(&metrics, Some(&availability))?;
        let names = Names::new(metrics.iter().map(Metric::name));
        let (request, chip, metrics) = (request.clone(), chip.into(), metrics.into());
        let plan = Arc::new(Self { request, chip, availability, metrics, names, config_image, passes });
        plans.insert(0, plan.clone());
        plans.truncate(KEPT_PLANS);
        Ok(plan)
    }

    /// A host object that evaluates this plan's metrics. Plans hold none, so they outlive `cuptiFinalize`.
    pub(super) fn host(&self, cupti: &'static Cupti) -> Result<Host, Fault> {
        Ok(Host::new(cupti, &self.chip, Some(&self.availability))?.with_metrics(&self.names)?)
    }
}
