//! Per-kernel profiling, as it happens inside the launch callbacks.
//!
//! A launch that is not profiled first stops the [`Bench`], and so does a stream capture. Only profiled launches decode,
//! so nothing else of the program's waits for the GPU.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::bench::Bench;
use super::exit::{self, After};
use super::fault::Fault;
use super::filter::{Filter, Selector};
use super::gate::Gate;
use super::gpu::{self, Live};
use super::profile::{Origin, Process};
use super::profiler::Profiler;
use super::request::Request;
use super::{Kernel, Profile, SkipReason, settle};
use crate::callbacks::{self, ApiCall, Context, Launch, LaunchKind, Lifeline, Site, Stream, Tracker};
use crate::load::{Cuda, Cupti};
use crate::{Error, context};

/// A wait that is repeated, or that may be given up at little cost.
const A_MOMENT: Duration = Duration::from_secs(1);
/// A launch that finds streamed results this old delivers them.
const STREAM_DELAY: Duration = Duration::from_millis(100);

pub(super) type Sink = Box<dyn FnMut(Kernel) + Send>;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One GPU. The bench is changed only from inside the gate.
struct Gpu {
    gate: Gate,
    bench: Mutex<Bench>,
}

pub(super) struct Session {
    cuda: &'static Cuda,
    cupti: &'static Cupti,
    lifeline: Lifeline,
    request: Request,
    pub timeout: Duration,
    pub tracker: Arc<Tracker>,
    selector: Mutex<Selector>,
    gpus: Mutex<BTreeMap<u32, Arc<Gpu>>>,
    sink: Option<Mutex<Sink>>,
    collected: Mutex<Profile>,
    settled: Once,
    fault: OnceLock<Fault>,
    closing: AtomicBool,
}

impl Session {
    pub(super) fn new(
        cuda: &'static Cuda,
        cupti: &'static Cupti,
        request: Request,
        filter: Filter,
        timeout: Duration,
        sink: Option<Sink>,
    ) -> Self {
        Self {
            cuda,
            cupti,
            lifeline: Lifeline::new(None),
            request,
            timeout,
            tracker: Arc::default(),
            selector: Mutex::new(Selector::new(filter)),
            gpus: Mutex::default(),
            sink: sink.map(Mutex::new),
            collected: Mutex::default(),
            settled: Once::new(),
            fault: OnceLock::new(),
            closing: AtomicBool::new(false),
        }
    }

    pub(super) fn on_launch(&self, call: &ApiCall<'_>) {
        match (call.site(), call.launch()) {
            (Site::Enter, Some(launch)) => self.note(self.enter(&launch)),
            (Site::Enter, None) => {}
            (Site::Exit, _) => self.exit(call.status() == Some(0)),
        }
    }

    fn enter(&self, launch: &Launch<'_>) -> Result<(), Fault> {
        let (name, thread) = (launch.shared_name(), callbacks::this_thread());
        let may_hang = || launch.kind() == LaunchKind::Graph || lock(&self.selector).may_hang(&name);
        let Some(context) = launch.context().filter(|_| launch.kind() != LaunchKind::MultiDevice) else {
            lock(&self.selector).select(&name, thread, Some(SkipReason::Unsupported));
            self.all_gpus().iter().for_each(|gpu| self.bypass(gpu, self.timeout, may_hang));
            return Ok(());
        };
        // SAFETY: the program is launching into this context and stream.
        let (live, captured) =
            unsafe { (Live::new(self.cupti, context), gpu::is_capturing(self.cuda, launch.stream())) };
        if captured {
            self.tracker.found_capture(context, launch.stream());
        }
        let device = live.device()?;
        let gpu = self.gpu(device);
        let obstacle = match launch.kind() {
            LaunchKind::Graph => Some(SkipReason::Graph),
            _ => (captured || self.tracker.quiet(Duration::ZERO).is_none()).then_some(SkipReason::Capture),
        };
        let index = self.is_open().then(|| lock(&self.selector).select(&name, thread, obstacle)).flatten();
        let (Some(index), Some(grid), Some(block)) = (index, launch.grid(), launch.block()) else {
            self.bypass(&gpu, self.timeout, may_hang);
            return Ok(());
        };
        if !gpu.gate.own(self.timeout) {
            lock(&self.selector).skip(&name, SkipReason::Busy);
            self.bypass(&gpu, Duration::ZERO, may_hang);
            return Ok(());
        }
        // Both may have changed during the wait.
        let Some(quiet) = self.tracker.quiet(Duration::ZERO).filter(|_| self.is_open()) else {
            if self.is_open() {
                lock(&self.selector).skip(&name, SkipReason::Capture);
            }
            self.stop(&gpu);
            return Ok(());
        };
        // SAFETY: as above.
        let (context, stream) = unsafe { live.ids(launch.stream()) }?;
        let mut bench = lock(&gpu.bench);
        let (chip, process) = (self.start(&mut bench, live)?.plan.chip.clone(), Process::this());
        bench.running =
            Some((Origin { index, name, process, chip, device, context, stream, grid, block }, quiet));
        Ok(())
    }

