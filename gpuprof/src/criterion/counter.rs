//! A hardware counter as a measurement.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use criterion::Throughput;
use criterion::measurement::{Measurement, ValueFormatter};

use super::conditions::Conditions;
use super::{nothing_ran, or_panic, spread};
use crate::counters::{Catalog, Kernel, Profiling};
use crate::{Counters, Error, Result};

/// What a kernel that counted nothing is taken to have counted, since criterion refuses a sample of zero.
const ALMOST_ZERO: f64 = 1e-9;

/// Measures a hardware counter, summed over the kernels that an iteration launches on any thread.
///
/// A count of instructions or bytes barely varies, so it shows a regression even on a shared node. The counters are held
/// only while a sample is taken.
#[derive(Debug)]
pub struct GpuCounter {
    metric: String,
    units: Units,
    tally: Arc<Mutex<Tally>>,
    conditions: Conditions,
}

#[derive(Debug, Default)]
struct Tally {
    sum: f64,
    missing: bool,
    devices: BTreeSet<u32>,
}

impl GpuCounter {
    /// Measures `metric`, such as `smsp__inst_executed.sum` or `dram__bytes.sum`.
    ///
    /// # Errors
    ///
    /// Those of [`Counters::start`], and [`Error::InvalidInput`] for a rate or a percentage, which cannot be summed.
    pub fn new(metric: &str) -> Result<Self> {
        let found = Catalog::for_device(0)?.describe(metric)?;
        if ![".sum", ".avg", ".min", ".max"].iter().any(|rollup| found.name.ends_with(rollup)) {
            let why = format!(
                "{} cannot be summed over kernels; measure a count, such as dram__bytes.sum",
                found.name
            );
            return Err(Error::InvalidInput(why));
        }
        Counters::new([&found.name]).start()?.finish()?;
        Ok(Self {
            metric: found.name,
            units: Units::new(&found.unit),
            tally: Arc::default(),
            conditions: Conditions::default(),
        })
    }

    fn total(&self, profiling: Profiling) -> Result<f64> {
        let profile = profiling.finish();
        let tally = std::mem::take(&mut *self.tally.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(skipped) = profile?.skipped().first() {
            return Err(Error::Incomplete(format!(
                "{} could not be counted: {}",
                skipped.name, skipped.reason
            )));
        }
        if tally.missing {
            return Err(Error::Incomplete(format!("the GPU gave no value for {}", self.metric)));
        }
        tally.devices.iter().for_each(|&device| self.conditions.watch(device));
        if tally.devices.is_empty() { Err(nothing_ran()) } else { Ok(tally.sum) }
    }
}

impl Measurement for GpuCounter {
    type Intermediate = Profiling;
    type Value = f64;

    fn start(&self) -> Profiling {
        let (tally, metric) = (self.tally.clone(), self.metric.clone());
        or_panic(Counters::new([&self.metric]).stream(move |kernel: Kernel| {
            let mut tally = tally.lock().unwrap_or_else(PoisonError::into_inner);
            tally.devices.insert(kernel.device());
            match kernel.get(&metric) {
                Some(value) => tally.sum += value.max(ALMOST_ZERO),
                None => tally.missing = true,
            }
        }))
    }

    fn end(&self, profiling: Profiling) -> f64 {
        self.conditions.check();
        or_panic(self.total(profiling))
    }

    fn add(&self, a: &f64, b: &f64) -> f64 {
        a + b
    }

    fn zero(&self) -> f64 {
        0.0
    }

    fn to_f64(&self, value: &f64) -> f64 {
        spread(*value)
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        &self.units
    }
}

/// Criterion wants units that live for ever, so these few bytes are leaked.
#[derive(Debug)]
struct Units {
    /// In ones, thousands, millions and billions.
    scaled: [&'static str; 4],
    /// For each element, byte and bit.
    per: [&'static str; 3],
}

impl Units {
    fn new(unit: &str) -> Self {
        Self {
            scaled: ["", "K", "M", "G"].map(|prefix| &*format!("{prefix}{unit}").leak()),
            per: ["elem", "B", "b"].map(|each| &*format!("{unit}/{each}").leak()),
        }
    }
}

impl ValueFormatter for Units {
    fn scale_values(&self, typical: f64, values: &mut [f64]) -> &'static str {
        let power = ((typical.log10() / 3.0) as i32).clamp(0, 3);
        values.iter_mut().for_each(|value| *value /= 1000f64.powi(power));
        self.scaled[power as usize]
    }

    /// A count has no rate, so it is shown for each element or byte.
    fn scale_throughputs(&self, _: f64, throughput: &Throughput, values: &mut [f64]) -> &'static str {
        let (amount, unit) = match *throughput {
            Throughput::Elements(elements) | Throughput::ElementsAndBytes { elements, .. } => {
                (elements, self.per[0])
            }
            Throughput::Bytes(bytes) | Throughput::BytesDecimal(bytes) => (bytes, self.per[1]),
            Throughput::Bits(bits) => (bits, self.per[2]),
        };
        values.iter_mut().for_each(|value| *value /= amount as f64);
        unit
    }

    fn scale_for_machines(&self, _: &mut [f64]) -> &'static str {
        self.scaled[0]
    }
}
