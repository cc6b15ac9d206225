//! The options of a trace.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::session::Session;
use super::sink::Outlet;
use super::store::{Keep, Store};
use super::{Export, Kinds, Recording, Sink, Trace, engine};
use crate::{Error, Result};

/// Sets up a trace.
///
/// ```no_run
/// use std::time::Duration;
/// use gpuprof::trace::Tracer;
///
/// # fn serve_one_request() -> Duration { Duration::ZERO }
/// let recording = Tracer::new().look_back(Duration::from_secs(10)).start()?;
/// while serve_one_request() < Duration::from_secs(1) {}
/// recording.snapshot()?.save("slow-request.pftrace")?;
/// # Ok::<(), gpuprof::Error>(())
/// ```
#[must_use = "nothing is traced until `start` or `run`"]
pub struct Tracer {
    kinds: Kinds,
    keep: Option<Keep>,
    memory_limit: usize,
    files: Vec<PathBuf>,
    sinks: Vec<Box<dyn Sink + Send>>,
    rank: Option<u32>,
    flush_every: Duration,
    timeout: Duration,
}

impl Default for Tracer {
    fn default() -> Self {
        Self {
            kinds: Kinds::default(),
            keep: None,
            memory_limit: 256 << 20,
            files: Vec::new(),
            sinks: Vec::new(),
            rank: None,
            flush_every: Duration::from_secs(1),
            timeout: Duration::from_secs(5),
        }
    }
}

impl Tracer {
    /// A trace of the default [`Kinds`], kept in memory.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records only these kinds.
    pub fn kinds(self, kinds: Kinds) -> Self {
        Self { kinds, ..self }
    }

    /// Writes the trace to a file as it goes, in the [format](super::Format) that the name says. Records are then not
    /// kept in memory, except by [`look_back`](Self::look_back).
    pub fn stream_to(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Gives the records to `sink` as they come. They are then not kept in memory, except by
    /// [`look_back`](Self::look_back).
    pub fn sink(mut self, sink: impl Sink + Send + 'static) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    /// Keeps only the records of the last `window`, for [`Recording::snapshot`]. At the memory limit, the oldest go.
    pub fn look_back(self, window: Duration) -> Self {
        Self { keep: Some(Keep::Last(window)), ..self }
    }

    /// Keeps the summary and no records.
    pub fn summary_only(self) -> Self {
        Self { keep: Some(Keep::Nothing), ..self }
    }

    /// How many bytes of records to keep in memory. The default of 256 MiB holds about three million.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// The process's rank in a distributed job, by which Holistic Trace Analysis tells its files apart.
    pub fn rank(self, rank: u32) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// How often records are fetched from CUPTI when few come. The default is a second, and the least is 10 ms.
    pub fn flush_every(self, period: Duration) -> Self {
        Self { flush_every: period.max(Duration::from_millis(10)), ..self }
    }

    /// How long to wait for launched GPU work when the trace is read or ends. The default is five seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Starts tracing the whole process, and initialises the CUDA driver if the program has not yet.
    ///
    /// # Errors
    ///
    /// [`Error::Conflict`] under another CUPTI tool or beside counters, [`Error::Setup`] with no driver or no CUPTI, and
    /// those of [`Export::create`].
    pub fn start(self) -> Result<Recording> {
        engine::usable()?;
        if (self.kinds & Kinds::all()).is_empty() {
            return Err(Error::InvalidInput("a trace of no kinds would record nothing".into()));
        }
        let files =
            self.files.into_iter().map(|path| Outlet::new(Box::new(Export::create(&path)?), Some(path)));
        let sinks = self.sinks.into_iter().map(|sink| Outlet::new(sink, None));
        let outlets = files.chain(sinks).collect::<Result<Vec<_>>>()?;
        let keep = self.keep.unwrap_or(if outlets.is_empty() { Keep::First } else { Keep::Nothing });
        let store = Store::new(keep, self.memory_limit);
        Recording::start(Session::new(self.kinds, self.rank, self.flush_every, store, outlets), self.timeout)
    }

    /// As [`trace`](fn@super::trace), with these options.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> (T, Result<Trace>) {
        let recording = self.start();
        let output = work();
        (output, recording.and_then(Recording::finish))
    }
}

impl fmt::Debug for Tracer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kinds, keep, files, .. } = self;
        f.debug_struct("Tracer")
            .field("kinds", kinds)
            .field("keep", keep)
            .field("files", files)
            .finish_non_exhaustive()
    }
}
