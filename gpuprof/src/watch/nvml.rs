//! The NVML route: DCP fields from GPM, as the difference between two samples of a GPU's counters.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, mem, ptr};

use nvml_wrapper_sys::bindings::{
    NVML_GPM_METRICS_GET_VERSION, nvmlGpmMetric_t, nvmlGpmMetricsGet_t, nvmlGpmSample_t,
    nvmlReturn_enum_NVML_ERROR_IN_USE as IN_USE, nvmlReturn_enum_NVML_ERROR_NO_PERMISSION as NO_PERMISSION,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
};

use super::reading::{Layout, Table};
use super::select::is_on;
use super::tap::{Fault, Step, Tap};
use super::{Blank, Entity, EntityKind, SHORTEST_INTERVAL, Value, Watch, catalog};
use crate::Error;
use crate::device::{self, Gpu, Handle, output};
use crate::load::{self, Failure, Library, Nvml, Reason, call};

/// The call that a GPU without GPM fails in.
pub(super) const SUPPORT_CALL: &str = "nvmlGpmQueryDeviceSupport";
/// How many refused intervals in a row end a watch.
const REFUSALS: u32 = 3;

/// Every GPU and instance, numbered as DCGM numbers them where a GPU's instances are of one profile.
fn inventory(gpus: &[Gpu]) -> Vec<Entity> {
    let mut all = Vec::new();
    for gpu in gpus {
        let whole = Entity::gpu(gpu.index, gpu.uuid.clone(), gpu.name.clone(), gpu.pci_bus_id.clone());
        all.push(whole.clone());
        let mut devices: Vec<_> = gpu.mig_devices.iter().collect();
        devices.sort_by_key(|device| (device.gpu_instance, device.compute_instance));
        let first = gpu.index * gpu.mig_slots;
        let mut compute_ids = first..;
        for (id, parts) in (first..).zip(devices.chunk_by(|a, b| a.gpu_instance == b.gpu_instance)) {
            let instance = whole.with_instance(id, parts[0].gpu_instance, parts[0].name.as_deref());
            all.push(instance.clone());
            let compute = parts.iter().zip(&mut compute_ids);
            all.extend(compute.map(|(part, id)| instance.with_compute_instance(id, part.compute_instance)));
        }
    }
    all
}

/// What NVML samples for an entity.
#[derive(Clone, Copy, Debug)]
struct Source {
    device: Handle,
    gpu_instance: Option<u32>,
}

impl Source {
    fn of(entity: &Entity, gpu: &Gpu) -> Option<Self> {
        if !gpu.gpm {
            return None;
        }
        if entity.kind != EntityKind::ComputeInstance {
            return Some(Self { device: gpu.handle, gpu_instance: entity.gpu_instance });
        }
        let ids = (entity.gpu_instance?, entity.compute_instance?);
        let device =
            gpu.mig_devices.iter().find(|device| (device.gpu_instance, device.compute_instance) == ids)?;
        Some(Self { device: device.handle, gpu_instance: None })
    }
}

#[derive(Debug)]
struct Snapshot {
    nvml: &'static Nvml,
    raw: nvmlGpmSample_t,
}

// SAFETY: the buffer is this value's alone, and NVML is thread-safe.
unsafe impl Send for Snapshot {}

impl Snapshot {
    fn new(nvml: &'static Nvml) -> Result<Self, Failure> {
        // SAFETY: the pointer is valid for the call.
        Ok(Self { nvml, raw: output(ptr::null_mut(), |raw| unsafe { call!(nvml.nvmlGpmSampleAlloc(raw)) })? })
    }

