//! Names for parts of the program, and the way from a GPU record back to one.
//!
//! A thread logs when it enters and leaves scopes. CUPTI times each call, and gives GPU work the correlation id of the
//! call that launched it. Joining the two later costs a launch nothing.

pub(crate) mod log;
pub(super) mod rollup;
mod stack;
pub(super) mod timeline;

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Attributes the GPU work that this thread launches to `name`, until the guard is dropped.
///
/// Scopes nest, and may begin before a trace does. In async code, use the `tracing` feature's layer instead.
///
/// ```
/// let _forward = gpuprof::scope("forward");
/// for layer in 0..4 {
///     let _layer = gpuprof::scope(format!("layer {layer}"));
///     // Kernels launched here count for `forward` and for this layer.
/// }
/// ```
pub fn scope(name: impl Into<Cow<'static, str>>) -> Entered {
    Entered::new(Scope::new(name))
}

/// A named piece of the program's work, such as one request. Any thread may enter it, any number of times.
///
/// ```
/// use gpuprof::trace::Scope;
///
/// let request = Scope::new("request");
/// std::thread::scope(|threads| {
///     threads.spawn(|| {
///         let _inside = request.enter();
///         assert_eq!(Scope::new("decode").parent(), Some(&request));
///     });
/// });
/// ```
#[derive(Clone)]
pub struct Scope(Arc<Node>);

struct Node {
    /// Greater than the parent's.
    id: u64,
    /// A hash of the names from the outermost scope down to this one.
    path: u64,
    name: Cow<'static, str>,
    parent: Option<Scope>,
}

impl Scope {
    /// A scope inside the one that this thread is in. Nothing is attributed to it until it is entered.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        Self::inside(Self::current(), name.into())
    }

    /// The innermost scope that this thread is in.
    pub fn current() -> Option<Self> {
        log::current()
    }

    /// Attributes the GPU work that this thread launches to the scope, until the guard is dropped.
    pub fn enter(&self) -> Entered {
        Entered::new(self.clone())
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The scope that it was made in.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// A number that tells it from the process's other scopes of the same name.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn inside(parent: Option<Self>, name: Cow<'static, str>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self::with_id(NEXT.fetch_add(1, Ordering::Relaxed), parent, name)
    }

    pub(super) fn with_id(id: u64, parent: Option<Self>, name: Cow<'static, str>) -> Self {
        let path =
            foldhash::quality::FixedState::default().hash_one((parent.as_ref().map(Self::path), &*name));
        Self(Arc::new(Node { id, path, name, parent }))
    }

    pub(super) fn path(&self) -> u64 {
        self.0.path
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Node>() + 32 + self.name().len()
    }

    /// This scope, then those around it.
    pub(super) fn outwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.parent())
    }
}

impl Drop for Node {
    /// A loop, since recursion would overflow the stack on deep nesting.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut node) = next.and_then(|scope| Arc::into_inner(scope.0)) {
            next = node.parent.take();
        }
    }
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Scope {}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scope({:?} #{})", self.name(), self.id())
    }
}

/// A thread's stay in a [`Scope`]. It ends when this is dropped, so it stays on its thread:
///
/// ```compile_fail,E0277
/// let guard = gpuprof::scope("request");
/// std::thread::spawn(move || drop(guard));
/// ```
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Entered {
    id: u64,
    not_send: PhantomData<*const ()>,
}

impl Entered {
    fn new(scope: Scope) -> Self {
        let id = scope.id();
        log::enter(scope);
        Self { id, not_send: PhantomData }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        log::exit(self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guards_may_end_in_any_order() {
        let outer = scope("outer");
        let inner = scope("inner");
        drop(outer);
        assert_eq!(Scope::current().unwrap().name(), "inner");
        assert_eq!(Scope::current().unwrap().parent().unwrap().name(), "outer");
        drop(inner);
        assert_eq!(Scope::current(), None);
    }

    #[test]
    fn a_million_levels_are_freed_without_recursion() {
        let deepest = (0..1_000_000).fold(None, |parent, _| Some(Scope::inside(parent, "level".into())));
        assert_eq!(deepest.unwrap().outwards().count(), 1_000_000);
    }
}
