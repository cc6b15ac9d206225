//! Starts CUPTI's recording with the process's first trace, and stops it with the last.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::thread::JoinHandle;
use std::time::Duration;

use super::collector::{Collector, Flush};
use super::cupti::activities::{self, Activities};
use super::cupti::{buffers, clock, gives_work};
use super::session::Session;
use super::{Kinds, bell, lock};
use crate::callbacks::{self, Callbacks, Domains, Event, Subscription, inside_callback};
use crate::claim::{Claim, Use};
use crate::diagnosis::{Tried, explain};
use crate::load::{self, Failure};
use crate::{Error, Result};

/// How long an exit waits for the GPU, and then for each sink to make progress.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

struct Running {
    collector: Arc<Collector>,
    thread: Option<JoinHandle<()>>,
    _claim: Claim,
}

struct Engine {
    activities: Activities,
    running: Option<Running>,
}

/// Taken before a collector's locks.
static ENGINE: Mutex<Engine> = Mutex::new(Engine { activities: Activities::new(), running: None });

fn diagnose(failure: Failure) -> Error {
    explain(Tried::Trace, failure)
}

impl Engine {
    fn start(&mut self) -> Result<Arc<Collector>> {
        let claim = Claim::take(Use::Trace).map_err(diagnose)?;
        // Nothing is listened for. Subscribing is how another tool is noticed, and how CUPTI reports its own failure.
        let subscription = Callbacks::new().subscribe_for(Tried::Trace)?;
        let cupti = load::cupti().map_err(diagnose)?;
        let collector = Arc::new(Collector::new(cupti, subscription));
        let running =
            self.running.insert(Running { collector: collector.clone(), thread: None, _claim: claim });
        clock::start(cupti).and_then(|now| activities::register(cupti, now)).map_err(diagnose)?;
        let shared = collector.clone();
        let thread = std::thread::Builder::new().name("gpuprof-trace".into()).spawn(move || shared.run());
        running.thread =
            Some(thread.map_err(|error| Error::Incomplete(format!("no thread to trace on: {error}")))?);
        Ok(collector)
    }

    fn runs(&self, collector: &Arc<Collector>) -> bool {
        self.running.as_ref().is_some_and(|running| Arc::ptr_eq(&running.collector, collector))
    }

    /// Makes CUPTI record what the traces want.
    fn select(&mut self, collector: &Arc<Collector>) -> Result<()> {
        let mut state = collector.state();
        state.check()?;
        let (all, recording) = (state.kinds(|_| true), state.kinds(|session| !session.quiet));
        state.pipeline.want(all);
        drop(state);
        let selected = self.activities.select(collector.cupti, recording).map_err(diagnose);
        collector.state().pipeline.decoder.graph_ids_are_wrong =
            self.activities.graph_ids_are_wrong(collector.cupti);
        selected
    }

    /// Takes every step, whatever fails. Traces that remain end with `why`.
    fn stop(&mut self, why: &str) -> Result<()> {
        let Some(Running { collector, thread, _claim }) = self.running.take() else { return Ok(()) };
        let _ = collector.state().check();
        collector.stop(Error::Incomplete(why.to_owned()));
        if let Some(thread) = thread {
            let _ = thread.join();
        }
        let mut state = collector.state();
        state.pipeline.want(Kinds::empty());
        let (cupti, finalized, subscription) = (collector.cupti, state.finalized, state.subscription.take());
        drop(state);
        let mut stopped = Ok(());
        if finalized {
            self.activities.finalized();
        } else {
            // A second try, so that one failure leaves nothing recording.
            let mut turn_off = || self.activities.select(cupti, Kinds::empty());
            stopped = turn_off().inspect_err(|_| drop(turn_off()));
            // What other threads launched since the last trace ended is nobody's, but its buffers must come back.
            let flush = || activities::flush(cupti, true).map(drop);
            stopped = stopped.and(flush().inspect_err(|_| drop(flush())));
            stopped = stopped.and(activities::promise_zeroed_buffers(cupti, false));
        }
        buffers::reset(None);
        stopped.map_err(diagnose).and(subscription.map_or(Ok(()), Subscription::finish))
    }
}

