//! What the routes have in common: something that fills a table with values.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Reading;
use super::feed::BACKLOG;
use super::reading::{Layout, Table};
use crate::Error;
use crate::load::Failure;

/// A failure that has not been diagnosed yet.
#[derive(Debug)]
pub(super) enum Fault {
    /// A call failed, and may work later.
    Failed(Failure),
    /// The driver keeps the values from us, which ends the watch.
    Refused(Failure),
    Other(Error),
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// The outcome of one look at the values.
pub(super) struct Step {
    /// Whether the table is the next reading.
    pub ready: bool,
    /// When to look again.
    pub next: Instant,
}

/// One watch's source of values.
pub(super) trait Tap: Debug + Send {
    fn layout(&self) -> &Arc<Layout>;

    /// Fills the table on the way to the next reading.
    fn step(&mut self, table: &mut Table) -> Result<Step, Fault>;

    /// Fills the table with what holds now, out of turn.
    fn read(&mut self, table: &mut Table) -> Result<(), Fault>;
}

/// A tap, and the tables that it has lent out. One that nobody holds any more is filled again, so as not to allocate.
#[derive(Debug)]
pub(super) struct Sampler {
    tap: Box<dyn Tap>,
    interval: Duration,
    tables: Vec<Arc<Table>>,
}

impl Sampler {
    pub(super) fn new(tap: impl Tap + 'static, interval: Duration) -> Self {
        Self { tap: Box::new(tap), interval, tables: Vec::new() }
    }

    pub(super) fn step(&mut self) -> Result<(Reading, Step), Fault> {
        self.fill(|tap, table| tap.step(table))
    }

    pub(super) fn read(&mut self) -> Result<Reading, Fault> {
        Ok(self.fill(|tap, table| tap.read(table))?.0)
    }

    fn fill<T>(
        &mut self,
        fill: impl FnOnce(&mut dyn Tap, &mut Table) -> Result<T, Fault>,
    ) -> Result<(Reading, T), Fault> {
        let free = self.tables.iter().position(|table| Arc::strong_count(table) == 1).unwrap_or_else(|| {
            // The program keeps its readings, so the oldest will not come back.
            if self.tables.len() > 2 * BACKLOG {
                self.tables.remove(0);
            }
            self.tables.push(Arc::new(Table::new(self.tap.layout().clone(), self.interval)));
            self.tables.len() - 1
        });
        let outcome = fill(&mut *self.tap, Arc::make_mut(&mut self.tables[free]))?;
        Ok((Reading(self.tables[free].clone()), outcome))
    }
}
