//! GPU time by scope, as a tree of names.

use foldhash::HashMap;

use super::Row;
use super::stats::Stats;
use crate::trace::Scope;
use crate::trace::scope::rollup::{Merge, Rollup};

/// Scopes named after requests would grow without end. Past this, new names share a row in each parent.
const MAX_BYTES: usize = 16 << 20;
const OTHER: &str = "(other scopes)";

impl Merge for u64 {
    fn merge(&mut self, other: &Self) {
        *self = self.saturating_add(*other);
    }
}

#[derive(Clone, Debug, Default)]
struct Path {
    name: Box<str>,
    stats: Stats,
    children: Vec<usize>,
    other: Option<usize>,
}

#[derive(Clone, Debug)]
struct Tree {
    /// The first is the root, which stands for no scope.
    paths: Vec<Path>,
    by_hash: HashMap<u64, usize>,
    bytes: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self { paths: vec![Path::default()], by_hash: HashMap::default(), bytes: 0 }
    }
}

impl Tree {
    fn add(&mut self, scope: &Scope, nanoseconds: u64) {
        if let Some(at) = self.find(Some(scope)).or_else(|| self.place(scope)) {
            self.paths[at].stats.add(nanoseconds);
        }
    }

    fn find(&self, scope: Option<&Scope>) -> Option<usize> {
        scope.map_or(Some(0), |scope| self.by_hash.get(&scope.path()).copied())
    }

    /// `None` inside a scope that is itself among the others, whose time includes this one's.
    fn place(&mut self, scope: &Scope) -> Option<usize> {
        if self.bytes > MAX_BYTES {
            let parent = self.find(scope.parent())?;
            let other = self.paths[parent].other.unwrap_or_else(|| self.push(parent, OTHER));
            return Some(*self.paths[parent].other.insert(other));
        }
        let new: Vec<_> = scope.outwards().take_while(|scope| self.find(Some(scope)).is_none()).collect();
        let mut at = self.find(new.last()?.parent())?;
        for scope in new.iter().rev() {
            at = self.push(at, scope.name());
            self.by_hash.insert(scope.path(), at);
        }
        Some(at)
    }

    fn push(&mut self, parent: usize, name: &str) -> usize {
        let at = self.paths.len();
        self.bytes += 2 * size_of::<Path>() + name.len();
        self.paths.push(Path { name: name.into(), ..Path::default() });
        self.paths[parent].children.push(at);
        at
    }
}

#[derive(Clone, Debug, Default)]
pub struct Scopes {
    open: Rollup<u64>,
    tree: Tree,
}

impl Scopes {
    pub fn add(&mut self, scope: &Scope, nanoseconds: u64) {
        self.open.add(scope, &nanoseconds);
        self.open.retire(|scope, total| self.tree.add(scope, total));
    }

    pub fn finish(&mut self) {
        self.open.finish(|scope, total| self.tree.add(scope, total));
    }

    pub fn rows(&self, all: u64) -> Vec<Row> {
        let mut finished = self.clone();
        finished.finish();
        let paths = finished.tree.paths;
        let (mut rows, mut stack) = (Vec::new(), vec![(0, 0usize)]);
        while let Some((at, depth)) = stack.pop() {
            let path = &paths[at];
            rows.extend(path.stats.row(&path.name, all).map(|row| Row { depth: depth - 1, ..row }));
            let first = stack.len();
            stack.extend(path.children.iter().map(|&child| (child, depth + 1)));
            stack[first..]
                .sort_by_key(|&(child, _)| (paths[child].stats.total, std::cmp::Reverse(&paths[child].name)));
        }
        rows
    }
}
