//! The process's workers: one thread for each route in use.
//!
//! libdcgm blocks for minutes on a frozen engine, whatever timeout it is given. So only a worker calls it, a client
//! waits for the worker with a timeout of its own, and a frozen engine strands that one thread however often it is tried.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, Once, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, process, ptr, thread};

use super::feed::{DEFAULT_TIMEOUT, Feed, lock};
use super::route::Target;
use super::worker::{LONGEST_SLEEP, Worker};
use crate::{Error, Result};

static THREADS: Mutex<Vec<Arc<Thread>>> = Mutex::new(Vec::new());
static ONE_RETIRED: Condvar = Condvar::new();
/// The process that the threads are in, or 0 before the first.
static OWNER: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

/// A worker, as its clients see it.
#[derive(Debug)]
pub(super) struct Thread {
    pub target: Target,
    handle: OnceLock<thread::Thread>,
    arrivals: Mutex<Vec<Arc<Feed>>>,
    progress: Mutex<Instant>,
    /// Whether it has a pause to end.
    pub is_pausing: AtomicBool,
}

/// Whether this process was forked from one that had watched. It has none of gpuprof's threads or libdcgm's, and any
/// lock of theirs may be held for ever.
pub(super) fn forked() -> bool {
    let owner = OWNER.load(Ordering::Relaxed);
    owner != 0 && owner != process::id()
}

/// Hands `feed` to the target's worker, which is started if there is none.
pub(super) fn enlist(target: &Target, feed: Arc<Feed>) -> Result<Arc<Thread>> {
    static ENLISTED: Once = Once::new();
    OWNER.store(process::id(), Ordering::Relaxed);
    stop_at_exit(&ENLISTED);
    let mut threads = lock(&THREADS);
    if let Some(running) = threads.iter().find(|running| running.target == *target) {
        let mut arrivals = lock(&running.arrivals);
        // Attempts that gave up on a stuck worker must not pile up.
        arrivals.retain(|earlier| Arc::strong_count(earlier) > 1);
        arrivals.push(feed);
        running.wake();
        return Ok(running.clone());
    }
    let new = Arc::new(Thread {
        target: target.clone(),
        handle: OnceLock::new(),
        arrivals: Mutex::new(vec![feed]),
        progress: Mutex::new(Instant::now()),
        is_pausing: AtomicBool::new(false),
    });
    let shared = new.clone();
    let spawned = thread::Builder::new().name("gpuprof-watch".into()).spawn(move || {
        block_signals();
        Worker::new(shared).run();
    });
    let spawned =
        spawned.map_err(|error| Error::Incomplete(format!("cannot start a watch's thread: {error}")))?;
    new.handle.get_or_init(|| spawned.thread().clone());
    threads.push(new.clone());
    Ok(new)
}

impl Thread {
    pub(super) fn wake(&self) {
        self.handle.get().inspect(|handle| handle.unpark());
    }

    pub(super) fn last_progress(&self) -> Instant {
        *lock(&self.progress)
    }

    pub(super) fn made_progress(&self) {
        *lock(&self.progress) = Instant::now();
    }

    pub(super) fn take_arrivals(&self) -> Vec<Arc<Feed>> {
        mem::take(&mut lock(&self.arrivals))
    }

    /// Takes the worker off the list, unless a client has just arrived.
    pub(super) fn retire(self: &Arc<Self>) -> bool {
        let mut threads = lock(&THREADS);
        let idle = lock(&self.arrivals).is_empty();
        threads.retain(|thread| !(idle && Arc::ptr_eq(thread, self)));
        ONE_RETIRED.notify_all();
        idle
    }
}

/// libdcgm's threads inherit this mask. They then take none of the program's signals, a write to a dead engine cannot
/// kill it with SIGPIPE, and the SIGUSR2 that they send one another reaches no handler.
fn block_signals() {
    // SAFETY: the set is initialised by `sigfillset`, and the pointers are valid for the calls.
    unsafe {
        let mut signals = mem::zeroed();
        libc::sigfillset(&mut signals);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT] {
            libc::sigdelset(&mut signals, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
    }
}

pub(super) fn exiting() -> bool {
    EXITING.load(Ordering::Relaxed)
}

/// Stops the workers at exit, before the destructors that NVML and libdcgm have registered so far run beside them.
///
/// Each kind of set-up registers more of those, so each has an `occasion` of its own.
pub(super) fn stop_at_exit(occasion: &Once) {
    // SAFETY: the handler is a plain function that does not unwind.
    occasion.call_once(|| _ = unsafe { libc::atexit(stop_all) });
}

extern "C" fn stop_all() {
    if forked() || EXITING.swap(true, Ordering::Relaxed) {
        return;
    }
    let patience = |thread: &Arc<Thread>| match thread.target {
        // It takes a second to stop, and 4.x aborts the exit if it has not.
        Target::Embedded => Duration::from_secs(5),
        // The engine would stay paused for the whole node.
        _ if thread.is_pausing.load(Ordering::Relaxed) => DEFAULT_TIMEOUT,
        _ if thread.last_progress().elapsed() > 2 * LONGEST_SLEEP => Duration::ZERO,
        _ => Duration::from_millis(250),
    };
    let threads = lock(&THREADS);
    threads.iter().for_each(|thread| thread.wake());
    let patience = threads.iter().map(patience).max().unwrap_or_default();
    let waited = ONE_RETIRED.wait_timeout_while(threads, patience, |threads| !threads.is_empty());
    let (threads, _) = waited.unwrap_or_else(PoisonError::into_inner);
    // The list stays locked, so that no worker starts meanwhile.
    if threads.iter().all(|thread| thread.target == Target::Nvml) {
        super::dcgm::shut_down();
    }
}
