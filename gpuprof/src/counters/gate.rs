//! Gives one thread a GPU to itself from a launch's entry to its exit.
//!
//! While the profiler is started, CUPTI makes a range of every kernel in the context, and ranges are paired with
//! launches by order alone. So a launch that is not profiled must keep out, or stop it first. The two ends are separate
//! callbacks, which is why this is not an `RwLock`.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::callbacks::{Lifeline, this_thread};

/// How soon a waiting thread notices that CUPTI has shut itself down.
const POLL: Duration = Duration::from_millis(100);
/// How long a lift waits for the launches that it lets go.
const CLEARING: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
struct State {
    owner: Option<usize>,
    passing: Vec<usize>,
    /// Threads that wait to own it. They go first, or a busy program would keep them out for ever.
    queued: usize,
    /// Threads that have had to wait, and have not left yet.
    held_up: Vec<usize>,
    lifted: bool,
}

#[derive(Debug)]
pub(super) struct Gate {
    state: Mutex<State>,
    changed: Condvar,
    cupti: Lifeline,
}

impl Gate {
    pub(super) fn new(cupti: Lifeline) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), cupti }
    }

    /// Lets everyone through from now on, as CUPTI's end also does. Once callbacks stop, whoever is inside never leaves.
    ///
    /// It waits for those that were held up, whose kernels would else turn up unannounced in the next profile.
    pub(super) fn lift(&self) {
        let mut state = self.lock();
        state.lifted = true;
        self.changed.notify_all();
        drop(self.changed.wait_timeout_while(state, CLEARING, |state| !state.held_up.is_empty()));
    }

    /// Enters alone, unless the gate is lifted. False if others were still inside after `timeout`.
    pub(super) fn own(&self, timeout: Duration) -> bool {
        let busy = |state: &State| state.owner.is_some() || !state.passing.is_empty();
        let mut state = self.lock();
        state.queued += 1;
        state = self.wait(state, timeout, busy);
        state.queued -= 1;
        if !state.lifted && busy(&state) {
            state.held_up.retain(|&thread| thread != this_thread());
            self.changed.notify_all();
            return false;
        }
        state.owner = Some(this_thread());
        true
    }

    /// Enters beside others who only pass. After `timeout` it enters regardless, and says whether the GPU is free of an owner.
    pub(super) fn pass(&self, timeout: Duration) -> bool {
        let mut state = self.wait(self.lock(), timeout, |state| state.owner.is_some() || state.queued > 0);
        state.passing.push(this_thread());
        state.owner.is_none()
    }

    pub(super) fn is_owned_here(&self) -> bool {
        self.lock().owner == Some(this_thread())
    }

    /// Does nothing if this thread is not inside.
    pub(super) fn leave(&self) {
        let (mut state, me) = (self.lock(), this_thread());
        state.owner.take_if(|owner| *owner == me);
        state.passing.retain(|&thread| thread != me);
        state.held_up.retain(|&thread| thread != me);
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        timeout: Duration,
        busy: fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        let began = Instant::now();
        if !state.lifted && busy(&state) {
            state.held_up.push(this_thread());
        }
        while !state.lifted && busy(&state) && began.elapsed() < timeout {
            let step = timeout.saturating_sub(began.elapsed()).min(POLL);
            state = self.changed.wait_timeout(state, step).unwrap_or_else(PoisonError::into_inner).0;
            state.lifted |= self.cupti.check().is_err();
        }
        state
    }
}
