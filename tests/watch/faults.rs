//! Engines that die, freeze and come back, and calls that fail.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant, SystemTime};

use gpuprof::watch::{Blank, PauseDcgm, Route, Watch, Watcher};
use sim::engine::{Engine, Stall};
use sim::{Holder, Node, Test};

use crate::common::*;
use crate::raw::Client;

const TIMEOUT: Duration = Duration::from_secs(2);
/// What a loaded machine may add to a wait.
const SLACK: Duration = Duration::from_secs(2);

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("a_killed_engine_on_tcp", || killed(Engine::on_tcp()?)),
        Test::new("a_killed_engine_on_a_socket", || killed(Engine::on_socket(&[])?)),
        Test::new("a_long_interval_does_not_delay_the_error", a_long_interval_does_not_delay_the_error),
        Test::new("a_frozen_engine", a_frozen_engine),
        Test::new("a_slow_set_up_is_told_from_a_freeze", a_slow_set_up_is_told_from_a_freeze)
            .on([Node::a100()])
            .simulator_only(),
        Test::new("a_stuck_driver_does_not_hang_a_poll", a_stuck_driver_does_not_hang_a_poll)
            .simulator_only(),
        Test::new("a_slow_engine_does_not_hang_the_iterator", a_slow_engine_does_not_hang_the_iterator),
        Test::new("a_frozen_engine_strands_one_thread", a_frozen_engine_strands_one_thread),
        Test::new("exit_does_not_wait_for_a_frozen_engine", exit_does_not_wait_for_a_frozen_engine)
            .simulator_only(),
        Test::new("a_restart_may_bring_other_instances", a_restart_may_bring_other_instances)
            .on([Node::h100().set("MIG", 7)]),
        Test::new("each_dcgm_call_may_fail", each_dcgm_call_may_fail).on([Node::a100()]).simulator_only(),
        Test::new("an_embedded_start_or_stop_may_fail", an_embedded_start_or_stop_may_fail).simulator_only(),
        Test::new("each_nvml_call_may_fail", each_nvml_call_may_fail).on([Node::h100().set("MIG", 2)]),
    ]
}

/// Reads until an error, and says how long that took.
fn until_error(watcher: &mut Watcher) -> (gpuprof::Error, Duration) {
    let started = Instant::now();
    (watcher.find_map(|reading| reading.err()).expect("the watch goes on"), started.elapsed())
}

/// Reads until a reading, which must hold a value that was sampled after `since`.
fn expect_recovery(watcher: &mut Watcher, since: SystemTime) {
    let reading = watcher.find_map(|reading| reading.ok()).expect("the watch goes on");
    assert!(
        reading.samples().all(|sample| sample.value().as_f64().is_some() && sample.time() > Some(since)),
        "{reading:?}"
    );
}

fn killed(mut engine: Engine) -> Result {
    let mut watchers = [temperature(&engine).timeout(TIMEOUT).start()?, temperature(&engine).start()?];
    for _ in 0..2 {
        watchers.iter_mut().try_for_each(|watcher| next(watcher).map(drop))?;
        engine.kill();
        for watcher in &mut watchers {
            let (error, after) = until_error(watcher);
            assert!(status(&error) == Some(-21) && after < Duration::from_secs(5), "{after:?}: {error}");
            assert!(watcher.latest().is_err() && watcher.poll().is_err());
        }
        // The iterator says so again, rather than block.
        assert!(until_error(&mut watchers[0]).1 < TIMEOUT + SLACK);
        let restarted = SystemTime::now();
        engine.restart()?;
        watchers.iter_mut().for_each(|watcher| expect_recovery(watcher, restarted));
    }
    Ok(())
}

fn a_long_interval_does_not_delay_the_error() -> Result {
    let mut engine = Engine::on_tcp()?;
    let mut watcher = temperature(&engine).every(Duration::from_secs(3600)).start()?;
    next(&mut watcher)?;
    engine.restart()?;
    assert!(until_error(&mut watcher).1 < Duration::from_secs(5));
    expect_recovery(&mut watcher, SystemTime::UNIX_EPOCH);
    engine.freeze();
    let (error, after) = until_error(&mut watcher);
    assert!(status(&error) == Some(-11) && after < Duration::from_secs(4) + SLACK, "{after:?}: {error}");
    Ok(())
}

