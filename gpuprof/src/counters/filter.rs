//! Decides which launches are profiled, and keeps count of the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pattern::Pattern;
use super::{SkipReason, Skipped};

/// Kernels that wait for their peers on other GPUs, which replay never lets run.
pub(super) const COLLECTIVES: &str = "nccl|nvshmem|deep_ep|cross_device_reduce|all_reduce|allreduce";
/// Past this many distinct names, skipped launches are counted under one.
const MAX_SKIPPED_NAMES: usize = 10_000;

#[derive(Clone, Debug)]
pub(super) struct Filter {
    pub names: Pattern,
    pub hanging: Option<Pattern>,
    pub skip: u64,
    pub count: u64,
    pub limit: u64,
    pub thread: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Selector {
    filter: Filter,
    matched: u64,
    taken: u64,
    skipped: BTreeMap<(SkipReason, Arc<str>), u64>,
}

impl Selector {
    pub(super) fn new(filter: Filter) -> Self {
        Self { filter, matched: 0, taken: 0, skipped: BTreeMap::new() }
    }

    /// The index of this launch among the profiled ones. `obstacle` is what rules it out, whatever its name.
    pub(super) fn select(
        &mut self,
        name: &Arc<str>,
        thread: usize,
        obstacle: Option<SkipReason>,
    ) -> Option<u64> {
        self.decide(name, thread, obstacle).map_err(|reason| self.skip(name, reason)).ok()
    }

    fn decide(&mut self, name: &str, thread: usize, obstacle: Option<SkipReason>) -> Result<u64, SkipReason> {
        let filter = &self.filter;
        if filter.thread.is_some_and(|only| only != thread) {
            return Err(SkipReason::OtherThread);
        }
        // A graph may hold the very kernels that the filter asks for.
        if obstacle != Some(SkipReason::Graph) && !filter.names.matches(name) {
            return Err(SkipReason::Filtered);
        }
        if let Some(obstacle) = obstacle {
            return Err(obstacle);
        }
        if self.may_hang(name) {
            return Err(SkipReason::WouldHang);
        }
        self.matched += 1;
        if self.matched <= filter.skip || self.is_spent() {
            return Err(SkipReason::Filtered);
        }
        if self.taken >= filter.limit {
            return Err(SkipReason::Limit);
        }
        self.taken += 1;
        Ok(self.taken - 1)
    }

    pub(super) fn may_hang(&self, name: &str) -> bool {
        self.filter.hanging.as_ref().is_some_and(|hanging| hanging.matches(name))
    }

    /// Whether no further launch will ever be profiled.
    pub(super) fn is_spent(&self) -> bool {
        self.taken >= self.filter.count
    }

    pub(super) fn skip(&mut self, name: &Arc<str>, reason: SkipReason) {
        let mut key = (reason, name.clone());
        if self.skipped.len() >= MAX_SKIPPED_NAMES && !self.skipped.contains_key(&key) {
            key.1 = "(other kernels)".into();
        }
        *self.skipped.entry(key).or_default() += 1;
    }

    /// What was skipped since the last call. The cap starts afresh, since the kernels that filled it go with these.
    pub(super) fn take_skipped(&mut self, kernels_taken: u64) -> Vec<Skipped> {
        self.filter.limit = self.filter.limit.saturating_add(kernels_taken);
        let skipped = std::mem::take(&mut self.skipped).into_iter();
        skipped
            .map(|((reason, name), launches)| Skipped { name: name.to_string(), reason, launches })
            .collect()
    }
}
