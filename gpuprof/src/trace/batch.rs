//! Records in bulk: plain entries that point into small tables of names and scopes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::name::{Holders, Name};
use super::{Activity, Record, Scope};

/// The index of no scope, and of no name.
pub(super) const NONE: u32 = u32::MAX;

/// A stored [`Record`]. Times are nanoseconds, and `start <= end`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub start: u64,
    pub end: u64,
    /// Zero for none.
    pub correlation: u32,
    /// [`NONE`] in a scope's own record, and only there.
    pub name: u32,
    pub scope: u32,
    pub activity: Activity,
}

impl Entry {
    pub fn nanoseconds(&self) -> u64 {
        self.end - self.start
    }

    /// `None` if it had ended before `time`. A scope, which may have been open for hours, is cut to begin there.
    pub fn since(&self, time: u64) -> Option<Self> {
        let earliest = if matches!(self.activity, Activity::Scope(_)) { time } else { 0 };
        (self.end >= time).then(|| Self { start: self.start.max(earliest), ..*self })
    }
}

/// Some hundreds of records, in no particular order, as a [`Sink`](super::Sink) receives them.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub(super) entries: Vec<Entry>,
    pub(super) names: Vec<Name>,
    pub(super) scopes: Vec<Scope>,
}

impl Batch {
    /// Its records.
    pub fn records(&self) -> impl ExactSizeIterator<Item = Record<'_>> {
        self.entries.iter().map(|entry| self.lend(entry))
    }

    pub(super) fn lend<'a>(&'a self, entry: &'a Entry) -> Record<'a> {
        Record {
            name: self.name(entry),
            start: Duration::from_nanos(entry.start),
            duration: Duration::from_nanos(entry.nanoseconds()),
            correlation: Some(entry.correlation).filter(|&id| id != 0),
            scope: self.scopes.get(entry.scope as usize),
            activity: &entry.activity,
        }
    }

    pub(super) fn name(&self, entry: &Entry) -> &str {
        match self.names.get(entry.name as usize) {
            Some(name) => name.text(),
            None => self.scopes[entry.scope as usize].name(),
        }
    }

    pub(super) fn add_name(&mut self, name: Name) -> u32 {
        self.names.push(name);
        self.names.len() as u32 - 1
    }

    pub(super) fn add_scope(&mut self, scope: Scope) -> u32 {
        self.scopes.push(scope);
        self.scopes.len() as u32 - 1
    }

    /// The memory that it keeps alive, but for the names that batches share.
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.entries.capacity() * size_of::<Entry>()
            + self.names.capacity() * size_of::<Name>()
            + self.scopes.iter().map(Scope::bytes).sum::<usize>()
    }

    /// A copy with the entries that `keep` returns.
    pub(super) fn filter_map(&self, keep: impl FnMut(&Entry) -> Option<Entry>) -> Self {
        let mut entries: Vec<_> = self.entries.iter().filter_map(keep).collect();
        entries.shrink_to_fit();
        Self { entries, names: self.names.clone(), scopes: self.scopes.clone() }
    }
}

/// Batches in the order in which they came, and the memory that they keep alive between them.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    batches: VecDeque<Arc<Batch>>,
    names: Holders,
    bytes: usize,
}

impl Backlog {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn batches(&self) -> &VecDeque<Arc<Batch>> {
        &self.batches
    }

    pub fn push(&mut self, batch: Arc<Batch>) {
        self.bytes += batch.bytes() + batch.names.iter().map(|name| self.names.hold(name)).sum::<usize>();
        self.batches.push_back(batch);
    }

    pub fn pop_oldest(&mut self) -> Option<Arc<Batch>> {
        self.batches.pop_front().inspect(|batch| self.release(batch))
    }

    pub fn pop_newest(&mut self) -> Option<Arc<Batch>> {
        self.batches.pop_back().inspect(|batch| self.release(batch))
    }

    fn release(&mut self, batch: &Batch) {
        self.bytes -= batch.bytes() + batch.names.iter().map(|name| self.names.release(name)).sum::<usize>();
    }
}
