//! A client's hold on a worker, and its bounded waits.

use std::sync::{Arc, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use dcgm_sys::DCGM_ST_TIMEOUT;

use super::feed::{Feed, State, Wish};
use super::route::Target;
use super::tap::Fault;
use super::threads::{self, Thread};
use crate::load::{self, Failure, Library, Reason};
use crate::{Error, Result};

/// How often an engine is checked during a set-up, and how long it has to show life. Together they are the timeout.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_FOR: Duration = Duration::from_secs(3);

/// A wish that a worker keeps true until this is dropped.
#[derive(Debug)]
pub(super) struct Lease {
    pub feed: Arc<Feed>,
    pub thread: Arc<Thread>,
    /// The error for a stuck worker, diagnosed once.
    silence: OnceLock<Error>,
}

impl Lease {
    pub(super) fn start(target: &Target, wish: Wish, timeout: Option<Duration>) -> Result<Self, Fault> {
        check_process(target)?;
        // Loading may be slow, as from a network disk, and is no silence of the engine's.
        if *target != Target::Nvml {
            load::dcgm()?;
        }
        let feed = Arc::new(Feed::new(wish, timeout));
        // A route inside this process starts with the driver's set-up.
        feed.state().setting_up = !matches!(target, Target::Engine(_));
        let lease = Self { thread: threads::enlist(target, feed.clone())?, feed, silence: OnceLock::new() };
        lease.wait(Some(Instant::now()), |state| state.started.take())??;
        Ok(lease)
    }

    /// The only way from a client to the state, since a forked child must not lock it.
    pub(super) fn state(&self) -> Result<MutexGuard<'_, State>> {
        check_process(&self.thread.target).map(|()| self.feed.state())
    }

    /// Waits until `ready` gives something, or the worker has been stuck for the timeout, counted from `since` at most.
    pub(super) fn wait<T>(
        &self,
        since: Option<Instant>,
        mut ready: impl FnMut(&mut State) -> Option<T>,
    ) -> Result<T> {
        let mut state = self.state()?;
        loop {
            if let Some(outcome) = ready(&mut state) {
                return Ok(outcome);
            }
            let left = match self.time_left(&state, since) {
                Ok(left) => left,
                Err(timeout) => {
                    drop(state);
                    return Err(self.silence(timeout));
                }
            };
            let waited;
            (state, waited) = (self.feed.changed.wait_timeout(state, left.min(CHECK_EVERY)))
                .unwrap_or_else(PoisonError::into_inner);
            // The long timeout of a set-up is for an engine that is at work on it.
            let is_lenient = self.feed.timeout(state.setting_up) > self.feed.timeout(false);
            if let Target::Engine(address) = &self.thread.target
                && waited.timed_out()
                && is_lenient
            {
                drop(state);
                if address.is_frozen(CHECK_FOR) {
                    return Err(self.silence(CHECK_EVERY + CHECK_FOR));
                }
                state = self.feed.state();
            }
        }
    }

    /// Fails if the worker has been stuck for the timeout.
    pub(super) fn check_progress(&self) -> Result<()> {
        let left = self.time_left(&*self.state()?, None);
        left.map(drop).map_err(|timeout| self.silence(timeout))
    }

    /// How much longer the worker may be stuck, or the timeout that has passed.
    fn time_left(&self, state: &State, since: Option<Instant>) -> Result<Duration, Duration> {
        let timeout = self.feed.timeout(state.setting_up);
        let progress = self.thread.last_progress();
        timeout.checked_sub(since.map_or(progress, |since| since.max(progress)).elapsed()).ok_or(timeout)
    }

    fn silence(&self, timeout: Duration) -> Error {
        let target = &self.thread.target;
        let explain = || match target {
            Target::Engine(_) => {
                target.explain(Failure::new(Library::Dcgm, "wait", Reason::Status(DCGM_ST_TIMEOUT.0)).into())
            }
            _ => Error::Timeout { what: format!("an answer from {}", target.route()), after: timeout },
        };
        self.silence.get_or_init(explain).clone()
    }

    /// Asks the worker to undo the wish. In a forked child, the wish is the parent's to undo.
    pub(super) fn close(&self) {
        if !threads::forked() {
            self.feed.update(|state| state.closed = true);
            self.thread.wake();
        }
    }

    /// Undoes the wish, and waits until that is done.
    pub(super) fn finish(&self) -> Result<()> {
        self.close();
        let released = self.wait(None, |state| state.forgotten.then(|| state.released.take()))?;
        released.unwrap_or(Ok(())).map_err(|fault| self.thread.target.explain(fault))
    }
}

fn check_process(target: &Target) -> Result<()> {
    if !threads::forked() {
        return Ok(());
    }
    let library = if *target == Target::Nvml { Library::Nvml } else { Library::Dcgm };
    Err(target.explain(Failure { library, ..Failure::forked() }.into()))
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.close();
    }
}
