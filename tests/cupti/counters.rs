use std::assert_matches;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::time::Duration;

use gpuprof::counters::{Preset, Profile, SkipReason};
use gpuprof::{Callbacks, Counters, Error};
use sim::{Cupti, Holder, Node, Test, control};

use crate::common::Vectors;
use crate::driver::{DEMANGLED, Gpu, MANGLED, NCCL, eventually};
use crate::test;

pub const BLOCKS: &str = "sm__ctas_launched.sum";

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_launch_gets_its_own_values).cupti(Cupti::WITH_COUNTERS),
        test!(a_context_made_and_dropped_inside_is_collected).cupti(Cupti::WITH_COUNTERS),
        test!(a_closure_gets_only_its_own_launches),
        test!(a_guard_covers_threads_and_contexts),
        test!(a_guard_covers_unlike_gpus).on([Node::h100().gpus(2).set("CHIP", "GH100,GA100")]),
        test!(a_failed_launch_takes_no_other_kernels_values),
        test!(filters_pick_by_name_skip_and_count),
        test!(the_counters_are_given_back_once_the_count_is_reached).on([Node::h100().gpus(2)]).simulator_only(),
        test!(collected_kernels_stop_at_the_cap_and_say_so),
        test!(the_default_cap_is_ten_thousand).simulator_only(),
        test!(many_long_names_are_all_counted_and_few_are_printed).simulator_only(),
        test!(streamed_kernels_have_no_cap),
        test!(a_panic_in_the_sink_is_reported),
        test!(collectives_and_graphs_are_listed_as_skipped),
        test!(a_capture_on_another_thread_is_not_broken),
        test!(a_capture_begun_before_the_start_is_not_broken).simulator_only(),
        test!(an_endless_capture_times_out_and_frees_the_counters_later),
        test!(a_take_that_times_out_loses_nothing),
        test!(metric_names_are_taken_as_people_type_them),
        test!(a_bad_metric_is_named_and_the_closure_still_runs).cupti(Cupti::WITH_COUNTERS),
        test!(a_preset_gives_a_verdict).on([Node::h100().set("VALUES", MEMORY_BOUND)]),
        test!(csv_has_the_columns_of_ncu),
        test!(the_configuration_is_built_once_and_decodes_are_shared).simulator_only(),
        test!(counters_run_beside_callbacks_but_not_beside_counters),
        test!(a_denied_node_gives_permission_denied).on([Node::denied()]).cupti(Cupti::WITH_COUNTERS),
        test!(a_busy_node_gives_conflict).on([Node::busy()]).cupti(Cupti::WITH_COUNTERS),
        test!(another_process_holds_the_counters_until_it_leaves),
        Test::role("counter-holder", hold_the_counters),
        test!(an_old_cupti_is_a_setup_error).cupti([Cupti::V11_8]).simulator_only(),
        test!(an_unsupported_gpu_says_so).on(["vGpu", "confidentialCompute", "cmp", "sli"].map(|why| Node::h100().set("UNSUPPORTED", why))),
        test!(profiles_come_and_go_under_32_launching_threads).simulator_only(),
    ]
}

const MEMORY_BOUND: &str = "sm__throughput.avg.pct_of_peak_sustained_elapsed=20,\
                            gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed=91";

pub fn blocks(profile: &Profile) -> Vec<(&str, u32)> {
    profile.into_iter().map(|kernel| (kernel.name(), kernel.get(BLOCKS).unwrap() as u32)).collect()
}

fn skipped(profile: &Profile) -> Vec<(&str, SkipReason, u64)> {
    profile.skipped().iter().map(|skipped| (&*skipped.name, skipped.reason, skipped.launches)).collect()
}

fn assert_paired(profile: &Profile) {
    for kernel in profile {
        assert_eq!(kernel.get(BLOCKS), Some(kernel.grid()[0].into()), "{kernel}");
    }
}

fn each_launch_gets_its_own_values() {
    let gpu = Gpu::new(0);
    let (output, profile) = Counters::new([BLOCKS, "sm__warps_launched.sum"]).per_kernel(|| {
        (1..=300).for_each(|blocks| gpu.launch(MANGLED, blocks));
        "done"
    });
    let profile = profile.unwrap();
    assert_eq!((output, blocks(&profile)), ("done", (1..=300).map(|blocks| (DEMANGLED, blocks)).collect()));
    let last = profile.kernels().last().unwrap();
    assert_eq!(
        (last.index(), last.block(), last.get("sm__warps_launched.sum")),
        (299, [32, 1, 1], Some(300.0))
    );
    assert_eq!(last.get("dram__bytes.sum"), None);
}

