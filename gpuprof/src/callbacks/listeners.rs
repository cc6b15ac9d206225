//! The list of listeners, which every callback reads and which seldom changes.
//!
//! Each thread keeps a copy of its own, so that reading it takes one atomic exchange and no shared cache line. A copy owns
//! its listeners, so a closure is never freed while it runs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use try_lock::TryLock;

use super::hub::Listener;

struct List {
    version: u64,
    listeners: Arc<[Arc<Listener>]>,
}

#[inline]
fn is_outdated(version: u64) -> bool {
    version != VERSION.load(Ordering::Relaxed)
}

/// Where a thread keeps its copy. The thread has it locked during a callback.
#[derive(Default)]
#[repr(align(128))]
struct Shelf(TryLock<Option<List>>);

impl Shelf {
    #[cold]
    fn take_outdated(&self) -> Option<List> {
        self.0.try_lock()?.take_if(|list| is_outdated(list.version))
    }
}

struct Shared {
    listeners: Option<Arc<[Arc<Listener>]>>,
    shelves: Vec<Arc<Shelf>>,
}

/// Callbacks take this lock, so nothing that can wait, or free a closure, is done under it.
static SHARED: Mutex<Shared> = Mutex::new(Shared { listeners: None, shelves: Vec::new() });
/// It changes only under that lock.
static VERSION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static SHELF: Arc<Shelf> = vacant_shelf();
}

fn shared() -> MutexGuard<'static, Shared> {
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// That of a thread that has ended, or else a new one.
fn vacant_shelf() -> Arc<Shelf> {
    let shelves = &mut shared().shelves;
    shelves.iter().find(|shelf| Arc::strong_count(shelf) == 1).cloned().unwrap_or_else(|| {
        let shelf = Arc::<Shelf>::default();
        shelves.push(shelf.clone());
        shelf
    })
}

#[cold]
fn copy() -> List {
    let shared = shared();
    List { version: VERSION.load(Ordering::Relaxed), listeners: shared.listeners.clone().unwrap_or_default() }
}

pub(super) fn all() -> Arc<[Arc<Listener>]> {
    copy().listeners
}

#[inline]
pub(super) fn for_each(work: impl Fn(&Listener)) {
    let from_shelf = SHELF.try_with(|shelf| {
        let mut held = shelf.0.try_lock()?;
        let list = match &mut *held {
            Some(list) if !is_outdated(list.version) => list,
            outdated => outdated.insert(copy()),
        };
        list.listeners.iter().for_each(|listener| work(listener));
        let version = list.version;
        drop(held);
        if is_outdated(version) {
            shelf.take_outdated();
        }
        Some(())
    });
    // The thread is exiting, or another is looking at its shelf.
    if from_shelf != Ok(Some(())) {
        all().iter().for_each(|listener| work(listener));
    }
}

/// The caller must own any listener that `edit` takes out.
pub(super) fn edit(edit: impl FnOnce(&mut Vec<Arc<Listener>>)) {
    let mut shared = shared();
    let mut listeners = shared.listeners.as_deref().unwrap_or_default().to_vec();
    edit(&mut listeners);
    shared.listeners = Some(listeners.into());
    VERSION.fetch_add(1, Ordering::SeqCst);
}

/// Drops the outdated copies of the threads that are not in a callback. The others drop theirs when they return.
pub(super) fn drop_outdated() {
    let outdated: Vec<_> = shared().shelves.iter().filter_map(|shelf| shelf.take_outdated()).collect();
    drop(outdated);
}
