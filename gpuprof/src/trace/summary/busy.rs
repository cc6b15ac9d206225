//! The time covered by intervals that overlap and come out of order, in bounded memory.

/// This many of the latest separate intervals are remembered, so that a late one can be placed exactly.
const REMEMBERED: usize = 1 << 15;

#[derive(Debug, Default)]
pub struct Busy {
    /// Sorted, and apart from each other.
    merged: Vec<(u64, u64)>,
    /// Those that came out of order.
    late: Vec<(u64, u64)>,
    /// What has been forgotten: its start, its end, and how much of it was busy.
    past: Option<(u64, u64, u64)>,
}

impl Busy {
    #[inline]
    pub fn add(&mut self, start: u64, end: u64) {
        match self.merged.last_mut() {
            Some(last) if start < last.0 => self.late.push((start, end)),
            Some(last) if start <= last.1 => last.1 = last.1.max(end),
            _ => self.merged.push((start, end)),
        }
    }

    /// Call it now and then.
    pub fn compact(&mut self) {
        if self.late.len() >= REMEMBERED / 4 || self.merged.len() >= 2 * REMEMBERED {
            self.merge();
            self.forget(self.merged.len().saturating_sub(REMEMBERED));
        }
        // A GPU with this much work will have more. Room costs nothing until it is written, and doubling costs copies.
        if self.merged.len() >= REMEMBERED / 64 {
            self.merged.reserve(2 * REMEMBERED - self.merged.len());
        }
    }

    /// How many merged intervals end before any late one begins.
    fn untouched(&self) -> usize {
        let earliest = self.late.iter().map(|late| late.0).min();
        earliest
            .map_or(self.merged.len(), |earliest| self.merged.partition_point(|merged| merged.1 < earliest))
    }

    fn merge(&mut self) {
        let untouched = self.untouched();
        let mut rest = std::mem::take(&mut self.late);
        rest.extend(self.merged.drain(untouched..));
        // The stable sort finds the runs that are in order already.
        rest.sort_by_key(|interval| interval.0);
        rest.drain(..).for_each(|(start, end)| self.add(start, end));
        self.late = rest;
    }

    fn forget(&mut self, count: usize) {
        self.past = extend(self.past, self.merged.drain(..count).as_slice());
    }

    /// Busy and idle time.
    pub fn totals(&self) -> (u64, u64) {
        let (settled, touched) = self.merged.split_at(self.untouched());
        let mut rest = Self { merged: touched.to_vec(), late: self.late.clone(), past: None };
        rest.merge();
        let all = extend(extend(self.past, settled), &rest.merged);
        all.map_or((0, 0), |(first, last, busy)| (busy, last - first - busy))
    }
}

/// Adds intervals that are sorted and apart. Those too late to be placed are taken to have filled idle time.
fn extend(past: Option<(u64, u64, u64)>, intervals: &[(u64, u64)]) -> Option<(u64, u64, u64)> {
    let (Some(&(start, _)), Some(&(_, end))) = (intervals.first(), intervals.last()) else { return past };
    let covered = intervals.iter().map(|(start, end)| end - start).sum();
    let (first, last, busy) = past.unwrap_or((start, start, 0));
    let (first, last) = (start.min(first), end.max(last));
    Some((first, last, busy.saturating_add(covered).min(last - first)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::trace::seeded())]
        #[test]
        fn any_order_gives_the_union(intervals in prop::collection::vec((0..2000u64, 0..60u64), 1..80)) {
            let mut busy = Busy::default();
            intervals.iter().for_each(|&(start, length)| busy.add(start, start + length));
            let covered = (0..2100).filter(|t| intervals.iter().any(|&(s, length)| (s..s + length).contains(t)));
            let first = intervals.iter().map(|i| i.0).min().unwrap();
            let last = intervals.iter().map(|i| i.0 + i.1).max().unwrap();
            let covered = covered.count() as u64;
            prop_assert_eq!(busy.totals(), (covered, last - first - covered));
        }
    }

    #[test]
    fn a_long_run_stays_exact_and_small() {
        let mut busy = Busy::default();
        for block in 0..2000u64 {
            for at in (0..500).rev().map(|index| (block * 500 + index) * 10) {
                busy.add(at, at + 4);
                busy.add(at + 2, at + 7);
            }
            busy.compact();
            assert!(busy.merged.len() + busy.late.len() < 3 * REMEMBERED);
        }
        assert_eq!(busy.totals(), (7_000_000, 3_000_000 - 3));
    }
}
