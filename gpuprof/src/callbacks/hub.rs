//! The process's one CUPTI subscriber, shared among any number of listeners.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use cupti_sys::*;

use super::{Context, Domains, Event, Handler, functions, lifeline, listeners};
use crate::load::{self, Cupti, Failure, Library, Reason, call};

/// Whole domains, and single `(domain, id)` calls.
#[derive(Clone, Debug, Default)]
pub(super) struct Selection {
    domains: u32,
    calls: Vec<(u32, u32)>,
}

impl Selection {
    pub(super) fn domains(domains: Domains) -> Self {
        Self { domains: domains.intersection(Domains::all()).bits(), calls: Vec::new() }
    }

    pub(super) fn calls(calls: impl IntoIterator<Item = (u32, u32)>) -> Self {
        Self { domains: 0, calls: calls.into_iter().collect() }
    }

    fn has_domain(&self, domain: u32) -> bool {
        self.domains >> domain & 1 == 1
    }

    fn has(&self, domain: u32, id: u32) -> bool {
        self.has_domain(domain) || self.calls.contains(&(domain, id))
    }
}

pub(super) struct Route {
    pub selection: Selection,
    pub handler: Handler,
}

#[derive(Debug)]
pub(super) enum Fault {
    Panic(String),
    Cupti(Failure),
}

pub(super) struct Listener {
    routes: Vec<Route>,
    live: AtomicBool,
    removed: AtomicBool,
    fault: OnceLock<Fault>,
}

impl Listener {
    pub(super) fn new(routes: Vec<Route>) -> Self {
        Self { routes, live: AtomicBool::new(true), removed: AtomicBool::new(false), fault: OnceLock::new() }
    }

    pub(super) fn fault(&self) -> Option<&Fault> {
        self.fault.get()
    }

    #[cold]
    fn fail(&self, fault: Fault) {
        let _ = self.fault.set(fault);
        self.live.store(false, Ordering::Relaxed);
    }
}

/// Enabling callbacks is not thread-safe. No callback takes this lock, so CUPTI may wait for callbacks under it.
static SUBSCRIBER: Mutex<Option<Subscriber>> = Mutex::new(None);
/// CUPTI has finalised, which ends the subscriber.
static FINALIZED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static MUTED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn inside_callback() -> bool {
    MUTED.get()
}

/// Runs `work` as if inside a callback: no listener hears of this thread's CUDA calls meanwhile.
pub(crate) fn muted<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            MUTED.set(self.0);
        }
    }
    let _restore = Restore(MUTED.replace(true));
    work()
}

/// Runs the program's own code where a panic must not unwind. The error is the panic's message.
#[inline]
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload
            .downcast::<&str>()
            .map(|message| *message)
            .unwrap_or_else(|unknown| {
                // Dropping it could panic again.
                std::mem::forget(unknown);
                "(no message)"
            })
            .to_owned(),
    })
}

unsafe extern "C" fn dispatch(_: *mut c_void, domain: CUpti_CallbackDomain, id: u32, data: *const c_void) {
    if data.is_null() || load::forked() {
        return;
    }
    if domain == CUPTI_CB_DOMAIN_STATE {
        if id == CUPTI_CBID_STATE_FATAL_ERROR.0 {
            // SAFETY: this is the data of the STATE domain, whose union has one member.
            let status = unsafe { (*data.cast::<CUpti_StateData>()).__bindgen_anon_1.notification.result };
            let _ = catch(|| {
                finalized(Failure::new(
                    Library::Cupti,
                    "CUPTI_CBID_STATE_FATAL_ERROR",
                    Reason::Status(status.0 as i32),
                ))
            });
        }
        return;
    }
    if !MUTED.replace(true) {
        // SAFETY: CUPTI passes the data that belongs to this domain and id, valid until this function returns.
        unsafe { deliver(domain, id, data) };
        MUTED.set(false);
    }
    if domain == CUPTI_CB_DOMAIN_RESOURCE && id == CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING.0 {
        // SAFETY: this is the data of the RESOURCE domain.
        destroyed(unsafe { (*data.cast::<CUpti_ResourceData>()).context });
    }
}

