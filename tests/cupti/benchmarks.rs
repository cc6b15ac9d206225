//! The criterion measurements, by themselves and through whole runs of criterion.

use std::assert_matches;
use std::path::Path;
use std::time::Duration;

use criterion::measurement::Measurement;
use criterion::{Criterion, Throughput};
use gpuprof::Error;
use gpuprof::criterion::{ColdL2, GpuCounter, GpuTime};
use sim::{Cupti, Node, Test, control};

use crate::counters::BLOCKS;
use crate::driver::Gpu;
use crate::test;

pub fn tests() -> Vec<Test> {
    let says = |name, warning: &'static str, node| {
        let body = move || {
            for measurement in ["time", BLOCKS] {
                let output = bench(tempfile::tempdir().unwrap().path(), measurement, 64, "warm");
                assert!(output.contains(warning), "{output}");
            }
        };
        Test::new(format!("benchmarks::{name}"), body).on([node])
    };
    vec![
        test!(time_is_the_kernels_own).cupti(Cupti::SIMULATED),
        test!(the_flush_is_not_counted).simulator_only(),
        test!(a_counter_sums_the_launches).cupti(Cupti::WITH_COUNTERS),
        test!(a_sample_with_no_gpu_work_is_an_error),
        test!(a_launch_that_cannot_be_counted_is_an_error),
        test!(only_counts_are_measurements),
        test!(time_needs_no_permission_and_a_counter_does).on([Node::denied()]),
        test!(identical_samples_show_no_change_and_then_a_regression),
        test!(a_counter_of_zero_is_no_false_alarm).on([Node::h100().set("VALUES", "dram__bytes.sum=0")]),
        says(
            "throttling_is_warned_of",
            "GPU 0 is throttled by its power cap and heat",
            Node::h100().set("THROTTLE", 0x25),
        ),
        says("sharing_is_warned_of", "GPU 0 is shared among 3 processes", Node::h100().set("PROCESSES", 2)),
        Test::role("criterion", run_criterion),
    ]
}

fn sample<M: Measurement>(measurement: &M, work: impl FnOnce()) -> f64 {
    let started = measurement.start();
    work();
    measurement.to_f64(&measurement.end(started))
}

fn panic_of<T>(work: impl FnOnce() -> T) -> String {
    let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).err().expect("no panic");
    *payload.downcast().unwrap()
}

fn run_criterion() {
    fn run<M: Measurement + 'static>(measurement: M, blocks: u32, cold: bool) {
        let gpu = Gpu::new(0);
        let criterion = Criterion::default().with_measurement(measurement).sample_size(10).nresamples(2000);
        let mut criterion =
            criterion.warm_up_time(Duration::from_millis(50)).measurement_time(Duration::from_millis(100));
        let mut group = criterion.benchmark_group("group");
        group.throughput(Throughput::Elements(blocks.into()));
        let launch = || gpu.launch("first", blocks);
        group.bench_function(
            "kernel",
            |bencher| if cold { bencher.iter_cold(launch) } else { bencher.iter(launch) },
        );
    }
    let arguments: Vec<_> = std::env::args().skip(3).collect();
    let (blocks, cold) = (arguments[1].parse().unwrap(), arguments[2] == "cold");
    match &*arguments[0] {
        "time" => run(GpuTime::new().unwrap(), blocks, cold),
        metric => run(GpuCounter::new(metric).unwrap(), blocks, cold),
    }
    if cold {
        println!(
            "flushes: {}, launches: {}",
            control::calls("cuMemsetD8_v2"),
            control::calls("cuLaunchKernel")
        );
    }
}

