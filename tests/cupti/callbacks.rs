use std::alloc::{GlobalAlloc, Layout, System};
use std::assert_matches;
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};

use gpuprof::callbacks::{Event, LaunchKind, Resource, Site, Stream, Subscription, Synchronize};
use gpuprof::{Callbacks, Domains, Error};
use sim::{Cupti, Node, Test, control};

use crate::driver::{DEMANGLED, Gpu, MANGLED, eventually};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(every_kind_of_launch_is_described).cupti(Cupti::SIMULATED),
        test!(each_domain_reports_its_events).cupti(Cupti::SIMULATED),
        test!(runtime_calls_are_reported).simulator_only(),
        test!(one_function_is_reported_with_its_status).cupti(Cupti::SIMULATED),
        test!(an_unknown_function_is_named),
        test!(subscriptions_coexist_and_end_in_any_order),
        test!(the_last_subscription_frees_cupti).simulator_only(),
        test!(a_closure_outlives_a_drop_on_another_thread),
        test!(a_subscription_ends_inside_itself),
        test!(an_idle_thread_keeps_no_closure_alive),
        test!(a_launch_by_an_exiting_thread_is_reported),
        test!(subscribing_inside_a_callback_is_refused),
        test!(a_panic_is_reported_and_spares_the_others),
        test!(a_cuda_call_in_a_closure_does_not_recurse),
        test!(dispatch_allocates_nothing),
        test!(subscriptions_come_and_go_under_32_launching_threads),
        test!(a_second_subscriber_is_a_conflict).cupti(Cupti::SIMULATED),
        test!(the_other_subscriber_is_named).on([Node::h100().set("SUBSCRIBER", "Nsight Systems")]),
        test!(a_fatal_error_is_reported_and_a_later_subscription_works).simulator_only(),
    ]
}

pub struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

type Log<T> = Arc<Mutex<Vec<T>>>;

fn log<T>() -> (Log<T>, Log<T>) {
    let log = Log::default();
    (log.clone(), log)
}

fn count_launches() -> (Subscription, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counter = count.clone();
    (Callbacks::new().on_launch(move |_| _ = counter.fetch_add(1, SeqCst)).subscribe().unwrap(), count)
}

fn every_kind_of_launch_is_described() {
    let gpu = Gpu::new(0);
    let (function, stream, none) = (gpu.function(MANGLED), gpu.stream(), null_mut::<u8>());
    let capture = gpu.begin_capture();
    gpu.launch_on("first", 1, capture);
    let graph = gpu.end_capture(capture);

    let (seen, log) = log();
    let subscription = Callbacks::new()
        .on_launch(move |launch| {
            let shape = (launch.grid(), launch.block(), launch.shared_memory_bytes());
            log.lock().unwrap().push((
                launch.kind(),
                launch.kernel_name().to_owned(),
                shape,
                launch.stream().as_raw::<u8>() as usize,
            ));
        })
        .subscribe()
        .unwrap();
    let mut expected = Vec::new();
    let defaults = [Stream::LEGACY, Stream::PER_THREAD].map(|stream| stream.as_raw::<u8>() as usize);
    for (suffix, given, meant) in [("", stream, stream), ("", 0, defaults[0]), ("_ptsz", 0, defaults[1])] {
        let config = cupti_sys::CUlaunchConfig {
            gridDimX: 2,
            gridDimY: 3,
            gridDimZ: 4,
            blockDimX: 8,
            blockDimY: 4,
            blockDimZ: 2,
            sharedMemBytes: 64,
            hStream: given as _,
            ..Default::default()
        };
        let statuses = [
            try_cu!(format!("cuLaunchKernel{suffix}"); function, 2u32, 3u32, 4u32, 8u32, 4u32, 2u32, 64u32, given, none, none),
            try_cu!(format!("cuLaunchKernelEx{suffix}"); &raw const config, function, none, none),
            try_cu!(format!("cuLaunchCooperativeKernel{suffix}"); function, 2u32, 3u32, 4u32, 8u32, 4u32, 2u32, 64u32, given, none),
            try_cu!(format!("cuGraphLaunch{suffix}"); graph, given),
        ];
        assert_eq!(statuses, [0; 4]);
        let shape = (Some([2, 3, 4]), Some([8, 4, 2]), Some(64));
        let kinds = [LaunchKind::Kernel, LaunchKind::Kernel, LaunchKind::Cooperative];
        expected.extend(kinds.map(|kind| (kind, DEMANGLED.to_owned(), shape, meant)));
        expected.push((LaunchKind::Graph, "(graph)".to_owned(), (None, None, None), meant));
    }
    assert_ne!(try_cu!("cuLaunchKernelEx"; none, function, none, none), 0);
    subscription.finish().unwrap();
    assert_eq!(*seen.lock().unwrap(), expected);
}

