//! Closures that run when the program calls CUDA. They need no privilege.
//!
//! ```no_run
//! use gpuprof::{Callbacks, Domains};
//!
//! # fn run_kernels() {}
//! # fn main() -> gpuprof::Result<()> {
//! let subscription = Callbacks::new()
//!     .on_launch(|launch| println!("{} {:?}", launch.kernel_name(), launch.grid()))
//!     .on_function("cuMemAlloc", |call| println!("{} {:?}", call.function(), call.status()))
//!     .on(Domains::RESOURCE | Domains::SYNCHRONIZE, |event| println!("{event:?}"))
//!     .subscribe()?;
//! run_kernels();
//! subscription.finish()?;
//! # Ok(())
//! # }
//! ```
//!
//! A closure runs on the thread that called CUDA, so on several at once. Any number of subscriptions coexist, beside
//! traces and counters. NVIDIA does not support CUDA calls inside a callback; if a closure makes one, no closure is
//! called for it.

mod event;
mod functions;
mod hub;
mod launch;
mod lifeline;
mod listeners;
mod names;
mod tracker;

use std::fmt;
use std::sync::Arc;

pub use event::{ApiCall, Context, Domains, Event, Resource, Site, Stream, Synchronize};
pub(crate) use hub::finalize;
use hub::{Fault, Listener, Route, Selection};
pub(crate) use hub::{catch, inside_callback, muted};
pub use launch::{Launch, LaunchKind};
pub(crate) use lifeline::Lifeline;
pub(crate) use names::demangle;
pub(crate) use tracker::{Quiet, Tracker, this_thread};

use crate::diagnosis::{Tried, explain};
use crate::{Error, Result, load};

