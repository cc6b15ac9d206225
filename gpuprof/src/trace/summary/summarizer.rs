//! Builds a summary from batches.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use super::busy::Busy;
use super::scopes::Scopes;
use super::stats::Stats;
use super::{GpuTime, Row, Summary};
use crate::trace::name::{Name, NameTable};
use crate::trace::{Activity, Batch, Info, Losses, Sink};

const UNSET: usize = usize::MAX;

#[derive(Debug)]
struct Named {
    name: Name,
    stats: Stats,
    bytes: Option<u64>,
}

/// A [`Sink`] that makes a [`Summary`]. Every trace has its own; this is for [journals](crate::trace::Journal).
///
/// It can be given the traces of several processes, each finished before the next.
#[derive(Debug, Default)]
pub struct Summarizer {
    named: Vec<Named>,
    /// Kernels, then transfers: a kernel may have any name.
    by_name: [NameTable<usize>; 2],
    scopes: Scopes,
    busy: BTreeMap<u32, Busy>,
    /// Of the trace being written.
    info: Info,
    /// Of the traces that have been finished.
    gpus: Vec<GpuTime>,
    losses: Losses,
    cut_short: bool,
}

impl Summarizer {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// The summary of all that it has been given.
    pub fn summary(&self) -> Summary {
        self.summary_with(&self.info)
    }

    pub(in crate::trace) fn add(&mut self, batch: &Batch) {
        let mut rows = vec![[UNSET; 2]; batch.names.len()];
        let mut in_scopes = vec![None::<u64>; batch.scopes.len()];
        // The next record is most likely of the same GPU.
        let mut current: Option<(u32, &mut Busy)> = None;
        for entry in &batch.entries {
            let (device, bytes) = match &entry.activity {
                Activity::Kernel(kernel) => (kernel.queue.device, None),
                Activity::Memcpy(transfer) | Activity::Memset(transfer) => {
                    (transfer.queue.device, Some(transfer.bytes))
                }
                _ => continue,
            };
            let table = usize::from(bytes.is_some());
            let row = &mut rows[entry.name as usize][table];
            if *row == UNSET {
                *row = find(&mut self.by_name[table], &mut self.named, &batch.names[entry.name as usize]);
            }
            let (named, nanoseconds) = (&mut self.named[*row], entry.nanoseconds());
            named.stats.add(nanoseconds);
            if let Some(bytes) = bytes {
                named.bytes = Some(named.bytes.unwrap_or(0).saturating_add(bytes));
            }
            if let Some(total) = in_scopes.get_mut(entry.scope as usize) {
                *total = Some(total.unwrap_or(0).saturating_add(nanoseconds));
            }
            let busy = match current {
                Some((same, busy)) if same == device => busy,
                _ => self.busy.entry(device).or_default(),
            };
            busy.add(entry.start, entry.end);
            current = Some((device, busy));
        }
        self.busy.values_mut().for_each(Busy::compact);
        for (scope, total) in batch.scopes.iter().zip(in_scopes) {
            if let Some(total) = total {
                self.scopes.add(scope, total);
            }
        }
    }

    fn gpu_times<'a>(&'a self, info: &'a Info) -> impl Iterator<Item = GpuTime> + 'a {
        self.busy.iter().map(|(&device, busy)| {
            let (busy, idle) = busy.totals();
            let name = info.gpus.iter().find(|gpu| gpu.device == device).map(|gpu| gpu.name.clone());
            GpuTime {
                pid: info.pid,
                device,
                name,
                busy: Duration::from_nanos(busy),
                idle: Duration::from_nanos(idle),
            }
        })
    }

    pub(in crate::trace) fn summary_with(&self, info: &Info) -> Summary {
        let all = self.named.iter().fold(0u64, |sum, named| sum.saturating_add(named.stats.total));
        let row =
            |named: &Named| Some(Row { bytes: named.bytes, ..named.stats.row(named.name.text(), all)? });
        let mut rows: Vec<_> = self.named.iter().filter_map(row).collect();
        rows.sort_by(|a, b| b.total.cmp(&a.total).then_with(|| a.name.cmp(&b.name)));
        let (kernels, transfers) = rows.into_iter().partition(|row| row.bytes.is_none());
        let mut losses = self.losses;
        losses.add(&info.losses);
        Summary {
            kernels,
            transfers,
            scopes: self.scopes.rows(all),
            gpus: self.gpus.iter().cloned().chain(self.gpu_times(info)).collect(),
            losses,
            cut_short: self.cut_short || info.cut_short,
        }
    }
}

#[inline(never)]
fn find(table: &mut NameTable<usize>, named: &mut Vec<Named>, name: &Name) -> usize {
    let other = (table.is_full() && table.get(name).is_none()).then(|| Name::new("(other kernels)"));
    let name = other.as_ref().unwrap_or(name);
    table.get_or_insert_with(name, || {
        named.push(Named { name: name.clone(), stats: Stats::default(), bytes: None });
        named.len() - 1
    })
}

impl Sink for Summarizer {
    fn write(&mut self, info: &Info, batch: &Batch) -> io::Result<()> {
        if self.info != *info {
            self.info = info.clone();
        }
        self.add(batch);
        Ok(())
    }

    /// The next process has scope ids and GPU numbers of its own.
    fn finish(&mut self, info: &Info) -> io::Result<()> {
        let gpus: Vec<_> = self.gpu_times(info).collect();
        self.gpus.extend(gpus);
        self.busy.clear();
        self.scopes.finish();
        self.losses.add(&info.losses);
        self.cut_short |= info.cut_short;
        self.info = Info::default();
        Ok(())
    }
}
