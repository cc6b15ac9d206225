//! Consumers of records, each on a thread of its own behind a bounded queue.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::batch::Backlog;
use super::{Batch, Info, lock};
use crate::callbacks::catch;
use crate::{Error, Result};

const QUEUE_BYTES: usize = 16 << 20;

/// Something that takes a trace's records as they come.
///
/// ```no_run
/// use gpuprof::trace::{Batch, Info, Sink, Tracer};
///
/// struct SlowKernels;
///
/// impl Sink for SlowKernels {
///     fn write(&mut self, _: &Info, batch: &Batch) -> std::io::Result<()> {
///         for record in batch.records().filter(|record| record.duration.as_millis() > 50) {
///             eprintln!("{} took {:?} in {:?}", record.name, record.duration, record.scope);
///         }
///         Ok(())
///     }
/// }
///
/// let recording = Tracer::new().sink(SlowKernels).start()?;
/// # Ok::<(), gpuprof::Error>(())
/// ```
///
/// Under a [`Tracer`](super::Tracer), a sink has a thread to itself. Once 16 MiB of records wait for it, further ones
/// are counted in [`Losses::slow_sink`](super::Losses::slow_sink). After an error or a panic it is not called again, and
/// finishing the trace reports that.
pub trait Sink {
    /// Takes some records, or none. `info` is what is known so far.
    fn write(&mut self, info: &Info, batch: &Batch) -> io::Result<()>;

    /// Ends the trace. `info` is final.
    fn finish(&mut self, info: &Info) -> io::Result<()> {
        let _ = info;
        Ok(())
    }
}

#[derive(Debug, Default)]
struct Queue {
    backlog: Backlog,
    info: Arc<Info>,
    /// No more is coming: because the trace has ended, or because it never began.
    closed: Option<Ending>,
    written: u64,
    result: Option<Result<()>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Finish,
    Abandon,
}

#[derive(Debug, Default)]
struct Channel {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Channel {
    fn edit(&self, edit: impl FnOnce(&mut Queue)) {
        edit(&mut lock(&self.queue));
        self.changed.notify_all();
    }

    fn serve(&self, sink: &mut dyn Sink) -> io::Result<()> {
        loop {
            let idle = |queue: &mut Queue| queue.backlog.batches().is_empty() && queue.closed.is_none();
            let mut queue =
                self.changed.wait_while(lock(&self.queue), idle).unwrap_or_else(PoisonError::into_inner);
            let (next, info, closed) = (queue.backlog.pop_oldest(), queue.info.clone(), queue.closed);
            queue.written += 1;
            drop(queue);
            match next {
                _ if closed == Some(Ending::Abandon) => return Ok(()),
                Some(batch) => sink.write(&info, &batch)?,
                None => return sink.finish(&info),
            }
        }
    }
}

/// The collector's end of a sink.
#[derive(Debug)]
pub(super) struct Outlet {
    channel: Arc<Channel>,
    thread: Option<JoinHandle<()>>,
    missed: u64,
}

impl Outlet {
    /// `path` is for the error, where the sink writes a file.
    pub fn new(mut sink: Box<dyn Sink + Send>, path: Option<PathBuf>) -> Result<Self> {
        let channel = Arc::<Channel>::default();
        let shared = channel.clone();
        let serve = move || {
            let served = catch(|| shared.serve(&mut *sink));
            let dropped = catch(move || drop(sink));
            let result = match (dropped.and(served), path) {
                (Ok(Ok(())), _) => Ok(()),
                (Ok(Err(error)), Some(path)) => Err(super::export::io_error(&path, error)),
                (Ok(Err(error)), None) => Err(Error::Incomplete(format!("a sink failed: {error}"))),
                (Err(message), _) => Err(Error::Panicked(message)),
            };
            shared.edit(|queue| (queue.backlog, queue.result) = (Backlog::default(), Some(result)));
        };
        let thread = std::thread::Builder::new().name("gpuprof-sink".into()).spawn(serve);
        let thread = thread.map_err(|error| Error::Incomplete(format!("no thread for a sink: {error}")))?;
        Ok(Self { channel, thread: Some(thread), missed: 0 })
    }

    pub fn missed(&self) -> u64 {
        self.missed
    }

    pub fn send(&mut self, info: &Info, batch: &Arc<Batch>) {
        self.channel.edit(|queue| {
            if queue.result.is_some() || queue.backlog.bytes() >= QUEUE_BYTES {
                self.missed += batch.entries.len() as u64;
            } else {
                queue.backlog.push(batch.clone());
            }
            update(queue, info, self.missed);
        });
    }

    pub fn close(&mut self, info: &Info) {
        self.channel.edit(|queue| {
            update(queue, info, self.missed);
            queue.closed.get_or_insert(Ending::Finish);
        });
    }

    /// Waits for the sink to finish, as long as it takes a batch at least every `patience`.
    pub fn wait(&mut self, patience: Duration) -> Result<()> {
        let mut queue = lock(&self.channel.queue);
        let result = loop {
            let written = queue.written;
            let waited =
                self.channel.changed.wait_timeout_while(queue, patience, |queue| queue.result.is_none());
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            match &queue.result {
                Some(result) => break result.clone(),
                None if queue.written > written => {}
                None => return Err(Error::Timeout { what: "a write to a sink".into(), after: patience }),
            }
        };
        drop(queue);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        result
    }
}

fn update(queue: &mut Queue, info: &Info, missed: u64) {
    if queue.info.losses.slow_sink != missed || *queue.info != *info {
        let mut info = info.clone();
        info.losses.slow_sink = missed;
        queue.info = Arc::new(info);
    }
}

impl Drop for Outlet {
    /// A trace that failed to start must replace no file, and leave none behind.
    fn drop(&mut self) {
        if lock(&self.channel.queue).closed.is_none() {
            self.channel.edit(|queue| queue.closed = Some(Ending::Abandon));
            let _ = self.wait(Duration::from_secs(1));
        }
    }
}
