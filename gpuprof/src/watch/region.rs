//! Averages over a stretch of the program.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::reading::Table;
use super::{Reading, Value, Watcher};
use crate::{Error, Result};

/// A stretch of time to average over, from [`Watcher::region`]. Regions may overlap, and take constant memory.
#[derive(Debug)]
#[must_use = "`finish` gives the averages"]
pub struct Region<'a> {
    watcher: &'a Watcher,
    id: u64,
}

impl<'a> Region<'a> {
    pub(super) fn start(watcher: &'a Watcher, keep_readings: bool) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        watcher.wait_for_values()?;
        let (id, now) = (NEXT.fetch_add(1, Ordering::Relaxed), Instant::now());
        watcher.lease.state()?.tallies.push(Tally {
            id,
            start: now,
            newest: now,
            longest_gap: 2 * watcher.freshness,
            readings: keep_readings.then(Vec::new),
            sums: Vec::new(),
            means: None,
            error: None,
        });
        Ok(Self { watcher, id })
    }

    /// Each field's mean over the readings that lie wholly inside the region, so that nothing outside it counts.
    ///
    /// [`Reading::interval`] is the time that they cover. Blanks are left out of a mean, and
    /// [`Sample::count`](super::Sample::count) says how many values are in it. It is an error if the watch failed
    /// meanwhile, or if no whole interval fitted: make the region last at least three.
    pub fn finish(self) -> Result<Reading> {
        let tally = self.take()?;
        let short = || {
            format!(
                "no whole interval fits in {:.1?}; watch more often, or run for longer",
                tally.start.elapsed()
            )
        };
        Ok(Reading(Arc::new(tally.means.ok_or_else(|| Error::Incomplete(short()))?)))
    }

    pub(super) fn into_readings(self) -> Result<Vec<Reading>> {
        let end = Instant::now();
        let is_over = |tally: &Tally| tally.id == self.id && (tally.newest >= end || tally.error.is_some());
        self.watcher
            .lease
            .wait(None, |state| (state.closed || state.tallies.iter().any(is_over)).then_some(()))?;
        Ok(self.take()?.readings.unwrap_or_default())
    }

    fn take(&self) -> Result<Tally> {
        self.watcher.latest()?;
        let mut tally = self.remove().expect("only this region removes its tally");
        tally.check_gap(Instant::now());
        tally.error.take().map_or(Ok(tally), Err)
    }

    fn remove(&self) -> Option<Tally> {
        let mut state = self.watcher.lease.state().ok()?;
        state.tallies.iter().position(|tally| tally.id == self.id).map(|at| state.tallies.swap_remove(at))
    }
}

impl Drop for Region<'_> {
    fn drop(&mut self) {
        self.remove();
    }
}

/// The worker's side of a region.
#[derive(Debug)]
pub(super) struct Tally {
    id: u64,
    start: Instant,
    newest: Instant,
    longest_gap: Duration,
    readings: Option<Vec<Reading>>,
    sums: Vec<(f64, u32)>,
    means: Option<Table>,
    error: Option<Error>,
}

impl Tally {
    pub(super) fn add(&mut self, reading: &Reading) {
        let table = &*reading.0;
        self.check_gap(table.instant);
        self.newest = self.newest.max(table.instant);
        match &mut self.readings {
            // After a reconnection the entities may be others.
            _ if self.error.is_some() => {}
            Some(readings) => readings.extend((table.instant > self.start).then(|| reading.clone())),
            None if table.instant >= self.start + table.interval => self.add_to_means(table),
            None => {}
        }
    }

    fn add_to_means(&mut self, table: &Table) {
        self.sums.resize(table.cells.len(), (0.0, 0));
        let means = self.means.get_or_insert_with(|| Table { interval: Duration::ZERO, ..table.clone() });
        (means.time, means.instant) = (table.time, table.instant);
        means.interval += table.interval;
        for ((mean, (sum, count)), cell) in means.cells.iter_mut().zip(&mut self.sums).zip(&table.cells) {
            let Some(number) = cell.value.as_f64() else {
                if *count == 0 {
                    mean.clone_from(cell);
                }
                continue;
            };
            (*sum, *count) = (*sum + number, *count + 1);
            let number = *sum / f64::from(*count);
            (mean.microseconds, mean.count) = (cell.microseconds, *count);
            mean.value = match cell.value {
                Value::Ratio(_) => Value::Ratio(number),
                Value::BytesPerSecond(_) => Value::BytesPerSecond(number.round() as u64),
                _ => Value::Float(number),
            };
        }
    }

    pub(super) fn spoil(&mut self, error: &Error) {
        self.error.get_or_insert_with(|| error.clone());
    }

    /// An engine that froze and went on fails no call.
    fn check_gap(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(self.newest);
        if gap > self.longest_gap {
            self.spoil(&Error::Incomplete(format!("the watch had no readings for {gap:.1?} of the region")));
        }
    }
}
