//! A stop waits for launched work without synchronising, for a bounded time, and harms nothing.

use std::assert_matches;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use gpuprof::trace::{Activity, Tracer, detach, scope, trace};
use gpuprof::{Callbacks, Error};
use sim::{Cupti, Node, Test, control};

use crate::driver::{Gpu, eventually, resident_cupti};
use crate::support::{Spin, grid, grids, kernel_count, path};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(it_waits_for_kernels_under_way).cupti(Cupti::SIMULATED),
        Test::new("stopping::it_leaves_recording_on_under_running_work", it_waits_for_kernels_under_way)
            .on([Node::h100().set("STRAND", 1)]),
        test!(it_waits_for_a_graph_under_way),
        test!(a_thread_that_never_lets_the_gpu_go_idle_does_not_prolong_it).cupti(Cupti::SIMULATED),
        test!(a_call_that_outlasts_a_trace_spoils_no_later_one).cupti(Cupti::SIMULATED).simulator_only(),
        test!(another_tools_buffer_is_left_to_it).simulator_only(),
        test!(a_kernel_that_never_ends_is_counted).cupti(Cupti::SIMULATED).simulator_only(),
        test!(a_capture_in_another_thread_survives),
        test!(a_destroyed_context_keeps_its_records),
        test!(starts_and_stops_beside_32_launching_threads_lose_nothing),
        test!(a_recording_may_be_dropped_inside_a_callback).simulator_only(),
        test!(tracing_starts_again_after_a_detach),
    ]
}

/// Longer than the time after which a stop may turn recording off.
const LONG: Duration = Duration::from_millis(600);

fn it_waits_for_kernels_under_way() {
    let gpu = Gpu::new(0);
    let spin = Spin::new(&gpu);
    let ((), trace) = trace(|| {
        spin.launch(LONG, 0);
        gpu.launch("first", 2);
    });
    let trace = trace.unwrap();
    assert_eq!(grids(&trace), [1, 2]);
    assert!(trace.kernels()[0].duration >= LONG.mul_f64(0.99) && trace.info().losses.is_empty());
}

fn it_waits_for_a_graph_under_way() {
    let gpu = Gpu::new(0);
    let (spin, stream) = (Spin::new(&gpu), gpu.begin_capture());
    spin.launch(LONG, stream);
    gpu.launch_on("first", 2, stream);
    let graph = gpu.end_capture(stream);
    let trace = trace(|| cu!(cuGraphLaunch(graph, stream))).1.unwrap();
    assert_eq!(grids(&trace), [1, 2]);
    assert!(
        trace
            .kernels()
            .iter()
            .all(|r| matches!(r.activity, Activity::Kernel(kernel) if kernel.graph.is_some()))
    );
}

/// Its buffer would take a minute to fill, so a stop that waited for that would time out, with work unfinished.
fn a_thread_that_never_lets_the_gpu_go_idle_does_not_prolong_it() {
    let (gpu, done, started) = (Gpu::new(0), AtomicBool::new(false), Barrier::new(2));
    let recording = Tracer::new().timeout(Duration::from_secs(20)).start().unwrap();
    let trace = std::thread::scope(|threads| {
        threads.spawn(|| {
            let (spin, stream, step) = (Spin::new(&gpu), gpu.stream(), Duration::from_millis(150));
            spin.launch(10 * step, stream);
            started.wait();
            while !done.load(Ordering::Relaxed) {
                spin.launch(step, stream);
                std::thread::sleep(step);
            }
        });
        started.wait();
        let trace = recording.finish();
        done.store(true, Ordering::Relaxed);
        trace.unwrap()
    });
    assert!(
        trace.kernels()[0].duration.as_secs() >= 1 && trace.info().losses.is_empty(),
        "{}",
        trace.summary()
    );
}

/// Its record opens a buffer between the traces, which the next trace's kernel would then share.
fn a_call_that_outlasts_a_trace_spoils_no_later_one() {
    let gpu = Gpu::new(0);
    let (spin, first) = (Spin::new(&gpu), Tracer::new().start().unwrap());
    control::runtime_call("cudaDeviceSynchronize", 165, || first.finish().unwrap());
    assert_eq!(control::live("activity buffer"), 1);
    let next = trace(|| spin.launch(Duration::from_millis(100), 0)).1.unwrap();
    assert!(grids(&next) == [1] && next.info().losses.is_empty(), "{}", next.summary());
    assert!(next.records().all(|record| record.name != "cudaDeviceSynchronize"));
}

/// CUPTI returns it to whoever registered last. It has the size of gpuprof's own.
fn another_tools_buffer_is_left_to_it() {
    const SIZE: usize = 128 << 10;
    static THEIRS: [AtomicU64; SIZE / 8] = [const { AtomicU64::new(0) }; SIZE / 8];
    unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, most: *mut usize) {
        // SAFETY: CUPTI passes valid pointers.
        unsafe { (*buffer, *size, *most) = (THEIRS.as_ptr().cast_mut().cast(), SIZE, 0) };
    }
    extern "C" fn take_back(_: cupti_sys::CUcontext, _: u32, _: *mut u8, _: usize, _: usize) {}

    let (gpu, kind) = (Gpu::new(0), cupti_sys::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    trace(|| ()).1.unwrap();
    let cupti = resident_cupti();
    // SAFETY: the functions and the buffer live for ever.
    unsafe {
        cupti.cuptiActivityRegisterCallbacks.unwrap()(Some(lend), Some(take_back));
        cupti.cuptiActivityEnable.unwrap()(kind);
        gpu.launch("second", 9);
        cupti.cuptiActivityDisable.unwrap()(kind);
    }
    cu!(cuCtxSynchronize());
    let trace = trace(|| gpu.launch("first", 1)).1.unwrap();
    assert_eq!((grids(&trace), trace.info().gpus.len()), (vec![1], 1));
    assert_ne!(THEIRS[0].load(Ordering::Relaxed), 0, "it was recycled");
}

