//! What passes between one watch and the thread that serves it.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::region::Tally;
use super::tap::{Fault, Sampler};
use super::{Reading, Watch};
use crate::{Error, Result};

/// How many readings wait for a slow consumer.
pub(super) const BACKLOG: usize = 16;

/// This leaves a second for the diagnosis, within the five that are promised.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(4);
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

/// What a client wants of a route for as long as it lives.
#[derive(Debug)]
pub(super) enum Wish {
    Watch(Watch),
    Pause,
}

#[derive(Debug)]
pub(super) struct Feed {
    pub wish: Wish,
    timeout: Option<Duration>,
    state: Mutex<State>,
    pub changed: Condvar,
    /// Emptied before the engine behind it goes away.
    sampler: Mutex<Option<Sampler>>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    /// The route is busy with something that is slow by nature.
    pub setting_up: bool,
    /// The outcome of the first attempt, until the client takes it.
    pub started: Option<Result<(), Fault>>,
    /// The client has gone, or nothing more will come.
    pub closed: bool,
    /// The outcome of undoing the wish.
    pub released: Option<Result<(), Fault>>,
    /// The worker has let go of it, and of the engine too if it was the last.
    pub forgotten: bool,

    pub backlog: VecDeque<Result<Reading>>,
    pub skipped: u64,
    pub latest: Option<Reading>,
    /// What has gone wrong, until the watch has been set up again.
    pub trouble: Option<Error>,
    pub trouble_told: Option<Instant>,
    pub tallies: Vec<Tally>,

    pub polls_asked: u64,
    pub polls_served: u64,
    pub polled: Option<Reading>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Feed {
    pub(super) fn new(wish: Wish, timeout: Option<Duration>) -> Self {
        let state = State { backlog: VecDeque::with_capacity(BACKLOG), ..State::default() };
        Self { wish, timeout, state: Mutex::new(state), changed: Condvar::new(), sampler: Mutex::new(None) }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(super) fn sampler(&self) -> MutexGuard<'_, Option<Sampler>> {
        lock(&self.sampler)
    }

    /// The sampler, unless it is in a call, which may never return.
    pub(super) fn idle_sampler(&self) -> Option<MutexGuard<'_, Option<Sampler>>> {
        self.sampler.try_lock().ok()
    }

    pub(super) fn timeout(&self, setting_up: bool) -> Duration {
        self.timeout.unwrap_or(if setting_up { SETUP_TIMEOUT } else { DEFAULT_TIMEOUT })
    }

    /// Changes the state, and wakes whoever waits on it.
    pub(super) fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    pub(super) fn publish(&self, reading: Reading) {
        self.update(|state| {
            state.tallies.iter_mut().for_each(|tally| tally.add(&reading));
            state.latest = Some(reading.clone());
            state.queue(Ok(reading));
        });
    }

    /// Tells of trouble when it begins, and again once a timeout, so that the iterator never waits without bound.
    pub(super) fn report(&self, error: &Error, is_final: bool) {
        self.update(|state| {
            let is_due = state.trouble_told.is_none_or(|told| told.elapsed() >= self.timeout(false) / 4 * 3);
            let is_waiting = matches!(state.backlog.back(), Some(Err(_)));
            if is_final || (is_due && !is_waiting) {
                state.queue(Err(error.clone()));
                state.trouble_told = Some(Instant::now());
            }
            state.tallies.iter_mut().for_each(|tally| tally.spoil(error));
            state.trouble = Some(error.clone());
            state.latest = None;
            state.closed |= is_final;
        });
    }
}

impl State {
    fn queue(&mut self, item: Result<Reading>) {
        if self.backlog.len() == BACKLOG {
            self.backlog.pop_front();
            self.skipped += 1;
        }
        self.backlog.push_back(item);
    }

    /// The newest request for a reading out of turn. It waits while the values are still blank from a start.
    pub(super) fn poll_to_serve(&self) -> Option<u64> {
        (self.polls_asked > self.polls_served && self.latest.is_some()).then_some(self.polls_asked)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.trouble.clone().map_or(Ok(()), Err)
    }
}
