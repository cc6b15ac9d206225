//! Profiles beside launches and captures that must stay out of them.

use std::assert_matches;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use gpuprof::counters::SkipReason;
use gpuprof::{Callbacks, Counters, Error};
use sim::{Test, control};

use crate::counters::{BLOCKS, blocks};
use crate::driver::{Gpu, NCCL};
use crate::test;

const SHORT: Duration = Duration::from_millis(100);

pub fn tests() -> Vec<Test> {
    [
        test!(a_launch_from_before_the_start_is_not_counted),
        test!(profiles_start_beside_a_thread_of_collectives),
        test!(a_skipped_launch_neither_decodes_nor_frees_the_counters),
        test!(a_collective_outwaits_a_profiled_launch),
        test!(another_launch_gives_up_on_a_profiled_one_and_says_so),
        test!(a_capture_outwaits_a_profiled_launch),
    ]
    .map(Test::simulator_only)
    .into()
}

/// Runs `work` while another thread's launch of `name` is past its entry. That launch goes on when `work` calls its
/// argument, or has ended.
fn during_a_launch<T>(gpu: &Gpu, name: &'static str, work: impl FnOnce(&(dyn Fn() + Sync)) -> T) -> T {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    let (entered, has_entered) = mpsc::channel();
    let stall = move |launch: &gpuprof::callbacks::Launch<'_>| {
        if launch.kernel_name() == name {
            entered.send(()).unwrap();
            crate::driver::eventually("the release", || RELEASED.load(SeqCst));
        }
    };
    let _subscription = Callbacks::new().on_launch(stall).subscribe().unwrap();
    let (launched, has_launched) = mpsc::channel();
    let has_launched = std::sync::Mutex::new(has_launched);
    let release = || {
        RELEASED.store(true, SeqCst);
        let _ = has_launched.lock().unwrap().recv();
    };
    std::thread::scope(|scope| {
        scope.spawn(move || (gpu.launch(name, 5), launched.send(())));
        has_entered.recv().unwrap();
        let output = work(&release);
        release();
        output
    })
}

/// The simulator aborts if a collective runs in an auto range.
fn a_launch_from_before_the_start_is_not_counted() {
    let gpu = Gpu::new(0);
    let profiling = during_a_launch(&gpu, NCCL, |_| Counters::new([BLOCKS]).start().unwrap());
    gpu.launch("first", 1);
    assert_eq!(blocks(&profiling.finish().unwrap()), [("first", 1)]);
}

fn profiles_start_beside_a_thread_of_collectives() {
    let (gpu, stop) = (Gpu::new(0), AtomicBool::new(false));
    let profiles: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(SeqCst) {
                gpu.launch(NCCL, 1)
            }
        });
        let profiles =
            (0..200).map(|_| Counters::new([BLOCKS]).per_kernel(|| gpu.launch("first", 2)).1).collect();
        stop.store(true, SeqCst);
        profiles
    });
    profiles.into_iter().for_each(|profile| assert_eq!(blocks(&profile.unwrap()), [("first", 2)]));
}

fn a_skipped_launch_neither_decodes_nor_frees_the_counters() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).kernels("first").start().unwrap();
    for name in ["second", "first", "second"] {
        gpu.launch(name, 1);
    }
    let calls = ["cuptiRangeProfilerDecodeData", "cuptiRangeProfilerDisable"].map(control::calls);
    assert_eq!(calls, [0, 0]);
    gpu.launch("first", 2);
    assert_eq!(blocks(&profiling.finish().unwrap()), [("first", 1), ("first", 2)]);
}

fn a_collective_outwaits_a_profiled_launch() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).timeout(10 * SHORT).start().unwrap();
    during_a_launch(&gpu, "first", |release| {
        std::thread::scope(|scope| {
            scope.spawn(|| gpu.launch(NCCL, 1));
            std::thread::sleep(15 * SHORT);
            release();
        });
    });
    let profile = profiling.finish().unwrap();
    assert_eq!((blocks(&profile), profile.skipped()[0].reason), (vec![("first", 5)], SkipReason::WouldHang));
}

fn another_launch_gives_up_on_a_profiled_one_and_says_so() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).timeout(10 * SHORT).start().unwrap();
    during_a_launch(&gpu, "first", |_| gpu.launch("second", 1));
    let error = profiling.finish().unwrap_err();
    assert_matches!(&error, Error::Timeout { what, .. } if what.contains("another thread"));
}

fn a_capture_outwaits_a_profiled_launch() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).start().unwrap();
    let capture = during_a_launch(&gpu, "first", |release| {
        std::thread::scope(|scope| {
            // Longer than a capture waits for a decode.
            scope.spawn(|| (std::thread::sleep(70 * SHORT), release()));
            gpu.begin_capture()
        })
    });
    gpu.launch_on("second", 1, capture);
    gpu.end_capture(capture);
    assert_eq!(blocks(&profiling.finish().unwrap()), [("first", 5)]);
}