    /// Enters the gate with the profiler stopped. If another thread's profiled launch outlasts `patience`, it goes ahead
    /// at the cost of the profile, unless it must wait on.
    fn bypass(&self, gpu: &Gpu, mut patience: Duration, must_wait: impl Fn() -> bool) {
        while !gpu.gate.pass(patience) {
            // An owner that has the bench is decoding, with the profiler stopped.
            if !gpu.bench.try_lock().is_ok_and(|bench| bench.running.is_some()) {
                return;
            }
            if !must_wait() {
                let what = "another thread's profiled launch".to_owned();
                return self.note(Err(Error::Timeout { what, after: self.timeout }.into()));
            }
            gpu.gate.leave();
            patience = A_MOMENT;
        }
        self.stop(gpu);
    }

    /// A profiler that fails to stop is given up.
    fn stop(&self, gpu: &Gpu) {
        let mut bench = lock(&gpu.bench);
        if let Err(failure) = bench.stop() {
            self.note(Err(failure.into()));
            *bench = Bench::default();
        }
    }

    /// Stops every profiler while that cannot yet break the capture.
    pub(super) fn before_capture(&self) {
        for gpu in self.all_gpus() {
            self.bypass(&gpu, A_MOMENT, || true);
            gpu.gate.leave();
        }
    }

    fn exit(&self, launched: bool) {
        for gpu in self.all_gpus() {
            if gpu.gate.is_owned_here() {
                let mut bench = lock(&gpu.bench);
                self.note(self.end_range(&mut bench, launched));
                if self.fault.get().is_some()
                    && let Some(_quiet) = self.tracker.quiet(Duration::ZERO)
                {
                    *bench = Bench::default();
                }
            }
            gpu.gate.leave();
        }
    }

    fn end_range(&self, bench: &mut Bench, launched: bool) -> Result<(), Fault> {
        let Some((origin, _quiet)) = bench.running.take() else { return Ok(()) };
        exit::go_first(After::Launch);
        bench.undecoded.extend(launched.then_some(origin));
        // A long replay can outlast the patience of a thread that wants to capture, so ask again.
        let Some(_quiet) = self.tracker.quiet(Duration::ZERO) else { return Ok(bench.stop()?) };
        let overdue =
            self.sink.is_some() && bench.oldest.get_or_insert_with(Instant::now).elapsed() > STREAM_DELAY;
        if lock(&self.selector).is_spent() {
            self.release(bench)
        } else if overdue || !bench.has_room() {
            self.decode(bench)
        } else {
            Ok(())
        }
    }

    /// A started profiler on `context`, with room for a launch.
    fn start<'a>(&self, bench: &'a mut Bench, context: Live<'_>) -> Result<&'a Profiler, Fault> {
        self.settled.call_once(settle::let_other_threads_run);
        if bench.context() != Some(context.context) {
            self.release(bench)?;
        } else if !bench.has_room() {
            self.decode(bench)?;
        }
        // SAFETY: `on_destroy` takes the bench's lock.
        unsafe { bench.start(self.cupti, &self.request, context) }
    }

    fn decode(&self, bench: &mut Bench) -> Result<(), Fault> {
        let kernels = bench.decode()?;
        match &self.sink {
            Some(sink) if !kernels.is_empty() => {
                let count = kernels.len() as u64;
                callbacks::catch(|| kernels.into_iter().for_each(&mut **lock(sink)))
                    .map_err(Error::Panicked)?;
                lock(&self.collected).streamed += count;
            }
            _ => lock(&self.collected).kernels.extend(kernels),
        }
        Ok(())
    }

    /// Decodes what is left, and gives the counters back even if that fails.
    fn release(&self, bench: &mut Bench) -> Result<(), Fault> {
        let decoded = self.decode(bench);
        decoded.and(bench.close().map_err(Fault::from))
    }

