//! What a trace holds.

use std::assert_matches;
use std::time::Duration;

use gpuprof::trace::{Activity, Kinds, Tracer, trace};
use gpuprof::{Callbacks, Counters, Error};
use sim::{Cupti, Node, Test, control};

use crate::common::Vectors;
use crate::driver::{DEMANGLED, Gpu, MANGLED, eventually};
use crate::support::{Spin, grids, kernel_count};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(every_kind_is_recorded_from_before_cuda_starts).cupti(Cupti::SIMULATED),
        test!(a_trace_starts_late_and_again).cupti(Cupti::SIMULATED),
        test!(overlapping_traces_each_hold_their_own_time_and_kinds),
        test!(runtime_calls_have_their_plain_names).simulator_only(),
        test!(a_name_at_a_reused_address_is_read_again).on([Node::h100().set("REUSE_NAMES", 1)]),
        test!(each_gpu_has_its_own_time).on([Node::h100().gpus(2)]),
        test!(the_summary_is_live_and_take_starts_afresh),
        test!(it_needs_no_permission).on([Node::denied(), Node::busy()]),
        test!(it_runs_beside_callbacks_but_not_counters).simulator_only(),
        test!(another_tool_is_a_conflict_and_the_work_still_runs)
            .on([Node::h100().set("SUBSCRIBER", "nsys")]),
        test!(the_example_prints_and_saves),
    ]
}

fn every_kind_is_recorded_from_before_cuda_starts() {
    let ((), trace) = trace(|| {
        let mut vectors = Vectors::new().unwrap();
        vectors.add().unwrap();
        vectors.verify(4).unwrap();
    });
    let trace = trace.unwrap();
    let [kernel] = trace.kernels()[..] else { panic!("{:?}", trace.kernels()) };
    let Activity::Kernel(launch) = kernel.activity else { unreachable!() };
    assert_eq!((kernel.name, launch.grid, launch.block), ("vector_add", [196, 1, 1], [256, 1, 1]));
    let is_its_call =
        |r: &gpuprof::trace::Record<'_>| r.correlation == kernel.correlation && r.name != kernel.name;
    let call = trace.records().find(is_its_call).unwrap();
    assert_eq!(call.name, "cuLaunchKernel");
    assert_matches!(call.activity, Activity::Call(call) if call.thread == crate::records::this_thread());

    let count =
        |wanted: fn(&Activity) -> bool| trace.records().filter(|record| wanted(record.activity)).count();
    assert_eq!(count(|a| matches!(a, Activity::Memcpy(copy) if copy.bytes == 200_000)), 3);
    assert_eq!(count(|a| matches!(a, Activity::Memset(fill) if fill.bytes == 200_000)), 1);
    assert_eq!(count(|a| matches!(a, Activity::Allocation(memory) if memory.bytes == 200_000)), 3);
    assert_eq!(count(|a| matches!(a, Activity::Free(memory) if memory.bytes == 200_000)), 3);
    assert!(count(|a| matches!(a, Activity::Wait(wait) if wait.device == Some(0))) > 0);

    let summary = trace.summary();
    assert_eq!(summary.kernel("vector_add").unwrap().total, kernel.duration);
    let upload = summary.transfers.iter().find(|row| row.name == "Memcpy HtoD (Pageable -> Device)").unwrap();
    assert_eq!((upload.count, upload.bytes), (2, Some(400_000)));
    assert_eq!(summary.gpus[0].name.as_ref(), Some(&trace.info().gpus[0].name));
    assert!(summary.losses.is_empty() && !summary.cut_short, "{summary}");
}

fn a_trace_starts_late_and_again() {
    let gpu = Gpu::new(0);
    for blocks in 1..=3 {
        gpu.launch("second", 99);
        cu!(cuCtxSynchronize());
        let trace = trace(|| gpu.launch(MANGLED, blocks)).1.unwrap();
        assert_eq!((trace.kernels()[0].name, grids(&trace)), (DEMANGLED, vec![blocks]));
        assert!(!trace.info().gpus.is_empty());
    }
}

fn overlapping_traces_each_hold_their_own_time_and_kinds() {
    let gpu = Gpu::new(0);
    let launch = |blocks| {
        gpu.launch("first", blocks);
        cu!(cuCtxSynchronize());
    };
    let early = Tracer::new().kinds(Kinds::KERNELS).start().unwrap();
    launch(1);
    let late = Tracer::new().start().unwrap();
    launch(2);
    let inner = trace(|| launch(3)).1.unwrap();
    let early = early.finish().unwrap();
    launch(4);
    let late = late.finish().unwrap();
    assert_eq!([grids(&early), grids(&inner), grids(&late)], [vec![1, 2, 3], vec![3], vec![2, 3, 4]]);
    assert_eq!(early.records().count(), 3);
    assert_eq!(late.records().filter(|record| record.name == "cuLaunchKernel").count(), 3);
}

