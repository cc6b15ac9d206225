//! A trace under way.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::collector::{Collector, Flush};
use super::cupti::clock;
use super::session::Session;
use super::{Summary, Trace, engine};
use crate::callbacks::inside_callback;
use crate::watch::Reading;
use crate::{Result, load};

/// How long the end of a trace waits for a sink that takes nothing.
const SINK_PATIENCE: Duration = Duration::from_secs(30);

/// A trace under way. Any thread may use it.
///
/// Dropping it ends the trace and completes its files, but hides errors. If the process exits first, the files are
/// completed and marked as cut short.
#[must_use = "dropping a recording ends it"]
pub struct Recording {
    collector: Arc<Collector>,
    id: u64,
    timeout: Duration,
    ended: bool,
}

impl Recording {
    pub(super) fn start(session: Session, timeout: Duration) -> Result<Self> {
        let id = session.id;
        Ok(Self { collector: engine::join(session)?, id, timeout, ended: false })
    }

    /// The summary so far. It does not wait for the GPU, so it lacks work that shares a buffer with unfinished work.
    ///
    /// # Errors
    ///
    /// The diagnosed failure, if CUPTI has failed. Also from inside a callback, and in a forked child.
    pub fn summary(&self) -> Result<Summary> {
        engine::usable()?;
        self.collector.collect(Flush::Complete)?;
        Ok(self.collector.state().session(self.id).summary(clock::now()))
    }

    /// Waits for the GPU work launched so far, and returns the records in memory, which stay there. With
    /// [`look_back`](super::Tracer::look_back), these and their summary are of the window that ended at this call.
    ///
    /// # Errors
    ///
    /// Those of [`summary`](Self::summary).
    pub fn snapshot(&self) -> Result<Trace> {
        let now = self.settle()?;
        let mut state = self.collector.state();
        let open = state.open_scopes();
        let (info, batches, summary) = state.session(self.id).snapshot(now, &open);
        drop(state);
        Ok(Trace::new(info, batches, summary))
    }

    /// Waits for the GPU work launched so far, and takes the records and the summary, which then start afresh. It is far
    /// cheaper than a new trace. Sinks are not affected.
    ///
    /// # Errors
    ///
    /// Those of [`summary`](Self::summary).
    pub fn take(&self) -> Result<Trace> {
        let now = self.settle()?;
        Ok(self.collector.state().session(self.id).take(now))
    }

    /// As [`Trace::add_reading`], for a trace that is streamed or looks back.
    ///
    /// # Errors
    ///
    /// Those of [`summary`](Self::summary).
    pub fn add_reading(&self, reading: &Reading) -> Result<()> {
        engine::usable()?;
        // The GPUs are described in CUPTI's first buffer, which other threads' work may have held back.
        if self.collector.state().pipeline.decoder.gpus.is_empty() {
            self.settle()?;
        }
        self.collector.state().check()?;
        self.collector.state().session(self.id).add_reading(reading, clock::now());
        Ok(())
    }

    fn settle(&self) -> Result<u64> {
        engine::usable()?;
        let now = clock::now();
        self.collector.settle(self.timeout, || Ok(()))?;
        Ok(now)
    }

    /// Waits for the GPU work launched so far, ends the trace, and waits for its sinks.
    ///
    /// It makes no CUDA call, so it cannot disturb a stream capture. Work that outlasts the
    /// [timeout](super::Tracer::timeout) is counted in [`Losses::unfinished`](super::Losses::unfinished).
    ///
    /// # Errors
    ///
    /// Those of [`summary`](Self::summary), and a sink's error or panic. A sink that takes nothing for 30 seconds is
    /// [`Error::Timeout`](crate::Error::Timeout). If CUPTI failed, the files hold what came before, marked as cut short.
    pub fn finish(mut self) -> Result<Trace> {
        engine::usable()?;
        self.end(false)
    }

    fn end(&mut self, cut_short: bool) -> Result<Trace> {
        self.ended = true;
        let now = clock::now();
        let settled = engine::settle(&self.collector, self.id, self.timeout);
        let (mut session, left) = engine::leave(&self.collector, self.id);
        let closed = session.close_sinks(cut_short || settled.is_err(), SINK_PATIENCE);
        settled.and(left).and(closed).map(|()| session.take(now))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.ended {
            return;
        }
        if load::forked() {
            // The parent's threads are gone, with whatever locks they held, and its files are not ours to touch.
            std::mem::forget(self.collector.clone());
        } else if inside_callback() {
            // No flush is allowed here. Should the thread not start, the trace runs on until the process exits.
            let (collector, id, timeout) = (self.collector.clone(), self.id, self.timeout);
            let end = move || drop(Self { collector, id, timeout, ended: false });
            let _ = std::thread::Builder::new().name("gpuprof-end".into()).spawn(end);
        } else {
            let _ = self.end(std::thread::panicking());
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").field("id", &self.id).finish_non_exhaustive()
    }
}
