//! Whatever goes wrong, the result says so, nothing is left behind, and a later trace works.

use std::assert_matches;
use std::io;

use gpuprof::trace::{Batch, Tracer, scope, trace};
use gpuprof::{Error, Result};
use sim::{Cupti, Test, control};

use crate::driver::Gpu;
use crate::support::{SinkFn, events, grids, heap, read_json};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_call_fails_in_turn).cupti(Cupti::SIMULATED).simulator_only(),
        test!(a_fatal_error_keeps_what_came_before_and_a_later_trace_works).simulator_only(),
        test!(the_error_or_panic_of_a_sink_is_reported),
        test!(a_panic_in_the_work_ends_the_trace).simulator_only(),
        test!(a_forked_child_touches_nothing_and_the_parent_goes_on),
        test!(a_child_forked_before_cuda_has_its_own_scopes),
        test!(a_thousand_cycles_leave_the_process_flat).simulator_only(),
    ]
}

fn assert_nothing_is_held(after: &str) {
    for kind in ["subscriber", "activity kind", "activity buffer"] {
        assert_eq!(control::live(kind), 0, "{kind} after {after}");
    }
}

fn each_call_fails_in_turn() {
    let gpu = Gpu::new(0);
    let attempt = || -> Result<_> { trace(|| (scope("work"), gpu.launch("first", 1)).1).1 };
    attempt().unwrap();
    let before: Vec<_> = control::called().into_iter().map(|call| (control::calls(&call), call)).collect();
    attempt().unwrap();
    let uses: Vec<_> =
        before.into_iter().map(|(before, call)| (control::calls(&call) - before, call)).collect();
    let mut tried = 0;
    for (uses, call) in uses.into_iter().filter(|(uses, call)| *uses > 0 && call.starts_with("cupti")) {
        let uses = match &*call {
            // The clock is checked at the start. NVIDIA documents no way for it to fail later.
            "cuptiGetTimestamp" => 1,
            // How many more there are depends on when the kernel ends.
            "cuptiActivityFlushAll" | "cuptiActivityGetNumDroppedRecords" => 4,
            _ => uses,
        };
        for nth in 1..=uses as u32 {
            control::fail(&call, 999, nth);
            match (&*call, attempt()) {
                ("cuptiActivityGetNextRecord", Ok(trace)) => {
                    assert!(trace.info().losses.unreadable_bytes > 0)
                }
                ("cuptiGetCallbackName", Ok(trace)) => {
                    assert!(trace.records().any(|record| record.name.starts_with("driver function ")));
                }
                // The flush before the trace only clears what others have left.
                ("cuptiActivityFlushAll" | "cuptiActivityGetNumDroppedRecords", Ok(trace)) if nth == 1 => {
                    assert!(grids(&trace) == [1] && trace.info().losses.is_empty());
                }
                // 11.8 has no domain in which to report a fatal error.
                ("cuptiEnableDomain", Ok(trace)) => assert_eq!(trace.info().cupti_version, 18),
                (_, Ok(_)) => panic!("use {nth} of {call} failed unnoticed"),
                (_, Err(error)) => assert!(error.to_string().contains(&call), "use {nth} of {call}: {error}"),
            }
            control::heal();
            assert_eq!(control::live("activity kind"), 0, "after use {nth} of {call}");
            let next = attempt().unwrap_or_else(|error| panic!("after use {nth} of {call}: {error}"));
            assert!(grids(&next) == [1] && next.info().losses.is_empty(), "after use {nth} of {call}");
            assert_nothing_is_held(&call);
            tried += 1;
        }
    }
    assert!(tried >= 30, "{tried}");
}

