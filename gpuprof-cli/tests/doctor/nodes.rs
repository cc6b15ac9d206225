//! The doctor on each simulated node, and beside host engines.

use std::time::{Duration, Instant};

use gpuprof::watch::{Field, PauseDcgm, Route, Watch};
use sim::engine::{self, Engine, Stall};
use sim::{Cupti, Node, Test};

use crate::{Run, doctor, isolate, patient};

pub fn tests() -> Vec<Test> {
    let on = |name: &str, node: Node, test: fn()| {
        let isolated = move || {
            isolate();
            test();
        };
        Test::new(format!("nodes::{name}"), isolated).on([node]).simulator_only()
    };
    vec![
        on("h100", Node::h100(), || Run::of(&mut patient()).assert(["ok", "ok", "watch-nvml"], 0)),
        on("h100_without_dcgm", Node::h100().env("GPUPROF_DCGM_LIB", "/no/such"), || {
            Run::of(&mut patient()).assert(["ok", "ok", "watch-nvml"], 0)
        }),
        on("a100", Node::a100(), || Run::of(&mut patient()).assert(["ok", "ok", "watch-embedded"], 0)),
        on("a100_without_dcgm", Node::a100().env("GPUPROF_DCGM_LIB", "/no/such"), || {
            Run::of(&mut patient()).assert(["ok", "ok", "dcgm-not-found"], 1)
        }),
        on("a100_mig", Node::a100_mig(), || {
            Run::of(engine::with_simulated_user(&mut patient())).assert(["ok", "ok", "watch-embedded"], 0)
        }),
        on("denied", Node::denied(), || refused("permission", 3)),
        on("busy", Node::busy(), || refused("conflict", 4)),
        on("old_cupti", Node::h100().cupti(Cupti::V11_8), || {
            Run::of(&mut patient()).assert(["ok", "cupti-too-old", "watch-nvml"], 1)
        }),
        on("old_driver", Node::h100().set("DRIVER", 12060).fail("cuptiSubscribe_v2", 15, 0), || {
            Run::of(&mut patient())
                .assert(["cupti-newer-than-driver", "cupti-newer-than-driver", "watch-nvml"], 1)
        }),
        on("virtual_gpu", Node::h100().set("UNSUPPORTED", "vGpu"), || {
            Run::of(&mut patient()).assert(["ok", "virtual-gpu", "watch-nvml"], 1)
        }),
        on("no_driver", Node::h100(), no_driver),
        on("an_idle_engine", Node::a100(), an_idle_engine),
        on("a_watching_engine", Node::a100(), a_watching_engine),
        on("a_paused_engine", Node::a100(), a_paused_engine),
        on("an_unprivileged_engine", Node::a100(), an_unprivileged_engine),
        on("a_missing_engine", Node::h100(), a_missing_engine),
        on("a_slow_driver", Node::h100().gpus(8), a_slow_driver),
        on("a_slow_engine", Node::a100(), || {
            let _engine = default_engine(&[]);
            a_slow_driver();
        }),
        on("a_frozen_engine", Node::a100(), || a_frozen_engine("host-engine-frozen", 1)),
        on("a_frozen_engine_beside_nvml", Node::h100(), || a_frozen_engine("watch-nvml", 0)),
    ]
}

/// The engine that a watch finds by itself. The test's network is its own.
fn default_engine(variables: &[(&str, &str)]) -> Engine {
    Engine::at("127.0.0.1:5555", variables).unwrap()
}

/// The cause depends on this machine's own user, container and processes, and the kind does not.
fn refused(kind: &str, status: i32) {
    let run = Run::of(&mut patient());
    let works: Vec<_> =
        run.json["checks"].as_array().unwrap().iter().map(|check| check["works"] == true).collect();
    assert_eq!((&*works, run.status), (&[true, false, false][..], status), "{:#}", run.json);
    let mut findings = run.json["findings"].as_array().unwrap().iter().filter(|it| it["kind"] != "warning");
    assert!(findings.all(|finding| finding["kind"] == kind), "{:#}", run.json);
}

fn no_driver() {
    if std::path::Path::new("/proc/driver/nvidia").exists() || std::path::Path::new("/dev/dxg").exists() {
        sim::ignore("this machine has a driver");
    }
    let mut command = patient();
    let run = Run::of(
        command.env_remove("LD_LIBRARY_PATH").env_remove("GPUPROF_CUPTI_LIB").env_remove("GPUPROF_DCGM_LIB"),
    );
    run.assert(["no-driver"; 3], 1);
    assert!(run.json["findings"][0]["summary"].as_str().unwrap().starts_with("no NVIDIA GPU"));
}

fn an_idle_engine() {
    let _engine = default_engine(&[]);
    // The second run finds the counters free only if the first left no watch behind.
    for _ in 0..2 {
        Run::of(&mut patient()).assert(["ok", "ok", "watch-standalone"], 0);
    }
}

fn a_watching_engine() {
    let engine = default_engine(&[]);
    let mut watcher = Watch::new(Field::DCP).route(Route::Engine(engine.address().into())).start().unwrap();
    let run = Run::of(&mut patient());
    run.assert(["ok", "host-engine-holds-counters", "watch-standalone"], 4);
    assert_eq!(run.json["findings"][0]["holder"]["address"], engine.address());
    assert!(watcher.nth(1).unwrap().unwrap().samples().all(|sample| sample.value().blank().is_none()));
}

fn a_paused_engine() {
    let engine = default_engine(&[]);
    let _paused = PauseDcgm::at(engine.address()).unwrap();
    Run::of(&mut patient()).assert(["ok", "ok", "fields-blank"], 1);
}

fn an_unprivileged_engine() {
    let _engine = default_engine(&[("GPUPROF_SIM_DENIED", "1")]);
    Run::of(&mut patient()).assert(["ok", "ok", "host-engine-unprivileged"], 3);
}

fn a_missing_engine() {
    for address in ["127.0.0.1:6000", "/no/such/socket", "not an address"] {
        Run::of(patient().env("GPUPROF_DCGM_HOST", address)).assert(["ok", "ok", "no-host-engine"], 1);
    }
}

fn a_slow_driver() {
    let _stall = Stall::start().unwrap();
    // As long as a run can be and still count as short, so that a loaded machine gets as far as the driver.
    let run = Run::of(&mut doctor(&["--json", "--timeout", "9"]));
    assert_eq!((run.checks()[2], run.status), ("out-of-time", 0), "{:#}", run.json);
    assert!(run.json["checks"][2]["works"].is_null());
}

fn a_frozen_engine(dcp: &str, status: i32) {
    let engine = default_engine(&[]);
    engine.freeze();
    Run::of(&mut patient()).assert(["ok", "ok", dcp], status);
    let began = Instant::now();
    doctor(&[]).output().unwrap();
    // Left to itself, the watch above took five seconds.
    assert!(began.elapsed() < Duration::from_secs(4));
}