fn each_domain_reports_its_events() {
    let ((resources, resource_log), (waits, wait_log), (calls, call_log)) = (log(), log(), log());
    let subscription = Callbacks::new()
        .on(Domains::RESOURCE | Domains::SYNCHRONIZE, move |event| match event {
            Event::Resource(resource) => resource_log.lock().unwrap().push(*resource),
            Event::Synchronize(wait) => wait_log.lock().unwrap().push(*wait),
            other => panic!("{other:?} was not asked for"),
        })
        .on(Domains::DRIVER, move |event| match event {
            Event::Driver(call) => call_log.lock().unwrap().push((call.function().to_owned(), call.site())),
            other => panic!("{other:?} was not asked for"),
        })
        .subscribe()
        .unwrap();
    let gpu = Gpu::new(0);
    let (context, stream) = (gpu.context as *mut u8, gpu.stream());
    cu!(cuStreamSynchronize(stream));
    cu!(cuCtxSynchronize());
    gpu.destroy();
    subscription.finish().unwrap();

    let (resources, waits, calls) = (resources.lock().unwrap(), waits.lock().unwrap(), calls.lock().unwrap());
    let stream = stream as *mut u8;
    assert!(
        resources.iter().any(|event| matches!(event, Resource::ContextCreated(c) if c.as_raw() == context))
    );
    assert!(
        resources.iter().any(|event| matches!(event, Resource::StreamCreated(_, s) if s.as_raw() == stream))
    );
    assert!(
        resources
            .iter()
            .any(|event| matches!(event, Resource::ContextDestroying(c) if c.as_raw() == context))
    );
    assert!(waits.iter().any(|wait| matches!(wait, Synchronize::Stream(_, s) if s.as_raw() == stream)));
    assert!(waits.iter().any(|wait| matches!(wait, Synchronize::Context(c) if c.as_raw() == context)));
    let sites: Vec<_> =
        calls.iter().filter(|(name, _)| name == "cuCtxSynchronize").map(|(_, site)| *site).collect();
    assert_eq!(sites, [Site::Enter, Site::Exit]);
}

fn runtime_calls_are_reported() {
    let gpu = Gpu::new(0);
    let (seen, domain) = log();
    let (function, launches) = (domain.clone(), domain.clone());
    let subscription = Callbacks::new()
        .on(Domains::RUNTIME, move |event| {
            let Event::Runtime(call) = event else { panic!("{event:?}") };
            assert!(call.launch().is_none());
            domain.lock().unwrap().push(("domain", call.correlation_id()));
        })
        .on_function("cudaLaunchKernel", move |call| {
            function.lock().unwrap().push(("function", call.correlation_id()))
        })
        .on_launch(move |launch| launches.lock().unwrap().push(("launch", launch.correlation_id())))
        .subscribe()
        .unwrap();
    control::runtime_call("cudaLaunchKernel", 211, || gpu.launch("first", 1));
    subscription.finish().unwrap();
    let seen = seen.lock().unwrap();
    assert_eq!(*seen, ["domain", "function", "launch", "domain", "function"].map(|what| (what, seen[0].1)));
}

fn one_function_is_reported_with_its_status() {
    let gpu = Gpu::new(0);
    let (seen, log) = log();
    let subscription = Callbacks::new()
        .on_function(" cumemalloc ", move |call| {
            log.lock().unwrap().push((call.function().to_owned(), call.status()))
        })
        .subscribe()
        .unwrap();
    let mut address = 0u64;
    cu!(cuMemAlloc_v2(&raw mut address, 64usize));
    gpu.launch("first", 1);
    let refusal = try_cu!("cuMemAlloc_v2"; &raw mut address, 1usize << 60);
    subscription.finish().unwrap();
    assert_ne!(refusal, 0);
    assert_eq!(
        *seen.lock().unwrap(),
        [None, Some(0), None, Some(refusal)].map(|status| ("cuMemAlloc_v2".to_owned(), status))
    );
}

fn an_unknown_function_is_named() {
    let error = Callbacks::new().on_function("cuMemAloc", |_| {}).subscribe().unwrap_err();
    assert_matches!(&error, Error::InvalidInput(why) if why.contains("cuMemAloc"));
}

