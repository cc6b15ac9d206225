//! What gpuprof's dispatch adds to a raw C callback.
//!
//! Each iteration is one `cuLaunchKernel` with an empty grid. The driver refuses it at once, so little is left but its
//! two callbacks. With no driver, the benchmark moves to the simulated node, whose CUPTI then makes the calls.

#[macro_use]
#[path = "../tests/cupti/driver.rs"]
#[allow(dead_code)]
mod driver;

use std::ffi::c_void;
use std::hint::black_box;
use std::ptr::null_mut;
use std::time::Instant;

use criterion::Criterion;
use cupti_sys::*;
use gpuprof::{Callbacks, Domains};

/// A member of the group: its name, and what subscribes it until the result is dropped.
type Member = (&'static str, fn() -> Box<dyn std::any::Any>);

const MEMBERS: [Member; 3] = [
    ("raw", || Box::new(Raw::subscribe())),
    ("domain", || {
        Box::new(Callbacks::new().on(Domains::DRIVER, |event| _ = black_box(event)).subscribe().unwrap())
    }),
    ("launch", || {
        Box::new(Callbacks::new().on_launch(|launch| _ = black_box(launch.grid())).subscribe().unwrap())
    }),
];

struct Raw(Cupti, CUpti_SubscriberHandle);

impl Raw {
    fn subscribe() -> Self {
        unsafe extern "C" fn callback(_: *mut c_void, _: CUpti_CallbackDomain, _: u32, data: *const c_void) {
            black_box(data);
        }
        let (cupti, mut handle) = (driver::resident_cupti(), null_mut());
        // SAFETY: the pointers are valid, and the callback is for ever.
        unsafe {
            assert_eq!(
                cupti.cuptiSubscribe.as_ref().unwrap()(&mut handle, Some(callback), null_mut()),
                CUPTI_SUCCESS
            );
            assert_eq!(
                cupti.cuptiEnableDomain.as_ref().unwrap()(1, handle, CUPTI_CB_DOMAIN_DRIVER_API),
                CUPTI_SUCCESS
            );
        }
        Self(cupti, handle)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // SAFETY: the handle is live.
        unsafe { self.0.cuptiUnsubscribe.as_ref().unwrap()(self.1) };
    }
}

fn main() {
    // SAFETY: it only loads the driver's library.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        let node = sim::Node::h100().start().unwrap();
        let status = node
            .command(std::env::current_exe().unwrap())
            .args(std::env::args_os().skip(1))
            .status()
            .unwrap();
        assert!(status.success());
        return;
    }
    if let Err(error) = Callbacks::new().subscribe() {
        return println!("skipping the callbacks benchmark: {error}");
    }
    let function = driver::Gpu::new(0).function("first");
    type Launch = unsafe extern "C" fn(usize, u32, u32, u32, u32, u32, u32, u32, usize, usize, usize) -> i32;
    // SAFETY: cuda.h declares it so, and an empty grid runs nothing.
    let launch = unsafe { *driver::DRIVER.get::<Launch>(b"cuLaunchKernel").unwrap() };
    // SAFETY: as above.
    let launch = || unsafe { launch(function, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0) };

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("callbacks");
    for (name, subscribe) in MEMBERS {
        let _subscription = subscribe();
        group.bench_function(name, |bencher| bencher.iter(launch));
    }
    group.finish();

    // Criterion times one member after another, and a machine drifts by more than the difference sought.
    let (mut best, began) = ([f64::MAX; MEMBERS.len()], Instant::now());
    while began.elapsed().as_secs() < 2 {
        for (best, (_, subscribe)) in best.iter_mut().zip(MEMBERS) {
            let (_subscription, start) = (subscribe(), Instant::now());
            (0..1000).for_each(|_| _ = launch());
            *best = best.min(start.elapsed().as_nanos() as f64 / 2000.0);
        }
    }
    for ((name, _), time) in MEMBERS.iter().zip(best).skip(1) {
        println!(
            "callbacks/{name} adds {:.1} ns to a raw callback's {:.1} (goal: 20; best of interleaved rounds)",
            time - best[0],
            best[0]
        );
    }
}
