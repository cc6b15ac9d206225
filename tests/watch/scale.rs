//! Large nodes, many watches, and DCGM's limits.

use std::thread::{self, sleep};

use gpuprof::watch::{EntityKind, Field, FieldInfo, Route, Watch};
use sim::engine::Engine;
use sim::{Holder, Node, Test};

use crate::common::*;
use crate::raw::Client;

pub fn tests() -> Vec<Test> {
    let both = || [Node::h100(), Node::a100()];
    vec![
        Test::new("a_full_mig_node", a_full_mig_node).on([full_mig_node(), Node::a100_mig().gpus(8)]),
        Test::new("mig_through_nvml", mig_through_nvml).on([full_mig_node()]),
        Test::new("mixed_models", mixed_models).on([Node::a100().gpus(4).set("CHIP", "GA100,GH100")]),
        Test::new("more_fields_than_a_group_holds", more_fields_than_a_group_holds).simulator_only(),
        Test::new("watches_overlap_and_stop_in_any_order", watches_overlap_and_stop_in_any_order)
            .on(both().map(|node| node.gpus(2))),
        Test::new("a_slow_watch_does_not_slow_a_fast_one", a_slow_watch_does_not_slow_a_fast_one)
            .on(both())
            .simulator_only(),
        Test::new("more_watches_than_an_engine_has_groups", more_watches_than_an_engine_has_groups)
            .on([full_mig_node()]),
        Test::new("a_further_watch_takes_little_memory", a_further_watch_takes_little_memory)
            .on([full_mig_node()]),
        Test::new("a_refused_watch_spoils_no_other", a_refused_watch_spoils_no_other)
            .on([Node::a100()])
            .simulator_only(),
        Test::new("one_free_field_group_is_enough", one_free_field_group_is_enough),
        Test::new("nothing_is_left_after_a_drop_or_a_kill", nothing_is_left_after_a_drop_or_a_kill)
            .on(both())
            .simulator_only(),
    ]
}

fn expect_whole_node(route: Route) -> Result {
    let watch = Watch::new((1001..=1012).map(Field::new)).route(route);
    let reading = next(&mut watch.entities("*,*/*,*/*/*".parse()?).start()?)?;
    let count = |kind| reading.rows().filter(|row| row.entity().kind == kind).count();
    assert_eq!(
        [EntityKind::Gpu, EntityKind::GpuInstance, EntityKind::ComputeInstance].map(count),
        [8, 56, 56]
    );
    assert!(is_as_simulated(&reading), "{reading}");
    Ok(())
}

fn a_full_mig_node() -> Result {
    expect_whole_node(through(&Engine::on_tcp()?))
}

fn mig_through_nvml() -> Result {
    expect_whole_node(Route::Nvml)?;
    eventually(|| sim::control::live("gpm sample") == 0);
    Ok(())
}

fn mixed_models() -> Result {
    let reading = next(&mut dcp(Route::Embedded).start()?)?;
    assert!(reading.rows().len() == 4 && is_as_simulated(&reading), "{reading}");
    Ok(())
}

fn more_fields_than_a_group_holds() -> Result {
    let engine = Engine::on_tcp()?;
    // Watching 205 turns the driver's accounting on, which the simulator lacks.
    let is_plain = |field: &Field| field.id() < 500 && field.id() != 205;
    let fields: Vec<Field> = FieldInfo::all().iter().map(|info| info.field).filter(is_plain).collect();
    assert!(fields.len() > 127);
    let watch = Watch::new(fields.into_iter().chain(Field::DCP)).every(3 * FAST).route(through(&engine));
    let reading = next(&mut watch.start()?)?;
    assert!(is_as_simulated(&reading));
    assert_eq!(reading.get(TEMPERATURE).unwrap().as_f64(), Some(65.0));
    Ok(())
}

fn watches_overlap_and_stop_in_any_order() -> Result {
    let engine = Engine::on_socket(&[])?;
    for route in [through(&engine), Route::Embedded] {
        let shapes = [
            ("0", &Field::DCP[..2]),
            ("0,1", &Field::DCP[1..]),
            ("1", &Field::DCP[1..2]),
            ("0,1", &Field::DCP[..]),
        ];
        for order in [[0, 1, 2, 3], [3, 1, 0, 2]] {
            let start = |(gpus, fields): (&str, &[Field])| {
                Watch::new(fields.to_vec())
                    .every(FAST)
                    .entities(gpus.parse().unwrap())
                    .route(route.clone())
                    .start()
                    .unwrap()
            };
            let mut watchers = thread::scope(|scope| {
                shapes.map(|shape| scope.spawn(move || start(shape))).map(|thread| thread.join().ok())
            });
            for leaving in order {
                watchers.iter().flatten().for_each(assert_goes_on);
                watchers[leaving].take().unwrap().finish()?;
            }
        }
    }
    Ok(())
}