fn a_fatal_error_keeps_what_came_before_and_a_later_trace_works() {
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let file = folder.path().join("trace.json");
    let failed = Tracer::new().stream_to(&file).start().unwrap();
    gpu.launch("first", 1);
    failed.snapshot().unwrap();
    gpu.launch("first", 2);
    control::fatal_error(999, "out of luck");
    let later = Tracer::new().start().unwrap();
    assert!(failed.summary().is_err() && failed.finish().is_err());
    gpu.launch("first", 3);
    assert_eq!(grids(&later.finish().unwrap()), [3]);
    let file = read_json(&file);
    assert_eq!((events(&file, "kernel").len(), &file["gpuprof"]["cut_short"]), (1, &true.into()));
}

fn the_error_or_panic_of_a_sink_is_reported() {
    let gpu = Gpu::new(0);
    let failing = SinkFn(|_: &Batch| Err(io::Error::other("no route")));
    let error = Tracer::new().sink(failing).run(|| gpu.launch("first", 1)).1.unwrap_err();
    assert!(error.to_string().contains("no route"), "{error}");
    let panicking = SinkFn(|_: &Batch| panic!("a bug"));
    let error = Tracer::new().sink(panicking).run(|| gpu.launch("first", 1)).1.unwrap_err();
    assert_matches!(error, Error::Panicked(message) if message == "a bug");
    assert_eq!(grids(&trace(|| gpu.launch("first", 2)).1.unwrap()), [2]);
}

fn a_panic_in_the_work_ends_the_trace() {
    assert!(std::panic::catch_unwind(|| trace(|| panic!("a bug"))).is_err());
    assert_nothing_is_held("a panic");
}

/// Runs `child` in a fork, which then exits in the ordinary way.
fn succeeds_in_a_fork(child: impl FnOnce() -> bool) -> bool {
    // SAFETY: what the child may safely do is what is under test.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        std::process::exit((!child()).into());
    }
    let mut status = -1;
    // SAFETY: the pointer is valid.
    unsafe { libc::waitpid(pid, &mut status, 0) };
    status == 0
}

fn a_forked_child_touches_nothing_and_the_parent_goes_on() {
    let (gpu, folder) = (Gpu::new(0), tempfile::tempdir().unwrap());
    let file = folder.path().join("trace.json");
    let mut recordings =
        vec![Tracer::new().stream_to(&file).start().unwrap(), Tracer::new().start().unwrap()];
    gpu.launch("first", 1);
    assert!(succeeds_in_a_fork(|| {
        drop(scope("child"));
        let refused = recordings[0].summary().is_err() && recordings.remove(1).finish().is_err();
        recordings.clear();
        refused && matches!(trace(|| ()).1, Err(Error::Conflict(_)))
    }));
    gpu.launch("first", 2);
    assert_eq!(grids(&recordings.remove(1).finish().unwrap()), [1, 2]);
    recordings.remove(0).finish().unwrap();
    assert_eq!(events(&read_json(&file), "kernel").len(), 2);
}

fn a_child_forked_before_cuda_has_its_own_scopes() {
    let _server = scope("server");
    assert!(succeeds_in_a_fork(|| {
        let gpu = Gpu::new(0);
        crate::support::paths(&trace(|| gpu.launch("first", 1)).1.unwrap()) == ["server"]
    }));
}

fn a_thousand_cycles_leave_the_process_flat() {
    let gpu = Gpu::new(0);
    let cycles = |count| {
        for _ in 0..count {
            let ((), trace) = Tracer::new().sink(SinkFn(|_: &Batch| Ok(()))).run(|| {
                std::thread::scope(|threads| threads.spawn(|| drop(scope("thread"))).join().unwrap());
                let _work = scope("work");
                gpu.launch("first", 1);
            });
            assert_eq!(trace.unwrap().summary().scope(["work"]).unwrap().count, 1);
        }
        // A thread stays listed for a moment after it has been joined.
        std::thread::sleep(std::time::Duration::from_millis(200));
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        (heap(), entries("/proc/self/task"), entries("/proc/self/fd"))
    };
    let (before, after) = (cycles(50), cycles(1000));
    assert_eq!((after.1, after.2), (before.1, before.2));
    assert!(after.0 < before.0 + (32 << 10), "{} bytes more", after.0 - before.0);
    assert_nothing_is_held("the cycles");
}
