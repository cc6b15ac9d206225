//! The measured values of one kernel or range.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Preset;

/// A metric's full name and its unit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metric {
    name: String,
    unit: String,
}

impl Metric {
    pub(super) fn new(name: String, unit: String) -> Self {
        Self { name, unit }
    }

    /// Such as `dram__bytes.sum`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// CUPTI's word for the unit, such as `byte`, `nanosecond` or `percent`. Empty for a plain number.
    pub fn unit(&self) -> &str {
        &self.unit
    }
}

/// A value for each metric. Printed, it is a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Values {
    metrics: Arc<[Metric]>,
    numbers: Vec<Option<f64>>,
    verdicts: Vec<String>,
}

impl Values {
    /// CUPTI gives NaN for what it did not collect.
    pub(super) fn new(metrics: Arc<[Metric]>, presets: &[Preset], numbers: Vec<f64>) -> Self {
        let numbers = numbers.into_iter().map(|number| number.is_finite().then_some(number)).collect();
        let values = Self { metrics, numbers, verdicts: Vec::new() };
        Self { verdicts: presets.iter().filter_map(|preset| preset.verdict(&values)).collect(), ..values }
    }

    /// The value of `metric`, or `None` if it was not asked for or the GPU gave none.
    pub fn get(&self, metric: &str) -> Option<f64> {
        self.iter().find(|(known, _)| known.name.eq_ignore_ascii_case(metric.trim()))?.1
    }

    /// Each metric with its value, in the order asked for.
    pub fn iter(&self) -> impl Iterator<Item = (&Metric, Option<f64>)> {
        self.metrics.iter().zip(self.numbers.iter().copied())
    }

    /// A line from each [`Preset`] that was asked for and got its values, such as `memory bound, 91% of peak`.
    pub fn verdicts(&self) -> &[String] {
        &self.verdicts
    }
}
