//! Count, sum and percentiles of durations, in space that follows their spread.
//!
//! A general histogram covers its whole range from the start: some 10 KB, which 100,000 kernels cannot each afford.

use std::time::Duration;

use super::Row;

const EXACT: usize = 128;
/// 64 buckets for each doubling, so that the middle of one is within 0.8% of all in it.
const BITS: u32 = 6;

#[derive(Clone, Debug, Default)]
pub struct Stats {
    count: u64,
    pub total: u64,
    max: u64,
    /// The first [`EXACT`] samples themselves. After those, counts of the buckets from `first` on.
    values: Vec<u64>,
    first: usize,
}

#[inline]
fn bucket(value: u64) -> usize {
    let shift = (value | 1 << BITS).ilog2() - BITS;
    ((shift as usize) << BITS) + (value >> shift) as usize
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> BITS).saturating_sub(1);
    (((bucket - (shift << BITS)) as u64) << shift) + (1 << shift >> 1)
}

impl Stats {
    #[inline]
    pub fn add(&mut self, value: u64) {
        self.count += 1;
        self.total = self.total.saturating_add(value);
        self.max = self.max.max(value);
        match self.values.get_mut(bucket(value).wrapping_sub(self.first)) {
            Some(count) if self.count > EXACT as u64 + 1 => *count += 1,
            _ => self.add_rare(value),
        }
    }

    #[inline(never)]
    fn add_rare(&mut self, value: u64) {
        if self.count <= EXACT as u64 {
            return self.values.push(value);
        }
        if self.count == EXACT as u64 + 1 {
            self.first = bucket(value);
            std::mem::take(&mut self.values).into_iter().for_each(|value| self.count_in_bucket(value));
        }
        self.count_in_bucket(value);
    }

    fn count_in_bucket(&mut self, value: u64) {
        let bucket = bucket(value);
        if bucket < self.first {
            self.values.splice(..0, std::iter::repeat_n(0, self.first - bucket));
            self.first = bucket;
        }
        let at = bucket - self.first;
        self.values.resize(self.values.len().max(at + 1), 0);
        self.values[at] += 1;
    }

    /// By nearest rank.
    fn percentile(&self, percent: u64) -> u64 {
        let rank = (self.count * percent).div_ceil(100).max(1);
        if self.count <= EXACT as u64 {
            return *self.values.clone().select_nth_unstable(rank as usize - 1).1;
        }
        let mut seen = 0;
        let at = self.values.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        middle(self.first + at.unwrap_or(0)).min(self.max)
    }

    /// `None` without samples. `all` is the time of which it is a share.
    pub fn row(&self, name: &str, all: u64) -> Option<Row> {
        Some(Row {
            name: name.to_owned(),
            depth: 0,
            count: self.count,
            total: Duration::from_nanos(self.total),
            mean: Duration::from_nanos(self.total.checked_div(self.count)?),
            p50: Duration::from_nanos(self.percentile(50)),
            p99: Duration::from_nanos(self.percentile(99)),
            max: Duration::from_nanos(self.max),
            share: self.total as f64 / all.max(1) as f64,
            bytes: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::trace::seeded())]
        #[test]
        fn percentiles_are_exact_or_within_one_percent(
            samples in prop::collection::vec((any::<u64>(), 0..64u32), 1..400),
        ) {
            let mut values: Vec<u64> = samples.iter().map(|(value, shift)| value >> shift).collect();
            let mut stats = Stats::default();
            values.iter().for_each(|&value| stats.add(value));
            values.sort_unstable();
            for percent in [1, 50, 99, 100] {
                let exact = values[(values.len() * percent).div_ceil(100) - 1];
                let allowed = if values.len() <= EXACT { 0 } else { exact / 100 };
                prop_assert!(stats.percentile(percent as u64).abs_diff(exact) <= allowed);
            }
        }
    }
}