fn a_context_made_and_dropped_inside_is_collected() {
    let (output, profile) = Counters::new([BLOCKS]).per_kernel(|| {
        for _ in 0..2 {
            let mut vectors = Vectors::new()?;
            vectors.add()?;
            vectors.verify(4)?;
        }
        crate::common::Result::Ok(())
    });
    output.unwrap();
    assert_eq!(blocks(&profile.unwrap()), [("vector_add", 196); 2]);
}

fn a_closure_gets_only_its_own_launches() {
    let (gpu, go) = (Gpu::new(0), Barrier::new(2));
    let (_, profile) = Counters::new([BLOCKS]).per_kernel(|| {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                go.wait();
                (0..2000).for_each(|_| gpu.launch("second", 1000));
            });
            go.wait();
            (1..=200).for_each(|blocks| gpu.launch("first", blocks));
        })
    });
    let profile = profile.unwrap();
    assert_eq!(blocks(&profile), (1..=200).map(|blocks| ("first", blocks)).collect::<Vec<_>>());
    assert_eq!(skipped(&profile), [("second", SkipReason::OtherThread, 2000)]);
}

fn launch_from_threads(gpus: &[Gpu]) -> Profile {
    let profiling = Counters::new([BLOCKS]).start().unwrap();
    std::thread::scope(|scope| {
        for (thread, gpu) in (0..8).zip(gpus.iter().cycle()) {
            scope.spawn(move || (1..=10).for_each(|step| gpu.launch("first", 100 * thread + step)));
        }
    });
    let profile = profiling.finish().unwrap();
    assert_paired(&profile);
    assert!(profile.kernels().iter().map(|kernel| kernel.index()).eq(0..80));
    profile
}

fn a_guard_covers_threads_and_contexts() {
    launch_from_threads(&[Gpu::new(0), Gpu::new(0)]);
}

fn a_guard_covers_unlike_gpus() {
    for kernel in launch_from_threads(&[Gpu::new(0), Gpu::new(1)]) {
        assert_eq!(kernel.device(), kernel.grid()[0] / 100 % 2);
    }
}

fn a_failed_launch_takes_no_other_kernels_values() {
    let gpu = Gpu::new(0);
    let (_, profile) = Counters::new([BLOCKS]).per_kernel(|| {
        assert_ne!(gpu.try_launch("first", 5, 4096, 0), 0);
        gpu.launch("second", 7);
    });
    assert_eq!(blocks(&profile.unwrap()), [("second", 7)]);
}

fn filters_pick_by_name_skip_and_count() {
    let gpu = Gpu::new(0);
    let (_, profile) = Counters::new([BLOCKS]).kernels("SCALE<*>").skip(2).count(3).per_kernel(|| {
        for blocks in 1..=10 {
            gpu.launch("first", 100);
            gpu.launch(MANGLED, blocks);
        }
    });
    let profile = profile.unwrap();
    assert_eq!(blocks(&profile), [3, 4, 5].map(|blocks| (DEMANGLED, blocks)));
    assert_eq!(
        skipped(&profile),
        [("first", SkipReason::Filtered, 10), (DEMANGLED, SkipReason::Filtered, 7)]
    );
    assert!(!profile.is_capped());
}

fn the_counters_are_given_back_once_the_count_is_reached() {
    let gpus = [Gpu::new(0), Gpu::new(1)];
    let profiling = Counters::new([BLOCKS]).count(2).start().unwrap();
    gpus.iter().for_each(|gpu| gpu.launch("first", 4));
    assert_eq!(control::live("range profiler"), 1);
    assert_eq!(blocks(&profiling.take().unwrap()), [("first", 4); 2]);
    gpus[0].launch("first", 5);
    assert_eq!(control::live("counters"), 0);
    assert_eq!(skipped(&profiling.finish().unwrap()), [("first", SkipReason::Filtered, 1)]);
}

fn collected_kernels_stop_at_the_cap_and_say_so() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).limit(2).start().unwrap();
    (1..=5).for_each(|blocks| gpu.launch("first", blocks));
    let profile = profiling.take().unwrap();
    assert_eq!(
        (blocks(&profile), skipped(&profile)),
        (vec![("first", 1), ("first", 2)], vec![("first", SkipReason::Limit, 3)])
    );
    assert!(profile.is_capped() && profile.to_string().contains("3 x first: past the cap"));
    gpu.launch("second", 6);
    let rest = profiling.finish().unwrap();
    assert_eq!((blocks(&rest), rest.is_capped()), (vec![("second", 6)], false));
}

