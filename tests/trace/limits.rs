//! Memory stays bounded, nothing waits for a sink, and every record is kept or counted.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use gpuprof::trace::{Activity, Batch, Kinds, Tracer, scope, trace};
use sim::{Cupti, Test, control};

use crate::driver::{Gpu, eventually};
use crate::support::{SinkFn, grids, heap, kernel_count, launch_many, read_json};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(records_past_the_memory_limit_are_summarised_and_counted),
        test!(a_long_name_counts_once_against_the_limit),
        test!(a_stuck_sink_holds_up_no_launch_and_no_other_sink),
        test!(two_hundred_threads_with_little_work_lose_nothing),
        test!(many_slow_threads_cause_few_flushes).simulator_only(),
        test!(two_hundred_threads_stay_within_the_cap).cupti([Cupti::V11_8, Cupti::V13_0]),
        test!(what_cupti_drops_is_in_the_summary_and_the_file).simulator_only(),
        test!(look_back_keeps_its_window),
        test!(look_back_keeps_the_newest_within_its_limit),
        test!(a_million_scopes_of_their_own_names_fit_bounded_memory),
        test!(deep_nesting_is_summarised_and_saved),
    ]
}

fn records_past_the_memory_limit_are_summarised_and_counted() {
    let gpu = Gpu::new(0);
    let trace = Tracer::new()
        .kinds(Kinds::KERNELS)
        .memory_limit(200_000)
        .run(|| launch_many(&gpu, 20_000))
        .1
        .unwrap();
    let kept = trace.records().count() as u64;
    assert!((1000..3000).contains(&kept), "{kept}");
    assert_eq!((kept + trace.info().losses.over_limit, kernel_count(trace.summary())), (20_000, 20_000));
}

fn a_long_name_counts_once_against_the_limit() {
    let names: Vec<_> = (0..200).map(|index| format!("k{index:x<4999}")).collect();
    let gpu = Gpu::with_kernels(0, &names);
    let work = || names.iter().cycle().take(10_000).for_each(|name| gpu.launch(name, 1));
    let kept =
        |limit| Tracer::new().kinds(Kinds::KERNELS).memory_limit(limit).run(work).1.unwrap().kernels().len();
    assert_eq!((kept(3 << 20), kept(1 << 20) < 1000), (10_000, true));
}

fn a_stuck_sink_holds_up_no_launch_and_no_other_sink() {
    const LAUNCHES: u64 = 500_000;
    let (gpu, (release, gate)) = (Gpu::new(0), mpsc::channel::<()>());
    let (slow, fast) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let counter = |count: Arc<AtomicU64>, gate: Option<mpsc::Receiver<()>>| {
        SinkFn(move |batch: &Batch| {
            let _ = gate.as_ref().map(mpsc::Receiver::recv);
            count.fetch_add(batch.records().len() as u64, Ordering::Relaxed);
            Ok(())
        })
    };
    let tracer = Tracer::new().kinds(Kinds::KERNELS).sink(counter(slow.clone(), Some(gate)));
    let (before, recording) = (heap(), tracer.sink(counter(fast.clone(), None)).start().unwrap());
    // Paced, so that however loaded the machine is, only the stuck sink falls behind.
    for round in 1..=LAUNCHES / 20_000 {
        launch_many(&gpu, 20_000);
        recording.snapshot().unwrap();
        eventually("the other sink's share", || fast.load(Ordering::Relaxed) == round * 20_000);
    }
    assert!(heap() - before < 64 << 20);
    drop(release);
    let trace = recording.finish().unwrap();
    let losses = trace.info().losses;
    assert_eq!(
        (kernel_count(trace.summary()), slow.load(Ordering::Relaxed) + losses.slow_sink),
        (LAUNCHES, LAUNCHES)
    );
    assert!(losses.slow_sink > 0);
}

fn two_hundred_threads_with_little_work_lose_nothing() {
    let (gpu, barrier) = (Gpu::new(0), Barrier::new(200));
    let work = || {
        launch_many(&gpu, 10);
        barrier.wait();
    };
    let trace =
        trace(|| std::thread::scope(|threads| (0..200).for_each(|_| _ = threads.spawn(work)))).1.unwrap();
    assert!(trace.kernels().len() == 2000 && trace.info().losses.is_empty(), "{}", trace.summary());
}

/// A flush takes each thread's buffer, and replacing those must not be what causes the next.
fn many_slow_threads_cause_few_flushes() {
    let (gpu, barrier) = (Gpu::new(0), Barrier::new(64));
    let recording = Tracer::new().flush_every(Duration::MAX).start().unwrap();
    let before = control::calls("cuptiActivityFlushAll");
    let work = || {
        for _ in 0..50 {
            gpu.launch("first", 1);
            std::thread::sleep(Duration::from_millis(5));
            barrier.wait();
        }
    };
    std::thread::scope(|threads| (0..64).for_each(|_| _ = threads.spawn(work)));
    let flushes = control::calls("cuptiActivityFlushAll") - before;
    assert!(flushes <= 2, "{flushes}");
    assert_eq!(kernel_count(recording.finish().unwrap().summary()), 64 * 50);
}

