//! Reads 12 fields of 56 MIG instances from a real DCGM engine, on a simulated node of eight H100s.
//!
//! With `GPUPROF_TEST_GPU` set it stays on this machine, and reads whatever GPUs and instances that has.

#[path = "../tests/watch/raw.rs"]
mod raw;

use std::env;
use std::hint::black_box;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use dcgm_sys::{DCGM_FE_GPU, DCGM_FE_GPU_I, dcgmFieldValue_v2, dcgmGroupEntityPair_t};
use gpuprof::watch::{EntityKind, Field, Route, Watch, Watcher};
use sim::Node;
use sim::engine::{self, Engine};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Member<'a> = (&'static str, &'a mut dyn FnMut());

const ON_NODE: &str = "GPUPROF_BENCH_ON_NODE";
const FIELDS: std::ops::RangeInclusive<u16> = 1001..=1012;

fn main() -> Result<ExitCode> {
    if engine::is_requested() {
        return Ok(sim::main([engine::role()]));
    }
    if env::var_os(ON_NODE).or(env::var_os("GPUPROF_TEST_GPU")).is_none() {
        return move_to_simulated_node();
    }
    let mut criterion = Criterion::default().measurement_time(Duration::from_secs(3)).configure_from_args();
    over_tcp(&mut criterion)?;
    embedded(&mut criterion)?;
    criterion.final_summary();
    Ok(ExitCode::SUCCESS)
}

fn move_to_simulated_node() -> Result<ExitCode> {
    eprintln!("The GPUs are simulated. The engine and the client library are NVIDIA's.");
    let node = Node::h100().gpus(8).set("MIG", 7).env(ON_NODE, "1").start()?;
    let mut again = node.command(env::current_exe()?);
    again.args(env::args_os().skip(1)).env("LD_PRELOAD", node.libraries().join(engine::SIMULATED_USER));
    Ok(if again.status()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Starts the watch that all members read, and gives its entities: the MIG instances, or else the GPUs.
fn watch(route: Route) -> Result<(Watcher, Vec<dcgmGroupEntityPair_t>)> {
    let watch = Watch::new(FIELDS.map(Field::new)).route(route);
    let watcher = watch.clone().entities("*/*".parse()?).start().or_else(|_| watch.start())?;
    let reading = watcher.poll()?;
    assert!(reading.rows().all(|row| row.get(Field::SM_ACTIVE).unwrap().as_f64().is_some()), "{reading}");
    let pairs = reading.rows().map(|row| dcgmGroupEntityPair_t {
        entityGroupId: if row.entity().kind == EntityKind::Gpu { DCGM_FE_GPU } else { DCGM_FE_GPU_I },
        entityId: row.entity().id,
    });
    Ok((watcher, pairs.collect()))
}

/// Reads every value with bare calls of `per_call` entities each, and decodes none.
fn bare(client: &raw::Client, entities: &[dcgmGroupEntityPair_t], per_call: usize) -> impl FnMut() {
    let (mut entities, mut fields) = (entities.to_vec(), Vec::from_iter(FIELDS));
    let mut values = vec![dcgmFieldValue_v2::default(); per_call * fields.len()];
    move || {
        entities
            .chunks_mut(per_call)
            .for_each(|chunk| client.read(chunk, &mut fields, black_box(&mut values)))
    }
}

fn over_tcp(criterion: &mut Criterion) -> Result {
    let engine = Engine::on_tcp()?;
    let (watcher, entities) = watch(Route::Engine(engine.address().into()))?;
    let client = raw::Client::connect(engine.address());
    let members: [Member; 3] = [
        ("gpuprof", &mut || drop(black_box(watcher.poll().unwrap()))),
        ("per_entity", &mut bare(&client, &entities, 1)),
        ("one_call", &mut bare(&client, &entities, entities.len())),
    ];
    let [ours, per_entity, one_call] = measure(criterion, entities.len(), members);
    let ratio = per_entity.min(one_call).div_duration_f64(ours);
    println!("over TCP: gpuprof {ours:.2?}, per_entity {per_entity:.2?}, one_call {one_call:.2?}");
    println!(
        "over TCP: gpuprof is {ratio:.1}x as fast as the better of those (goal, for 56 instances: 10x)\n"
    );
    Ok(watcher.finish()?)
}

fn embedded(criterion: &mut Criterion) -> Result {
    let (watcher, entities) = watch(Route::Embedded)?;
    let client = raw::Client::of_embedded();
    let members: [Member; 2] = [
        ("embedded_gpuprof", &mut || drop(black_box(watcher.poll().unwrap()))),
        ("embedded_one_call", &mut bare(&client, &entities, entities.len())),
    ];
    let [ours, one_call] = measure(criterion, entities.len(), members);
    println!("embedded: gpuprof {ours:.2?}, one_call {one_call:.2?}");
    println!(
        "embedded: gpuprof takes {:.2}x as long as one bare call (goal: 1.3x)\n",
        ours.div_duration_f64(one_call)
    );
    Ok(watcher.finish()?)
}

/// Runs the members under criterion, then gives each one's median over rounds that take them in turn.
fn measure<const N: usize>(
    criterion: &mut Criterion,
    entities: usize,
    mut members: [Member; N],
) -> [Duration; N] {
    let mut group = criterion.benchmark_group("watch");
    group.throughput(Throughput::Elements((entities * FIELDS.len()) as u64)).sample_size(20);
    for (name, member) in &mut members {
        group.bench_function(*name, |bencher| bencher.iter(&mut *member));
    }
    group.finish();

    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..15 {
        for ((_, member), times) in members.iter_mut().zip(&mut times) {
            for _ in 0..5 {
                let started = Instant::now();
                member();
                times.push(started.elapsed());
            }
        }
    }
    times.map(|mut times| {
        let middle = times.len() / 2;
        *times.select_nth_unstable(middle).1
    })
}
