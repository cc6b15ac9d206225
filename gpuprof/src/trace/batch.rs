//! Records in bulk: plain entries that point into small tables of names and scopes.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Activity, Record, Scope};

/// The index of no scope, and of no name.
pub(super) const NONE: u32 = u32::MAX;

/// A text that many batches share.
#[derive(Clone, Debug)]
pub(super) struct Name(Arc<(Box<str>, OnceLock<Box<str>>)>);

impl Name {
    pub fn new(text: impl Into<Box<str>>) -> Self {
        Self(Arc::new((text.into(), OnceLock::new())))
    }

    pub fn text(&self) -> &str {
        &self.0.0
    }

    /// The text as a JSON string, escaped only once however often it is written.
    pub fn json(&self) -> &str {
        self.0.1.get_or_init(|| serde_json::Value::from(self.text()).to_string().into())
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self.text()
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.text() == other.text()
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text().hash(state);
    }
}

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

    /// The memory that it keeps alive. Names count in full, though batches share them.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.entries.capacity() * size_of::<Entry>()
            + self.names.iter().map(|name| 64 + name.text().len()).sum::<usize>()
            + self.scopes.iter().map(Scope::bytes).sum::<usize>()
    }

    /// A copy with the entries that `keep` returns.
    pub(super) fn filter_map(&self, keep: impl FnMut(&Entry) -> Option<Entry>) -> Self {
        let mut entries: Vec<_> = self.entries.iter().filter_map(keep).collect();
        entries.shrink_to_fit();
        Self { entries, names: self.names.clone(), scopes: self.scopes.clone() }
    }
}