/// Adds a trace to those under way.
pub fn join(mut session: Session) -> Result<Arc<Collector>> {
    usable()?;
    let mut engine = lock(&ENGINE);
    // What has ended by now is the other traces' alone. If they have failed, this one begins afresh.
    let joined = engine.running.as_ref().map(|running| running.collector.clone());
    let joined = joined.filter(|collector| collector.collect(Flush::Complete).is_ok());
    let late = joined.is_some();
    let collector = match joined {
        Some(collector) => collector,
        None => {
            let _ = engine.stop("tracing failed");
            engine.start().inspect_err(|_| drop(engine.stop("tracing could not start")))?
        }
    };
    let id = session.id;
    session.begin(collector.cupti.version, clock::now(), late);
    collector.state().sessions.push(session);
    // The GPUs' descriptions are fetched before a long kernel can hold their buffer back. Inside cuInit there are none yet.
    let describe = if late || load::inside_cuda_init() { Flush::No } else { Flush::Complete };
    if let Err(error) = engine.select(&collector).and_then(|()| collector.collect(describe)) {
        drop(engine);
        let _ = leave(&collector, id);
        return Err(error);
    }
    collector.state().session(id).announce();
    // The thread's period may have changed.
    bell::ring();
    static AT_EXIT: Once = Once::new();
    // SAFETY: the function never unwinds. Registered after CUPTI has started, it runs before CUPTI's own clean-up.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    Ok(collector)
}

/// Fails where a lock or a flush could hang.
pub fn usable() -> Result<()> {
    if load::forked() {
        Err(diagnose(Failure::forked()))
    } else if inside_callback() {
        Err(Error::InvalidInput("a trace cannot be started, read or stopped from inside a callback".into()))
    } else {
        Ok(())
    }
}

/// Waits for a trace's last records.
///
/// A thread that never lets its GPU go idle would keep its buffer in use, so then recording is turned off early. Only
/// then: Kineto's authors found that doing so under running work can strand that work's records.
pub fn settle(collector: &Arc<Collector>, id: u64, timeout: Duration) -> Result<()> {
    let (launched, mut listening, mut quiet) = (Arc::<AtomicBool>::default(), None, false);
    collector.settle(timeout, || {
        let is_deaf = listening.get_or_insert_with(|| listen_for_work(launched.clone())).is_err();
        if quiet || !(is_deaf || launched.load(Ordering::Relaxed)) {
            return Ok(());
        }
        quiet = true;
        let mut engine = lock(&ENGINE);
        collector.state().session(id).quiet = true;
        if engine.runs(collector) { engine.select(collector) } else { Ok(()) }
    })
}

fn listen_for_work(launched: Arc<AtomicBool>) -> Result<Subscription> {
    let note = move |event: &Event<'_>| {
        if matches!(event, Event::Driver(call) if gives_work(call.function())) {
            launched.store(true, Ordering::Relaxed);
        }
    };
    Callbacks::new().on(Domains::DRIVER, note).subscribe()
}

/// Takes a trace out of those under way.
pub fn leave(collector: &Arc<Collector>, id: u64) -> (Session, Result<()>) {
    let mut engine = lock(&ENGINE);
    let mut state = collector.state();
    let open = state.open_scopes();
    state.session(id).add(&open, clock::now());
    let session = state.sessions.extract_if(.., |session| session.id == id).next();
    let others_go_on = !state.sessions.is_empty() && state.check().is_ok();
    drop(state);
    let left = match (engine.runs(collector), others_go_on) {
        (true, true) => engine.select(collector),
        (true, false) => engine.stop("the trace has ended"),
        (false, _) => Ok(()),
    };
    (session.expect("it was there a moment ago"), left)
}

/// Completes the files of traces that are still running, and keeps the collector out of CUPTI while that is torn down.
extern "C" fn at_exit() {
    if usable().is_err() {
        return;
    }
    let _ = callbacks::catch(|| {
        let mut engine = lock(&ENGINE);
        let Some(collector) = engine.running.as_ref().map(|running| running.collector.clone()) else {
            return;
        };
        let _ = collector.settle(EXIT_TIMEOUT, || Ok(()));
        let open = collector.state().open_scopes();
        let _ = engine.stop("the process is exiting");
        for session in &mut collector.state().sessions {
            session.add(&open, clock::now());
            let _ = session.close_sinks(true, EXIT_TIMEOUT);
        }
    });
}

/// Takes CUPTI out of the process, so that CUDA calls cost what they did before the first trace.
///
/// Without this, a program with many short kernels can stay slower after profiling. Profiling can start again
/// afterwards, though before CUDA 12.6 that can crash a program that uses graphs.
///
/// # Safety
///
/// All GPU work must have ended, and no other thread may be in a CUDA or CUPTI call until this returns.
///
/// # Errors
///
/// [`Error::Conflict`] while a trace, a subscription or a counter profile is live.
#[doc(alias = "cuptiFinalize")]
pub unsafe fn detach() -> Result<()> {
    usable()?;
    let cupti = load::cupti().map_err(diagnose)?;
    let mut engine = lock(&ENGINE);
    // SAFETY: the caller's promise. The last trace flushed when it stopped.
    unsafe { callbacks::finalize(cupti) }.map_err(diagnose)?;
    engine.activities.finalized();
    Ok(())
}
