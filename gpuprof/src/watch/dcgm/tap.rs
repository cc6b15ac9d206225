//! Reads a watch's values from an engine, in few calls, and tells fresh ones from old.
//!
//! An engine gives its last sample for ever with no sign of its age, and its clock may be another machine's. So a
//! value is fresh only if its timestamp was lately seen to change.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use dcgm_sys::{
    DCGM_ST_NO_DATA, DCGM_ST_NO_PERMISSION, dcgmFieldValue_v2, dcgmGroupEntityPair_t, dcgmReturn_t,
};

use super::connection::{Connection, Key, MAX_ENTITIES, MAX_FIELDS, Origin};
use super::decode::decode;
use super::inventory;
use crate::Error;
use crate::load::{Failure, Library, Reason};
use crate::watch::feed::lock;
use crate::watch::reading::{Cell, Layout, Table};
use crate::watch::tap::{Fault, Step, Tap};
use crate::watch::{Blank, Entity, Field, FieldInfo, Value, Watch, catalog, nvml};

/// Where an engine's replies are put. A value takes 4 KiB there, so all the watches of a connection share one.
pub(super) type Buffer = Arc<Mutex<Vec<dcgmFieldValue_v2>>>;

/// What is known of one field of one entity.
#[derive(Clone, Copy, Default)]
struct Slot {
    stamp: i64,
    /// The last moment at which its value is fresh, in nanoseconds since the tap was made.
    fresh_until: u64,
    /// It has a sample that no reading has had yet.
    is_new: bool,
    /// How many samples in a row came on time. A late one is blank on GPM, whose baseline the engine has dropped.
    punctual: u8,
    /// The field is not measured for so small an entity.
    is_too_small: bool,
    never_ages: bool,
}

pub(in crate::watch) struct EngineTap {
    engine: Connection,
    layout: Arc<Layout>,
    interval: Duration,
    freshness: Duration,
    entities: Vec<dcgmGroupEntityPair_t>,
    fields: Vec<u16>,
    /// The rows and columns of each call.
    reads: Vec<(Range<usize>, Range<usize>)>,
    buffer: Buffer,
    slots: Vec<Slot>,
    made: Instant,
    last_read: Option<Instant>,
    /// Until then, a reading with blanks is held back in the hope of values.
    warming_until: Option<Instant>,
    /// When the next reading should be ready; unknown while waiting for one that is late.
    due: Option<Instant>,
    blank_since: Option<Instant>,
    /// The last check found that the engine samples GPM, and gets only blanks.
    was_tried_in_vain: bool,
}

impl EngineTap {
    pub(super) fn new(
        engine: &Connection,
        buffer: &Buffer,
        watch: &Watch,
        entities: Vec<Entity>,
        host: Option<String>,
    ) -> Result<Self, Fault> {
        let known = catalog::from_dcgm()?;
        let info = |field: &Field| {
            let unknown = || Error::InvalidInput(format!("this release of DCGM has no field {}", field.id()));
            field.among(known).ok_or_else(unknown)
        };
        let infos: Vec<&FieldInfo> = watch.fields.iter().map(info).collect::<Result<_, _>>()?;
        let slot = |entity: &Entity, info: &FieldInfo| Slot {
            is_too_small: info.field.is_profiling() && entity.kind > info.level,
            never_ages: info.field.is_seldom_sampled(),
            ..Slot::default()
        };
        let reads = plan_reads(entities.len(), &infos, engine.read_budget());
        let largest = reads.iter().map(|(rows, columns)| rows.len() * columns.len()).max().unwrap_or(0);
        let room = lock(buffer).len().max(largest);
        lock(buffer).resize(room, dcgmFieldValue_v2::default());
        let mut tap = Self {
            engine: *engine,
            interval: watch.interval,
            freshness: watch.freshness(),
            entities: entities.iter().map(|entity| Key::from(entity).into()).collect(),
            fields: watch.fields.iter().map(|field| field.id()).collect(),
            reads,
            buffer: buffer.clone(),
            slots: entities
                .iter()
                .flat_map(|entity| infos.iter().map(move |info| slot(entity, info)))
                .collect(),
            layout: Arc::new(Layout { entities, fields: watch.fields.clone(), host }),
            made: Instant::now(),
            last_read: None,
            warming_until: None,
            due: None,
            blank_since: None,
            was_tried_in_vain: false,
        };
        tap.read(&mut Table::new(tap.layout.clone(), tap.interval))?;
        Ok(tap)
    }