/// # Safety
///
/// `data` is what CUPTI passed with this domain and id.
#[inline]
unsafe fn deliver(domain: CUpti_CallbackDomain, id: u32, data: *const c_void) {
    // SAFETY: the caller's promise.
    let Some(event) = (unsafe { Event::new(domain, id, data) }) else { return };
    let tell = |listener: &Listener| {
        for route in &listener.routes {
            if route.selection.has(domain.0, id)
                && listener.live.load(Ordering::Relaxed)
                && let Err(message) = catch(|| (route.handler)(&event))
            {
                listener.fail(Fault::Panic(message));
            }
        }
    };
    // This catch is for the destructors of closures whose subscription ended meanwhile.
    let _ = catch(|| listeners::for_each(tell));
}

/// Listeners have let go of the context by now, unless they could not be told.
#[cold]
fn destroyed(context: CUcontext) {
    if let context @ Some(_) = Context::new(context) {
        let status = Reason::Status(CUPTI_ERROR_INVALID_CONTEXT.0 as i32);
        lifeline::cut(context, &Failure::new(Library::Cupti, "cuCtxDestroy inside a callback", status));
    }
}

fn finalized(failure: Failure) {
    FINALIZED.store(true, Ordering::SeqCst);
    for listener in listeners::all().iter() {
        listener.fail(Fault::Cupti(failure.clone()));
    }
    lifeline::cut(None, &failure);
}

pub(super) fn add(cupti: &'static Cupti, listener: &Arc<Listener>) -> Result<(), Failure> {
    listeners::edit(|listeners| listeners.push(listener.clone()));
    reconcile(cupti).inspect_err(|_| drop(remove(listener)))
}

pub(super) fn remove(listener: &Arc<Listener>) -> Result<(), Failure> {
    if listener.removed.swap(true, Ordering::Relaxed) || load::forked() {
        return Ok(());
    }
    listener.live.store(false, Ordering::Relaxed);
    listeners::edit(|listeners| listeners.retain(|other| !Arc::ptr_eq(other, listener)));
    listeners::drop_outdated();
    let cupti = load::cupti()?;
    if inside_callback() {
        // Unsubscribing may wait for this very callback. Without a thread, the next change of listeners does it.
        let _ = std::thread::Builder::new().name("gpuprof-end".into()).spawn(|| {
            // Again, for a thread that was just returning from a callback.
            listeners::drop_outdated();
            reconcile(cupti)
        });
        return Ok(());
    }
    let deadline = Instant::now() + Duration::from_secs(1);
    while Arc::strong_count(listener) > 1 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(50));
        listeners::drop_outdated();
    }
    // Makes what the closures did visible to the caller: each list that held them was dropped with `Release`.
    std::sync::atomic::fence(Ordering::Acquire);
    reconcile(cupti)
}

/// Detaches CUPTI from the process. It fails while any subscription, trace or counter profile is live.
///
/// # Safety
///
/// No other thread may be in a CUDA or CUPTI call, and all GPU work must be complete and flushed.
pub(crate) unsafe fn finalize(cupti: &'static Cupti) -> Result<(), Failure> {
    let mut subscriber = SUBSCRIBER.lock().unwrap_or_else(PoisonError::into_inner);
    if !listeners::all().is_empty() {
        return Err(Failure::in_process(Library::Cupti, "a gpuprof subscription, trace or counter profile"));
    }
    // SAFETY: the caller's promise.
    unsafe { call!(cupti.cuptiFinalize()) }?;
    *subscriber = None;
    Ok(())
}

/// Makes CUPTI report what the listeners want and no more, and frees it for other tools when none is left.
fn reconcile(cupti: &'static Cupti) -> Result<(), Failure> {
    // Declared before the lock, so that a closure whose last owner this is gets dropped after the lock is released.
    let listeners;
    let mut slot = SUBSCRIBER.lock().unwrap_or_else(PoisonError::into_inner);
    listeners = listeners::all();
    if FINALIZED.swap(false, Ordering::SeqCst) {
        *slot = None;
    }
    let mut live = listeners.iter().filter(|listener| listener.live.load(Ordering::Relaxed)).peekable();
    if live.peek().is_none() {
        if let Some(subscriber) = &*slot {
            // SAFETY: the handle is live, and is forgotten below.
            unsafe { call!(cupti.cuptiUnsubscribe(subscriber.handle)) }?;
        }
        *slot = None;
        return Ok(());
    }
    let mut wanted = Selection { domains: 1 << CUPTI_CB_DOMAIN_STATE.0, calls: Vec::new() };
    for route in live.flat_map(|listener| &listener.routes) {
        wanted.domains |= route.selection.domains;
        wanted.calls.extend(&route.selection.calls);
    }
    let subscriber = match &mut *slot {
        Some(subscriber) => subscriber,
        None => slot.insert(Subscriber::new(cupti)?),
    };
    subscriber.select(cupti, &wanted)
}