fn subscriptions_coexist_and_end_in_any_order() {
    let gpu = Gpu::new(0);
    let everything = Callbacks::new().on(Domains::all(), |_| {}).subscribe().unwrap();
    let ((first, first_count), (second, second_count)) = (count_launches(), count_launches());
    gpu.launch("first", 1);
    drop(everything);
    gpu.launch("first", 1);
    drop(first);
    gpu.launch("first", 1);
    second.finish().unwrap();
    gpu.launch("first", 1);
    assert_eq!((first_count.load(SeqCst), second_count.load(SeqCst)), (2, 3));
}

fn the_last_subscription_frees_cupti() {
    let (first, second) = (count_launches(), count_launches());
    drop(first);
    assert_eq!((control::live("subscriber"), control::calls("cuptiSubscribe")), (1, 1));
    drop(second);
    assert_eq!(control::live("subscriber"), 0);
}

fn a_closure_outlives_a_drop_on_another_thread() {
    let gpu = Gpu::new(0);
    let (barrier, owned) = (Arc::new(Barrier::new(2)), Arc::new(String::from("still here")));
    let (inside, watch) = (barrier.clone(), Arc::downgrade(&owned));
    let subscription = Callbacks::new()
        .on_launch(move |_| {
            inside.wait();
            inside.wait();
            assert_eq!(*owned, "still here");
        })
        .subscribe()
        .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| gpu.launch("first", 1));
        barrier.wait();
        // On a thread of its own, in case a real CUPTI waits for the callback.
        let ending = scope.spawn(|| drop(subscription));
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert!(ending.is_finished() || !sim::simulated());
        assert_eq!(watch.strong_count(), 1);
        barrier.wait();
    });
    assert_eq!(watch.strong_count(), 0);
}

fn a_subscription_ends_inside_itself() {
    let gpu = Gpu::new(0);
    let (slot, calls) = (Arc::new(Mutex::new(None)), Arc::new(AtomicUsize::new(0)));
    let (own, counter) = (slot.clone(), calls.clone());
    let callbacks = Callbacks::new().on_launch(move |_| {
        drop(own.lock().unwrap().take());
        counter.fetch_add(1, SeqCst);
    });
    *slot.lock().unwrap() = Some(callbacks.subscribe().unwrap());
    gpu.launch("first", 1);
    gpu.launch("first", 1);
    assert_eq!(calls.load(SeqCst), 1);
    eventually("freeing the closure", || Arc::strong_count(&calls) == 1);
    eventually("unsubscribing", || !sim::simulated() || control::live("subscriber") == 0);
}

fn an_idle_thread_keeps_no_closure_alive() {
    let (gpu, barrier) = (Gpu::new(0), Barrier::new(2));
    let (subscription, count) = count_launches();
    let owners = std::thread::scope(|scope| {
        scope.spawn(|| {
            gpu.launch("first", 1);
            barrier.wait();
            barrier.wait();
        });
        barrier.wait();
        drop(subscription);
        let owners = Arc::strong_count(&count);
        barrier.wait();
        owners
    });
    assert_eq!((count.load(SeqCst), owners), (1, 1));
}

fn a_launch_by_an_exiting_thread_is_reported() {
    struct LaunchOnDrop(Gpu);
    impl Drop for LaunchOnDrop {
        fn drop(&mut self) {
            self.0.launch("first", 1);
        }
    }
    thread_local! {
        // Made before gpuprof's own thread-locals, and so dropped after them.
        static LAST: LaunchOnDrop = LaunchOnDrop(Gpu::new(0));
    }
    let (subscription, count) = count_launches();
    std::thread::spawn(|| LAST.with(|last| last.0.launch("first", 1))).join().unwrap();
    subscription.finish().unwrap();
    assert_eq!(count.load(SeqCst), 2);
}

fn subscribing_inside_a_callback_is_refused() {
    let (seen, log) = log();
    let callbacks =
        Callbacks::new().on_launch(move |_| log.lock().unwrap().push(Callbacks::new().subscribe().err()));
    let subscription = callbacks.subscribe().unwrap();
    Gpu::new(0).launch("first", 1);
    subscription.finish().unwrap();
    assert_matches!(seen.lock().unwrap()[..], [Some(Error::InvalidInput(_))]);
}