fn a_frozen_engine() -> Result {
    let mut engine = Engine::on_tcp()?;
    let mut watcher = temperature(&engine).timeout(TIMEOUT).start()?;
    for is_thawed in [true, false] {
        next(&mut watcher)?;
        let region = watcher.region()?;
        engine.freeze();
        sleep(TIMEOUT + SLACK);
        assert!(watcher.latest().is_err() && watcher.poll().is_err() && region.finish().is_err());
        for _ in 0..2 {
            let (error, after) = until_error(&mut watcher);
            assert!(status(&error) == Some(-11) && after < TIMEOUT + SLACK, "{after:?}: {error}");
        }
        let back = SystemTime::now();
        if is_thawed {
            engine.thaw()
        } else {
            engine.restart()?
        }
        expect_recovery(&mut watcher, back);
    }
    Ok(())
}

fn a_slow_set_up_is_told_from_a_freeze() -> Result {
    for engine in [Engine::on_tcp()?, Engine::on_socket(&[])?] {
        let start = || {
            let watch = dcp(through(&engine));
            spawn(move || watch.start())
        };
        let (stall, starting) = (Stall::start()?, start());
        sleep(Duration::from_secs(6));
        assert!(!starting.is_finished());
        drop(stall);
        starting.join().unwrap()?.finish()?;

        let (_stall, starting) = (Stall::start()?, start());
        sleep(Duration::from_millis(1500));
        engine.freeze();
        let frozen = Instant::now();
        let error = starting.join().unwrap().unwrap_err();
        assert!(status(&error) == Some(-11) && frozen.elapsed() < Duration::from_secs(4) + SLACK, "{error}");
    }
    Ok(())
}

fn a_stuck_driver_does_not_hang_a_poll() -> Result {
    let watcher = dcp(Route::Nvml).timeout(TIMEOUT).start()?;
    watcher.poll()?;
    let stall = Stall::start()?;
    eventually(|| matches!(watcher.poll(), Err(gpuprof::Error::Timeout { .. })));
    drop(stall);
    assert_goes_on(&watcher);
    Ok(())
}

/// Each reply comes well within the timeout, and too late to show that its values are fresh.
fn a_slow_engine_does_not_hang_the_iterator() -> Result {
    static MILLISECONDS: AtomicU64 = AtomicU64::new(0);
    let relay = |mut from: TcpStream, mut to: TcpStream| {
        spawn(move || {
            let mut buffer = vec![0; 1 << 20];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                sleep(Duration::from_millis(MILLISECONDS.load(Ordering::Relaxed)));
                let _ = to.write_all(&buffer[..length]);
            }
            let _ = to.shutdown(Shutdown::Write);
        })
    };
    let (engine, listener) = (Engine::on_tcp()?, TcpListener::bind("127.0.0.1:0")?);
    let (route, address) = (Route::Engine(listener.local_addr()?.to_string()), engine.address().to_owned());
    spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(&address).unwrap();
            relay(near.try_clone().unwrap(), far.try_clone().unwrap());
            relay(far, near);
        }
    });
    let mut watcher = Watch::new([TEMPERATURE]).every(FAST).route(route).timeout(10 * TIMEOUT).start()?;
    next(&mut watcher)?;
    MILLISECONDS.store(350, Ordering::Relaxed);
    while next(&mut watcher)?.get(TEMPERATURE).unwrap().blank() != Some(Blank::Stale) {}
    Ok(())
}

fn a_frozen_engine_strands_one_thread() -> Result {
    let (frozen, healthy) = (Engine::on_socket(&[])?, Engine::on_socket(&[])?);
    let (watcher, mut other) = (temperature(&frozen).start()?, temperature(&healthy).start()?);
    let threads = watch_threads();
    frozen.freeze();
    sleep(3 * FAST);
    let started = Instant::now();
    drop(watcher);
    assert!(started.elapsed() < Duration::from_millis(500));
    for _ in 0..10 {
        let started = Instant::now();
        assert_eq!(status(&temperature(&frozen).timeout(FAST).start().unwrap_err()), Some(-11));
        assert!(started.elapsed() < FAST + SLACK);
    }
    eventually(|| watch_threads() <= threads);
    assert!(other.poll().is_ok() && next(&mut other).is_ok());
    frozen.thaw();
    eventually(|| watch_threads() < threads);
    Ok(next(&mut temperature(&frozen).start()?).map(drop)?)
}

fn exit_does_not_wait_for_a_frozen_engine() -> Result {
    let engine = Engine::on_tcp()?;
    let client = Holder::start(sim::role("client-watch").env("GPUPROF_DCGM_HOST", engine.address()))?;
    engine.freeze();
    sleep(3 * FAST);
    let started = Instant::now();
    client.release()?;
    assert!(started.elapsed() < SLACK);
    Ok(())
}