fn the_default_cap_is_ten_thousand() {
    let gpu = Gpu::new(0);
    let profile =
        Counters::new([BLOCKS]).per_kernel(|| (0..10_001).for_each(|_| gpu.launch("first", 1))).1.unwrap();
    assert_eq!((profile.kernels().len(), profile.is_capped()), (10_000, true));
}

fn many_long_names_are_all_counted_and_few_are_printed() {
    let (count, length) = (2000, 5000);
    let name = |number| format!("_Z{length}k{number:x>width$}v", width = length - 1);
    let names: Vec<_> = (0..count).map(name).collect();
    let gpu = Gpu::with_kernels(0, &names);
    let counters = Counters::new([BLOCKS]).kernels("0(").limit(u64::MAX);
    let profile = counters.per_kernel(|| names.iter().for_each(|name| gpu.launch(name, 2))).1.unwrap();
    assert_paired(&profile);
    let (profiled, others) = (count / 10, count - count / 10);
    let printed = format!("{profile:.1}");
    assert!(
        printed.contains(&format!("{profiled} profiled, {others} skipped; the first 1 are shown")),
        "{printed}"
    );
    assert!(printed.ends_with(&format!("{} x other kernels: filtered out", others - 10)), "{printed}");
}

fn streamed_kernels_have_no_cap() {
    let (gpu, (sender, received)) = (Gpu::new(0), mpsc::channel());
    let profiling = Counters::new([BLOCKS])
        .limit(1)
        .stream(move |kernel| sender.send(kernel.get(BLOCKS)).unwrap())
        .unwrap();
    gpu.launch("first", 1);
    std::thread::sleep(Duration::from_millis(150));
    gpu.launch("first", 2);
    assert_eq!(received.try_iter().collect::<Vec<_>>(), [Some(1.0), Some(2.0)]);
    gpu.launch("first", 3);
    assert_eq!(profiling.finish().unwrap().to_string(), "3 profiled, 0 skipped");
    assert_eq!(received.iter().collect::<Vec<_>>(), [Some(3.0)]);
}

fn a_panic_in_the_sink_is_reported() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).stream(|_| panic!("full")).unwrap();
    (0..300).for_each(|_| gpu.launch("first", 1));
    assert_matches!(profiling.finish(), Err(Error::Panicked(message)) if message == "full");
}

fn collectives_and_graphs_are_listed_as_skipped() {
    let gpu = Gpu::new(0);
    let (_, profile) = Counters::new([BLOCKS]).per_kernel(|| {
        gpu.launch("first", 1);
        gpu.launch(NCCL, 2);
        let capture = gpu.begin_capture();
        gpu.launch_on("second", 3, capture);
        let graph = gpu.end_capture(capture);
        cu!(cuGraphLaunch(graph, capture));
        gpu.launch("first", 4);
    });
    let profile = profile.unwrap();
    assert_eq!(blocks(&profile), [("first", 1), ("first", 4)]);
    let reasons = [
        (NCCL, SkipReason::WouldHang, 1),
        ("(graph)", SkipReason::Graph, 1),
        ("second", SkipReason::Capture, 1),
    ];
    assert_eq!(skipped(&profile), reasons);

    let (_, profile) = Counters::new([BLOCKS]).never_replay("first").per_kernel(|| gpu.launch("first", 1));
    assert_eq!(skipped(&profile.unwrap()), [("first", SkipReason::WouldHang, 1)]);
}

fn a_capture_on_another_thread_is_not_broken() {
    let (gpu, step) = (Gpu::new(0), Barrier::new(2));
    let stream = gpu.stream();
    let profiling = Counters::new([BLOCKS]).start().unwrap();
    gpu.launch_on("first", 1, stream);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let capture = gpu.begin_capture();
            step.wait();
            step.wait();
            std::thread::sleep(Duration::from_millis(200));
            gpu.launch_on("second", 1, capture);
            gpu.end_capture(capture);
        });
        step.wait();
        gpu.launch_on("first", 2, stream);
        step.wait();
        let profile = profiling.finish().unwrap();
        assert_eq!(
            (blocks(&profile), skipped(&profile)),
            (vec![("first", 1)], vec![("first", SkipReason::Capture, 1)])
        );
    });
}

fn a_capture_begun_before_the_start_is_not_broken() {
    let gpu = Gpu::new(0);
    let capture = gpu.begin_capture();
    let (_, profile) = Counters::new([BLOCKS]).per_kernel(|| {
        gpu.launch_on("second", 1, capture);
        gpu.end_capture(capture);
        gpu.launch("first", 2);
    });
    assert_eq!(blocks(&profile.unwrap()), [("first", 2)]);
}