    /// Collects a context's kernels while that is still possible.
    pub(super) fn on_destroy(&self, context: Context) {
        // SAFETY: its destruction waits for this callback.
        let device = unsafe { Live::new(self.cupti, context) }.device();
        let gpus = device.map_or_else(|_| self.all_gpus(), |device| vec![self.gpu(device)]);
        for gpu in gpus {
            // The bench's lock is what keeps its profiler from being used after this, so it is taken even without the gate.
            gpu.gate.own(self.timeout);
            let mut bench = lock(&gpu.bench);
            if bench.context() == Some(context) {
                self.note(self.release(&mut bench));
            }
            drop(bench);
            gpu.gate.leave();
        }
    }

    /// Takes the counters on `context`, which is current, so that a refusal shows before any launch. They are kept only
    /// if `keep`.
    pub(super) fn probe(&self, context: Live<'_>, keep: bool) -> Result<(), Fault> {
        // SAFETY: the legacy stream always exists.
        if unsafe { gpu::is_capturing(self.cuda, Stream::LEGACY) } {
            self.tracker.found_capture(context.context, Stream::LEGACY);
        }
        let gpu = self.gpu(context.device()?);
        let start = |bench: &mut Bench| {
            self.start(bench, context)?;
            Ok(bench.stop()?)
        };
        self.alone(&gpu, Duration::ZERO, start, keep).unwrap_or(Ok(()))
    }

    /// Decodes every GPU's launches, from outside a callback. It waits for as long as that takes.
    pub(super) fn drain(&self, close: bool, callbacks_have_ended: impl Fn() -> bool) {
        self.closing.fetch_or(close, Ordering::SeqCst);
        let keep = !close && !lock(&self.selector).is_spent();
        let drain = |bench: &mut Bench| {
            let Some(profiler) = &bench.profiler else { return Ok(()) };
            profiler.lifeline.check()?;
            if keep && bench.undecoded.is_empty() {
                return Ok(());
            }
            let context = profiler.context;
            let work = || if keep { self.decode(bench) } else { self.release(bench) };
            // SAFETY: the context cannot go while the bench is locked.
            unsafe { context::within(self.cuda, context, work) }?
        };
        for gpu in self.all_gpus() {
            while !callbacks_have_ended() {
                let alone = || self.alone(&gpu, A_MOMENT, drain, keep);
                if let Some(result) = callbacks::muted(alone) {
                    self.note(result);
                    break;
                }
            }
            if close {
                gpu.gate.lift();
            }
        }
    }

    /// Runs `work` with no launch on this GPU and no capture anywhere, if such a moment comes within `patience`. The
    /// profiler is released afterwards, unless `keep` and the work succeeded.
    fn alone(
        &self,
        gpu: &Gpu,
        patience: Duration,
        work: impl FnOnce(&mut Bench) -> Result<(), Fault>,
        keep: bool,
    ) -> Option<Result<(), Fault>> {
        // Not while owning the gate: the capturing thread has launches to make before it ends its capture.
        drop(self.tracker.quiet(patience)?);
        gpu.gate.own(patience).then_some(())?;
        let result = self.tracker.quiet(Duration::ZERO).map(|_quiet| {
            let mut bench = lock(&gpu.bench);
            let result = work(&mut bench);
            if keep && result.is_ok() { result } else { result.and(self.release(&mut bench)) }
        });
        gpu.gate.leave();
        result
    }

    /// What has been decoded since the last call, or the first failure.
    pub(super) fn take(&self) -> Result<Profile, Fault> {
        self.fault.get().cloned().map_or(Ok(()), Err)?;
        self.lifeline.check()?;
        let mut profile = std::mem::take(&mut *lock(&self.collected));
        profile.kernels.sort_by_key(Kernel::index);
        profile.skipped = lock(&self.selector).take_skipped(profile.kernels.len() as u64);
        Ok(profile)
    }

    fn note(&self, result: Result<(), Fault>) {
        if let Err(fault) = result {
            let _ = self.fault.set(fault);
        }
    }

    fn is_open(&self) -> bool {
        self.fault.get().is_none() && self.lifeline.check().is_ok() && !self.closing.load(Ordering::SeqCst)
    }

    fn gpu(&self, device: u32) -> Arc<Gpu> {
        let new = || Arc::new(Gpu { gate: Gate::new(self.lifeline.clone()), bench: Mutex::default() });
        lock(&self.gpus).entry(device).or_insert_with(new).clone()
    }

    fn all_gpus(&self) -> Vec<Arc<Gpu>> {
        lock(&self.gpus).values().cloned().collect()
    }
}
