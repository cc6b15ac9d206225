use std::process::Command;

use sim::{Cupti, Node, Test};

use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(callback_profiling_counts_196_blocks).cupti(Cupti::WITH_COUNTERS),
        test!(callback_profiling_takes_metrics),
        Test::new("examples::denied_exits_with_3", || fails(3, "ERR_NVGPUCTRPERM")).on([Node::denied()]),
        Test::new("examples::busy_exits_with_4", || fails(4, "counters")).on([Node::busy()]),
        test!(with_no_gpu_the_examples_say_so).without_node(),
        test!(the_ptx_assembles).without_node().simulator_only(),
    ]
}

fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn values<'a>(table: &'a str, metric: &str) -> Vec<&'a str> {
    table.lines().filter_map(|line| line.trim().strip_prefix(metric)?.split_whitespace().next()).collect()
}

fn callback_profiling_counts_196_blocks() {
    let (status, table, errors) = run(&mut sim::example("callback_profiling"));
    assert_eq!((status, values(&table, "sm__ctas_launched.sum")), (0, vec!["196", "196"]), "{errors}");
    assert!(table.contains("vector_add") && table.contains("vector_sub"));
}

fn callback_profiling_takes_metrics() {
    let (status, table, errors) = run(sim::example("callback_profiling").arg("sm__warps_launched.sum"));
    assert_eq!((status, values(&table, "sm__warps_launched.sum")), (0, vec!["1568", "1568"]), "{errors}");
    assert!(!table.contains("sm__ctas_launched"));
    let (status, _, errors) = run(sim::example("callback_profiling").arg("sm__wraps_launched.sum"));
    assert!(
        status == 2 && errors.contains("sm__wraps_launched.sum") && errors.contains("sm__warps_launched.sum"),
        "{errors}"
    );
}

fn fails(expected: i32, word: &str) {
    let (status, table, errors) = run(&mut sim::example("callback_profiling"));
    assert!(status == expected && table.is_empty() && errors.contains(word), "{status}: {errors}");
}

fn with_no_gpu_the_examples_say_so() {
    crate::loading::require_no_driver();
    for example in ["callback_profiling", "vector_add"] {
        let (status, _, errors) = run(&mut sim::example(example));
        assert!(status == 1 && errors.contains("driver") && !errors.contains("panicked"), "{errors}");
    }
}

fn the_ptx_assembles() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernels.ptx"), crate::common::PTX).unwrap();
    let ptxas = sim::wheels::ptxas().unwrap_or_else(|error| crate::loading::unavailable(error));
    for gpu in ["sm_70", "sm_80", "sm_90"] {
        let (status, _, errors) = run(Command::new(&ptxas).current_dir(&folder).args([
            "-arch",
            gpu,
            "--warning-as-error",
            "kernels.ptx",
        ]));
        assert_eq!(status, 0, "{errors}");
    }
}
