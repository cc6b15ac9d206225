//! Using a watch from a program: the latest reading, averages and Prometheus text.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use gpuprof::Error;
use gpuprof::watch::{Field, Route, Value, Watch};
use sim::engine::{self, Engine};
use sim::{Node, Test};

use crate::common::*;

pub fn tests() -> Vec<Test> {
    let test = |name, body: fn() -> Result| Test::new(name, body).simulator_only();
    vec![
        test("latest_does_not_wait", latest_does_not_wait),
        test("a_slow_consumer_is_told_what_it_lost", a_slow_consumer_is_told_what_it_lost),
        test("an_average_covers_only_its_closure", an_average_covers_only_its_closure),
        test("regions_overlap", regions_overlap),
        test("a_short_or_broken_region_is_an_error", a_short_or_broken_region_is_an_error),
        test("a_recording_spans_its_closure", a_recording_spans_its_closure),
        test("prometheus_text_is_dcgm_exporters", prometheus_text_is_dcgm_exporters)
            .on([Node::h100().set("MIG", 1).env("NODE_NAME", "a\"b\\c\nd")]),
    ]
}

fn sm_active(reading: &gpuprof::watch::Reading) -> f64 {
    reading.get(Field::SM_ACTIVE).and_then(Value::as_f64).unwrap()
}

fn latest_does_not_wait() -> Result {
    assert!(dcp(Route::Nvml).every(Duration::from_secs(3600)).start()?.latest()?.is_none());
    assert_goes_on(&dcp(Route::Nvml).start()?);
    Ok(())
}

fn a_slow_consumer_is_told_what_it_lost() -> Result {
    let mut watcher = dcp(Route::Nvml).start()?;
    let first = watcher.poll()?;
    eventually(|| watcher.skipped() >= 2);
    assert!(next(&mut watcher)?.time() > first.time() + FAST);
    // A reading that is held is never written over.
    let held = first.time();
    engine::set_load(0)?;
    eventually(|| sm_active(&watcher.poll().unwrap()) == 0.0);
    assert!(first.time() == held && is_as_simulated(&first));
    Ok(())
}

fn an_average_covers_only_its_closure() -> Result {
    let engine = Engine::on_socket(&[])?;
    for route in [Route::Nvml, through(&engine)] {
        engine::set_load(0)?;
        let watcher = dcp(route).start()?;
        watcher.poll()?;
        engine::set_load(50)?;
        let (output, means) = watcher.average(|| (sleep(15 * FAST), 7).1);
        let means = means?;
        assert!(output == 7 && (sm_active(&means) - 0.4).abs() < 0.04, "{means}");
        assert!(means.samples().all(|sample| sample.count() > 1) && means.interval() <= 16 * FAST);
    }
    Ok(())
}

fn regions_overlap() -> Result {
    let watcher = dcp(Route::Nvml).start()?;
    let (whole, busy) = (watcher.region()?, watcher.region()?);
    sleep(10 * FAST);
    let busy = busy.finish()?;
    engine::set_load(0)?;
    sleep(10 * FAST);
    assert!(is_as_simulated(&busy));
    assert!((0.1..0.7).contains(&sm_active(&whole.finish()?)));
    Ok(())
}

fn a_short_or_broken_region_is_an_error() -> Result {
    let (output, means) = dcp(Route::Nvml).every(10 * FAST).start()?.average(|| 7);
    assert!(output == 7 && matches!(means, Err(Error::Incomplete(_))));

    let mut engine = Engine::on_socket(&[])?;
    let watcher = dcp(through(&engine)).start()?;
    let ((), means) = watcher.average(|| {
        sleep(5 * FAST);
        engine.restart().unwrap();
        assert_goes_on(&watcher);
    });
    assert_eq!(means.unwrap_err().diagnosis().and_then(|why| why.status()), Some(-21));
    Ok(())
}

fn a_recording_spans_its_closure() -> Result {
    let watcher = dcp(Route::Nvml).start()?;
    let (end, readings) = watcher.record(|| (sleep(25 * FAST), SystemTime::now()).1);
    let readings = readings?;
    assert!(readings.len() > 5 && readings.is_sorted_by_key(|reading| reading.time()));
    assert!(readings.last().unwrap().time() + Duration::from_millis(1) >= end);
    Ok(())
}

fn prometheus_text_is_dcgm_exporters() -> Result {
    let reading =
        Watch::new([Field::SM_ACTIVE, Field::PCIE_TX]).every(FAST).route(Route::Nvml).start()?.poll()?;
    let gpu = r#"gpu="0",UUID="GPU-51b00000-0000-0000-0000-000000000000",pci_bus_id="00000000:10:00.0",device="nvidia0",modelName="Simulated H100""#;
    let host = r#"hostname="a\"b\\c\nd""#;
    let expected = format!(
        "# HELP DCGM_FI_PROF_SM_ACTIVE DCGM field 1002, sm_active.\n\
         # TYPE DCGM_FI_PROF_SM_ACTIVE gauge\n\
         DCGM_FI_PROF_SM_ACTIVE{{{gpu},GPU_I_PROFILE=\"1g.5gb\",GPU_I_ID=\"7\",{host}}} 0.796000\n\
         # HELP DCGM_FI_PROF_PCIE_TX_BYTES DCGM field 1009, pcie_tx_bytes.\n\
         # TYPE DCGM_FI_PROF_PCIE_TX_BYTES gauge\n\
         DCGM_FI_PROF_PCIE_TX_BYTES{{{gpu},{host}}} 1258291200\n"
    );
    assert_eq!(reading.prometheus().to_string(), expected);
    assert_eq!(reading.prometheus().legacy_hostname().to_string(), expected.replace("hostname", "Hostname"));
    Ok(())
}
