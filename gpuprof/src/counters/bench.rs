//! One GPU's profiler, and the launches that it has counted.
//!
//! The profiler stays started over a run of profiled launches, and a run is decoded before the next one starts. NVIDIA
//! documents no other way for kernels to share a decode.

use std::sync::Arc;
use std::time::Instant;

use super::Kernel;
use super::exit::{self, After};
use super::fault::Fault;
use super::gpu::Live;
use super::profile::Origin;
use super::profiler::{self, Mode, Profiler};
use super::request::{Plan, Request};
use crate::callbacks::{Context, Quiet};
use crate::load::{Cupti, Failure};

/// Launches that share one decode, which is the costly step: it synchronises the context.
const BATCH: usize = 128;

/// A GPU has one profiler at a time, which moves to whichever context launches.
#[derive(Default)]
pub(super) struct Bench {
    plan: Option<Arc<Plan>>,
    pub profiler: Option<Profiler>,
    /// The launch between its entry and its exit.
    pub running: Option<(Origin, Quiet)>,
    pub undecoded: Vec<Origin>,
    pub oldest: Option<Instant>,
}

impl Bench {
    pub(super) fn context(&self) -> Option<Context> {
        self.profiler.as_ref().map(|profiler| profiler.context)
    }

    /// Whether another launch can join the run under way.
    pub(super) fn has_room(&self) -> bool {
        self.profiler.as_ref().is_some_and(Profiler::is_started) && self.undecoded.len() < BATCH
    }

    /// The profiler, started. A new one is put on `context`.
    ///
    /// # Safety
    ///
    /// The destruction of the context waits for this bench, and closes its profiler.
    pub(super) unsafe fn start(
        &mut self,
        cupti: &'static Cupti,
        request: &Request,
        context: Live<'_>,
    ) -> Result<&Profiler, Fault> {
        let plan = match &self.plan {
            Some(plan) => plan,
            None => self.plan.insert(profiler::plan(cupti, request, context)?),
        };
        let profiler = match &mut self.profiler {
            Some(profiler) => profiler,
            // SAFETY: the caller's promise.
            empty => empty.insert(unsafe {
                Profiler::enable(cupti, plan.clone(), context, Mode::PerKernel { capacity: BATCH })
            }?),
        };
        if !profiler.is_started() {
            profiler.start()?;
        }
        exit::go_first(After::Enabling);
        Ok(profiler)
    }

    /// Ends the run, without waiting for its kernels.
    pub(super) fn stop(&mut self) -> Result<(), Failure> {
        let started = self.profiler.as_mut().filter(|profiler| profiler.is_started());
        started.map_or(Ok(()), |profiler| profiler.stop().map(drop))
    }

    /// Ends the run, and waits for its kernels.
    pub(super) fn decode(&mut self) -> Result<Vec<Kernel>, Fault> {
        let origins = std::mem::take(&mut self.undecoded);
        self.oldest = None;
        self.stop()?;
        let Some(profiler) = self.profiler.as_mut().filter(|_| !origins.is_empty()) else {
            return Ok(Vec::new());
        };
        let values = profiler.take_kernels(origins.len())?;
        exit::go_first(After::Decode);
        Ok(origins.into_iter().zip(values).map(|(origin, values)| Kernel { origin, values }).collect())
    }

    /// Gives the counters back.
    pub(super) fn close(&mut self) -> Result<(), Failure> {
        self.profiler.take().map_or(Ok(()), Profiler::close)
    }
}