    pub(super) fn wanted(&self) -> (Arc<Layout>, Duration) {
        (self.layout.clone(), self.interval)
    }

    /// GPM's first sample is blank, and in 3.x so is its second.
    pub(super) fn start_warming(&mut self) {
        self.warming_until = Some(Instant::now() + 2 * self.interval + self.freshness);
        self.blank_since = None;
    }

    fn nanoseconds(&self, moment: Instant) -> u64 {
        (moment - self.made).as_nanos() as u64
    }

    /// Fails if the profiling fields have been blank for three intervals and the driver gives a reason, or for six in
    /// which the engine has tried GPM on time.
    fn check_refusal(&mut self, cells: &[Cell], now: Instant) -> Result<(), Fault> {
        let fields = self.layout.fields.iter().cycle();
        let profiled = cells.iter().zip(&self.slots).zip(fields).filter(|(_, field)| field.is_profiling());
        let mut blanks = profiled
            .map(|((cell, slot), _)| (cell.value.blank(), slot))
            .filter(|&(blank, _)| blank != Some(Blank::Unsupported));
        if blanks.clone().next().is_none() || blanks.clone().any(|(blank, _)| blank.is_none()) {
            (self.blank_since, self.was_tried_in_vain) = (None, false);
            return Ok(());
        }
        if now - *self.blank_since.get_or_insert(now) < 3 * self.interval + Duration::from_millis(300) {
            return Ok(());
        }
        self.blank_since = None;
        if let Some(refusal) = nvml::refusal(&self.layout.entities) {
            return Err(refusal);
        }
        let refused = |status: dcgmReturn_t| {
            Fault::Refused(Failure::new(
                Library::Dcgm,
                "dcgmEntitiesGetLatestValues",
                Reason::Status(status.0),
            ))
        };
        if blanks.clone().all(|(blank, _)| blank == Some(Blank::Denied)) {
            return Err(refused(DCGM_ST_NO_PERMISSION));
        }
        // One round is not enough: a tool that had GPM may have just let go.
        let is_tried = blanks.all(|(_, slot)| slot.punctual >= 2 && slot.fresh_until > self.nanoseconds(now));
        let is_in_vain = is_tried && inventory::has_gpm(&self.engine, &self.layout.entities)?;
        match mem::replace(&mut self.was_tried_in_vain, is_in_vain) && is_in_vain {
            true => Err(refused(DCGM_ST_NO_DATA)),
            false => Ok(()),
        }
    }
}

impl Tap for EngineTap {
    fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Follows the engine's own beat: a reading is ready once everything that is being sampled has a new sample.
    fn step(&mut self, table: &mut Table) -> Result<Step, Fault> {
        let before = self.nanoseconds(Instant::now());
        self.read(table)?;
        let now = Instant::now();
        self.check_refusal(&table.cells, now)?;
        let is_warming = self.warming_until.is_some_and(|until| now < until);
        let is_awaited = |(slot, cell): (&Slot, &Cell)| match cell.value.blank() {
            _ if slot.never_ages || slot.is_too_small => false,
            Some(Blank::NoData | Blank::Stale) if is_warming => true,
            _ => !slot.is_new && slot.fresh_until > before,
        };
        if self.slots.iter().zip(&table.cells).any(is_awaited) {
            self.due = None;
            let pause = (self.interval / 20).clamp(Duration::from_millis(10), Duration::from_millis(250));
            return Ok(Step { ready: false, next: now + pause });
        }
        self.slots.iter_mut().for_each(|slot| slot.is_new = false);
        self.warming_until = None;
        let next = self.due.filter(|&due| now < due + self.interval / 2).unwrap_or(now) + self.interval;
        self.due = Some(next);
        Ok(Step { ready: true, next })
    }

