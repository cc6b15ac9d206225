//! Which scope each thread was in, at any recent time.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;

use super::Scope;
use super::log::Event;
use super::stack::Stack;
use crate::trace::batch::{Batch, Entry, NONE};
use crate::trace::{Activity, Visit};

/// The past is kept until no record can ask for it, or until it takes this much memory.
pub const BUDGET: usize = 32 << 20;
/// NVTX ranges that never end must not pile up.
const MAX_OPEN_RANGES: usize = 1 << 16;

/// Where a thread was.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    Outside,
    In(&'a Scope),
    Unknown,
}

#[derive(Debug)]
struct Change {
    time: u64,
    known: bool,
    scope: Option<Scope>,
}

impl Change {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.scope.as_ref().map_or(0, Scope::bytes)
    }
}

#[derive(Debug, Default)]
struct Thread {
    open: Stack,
    changes: VecDeque<Change>,
    /// Before the first change: whether there were others, now forgotten.
    forgot: bool,
    /// Where the last search of `changes` ended. Records come nearly in order, so the next one mostly ends close by.
    cursor: Cell<usize>,
}

impl Thread {
    fn changed(&mut self, time: u64, known: bool) -> usize {
        // The clock may step back, and the list must stay sorted.
        let time = time.max(self.changes.back().map_or(0, |last| last.time));
        let change = Change { time, known, scope: self.open.innermost().cloned() };
        let bytes = change.bytes();
        self.changes.push_back(change);
        bytes
    }

    fn at(&self, time: u64) -> (Place<'_>, Range<u64>) {
        let is_past = |change: &Change| change.time <= time;
        let follows = |&at: &usize| {
            self.changes.get(at).is_some_and(is_past) && !self.changes.get(at + 1).is_some_and(is_past)
        };
        let near = (self.cursor.get().saturating_sub(3)..).take(8).find(follows);
        let next = near.map_or_else(|| self.changes.partition_point(is_past), |at| at + 1);
        self.cursor.set(next);
        let change = next.checked_sub(1).map(|at| &self.changes[at]);
        let place = match change {
            None if self.forgot => Place::Unknown,
            Some(Change { known: false, .. }) => Place::Unknown,
            Some(Change { scope: Some(scope), .. }) => Place::In(scope),
            _ => Place::Outside,
        };
        (
            place,
            change.map_or(0, |change| change.time)..self.changes.get(next).map_or(u64::MAX, |next| next.time),
        )
    }
}

/// The scopes of one source: gpuprof's own, or NVTX.
#[derive(Debug, Default)]
pub struct Timeline {
    nvtx: bool,
    threads: HashMap<u32, Thread>,
    bytes: usize,
    used: bool,
    /// The threads that have been forgotten altogether were outside all scopes from this time on.
    horizon: u64,
}

impl Timeline {
    pub fn new(nvtx: bool) -> Self {
        Self { nvtx, ..Self::default() }
    }

