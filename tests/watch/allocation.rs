//! A steady watch allocates nothing, on any thread. libdcgm's own `malloc` is not counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

use gpuprof::watch::{Field, Route, Watch, Watcher};
use sim::engine::Engine;
use sim::{Node, Test};

use crate::common::*;

struct Counting;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it hands every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn tests() -> Vec<Test> {
    let fields = || (1001..=1012).map(Field::new);
    let with_text = move || fields().chain([Field::new(50), TEMPERATURE]);
    vec![
        Test::new("a_steady_poll_of_an_engine_allocates_nothing", move || {
            let engine = Engine::on_tcp()?;
            steady(Watch::new(with_text()).route(through(&engine)))
        })
        .on([full_mig_node()]),
        Test::new("a_steady_embedded_poll_allocates_nothing", move || {
            steady(Watch::new(with_text()).route(Route::Embedded))
        })
        .on([Node::a100().gpus(8)]),
        Test::new("a_steady_nvml_poll_allocates_nothing", move || {
            steady(Watch::new(fields()).route(Route::Nvml))
        })
        .on([full_mig_node()]),
    ]
}

fn steady(watch: Watch) -> Result {
    let mut watcher = watch.every(FAST).start()?;
    let round = |watcher: &mut Watcher| watcher.poll().and(watcher.latest()).and(next(watcher)).map(drop);
    // A full backlog and a few readings in hand need more tables than the rounds below ever do.
    eventually(|| watcher.poll().is_ok() && watcher.skipped() > 2);
    drop((0..8).map(|_| watcher.poll()).collect::<gpuprof::Result<Vec<_>>>()?);
    round(&mut watcher)?;
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    assert!(before > 0);
    (0..30).try_for_each(|_| round(&mut watcher))?;
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before);
    Ok(())
}
