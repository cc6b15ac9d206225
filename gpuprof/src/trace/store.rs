//! The records that a trace keeps in memory.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::batch::{Backlog, Batch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    Nothing,
    /// From the start, until the limit is reached.
    First,
    Last(Duration),
}

#[derive(Debug)]
pub struct Store {
    keep: Keep,
    limit: usize,
    kept: Backlog,
    lost: u64,
    /// The batches that a look-back trace gave up while still in its window: their ends, and their records.
    evicted: VecDeque<(u64, u64)>,
}

impl Store {
    pub fn new(keep: Keep, limit: usize) -> Self {
        Self { keep, limit, kept: Backlog::default(), lost: 0, evicted: VecDeque::new() }
    }

    pub fn looks_back(&self) -> bool {
        matches!(self.keep, Keep::Last(_))
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.keep, self.limit);
    }

    pub fn add(&mut self, batch: &Arc<Batch>, now: u64) {
        match self.keep {
            Keep::Nothing => {}
            Keep::First => {
                self.kept.push(batch.clone());
                if self.lost > 0 || self.kept.bytes() > self.limit {
                    self.kept.pop_newest();
                    self.lost += batch.entries.len() as u64;
                }
            }
            Keep::Last(_) => {
                self.kept.push(batch.clone());
                self.trim(now);
            }
        }
    }

    fn window_start(&self, now: u64) -> u64 {
        match self.keep {
            Keep::Last(window) => now.saturating_sub(window.as_nanos().try_into().unwrap_or(u64::MAX)),
            _ => 0,
        }
    }

    fn trim(&mut self, now: u64) {
        const MAX_EVICTED: usize = 1 << 14;
        let start = self.window_start(now);
        while let Some(oldest) = self.kept.batches().front()
            && (self.kept.bytes() > self.limit || oldest.entries.iter().rev().all(|entry| entry.end < start))
        {
            let end = oldest.entries.iter().map(|entry| entry.end).max().unwrap_or(0);
            let count = oldest.entries.iter().filter(|entry| entry.end >= start).count() as u64;
            self.lost += count;
            let crowded = self.evicted.len() >= MAX_EVICTED;
            match self.evicted.back_mut() {
                Some(last) if crowded => *last = (last.0.max(end), last.1 + count),
                _ => self.evicted.push_back((end, count)),
            }
            self.kept.pop_oldest();
        }
        while let Some(&(end, count)) = self.evicted.front()
            && end < start
        {
            self.lost -= count;
            self.evicted.pop_front();
        }
    }

    /// How many records that should be here did not fit.
    pub fn lost(&mut self, now: u64) -> u64 {
        self.trim(now);
        self.lost
    }

    /// What is kept, and `more`, within the window. `None` if records are not kept at all.
    pub fn batches(&self, now: u64, more: Option<Arc<Batch>>) -> Option<Vec<Arc<Batch>>> {
        let start = self.window_start(now);
        let in_window =
            |batch: Arc<Batch>| match start == 0 || batch.entries.iter().all(|entry| entry.start >= start) {
                true => batch,
                false => Arc::new(batch.filter_map(|entry| entry.since(start))),
            };
        let batches = self.kept.batches().iter().cloned().chain(more);
        (self.keep != Keep::Nothing).then(|| batches.map(in_window).collect())
    }
}