fn two_hundred_threads_stay_within_the_cap() {
    let (gpu, barrier) = (Gpu::new(0), Barrier::new(201));
    let (before, recording) = (heap(), Tracer::new().kinds(Kinds::KERNELS).summary_only().start().unwrap());
    let peak = std::thread::scope(|threads| {
        let work = || {
            barrier.wait();
            launch_many(&gpu, 2000);
        };
        let launchers: Vec<_> = (0..200).map(|_| threads.spawn(work)).collect();
        barrier.wait();
        let mut peak = 0;
        while !launchers.iter().all(|launcher| launcher.is_finished()) {
            peak = peak.max(heap());
            std::thread::sleep(Duration::from_millis(5));
        }
        peak.max(heap())
    });
    let trace = recording.finish().unwrap();
    assert_eq!(kernel_count(trace.summary()) + trace.info().losses.dropped, 400_000);
    assert!(peak - before < 192 << 20, "{} MiB", (peak - before) >> 20);
}

fn what_cupti_drops_is_in_the_summary_and_the_file() {
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let file = folder.path().join("trace.json");
    let ((), trace) = Tracer::new().kinds(Kinds::KERNELS).stream_to(&file).run(|| {
        control::drop_records(7);
        launch_many(&gpu, 10);
    });
    let (summary, file) = (trace.unwrap().summary().clone(), read_json(&file));
    assert_eq!((kernel_count(&summary), summary.losses.dropped), (3, 7));
    assert!(summary.to_string().ends_with("Incomplete records: 7 dropped."));
    assert_eq!(file["gpuprof"]["losses"]["dropped"], 7);
    assert!(
        file["traceEvents"].as_array().unwrap().iter().any(|e| e["name"] == "Incomplete records: 7 dropped.")
    );
}

fn look_back_keeps_its_window() {
    let (gpu, recording) = (Gpu::new(0), Tracer::new().look_back(Duration::from_secs(2)).start().unwrap());
    let _serving = scope("serving");
    gpu.launch("first", 1);
    std::thread::sleep(Duration::from_millis(3000));
    gpu.launch("first", 2);
    let snapshot = recording.snapshot().unwrap();
    assert_eq!((grids(&snapshot), kernel_count(snapshot.summary())), (vec![2], 1));
    assert!(snapshot.info().losses.is_empty());
    let serving = snapshot.records().find(|record| record.name == "serving").unwrap();
    assert!(
        serving.start > snapshot.info().start + Duration::from_millis(900) && serving.duration.as_secs() >= 2
    );
    assert_eq!(kernel_count(recording.finish().unwrap().summary()), 2);
}

fn look_back_keeps_the_newest_within_its_limit() {
    let tracer = Tracer::new().kinds(Kinds::KERNELS).look_back(Duration::MAX).memory_limit(200_000);
    let (gpu, recording) = (Gpu::new(0), tracer.start().unwrap());
    launch_many(&gpu, 20_000);
    gpu.launch("first", 2);
    let snapshot = recording.snapshot().unwrap();
    let kept = grids(&snapshot);
    assert!(kept.len() < 3000 && kept.last() == Some(&2));
    assert_eq!(kept.len() as u64 + snapshot.info().losses.over_limit, 20_001);
}

fn a_million_scopes_of_their_own_names_fit_bounded_memory() {
    let (gpu, before) = (Gpu::new(0), heap());
    let recording = Tracer::new().look_back(Duration::MAX).memory_limit(1 << 20).start().unwrap();
    let mut peak = 0;
    for index in 0..1_000_000u32 {
        let _request = scope(format!("request {index}"));
        if index.is_multiple_of(8) {
            gpu.launch("first", 1);
        }
        // Paced, so that however loaded the machine is, nothing is dropped.
        if index.is_multiple_of(50_000) {
            peak = peak.max(heap());
            recording.snapshot().unwrap();
        }
    }
    let summary = recording.finish().unwrap().summary().clone();
    assert!(peak - before < 128 << 20, "{} MiB", (peak - before) >> 20);
    assert_eq!((summary.losses.dropped, summary.losses.unknown_scope), (0, 0));
    assert_eq!(summary.scopes.iter().map(|row| row.count).sum::<u64>(), 125_000);
    assert!(summary.scope(["(other scopes)"]).is_some());
}

fn deep_nesting_is_summarised_and_saved() {
    const DEPTH: usize = 20_000;
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let ((), trace) = trace(|| {
        let level = |_| (scope("level"), gpu.launch("first", 1));
        (0..DEPTH).map(level).collect::<Vec<_>>().into_iter().rev().for_each(drop);
    });
    let trace = trace.unwrap();
    let summary = trace.summary();
    assert_eq!((summary.scopes.len(), summary.scopes[0].total), (DEPTH, summary.total()));
    assert_eq!(summary.scope(["level"].repeat(DEPTH)).unwrap().total, trace.kernels()[DEPTH - 1].duration);
    assert_eq!(trace.records().filter(|record| matches!(record.activity, Activity::Scope(_))).count(), DEPTH);
    assert!(summary.to_string().lines().count() < 40);
    ["deep.json", "deep.pftrace", "deep.gpuprof"]
        .iter()
        .for_each(|name| trace.save(folder.path().join(name)).unwrap());
}
