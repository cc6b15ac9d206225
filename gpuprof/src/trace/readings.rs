//! A watch's readings as counter records.

use std::time::{Duration, SystemTime};

use super::batch::{Batch, Entry, NONE};
use super::cupti::clock;
use super::name::Name;
use super::{Activity, Counter, Info};
use crate::load;
use crate::watch::{EntityKind, Reading};

/// A time of the system's clock on CUPTI's, which is another one under WSL2.
fn on_trace_clock(time: SystemTime) -> Duration {
    let since_epoch = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let system = since_epoch(SystemTime::now());
    let cupti = if load::forked() { system } else { Duration::from_nanos(clock::now()) };
    match cupti.abs_diff(system) < Duration::from_secs(1) {
        true => since_epoch(time),
        false => (since_epoch(time) + cupti).saturating_sub(system),
    }
}

/// Viewers hold a value until the next one, so each is placed at the start of the interval that it stands for.
pub fn batch(reading: &Reading, info: &Info) -> Batch {
    let end = on_trace_clock(reading.time());
    let time = end.saturating_sub(reading.interval()).max(info.start).as_nanos() as u64;
    let mut batch = Batch::default();
    for sample in reading.samples().filter(|_| end >= info.start) {
        let Some(value) = sample.value().as_f64().filter(|value| value.is_finite()) else { continue };
        let (entity, field) = (sample.entity(), sample.field());
        let gpu = info.gpus.iter().find(|gpu| Some(&gpu.uuid) == entity.gpu_uuid.as_ref());
        let name = match (gpu, entity.kind) {
            (Some(_), EntityKind::Gpu) => field.to_string(),
            _ => format!("{entity} {field}"),
        };
        let name = batch.add_name(Name::new(name));
        let activity = Activity::Counter(Counter { device: gpu.map(|gpu| gpu.device), value });
        batch.entries.push(Entry { start: time, end: time, correlation: 0, name, scope: NONE, activity });
    }
    batch
}
