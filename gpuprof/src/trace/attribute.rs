//! Finds the scope of each record: from its correlation id to a call, and from the call's thread and time to a scope.

use foldhash::HashMap;

use super::Activity;
use super::batch::{Batch, NONE};
use super::scope::timeline::{Place, Timeline};

/// Ids rise by one with each call, so the table holds the latest calls, this many. They wrap, so none is compared for order.
const CALLS: usize = 1 << 18;

/// Recent calls by correlation id.
#[derive(Debug, Default)]
pub struct Calls {
    /// The id and the thread, then the time. Empty until a trace wants scopes.
    slots: Vec<[u64; 2]>,
}

impl Calls {
    pub fn start_keeping(&mut self) {
        if self.slots.is_empty() {
            self.slots = vec![[0; 2]; CALLS];
        }
    }

    #[inline]
    pub fn insert(&mut self, correlation: u32, thread: u32, time: u64) {
        if let Some(slot) = self.slots.get_mut(correlation as usize % CALLS) {
            *slot = [u64::from(correlation) << 32 | u64::from(thread), time];
        }
    }

    #[inline]
    fn get(&self, correlation: u32) -> Option<(u32, u64)> {
        let &[key, time] = self.slots.get(correlation as usize % CALLS)?;
        (key >> 32 == u64::from(correlation) && time != 0).then_some((key as u32, time))
    }
}

/// Gives a decoded batch's records their scopes; the program's own win over NVTX ranges. Returns for how much GPU work
/// it could not. If it `may_wait`, it gives up at GPU work whose call has not been seen, and must be run again.
pub fn attribute(
    batch: &mut Batch,
    calls: &Calls,
    own: &Timeline,
    nvtx: &Timeline,
    may_wait: bool,
) -> Option<u64> {
    let Batch { entries, scopes, .. } = batch;
    scopes.clear();
    let mut indexes = HashMap::<u64, u32>::default();
    // The index of a scope, or `None` if it is unknown, with the times at which that holds for the thread.
    let mut look_up = |thread, time| {
        let (mut place, mut times) = own.at(thread, time);
        if matches!(place, Place::Outside) {
            let (range, its_times) = nvtx.at(thread, time);
            (place, times) = (range, times.start.max(its_times.start)..times.end.min(its_times.end));
        }
        let index = match place {
            Place::In(scope) => Some(*indexes.entry(scope.id()).or_insert_with(|| {
                scopes.push(scope.clone());
                scopes.len() as u32 - 1
            })),
            Place::Outside => Some(NONE),
            Place::Unknown => None,
        };
        (thread, times, index)
    };
    let (mut last, mut unknown) = ((0, 0..0, None), 0);
    // From the end, where a missing call nearly always is: a call's record follows that of its kernel.
    for entry in entries.iter_mut().rev().filter(|entry| !matches!(entry.activity, Activity::Call(_))) {
        let is_work = || entry.activity.queue().is_some();
        let index = match calls.get(entry.correlation) {
            Some((thread, time)) => {
                if thread != last.0 || !last.1.contains(&time) {
                    last = look_up(thread, time);
                }
                last.2
            }
            None if may_wait && entry.correlation != 0 && is_work() => return None,
            None => None,
        };
        entry.scope = index.unwrap_or_else(|| {
            unknown += u64::from(is_work());
            NONE
        });
    }
    Some(unknown)
}
