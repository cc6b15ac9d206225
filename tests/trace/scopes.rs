//! GPU work counts for the code that launched it.

use std::future::Future;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use gpuprof::trace::{Activity, Kinds, Scope, Tracer, scope, trace};
use sim::{Cupti, Test};
use tracing::{Instrument, info_span};
use tracing_subscriber::layer::SubscriberExt;

use crate::driver::Gpu;
use crate::support::{Spin, grid, launch_many, path, paths};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(scopes_nest_and_add_up).cupti(Cupti::SIMULATED),
        test!(a_scope_may_surround_the_trace),
        test!(a_scope_is_shared_between_threads),
        test!(work_that_runs_after_its_scope_ended_still_counts),
        test!(each_launch_of_many_has_its_own_scope).cupti(Cupti::SIMULATED),
        test!(a_graph_has_the_scope_of_its_launch_or_is_counted).cupti(Cupti::SIMULATED),
        test!(interleaved_futures_keep_their_spans),
        test!(nvtx_ranges_are_scopes).cupti(Cupti::SIMULATED).simulator_only(),
    ]
}

fn scopes_nest_and_add_up() {
    let gpu = Gpu::new(0);
    let ((), trace) = Tracer::new().kinds(Kinds::GPU | Kinds::SCOPES).run(|| {
        gpu.launch("first", 1);
        for _ in 0..2 {
            let _outer = scope("outer");
            gpu.launch("first", 1);
            let inner = scope("inner");
            gpu.launch("second", 1);
            drop(inner);
            gpu.launch("first", 1);
        }
        let _inner = scope("inner");
        gpu.launch("first", 1);
    });
    let trace = trace.unwrap();
    assert_eq!(
        paths(&trace),
        ["", "outer", "outer/inner", "outer", "outer", "outer/inner", "outer", "inner"]
    );
    assert_eq!(trace.records().count(), 8 + 5, "calls are not records unless asked for");
    let (summary, kernels) = (trace.summary(), trace.kernels());
    let outer = summary.scope(["outer"]).unwrap();
    assert_eq!((outer.count, outer.total), (2, kernels[1..7].iter().map(|kernel| kernel.duration).sum()));
    assert_eq!(summary.scope(["outer", "inner"]).unwrap().total, summary.kernel("second").unwrap().total);
    assert_eq!(summary.scope(["inner"]).unwrap().total, kernels[7].duration);
    assert!(summary.scope(["inner", "outer"]).is_none());
}

fn a_scope_may_surround_the_trace() {
    let (gpu, _request) = (Gpu::new(0), scope("request"));
    let (inner, outer) = trace(|| trace(|| gpu.launch("first", 1)).1);
    for trace in [inner.unwrap(), outer.unwrap()] {
        assert_eq!(paths(&trace), ["request"]);
        let stay = trace.records().find(|record| matches!(record.activity, Activity::Scope(_))).unwrap();
        assert!(stay.name == "request" && stay.start >= trace.info().start);
    }
}

fn a_scope_is_shared_between_threads() {
    let gpu = &Gpu::new(0);
    let ((), trace) = trace(|| {
        let (request, _elsewhere) = (&Scope::new("request"), scope("elsewhere"));
        std::thread::scope(|threads| {
            for blocks in 1..=8 {
                threads.spawn(move || {
                    gpu.launch("second", 100);
                    let (_request, _part) = (request.enter(), scope(format!("part {blocks}")));
                    gpu.launch("first", blocks);
                });
            }
        });
    });
    let trace = trace.unwrap();
    for kernel in trace.kernels() {
        let expected =
            if kernel.name == "first" { format!("request/part {}", grid(&kernel)) } else { String::new() };
        assert_eq!(path(&kernel), expected);
    }
    let request = trace.summary().scope(["request"]).unwrap();
    assert_eq!((request.count, request.total), (1, trace.summary().kernel("first").unwrap().total));
}