    /// Whether any thread has been in a scope.
    pub fn is_used(&self) -> bool {
        self.used
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes in a thread's next event. An exit adds a record to `batch`.
    pub fn apply(&mut self, id: u32, event: Event, batch: &mut Batch) {
        self.used = true;
        let thread = self.threads.entry(id).or_default();
        self.bytes += match event {
            Event::Enter(time, scope) => {
                thread.open.0.push_back((scope, time));
                thread.changed(time, true)
            }
            Event::Exit(time, scope) => {
                let Some(((scope, start), nested)) = thread.open.leave(scope) else { return };
                let visit = Visit { thread: id, nvtx: self.nvtx, nested };
                add_visit(batch, visit, scope, start, time);
                thread.changed(time, true)
            }
            Event::Gap(time) => thread.changed(time, false),
            Event::Resume(time, open) => {
                thread.open = open;
                thread.changed(time, true)
            }
        };
    }

    /// Adds a record, ending at `now`, for each scope that is still open.
    pub fn add_open(&self, now: u64, batch: &mut Batch) {
        for (&id, thread) in &self.threads {
            for (scope, start) in thread.open.0.iter().rev() {
                add_visit(
                    batch,
                    Visit { thread: id, nvtx: self.nvtx, nested: true },
                    scope.clone(),
                    *start,
                    now,
                );
            }
        }
    }

    /// Where a thread was at `time`, and a stretch of time for which the answer is the same.
    pub fn at(&self, thread: u32, time: u64) -> (Place<'_>, Range<u64>) {
        match self.threads.get(&thread) {
            Some(thread) => thread.at(time),
            None if time < self.horizon => (Place::Unknown, 0..self.horizon),
            None => (Place::Outside, self.horizon..u64::MAX),
        }
    }

    /// Forgets what came before `time`, and then as much more as the budget demands.
    pub fn forget_before(&mut self, time: u64) {
        self.forget(|changes| changes.partition_point(|change| change.time <= time).saturating_sub(1));
        if self.bytes > BUDGET {
            self.forget(|changes| changes.len() / 2);
        }
        self.threads.retain(|_, thread| {
            let last = thread.changes.back().map_or(0, |last| last.time);
            let idle = thread.open.0.is_empty() && thread.changes.len() <= 1 && last <= time;
            if idle {
                self.bytes -= thread.changes.iter().map(Change::bytes).sum::<usize>();
                self.horizon = self.horizon.max(last);
            }
            !idle
        });
    }

    fn forget(&mut self, count: impl Fn(&VecDeque<Change>) -> usize) {
        for thread in self.threads.values_mut() {
            let count = count(&thread.changes);
            self.bytes -= thread.changes.drain(..count).map(|change| change.bytes()).sum::<usize>();
            thread.forgot |= count > 0;
            if thread.changes.capacity() > 4 * thread.changes.len() + 64 {
                thread.changes.shrink_to(2 * thread.changes.len());
            }
        }
    }
}

fn add_visit(batch: &mut Batch, visit: Visit, scope: Scope, start: u64, end: u64) {
    let scope = batch.add_scope(scope);
    let activity = Activity::Scope(visit);
    batch.entries.push(Entry { start, end: end.max(start), correlation: 0, name: NONE, scope, activity });
}

/// One end of an NVTX range.
#[derive(Debug)]
pub struct Marker {
    pub time: u64,
    pub id: u32,
    pub thread: u32,
    /// Only a range's start has one.
    pub name: Option<String>,
}

/// Turns markers, which come in any order, into a timeline.
#[derive(Debug, Default)]
pub struct Ranges {
    pub waiting: Vec<Marker>,
    /// By marker id: the thread that began the range, and its scope.
    open: HashMap<u32, (u32, u64)>,
}

impl Ranges {
    /// Applies the markers from before `time`, and returns how many ranges were lost.
    pub fn apply(&mut self, time: u64, timeline: &mut Timeline, batch: &mut Batch) -> u64 {
        self.waiting.sort_by_key(|marker| (marker.time, marker.id, marker.name.is_none()));
        let ready = self.waiting.partition_point(|marker| marker.time < time);
        let mut lost = 0;
        for Marker { time, id, thread, name } in self.waiting.drain(..ready) {
            match name {
                Some(_) if self.open.len() >= MAX_OPEN_RANGES => lost += 1,
                Some(name) => {
                    let parent = timeline.threads.get(&thread).and_then(|thread| thread.open.innermost());
                    let scope = Scope::inside(parent.cloned(), name.into());
                    self.open.insert(id, (thread, scope.id()));
                    timeline.apply(thread, Event::Enter(time, scope), batch);
                }
                // An end with no start is of a range that began before the trace.
                None => {
                    if let Some((thread, scope)) = self.open.remove(&id) {
                        timeline.apply(thread, Event::Exit(time, scope), batch);
                    }
                }
            }
        }
        lost
    }
}