fn an_endless_capture_times_out_and_frees_the_counters_later() {
    let gpu = Gpu::new(0);
    let (capture, profile) = Counters::new([BLOCKS]).timeout(Duration::from_millis(300)).per_kernel(|| {
        gpu.launch("first", 1);
        gpu.begin_capture()
    });
    assert_matches!(profile, Err(Error::Timeout { .. }));
    gpu.end_capture(capture);
    eventually("a later start", || Counters::new([BLOCKS]).start().is_ok());
}

fn a_take_that_times_out_loses_nothing() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).timeout(Duration::from_secs(2)).start().unwrap();
    gpu.launch("first", 1);
    let capture = gpu.begin_capture();
    assert_matches!(profiling.take(), Err(Error::Timeout { .. }));
    gpu.end_capture(capture);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(blocks(&profiling.finish().unwrap()), [("first", 1)]);
}

fn metric_names_are_taken_as_people_type_them() {
    let gpu = Gpu::new(0);
    let typed = [" SM__CTAS_Launched.SUM, gpu__time_duration.sum\r\n", BLOCKS, ""];
    let profile = Counters::new(typed).per_kernel(|| gpu.launch("first", 9)).1.unwrap();
    let metrics: Vec<_> =
        profile.kernels()[0].values().iter().map(|(metric, _)| (metric.name(), metric.unit())).collect();
    assert_eq!(metrics, [(BLOCKS, "cta"), ("gpu__time_duration.sum", "nanosecond")]);
    assert_eq!(profile.kernels()[0].get(" SM__ctas_launched.sum"), Some(9.0));
    assert_matches!(Counters::new([" "]).start(), Err(Error::InvalidInput(_)));
}

fn a_bad_metric_is_named_and_the_closure_still_runs() {
    // With no context yet, and then with one.
    for _ in 0..2 {
        for typed in ["sm__cta_launched.sum", "sm__ctas_launched", "sm__ctas_launched.summ"] {
            let (output, profile) = Counters::new(["dram__bytes.sum", typed]).per_kernel(|| 7);
            let Err(Error::UnknownMetric { name, nearest, .. }) = profile else { panic!("{profile:?}") };
            assert_eq!((output, &*name, &*nearest[0]), (7, typed, BLOCKS));
        }
        Gpu::new(0);
    }
    Counters::new([BLOCKS]).start().unwrap().finish().unwrap();
}

fn a_preset_gives_a_verdict() {
    let gpu = Gpu::new(0);
    let profile = Counters::preset(Preset::SpeedOfLight).per_kernel(|| gpu.launch("first", 1)).1.unwrap();
    assert_eq!(profile.kernels()[0].values().verdicts(), ["memory bound, 91% of peak"]);
    assert!(profile.to_string().contains("91 percent\n  => memory bound, 91% of peak"), "{profile}");
    let all = Counters::new(Preset::ALL.iter().map(Preset::to_string))
        .per_kernel(|| gpu.launch("first", 1))
        .1
        .unwrap();
    assert_eq!(all.kernels()[0].values().verdicts().len(), Preset::ALL.len(), "{all}");
}

