//! A trace that has been collected.

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::export::io_error;
use super::{Activity, Batch, Export, Info, Record, Sink, Summarizer, Summary, readings};
use crate::watch::Reading;
use crate::{Error, Result};

/// Records and their summary.
#[derive(Clone)]
pub struct Trace {
    info: Info,
    /// `None` if records were not kept.
    batches: Option<Vec<Arc<Batch>>>,
    summary: Summary,
}

impl Trace {
    /// Without a summary, it is made from the records.
    pub(super) fn new(info: Info, batches: Option<Vec<Arc<Batch>>>, summary: Option<Summary>) -> Self {
        let summary = summary.unwrap_or_else(|| {
            let mut summarizer = Summarizer::new();
            batches.iter().flatten().for_each(|batch| summarizer.add(batch));
            summarizer.summary_with(&info)
        });
        Self { info, batches, summary }
    }

    /// Where the time went. It also covers records that were streamed, or not kept.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The process, its GPUs, and what was lost.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The records that were kept in memory, in no particular order.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.batches.iter().flatten().flat_map(|batch| batch.records())
    }

    /// The kernels among [`records`](Self::records), in the order in which they began.
    pub fn kernels(&self) -> Vec<Record<'_>> {
        let mut kernels: Vec<_> =
            self.records().filter(|r| matches!(r.activity, Activity::Kernel(_))).collect();
        kernels.sort_by_key(|kernel| kernel.start);
        kernels
    }

    /// Adds a [watch](crate::watch)'s values as counter tracks, beside the work of the GPU that has the same UUID. A
    /// blank value adds nothing, and neither does a trace that kept no records.
    pub fn add_reading(&mut self, reading: &Reading) {
        if let Some(batches) = &mut self.batches {
            batches.push(Arc::new(readings::batch(reading, &self.info)));
        }
    }

    /// Writes a file in the [format](super::Format) that its name says. An earlier file is replaced only on success.
    ///
    /// # Errors
    ///
    /// Those of [`Export::create`], [`Error::Io`] if writing fails, and [`Error::InvalidInput`] if the trace kept no
    /// records because it was streamed or only summarised.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if self.batches.is_none() {
            let why = "this trace has no records to save: it was streamed, or kept only a summary";
            return Err(Error::InvalidInput(why.into()));
        }
        self.write_to(&mut Export::create(path)?).map_err(|error| io_error(path, error))
    }

    /// Gives the records to a sink, such as an [`Export`] to memory, and finishes it.
    ///
    /// # Errors
    ///
    /// The sink's.
    pub fn write_to(&self, sink: &mut (impl Sink + ?Sized)) -> io::Result<()> {
        self.batches.iter().flatten().try_for_each(|batch| sink.write(&self.info, batch))?;
        sink.finish(&self.info)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let records: usize = self.batches.iter().flatten().map(|batch| batch.entries.len()).sum();
        f.debug_struct("Trace").field("info", &self.info).field("records", &records).finish_non_exhaustive()
    }
}
