//! How far each scope's work reaches on each stream, for drawing the scope over its kernels.

use std::io;

use crate::trace::scope::rollup::{Merge, Rollup};
use crate::trace::{Batch, Queue, Scope};

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub queue: Queue,
    pub start: u64,
    pub end: u64,
}

/// In order of stream: a server may make one for each request.
#[derive(Clone, Debug, Default)]
struct Reach(Vec<Span>);

impl Reach {
    #[inline]
    fn add(&mut self, new: Span) {
        let key = |span: &Span| (span.queue.stream, span.queue.device, span.queue.context);
        match self.0.binary_search_by_key(&key(&new), key) {
            Ok(at) => {
                let span = &mut self.0[at];
                (span.start, span.end) = (span.start.min(new.start), span.end.max(new.end));
            }
            Err(at) => self.0.insert(at, new),
        }
    }
}

impl Merge for Reach {
    fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|&span| self.add(span));
    }
}

#[derive(Debug, Default)]
pub struct Spans(Rollup<Reach>);

impl Spans {
    /// Takes in a batch, or with `None` the end, and draws the scopes that are over: older ones first, so that each comes
    /// before those inside it.
    pub fn add(
        &mut self,
        batch: Option<&Batch>,
        mut draw: impl FnMut(&Scope, Span) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut over = Vec::new();
        let done = |scope: &Scope, reach: Reach| over.push((scope.clone(), reach));
        match batch {
            None => self.0.finish(done),
            Some(batch) if batch.scopes.is_empty() => {}
            Some(batch) => {
                let mut reaches = vec![Reach::default(); batch.scopes.len()];
                for entry in &batch.entries {
                    if let (Some(reach), Some(queue)) =
                        (reaches.get_mut(entry.scope as usize), entry.activity.queue())
                    {
                        reach.add(Span { queue, start: entry.start, end: entry.end });
                    }
                }
                let used = batch.scopes.iter().zip(&reaches).filter(|(_, reach)| !reach.0.is_empty());
                used.for_each(|(scope, reach)| self.0.add(scope, reach));
                self.0.retire(done);
            }
        }
        over.iter()
            .rev()
            .try_for_each(|(scope, reach)| reach.0.iter().try_for_each(|&span| draw(scope, span)))
    }
}