type Handler = Box<dyn Fn(&Event<'_>) + Send + Sync>;

/// A set of closures, ready to [`subscribe`](Self::subscribe).
///
/// Closures outlive the call that adds them, so they own what they use:
///
/// ```compile_fail,E0373
/// let name = String::new();
/// gpuprof::Callbacks::new().on_launch(|_| println!("{name}"));
/// ```
///
/// What they are lent lasts only for the call:
///
/// ```compile_fail,E0521
/// static LAST: std::sync::Mutex<&str> = std::sync::Mutex::new("");
/// gpuprof::Callbacks::new().on_launch(|launch| *LAST.lock().unwrap() = launch.kernel_name());
/// ```
#[derive(Default)]
#[must_use = "nothing is called until `subscribe`"]
pub struct Callbacks {
    handlers: Vec<(Wanted, Handler)>,
}

#[derive(Debug)]
enum Wanted {
    Events(Selection),
    /// Its ids depend on the CUPTI release, so they are looked up at subscription.
    Function(String),
}

impl Callbacks {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls `closure` for every event in these domains. A driver or runtime call gives two: at entry and at exit.
    #[doc(alias = "cuptiEnableDomain")]
    pub fn on(self, domains: Domains, closure: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.with(Wanted::Events(Selection::domains(domains)), closure)
    }

    /// Calls `closure` at the entry and the exit of one driver or runtime function, such as `cuMemAlloc` or
    /// `cudaMemcpy`. The name covers the function's `_v2` and per-thread-stream forms.
    #[doc(alias = "cuptiEnableCallback")]
    pub fn on_function(self, name: &str, closure: impl Fn(&ApiCall<'_>) + Send + Sync + 'static) -> Self {
        self.with(Wanted::Function(name.trim().to_owned()), for_calls(closure))
    }

    /// Calls `closure` once for each launch of a kernel or a graph, just before the driver takes it. Launches through
    /// the CUDA runtime and its libraries are included.
    pub fn on_launch(self, closure: impl Fn(&Launch<'_>) + Send + Sync + 'static) -> Self {
        self.around_launches(move |call| {
            if call.site() == Site::Enter
                && let Some(launch) = call.launch()
            {
                closure(&launch);
            }
        })
    }

    /// Calls `closure` at the entry and the exit of each launch.
    pub(crate) fn around_launches(self, closure: impl Fn(&ApiCall<'_>) + Send + Sync + 'static) -> Self {
        self.on_driver_calls(launch::IDS.map(|id| id.0), closure)
    }

    fn on_driver_calls(
        self,
        ids: impl IntoIterator<Item = u32>,
        closure: impl Fn(&ApiCall<'_>) + Send + Sync + 'static,
    ) -> Self {
        let calls = ids.into_iter().map(|id| (cupti_sys::CUPTI_CB_DOMAIN_DRIVER_API.0, id));
        self.with(Wanted::Events(Selection::calls(calls)), for_calls(closure))
    }

    fn with(mut self, wanted: Wanted, closure: impl Fn(&Event<'_>) + Send + Sync + 'static) -> Self {
        self.handlers.push((wanted, Box::new(closure)));
        self
    }

    /// Starts calling the closures, and initialises the CUDA driver if the program has not yet.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] under another CUPTI tool, such as `nsys`. [`Error::InvalidInput`] for a function that CUPTI
    /// does not know, and from inside a callback.
    #[doc(alias = "cuptiSubscribe")]
    pub fn subscribe(self) -> Result<Subscription> {
        self.subscribe_for(Tried::Trace)
    }

    pub(crate) fn subscribe_for(self, tried: Tried) -> Result<Subscription> {
        if inside_callback() {
            return Err(Error::InvalidInput("profiling cannot start from inside a callback".into()));
        }
        let cupti = load::cupti().map_err(|failure| explain(tried.clone(), failure))?;
        let routes = self.handlers.into_iter().map(|(wanted, handler)| {
            let selection = match wanted {
                Wanted::Events(selection) => selection,
                Wanted::Function(name) => Selection::calls(functions::named(cupti, &name)?),
            };
            Ok(Route { selection, handler })
        });
        let listener = Arc::new(Listener::new(routes.collect::<Result<_>>()?));
        hub::add(cupti, &listener).map_err(|failure| explain(tried.clone(), failure))?;
        Ok(Subscription { listener, tried })
    }
}

fn for_calls(closure: impl Fn(&ApiCall<'_>) + Send + Sync) -> impl Fn(&Event<'_>) + Send + Sync {
    move |event| {
        if let Event::Driver(call) | Event::Runtime(call) = event {
            closure(call);
        }
    }
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.handlers.iter().map(|(wanted, _)| wanted)).finish()
    }
}

/// Live callbacks. They end when this is dropped or finished, on any thread, or inside one of them.
///
/// Ending waits up to a second for calls under way on other threads. A closure that runs longer is freed when it
/// returns.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription {
    listener: Arc<Listener>,
    tried: Tried,
}

impl Subscription {
    /// Whether the callbacks still work. After an error, none of this subscription's closures is called again.
    ///
    /// # Errors
    ///
    /// [`Error::Panicked`] if a closure panicked, or the diagnosed failure if CUPTI shut itself down.
    pub fn check(&self) -> Result<()> {
        match self.listener.fault() {
            None => Ok(()),
            Some(Fault::Panic(message)) => Err(Error::Panicked(message.clone())),
            Some(Fault::Cupti(failure)) => Err(explain(self.tried.clone(), failure.clone())),
        }
    }

    /// Whether [`check`](Self::check) would fail, without the cost of a diagnosis.
    pub(crate) fn has_failed(&self) -> bool {
        self.listener.fault().is_some()
    }

    /// Ends the callbacks.
    ///
    /// # Errors
    ///
    /// Those of [`check`](Self::check), or CUPTI's refusal to unsubscribe.
    pub fn finish(self) -> Result<()> {
        self.end()
    }

    /// [`finish`](Self::finish), for an owner that cannot give it up.
    pub(crate) fn end(&self) -> Result<()> {
        let removed = hub::remove(&self.listener);
        self.check()?;
        removed.map_err(|failure| explain(self.tried.clone(), failure))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let _ = hub::remove(&self.listener);
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("fault", &self.listener.fault()).finish_non_exhaustive()
    }
}
