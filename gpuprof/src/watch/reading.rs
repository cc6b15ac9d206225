//! The values of one interval.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::{Blank, Entity, Field, Prometheus, Value};

/// What a watch covers. Its readings share it.
#[derive(Debug)]
pub(super) struct Layout {
    pub entities: Vec<Entity>,
    pub fields: Vec<Field>,
    /// The engine's machine, where that is not this one.
    pub host: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Cell {
    pub value: Value,
    /// Since the Unix epoch, on the sampler's clock; 0 where nothing was sampled.
    pub microseconds: u64,
    /// How many measurements a value is the mean of.
    pub count: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Table {
    pub layout: Arc<Layout>,
    /// A row of fields for each entity.
    pub cells: Vec<Cell>,
    pub time: SystemTime,
    /// The same moment as `time`, on the clock that is never set.
    pub instant: Instant,
    pub interval: Duration,
}

impl Table {
    pub(super) fn new(layout: Arc<Layout>, interval: Duration) -> Self {
        let blank = Cell { value: Value::Blank(Blank::NoData), microseconds: 0, count: 1 };
        let cells = vec![blank; layout.entities.len() * layout.fields.len()];
        Self { layout, cells, time: SystemTime::now(), instant: Instant::now(), interval }
    }

    /// Dates the table by its newest sample, unless that seems older than it can be: another machine's clock may be off.
    pub(super) fn date(&mut self, newest_microseconds: u64, oldest: Duration) {
        let now = SystemTime::now();
        let age = now.duration_since(time_of(newest_microseconds)).unwrap_or_default();
        let age = if age > oldest { Duration::ZERO } else { age };
        self.time = now - age;
        self.instant = Instant::now().checked_sub(age).unwrap_or_else(Instant::now);
    }
}

fn time_of(microseconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(microseconds)
}

/// Every watched field of every watched entity, for one interval. A clone is cheap.
///
/// It prints as one line for each entity: `GPU 0  GRACT 0.940  SMACT 0.800`.
#[derive(Clone, Debug)]
pub struct Reading(pub(super) Arc<Table>);

impl Reading {
    /// When the interval ended, on this machine's `CLOCK_REALTIME`, which traces use too.
    pub fn time(&self) -> SystemTime {
        self.0.time
    }

    /// The time that the reading stands for.
    ///
    /// An engine samples a field as often as its most eager client asks, so a value may cover only the end of it.
    pub fn interval(&self) -> Duration {
        self.0.interval
    }

    /// The fields, in the order in which they were asked for.
    pub fn fields(&self) -> &[Field] {
        &self.0.layout.fields
    }

    /// One row for each entity: a GPU, then its instances.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> + Clone {
        let Layout { entities, fields, .. } = &*self.0.layout;
        entities.iter().zip(self.0.cells.chunks_exact(fields.len())).map(|(entity, cells)| Row {
            entity,
            fields,
            cells,
        })
    }

    /// Every field of every entity, row by row.
    pub fn samples(&self) -> impl Iterator<Item = Sample<'_>> {
        self.rows().flat_map(|row| row.samples())
    }

    /// A field of the first entity, which on a single GPU is the only one. `None` if the field is not watched.
    pub fn get(&self, field: Field) -> Option<&Value> {
        self.rows().next()?.get(field)
    }

    /// The reading as Prometheus text, with dcgm-exporter's names and labels.
    pub fn prometheus(&self) -> Prometheus<'_> {
        Prometheus::new(self)
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.rows().map(|row| row.entity.to_string().len()).max().unwrap_or(0);
        for (at, row) in self.rows().enumerate() {
            write!(f, "{}{:width$}", if at == 0 { "" } else { "\n" }, row.entity)?;
            row.samples().try_for_each(|sample| write!(f, "  {} {:5}", sample.field, sample.value()))?;
        }
        Ok(())
    }
}

/// One entity's part of a [`Reading`].
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    entity: &'a Entity,
    fields: &'a [Field],
    cells: &'a [Cell],
}

impl<'a> Row<'a> {
    /// The GPU or instance.
    pub fn entity(&self) -> &'a Entity {
        self.entity
    }

    /// A field's value. `None` if the field is not watched.
    pub fn get(&self, field: Field) -> Option<&'a Value> {
        self.samples().find(|sample| sample.field == field).map(|sample| sample.value())
    }

    /// Its fields, in the order of [`Reading::fields`].
    pub fn samples(&self) -> impl ExactSizeIterator<Item = Sample<'a>> + use<'a> {
        let entity = self.entity;
        self.fields.iter().zip(self.cells).map(move |(&field, cell)| Sample { entity, field, cell })
    }
}

/// One field of one entity.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    entity: &'a Entity,
    field: Field,
    cell: &'a Cell,
}

impl<'a> Sample<'a> {
    /// The GPU or instance.
    pub fn entity(&self) -> &'a Entity {
        self.entity
    }

    /// The field.
    pub fn field(&self) -> Field {
        self.field
    }

    /// The value, or why there is none.
    pub fn value(&self) -> &'a Value {
        &self.cell.value
    }

    /// When it was sampled, by the clock of the engine's machine. `None` if it never was.
    pub fn time(&self) -> Option<SystemTime> {
        (self.cell.microseconds != 0).then(|| time_of(self.cell.microseconds))
    }

    /// How many measurements the value stands for: 0 for a blank, and more than 1 only in an average.
    pub fn count(&self) -> u32 {
        if self.cell.value.blank().is_some() { 0 } else { self.cell.count }
    }
}
