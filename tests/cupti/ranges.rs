use std::assert_matches;

use gpuprof::counters::Catalog;
use gpuprof::{Counters, Error};
use sim::{Cupti, Test, control};

use crate::counters::BLOCKS;
use crate::driver::Gpu;
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(nested_ranges_keep_their_names_and_values).cupti(Cupti::WITH_COUNTERS),
        test!(the_closure_runs_once_for_each_pass),
        test!(work_that_differs_between_passes_is_an_error),
        test!(ranges_past_the_limits_are_refused),
        test!(a_context_destroyed_between_passes_is_an_error),
        test!(a_capture_is_not_broken),
        test!(a_launch_in_another_context_is_an_error_and_not_zero),
        test!(a_panic_that_the_closure_catches_ends_its_range),
        test!(a_panic_inside_a_range_frees_the_counters).simulator_only(),
    ]
}

fn nested_ranges_keep_their_names_and_values() {
    let gpu = Gpu::new(0);
    let (output, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        gpu.launch("first", 1000);
        ranges.range("layer", || {
            gpu.launch("first", 1);
            ranges.range("a\0/b", || gpu.launch("first", 10));
            ranges.range("a\0/b", || gpu.launch("second", 100));
        });
        ranges.range("", || gpu.launch("first", 5));
        "done"
    });
    let ranges = ranges.unwrap();
    let found: Vec<_> =
        ranges.iter().map(|range| (range.path(), range.name(), range.get(BLOCKS).unwrap())).collect();
    let expected = [
        ("layer", "layer", 111.0),
        ("layer/a\0/b", "a\0/b", 10.0),
        ("layer/a\0/b", "a\0/b", 100.0),
        ("", "", 5.0),
    ];
    assert_eq!((output, found), ("done", expected.to_vec()));
}

fn the_closure_runs_once_for_each_pass() {
    let (gpu, metrics) = (Gpu::new(0), [BLOCKS, "speed-of-light"]);
    let mut runs = 0;
    let (last, ranges) = Counters::new(metrics).ranges(|ranges| {
        ranges.range("all", || gpu.launch("first", 8));
        runs += 1;
        runs
    });
    let passes = Catalog::for_device(0).unwrap().passes(metrics).unwrap();
    assert!(passes > 1);
    assert_eq!((last, ranges.unwrap()[0].get(BLOCKS)), (1 + passes, Some(8.0)));
}

fn work_that_differs_between_passes_is_an_error() {
    let (_gpu, mut runs) = (Gpu::new(0), 0);
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        runs += 1;
        (0..runs).for_each(|_| ranges.range("step", || {}));
    });
    assert_matches!(&ranges, Err(Error::Incomplete(why)) if why.contains("same ranges"));
}

fn ranges_past_the_limits_are_refused() {
    fn nest(ranges: &gpuprof::counters::Ranges<'_>, depth: usize) {
        if depth > 0 {
            ranges.range("deeper", || nest(ranges, depth - 1));
        }
    }
    let _gpu = Gpu::new(0);
    for (count, depth) in [(0, 1), (10_001, 1), (1, 33)] {
        let (_, ranges) =
            Counters::new([BLOCKS]).ranges(|ranges| (0..count).for_each(|_| nest(ranges, depth)));
        assert_matches!(ranges, Err(Error::InvalidInput(_)));
    }
}

fn a_context_destroyed_between_passes_is_an_error() {
    let (mut gpu, mut runs) = (Some(Gpu::new(0)), 0);
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        runs += 1;
        ranges.range("all", || gpu.take_if(|_| runs == 2).map(Gpu::destroy));
    });
    assert_matches!(&ranges, Err(Error::Incomplete(why)) if why.contains("destroyed"));
}

fn a_capture_is_not_broken() {
    let gpu = Gpu::new(0);
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        let capture = gpu.begin_capture();
        ranges.range("captured", || gpu.launch_on("first", 1, capture));
        gpu.end_capture(capture);
    });
    assert_matches!(&ranges, Err(Error::Incomplete(why)) if why.contains("capture"));
}

fn a_panic_inside_a_range_frees_the_counters() {
    let (_gpu, mut runs) = (Gpu::new(0), 0);
    let measure = || {
        Counters::new([BLOCKS]).ranges(|ranges| {
            runs += 1;
            ranges.range("all", || assert_eq!(runs, 1));
        })
    };
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(measure)).is_err());
    assert_eq!((control::live("counters"), control::live("subscriber")), (0, 0));
}

fn a_launch_in_another_context_is_an_error_and_not_zero() {
    let (one, other) = (Gpu::new(0), Gpu::new(0));
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        one.launch("first", 1);
        ranges.range("elsewhere", || one.launch("first", 2));
        other.launch("first", 3);
    });
    assert_matches!(&ranges, Err(Error::Incomplete(why)) if why.contains("another context"));

    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        one.launch("first", 1);
        ranges.range("here", || other.launch("first", 3));
    });
    assert_eq!(ranges.unwrap()[0].get(BLOCKS), Some(3.0));
}

fn a_panic_that_the_closure_catches_ends_its_range() {
    let gpu = Gpu::new(0);
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| {
        let fail = || ranges.range("fails", || std::panic::resume_unwind(Box::new(())));
        let _: Result<(), _> = std::panic::catch_unwind(std::panic::AssertUnwindSafe(fail));
        ranges.range("next", || gpu.launch("first", 2));
    });
    let ranges = ranges.unwrap();
    assert_eq!((ranges[1].path(), ranges[1].get(BLOCKS)), ("next", Some(2.0)));
}