fn a_restart_may_bring_other_instances() -> Result {
    let engine = Engine::on_tcp()?;
    let address = engine.address().to_owned();
    let mut watcher = dcp(through(&engine)).start()?;
    assert_eq!(next(&mut watcher)?.rows().len(), 8);
    drop(engine);
    until_error(&mut watcher);
    let _engine = Engine::at(&address, &[("GPUPROF_SIM_MIG", "2")])?;
    let reading = watcher.find_map(|reading| reading.ok()).unwrap();
    assert!(reading.rows().len() == 3 && is_as_simulated(&reading));
    Ok(())
}

fn each_nvml_call_may_fail() -> Result {
    let attempt = || {
        let mut watcher = dcp(Route::Nvml).start()?;
        let reading = next(&mut watcher);
        watcher.finish().and(reading)
    };
    sim::control::fail("nvmlInit_v2", 999, 1);
    assert_eq!(status(&attempt().unwrap_err()), Some(999));
    attempt()?;
    let needed = [
        "nvmlDeviceGetCount_v2",
        "nvmlDeviceGetHandleByIndex_v2",
        "nvmlGpmQueryDeviceSupport",
        "nvmlGpmSampleAlloc",
        "nvmlGpmMetricsGet",
    ];
    let calls = sim::control::called();
    assert!(needed.iter().all(|call| calls.iter().any(|made| made == call)));
    let calls = calls.iter().filter(|call| call.starts_with("nvml"));
    for (call, nth) in calls.flat_map(|call| [(call, 0), (call, 1), (call, 2)]) {
        sim::control::fail(call, 999, nth);
        let outcome = attempt();
        assert!(outcome.is_err() || nth != 0 || !needed.contains(&&**call), "{call}");
        // A fact or an entity that is missing is no error, but a number must be right.
        for row in outcome.iter().flat_map(|reading| reading.rows()) {
            let value = row.get(gpuprof::watch::Field::SM_ACTIVE).unwrap().as_f64();
            assert!(
                value.is_none_or(|value| (value - simulated_sm_active(row.entity())).abs() < 1e-9),
                "{call}"
            );
        }
        sim::control::heal();
        eventually(|| sim::control::live("gpm sample") == 0);
        assert!(is_as_simulated(&attempt()?), "{call}");
    }
    Ok(())
}

fn each_dcgm_call_may_fail() -> Result {
    let engine = Engine::on_socket(&[])?;
    let other = Client::connect(engine.address());
    let groups = other.groups();
    // SAFETY: no other thread reads the environment: libdcgm's are idle.
    unsafe { sim::engine::use_proxy() }?;
    let attempt = || {
        let mut watcher = dcp(through(&engine)).start()?;
        let reading = next(&mut watcher)?;
        PauseDcgm::at(engine.address())?.finish()?;
        watcher.finish().map(|()| reading)
    };
    attempt()?;
    // Loading happens once. Leaving is tried below, since a start may or may not get a new connection.
    let is_checked = |call: &&String| {
        call.starts_with("dcgm") && !["dcgmInit", "dcgmVersionInfo", "dcgmDisconnect"].contains(&&***call)
    };
    let calls = sim::control::called();
    assert!(calls.iter().filter(is_checked).count() >= 13);
    for (call, nth) in calls.iter().filter(is_checked).flat_map(|call| [(call, 1), (call, 0)]) {
        sim::control::fail(call, -3, nth);
        assert_eq!(status(&attempt().expect_err(call)), Some(-3), "{call}");
        sim::control::heal();
        eventually(|| other.groups() == groups);
        PauseDcgm::at(engine.address())?.finish()?;
        assert!(is_as_simulated(&attempt()?), "{call}");
    }

    sim::control::fail("dcgmDisconnect", -3, 1);
    assert_eq!(status(&attempt().unwrap_err()), Some(-3));
    assert_eq!(other.groups(), groups);

    let mut watcher = dcp(through(&engine)).start()?;
    next(&mut watcher)?;
    sim::control::fail("dcgmEntitiesGetLatestValues", -3, 1);
    assert_eq!(status(&until_error(&mut watcher).0), Some(-3));
    assert_goes_on(&watcher);
    Ok(())
}

fn an_embedded_start_or_stop_may_fail() -> Result {
    // SAFETY: this process has one thread.
    unsafe { sim::engine::use_proxy() }?;
    for call in ["dcgmInit", "dcgmVersionInfo", "dcgmStartEmbedded", "dcgmGetAllDevices"] {
        sim::control::fail(call, -3, 1);
        assert_eq!(status(&dcp(Route::Embedded).start().expect_err(call)), Some(-3), "{call}");
    }
    eventually(|| watch_threads() == 0);
    sim::control::fail("dcgmStopEmbedded", -3, 1);
    assert_eq!(status(&dcp(Route::Embedded).start()?.finish().unwrap_err()), Some(-3));
    assert!(is_as_simulated(&next(&mut dcp(Route::Embedded).start()?)?));
    Ok(())
}
