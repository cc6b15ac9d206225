//! Whatever goes wrong, the result is an error, nothing is left behind, and a later profile works.

use gpuprof::{Callbacks, Counters, Domains, Error, Result};
use sim::{Cupti, Test, control};

use crate::counters::{BLOCKS, blocks};
use crate::driver::Gpu;
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_call_of_a_profile_fails_in_turn).cupti(Cupti::WITH_COUNTERS).simulator_only(),
        test!(each_call_of_ranges_fails_in_turn).simulator_only(),
        test!(each_call_of_a_subscription_fails_in_turn).simulator_only(),
        test!(a_fatal_error_ends_a_profile_and_a_later_one_works).simulator_only(),
        test!(a_forked_child_makes_no_call_and_the_parent_goes_on),
        test!(forgotten_guards_and_an_exit_do_no_harm),
        test!(a_thousand_cycles_leave_the_process_flat).simulator_only(),
    ]
}

fn assert_nothing_is_held(after: &str) {
    for kind in ["counters", "range profiler", "host object", "subscriber"] {
        assert_eq!(control::live(kind), 0, "{kind} after {after}");
    }
}

/// Fails the first and the last use of each CUPTI function that `attempt` makes once its caches are warm.
fn fail_each_call(attempt: impl Fn() -> Result<()>) {
    // A clean-up that fails has no one to tell, and what it was to free may be left.
    const CLEAN_UPS: [&str; 1] = ["cuptiProfilerHostDeinitialize"];
    attempt().unwrap();
    let before: Vec<_> = control::called().into_iter().map(|call| (control::calls(&call), call)).collect();
    attempt().unwrap();
    let uses: Vec<_> =
        before.into_iter().map(|(before, call)| (control::calls(&call) - before, call)).collect();
    let uses = uses
        .into_iter()
        .filter(|(uses, call)| *uses > 0 && call.starts_with("cupti") && !CLEAN_UPS.contains(&&**call));
    let mut tried = 0;
    for (uses, call) in uses {
        for nth in [1, uses as u32] {
            control::fail(&call, 999, nth);
            let error = attempt().expect_err(&format!("use {nth} of {call} failed unnoticed")).to_string();
            assert!(error.contains(&call), "use {nth} of {call}: {error}");
            control::heal();
            attempt().unwrap_or_else(|error| panic!("after use {nth} of {call} failed: {error}"));
            assert_nothing_is_held(&call);
        }
        tried += 1;
    }
    assert!(tried >= 4);
}

fn each_call_of_a_profile_fails_in_turn() {
    let gpu = Gpu::new(0);
    fail_each_call(|| {
        let profile =
            Counters::new([BLOCKS]).per_kernel(|| (1..=3).for_each(|blocks| gpu.launch("first", blocks))).1?;
        assert_eq!(blocks(&profile), [("first", 1), ("first", 2), ("first", 3)]);
        Ok(())
    });
}

fn each_call_of_ranges_fails_in_turn() {
    let gpu = Gpu::new(0);
    fail_each_call(|| {
        let ranges = Counters::new([BLOCKS])
            .ranges(|ranges| ranges.range("a", || ranges.range("b", || gpu.launch("first", 4))))
            .1?;
        assert!(ranges.iter().all(|range| range.get(BLOCKS) == Some(4.0)));
        Ok(())
    });
}

fn each_call_of_a_subscription_fails_in_turn() {
    fail_each_call(|| Callbacks::new().on_launch(|_| {}).on(Domains::RESOURCE, |_| {}).subscribe()?.finish());
}

fn a_fatal_error_ends_a_profile_and_a_later_one_works() {
    let gpu = Gpu::new(0);
    let (_, profile) = Counters::new([BLOCKS]).per_kernel(|| {
        gpu.launch("first", 1);
        control::fatal_error(999, "out of luck");
        gpu.launch("first", 2);
    });
    assert!(profile.is_err());
    assert_eq!(
        blocks(&Counters::new([BLOCKS]).per_kernel(|| gpu.launch("first", 3)).1.unwrap()),
        [("first", 3)]
    );
}

fn a_forked_child_makes_no_call_and_the_parent_goes_on() {
    let gpu = Gpu::new(0);
    let (subscription, profiling) =
        (Callbacks::new().on_launch(|_| {}).subscribe().unwrap(), Counters::new([BLOCKS]).start().unwrap());
    gpu.launch("first", 1);
    // SAFETY: the child only ends the guards, which is what is under test, and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop((subscription, profiling));
        let refused = matches!(Counters::new([BLOCKS]).start(), Err(Error::Conflict(_)));
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit((!refused).into()) };
    }
    let mut status = -1;
    // SAFETY: the pointer is valid.
    unsafe { libc::waitpid(child, &mut status, 0) };
    gpu.launch("first", 2);
    assert_eq!((status, blocks(&profiling.finish().unwrap())), (0, vec![("first", 1), ("first", 2)]));
}

fn forgotten_guards_and_an_exit_do_no_harm() {
    let (gpu, (sender, kernels)) = (Gpu::new(0), std::sync::mpsc::channel());
    std::mem::forget(Callbacks::new().on(Domains::all(), |_| {}).subscribe().unwrap());
    std::mem::forget(
        Counters::new([BLOCKS]).stream(move |kernel| _ = sender.send(kernel.get(BLOCKS))).unwrap(),
    );
    gpu.launch("first", 5);
    gpu.destroy();
    assert_eq!(kernels.try_recv(), Ok(Some(5.0)));
    Gpu::new(0).launch("first", 1);
    std::process::exit(0);
}

fn a_thousand_cycles_leave_the_process_flat() {
    let gpu = Gpu::new(0);
    let cycles = |count| {
        for _ in 0..count {
            let _subscription = Callbacks::new().on_launch(|_| {}).subscribe().unwrap();
            Counters::new([BLOCKS]).per_kernel(|| gpu.launch("first", 1)).1.unwrap();
        }
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        // SAFETY: it only reads the allocator's totals.
        (entries("/proc/self/fd"), entries("/proc/self/task"), unsafe { libc::mallinfo2() }.uordblks)
    };
    let (before, after) = (cycles(20), cycles(1000));
    assert_nothing_is_held("1,000 cycles");
    // A thread that has been joined can linger in /proc for a moment.
    assert!(
        after.0 == before.0 && after.1 <= before.1 + 1 && after.2 < before.2 + (256 << 10),
        "{before:?} became {after:?}"
    );
}
