//! Counters for named stretches of the program, which is run again for each pass.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::fault::Fault;
use super::gpu::Live;
use super::profiler::{self, Mode, Profiler};
use super::profiling::prepare;
use super::session::lock;
use super::{Counters, Values};
use crate::callbacks::{self, Event, Resource, Subscription, Tracker};
use crate::diagnosis::Tried;
use crate::load::{self, Failure};
use crate::{Domains, Error, Result, context};

/// Each range takes memory on the host and on the GPU.
const MAX_RANGES: usize = 10_000;
/// Each level of nesting repeats every pass.
const MAX_DEPTH: usize = 32;

/// The counters of one named range. Printed, it is a table.
#[derive(Clone, Debug, PartialEq)]
pub struct Range {
    path: String,
    name: String,
    values: Values,
}

impl Range {
    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The names of the ranges around it and its own, joined by `/`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The value of `metric`, or `None` if it was not asked for or the GPU gave none.
    pub fn get(&self, metric: &str) -> Option<f64> {
        self.values.get(metric)
    }

    /// All its values, and the verdicts of presets.
    pub fn values(&self) -> &Values {
        &self.values
    }
}

/// Marks ranges during one run of the closure given to [`Counters::ranges`].
pub struct Ranges<'a> {
    /// None in the first run, which only learns what ranges there are.
    replay: Option<&'a Replay>,
    run: RefCell<Run>,
}

#[derive(Default)]
struct Run {
    /// Each range's depth from 0, and its name, in order of entry.
    seen: Vec<(usize, String)>,
    depth: usize,
    fault: Option<Fault>,
}

impl Ranges<'_> {
    /// Counts the GPU work that `work` launches as one range. Ranges nest, and each use of a name is a range of its own.
    pub fn range<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        /// It ends the range also in a panic, which the closure may catch.
        struct Open<'a>(&'a Ranges<'a>);
        impl Drop for Open<'_> {
            fn drop(&mut self) {
                self.0.step(Profiler::pop);
                self.0.run.borrow_mut().depth -= 1;
            }
        }
        let number = {
            let run = &mut *self.run.borrow_mut();
            if run.seen.len() <= MAX_RANGES {
                run.seen.push((run.depth, name.to_owned()));
            }
            run.depth += 1;
            run.seen.len() - 1
        };
        self.step(|profiler| profiler.push(number));
        let _open = Open(self);
        work()
    }

    fn step(&self, step: impl FnOnce(&mut Profiler) -> Result<(), Failure>) {
        let fault = &mut self.run.borrow_mut().fault;
        if let (Some(replay), None) = (self.replay, &fault) {
            *fault = replay.with(|profiler| Ok(step(profiler)?)).err();
        }
    }
}

impl fmt::Debug for Ranges<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranges").field("measuring", &self.replay.is_some()).finish_non_exhaustive()
    }
}

struct Replay {
    /// Emptied when its context is destroyed.
    profiler: Arc<Mutex<Option<Profiler>>>,
    tracker: Arc<Tracker>,
    subscription: Subscription,
}

impl Replay {
    fn with<T>(&self, step: impl FnOnce(&mut Profiler) -> Result<T, Fault>) -> Result<T, Fault> {
        if load::forked() {
            return Err(Failure::forked().into());
        }
        self.subscription.check()?;
        let _quiet = self.quiet()?;
        let mut profiler = lock(&self.profiler);
        let profiler =
            profiler.as_mut().ok_or_else(|| Fault::incomplete("the context was destroyed between passes"))?;
        callbacks::muted(|| step(profiler))
    }

    fn quiet(&self) -> Result<callbacks::Quiet, Fault> {
        let why = "a stream capture was under way, which measuring a range would break";
        self.tracker.quiet(Duration::ZERO).ok_or_else(|| Fault::incomplete(why))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        if load::forked() {
            // A thread of the parent may have held its lock.
            std::mem::forget(self.profiler.clone());
        } else {
            callbacks::muted(|| drop(lock(&self.profiler).take()));
        }
    }
}

