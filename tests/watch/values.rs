//! What a reading holds.

use std::assert_matches;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use gpuprof::Error;
use gpuprof::watch::{Blank, Field, FieldInfo, Route, Value, Watch};
use sim::engine::{self, Engine};
use sim::{Node, Test};

use crate::common::*;

pub fn tests() -> Vec<Test> {
    let visible = |node: Node, list: &str| [node.env("CUDA_VISIBLE_DEVICES", list)];
    let mixed = Node::h100().gpus(4).set("CHIP", "GA100,GH100");
    let refusing = |status| Node::h100().fail("nvmlGpmSampleGet", status, 0);
    vec![
        Test::new("the_first_reading_holds_values", the_first_reading_holds_values)
            .on([Node::h100(), Node::a100()]),
        Test::new("the_routes_agree", the_routes_agree).on([Node::h100().gpus(2).set("MIG", 2)]),
        Test::new("other_fields_are_typed", other_fields_are_typed).on([Node::a100_mig()]),
        Test::new("fields_parse_by_any_name", fields_parse_by_any_name),
        Test::new("an_old_sample_is_not_a_first_reading", an_old_sample_is_not_a_first_reading)
            .on([Node::h100(), Node::a100()])
            .simulator_only(),
        Test::new("a_sample_that_stops_coming_goes_stale", a_sample_that_stops_coming_goes_stale)
            .on([Node::a100()])
            .simulator_only(),
        Test::new("visible_gpus_by_number", || expect_entities(&["GPU 1", "GPU 3"]))
            .on(visible(Node::h100().gpus(4), "3, 1")),
        Test::new("visible_gpus_of_mixed_models", visible_gpus_of_mixed_models).on(visible(mixed, "1")),
        Test::new("a_visible_mig_device", || expect_entities(&["GPU-I 8"]))
            .on(visible(Node::h100().gpus(2).set("MIG", 3), "MIG-51b00801")),
        Test::new("no_visible_gpu_is_an_error", no_visible_gpu_is_an_error).on(visible(Node::h100(), "")),
        Test::new("an_engine_may_see_more_gpus", an_engine_may_see_more_gpus).on([Node::h100().gpus(2)]),
        Test::new("closed_gpus_are_left_out", closed_gpus_are_left_out)
            .on([Node::h100().gpus(4).set("CLOSED", 0b0101)]),
        Test::new("denied_gpm_ends_the_watch", || refused(3)).on([refusing(4)]),
        Test::new("busy_gpm_ends_the_watch", || refused(4)).on([refusing(19)]),
        Test::new("an_engine_that_alone_is_refused_ends_the_watch", || only_the_engine_is_refused(3))
            .simulator_only(),
        Test::new("a_blank_engine_out_of_sight_ends_the_watch", || only_the_engine_is_refused(4))
            .on([Node::a100().fail("nvmlInit_v2", 9, 0)]),
        Test::new("failing_gpm_is_an_error_until_it_works", failing_gpm_is_an_error_until_it_works)
            .on([refusing(15)]),
        Test::new("gpm_that_turns_busy_ends_the_watch", gpm_that_turns_busy_ends_the_watch).simulator_only(),
    ]
}

fn the_first_reading_holds_values() -> Result {
    let engine = Engine::on_tcp()?;
    for route in [Route::Nvml, Route::Embedded, through(&engine)] {
        let before = SystemTime::now();
        let mut watcher = match start_or_ignore(dcp(route.clone())) {
            Err(Error::Unsupported(_)) if route == Route::Nvml => continue,
            other => other?,
        };
        let (first, second) = (next(&mut watcher)?, next(&mut watcher)?);
        assert_eq!(first.fields(), Field::DCP);
        for sample in first.samples().filter(|sample| sample.value().blank() != Some(Blank::Unsupported)) {
            assert!(matches!(sample.value(), Value::Ratio(0.0..=1.0)), "{route}: {sample:?}");
            assert!(sample.time() > Some(before));
        }
        assert!(before < first.time() && first.time() < second.time() && second.time() <= SystemTime::now());
        assert!(!sim::simulated() || is_as_simulated(&first));
        watcher.finish()?;
    }
    Ok(())
}