fn work_that_runs_after_its_scope_ended_still_counts() {
    let gpu = Gpu::new(0);
    let spin = Spin::new(&gpu);
    let ((), trace) = Tracer::new().flush_every(Duration::ZERO).run(|| {
        let slow = scope("slow");
        spin.launch(Duration::from_secs(3), 0);
        drop(slow);
        let _next = scope("next");
        cu!(cuCtxSynchronize());
    });
    assert_eq!(paths(&trace.unwrap()), ["slow"]);
}

/// Enough for many buffers, so that some kernels and their calls are delivered apart.
fn each_launch_of_many_has_its_own_scope() {
    let gpu = Gpu::new(0);
    let ((), trace) = trace(|| {
        launch_many(&gpu, 2000);
        for blocks in 2..20_000 {
            let _own = scope(blocks.to_string());
            gpu.launch("first", blocks);
        }
    });
    let trace = trace.unwrap();
    assert!(trace.info().losses.is_empty(), "{}", trace.info().losses);
    assert_eq!(trace.kernels().len(), 21_998);
    for kernel in trace.kernels() {
        assert_eq!(path(&kernel).parse().unwrap_or(1), grid(&kernel));
    }
}

fn a_graph_has_the_scope_of_its_launch_or_is_counted() {
    let gpu = Gpu::new(0);
    let (capturing, stream) = (scope("capture"), gpu.begin_capture());
    (1..=2).for_each(|blocks| gpu.launch_on("first", blocks, stream));
    let graph = gpu.end_capture(stream);
    drop(capturing);
    for is_first in [true, false] {
        let ((), trace) = trace(|| {
            let _replay = scope("replay");
            cu!(cuGraphLaunch(graph, stream));
        });
        let trace = trace.unwrap();
        let expected =
            if is_first || trace.info().cupti_version >= 130_101 { ("replay", 0) } else { ("", 2) };
        assert_eq!(
            (paths(&trace), trace.info().losses.unknown_scope),
            (vec![expected.0.into(); 2], expected.1)
        );
    }
}

fn interleaved_futures_keep_their_spans() {
    let subscriber = tracing_subscriber::registry().with(gpuprof::tracing::ScopeLayer);
    tracing::subscriber::set_global_default(subscriber).unwrap();
    let gpu = &Gpu::new(0);
    let request = |blocks| async move {
        info_span!("before").in_scope(|| gpu.launch("first", blocks));
        let mut waited = false;
        std::future::poll_fn(|_| {
            if std::mem::replace(&mut waited, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let _after = scope("after");
        gpu.launch("first", blocks);
    };
    let ((), trace) = trace(|| {
        let server = info_span!("server");
        let mut a = pin!(request(1).instrument(info_span!(parent: &server, "a")));
        let mut b = pin!(request(2).instrument(info_span!(parent: None, "b")));
        let context = || Context::from_waker(Waker::noop());
        assert!(a.as_mut().poll(&mut context()).is_pending() && b.as_mut().poll(&mut context()).is_pending());
        gpu.launch("first", 3);
        std::thread::scope(|threads| _ = threads.spawn(|| a.poll(&mut context())));
        assert!(b.poll(&mut context()).is_ready());
    });
    let trace = trace.unwrap();
    assert_eq!(paths(&trace), ["server/a/before", "b/before", "", "server/a/after", "b/after"]);
    assert_eq!(trace.summary().scope(["server", "a"]).unwrap().count, 1);
}

fn nvtx_ranges_are_scopes() {
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("NVTX_INJECTION64_PATH", std::env::var_os("GPUPROF_CUPTI_LIB").unwrap()) };
    let gpu = Gpu::new(0);
    let (traced, plain) = trace(|| {
        Tracer::new().kinds(Kinds::all()).run(|| {
            for _ in 0..3000 {
                sim::nvtx::range("outer", || sim::nvtx::range("inner", || gpu.launch("first", 1)));
                gpu.launch("first", 1);
            }
        })
    });
    let traced = traced.1.unwrap();
    assert_eq!(paths(&traced), ["outer/inner", ""].repeat(3000));
    assert_eq!(
        traced.records().filter(|r| matches!(r.activity, Activity::Scope(visit) if visit.nvtx)).count(),
        6000
    );
    assert!(!plain.unwrap().records().any(|record| matches!(record.activity, Activity::Scope(_))));
}