/// Runs `work` once unmeasured, then once for each pass. The output is that of the last run.
pub(super) fn measure<T>(
    counters: &Counters,
    mut work: impl FnMut(&Ranges<'_>) -> T,
) -> (T, Result<Vec<Range>>) {
    let mut run = |replay: Option<&Replay>| {
        let ranges = Ranges { replay, run: RefCell::default() };
        (work(&ranges), ranges.run.into_inner())
    };
    let (mut output, first) = run(None);
    let ranges = replay(counters, &first.seen, |replay| {
        let pass;
        (output, pass) = run(Some(replay));
        pass
    });
    (output, ranges.map_err(|fault| fault.explain(Tried::Counters)))
}

fn replay(
    counters: &Counters,
    expected: &[(usize, String)],
    mut run: impl FnMut(&Replay) -> Run,
) -> Result<Vec<Range>, Fault> {
    let (cuda, cupti, _claim) = prepare(counters)?;
    let depth = expected.iter().map(|(depth, _)| depth + 1).max().unwrap_or(0);
    if expected.is_empty() || expected.len() > MAX_RANGES || depth > MAX_DEPTH {
        let why = format!("the closure must mark from 1 to {MAX_RANGES} ranges, at most {MAX_DEPTH} deep");
        return Err(Error::InvalidInput(why).into());
    }

    let (slot, tracker) = (Arc::new(Mutex::new(None::<Profiler>)), Arc::<Tracker>::default());
    let (profiler, launches) = (slot.clone(), slot.clone());
    let (strayed, thread) = (Arc::new(AtomicBool::new(false)), callbacks::this_thread());
    let strays = strayed.clone();
    let callbacks = tracker.callbacks(cupti, || {}).on(Domains::RESOURCE, move |event| {
        if let Event::Resource(Resource::ContextDestroying(context)) = event {
            lock(&slot).take_if(|profiler| profiler.context == *context);
        }
    });
    let callbacks = callbacks.on_launch(move |launch| {
        let misses = |profiler: &Profiler| profiler.in_range() && launch.context() != Some(profiler.context);
        if callbacks::this_thread() == thread && lock(&launches).as_ref().is_some_and(misses) {
            strays.store(true, Ordering::Relaxed);
        }
    });
    let replay = Replay { profiler, tracker, subscription: callbacks.subscribe_for(Tried::Counters)? };

    let no_context =
        || Error::InvalidInput("no CUDA context is current: make one that outlives the closure".into());
    let context = context::current(cuda)?.ok_or_else(no_context)?;
    let mode = Mode::User { capacity: expected.len(), depth: depth as u16 };
    let passes = callbacks::muted(|| -> Result<_, Fault> {
        let (_quiet, mut slot) = (replay.quiet()?, lock(&replay.profiler));
        // SAFETY: the context is this thread's own. The callback above takes the profiler's lock.
        let profiler = unsafe {
            let context = Live::new(cupti, context);
            Profiler::enable(cupti, profiler::plan(cupti, &counters.request, context)?, context, mode)
        }?;
        Ok(slot.insert(profiler).plan.passes)
    })?;

    // Twice what the passes and levels call for, so that a CUPTI that never says "done" cannot loop for ever.
    for _ in 0..2 * (passes + 1) * depth {
        replay.with(|profiler| Ok(profiler.start()?))?;
        let pass = run(&replay);
        pass.fault.map_or(Ok(()), Err)?;
        if strayed.load(Ordering::Relaxed) {
            return Err(Fault::incomplete(
                "a range launched work in another context than the one that the closure leaves current, and only that \
                 one is measured",
            ));
        }
        if pass.seen != expected {
            return Err(Fault::incomplete("the closure must mark the same ranges each time that it runs"));
        }
        if replay.with(|profiler| Ok(profiler.stop()?))? {
            let values = replay.with(|profiler| profiler.take_ranges(expected.len()))?;
            callbacks::muted(|| lock(&replay.profiler).take().map_or(Ok(()), Profiler::close))?;
            replay.subscription.end()?;
            return Ok(name(expected, values));
        }
    }
    Err(Fault::incomplete("CUPTI kept asking for more passes"))
}

fn name(ranges: &[(usize, String)], values: Vec<Values>) -> Vec<Range> {
    let mut path: Vec<&str> = Vec::new();
    let mut named = Vec::new();
    for ((depth, name), values) in ranges.iter().zip(values) {
        path.truncate(*depth);
        path.push(name);
        named.push(Range { path: path.join("/"), name: name.clone(), values });
    }
    named
}