fn the_routes_agree() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watch = Watch::new((1001..=1016).map(Field::new)).every(5 * FAST).entities("*,*/*,*/*/*".parse()?);
    let dcgm = next(&mut watch.clone().route(through(&engine)).start()?)?;
    let nvml = next(&mut watch.route(Route::Nvml).start()?)?;
    assert_eq!(names(&nvml)[5..], ["GPU 1", "GPU-I 7", "GPU-CI 7", "GPU-I 8", "GPU-CI 8"]);
    assert_eq!(nvml.get(Field::PCIE_RX), Some(&Value::BytesPerSecond(3400 << 20)));
    assert_eq!(dcgm.samples().count(), nvml.samples().count());
    for (dcgm, nvml) in dcgm.samples().zip(nvml.samples()) {
        assert_eq!((dcgm.entity(), dcgm.field(), dcgm.value()), (nvml.entity(), nvml.field(), nvml.value()));
    }
    Ok(())
}

fn other_fields_are_typed() -> Result {
    let engine = Engine::on_tcp()?;
    let watch = Watch::new([1, 150, 155, 203, 1009].map(Field::new)).every(FAST).route(through(&engine));
    let reading = next(&mut watch.entities("i:2".parse()?).start()?)?;
    let values: Vec<_> = reading.samples().map(|sample| sample.value().clone()).collect();
    let unsupported = Value::Blank(Blank::Unsupported);
    let driver = Value::Text("580.65.06".into());
    assert_eq!(values, [driver, Value::Integer(65), Value::Float(300.0), unsupported.clone(), unsupported]);
    Ok(())
}

fn fields_parse_by_any_name() -> Result {
    for (text, id) in [
        (" 1002\n", 1002),
        ("smact", 1002),
        ("SM_Active", 1002),
        ("dcgm_fi_dev_gpu_temp", 150),
        ("Tmptr", 150),
    ] {
        assert_eq!(text.parse::<Field>()?.id(), id);
    }
    assert!(["", "-1", "65536", "smack"].iter().all(|text| text.parse::<Field>().is_err()));
    assert!(FieldInfo::all().len() > 300);
    // DCGM gives some names to several fields, and one of those is no answer.
    for info in FieldInfo::all() {
        for name in [&info.name, &info.short_name].into_iter().filter(|name| !name.trim().is_empty()) {
            match name.to_lowercase().parse::<Field>() {
                Ok(field) => assert!(field == info.field || (1001..=1016).contains(&field.id()), "{name}"),
                Err(error) => assert!(error.to_string().contains(&info.field.id().to_string()), "{error}"),
            }
        }
    }
    Ok(())
}

fn an_old_sample_is_not_a_first_reading() -> Result {
    let engine = Engine::on_socket(&[])?;
    let mut earlier = dcp(through(&engine)).start()?;
    assert!(is_as_simulated(&next(&mut earlier)?));
    earlier.finish()?;
    engine::set_load(0)?;
    sleep(2 * FAST);
    let reading = next(&mut dcp(through(&engine)).start()?)?;
    assert_eq!(reading.get(Field::SM_ACTIVE), Some(&Value::Ratio(0.0)));
    Ok(())
}

/// Another part of the program unwatches behind gpuprof's back, and the engine goes on giving its last sample.
fn a_sample_that_stops_coming_goes_stale() -> Result {
    let mut watcher = dcp(Route::Embedded).start()?;
    let mut last = next(&mut watcher)?.samples().next().unwrap().time();
    crate::raw::Client::of_embedded().unwatch(1001);
    loop {
        let reading = next(&mut watcher)?;
        let sample = reading.samples().next().unwrap();
        if sample.value().blank() == Some(Blank::Stale) {
            break;
        }
        assert!(std::mem::replace(&mut last, sample.time()) < last, "a sample was given twice");
    }
    assert_eq!(watcher.poll()?.get(Field::GRAPHICS_ACTIVE), Some(&Value::Blank(Blank::Stale)));
    Ok(())
}

fn expect_entities(expected: &[&str]) -> Result {
    let engine = Engine::on_socket(&[])?;
    for route in [Route::Nvml, through(&engine)] {
        let reading = next(&mut dcp(route).start()?)?;
        assert_eq!(names(&reading), expected);
        assert!(is_as_simulated(&reading));
    }
    assert_eq!(sim::control::calls("cuInit"), 0);
    Ok(())
}

