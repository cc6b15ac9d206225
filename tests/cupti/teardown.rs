//! Profiles whose context, CUPTI or process ends at an awkward moment.

use std::assert_matches;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use gpuprof::{Callbacks, Counters, Error};
use sim::{Test, control};

use crate::common::Vectors;
use crate::counters::{BLOCKS, blocks};
use crate::driver::Gpu;
use crate::test;

/// Far more than any of these tests takes, and half of the default timeout, which a stranded thread would wait out.
const PROMPTLY: Duration = Duration::from_secs(30);

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_released_context_that_is_still_current_counts_as_none),
        test!(a_context_destroyed_inside_a_callback_is_an_error).simulator_only(),
        test!(a_fatal_error_inside_a_batch_ends_the_calls).simulator_only(),
        test!(a_fatal_error_strands_no_launching_thread).simulator_only(),
        test!(finishing_strands_no_launching_thread),
        test!(an_exit_delivers_the_last_kernels_before_earlier_handlers_run),
        Test::role("exits-while-streaming", exit_while_streaming),
    ]
}

/// cudarc releases the primary context with its last value, and leaves it current.
fn a_released_context_that_is_still_current_counts_as_none() {
    let work = || Vectors::new().unwrap().add().unwrap();
    work();
    assert_eq!(blocks(&Counters::new([BLOCKS]).per_kernel(work).1.unwrap()), [("vector_add", 196)]);
    Counters::new([BLOCKS]).start().unwrap().finish().unwrap();
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| ranges.range("all", work));
    assert_matches!(&ranges, Err(Error::InvalidInput(why)) if why.contains("context"));
}

/// The simulator aborts on any use of a profiler whose context has gone.
fn a_context_destroyed_inside_a_callback_is_an_error() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).start().unwrap();
    gpu.launch("first", 1);
    let doomed = Mutex::new(Some(gpu));
    let destroy =
        move |_: &gpuprof::callbacks::ApiCall<'_>| _ = doomed.lock().unwrap().take().map(Gpu::destroy);
    let _subscription = Callbacks::new().on_function("cuInit", destroy).subscribe().unwrap();
    cu!(cuInit(0u32));
    let error = profiling.finish().unwrap_err().to_string();
    assert!(error.contains("cuCtxDestroy"), "{error}");
}

fn a_fatal_error_inside_a_batch_ends_the_calls() {
    let (gpu, mut first) = (Gpu::new(0), true);
    let give_up = move |_| {
        if std::mem::take(&mut first) {
            control::fatal_error(999, "out of luck");
        }
    };
    let profiling = Counters::new([BLOCKS]).stream(give_up).unwrap();
    gpu.launch("first", 1);
    assert!(profiling.finish().is_err());
    assert_eq!(control::calls("cuptiRangeProfilerDisable"), 0);
}

fn a_fatal_error_strands_no_launching_thread() {
    let (gpu, began) = (Gpu::new(0), Instant::now());
    let profiling = Counters::new([BLOCKS]).start().unwrap();
    // It runs after the profile's callback, so its thread has the GPU, and the other is waiting for it.
    let give_up = |_: &gpuprof::callbacks::Launch<'_>| {
        std::thread::sleep(Duration::from_millis(500));
        control::fatal_error(999, "out of luck");
    };
    let _subscription = Callbacks::new().on_launch(give_up).subscribe().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| gpu.launch("first", 1));
        gpu.launch("first", 2);
    });
    assert!(profiling.finish().is_err() && began.elapsed() < PROMPTLY);
}

fn finishing_strands_no_launching_thread() {
    let (gpu, go) = (Gpu::new(0), Barrier::new(9));
    for _ in 0..5 {
        let (began, stop) = (Instant::now(), AtomicBool::new(false));
        let profiling = Counters::new([BLOCKS]).start().unwrap();
        // A launch that begins before the finish ends after it, and its exit is reported to nobody.
        let _slow = Callbacks::new()
            .on_launch(|_| std::thread::sleep(Duration::from_millis(20)))
            .subscribe()
            .unwrap();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    go.wait();
                    while !stop.load(SeqCst) {
                        gpu.launch("first", 1);
                    }
                });
            }
            go.wait();
            std::thread::sleep(Duration::from_millis(50));
            let profile = profiling.finish();
            stop.store(true, SeqCst);
            profile.unwrap();
        });
        assert!(began.elapsed() < PROMPTLY);
    }
}

fn exit_while_streaming() {
    // As the destructors of CUPTI's helper libraries do, which are loaded after a profile's start.
    extern "C" fn tear_down() {
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(0) };
    }
    let gpu = Gpu::new(0);
    let _profiling = Counters::new([BLOCKS]).stream(|kernel| println!("{:?}", kernel.get(BLOCKS))).unwrap();
    // SAFETY: the function does not unwind.
    unsafe { libc::atexit(tear_down) };
    gpu.launch("first", 5);
    std::process::exit(1);
}

fn an_exit_delivers_the_last_kernels_before_earlier_handlers_run() {
    let output = sim::role("exits-while-streaming").output().unwrap();
    assert!(output.status.success() && output.stdout == b"Some(5.0)\n", "{output:?}");
}
