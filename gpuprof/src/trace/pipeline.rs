//! From CUPTI's buffers and the threads' scope logs to finished batches.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::attribute::{Calls, attribute};
use super::batch::Batch;
use super::cupti::decode::Decoder;
use super::scope::log;
use super::scope::timeline::{self, Ranges, Timeline};
use super::{Kinds, Losses};
use crate::load::Cupti;

/// A batch waits for the records that tell its scopes, for no more than this many later buffers and this long.
const MAX_BUFFERS: u64 = 256;
const MAX_WAIT: Duration = Duration::from_secs(3);
const MAX_MARKERS: usize = 1 << 17;
/// While they are few, scopes are remembered this long past need, in case CUPTI makes a record some time after its launch.
const SLACK_NS: u64 = 2_000_000_000;
const SCOPES_IN_A_BATCH: usize = 1024;

#[derive(Debug)]
struct Held {
    batch: Batch,
    /// Its records were made between these times.
    since: u64,
    until: u64,
    decoded: Instant,
    /// Its buffer's number.
    buffer: u64,
}

#[derive(Debug)]
pub struct Pipeline {
    pub decoder: Decoder,
    calls: Calls,
    own: Timeline,
    nvtx: Timeline,
    ranges: Ranges,
    held: VecDeque<Held>,
    buffers: u64,
}

impl Pipeline {
    pub fn new(cupti: &'static Cupti) -> Self {
        Self {
            decoder: Decoder::new(cupti),
            calls: Calls::default(),
            own: Timeline::new(false),
            nvtx: Timeline::new(true),
            ranges: Ranges::default(),
            held: VecDeque::new(),
            buffers: 0,
        }
    }

    /// Says what the traces want between them, and has threads log their scopes if that is among it.
    pub fn want(&mut self, kinds: Kinds) {
        let changed = std::mem::replace(&mut self.decoder.kinds, kinds) ^ kinds;
        if changed.contains(Kinds::SCOPES) {
            self.own = Timeline::new(false);
            log::set_logging(kinds.contains(Kinds::SCOPES));
        }
        if changed.contains(Kinds::NVTX) {
            (self.nvtx, self.ranges) = (Timeline::new(true), Ranges::default());
        }
    }

    /// Takes in the threads' scope logs. It must follow a buffer's delivery, and precede its decoding.
    pub fn collect_scopes(&mut self, emit: &mut impl FnMut(Batch)) {
        let (threads, lost) = log::collect();
        self.decoder.losses.dropped += lost;
        let mut batch = Batch::default();
        for (thread, events) in threads {
            for event in events {
                self.own.apply(thread, event, &mut batch);
                if batch.entries.len() == SCOPES_IN_A_BATCH {
                    emit(std::mem::take(&mut batch));
                }
            }
        }
        emit_rest(batch, emit);
    }

    fn has_scopes(&self) -> bool {
        self.own.is_used() || self.wants_nvtx()
    }

    fn wants_nvtx(&self) -> bool {
        self.decoder.kinds.contains(Kinds::NVTX)
    }

    /// Takes in a buffer whose records were made between two times.
    ///
    /// # Safety
    ///
    /// That of [`Decoder::decode`].
    pub unsafe fn add(&mut self, buffer: &[u8], (since, until): (u64, u64), emit: &mut impl FnMut(Batch)) {
        if self.decoder.kinds.intersects(Kinds::SCOPES | Kinds::NVTX) {
            self.calls.start_keeping();
        }
        // SAFETY: the caller's promise.
        let batch = unsafe { self.decoder.decode(buffer, &mut self.calls, &mut self.ranges.waiting) };
        self.buffers += 1;
        if !batch.entries.is_empty() {
            self.held.push_back(Held { batch, since, until, decoded: Instant::now(), buffer: self.buffers });
        }
        self.release(0, emit);
    }

    /// Emits the batches that need wait no longer, given that every record from before `settled` has been added.
    pub fn release(&mut self, settled: u64, emit: &mut impl FnMut(Batch)) {
        self.apply_markers(if self.ranges.waiting.len() > MAX_MARKERS { u64::MAX } else { settled }, emit);
        let (now, mut at) = (Instant::now(), 0);
        while let Some(held) = self.held.get(at) {
            let overdue = self.buffers - held.buffer > MAX_BUFFERS || now - held.decoded > MAX_WAIT;
            let markers_known = !self.wants_nvtx() || held.until <= settled;
            let is_released = (overdue || markers_known) && self.release_one(at, !overdue, emit);
            at += usize::from(!is_released);
        }
    }

    /// Whether records from before `time` may be among those that wait.
    pub fn holds_before(&self, time: u64) -> bool {
        self.held.iter().any(|held| held.since < time)
    }

    /// Emits every record from before `time`, ready or not.
    pub fn release_before(&mut self, time: u64, emit: &mut impl FnMut(Batch)) {
        self.apply_markers(time, emit);
        while let Some(at) = self.held.iter().position(|held| held.since < time) {
            self.release_one(at, false, emit);
        }
    }

    /// Returns false if the batch `may_wait` for its calls, and has to.
    fn release_one(&mut self, at: usize, may_wait: bool, emit: &mut impl FnMut(Batch)) -> bool {
        self.apply_markers(self.held[at].until, emit);
        if self.has_scopes() {
            let batch = &mut self.held[at].batch;
            let Some(unknown) = attribute(batch, &self.calls, &self.own, &self.nvtx, may_wait) else {
                return false;
            };
            if self.own.is_used() || self.nvtx.is_used() {
                self.decoder.losses.unknown_scope += unknown;
            }
        }
        self.held.remove(at).map(|held| emit(held.batch)).is_some()
    }

    fn apply_markers(&mut self, before: u64, emit: &mut impl FnMut(Batch)) {
        if before > 0 && !self.ranges.waiting.is_empty() {
            let mut batch = Batch::default();
            self.decoder.losses.dropped += self.ranges.apply(before, &mut self.nvtx, &mut batch);
            emit_rest(batch, emit);
        }
    }

    /// Forgets the scopes that no record can ask for, given that every record from before `settled` has been added.
    pub fn forget(&mut self, settled: u64) {
        let needed = self.held.iter().map(|held| held.since).fold(settled, u64::min);
        let time =
            if self.scope_bytes() > timeline::BUDGET / 32 { needed } else { needed.saturating_sub(SLACK_NS) };
        self.own.forget_before(time);
        self.nvtx.forget_before(time);
    }

    /// Whether a flush is due, so that scopes can be forgotten.
    pub fn is_crowded(&self) -> bool {
        self.scope_bytes() > timeline::BUDGET / 8
    }

    fn scope_bytes(&self) -> usize {
        self.own.bytes().max(self.nvtx.bytes())
    }

    /// Records, ending at `now`, of the scopes that threads are still in.
    pub fn open_scopes(&self, now: u64) -> Batch {
        let mut batch = Batch::default();
        self.own.add_open(now, &mut batch);
        self.nvtx.add_open(now, &mut batch);
        batch
    }

    /// What has been lost since the last call.
    pub fn take_losses(&mut self) -> Losses {
        std::mem::take(&mut self.decoder.losses)
    }
}

fn emit_rest(mut batch: Batch, emit: &mut impl FnMut(Batch)) {
    if !batch.entries.is_empty() {
        batch.entries.shrink_to_fit();
        emit(batch);
    }
}
