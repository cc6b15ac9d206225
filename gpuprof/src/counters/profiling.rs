//! The life of a per-kernel profile, from its start to its end.

use std::fmt;
use std::sync::{Arc, mpsc};

use super::fault::Fault;
use super::gpu::{self, Live};
use super::session::{Session, Sink};
use super::{Catalog, Counters, Profile, exit};
use crate::callbacks::{self, Event, Resource, Subscription};
use crate::claim::{Claim, Use};
use crate::context::{self, Primary};
use crate::diagnosis::Tried;
use crate::load::{self, Cuda, Cupti, Failure};
use crate::{Domains, Error, Result};

/// Counters being collected. Dropping it ends that, and discards whatever was not streamed.
#[must_use = "dropping it ends the profile"]
pub struct Profiling(Option<Arc<Running>>);

/// The fields drop in this order, so the next profile can start only when this one has let go of everything.
struct Running {
    session: Arc<Session>,
    subscription: Subscription,
    _claim: Claim,
}

/// What is done at the start where the program has no context yet.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WithoutContext {
    /// Make one for a moment, so that the caller learns of a refusal now.
    Borrow,
    /// Check the metrics' names, and leave the rest to the first launch.
    Wait,
}

/// The libraries, and this process's sole right to the counters.
pub(super) fn prepare(counters: &Counters) -> Result<(&'static Cuda, &'static Cupti, Claim), Fault> {
    if counters.request == Default::default() {
        return Err(Error::InvalidInput("no metric was named".into()).into());
    }
    let (cupti, cuda) = (load::cupti()?, load::cuda()?);
    gpu::require_range_profiler(cupti)?;
    Ok((cuda, cupti, Claim::take(Use::Counters)?))
}

impl Profiling {
    pub(super) fn start(
        counters: Counters,
        sink: Option<Sink>,
        without_context: WithoutContext,
    ) -> Result<Self> {
        let (cuda, cupti, claim) = prepare(&counters).map_err(explain)?;
        let Counters { request, filter, timeout } = counters;
        let session = Arc::new(Session::new(cuda, cupti, request.clone(), filter, timeout, sink));
        let (launches, resources, captures) = (session.clone(), session.clone(), session.clone());
        let callbacks = session.tracker.callbacks(cupti, move || captures.before_capture());
        let callbacks = callbacks.around_launches(move |call| launches.on_launch(call)).on(
            Domains::RESOURCE,
            move |event| {
                if let Event::Resource(Resource::ContextDestroying(context)) = event {
                    resources.on_destroy(*context);
                }
            },
        );
        let subscription = callbacks.subscribe_for(Tried::Counters)?;
        exit::cover(&session);
        let profiling =
            Self(Some(Arc::new(Running { session: session.clone(), subscription, _claim: claim })));
        if load::inside_cuda_init() {
            return Ok(profiling);
        }

        let probe = || -> Result<(), Fault> {
            if let Some(current) = context::current(cuda)? {
                // SAFETY: a program does not destroy a context that one of its threads is using.
                return callbacks::muted(|| session.probe(unsafe { Live::new(cupti, current) }, true));
            }
            let borrow =
                || (without_context == WithoutContext::Borrow).then(|| Primary::retain(cuda, 0).ok()?)?;
            let Some(primary) = Primary::active(cuda)?.into_iter().next().or_else(borrow) else {
                // A chip that is newer than CUPTI has no catalog until a context can tell its counters.
                let catalog = Catalog::open(cupti, &gpu::chip(cupti, 0)?, None).ok();
                return catalog.map_or(Ok(()), |catalog| request.metrics(&catalog).map(drop));
            };
            // SAFETY: `primary` keeps the context alive.
            callbacks::muted(|| unsafe {
                context::within(cuda, primary.context, || {
                    session.probe(Live::new(cupti, primary.context), false)
                })
            })?
        };
        match probe() {
            Ok(()) => Ok(profiling),
            Err(fault) => {
                drop(profiling);
                Err(explain(fault))
            }
        }
    }

    /// Waits for the launches so far, and returns those since the last call. The profile goes on, and its
    /// [cap](Counters::limit) counts afresh. When results are streamed, it delivers them and returns only the skipped.
    ///
    /// # Errors
    ///
    /// Those of [`finish`](Self::finish).
    pub fn take(&self) -> Result<Profile> {
        drain(self.0.clone(), false)
    }

    /// Waits for the launches so far, gives the counters back, and returns what [`take`](Self::take) has not.
    ///
    /// # Errors
    ///
    /// The first failure inside a callback, such as [`Error::PermissionDenied`], [`Error::Conflict`] or
    /// [`Error::UnknownMetric`]; no launch was profiled after it. [`Error::Timeout`] if a kernel or a stream capture does
    /// not end; the counters are then given back when it does.
    pub fn finish(mut self) -> Result<Profile> {
        drain(self.0.take(), true)
    }
}

fn explain(fault: Fault) -> Error {
    fault.explain(Tried::Counters)
}

fn drain(running: Option<Arc<Running>>, close: bool) -> Result<Profile> {
    drain_undiagnosed(running, close).map_err(explain)
}

/// The work is done on a thread of its own, because a decode waits for the GPU with no bound.
fn drain_undiagnosed(running: Option<Arc<Running>>, close: bool) -> Result<Profile, Fault> {
    let Some(running) = running else { return Ok(Profile::default()) };
    if load::forked() {
        std::mem::forget(running);
        return Err(Failure::forked().into());
    }
    let (session, timeout) = (running.session.clone(), running.session.timeout);
    let (sender, receiver) = mpsc::channel();
    let worker = std::thread::Builder::new().name("gpuprof-counters".into()).spawn(move || {
        let Running { session, subscription, .. } = &*running;
        session.drain(close, || subscription.has_failed());
        let alive = subscription.check();
        let ended = Arc::into_inner(running).map_or(Ok(()), |running| running.subscription.finish());
        let _ = sender.send((alive, ended));
    });
    let worker = worker
        .map_err(|error| Fault::incomplete(format!("no thread to collect the counters on: {error}")))?;
    if callbacks::inside_callback() {
        return Err(Error::InvalidInput("counters cannot be waited for from inside a callback".into()).into());
    }
    let what = "waiting for the GPU's kernels and stream captures to end".to_owned();
    let (alive, ended) =
        receiver.recv_timeout(timeout).map_err(|_| Error::Timeout { what, after: timeout })?;
    let _ = worker.join();
    alive?;
    // Here and not in the worker, so that a wait that timed out leaves the kernels for the next one.
    let profile = session.take()?;
    Ok(ended.map(|()| profile)?)
}

impl Drop for Profiling {
    fn drop(&mut self) {
        let _ = drain_undiagnosed(self.0.take(), true);
    }
}

impl fmt::Debug for Profiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiling").finish_non_exhaustive()
    }
}
