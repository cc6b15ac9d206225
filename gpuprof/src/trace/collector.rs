//! Moves records from CUPTI to the traces under way.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::cupti::{activities, buffers, clock};
use super::pipeline::Pipeline;
use super::session::Session;
use super::{Batch, Kinds, bell, lock};
use crate::callbacks::Subscription;
use crate::diagnosis::{Tried, explain};
use crate::load::Cupti;
use crate::{Error, Result};

/// After this, a wait for the GPU counts as long.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    No,
    Complete,
    Forced,
}

#[derive(Debug)]
pub struct State {
    pub pipeline: Pipeline,
    pub sessions: Vec<Session>,
    pub subscription: Option<Subscription>,
    /// Once set, nothing more is collected.
    pub error: Option<Error>,
    /// CUPTI has shut itself down, and freed the names that its records point to.
    pub finalized: bool,
}

impl State {
    pub fn check(&mut self) -> Result<()> {
        if !self.finalized
            && let Some(Err(error)) = self.subscription.as_ref().map(Subscription::check)
        {
            self.finalized = true;
            self.error.get_or_insert(error);
        }
        self.error.clone().map_or(Ok(()), Err)
    }

    pub fn session(&mut self, id: u64) -> &mut Session {
        self.sessions
            .iter_mut()
            .find(|session| session.id == id)
            .expect("a session lasts as long as its recording")
    }

    /// What the traces want between them, of those that `counts`.
    pub fn kinds(&self, counts: impl Fn(&Session) -> bool) -> Kinds {
        self.sessions.iter().filter(|session| counts(session)).map(|session| session.kinds).collect()
    }

    /// Records, ending now, of the scopes that threads are still in.
    pub fn open_scopes(&self) -> Arc<Batch> {
        Arc::new(self.pipeline.open_scopes(clock::now()))
    }

    /// Runs a step of the pipeline, and hands what it yields to every trace.
    fn step(&mut self, step: impl FnOnce(&mut Pipeline, &mut dyn FnMut(Batch))) {
        let Self { pipeline, sessions, .. } = self;
        let now = clock::now();
        step(pipeline, &mut |batch| {
            let batch = Arc::new(batch);
            sessions.iter_mut().for_each(|session| session.add(&batch, now));
        });
        let losses = pipeline.take_losses();
        sessions.iter_mut().for_each(|session| session.note(&losses, &pipeline.decoder.gpus));
    }
}

#[derive(Debug)]
pub struct Collector {
    pub cupti: &'static Cupti,
    state: Mutex<State>,
    /// Held from a flush until its records and its count of drops have reached the traces. Taken before `state`.
    turn: Mutex<()>,
    stopped: AtomicBool,
}

impl Collector {
    pub fn new(cupti: &'static Cupti, subscription: Subscription) -> Self {
        let (pipeline, subscription) = (Pipeline::new(cupti), Some(subscription));
        let state = State { pipeline, sessions: Vec::new(), subscription, error: None, finalized: false };
        Self { cupti, state: Mutex::new(state), turn: Mutex::new(()), stopped: AtomicBool::new(false) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The collecting thread.
    pub fn run(&self) {
        let mut flushed = Instant::now();
        while !self.stopped.load(Ordering::Relaxed) {
            let state = self.state();
            let period =
                state.sessions.iter().map(|session| session.flush_every).min().unwrap_or(Duration::MAX);
            let crowded = state.pipeline.is_crowded();
            drop(state);
            bell::wait(period.saturating_sub(flushed.elapsed()));
            let due = crowded || buffers::wants_flush() || flushed.elapsed() >= period;
            if due {
                flushed = Instant::now();
            }
            if self.collect(if due { Flush::Complete } else { Flush::No }).is_err() {
                return;
            }
        }
    }

    /// Ends collection with `why`, unless it has failed already. No CUPTI call is made from here after it returns.
    pub fn stop(&self, why: Error) {
        let _turn = lock(&self.turn);
        self.state().error.get_or_insert(why);
        self.stopped.store(true, Ordering::Relaxed);
        bell::ring();
    }

    /// Returns the time of the flush, and the time before which every record has now been seen.
    pub fn collect(&self, flush: Flush) -> Result<(u64, u64)> {
        let _turn = lock(&self.turn);
        self.state().check()?;
        let (mut time, mut dropped) = (0, 0);
        if flush != Flush::No {
            time = buffers::before_flush(clock::now());
            dropped = activities::flush(self.cupti, flush == Flush::Forced).map_err(|failure| {
                let error = explain(Tried::Trace, failure);
                self.state().error.get_or_insert(error).clone()
            })?;
        }
        let (delivery, until) = (buffers::delivery(), clock::now());
        let mut state = self.state();
        state.pipeline.decoder.losses.dropped += dropped + delivery.dropped;
        state.step(|pipeline, mut emit| pipeline.collect_scopes(&mut emit));
        for buffer in std::iter::from_fn(buffers::next).take(delivery.buffers) {
            state.check()?;
            // SAFETY: CUPTI filled the buffer, and keeps its names until it finalises, which it has not.
            state.step(|pipeline, mut emit| unsafe {
                pipeline.add(buffer.records(), (buffer.since, until), &mut emit);
            });
            buffers::recycle(buffer);
        }
        state.step(|pipeline, mut emit| pipeline.release(delivery.settled, &mut emit));
        state.pipeline.forget(delivery.settled);
        Ok((time, delivery.settled))
    }

    /// Waits until the work launched so far has ended and reached the traces. After `timeout`, the rest counts as
    /// unfinished. `while_long` is called again and again if the wait grows long.
    ///
    /// A plain flush holds back a buffer until all its work has ended, so waiting for the buffers waits for the work.
    /// Synchronising would break a stream capture in another thread, and could not be bounded.
    pub fn settle(&self, timeout: Duration, while_long: impl FnMut() -> Result<()>) -> Result<()> {
        let (time, settled) = self.collect(Flush::Complete)?;
        if settled < time && !self.poll(time, timeout, while_long)? {
            self.collect(Flush::Forced)?;
        }
        // A launch that was under way has its call in a later buffer.
        if self.state().pipeline.holds_before(time) {
            let (later, _) = self.collect(Flush::Complete)?;
            self.poll(later, timeout.min(GRACE), || Ok(()))?;
        }
        self.state().step(|pipeline, mut emit| pipeline.release_before(time, &mut emit));
        Ok(())
    }

    /// Whether every record from before `time` was seen within `timeout`.
    fn poll(&self, time: u64, timeout: Duration, mut while_long: impl FnMut() -> Result<()>) -> Result<bool> {
        let began = Instant::now();
        while self.collect(Flush::Complete)?.1 < time {
            if began.elapsed() >= timeout {
                return Ok(false);
            }
            if began.elapsed() >= GRACE {
                while_long()?;
            }
            std::thread::sleep(
                (began.elapsed() / 8).clamp(Duration::from_micros(20), Duration::from_millis(5)),
            );
        }
        Ok(true)
    }
}