fn visible_gpus_of_mixed_models() -> Result {
    let reading = next(&mut dcp(Route::Nvml).start()?)?;
    assert_eq!(names(&reading), ["GPU 1"]);
    assert!(sim::control::calls("cuDeviceGetUuid_v2") > 0, "only CUDA knows its own order");
    Ok(())
}

fn no_visible_gpu_is_an_error() -> Result {
    assert!(dcp(Route::Nvml).start().unwrap_err().to_string().contains("CUDA_VISIBLE_DEVICES"));
    assert!(is_as_simulated(&next(&mut dcp(Route::Nvml).entities("0".parse()?).start()?)?));
    Ok(())
}

fn an_engine_may_see_more_gpus() -> Result {
    let engine = Engine::on_socket(&[("GPUPROF_SIM_GPUS", "8")])?;
    assert_eq!(names(&next(&mut dcp(through(&engine)).start()?)?), ["GPU 0", "GPU 1"]);
    assert_eq!(next(&mut dcp(through(&engine)).entities("*".parse()?).start()?)?.rows().len(), 8);
    Ok(())
}

/// NVML counts GPUs that it cannot open, and an engine lists them.
fn closed_gpus_are_left_out() -> Result {
    let on_the_host = Engine::on_socket(&[("GPUPROF_SIM_CLOSED", "0")])?;
    for route in [Route::Nvml, Route::Embedded, through(&on_the_host)] {
        let mut watcher = match dcp(route.clone()).start() {
            // DCGM 3 itself does not start beside such a GPU.
            Err(error) if route == Route::Embedded && status(&error) == Some(-7) => continue,
            other => other?,
        };
        let reading = next(&mut watcher)?;
        assert!(names(&reading) == ["GPU 1", "GPU 3"] && is_as_simulated(&reading), "{route}: {reading}");
    }
    Ok(())
}

fn refused(exit_status: u8) -> Result {
    assert_eq!(dcp(Route::Nvml).start().unwrap_err().exit_status(), exit_status);
    let engine = Engine::on_socket(&[])?;
    for route in [Route::Embedded, through(&engine)] {
        let mut watcher = dcp(route).timeout(30 * FAST).start()?;
        let started = Instant::now();
        assert_eq!(next(&mut watcher).unwrap_err().exit_status(), exit_status);
        assert!(started.elapsed() < Duration::from_secs(5));
        assert!(watcher.next().is_none());
        sleep(31 * FAST);
        assert_eq!(watcher.latest().unwrap_err().exit_status(), exit_status);
    }
    Ok(())
}

fn only_the_engine_is_refused(exit_status: u8) -> Result {
    let refusing = [("GPUPROF_SIM_CHIP", "GH100"), ("GPUPROF_SIM_FAIL", "nvmlGpmSampleGet:4:0")];
    let engine = Engine::on_socket(&refusing)?;
    let mut items: Vec<_> = dcp(through(&engine)).every(3 * FAST).start()?.take(100).collect();
    let error = items.pop().unwrap().unwrap_err();
    assert!(error.exit_status() == exit_status && !error.diagnosis().unwrap().is_certain(), "{error}");
    assert!(items.iter().flatten().flat_map(|reading| reading.samples()).all(|sample| sample.count() == 0));
    Ok(())
}

fn gpm_that_turns_busy_ends_the_watch() -> Result {
    let mut watcher = dcp(Route::Nvml).start()?;
    next(&mut watcher)?;
    sim::control::fail("nvmlGpmSampleGet", 19, 1);
    sleep(6 * FAST);
    assert_goes_on(&watcher);
    sim::control::fail("nvmlGpmSampleGet", 19, 0);
    let mut rest: Vec<_> = watcher.collect();
    assert_matches!(rest.pop(), Some(Err(Error::Conflict(_))));
    assert_eq!(rest.pop().unwrap()?.get(Field::SM_ACTIVE), Some(&Value::Blank(Blank::Busy)));
    Ok(())
}

fn failing_gpm_is_an_error_until_it_works() -> Result {
    let mut watcher = dcp(Route::Embedded).start()?;
    assert_eq!(status(&next(&mut watcher).unwrap_err()), Some(15));
    sim::control::heal();
    assert_goes_on(&watcher);
    Ok(())
}
