//! Finds the scope of each record: from its correlation id to a call, and from the call's thread and time to a scope.

use foldhash::HashMap;

use super::Activity;
use super::batch::{Batch, Entry, NONE};
use super::scope::timeline::{Place, Timeline};

/// Ids rise by one with each call, so the table holds the latest calls, this many.
const CALLS: usize = 1 << 18;

/// Recent calls by correlation id.
#[derive(Debug, Default)]
pub struct Calls {
    /// The id and the thread, then the time. Empty until there are scopes.
    slots: Vec<[u64; 2]>,
    /// The last call from before there were scopes.
    unscoped: u32,
}

impl Calls {
    pub fn start_keeping(&mut self) {
        if self.slots.is_empty() {
            self.slots = vec![[0; 2]; CALLS];
        }
    }

    #[inline]
    pub fn insert(&mut self, correlation: u32, thread: u32, time: u64) {
        match self.slots.get_mut(correlation as usize % CALLS) {
            Some(slot) => *slot = [u64::from(correlation) << 32 | u64::from(thread), time],
            None => self.unscoped = self.unscoped.max(correlation),
        }
    }

    #[inline]
    fn get(&self, correlation: u32) -> Option<(u32, u64)> {
        let &[key, time] = self.slots.get(correlation as usize % CALLS)?;
        (key >> 32 == u64::from(correlation) && time != 0).then_some((key as u32, time))
    }
}

fn wants_scope(entry: &Entry) -> bool {
    !matches!(entry.activity, Activity::Call(_))
}

/// Whether the calls behind a batch's GPU work have all been seen. A call's record follows that of its kernel.
pub fn is_ready(batch: &Batch, calls: &Calls) -> bool {
    let seen = |entry: &Entry| entry.correlation <= calls.unscoped || calls.get(entry.correlation).is_some();
    // From the end, where the missing call nearly always is.
    batch.entries.iter().rev().all(|entry| entry.activity.queue().is_none() || seen(entry))
}

/// Gives records their scopes; the program's own win over NVTX ranges. Returns for how much GPU work it could not.
pub fn attribute(batch: &mut Batch, calls: &Calls, own: &mut Timeline, nvtx: &mut Timeline) -> u64 {
    let Batch { entries, scopes, .. } = batch;
    let mut indexes = HashMap::<u64, u32>::default();
    let (mut last, mut unknown) = ((0, NONE), 0);
    for entry in entries.iter_mut().filter(|entry| wants_scope(entry)) {
        let place = match calls.get(entry.correlation) {
            Some((thread, time)) => match own.at(thread, time) {
                Place::Outside => nvtx.at(thread, time),
                place => place,
            },
            None if (1..=calls.unscoped).contains(&entry.correlation) => Place::Outside,
            None => Place::Unknown,
        };
        match place {
            Place::In(scope) => {
                if scope.id() != last.0 {
                    let index = indexes.entry(scope.id()).or_insert_with(|| {
                        scopes.push(scope.clone());
                        scopes.len() as u32 - 1
                    });
                    last = (scope.id(), *index);
                }
                entry.scope = last.1;
            }
            Place::Outside => {}
            Place::Unknown => unknown += u64::from(entry.activity.queue().is_some()),
        }
    }
    unknown
}
