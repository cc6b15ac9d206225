//! Who holds the counters, before Hopper.

use std::assert_matches;
use std::panic;
use std::thread::sleep;

use gpuprof::watch::{Blank, Field, PauseDcgm, Route, Watch};
use gpuprof::{Counters, Error};
use sim::engine::Engine;
use sim::{Holder, Node, Test};

use crate::common::*;
use crate::workload::Vectors;

pub fn tests() -> Vec<Test> {
    let test = |name, body: fn() -> Result| Test::new(name, body).on([Node::a100()]).simulator_only();
    vec![
        test(
            "a_second_engine_conflicts_and_a_client_does_not",
            a_second_engine_conflicts_and_a_client_does_not,
        ),
        test("an_unprivileged_process_may_not_embed", an_unprivileged_process_may_not_embed)
            .on([Node::a100(), Node::a100_mig()]),
        test("a_hidden_holder_is_a_conflict", a_hidden_holder_is_a_conflict).on([Node::busy()]),
        test("a_dropped_watch_frees_the_counters_at_once", a_dropped_watch_frees_the_counters_at_once),
        test("a_pause_lends_the_counters", a_pause_lends_the_counters),
        Test::new("counters_run_under_a_pause", counters_run_under_a_pause).on([Node::a100()]),
        Test::new("counters_and_an_embedded_watch_take_turns", counters_and_an_embedded_watch_take_turns)
            .on([Node::a100()]),
        test("a_pause_ends_on_a_panic_or_an_exit", a_pause_ends_on_a_panic_or_an_exit),
        test("an_exit_waits_to_end_a_pause", an_exit_waits_to_end_a_pause),
        test("a_guard_resumes_after_a_kill", a_guard_resumes_after_a_kill),
        test("a_failed_resume_is_reported", a_failed_resume_is_reported),
        Test::role("pause", pause),
    ]
}

fn a_second_engine_conflicts_and_a_client_does_not() -> Result {
    let engine = Engine::on_socket(&[])?;
    let holder = dcp(through(&engine)).start()?;
    let example = || {
        let mut example = sim::example("dcp_watch");
        example.env("GPUPROF_DCGM_HOST", engine.address());
        example
    };
    let text = expect_status(example().arg("--embedded"), 4);
    assert!(text.contains("-37") && text.contains(engine.address()), "{text}");
    assert!(expect_status(&mut example(), 0).contains("SMACT 0.800"));
    holder.finish()?;
    Holder::start(&mut sim::role("embedded-watch"))?.release()?;
    Ok(())
}

fn an_unprivileged_process_may_not_embed() -> Result {
    expect_output(sim::unprivileged(sim::example("dcp_watch").arg("--embedded"))?, 3);
    Ok(())
}

fn a_hidden_holder_is_a_conflict() -> Result {
    assert_matches!(dcp(Route::Embedded).start(), Err(Error::Conflict(_)));
    // Other fields need no counters.
    Ok(next(&mut Watch::new([TEMPERATURE]).every(FAST).route(Route::Embedded).start()?).map(drop)?)
}

fn a_dropped_watch_frees_the_counters_at_once() -> Result {
    let watcher = dcp(Route::Embedded).start()?;
    assert_eq!(sim::control::live("counters"), 1);
    drop(watcher);
    assert_eq!(sim::control::live("counters"), 0);
    Ok(())
}

fn counters_are_free() -> bool {
    dcp(Route::Embedded).start().is_ok()
}

fn a_pause_lends_the_counters() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watcher = dcp(through(&engine)).start()?;
    assert!(!counters_are_free());
    let (first, second) = (PauseDcgm::at(engine.address())?, PauseDcgm::at(engine.address())?);
    eventually(|| watcher.poll().unwrap().get(Field::SM_ACTIVE).unwrap().blank() == Some(Blank::NoData));
    // Blanks from a pause do not end a watch, as those from a refusal do.
    sleep(20 * FAST);
    watcher.poll()?;
    first.finish()?;
    assert!(counters_are_free());
    drop(second);
    assert!(!counters_are_free());
    assert_goes_on(&watcher);
    Ok(())
}

