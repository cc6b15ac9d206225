//! Tests of `gpuprof metrics`.

use std::process::ExitCode;

use sim::{Node, Test};

fn metrics(arguments: &[&str]) -> (i32, String, String) {
    let output = sim::cli().arg("metrics").args(arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn lists_searches_and_describes() {
    let (status, all, _) = metrics(&["--chip", "gh100"]);
    assert!(status == 0 && all.lines().count() > 3000);
    let (_, found, _) = metrics(&["--chip", "GH100", "DRAM__BYTES"]);
    let names: Vec<_> = found.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(names, ["dram__bytes.sum", "dram__bytes_read.sum", "dram__bytes_write.sum"]);
    let (_, one, _) = metrics(&["--chip", "GH100", "dram__bytes.sum.per_second"]);
    assert!(
        one.contains("bytes accessed in DRAM") && one.contains("byte/second") && one.contains(" .max "),
        "{one}"
    );
    assert!(metrics(&["--chip", "GH100", "Speed-of-light"]).1.contains("sm__throughput.avg"));
    assert!(metrics(&["--chips"]).1.lines().any(|chip| chip == "GA100"));
}

fn counts_passes() {
    let passes = |list| metrics(&["--chip", "GH100", "--passes", list]).1.lines().last().unwrap().to_owned();
    assert_eq!(passes("sm__ctas_launched.sum"), "passes: 1");
    let both = "sm__throughput.avg.pct_of_peak_sustained_elapsed, gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed";
    assert_eq!(passes(both), "passes: 9");
}

fn mistakes_are_usage_errors() {
    for (arguments, hint) in [
        (["--chip", "GH100", "dram__byts_read"], "dram__bytes_read.sum"),
        (["--chip=GH100", "--passes", "dram__bytes"], "dram__bytes.sum"),
        (["--chip", "H100", "dram"], "GH100"),
    ] {
        let (status, output, errors) = metrics(&arguments);
        assert!(status == 2 && output.is_empty() && errors.contains(hint), "{status}: {errors}");
    }
}

fn the_default_chip_is_the_gpus() {
    assert!(metrics(&["--passes", "memory"]).1.starts_with("chip: GA100\n"));
}

fn main() -> ExitCode {
    sim::main([
        Test::new("lists_searches_and_describes", lists_searches_and_describes),
        Test::new("counts_passes", counts_passes).simulator_only(),
        Test::new("mistakes_are_usage_errors", mistakes_are_usage_errors),
        Test::new("the_default_chip_is_the_gpus", the_default_chip_is_the_gpus)
            .on([Node::a100()])
            .simulator_only(),
    ])
}