struct Subscriber {
    handle: CUpti_SubscriberHandle,
    enabled: Selection,
}

// SAFETY: CUPTI's handle belongs to no thread.
unsafe impl Send for Subscriber {}

impl Subscriber {
    fn new(cupti: &Cupti) -> Result<Self, Failure> {
        let mut handle = null_mut();
        // SAFETY: the pointers are valid for the call, and `dispatch` is for ever.
        let subscribed = unsafe { call!(cupti.cuptiSubscribe(&mut handle, Some(dispatch), null_mut())) };
        match subscribed {
            Ok(()) => Ok(Self { handle, enabled: Selection::default() }),
            Err(failure)
                if failure.status() == Some(CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED.0 as i32) =>
            {
                Err(Failure { holder: other_subscriber(cupti), ..failure })
            }
            Err(failure) => Err(failure),
        }
    }

    /// Enables before it disables, so that a listener that stays misses nothing.
    fn select(&mut self, cupti: &Cupti, wanted: &Selection) -> Result<(), Failure> {
        let Self { handle, enabled } = self;
        // SAFETY: the handle is live, and the caller holds the lock.
        let set_domain =
            |on, domain| unsafe { call!(cupti.cuptiEnableDomain(on, *handle, CUpti_CallbackDomain(domain))) };
        // SAFETY: as above.
        let set_call = |on, (domain, id)| unsafe {
            call!(cupti.cuptiEnableCallback(on, *handle, CUpti_CallbackDomain(domain), id))
        };
        let domains = 1..=CUPTI_CB_DOMAIN_STATE.0;

        for domain in domains.clone() {
            if wanted.has_domain(domain) && !enabled.has_domain(domain) {
                match set_domain(1, domain) {
                    // 11.8 has no STATE domain, which came early in CUDA 12.
                    Err(_) if domain == CUPTI_CB_DOMAIN_STATE.0 && cupti.version < 21 => {}
                    result => result?,
                }
                enabled.domains |= 1 << domain;
            }
        }
        for &call in &wanted.calls {
            if !enabled.calls.contains(&call) {
                set_call(1, call)?;
                enabled.calls.push(call);
            }
        }
        for domain in domains {
            if enabled.has_domain(domain) && !wanted.has_domain(domain) {
                enabled.domains &= !(1 << domain);
                if wanted.calls.iter().any(|call| call.0 == domain) {
                    let all = functions::all(cupti).iter().map(|function| function.call);
                    all.filter(|call| call.0 == domain && !wanted.calls.contains(call))
                        .try_for_each(|call| set_call(0, call))?;
                } else {
                    set_domain(0, domain)?;
                }
            }
        }
        while let Some(at) = enabled.calls.iter().position(|call| !wanted.calls.contains(call)) {
            let call = enabled.calls.swap_remove(at);
            if !wanted.has_domain(call.0) {
                set_call(0, call)?;
            }
        }
        Ok(())
    }
}

/// The name of the tool that holds the subscription, which CUPTI gives from 13.0.
///
/// Only a refusal is asked for this way: from 13.3 a `_v2` subscriber may be barred from the unversioned calls.
fn other_subscriber(cupti: &Cupti) -> Option<String> {
    let mut name = [0u8; CUPTI_OLD_SUBSCRIBER_NAME_MIN_LEN as usize];
    let mut params = CUpti_SubscriberParams {
        subscriberName: c"gpuprof".as_ptr(),
        oldSubscriberName: name.as_mut_ptr().cast(),
        oldSubscriberSize: name.len(),
        ..CUpti_SubscriberParams::new()
    };
    let mut handle = null_mut();
    // SAFETY: the pointers are valid for the calls. Should the other tool have just left, the new handle is given back.
    unsafe {
        if call!(cupti.cuptiSubscribe_v2(&mut handle, Some(dispatch), null_mut(), &mut params)).is_ok() {
            let _ = call!(cupti.cuptiUnsubscribe(handle));
        }
    }
    Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into_owned())
        .filter(|name| !name.is_empty())
}