fn pause() -> Result {
    let _paused = PauseDcgm::start()?;
    sim::hold();
    std::process::exit(0)
}

fn a_pause_ends_on_a_panic_or_an_exit() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watcher = dcp(through(&engine)).start()?;
    let address = engine.address();
    let outcome = panic::catch_unwind(|| {
        let _paused = PauseDcgm::at(address).unwrap();
        panic::resume_unwind(Box::new(counters_are_free()))
    });
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&true));
    assert!(!counters_are_free());

    let pauser = Holder::start(sim::role("pause").env("GPUPROF_DCGM_HOST", address))?;
    assert!(counters_are_free());
    pauser.release()?;
    assert_goes_on(&watcher);
    Ok(())
}

/// The worker is in a call when the exit begins, so it has yet to ask for the resumption.
fn an_exit_waits_to_end_a_pause() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watcher = dcp(through(&engine)).start()?;
    let pauser = Holder::start(sim::role("pause").env("GPUPROF_DCGM_HOST", engine.address()))?;
    engine.freeze();
    sleep(7 * FAST);
    let exiting = std::thread::spawn(|| pauser.release());
    sleep(7 * FAST);
    engine.thaw();
    exiting.join().unwrap()?;
    assert_goes_on(&watcher);
    Ok(())
}

fn a_guard_resumes_after_a_kill() -> Result {
    let engine = Engine::on_socket(&[])?;
    let watcher = dcp(through(&engine)).start()?;
    drop(Holder::start(sim::role("pause").env("GPUPROF_DCGM_HOST", engine.address()))?);
    assert!(counters_are_free());
    drop(PauseDcgm::at(engine.address())?);
    assert_goes_on(&watcher);
    Ok(())
}

fn a_failed_resume_is_reported() -> Result {
    let engine = Engine::on_socket(&[])?;
    let _watcher = dcp(through(&engine)).start()?;
    let paused = PauseDcgm::at(engine.address())?;
    let _holder = dcp(Route::Embedded).start()?;
    assert_eq!(status(&paused.finish().unwrap_err()), Some(-37));
    Ok(())
}

fn blocks_launched(vectors: &mut Vectors) -> gpuprof::Result<Option<f64>> {
    const METRIC: &str = "sm__ctas_launched.sum";
    let (launched, kernels) = Counters::new([METRIC]).per_kernel(|| vectors.add());
    launched.unwrap();
    Ok(kernels?.into_iter().next().and_then(|kernel| kernel.get(METRIC)))
}

fn counters_run_under_a_pause() -> Result {
    let (engine, mut vectors) = (Engine::on_socket(&[])?, Vectors::new()?);
    let watcher = start_or_ignore(dcp(through(&engine)))?;
    // From Hopper on, DCP fields come from GPM, which takes no lock.
    if vectors.stream.context().compute_capability()?.0 < 9 {
        let error = blocks_launched(&mut vectors).unwrap_err();
        assert_matches!(&error, Error::Conflict(why) if why.remedy().contains("PauseDcgm"));
    }
    let paused = PauseDcgm::at(engine.address())?;
    assert_eq!(blocks_launched(&mut vectors)?, Some(196.0));
    paused.finish()?;
    sleep(3 * FAST);
    eventually(|| {
        watcher.poll().is_ok_and(|reading| reading.get(Field::SM_ACTIVE).unwrap().as_f64().is_some())
    });
    Ok(())
}

fn counters_and_an_embedded_watch_take_turns() -> Result {
    let mut vectors = Vectors::new()?;
    let watcher = start_or_ignore(dcp(Route::Embedded))?;
    assert_matches!(blocks_launched(&mut vectors), Err(Error::Conflict(_)));
    drop(watcher);
    assert_eq!(blocks_launched(&mut vectors)?, Some(196.0));
    let (during, _) = Counters::new(["sm__ctas_launched.sum"]).per_kernel(|| dcp(Route::Embedded).start());
    assert_matches!(during, Err(Error::Conflict(_)));
    Ok(())
}