    fn read(&mut self, table: &mut Table) -> Result<(), Fault> {
        let mut buffer = lock(&self.buffer);
        let started = Instant::now();
        let latest = (self.interval * 5 / 2).as_micros() as u64;
        let (mut newest, mut lost_track) = (0, false);
        for at in 0..self.reads.len() {
            let (rows, columns) = self.reads[at].clone();
            self.engine.read(
                Origin::Cache,
                &mut self.entities[rows.clone()],
                &mut self.fields[columns.clone()],
                &mut buffer,
            )?;
            let now = Instant::now();
            // A change since a read long ago, as before a freeze, does not show that a sample is recent.
            lost_track = self.last_read.is_none_or(|last| now - last > self.freshness);
            let (now, fresh_until) = (self.nanoseconds(now), self.nanoseconds(now + self.freshness));
            let fields = &self.layout.fields[columns.clone()];
            for (row, raws) in rows.zip(buffer.chunks(columns.len())) {
                let first = row * self.fields.len() + columns.start;
                let places = table.cells[first..].iter_mut().zip(&mut self.slots[first..]);
                for ((raw, &field), (cell, slot)) in raws.iter().zip(fields).zip(places) {
                    if lost_track {
                        (slot.stamp, slot.fresh_until) = (raw.ts, 0);
                    } else if raw.ts != slot.stamp {
                        let is_late = raw.ts.abs_diff(slot.stamp) > latest;
                        slot.punctual = if is_late { 0 } else { slot.punctual.saturating_add(1) };
                        (slot.stamp, slot.fresh_until, slot.is_new) = (raw.ts, fresh_until, true);
                    }
                    cell.microseconds = raw.ts.try_into().unwrap_or(0);
                    decode(raw, field, &mut cell.value);
                    match cell.value {
                        Value::Blank(Blank::NoData) if slot.is_too_small => {
                            cell.value = Value::Blank(Blank::Unsupported)
                        }
                        _ if slot.fresh_until > now => newest = newest.max(cell.microseconds),
                        _ if raw.status != 0 || slot.never_ages => {}
                        _ => cell.value = Value::Blank(Blank::Stale),
                    }
                }
            }
        }
        drop(buffer);
        self.last_read = Some(started);
        // An engine that is always this slow would otherwise never give a reading.
        if lost_track && self.warming_until.is_none() {
            self.start_warming();
        }
        table.date(newest, self.freshness);
        Ok(())
    }
}

impl fmt::Debug for EngineTap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineTap")
            .field("engine", &self.engine)
            .field("reads", &self.reads)
            .finish_non_exhaustive()
    }
}

/// Cuts a table into the fewest calls that each stay within DCGM's limits, and within `budget` numbers' worth of reply.
fn plan_reads(rows: usize, fields: &[&FieldInfo], budget: usize) -> Vec<(Range<usize>, Range<usize>)> {
    let weight = |info: &FieldInfo| {
        if info.is_binary {
            129
        } else if info.is_text {
            4
        } else {
            1
        }
    };
    let mut reads = Vec::new();
    let mut first = 0;
    while first < fields.len() {
        let mut total = 0;
        let fits =
            |info: &&&FieldInfo| (total + weight(info) <= budget).then(|| total += weight(info)).is_some();
        let columns = first..first + fields[first..].iter().take(MAX_FIELDS).take_while(fits).count();
        let step = (budget / total).min(MAX_ENTITIES);
        reads.extend((0..rows).step_by(step).map(|row| (row..rows.min(row + step), columns.clone())));
        first = columns.end;
    }
    reads
}
