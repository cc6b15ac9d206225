//! A running watch.

use std::time::{Duration, Instant};

use super::feed::State;
use super::lease::Lease;
use super::route::Target;
use super::tap::Sampler;
use super::{Reading, Region, Route, Watch, threads};
use crate::Result;
use crate::claim::Claim;

/// A running watch. A thread of gpuprof's takes its readings, until it is dropped.
///
/// As an iterator it blocks until the next reading. While the engine is gone or frozen it gives an error once a
/// [timeout](Watch::timeout), and it reconnects by itself. It ends only after the driver has refused the values, with
/// [`PermissionDenied`](crate::Error::PermissionDenied) or [`Conflict`](crate::Error::Conflict).
///
/// Dropping it never waits for a running engine. In a forked child it gives only an error, and leaves the parent's
/// watch alone.
#[derive(Debug)]
#[must_use = "the watch stops when this is dropped"]
pub struct Watcher {
    pub(super) lease: Lease,
    pub(super) freshness: Duration,
    route: Route,
    last_timeout: Option<Instant>,
    /// The iterator has told that this is a forked child, and has nothing more.
    is_spent: bool,
    _claim: Option<Claim>,
}

impl Watcher {
    pub(super) fn new(lease: Lease, watch: &Watch, claim: Option<Claim>) -> Self {
        let route = lease.thread.target.route();
        Self {
            lease,
            freshness: watch.freshness(),
            route,
            last_timeout: None,
            is_spent: false,
            _claim: claim,
        }
    }

    /// The route that it took.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The newest reading, without waiting. `None` while there is none that is fresh, as at the start.
    ///
    /// It is an error while the engine is gone or frozen.
    pub fn latest(&self) -> Result<Option<Reading>> {
        // Trouble comes first: after the watch has ended, its thread is gone, and so makes no progress.
        self.lease.state()?.check()?;
        self.lease.check_progress()?;
        Ok(self.fresh(&*self.lease.state()?).cloned())
    }

    /// Asks for the values that hold now, as a `/metrics` page would at each scrape.
    ///
    /// Unlike [`latest`](Self::latest), it waits for the first values, and proves that the engine answers.
    ///
    /// It calls an embedded engine directly, so the timeout does not cover a driver that hangs under that engine.
    pub fn poll(&self) -> Result<Reading> {
        self.wait_for_values()?;
        let (feed, thread) = (&self.lease.feed, &self.lease.thread);
        // No other process can stall these routes, and a trip to the worker would cost as much as the read.
        if !matches!(thread.target, Target::Engine(_))
            && let Some(reading) = feed.idle_sampler().and_then(|mut idle| idle.as_mut().map(Sampler::read))
        {
            return reading.map_err(|fault| thread.target.explain(fault));
        }
        let mut ticket = 0;
        feed.update(|state| {
            state.polls_asked += 1;
            ticket = state.polls_asked;
        });
        thread.wake();
        let served = |state: &State| state.polled.clone().filter(|_| state.polls_served >= ticket);
        self.lease.wait(None, |state| state.check().map(|()| served(state)).transpose())?
    }

    /// Runs `work`, and gives each field's mean over it. See [`Region::finish`].
    ///
    /// `work` always runs, and its output always comes back.
    pub fn average<T>(&self, work: impl FnOnce() -> T) -> (T, Result<Reading>) {
        let region = self.region();
        (work(), region.and_then(Region::finish))
    }

    /// Starts a region to average over. It first waits until the watch has values.
    pub fn region(&self) -> Result<Region<'_>> {
        Region::start(self, false)
    }

    /// Runs `work`, and gives every reading that overlaps it, as for a trace's counter tracks.
    ///
    /// It waits for the interval in which `work` ends. `work` always runs, and its output always comes back.
    pub fn record<T>(&self, work: impl FnOnce() -> T) -> (T, Result<Vec<Reading>>) {
        let region = Region::start(self, true);
        (work(), region.and_then(Region::into_readings))
    }

    /// How many items the iterator has lost because it was not read. It keeps the newest 16.
    pub fn skipped(&self) -> u64 {
        self.lease.state().map_or(0, |state| state.skipped)
    }

    /// Stops the watch, and waits until nothing of it is left in the engine, and an embedded engine has stopped.
    pub fn finish(self) -> Result<()> {
        self.lease.finish()
    }

    pub(super) fn wait_for_values(&self) -> Result<()> {
        self.lease.wait(None, |state| state.check().map(|()| self.fresh(state).map(drop)).transpose())?
    }

    fn fresh<'a>(&self, state: &'a State) -> Option<&'a Reading> {
        state.latest.as_ref().filter(|reading| reading.0.instant.elapsed() <= self.freshness)
    }
}

impl Iterator for Watcher {
    type Item = Result<Reading>;

    fn next(&mut self) -> Option<Result<Reading>> {
        if self.is_spent {
            return None;
        }
        let next = |state: &mut State| state.backlog.pop_front().map(Some).or(state.closed.then_some(None));
        self.lease.wait(self.last_timeout, next).unwrap_or_else(|error| {
            (self.last_timeout, self.is_spent) = (Some(Instant::now()), threads::forked());
            Some(Err(error))
        })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // An embedded engine gives up the counters within milliseconds, and the caller may want them next.
        if self.route == Route::Embedded && !threads::forked() {
            self.lease.close();
            let feed = &self.lease.feed;
            let holding = |state: &mut State| state.released.is_none() && !state.forgotten;
            drop(feed.changed.wait_timeout_while(feed.state(), Duration::from_secs(1), holding));
        }
    }
}
