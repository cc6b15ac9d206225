//! Which route a watch takes, and how it fails to take one.

use std::assert_matches;
use std::time::{Duration, Instant};

use gpuprof::Error;
use gpuprof::watch::{Field, Route, Watch};
use sim::engine::{Engine, isolate};
use sim::{Node, Test};

use crate::common::*;

pub fn tests() -> Vec<Test> {
    let default = |node: Node| [node.env("GPUPROF_DCGM_HOST", "")];
    let without_dcgm = |node: Node| node.env("GPUPROF_DCGM_LIB", "/nonexistent/libdcgm.so.4");
    let mixed = Node::h100().gpus(2).set("CHIP", "GH100,GA100");
    vec![
        Test::new("a_running_engine_comes_first", a_running_engine_comes_first).on(default(Node::a100())),
        Test::new("hopper_needs_no_dcgm", || by_default(&Field::DCP, Route::Nvml))
            .on(default(without_dcgm(Node::h100()))),
        Test::new("hopper_embeds_for_a_field_that_nvml_lacks", || {
            by_default(&[Field::SM_ACTIVE, TEMPERATURE], Route::Embedded)
        })
        .on(default(Node::h100())),
        Test::new("older_gpus_embed", || by_default(&Field::DCP, Route::Embedded))
            .on(default(Node::a100()).into_iter().chain(default(mixed))),
        Test::new("nvml_stands_in_for_a_failing_engine", nvml_stands_in_for_a_failing_engine)
            .on(default(without_dcgm(Node::h100()))),
        Test::new("no_engine_is_embedded_beside_one_that_answers", nothing_is_embedded_beside_an_engine)
            .on(default(Node::a100())),
        Test::new("a_named_engine_has_no_fallback", a_named_engine_has_no_fallback),
        Test::new("nvml_refuses_what_it_lacks", nvml_refuses_what_it_lacks)
            .on([Node::a100()])
            .simulator_only(),
        Test::new("bad_requests_are_refused", bad_requests_are_refused),
        Test::new("the_example_prints_five_readings", the_example_prints_five_readings)
            .on([Node::a100()])
            .simulator_only(),
    ]
}

fn expect_route(fields: &[Field], route: Route) -> Result {
    let mut watcher = Watch::new(fields.to_vec()).every(FAST).start()?;
    assert_eq!(*watcher.route(), route);
    assert!(is_as_simulated(&next(&mut watcher)?));
    Ok(())
}

fn by_default(fields: &[Field], route: Route) -> Result {
    isolate()?;
    expect_route(fields, route)
}

fn a_running_engine_comes_first() -> Result {
    isolate()?;
    let engine = Engine::at("127.0.0.1:5555", &[])?;
    let _holder = dcp(through(&engine)).start()?;
    expect_route(&Field::DCP, through(&engine))?;
    assert!(expect_status(&mut sim::example("dcp_watch"), 0).contains("SMACT 0.800"));
    assert!(expect_status(sim::example("dcp_watch").arg("--embedded"), 4).contains("127.0.0.1:5555"));
    Ok(())
}

fn nvml_stands_in_for_a_failing_engine() -> Result {
    isolate()?;
    let _listener = std::net::TcpListener::bind("127.0.0.1:5555")?;
    expect_route(&Field::DCP, Route::Nvml)
}

fn nothing_is_embedded_beside_an_engine() -> Result {
    isolate()?;
    let _engine = Engine::at("127.0.0.1:5555", &[("GPUPROF_SIM_DENIED", "1")])?;
    let error = Watch::new(Field::DCP).start().unwrap_err();
    assert_matches!(&error, Error::PermissionDenied(why) if why.status() == Some(-29));
    assert_eq!(sim::control::calls("profilingWatch"), 0);
    Ok(())
}

/// The harness points `GPUPROF_DCGM_HOST` at a socket where nothing listens.
fn a_named_engine_has_no_fallback() {
    let started = Instant::now();
    let error = Watch::new(Field::DCP).timeout(Duration::from_secs(60)).start().unwrap_err();
    assert_eq!(status(&error), Some(-21), "{error}");
    assert!(started.elapsed() < Duration::from_secs(3), "libdcgm was left to retry");
}

fn nvml_refuses_what_it_lacks() {
    let error = dcp(Route::Nvml).start().unwrap_err();
    assert_matches!(error, Error::Unsupported(_));
    let error = Watch::new([TEMPERATURE]).route(Route::Nvml).start().unwrap_err();
    assert_matches!(&error, Error::InvalidInput(text) if text.contains("150"));
}

fn bad_requests_are_refused() -> Result {
    let engine = Engine::on_socket(&[])?;
    for (watch, named) in [
        (temperature(&engine).every(Duration::from_millis(99)), "99ms"),
        (temperature(&engine).every(Duration::MAX), "a day"),
        (temperature(&engine).timeout(Duration::ZERO), "zero"),
        (temperature(&engine).entities("31".parse()?), "\"31\""),
        (Watch::new([]), "one field"),
        (Watch::new([Field::new(9999)]).route(through(&engine)), "9999"),
        (dcp(Route::Engine("no such host".into())), "no such host"),
    ] {
        let error = watch.start().unwrap_err();
        assert_matches!(&error, Error::InvalidInput(text) if text.contains(named));
    }
    Ok(())
}

fn the_example_prints_five_readings() {
    let text = expect_status(sim::example("dcp_watch").arg("--embedded"), 0);
    assert_eq!(
        text.matches("GPU 0  GRACT 0.940  SMACT 0.800  SMOCC 0.430  TENSO 0.620\n").count(),
        5,
        "{text}"
    );
}
