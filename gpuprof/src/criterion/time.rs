//! GPU time as a measurement.

use std::time::Duration;

use criterion::measurement::{Measurement, ValueFormatter, WallTime};

use super::conditions::Conditions;
use super::{nothing_ran, or_panic, spread};
use crate::trace::{Kinds, Recording, Tracer};
use crate::{Error, Result};

/// A sample's launches return at once, and may leave this much work behind them.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Measures how long the GPU was busy with an iteration's kernels, copies and memsets, by the GPU's own timestamps.
///
/// Launching, waiting and the gaps between kernels are not counted. Work that overlaps on one GPU counts once, and the
/// times of several GPUs add up.
#[derive(Debug)]
pub struct GpuTime {
    conditions: Conditions,
}

impl GpuTime {
    /// Checks that tracing works here.
    ///
    /// # Errors
    ///
    /// Those of [`Tracer::start`], such as [`Error::Setup`] with no GPU.
    pub fn new() -> Result<Self> {
        start()?.finish()?;
        Ok(Self { conditions: Conditions::default() })
    }

    fn total(&self, recording: Recording) -> Result<Duration> {
        let trace = recording.finish()?;
        let summary = trace.summary();
        if !summary.losses.is_empty() {
            return Err(Error::Incomplete(format!("a sample lacks records: {}", summary.losses)));
        }
        summary.gpus.iter().for_each(|gpu| self.conditions.watch(gpu.device));
        Some(summary.gpus.iter().map(|gpu| gpu.busy).sum())
            .filter(|busy: &Duration| !busy.is_zero())
            .ok_or_else(nothing_ran)
    }
}

fn start() -> Result<Recording> {
    Tracer::new().kinds(Kinds::GPU).summary_only().timeout(TIMEOUT).start()
}

impl Measurement for GpuTime {
    type Intermediate = Recording;
    type Value = Duration;

    fn start(&self) -> Recording {
        or_panic(start())
    }

    fn end(&self, recording: Recording) -> Duration {
        self.conditions.check();
        or_panic(self.total(recording))
    }

    fn add(&self, a: &Duration, b: &Duration) -> Duration {
        *a + *b
    }

    fn zero(&self) -> Duration {
        Duration::ZERO
    }

    fn to_f64(&self, value: &Duration) -> f64 {
        spread(value.as_nanos() as f64)
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        WallTime.formatter()
    }
}