    fn take(&mut self, source: Source) -> Result<(), Failure> {
        let nvml = self.nvml;
        // SAFETY: the device and the buffer are NVML's.
        unsafe {
            match source.gpu_instance {
                Some(id) => call!(nvml.nvmlGpmMigSampleGet(source.device.0, id, self.raw)),
                None => call!(nvml.nvmlGpmSampleGet(source.device.0, self.raw)),
            }
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let nvml = self.nvml;
        // SAFETY: the buffer is NVML's, and is not used again.
        let _ = unsafe { call!(nvml.nvmlGpmSampleFree(self.raw)) };
    }
}

fn blank(status: Option<i32>) -> Blank {
    match status.map(i32::cast_unsigned) {
        None | Some(NOT_SUPPORTED) => Blank::Unsupported,
        Some(NO_PERMISSION) => Blank::Denied,
        Some(NOT_FOUND) => Blank::NotFound,
        Some(IN_USE) => Blank::Busy,
        Some(status) => Blank::Status(status.cast_signed()),
    }
}

fn classify(failure: Failure) -> Fault {
    match blank(failure.status()) {
        Blank::Denied | Blank::Busy => Fault::Refused(failure),
        _ => Fault::Failed(failure),
    }
}

/// Why the driver can sample none of these entities, if that is so. DCGM hides it, and gives blanks for ever.
pub(super) fn refusal(entities: &[Entity]) -> Option<Fault> {
    let gpus = device::gpus().ok()?;
    let mut snapshot = Snapshot::new(load::nvml().ok()?).ok()?;
    let sources =
        entities.iter().filter_map(|entity| Source::of(entity, gpus.iter().find(|gpu| is_on(entity, gpu))?));
    let failures: Option<Vec<_>> = sources.map(|source| snapshot.take(source).err()).collect();
    failures?.pop().map(classify)
}

#[derive(Debug)]
struct Series {
    source: Source,
    older: Snapshot,
    newer: Snapshot,
    /// Whether `newer` holds the last interval's sample.
    has_baseline: bool,
}

/// NVML's request, with the metrics' ids filled in.
#[repr(C)]
struct Request {
    get: nvmlGpmMetricsGet_t,
    /// Drivers have lengthened the array of metrics, from 210 to 333 so far, and kept the struct's version.
    _room: [nvmlGpmMetric_t; 1024],
}

// SAFETY: its pointers are set before each call, and are not read after it.
unsafe impl Send for Request {}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Request")
    }
}

#[derive(Debug)]
pub(super) struct GpmTap {
    nvml: &'static Nvml,
    series: Vec<Series>,
    request: Box<Request>,
    /// The last interval's values.
    current: Table,
    due: Instant,
    refusals: u32,
    has_had_values: bool,
}

impl GpmTap {
    pub(super) fn new(watch: &Watch) -> Result<Self, Fault> {
        // SAFETY: all zeros is a valid request.
        let mut request: Box<Request> = Box::new(unsafe { mem::zeroed() });
        request.get.version = NVML_GPM_METRICS_GET_VERSION;
        // A watch's fields differ, so no more than 16 pass the check below.
        request.get.numMetrics = watch.fields.len() as u32;
        for (metric, field) in request.get.metrics.iter_mut().zip(&watch.fields) {
            let lacks = || {
                Error::InvalidInput(format!("NVML has fields 1001 to 1016 only; {} needs DCGM", field.id()))
            };
            metric.metricId = catalog::gpm_metric(*field).ok_or_else(lacks)?;
        }
        let (nvml, gpus) = (load::nvml()?, device::gpus()?);
        let unsupported =
            || Failure::new(Library::Nvml, SUPPORT_CALL, Reason::Status(NOT_SUPPORTED.cast_signed()));
        // Without GPM the request may be meant for DCGM, which can number instances otherwise.
        if !gpus.is_empty() && !gpus.iter().any(|gpu| gpu.gpm) {
            return Err(unsupported().into());
        }
        let entities = watch.entities.pick(inventory(&gpus), || gpus.clone())?;
        let series = |entity: &Entity| {
            let gpu = gpus.iter().find(|gpu| gpu.index == entity.gpu);
            let source = gpu.and_then(|gpu| Source::of(entity, gpu)).ok_or_else(unsupported)?;
            Ok(Series {
                source,
                older: Snapshot::new(nvml)?,
                newer: Snapshot::new(nvml)?,
                has_baseline: false,
            })
        };
        let series = entities.iter().map(series).collect::<Result<_, Failure>>()?;
        let layout = Arc::new(Layout { entities, fields: watch.fields.clone(), host: None });
        let current = Table::new(layout, watch.interval);
        let due = Instant::now();
        let mut tap = Self { nvml, series, request, current, due, refusals: 0, has_had_values: false };
        tap.sample().map_err(classify)?;
        Ok(tap)
    }

