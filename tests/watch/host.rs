//! An embedded engine leaves its host process as it was.

use std::assert_matches;
use std::time::{Duration, Instant};
use std::{env, fs, mem, panic, ptr};

use gpuprof::Error;
use gpuprof::diagnosis::Cause;
use gpuprof::watch::{PauseDcgm, Route, Watch};
use sim::engine::Engine;
use sim::{Node, Test};

use crate::common::*;
use crate::raw::Client;

pub fn tests() -> Vec<Test> {
    let both = || [Node::h100(), Node::a100()];
    vec![
        Test::new("embedding_changes_nothing_in_the_process", embedding_changes_nothing)
            .on([Node::a100().env("DCGM_HOME_DIR", "/")]),
        Test::new("embedding_prints_and_writes_nothing", embedding_prints_and_writes_nothing)
            .on(both())
            .simulator_only(),
        Test::role("exit-while-watching", exit_while_watching),
        Test::new(
            "an_engine_embedded_by_another_library_is_a_conflict",
            another_embedded_engine_is_a_conflict,
        ),
        Test::new("a_dead_engine_raises_no_sigpipe", a_dead_engine_raises_no_sigpipe),
        Test::new("an_exit_stops_sampling_before_nvml_ends", an_exit_stops_sampling_before_nvml_ends)
            .simulator_only(),
        Test::new("an_exit_ends_the_threads_of_libdcgm", an_exit_ends_the_threads_of_libdcgm),
        Test::new("forgotten_guards_harm_nothing", forgotten_guards_harm_nothing).simulator_only(),
        Test::new("starts_and_stops_leak_nothing", starts_and_stops_leak_nothing)
            .simulator_only()
            .timeout(Duration::from_secs(600)),
        Test::new("a_forked_child_exits", a_forked_child_exits).simulator_only(),
        Test::new("a_forked_child_is_refused_and_undoes_nothing", a_forked_child_is_refused).simulator_only(),
        Test::new("a_forked_child_leaves_a_pause_alone", a_forked_child_leaves_a_pause_alone)
            .on([Node::a100()])
            .simulator_only(),
    ]
}

