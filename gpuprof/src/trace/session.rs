//! One trace's share of the records: its summary, what it keeps, and its sinks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::batch::Entry;
use super::sink::Outlet;
use super::store::Store;
use super::{Batch, Gpu, Info, Kinds, Losses, Summarizer, Summary, Trace, readings};
use crate::Result;
use crate::watch::Reading;

#[derive(Debug)]
pub struct Session {
    pub id: u64,
    pub kinds: Kinds,
    /// It waits for its last records, and wants no new ones made.
    pub quiet: bool,
    pub flush_every: Duration,
    /// For the sinks, which get the whole run.
    info: Info,
    /// Since the last `take`, as are the summary and the store.
    losses: Losses,
    taken: Duration,
    summarizer: Summarizer,
    store: Store,
    outlets: Vec<Outlet>,
    /// Records that ended before this belong only to the traces that were running then.
    since: u64,
}

impl Session {
    pub fn new(
        kinds: Kinds,
        rank: Option<u32>,
        flush_every: Duration,
        store: Store,
        outlets: Vec<Outlet>,
    ) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let program =
            std::env::current_exe().ok().and_then(|path| Some(path.file_name()?.display().to_string()));
        Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            kinds,
            quiet: false,
            flush_every,
            info: Info {
                pid: std::process::id(),
                program: program.unwrap_or_default(),
                rank,
                ..Info::default()
            },
            losses: Losses::default(),
            taken: Duration::ZERO,
            summarizer: Summarizer::new(),
            store,
            outlets,
            since: 0,
        }
    }

    pub fn begin(&mut self, cupti_version: u32, now: u64, after_others: bool) {
        self.info.cupti_version = cupti_version;
        self.info.start = Duration::from_nanos(now);
        self.since = if after_others { now } else { 0 };
    }

    /// Lets the sinks know that the trace has begun, so that even an early crash leaves a journal.
    pub fn announce(&mut self) {
        let nothing = Arc::default();
        self.outlets.iter_mut().for_each(|outlet| outlet.send(&self.info, &nothing));
    }

    pub fn add_reading(&mut self, reading: &Reading, now: u64) {
        self.add(&Arc::new(readings::batch(reading, &self.info)), now);
    }

    /// The part of a batch that belongs to this trace.
    fn share(&self, batch: &Arc<Batch>) -> Arc<Batch> {
        let Self { kinds, since, .. } = *self;
        let wanted = |entry: &Entry| kinds.contains(entry.activity.kinds());
        match batch.entries.iter().all(|entry| wanted(entry) && entry.start >= since) {
            true => batch.clone(),
            false => Arc::new(batch.filter_map(|entry| entry.since(since).filter(wanted))),
        }
    }

    pub fn add(&mut self, batch: &Arc<Batch>, now: u64) {
        let batch = &self.share(batch);
        if !batch.entries.is_empty() {
            self.summarizer.add(batch);
            self.store.add(batch, now);
            self.outlets.iter_mut().for_each(|outlet| outlet.send(&self.info, batch));
        }
    }

    pub fn note(&mut self, losses: &Losses, gpus: &[Gpu]) {
        let scoped = self.kinds.intersects(Kinds::SCOPES | Kinds::NVTX);
        let losses = Losses { unknown_scope: if scoped { losses.unknown_scope } else { 0 }, ..*losses };
        self.losses.add(&losses);
        self.info.losses.add(&losses);
        if self.info.gpus != gpus {
            self.info.gpus = gpus.to_vec();
        }
    }

    /// As a trace taken now would have it.
    fn info(&mut self, now: u64) -> Info {
        let slow_sink = self.outlets.iter().map(Outlet::missed).max().unwrap_or(0);
        let losses = Losses { over_limit: self.store.lost(now), slow_sink, ..self.losses };
        Info { losses, start: self.info.start.max(self.taken), ..self.info.clone() }
    }

    pub fn summary(&mut self, now: u64) -> Summary {
        let info = self.info(now);
        self.summarizer.summary_with(&info)
    }

    /// The parts of a [`Trace`] of what is kept now, and of the scopes still `open`. A look-back trace is left to make
    /// its summary from those.
    pub fn snapshot(
        &mut self,
        now: u64,
        open: &Arc<Batch>,
    ) -> (Info, Option<Vec<Arc<Batch>>>, Option<Summary>) {
        let summary = (!self.store.looks_back()).then(|| self.summary(now));
        (self.info(now), self.store.batches(now, Some(self.share(open))), summary)
    }

    pub fn take(&mut self, now: u64) -> Trace {
        let info = self.info(now);
        let summary = std::mem::take(&mut self.summarizer).summary_with(&info);
        let trace = Trace::new(info, self.store.batches(now, None), Some(summary));
        self.store.clear();
        (self.losses, self.taken) = (Losses::default(), Duration::from_nanos(now));
        trace
    }

    /// Lets every sink finish, and returns the first error.
    pub fn close_sinks(&mut self, cut_short: bool, patience: Duration) -> Result<()> {
        self.info.cut_short |= cut_short;
        self.outlets.iter_mut().for_each(|outlet| outlet.close(&self.info));
        self.outlets.iter_mut().map(|outlet| outlet.wait(patience)).fold(Ok(()), Result::and)
    }
}
