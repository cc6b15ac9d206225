//! Lending DCGM's hold on the counters to this process.

use super::feed::Wish;
use super::lease::Lease;
use super::route::Target;
use crate::Result;
use crate::device::EngineAddress;

/// Pauses a host engine's profiling, so that hardware counters can be collected. Dropping it resumes, on a panic too.
///
/// ```no_run
/// use gpuprof::watch::PauseDcgm;
///
/// # fn collect_counters() {}
/// # fn main() -> gpuprof::Result<()> {
/// let paused = PauseDcgm::start()?;
/// collect_counters();
/// paused.finish()?;
/// # Ok(())
/// # }
/// ```
///
/// The whole node notices: every client of the engine, such as dcgm-exporter, gets blanks for DCP fields meanwhile.
/// Guards within one process may overlap. DCGM does not count pauses, so the last of them also ends anyone else's.
///
/// If the process is killed or aborts, the engine stays paused. Run `dcgmi profile --resume`, or start and drop a guard.
#[derive(Debug)]
#[must_use = "profiling resumes when this is dropped"]
pub struct PauseDcgm(Option<Lease>);

impl PauseDcgm {
    /// Pauses the engine that `GPUPROF_DCGM_HOST` names, or else one at a default address.
    ///
    /// Where no engine runs, or it has no profiling module, there is nothing to pause, and this succeeds.
    pub fn start() -> Result<Self> {
        let target = Target::configured()?.or_else(|| EngineAddress::running().map(Target::Engine));
        target.map_or(Ok(Self(None)), Self::on)
    }

    /// Pauses the engine at `host`, `host:port` or a socket's path.
    pub fn at(address: &str) -> Result<Self> {
        Self::on(Target::engine(address)?)
    }

    fn on(target: Target) -> Result<Self> {
        Ok(Self(Some(Lease::start(&target, Wish::Pause, None).map_err(|fault| target.explain(fault))?)))
    }

    /// Resumes, and says whether that worked. It fails while this process still holds the counters.
    pub fn finish(mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |lease| lease.finish())
    }
}

impl Drop for PauseDcgm {
    fn drop(&mut self) {
        // The process may end next, so this waits for the engine, for as long as a watch would.
        let _ = self.0.take().map(|lease| lease.finish());
    }
}
