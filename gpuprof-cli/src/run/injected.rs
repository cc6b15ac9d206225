//! The part that runs inside the profiled program.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, Once, PoisonError};
use std::time::{Duration, SystemTime};

use gpuprof::callbacks::{Event, Resource, Subscription};
use gpuprof::counters::{Profile, Profiling};
use gpuprof::inject::during_cuda_init;
use gpuprof::trace::{Kinds, Recording};
use gpuprof::{Callbacks, Domains, Error, Result, Tracer};

use super::spool::{Note, Writer};
use super::{Rank, SETTINGS, Settings, say, supervise};

/// How often results go to the spool, and so about how much a crash loses.
const PERIOD: Duration = Duration::from_millis(100);

/// How long an exit waits for counters, which the library's own exit handler has just collected if it could.
const COUNTERS_AT_EXIT: Duration = Duration::from_secs(2);

/// The thread that opens and closes the window.
struct Controller {
    /// Dropping it tells the thread that the program is exiting.
    exiting: Sender<()>,
    /// It is disconnected when the thread is done.
    done: Receiver<()>,
    patience: Duration,
}

static CONTROLLER: Mutex<Option<Controller>> = Mutex::new(None);
/// A forked child inherits the exit handler, but not the thread.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The driver calls this from `cuInit`. Whatever goes wrong, the program runs on.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    // New threads inherit the mask, so none of gpuprof's can take a signal that was meant for the program.
    let _ = std::panic::catch_unwind(|| supervise::with_signals_blocked(|| begin().unwrap_or_else(complain)));
    1
}

fn complain(error: Error) {
    say(format_args!("gpuprof: process {} is not profiled: {error}", std::process::id()));
}

fn begin() -> Result<()> {
    let settings = std::env::var(SETTINGS).ok().and_then(|text| serde_json::from_str::<Settings>(&text).ok());
    let settings = settings.ok_or_else(|| Error::InvalidInput(format!("{SETTINGS} did not reach it")))?;
    if OWNER.swap(std::process::id(), Ordering::SeqCst) != 0 {
        return Ok(());
    }
    let rank = Rank::of_this_process();
    let session = Session { spool: Writer::create(settings.spool.as_ref(), rank)?, rank, settings };
    // An open window starts before `cuInit` returns, so that it misses nothing.
    let is_open = SystemTime::now() >= session.settings.from;
    // SAFETY: the driver has called `InitializeInjection`.
    let started = is_open.then(|| unsafe { during_cuda_init(|| session.start()) });
    // A trace bounds its own wait for the GPU, and may have much left to write.
    let patience =
        if session.settings.counters.metrics.is_empty() { Duration::MAX } else { COUNTERS_AT_EXIT };
    let ((exiting, exit), (working, done)) = (mpsc::channel(), mpsc::channel());
    let control = move || {
        if let Err(error) = session.control(started, &exit) {
            let _ = session.spool.note(&Note::Failed);
            complain(error);
        }
        drop(working);
    };
    let thread = std::thread::Builder::new().name("gpuprof-run".into()).spawn(control);
    thread.map_err(|error| Error::Incomplete(format!("no thread: {error}")))?;
    *CONTROLLER.lock().unwrap_or_else(PoisonError::into_inner) = Some(Controller { exiting, done, patience });
    finish_at_exit();
    Ok(())
}

/// Handlers run newest first, so this must follow each start: CUPTI and the library register theirs in it.
fn finish_at_exit() {
    extern "C" fn finish() {
        if OWNER.load(Ordering::SeqCst) == std::process::id()
            && let Some(controller) = CONTROLLER.lock().unwrap_or_else(PoisonError::into_inner).take()
        {
            drop(controller.exiting);
            let _ = controller.done.recv_timeout(controller.patience);
        }
    }
    // SAFETY: the function does not unwind, and the driver never unloads an injected library.
    unsafe { libc::atexit(finish) };
}

/// The driver and the runtime register their own exit handlers after the injection, and before the first context.
fn finish_before_the_driver() -> Result<Subscription> {
    let once = Once::new();
    let on_resource = move |event: &Event<'_>| {
        if let Event::Resource(Resource::ContextCreated(_)) = event {
            once.call_once(finish_at_exit);
        }
    };
    Callbacks::new().on(Domains::RESOURCE, on_resource).subscribe()
}

enum Profiler {
    Trace(Recording, Subscription),
    Counters(Profiling),
}

struct Session {
    settings: Settings,
    rank: Option<Rank>,
    spool: Writer,
}

impl Session {
    /// `None` if the window has closed already.
    fn start(&self) -> Result<Option<Profiler>> {
        if self.time_left().is_zero() {
            return Ok(None);
        }
        let profiler = match self.settings.counters.counters() {
            // A late start too skips the trial on a context, which would be the program's to create.
            // SAFETY: the driver has called `InitializeInjection`.
            Some(counters) => Profiler::Counters(unsafe { during_cuda_init(|| counters.start()) }?),
            None => Profiler::Trace(self.tracer().start()?, finish_before_the_driver()?),
        };
        self.spool.note(&Note::Started).map(|()| Some(profiler))
    }

    fn tracer(&self) -> Tracer {
        let kinds = if self.settings.saves { Kinds::all() } else { Kinds::GPU | Kinds::NVTX };
        let tracer = Tracer::new().kinds(kinds).flush_every(PERIOD).stream_to(self.spool.journal());
        match self.rank {
            Some(rank) => tracer.rank(rank.number),
            None => tracer,
        }
    }

    fn control(&self, started: Option<Result<Option<Profiler>>>, exit: &Receiver<()>) -> Result<()> {
        let runs_for = |time| exit.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        let profiler = match started {
            Some(started) => started?,
            None if runs_for(time_until(self.settings.from)) => self.start().inspect(|_| finish_at_exit())?,
            None => None,
        };
        match profiler {
            None => {}
            Some(Profiler::Trace(recording, _subscription)) => {
                runs_for(self.time_left());
                recording.finish()?;
            }
            Some(Profiler::Counters(profiling)) => {
                while runs_for(PERIOD.min(self.time_left())) && !self.time_left().is_zero() {
                    match profiling.take() {
                        // A long kernel or capture only delays the results.
                        Err(Error::Timeout { .. }) => {}
                        taken => self.keep(taken?)?,
                    }
                }
                self.keep(profiling.finish()?)?;
            }
        }
        self.spool.note(&Note::Finished)
    }

    fn keep(&self, profile: Profile) -> Result<()> {
        if profile == Profile::default() { Ok(()) } else { self.spool.note(&Note::Counters(profile)) }
    }

    fn time_left(&self) -> Duration {
        self.settings.until.map_or(Duration::MAX, time_until)
    }
}

fn time_until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}