fn csv_has_the_columns_of_ncu() {
    let gpu = Gpu::new(0);
    let profile = Counters::new([BLOCKS]).per_kernel(|| gpu.launch(MANGLED, 1234)).1.unwrap();
    // A name that a module may hold, though PTX text cannot.
    let json = serde_json::to_string(&profile).unwrap().replace(DEMANGLED, r#"=f(\"a\", b)\n"#);
    let mut text = Vec::new();
    serde_json::from_str::<Profile>(&json).unwrap().write_csv(&mut text).unwrap();
    assert!(text.starts_with(
        br#""ID","Process ID","Process Name","Host Name","Kernel Name","Context","Stream","Block Size","#
    ));
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(&*text).deserialize().map(Result::unwrap).collect();
    let cells = ["Kernel Name", "Grid Size", "Metric Name", "Metric Value", "Process ID"]
        .map(|column| &*rows[0][column]);
    assert_eq!(cells, ["'=f(\"a\", b)\n", "(1234, 1, 1)", BLOCKS, "1234", &std::process::id().to_string()]);
    assert!(rows.len() == 1 && rows[0]["CC"].parse::<f32>().unwrap() >= 7.0);
}

fn the_configuration_is_built_once_and_decodes_are_shared() {
    let gpu = Gpu::new(0);
    for _ in 0..3 {
        Counters::new([BLOCKS]).per_kernel(|| (0..1000).for_each(|_| gpu.launch("first", 1))).1.unwrap();
    }
    assert_eq!(control::calls("cuptiProfilerHostGetConfigImage"), 1);
    assert_eq!(control::calls("cuptiRangeProfilerDecodeData"), 3 * 8);

    let profiling = Counters::new([BLOCKS]).start().unwrap();
    let pushes = control::calls("cuCtxPushCurrent_v2");
    profiling.take().unwrap();
    assert_eq!((pushes, control::calls("cuCtxPushCurrent_v2")), (3, 3));
}

fn counters_run_beside_callbacks_but_not_beside_counters() {
    let (gpu, (sender, launches)) = (Gpu::new(0), mpsc::channel());
    let subscription =
        Callbacks::new().on_launch(move |launch| sender.send(launch.grid()).unwrap()).subscribe().unwrap();
    let (inner, outer) = Counters::new([BLOCKS])
        .per_kernel(|| Counters::new([BLOCKS]).per_kernel(|| gpu.launch("first", 3)).1);
    subscription.finish().unwrap();
    assert_matches!(inner, Err(Error::Conflict(_)));
    assert_eq!(
        (blocks(&outer.unwrap()), launches.iter().collect()),
        (vec![("first", 3)], vec![Some([3, 1, 1])])
    );
}

/// The refusal comes from `start`, from a launch's callback, and from ranges.
fn refusals() -> [Error; 3] {
    let at_start = Counters::new([BLOCKS]).start().unwrap_err();
    let (verified, in_callback) = Counters::new([BLOCKS]).per_kernel(|| {
        let mut vectors = Vectors::new()?;
        vectors.add()?;
        vectors.verify(4)
    });
    verified.unwrap();
    let gpu = Gpu::new(0);
    let (_, ranges) = Counters::new([BLOCKS]).ranges(|ranges| ranges.range("one", || gpu.launch("first", 1)));
    [at_start, in_callback.unwrap_err(), ranges.unwrap_err()]
}

fn a_denied_node_gives_permission_denied() {
    for error in refusals() {
        assert!(
            matches!(error, Error::PermissionDenied(_)) && error.to_string().contains("ERR_NVGPUCTRPERM"),
            "{error}"
        );
    }
}

fn a_busy_node_gives_conflict() {
    for error in refusals() {
        assert_matches!(error, Error::Conflict(_));
    }
}

fn hold_the_counters() {
    let gpu = Gpu::new(0);
    let profiling = Counters::new([BLOCKS]).start().unwrap();
    gpu.launch("first", 1);
    sim::hold();
    profiling.finish().unwrap();
}

fn another_process_holds_the_counters_until_it_leaves() {
    let (holder, gpu) = (Holder::start(&mut sim::role("counter-holder")).unwrap(), Gpu::new(0));
    let profile = || Counters::new([BLOCKS]).per_kernel(|| gpu.launch("first", 2)).1;
    let refused = profile();
    assert_matches!(refused, Err(Error::Conflict(_)));
    holder.release().unwrap();
    assert_eq!(blocks(&profile().unwrap()), [("first", 2)]);
}

fn an_old_cupti_is_a_setup_error() {
    let error = Counters::new([BLOCKS]).start().unwrap_err();
    assert!(matches!(error, Error::Setup(_)) && error.to_string().contains("12.6"), "{error}");
}

fn an_unsupported_gpu_says_so() {
    let error = Counters::new([BLOCKS]).start().unwrap_err();
    assert_matches!(error, Error::Unsupported(_));
}

fn profiles_come_and_go_under_32_launching_threads() {
    let (gpu, stop) = (&Gpu::new(0), &AtomicBool::new(false));
    let profiles: Vec<_> = std::thread::scope(|scope| {
        for thread in 1..=32 {
            scope.spawn(move || {
                while !stop.load(SeqCst) {
                    gpu.launch("first", thread);
                    std::thread::sleep(Duration::from_micros(500));
                }
            });
        }
        let profile = |_| {
            let profiling = Counters::new([BLOCKS]).start()?;
            gpu.launch("second", 100);
            std::thread::sleep(Duration::from_millis(10));
            profiling.finish()
        };
        let profiles = (0..30).map(profile).collect();
        stop.store(true, SeqCst);
        profiles
    });
    for profile in profiles {
        let profile = profile.unwrap();
        assert_paired(&profile);
        assert!(blocks(&profile).contains(&("second", 100)));
    }
}
