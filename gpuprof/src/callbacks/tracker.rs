//! Knows when a context can be synchronised without breaking a stream capture.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cupti_sys::*;

use super::{ApiCall, Callbacks, Context, Domains, Event, Resource, Site, Stream, functions};
use crate::load::Cupti;

/// How long a capture or a context's destruction is held back for a [`Quiet`].
const PATIENCE: Duration = Duration::from_secs(5);

/// How the names start of the calls that end a capture, and of those that begin one. Each release has its own set, and
/// all have the stream as their first parameter.
const END: &str = "cuStreamEndCapture";
const BEGIN: [&str; 2] = ["cuStreamBeginCapture", "cuStreamBeginRecapture"];

pub(crate) fn this_thread() -> usize {
    // SAFETY: it has no preconditions. Unlike `thread::current`, it works while a thread is exiting.
    unsafe { libc::pthread_self() as usize }
}

#[derive(Clone, Copy, Debug)]
struct Capture {
    context: Option<Context>,
    stream: Stream,
    thread: usize,
    /// It began before the tracker did, so its first stream is unknown, and the next end of a capture counts as its own.
    found: bool,
}

impl Capture {
    fn here(context: Option<Context>, stream: Stream) -> Self {
        Self { context, stream, thread: this_thread(), found: false }
    }

    fn is(&self, other: &Self) -> bool {
        self.stream == other.stream && (self.stream != Stream::PER_THREAD || self.thread == other.thread)
    }
}

#[derive(Debug, Default)]
struct State {
    captures: Vec<Capture>,
    quiet: usize,
}

/// It knows what has happened since its callbacks were subscribed.
#[derive(Debug, Default)]
pub(crate) struct Tracker {
    state: Mutex<State>,
    changed: Condvar,
}

impl Tracker {
    /// The callbacks that feed this tracker. `before_capture` runs when a capture counts as under way, but has not begun.
    pub(crate) fn callbacks(
        self: &Arc<Self>,
        cupti: &Cupti,
        before_capture: impl Fn() + Clone + Send + Sync + 'static,
    ) -> Callbacks {
        let mut callbacks = Callbacks::new();
        // Ends are enabled first, or a capture could be seen to begin and never to end.
        for prefix in [END].into_iter().chain(BEGIN) {
            for function in functions::all(cupti).iter().filter(|function| function.name.starts_with(prefix))
            {
                let (tracker, per_thread) = (self.clone(), function.name.ends_with("_ptsz"));
                let before_capture = before_capture.clone();
                callbacks = callbacks.on_driver_calls([function.call.1], move |call| {
                    tracker.on_capture_call(call, prefix == END, per_thread);
                    if prefix != END && call.site() == Site::Enter {
                        before_capture();
                    }
                });
            }
        }
        let tracker = self.clone();
        callbacks.on(Domains::RESOURCE, move |event| {
            if let Event::Resource(resource) = event {
                tracker.on_resource(*resource);
            }
        })
    }

    /// Notes that `stream` was seen to be capturing.
    pub(crate) fn found_capture(&self, context: Context, stream: Stream) {
        let mut state = self.lock();
        if state.captures.is_empty() {
            state.captures.push(Capture { found: true, ..Capture::here(Some(context), stream) });
        }
    }

    /// Waits up to `timeout` for the captures under way to end.
    pub(crate) fn quiet(self: &Arc<Self>, timeout: Duration) -> Option<Quiet> {
        let mut state = self.wait(self.lock(), timeout, |state| !state.captures.is_empty());
        state.captures.is_empty().then(|| {
            state.quiet += 1;
            Quiet(self.clone())
        })
    }

    fn on_capture_call(&self, call: &ApiCall<'_>, ends: bool, per_thread: bool) {
        // SAFETY: the parameters of each of these calls start with the stream.
        let Some(&stream) = (unsafe { call.raw_params().cast::<CUstream>().as_ref() }) else { return };
        let capture = Capture::here(call.context(), Stream::new(stream, per_thread));
        let mut state = self.lock();
        match (ends, call.site(), call.status().map(|status| cudaError_enum(status as u32))) {
            (false, Site::Enter, _) => {
                state.captures.push(capture);
                drop(self.wait(state, PATIENCE, |state| state.quiet > 0));
                return;
            }
            (false, _, Some(CUDA_SUCCESS))
            | (true, Site::Enter, _)
            | (true, _, Some(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD | CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)) =>
            {
                return;
            }
            _ => {}
        }
        let own = state.captures.iter().rposition(|other| other.is(&capture));
        if let Some(at) = own.or_else(|| state.captures.iter().position(|other| ends && other.found)) {
            state.captures.remove(at);
        }
        self.changed.notify_all();
    }

    fn on_resource(&self, resource: Resource) {
        match resource {
            Resource::StreamDestroying(_, stream) => {
                self.lock().captures.retain(|capture| capture.stream != stream);
                self.changed.notify_all();
            }
            Resource::ContextDestroying(context) => {
                let mut state = self.lock();
                state.captures.retain(|capture| capture.context != Some(context));
                self.changed.notify_all();
                drop(self.wait(state, PATIENCE, |state| state.quiet > 0));
            }
            _ => {}
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        timeout: Duration,
        busy: fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed
            .wait_timeout_while(state, timeout, |state| busy(state))
            .unwrap_or_else(PoisonError::into_inner)
            .0
    }
}

/// A time with no stream capture. While it lives, a thread that begins a capture or destroys a context waits for it,
/// though not for more than five seconds.
#[derive(Debug)]
pub(crate) struct Quiet(Arc<Tracker>);

impl Drop for Quiet {
    fn drop(&mut self) {
        self.0.lock().quiet -= 1;
        self.0.changed.notify_all();
    }
}