/// What a run of criterion prints. It compares with the last run in `home`.
fn bench(home: &Path, measurement: &str, blocks: u32, cache: &str) -> String {
    let output = sim::role("criterion")
        .args([measurement, &blocks.to_string(), cache])
        .env("CRITERION_HOME", home)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

fn time_is_the_kernels_own() {
    let (gpu, time) = (Gpu::new(0), GpuTime::new().unwrap());
    let work = || {
        gpu.launch("first", 1000);
        std::thread::sleep(Duration::from_millis(50));
        gpu.launch("first", 1000);
    };
    work();
    cu!(cuCtxSynchronize());
    let measured = sample(&time, work);
    let traced = gpuprof::trace(work).1.unwrap().summary().kernel("first").unwrap().total.as_nanos() as f64;
    assert!(
        measured < 1e6 && (measured / traced - 1.0).abs() < if sim::simulated() { 1e-6 } else { 0.5 },
        "{measured} and {traced}"
    );
}

fn the_flush_is_not_counted() {
    let home = tempfile::tempdir().unwrap();
    let warm = bench(home.path(), "time", 900, "warm");
    let cold = bench(home.path(), "time", 900, "cold");
    for output in [&warm, &cold] {
        assert!(
            output.contains(" 1.0000 µs") && output.contains("900.00 Melem/s") && !output.contains("warning"),
            "{output}"
        );
    }
    let (flushes, launches) =
        cold.split_once("flushes: ").unwrap().1.lines().next().unwrap().split_once(", launches: ").unwrap();
    assert!(flushes == launches && flushes != "0");
}

fn a_counter_sums_the_launches() {
    let (gpu, counter) = (Gpu::new(0), GpuCounter::new("SM__ctas_launched").unwrap());
    for _ in 0..2 {
        assert_eq!(
            sample(&counter, || (1..=200).for_each(|blocks| gpu.launch("first", blocks))).round(),
            20_100.0
        );
    }
}

fn a_sample_with_no_gpu_work_is_an_error() {
    let (_gpu, time, counter) = (Gpu::new(0), GpuTime::new().unwrap(), GpuCounter::new(BLOCKS).unwrap());
    assert!(panic_of(|| sample(&time, || {})).contains("ran nothing on the GPU"));
    assert!(panic_of(|| sample(&counter, || {})).contains("ran nothing on the GPU"));
}

fn a_launch_that_cannot_be_counted_is_an_error() {
    let (gpu, counter) = (Gpu::new(0), GpuCounter::new(BLOCKS).unwrap());
    let work = || ["first", crate::driver::NCCL].into_iter().for_each(|kernel| gpu.launch(kernel, 1));
    assert!(panic_of(|| sample(&counter, work)).contains("could not be counted"));
}

fn only_counts_are_measurements() {
    assert_matches!(GpuCounter::new("dram__bytes.sum.per_second"), Err(Error::InvalidInput(_)));
    assert_matches!(GpuCounter::new("dram__byts.sum"), Err(Error::UnknownMetric { .. }));
}

fn time_needs_no_permission_and_a_counter_does() {
    GpuTime::new().unwrap();
    assert_matches!(GpuCounter::new(BLOCKS), Err(Error::PermissionDenied(_)));
}

fn identical_samples_show_no_change_and_then_a_regression() {
    let home = tempfile::tempdir().unwrap();
    let first = bench(home.path(), BLOCKS, 2000, "warm");
    assert!(first.contains("2.0000 Kcta") && first.contains("1.0000 cta/elem"), "{first}");
    let same = bench(home.path(), BLOCKS, 2000, "warm");
    assert!(same.contains("change:") && !same.contains("Performance has") && !same.contains("NaN"), "{same}");
    let worse = bench(home.path(), BLOCKS, 2040, "warm");
    assert!(worse.contains("Performance has regressed") && worse.contains("+2.0000%"), "{worse}");
}

fn a_counter_of_zero_is_no_false_alarm() {
    let home = tempfile::tempdir().unwrap();
    bench(home.path(), "dram__bytes.sum", 1, "warm");
    let again = bench(home.path(), "dram__bytes.sum", 1, "warm");
    assert!(
        again.contains("0.0000 byte") && again.contains("change:") && !again.contains("Performance has"),
        "{again}"
    );
}