    /// Samples every entity into `current`, and sets when to do so again. It fails only if all of them do.
    fn sample(&mut self) -> Result<(), Failure> {
        let Self { nvml, request, current, .. } = self;
        let Layout { entities, fields, .. } = &*current.layout;
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
        let (mut any_worked, mut failure) = (false, None);
        for ((series, entity), row) in
            self.series.iter_mut().zip(entities).zip(current.cells.chunks_mut(fields.len()))
        {
            mem::swap(&mut series.older, &mut series.newer);
            let taken = series.newer.take(series.source);
            let has_pair = mem::replace(&mut series.has_baseline, taken.is_ok());
            (request.get.sample1, request.get.sample2) = (series.older.raw, series.newer.raw);
            let compared = taken.and_then(|()| match has_pair {
                // SAFETY: the request is tagged, its count is within its array, and both samples are filled.
                true => unsafe { call!(nvml.nvmlGpmMetricsGet((&raw mut **request).cast())) },
                false => Ok(()),
            });
            for ((cell, &field), metric) in row.iter_mut().zip(fields).zip(&request.get.metrics) {
                cell.microseconds = now;
                cell.value = match &compared {
                    _ if field.info().is_some_and(|info| entity.kind > info.level) => {
                        Value::Blank(Blank::Unsupported)
                    }
                    Err(failure) => Value::Blank(blank(failure.status())),
                    Ok(()) if !has_pair => Value::Blank(Blank::NoData),
                    Ok(()) if metric.nvmlReturn != 0 => {
                        Value::Blank(blank(Some(metric.nvmlReturn.cast_signed())))
                    }
                    Ok(()) if !metric.value.is_finite() => Value::Blank(Blank::NoData),
                    Ok(()) if catalog::is_byte_rate(field) => {
                        Value::BytesPerSecond((metric.value * 1048576.0) as u64)
                    }
                    Ok(()) => Value::Ratio(metric.value / 100.0),
                };
            }
            any_worked |= compared.is_ok();
            failure = compared.err().or(failure);
        }
        current.date(now, Duration::MAX);
        // GPM wants two samples more than the shortest interval apart, however late this one was.
        self.due = (self.due + current.interval)
            .max(Instant::now() + SHORTEST_INTERVAL + Duration::from_micros(500));
        failure.filter(|_| !any_worked).map_or(Ok(()), Err)
    }
}

impl Tap for GpmTap {
    fn layout(&self) -> &Arc<Layout> {
        &self.current.layout
    }

    fn step(&mut self, table: &mut Table) -> Result<Step, Fault> {
        if Instant::now() < self.due {
            return Ok(Step { ready: false, next: self.due });
        }
        // After a stall, such as a suspended process, there is nothing to catch up with.
        if self.due.elapsed() > self.current.interval / 2 {
            self.due = Instant::now();
        }
        let had_baseline = self.series.iter().any(|series| series.has_baseline);
        match self.sample().map_err(classify) {
            Ok(()) => (self.refusals, self.has_had_values) = (0, self.has_had_values || had_baseline),
            Err(Fault::Refused(_)) if self.refusals + 1 < REFUSALS => self.refusals += 1,
            Err(fault) => return Err(fault),
        }
        self.read(table)?;
        Ok(Step { ready: self.has_had_values, next: self.due })
    }

    fn read(&mut self, table: &mut Table) -> Result<(), Fault> {
        table.cells.clone_from(&self.current.cells);
        (table.time, table.instant) = (self.current.time, self.current.instant);
        Ok(())
    }
}