fn handler(signal: i32) -> usize {
    // SAFETY: all zeros is a valid `sigaction`, and with a null action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

fn embedding_changes_nothing() -> Result {
    let state = || ((1..32).map(handler).collect::<Vec<_>>(), env::current_dir().unwrap());
    let before = state();
    for _ in 0..2 {
        let mut watcher = dcp(Route::Embedded).start()?;
        next(&mut watcher)?;
        assert_eq!(state(), before);
        watcher.finish()?;
    }
    assert_eq!(state(), before);
    Ok(())
}

fn exit_while_watching() -> Result {
    let route = env::args().nth(3).map_or(Route::Embedded, Route::Engine);
    let mut watcher = dcp(route).start()?;
    next(&mut watcher)?;
    std::process::exit(7)
}

/// An exit handler that was registered first runs last, as a library's destructors do.
fn an_exit_stops_sampling_before_nvml_ends() -> Result {
    extern "C" fn check() {
        eventually(|| sim::control::live("gpm sample") == 0);
    }
    // SAFETY: the handler is a plain function, and a panic in it aborts.
    unsafe { libc::atexit(check) };
    let watcher = dcp(Route::Nvml).start()?;
    assert!(sim::control::live("gpm sample") > 0);
    mem::forget(watcher);
    Ok(())
}

/// One that hears of a dead engine while libdcgm's destructors run would crash the exit.
fn an_exit_ends_the_threads_of_libdcgm() -> Result {
    extern "C" fn check() {
        eventually(|| threads_named("dcgm_ipc") == 0);
    }
    // SAFETY: the handler is a plain function, and a panic in it aborts.
    unsafe { libc::atexit(check) };
    let engine = Engine::on_socket(&[])?;
    temperature(&engine).start()?.finish()?;
    assert_eq!(threads_named("dcgm_ipc"), 1);
    Ok(())
}

fn forgotten_guards_harm_nothing() -> Result {
    let engine = Engine::on_socket(&[])?;
    for route in [Route::Nvml, Route::Embedded, through(&engine)] {
        let watcher = dcp(route.clone()).start()?;
        mem::forget(watcher.region()?);
        mem::forget(watcher);
        let later = dcp(route).start()?;
        assert_goes_on(&later);
        later.finish()?;
    }
    mem::forget(PauseDcgm::at(engine.address())?);
    Ok(PauseDcgm::at(engine.address())?.finish()?)
}

fn embedding_prints_and_writes_nothing() -> Result {
    let (folder, engine) = (tempfile::tempdir()?, Engine::on_tcp()?);
    for arguments in [&[][..], &[engine.address()]] {
        assert_eq!(
            expect_status(sim::role("exit-while-watching").args(arguments).current_dir(&folder), 7),
            ""
        );
    }
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    Ok(())
}

fn another_embedded_engine_is_a_conflict() -> Result {
    let other = Client::embed();
    let watch = Watch::new([TEMPERATURE]).every(FAST).route(Route::Embedded);
    let error = watch.start().unwrap_err();
    assert!(matches!(error, Error::Conflict(_)) && error.to_string().contains("embedded"), "{error}");
    other.groups();
    other.stop_embedded();
    Ok(next(&mut watch.start()?).map(drop)?)
}

/// A Rust program ignores SIGPIPE, but one that only holds a Rust library may not.
fn a_dead_engine_raises_no_sigpipe() -> Result {
    let mut engine = Engine::on_socket(&[])?;
    // SAFETY: no handler is involved.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let watcher = temperature(&engine).start()?;
    for _ in 0..5 {
        eventually(|| watcher.poll().is_ok());
        std::thread::scope(|scope| {
            scope.spawn(|| while watcher.poll().is_ok() {});
            engine.kill();
        });
        engine.restart()?;
    }
    Ok(())
}

fn starts_and_stops_leak_nothing() -> Result {
    let engine = Engine::on_socket(&[])?;
    // Stopping an embedded engine takes a second, so one watch keeps it running.
    let embedded = dcp(Route::Embedded).start()?;
    let counts = || ["fd", "task"].map(|kind| fs::read_dir(format!("/proc/self/{kind}")).unwrap().count());
    for route in [through(&engine), Route::Nvml, Route::Embedded] {
        let cycle = |_| dcp(route.clone()).start()?.finish();
        (0..20).try_for_each(cycle)?;
        let (before, heap_before) = (counts(), heap());
        (0..1000).try_for_each(cycle)?;
        eventually(|| counts().iter().zip(before).all(|(&now, before)| now <= before));
        let grown = heap() - heap_before;
        assert!(grown < 100_000, "{route}: {grown} bytes");
    }
    Ok(embedded.finish()?)
}

/// Hands a forked child its copy of `value`, and checks that `work` ends there without a panic.
#[track_caller]
fn in_a_forked_child<T>(value: T, work: impl FnOnce(T)) -> T {
    let mut status = 0;
    // SAFETY: the child never returns, and the pointer is valid for the call.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(panic::catch_unwind(panic::AssertUnwindSafe(|| work(value))).is_err().into()),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    assert_eq!(status, 0);
    value
}

fn a_forked_child_exits() -> Result {
    let mut watcher = dcp(Route::Embedded).start()?;
    next(&mut watcher)?;
    in_a_forked_child((), |()| std::process::exit(0));
    assert_goes_on(&watcher);
    Ok(())
}

fn a_forked_child_is_refused() -> Result {
    let engine = Engine::on_socket(&[])?;
    let is_refusal = |error: Option<Error>| {
        assert_matches!(&error, Some(Error::Conflict(why)) if why.cause() == Cause::ForkedChild);
    };
    for route in [Route::Nvml, Route::Embedded, through(&engine)] {
        let watcher = dcp(route.clone()).start()?;
        drop(in_a_forked_child(watcher.region()?, |region| is_refusal(region.finish().err())));
        let watcher = in_a_forked_child(watcher, |mut watcher| {
            is_refusal(watcher.latest().err());
            is_refusal(watcher.poll().err());
            is_refusal(next(&mut watcher).err());
            assert!(watcher.next().is_none());
            is_refusal(watcher.finish().err());
            is_refusal(dcp(route).start().err());
        });
        assert_goes_on(&watcher);
    }
    Ok(())
}

fn a_forked_child_leaves_a_pause_alone() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watcher = dcp(through(&engine)).start()?;
    let paused = in_a_forked_child(PauseDcgm::at(engine.address())?, |paused| {
        let started = Instant::now();
        drop(paused);
        assert!(started.elapsed() < Duration::from_secs(3));
    });
    dcp(Route::Embedded).start()?.finish()?;
    paused.finish()?;
    assert_goes_on(&watcher);
    Ok(())
}