fn a_panic_is_reported_and_spares_the_others() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("the payload panics too");
        }
    }
    let gpu = Gpu::new(0);
    let broken =
        Callbacks::new().on_launch(|launch| panic!("no {}", launch.kernel_name())).subscribe().unwrap();
    let vicious = Callbacks::new().on_launch(|_| std::panic::panic_any(Bomb)).subscribe().unwrap();
    let (healthy, count) = count_launches();
    gpu.launch("first", 1);
    gpu.launch("second", 1);
    assert_matches!(broken.finish(), Err(Error::Panicked(message)) if message == "no first");
    assert_matches!(vicious.check(), Err(Error::Panicked(_)));
    healthy.finish().unwrap();
    assert_eq!(count.load(SeqCst), 2);
}

fn a_cuda_call_in_a_closure_does_not_recurse() {
    let _gpu = Gpu::new(0);
    let (seen, log) = log();
    let callbacks = Callbacks::new().on_function("cuCtxSynchronize", move |call| {
        log.lock().unwrap().push(call.site());
        cu!(cuCtxSynchronize());
    });
    let subscription = callbacks.subscribe().unwrap();
    cu!(cuCtxSynchronize());
    subscription.finish().unwrap();
    assert_eq!(*seen.lock().unwrap(), [Site::Enter, Site::Exit]);
}

fn dispatch_allocates_nothing() {
    static LETTERS: AtomicUsize = AtomicUsize::new(0);
    let (function, none) = (Gpu::new(0).function(MANGLED), null_mut::<u8>());
    let _subscription = Callbacks::new()
        .on_launch(|launch| _ = LETTERS.fetch_add(launch.kernel_name().len(), SeqCst))
        .on(Domains::all(), |event| _ = std::hint::black_box(event))
        .subscribe()
        .unwrap();
    let launch = || try_cu!("cuLaunchKernel\0"; function, 1u32, 1u32, 1u32, 1u32, 1u32, 1u32, 0u32, 0usize, none, none);
    launch();
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| _ = launch());
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(LETTERS.load(SeqCst), 1001 * DEMANGLED.len());
}

fn subscriptions_come_and_go_under_32_launching_threads() {
    let (gpu, stop, launched) = (Gpu::new(0), AtomicBool::new(false), AtomicUsize::new(0));
    let (steady, count) = count_launches();
    std::thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    gpu.launch("first", 1);
                    launched.fetch_add(1, SeqCst);
                    std::thread::yield_now();
                }
            });
        }
        for _ in 0..20 {
            let everything = Callbacks::new().on(Domains::all(), |_| {}).subscribe().unwrap();
            drop((count_launches(), everything));
        }
        eventually("a thousand launches", || launched.load(SeqCst) > 1000);
        stop.store(true, SeqCst);
    });
    steady.finish().unwrap();
    assert_eq!(count.load(SeqCst), launched.load(SeqCst));
}

fn a_second_subscriber_is_a_conflict() {
    unsafe extern "C" fn ignore(
        _: *mut std::ffi::c_void,
        _: cupti_sys::CUpti_CallbackDomain,
        _: u32,
        _: *const std::ffi::c_void,
    ) {
    }
    drop(count_launches());
    let cupti = crate::driver::resident_cupti();
    let mut handle = null_mut();
    // SAFETY: the pointers are valid, and the callback is for ever.
    assert_eq!(unsafe { cupti.cuptiSubscribe.as_ref().unwrap()(&mut handle, Some(ignore), null_mut()) }.0, 0);
    let error = Callbacks::new().on_launch(|_| {}).subscribe().unwrap_err();
    assert_matches!(error, Error::Conflict(_));
    // SAFETY: the handle is live.
    assert_eq!(unsafe { cupti.cuptiUnsubscribe.as_ref().unwrap()(handle) }.0, 0);
    count_launches().0.finish().unwrap();
}

fn the_other_subscriber_is_named() {
    let Err(Error::Conflict(why)) = Callbacks::new().subscribe() else { panic!("no conflict") };
    assert!(why.holder().unwrap().name.contains("Nsight Systems"));
}

fn a_fatal_error_is_reported_and_a_later_subscription_works() {
    let gpu = Gpu::new(0);
    let (doomed, _) = count_launches();
    control::fatal_error(999, "out of luck");
    let (later, count) = count_launches();
    gpu.launch("first", 1);
    assert!(doomed.finish().unwrap_err().to_string().contains("999"));
    gpu.launch("first", 1);
    later.finish().unwrap();
    assert_eq!(count.load(SeqCst), 2);
}
