//! Each thread's open scopes and, while a trace runs, its recent entries and exits.

use std::mem::take;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};

use super::Scope;
use super::stack::Stack;
use crate::load;
use crate::trace::cupti::clock;
use crate::trace::{bell, lock};

/// For events that are not yet collected, and the scopes that they keep alive.
const BUDGET: usize = 32 << 20;

#[derive(Debug)]
pub enum Event {
    Enter(u64, Scope),
    Exit(u64, u64),
    /// From this time until the next `Resume`, the thread's scope is not known.
    Gap(u64),
    Resume(u64, Stack),
}

#[derive(Default)]
struct State {
    open: Stack,
    events: Vec<Event>,
    bytes: usize,
    /// Whether events are wanted: a trace runs, and the collector knows `open`.
    logging: bool,
    overflowed: bool,
    lost: u64,
    exited: bool,
}

struct Log {
    thread: AtomicU32,
    state: Mutex<State>,
}

struct Logs {
    all: Vec<Arc<Log>>,
    logging: bool,
}

static LOGS: Mutex<Logs> = Mutex::new(Logs { all: Vec::new(), logging: false });
static BYTES: AtomicUsize = AtomicUsize::new(0);

struct Owner(Arc<Log>);

thread_local! {
    static MINE: Owner = Owner::new();
}

fn thread_id() -> u32 {
    // SAFETY: it has no arguments. The C wrapper needs glibc 2.30, which RHEL 8 lacks.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

impl Owner {
    fn new() -> Self {
        // A server may use scopes, then fork, then trace: the thread that forked has a new id there.
        extern "C" fn in_child() {
            if HAS_LOG.get() {
                let _ = MINE.try_with(|mine| mine.0.thread.store(thread_id(), Relaxed));
            }
        }
        thread_local!(static HAS_LOG: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
        static AT_FORK: Once = Once::new();
        // SAFETY: the handler takes no lock and allocates nothing.
        AT_FORK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });

        let mut logs = lock(&LOGS);
        let state = Mutex::new(State { logging: logs.logging, ..State::default() });
        let log = Arc::new(Log { thread: AtomicU32::new(thread_id()), state });
        logs.all.push(log.clone());
        HAS_LOG.set(true);
        Self(log)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if load::forked() {
            return;
        }
        let mut logs = lock(&LOGS);
        let mut state = lock(&self.0.state);
        // Guards that were forgotten end with their thread.
        while let Some(id) = state.open.innermost().map(Scope::id) {
            state.exit(id);
        }
        state.exited = true;
        if state.events.is_empty() && !state.overflowed {
            logs.all.retain(|log| !Arc::ptr_eq(log, &self.0));
        }
    }
}

impl State {
    fn now(&self) -> u64 {
        if self.logging { clock::now() } else { 0 }
    }

    /// Whether there is room for an event of this size.
    fn admit(&mut self, time: u64, bytes: usize) -> bool {
        if !self.logging || self.overflowed {
            return false;
        }
        let before = BYTES.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
        if before < BUDGET / 32 && before + bytes >= BUDGET / 32 {
            bell::ring();
        }
        if before >= BUDGET {
            self.overflowed = true;
            self.events.push(Event::Gap(time));
        }
        !self.overflowed
    }

    fn exit(&mut self, id: u64) {
        if self.open.leave(id).is_none() {
            return;
        }
        let time = self.now();
        if self.admit(time, size_of::<Event>()) {
            self.events.push(Event::Exit(time, id));
        } else if self.logging {
            self.lost += 1;
        }
    }
}

/// Does nothing in a forked child, where the lock may be held for ever, or while the thread is ending.
fn with_mine<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    if load::forked() {
        return None;
    }
    MINE.try_with(|mine| work(&mut lock(&mine.0.state))).ok()
}

pub fn current() -> Option<Scope> {
    with_mine(|state| state.open.innermost().cloned()).flatten()
}

pub(crate) fn enter(scope: Scope) {
    with_mine(|state| {
        let time = state.now();
        if state.admit(time, size_of::<Event>() + scope.bytes()) {
            state.events.push(Event::Enter(time, scope.clone()));
        }
        state.open.0.push_back((scope, time));
    });
}

pub(crate) fn exit(id: u64) {
    with_mine(|state| state.exit(id));
}

/// Starts or stops logging. Scopes that are already open count as entered now.
pub fn set_logging(on: bool) {
    let mut logs = lock(&LOGS);
    logs.logging = on;
    logs.all.retain(|log| {
        let mut state = lock(&log.state);
        BYTES.fetch_sub(state.bytes, Relaxed);
        *state = State { open: take(&mut state.open), logging: on, exited: state.exited, ..State::default() };
        if on && !state.open.0.is_empty() {
            let now = state.now();
            state.open.0.iter_mut().for_each(|(_, entered)| *entered = now);
            state.events = vec![Event::Resume(now, state.open.clone())];
        }
        !state.exited
    });
}

/// Each thread's id and events since the last call, and how many stays in a scope were lost.
pub fn collect() -> (Vec<(u32, Vec<Event>)>, u64) {
    let (mut threads, mut lost) = (Vec::new(), 0);
    lock(&LOGS).all.retain(|log| {
        let mut state = lock(&log.state);
        if take(&mut state.overflowed) {
            let resume = Event::Resume(state.now(), state.open.clone());
            state.events.push(resume);
        }
        if !state.events.is_empty() {
            BYTES.fetch_sub(take(&mut state.bytes), Relaxed);
            lost += take(&mut state.lost);
            threads.push((log.thread.load(Relaxed), take(&mut state.events)));
        }
        !state.exited
    });
    (threads, lost)
}