fn a_kernel_that_never_ends_is_counted() {
    let gpu = Gpu::new(0);
    let (spin, stream, began) = (Spin::new(&gpu), gpu.stream(), Instant::now());
    let ((), stuck) = Tracer::new().timeout(Duration::from_millis(400)).run(|| {
        gpu.launch("first", 2);
        spin.launch(Duration::MAX, stream);
    });
    let stuck = stuck.unwrap();
    assert!((400..30_000).contains(&began.elapsed().as_millis()));
    assert_eq!((grids(&stuck), stuck.info().losses.unfinished), (vec![2], 1));
    assert!(stuck.summary().to_string().contains("1 unfinished"));
    let other = gpu.stream();
    let next = trace(|| gpu.launch_on("first", 3, other)).1.unwrap();
    assert!(grids(&next) == [3] && next.info().losses.is_empty());
}

/// The capture begins before the trace, so that no callback could have told of it.
fn a_capture_in_another_thread_survives() {
    let (gpu, barrier) = (Gpu::new(0), Barrier::new(2));
    let (spin, stream) = (Spin::new(&gpu), gpu.stream());
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let captured = gpu.begin_capture();
            gpu.launch_on("second", 9, captured);
            barrier.wait();
            barrier.wait();
            gpu.end_capture(captured);
        });
        barrier.wait();
        let traced = trace(|| spin.launch(Duration::from_millis(50), stream)).1;
        barrier.wait();
        assert_eq!(grids(&traced.unwrap()), [1]);
    });
}

fn a_destroyed_context_keeps_its_records() {
    let ((), trace) = trace(|| {
        for blocks in 1..=2 {
            let gpu = Gpu::new(0);
            gpu.launch("first", blocks);
            gpu.destroy();
        }
    });
    let trace = trace.unwrap();
    assert!(grids(&trace) == [1, 2] && trace.kernels().iter().all(|kernel| kernel.name == "first"));
}

fn starts_and_stops_beside_32_launching_threads_lose_nothing() {
    let (gpu, done) = (Gpu::new(0), AtomicBool::new(false));
    let mine = |blocks| {
        let ((), trace) = trace(|| {
            let _mine = scope("mine");
            gpu.launch("second", blocks);
        });
        let trace = trace.unwrap();
        let kernels = trace.kernels();
        let mine: Vec<_> = kernels.iter().filter(|kernel| path(kernel) == "mine").map(grid).collect();
        assert_eq!(mine, [blocks]);
        assert!(
            kernels.iter().all(|kernel| kernel.name == "second" || ["", "theirs"].contains(&&*path(kernel)))
        );
    };
    let launch_until_done = || {
        let (stream, mut count) = (gpu.stream(), 0);
        while !done.load(Ordering::Relaxed) {
            let _theirs = scope("theirs");
            gpu.launch_on("first", 1, stream);
            count += 1;
            std::thread::sleep(Duration::from_millis(2));
        }
        count
    };
    for with_a_long_trace in [false, true] {
        let long = with_a_long_trace.then(|| Tracer::new().summary_only().start().unwrap());
        done.store(false, Ordering::Relaxed);
        let launched: u64 = std::thread::scope(|threads| {
            let launchers: Vec<_> = (0..32).map(|_| threads.spawn(launch_until_done)).collect();
            let traced = threads.spawn(|| (1..=40).for_each(mine)).join();
            done.store(true, Ordering::Relaxed);
            traced.unwrap();
            launchers.into_iter().map(|launcher| launcher.join().unwrap()).sum()
        });
        if let Some(long) = long {
            let summary = long.finish().unwrap().summary().clone();
            assert!(summary.losses.is_empty(), "{summary}");
            assert_eq!(
                (kernel_count(&summary), summary.scope(["theirs"]).unwrap().count),
                (launched + 40, launched)
            );
        }
    }
}

fn a_recording_may_be_dropped_inside_a_callback() {
    let (gpu, recording) = (Gpu::new(0), Mutex::new(Tracer::new().start().ok()));
    let _subscription =
        Callbacks::new().on_launch(move |_| drop(recording.lock().unwrap().take())).subscribe();
    assert!(control::live("activity kind") > 0);
    gpu.launch("first", 1);
    eventually("the trace's end", || control::live("activity kind") == 0);
}

fn tracing_starts_again_after_a_detach() {
    let gpu = Gpu::new(0);
    for blocks in 1..=2 {
        let (refused, traced) = trace(|| {
            gpu.launch("first", blocks);
            // SAFETY: there is no other thread of ours, and it is refused while a trace runs.
            unsafe { detach() }
        });
        assert_matches!(refused, Err(Error::Conflict(_)));
        assert_eq!(grids(&traced.unwrap()), [blocks]);
        cu!(cuCtxSynchronize());
        // SAFETY: the GPU is idle, and there is no other thread of ours.
        unsafe { detach() }.unwrap();
    }
}