fn runtime_calls_have_their_plain_names() {
    let gpu = Gpu::new(0);
    let trace =
        trace(|| control::runtime_call("cudaLaunchKernel", 211, || gpu.launch("first", 1))).1.unwrap();
    let call = trace
        .records()
        .find(|record| matches!(record.activity, Activity::Call(call) if call.runtime))
        .unwrap();
    assert_eq!((call.name, call.correlation), ("cudaLaunchKernel", trace.kernels()[0].correlation));
}

fn a_name_at_a_reused_address_is_read_again() {
    let recording = Tracer::new().start().unwrap();
    for name in ["alpha", "omega"] {
        let (_gpu, mut module, mut function, none) =
            (Gpu::new(0), 0usize, 0usize, std::ptr::null_mut::<u8>());
        let (ptx, symbol) = (format!(".visible .entry {name}() {{ ret; }}\0"), format!("{name}\0"));
        cu!(cuModuleLoadData(&raw mut module, ptx.as_ptr()));
        cu!(cuModuleGetFunction(&raw mut function, module, symbol.as_ptr()));
        cu!(cuLaunchKernel(function, 1u32, 1u32, 1u32, 1u32, 1u32, 1u32, 0u32, 0usize, none, none));
        assert_eq!(recording.take().unwrap().kernels()[0].name, name);
        cu!(cuModuleUnload(module));
    }
}

fn each_gpu_has_its_own_time() {
    let gpus = [Gpu::new(0), Gpu::new(1)];
    let ((), trace) = trace(|| {
        for gpu in &gpus {
            let spin = Spin::new(gpu);
            [gpu.stream(), gpu.stream()]
                .into_iter()
                .for_each(|stream| spin.launch(Duration::from_millis(500), stream));
        }
    });
    let trace = trace.unwrap();
    assert_eq!(trace.summary().gpus.iter().map(|gpu| gpu.device).collect::<Vec<_>>(), [0, 1]);
    for (gpu, kernels) in trace.summary().gpus.iter().zip(trace.kernels().chunks(2)) {
        let overlap = (kernels[0].start + kernels[0].duration).saturating_sub(kernels[1].start);
        assert_eq!(gpu.busy, kernels[0].duration + kernels[1].duration - overlap);
    }
}

fn the_summary_is_live_and_take_starts_afresh() {
    let (gpu, recording) = (Gpu::new(0), Tracer::new().start().unwrap());
    gpu.launch("first", 1);
    eventually("a live summary", || kernel_count(&recording.summary().unwrap()) == 1);
    gpu.launch("first", 2);
    assert_eq!(grids(&recording.snapshot().unwrap()), [1, 2]);
    assert_eq!(grids(&recording.take().unwrap()), [1, 2]);
    gpu.launch("first", 3);
    let rest = recording.finish().unwrap();
    assert_eq!((grids(&rest), kernel_count(rest.summary())), (vec![3], 1));
}

fn it_needs_no_permission() {
    let gpu = Gpu::new(0);
    assert_eq!(grids(&trace(|| gpu.launch("first", 1)).1.unwrap()), [1]);
}

fn it_runs_beside_callbacks_but_not_counters() {
    let (gpu, (sender, launches)) = (Gpu::new(0), std::sync::mpsc::channel());
    let subscription = Callbacks::new().on_launch(move |_| sender.send(Tracer::new().start().err()).unwrap());
    let subscription = subscription.subscribe().unwrap();
    let (counters, traced) = trace(|| {
        gpu.launch("first", 1);
        Counters::new(["sm__ctas_launched.sum"]).start().err()
    });
    assert_matches!(counters, Some(Error::Conflict(_)));
    assert_matches!(launches.try_recv(), Ok(Some(Error::InvalidInput(_))));
    assert_eq!(grids(&traced.unwrap()), [1]);
    subscription.finish().unwrap();
    let _counters = Counters::new(["sm__ctas_launched.sum"]).start().unwrap();
    assert_matches!(trace(|| ()).1, Err(Error::Conflict(_)));
}

fn another_tool_is_a_conflict_and_the_work_still_runs() {
    let (output, traced) = trace(|| 7);
    assert!(matches!((output, &traced), (7, Err(Error::Conflict(_)))), "{traced:?}");
}

fn the_example_prints_and_saves() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("steps.json");
    let output = sim::example("trace").arg(&file).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let count =
        |name: &str| text.lines().find(|line| line.ends_with(name)).unwrap().split_whitespace().nth(3);
    assert!(output.status.success());
    assert_eq!(
        [count("vector_add"), count("vector_sub"), count("    forward")],
        [Some("20"), Some("10"), Some("10")]
    );
    assert_eq!(crate::support::events(&crate::support::read_json(&file), "kernel").len(), 30);
}
