//! Gathers a value for each scope, its children's included, in bounded memory and linear time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Scope;

/// Scopes that have had no work for this many other scopes are taken to be over.
const GENERATION: usize = 1 << 12;

pub trait Merge: Clone + Default {
    fn merge(&mut self, other: &Self);
}

#[derive(Clone, Debug)]
struct Open<T> {
    scope: Scope,
    total: T,
    /// The part that is neither in `total` nor in the parent yet.
    fresh: Option<T>,
    recent: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Rollup<T> {
    /// The newest first: children come before their parents, and a search meets the likeliest keys soonest.
    open: BTreeMap<Reverse<u64>, Open<T>>,
    survivors: usize,
}

impl<T: Merge> Rollup<T> {
    pub fn add(&mut self, scope: &Scope, value: &T) {
        let open = self.open(scope);
        open.fresh.get_or_insert_default().merge(value);
        open.recent = true;
    }

    fn open(&mut self, scope: &Scope) -> &mut Open<T> {
        let new = || Open { scope: scope.clone(), total: T::default(), fresh: None, recent: false };
        self.open.entry(Reverse(scope.id())).or_insert_with(new)
    }

    /// Hands over the scopes that seem to be over, once enough have gathered.
    pub fn retire(&mut self, done: impl FnMut(&Scope, T)) {
        if self.open.len() >= self.survivors + GENERATION.max(self.survivors / 2) {
            self.sweep(true, done);
        }
    }

    /// Hands over every scope.
    pub fn finish(&mut self, done: impl FnMut(&Scope, T)) {
        self.sweep(false, done);
    }

    fn sweep(&mut self, keep_recent: bool, mut done: impl FnMut(&Scope, T)) {
        let mut kept = Vec::new();
        while let Some((id, mut open)) = self.open.pop_first() {
            if let Some(fresh) = open.fresh.take() {
                open.total.merge(&fresh);
                if let Some(parent) = open.scope.parent() {
                    self.add(parent, &fresh);
                }
            }
            if std::mem::take(&mut open.recent) && keep_recent {
                kept.push((id, open));
            } else {
                done(&open.scope, open.total);
            }
        }
        self.survivors = kept.len();
        self.open = kept.into_iter().collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_outlives_generations_of_children() {
        let root = Scope::inside(None, "root".into());
        let (mut rollup, mut done) = (Rollup::<u64>::default(), Vec::new());
        for _ in 0..100_000 {
            rollup.add(&Scope::inside(Some(root.clone()), "child".into()), &3);
            rollup.retire(|scope, total| done.push((scope.id(), total)));
            assert!(rollup.open.len() < 4 * GENERATION);
        }
        rollup.finish(|scope, total| done.push((scope.id(), total)));
        assert_eq!(done.pop(), Some((root.id(), 300_000)));
        assert_eq!(done.len(), 100_000);
        assert!(done.iter().all(|&(_, total)| total == 3));
    }
}
