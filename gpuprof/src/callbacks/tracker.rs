//! Knows when a context can be synchronised without breaking a stream capture.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cupti_sys::*;

use super::{ApiCall, Callbacks, Context, Domains, Event, Resource, Site, Stream};

/// How long a capture or a context's destruction is held back for a [`Quiet`].
const PATIENCE: Duration = Duration::from_secs(5);

/// Each with whether it takes null for the per-thread stream. All have the stream as their first parameter.
const BEGIN: [(CUpti_driver_api_trace_cbid, bool); 6] = [
    (CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture, false),
    (CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_ptsz, true),
    (CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, false),
    (CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2_ptsz, true),
    (CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCaptureToGraph, false),
    (CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCaptureToGraph_ptsz, true),
];
const END: [(CUpti_driver_api_trace_cbid, bool); 2] = [
    (CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, false),
    (CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture_ptsz, true),
];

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
    /// Adds the callbacks that feed this tracker.
    pub(crate) fn attach(self: &Arc<Self>, cupti_version: u32, callbacks: Callbacks) -> Callbacks {
        // cuStreamBeginCaptureToGraph came with 12.3, and older releases refuse its ids.
        let begin = &BEGIN[..if cupti_version < 21 { 4 } else { 6 }];
        let ids: Vec<_> = begin.iter().chain(&END).map(|&(id, _)| id).collect();
        let (calls, resources) = (self.clone(), self.clone());
        callbacks.on_driver_calls(&ids, move |call| calls.on_capture_call(call)).on(
            Domains::RESOURCE,
            move |event| {
                if let Event::Resource(resource) = event {
                    resources.on_resource(*resource);
                }
            },
        )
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

    fn on_capture_call(&self, call: &ApiCall<'_>) {
        let Some(&(id, per_thread)) = BEGIN.iter().chain(&END).find(|(id, _)| id.0 == call.id) else {
            return;
        };
        // SAFETY: the parameters of each of these calls start with the stream.
        let Some(&stream) = (unsafe { call.raw_params().cast::<CUstream>().as_ref() }) else { return };
        let capture = Capture::here(call.context(), Stream::new(stream, per_thread));
        let ends = END.iter().any(|&(end, _)| end == id);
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
