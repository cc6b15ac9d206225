//! One kernel by the GPU's own clock and by its hardware counters, with a warm and a cold L2 cache.
//!
//! Each iteration adds two vectors of a million elements.

#[path = "../examples/common/mod.rs"]
mod common;

use criterion::measurement::Measurement;
use criterion::{Criterion, Throughput};
use gpuprof::criterion::{ColdL2, GpuCounter, GpuTime};

const ELEMENTS: i32 = 1 << 20;

fn bench<M: Measurement + 'static>(name: &str, measurement: gpuprof::Result<M>) {
    let measurement = match measurement {
        Ok(measurement) => measurement,
        Err(error) => return println!("skipping kernels/{name}: {error}"),
    };
    let mut vectors = common::Vectors::on(0, ELEMENTS).unwrap();
    let mut criterion =
        Criterion::default().with_measurement(measurement).sample_size(20).configure_from_args();
    let mut group = criterion.benchmark_group("kernels");
    // Two vectors are read and one is written.
    group.throughput(Throughput::Bytes(3 * 4 * ELEMENTS as u64));
    group.bench_function(name, |bencher| bencher.iter(|| vectors.add().unwrap()));
    group.bench_function(format!("{name}_cold"), |bencher| bencher.iter_cold(|| vectors.add().unwrap()));
    group.finish();
}

fn main() {
    match GpuTime::new() {
        Err(error) => return println!("skipping the kernels benchmarks: {error}"),
        time => bench("time", time),
    }
    bench("instructions", GpuCounter::new("smsp__inst_executed.sum"));
    bench("dram_bytes", GpuCounter::new("dram__bytes.sum"));
}