fn a_slow_watch_does_not_slow_a_fast_one() -> Result {
    let engine = Engine::on_socket(&[])?;
    let fast = dcp(through(&engine)).start()?;
    let slow = dcp(through(&engine)).every(36_000 * FAST).start()?;
    (0..3).for_each(|_| assert_goes_on(&fast));
    fast.finish()?;
    // The engine is back at the slow one's pace.
    let other = Client::connect(engine.address());
    eventually(|| is_still(&other));
    Ok(slow.finish()?)
}

fn is_still(client: &Client) -> bool {
    let stamp = client.stamp(1002);
    sleep(5 * FAST);
    stamp != 0 && stamp == client.stamp(1002)
}

fn more_watches_than_an_engine_has_groups() -> Result {
    let engine = Engine::on_socket(&[])?;
    let other = Client::connect(engine.address());
    let (groups, field_groups) = other.groups();
    let start = |n: u32| {
        let entity = format!("{}:{}", if n < 56 { 'i' } else { 'c' }, n % 56).parse()?;
        Watch::new([Field::SM_ACTIVE])
            .every(3 * FAST + FAST * n / 100)
            .entities(entity)
            .route(through(&engine))
            .start()
    };
    let watchers = (0..70).map(start).collect::<gpuprof::Result<Vec<_>>>()?;
    eventually(|| {
        watchers.iter().all(|watcher| watcher.poll().is_ok_and(|reading| is_as_simulated(&reading)))
    });
    assert_eq!(other.groups(), (groups + 8, field_groups));
    Ok(())
}

fn a_further_watch_takes_little_memory() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watch = Watch::new((1001..=1012).map(Field::new)).every(36_000 * FAST).route(through(&engine));
    let _first = watch.start()?;
    let before = heap();
    let others = (0..50).map(|_| watch.start()).collect::<gpuprof::Result<Vec<_>>>()?;
    let each = (heap() - before) / others.len() as i64;
    // libdcgm's own form of its 768 values takes 3 MB.
    assert!(each < 300_000, "{each} bytes");
    Ok(())
}

fn a_refused_watch_spoils_no_other() -> Result {
    let first = Watch::new([Field::SM_ACTIVE]).every(FAST).route(Route::Embedded).start()?;
    sim::control::fail("profilingWatch", -38, 1);
    let error = dcp(Route::Embedded).start().unwrap_err();
    assert_eq!(status(&error), Some(-38));
    assert_goes_on(&first);
    assert!(first.take(3).all(|reading| reading.is_ok()));
    Ok(())
}

fn one_free_field_group_is_enough() -> Result {
    let engine = Engine::on_socket(&[])?;
    let other = Client::connect(engine.address());
    let last = other.fill_field_groups();
    let error = temperature(&engine).start().unwrap_err();
    assert_eq!(status(&error), Some(-24));
    other.destroy_field_group(last);
    let mut watchers = [
        temperature(&engine).start()?,
        Watch::new([Field::new(155)]).every(FAST).route(through(&engine)).start()?,
    ];
    for watcher in &mut watchers {
        assert!(next(watcher)?.samples().all(|sample| sample.value().as_f64().is_some()));
    }
    Ok(())
}

fn nothing_is_left_after_a_drop_or_a_kill() -> Result {
    let engine = Engine::on_socket(&[])?;
    let other = Client::connect(engine.address());
    let before = other.groups();
    let client = || Holder::start(sim::role("client-watch").env("GPUPROF_DCGM_HOST", engine.address()));
    let clients = [client()?, client()?];
    assert!(other.groups() != before && !is_still(&other));
    drop(clients);
    eventually(|| other.groups() == before && is_still(&other));

    let watcher = dcp(through(&engine)).start()?;
    assert_goes_on(&watcher);
    drop(watcher);
    eventually(|| other.groups() == before && is_still(&other));
    Ok(())
}
