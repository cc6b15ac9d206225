//! Spreads slices over lanes so that none overlaps another, since Perfetto drops those that do.
//!
//! Lanes of one name are drawn as one track, only as tall as it needs to be, so a lane too many does no harm.

/// More would make each slice's search slow. Past this, a new lane takes the place of the one that ended first.
const MAX_LANES: usize = 32;

#[derive(Debug, Default)]
pub struct Lanes {
    /// Each lane's id, and the time from its first slice to its last.
    lanes: Vec<(u64, u64, u64)>,
}

impl Lanes {
    /// Takes room from `start` to `end` on a lane that has it.
    #[inline]
    pub fn find(&mut self, start: u64, end: u64) -> Option<u64> {
        // At equal times Perfetto goes by the order in the file, so a slice may touch only one that was written before.
        let (id, first, last) =
            self.lanes.iter_mut().find(|(_, first, last)| start >= *last || end < *first)?;
        (*first, *last) = (start.min(*first), end.max(*last));
        Some(*id)
    }

    /// Adds a lane that holds one slice.
    pub fn add(&mut self, id: u64, start: u64, end: u64) {
        let full = self.lanes.len() == MAX_LANES;
        match self.lanes.iter_mut().min_by_key(|lane| lane.2) {
            Some(oldest) if full => *oldest = (id, start, end),
            _ => self.lanes.push((id, start, end)),
        }
    }
}
