//! The simulator itself, seen by a client in C: that it plays its part, and that it catches mistakes.

mod harness;

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Output};
use std::time::Duration;

use sim::{Cupti, Node, Running, Test};
use tempfile::TempDir;

struct Client {
    cupti: Cupti,
    node: Running,
    folder: TempDir,
}

impl Client {
    fn new(node: Node, cupti: Cupti) -> Self {
        let (node, folder) = (node.cupti(cupti).start().unwrap(), tempfile::tempdir().unwrap());
        let mut cc = Command::new("cc");
        cc.args(["-w", "-include", "stdbool.h", "-o"]).arg(folder.path().join("client"));
        cc.arg(sim::root().join("sim/tests/node/client.c"));
        cc.args(["libcuda.so.1", cupti.soname()].map(|name| node.libraries().join(name))).arg("-ldl");
        for dir in cupti.include_dirs().unwrap() {
            cc.arg("-isystem").arg(dir);
        }
        assert!(cc.status().unwrap().success());
        Self { cupti, node, folder }
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let mut command = self.node.command(self.folder.path().join("client"));
        command.env("NVTX_INJECTION64_PATH", self.node.libraries().join(self.cupti.soname()));
        command.args(arguments).output().unwrap()
    }

    fn says(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments);
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        String::from_utf8(output.stdout).unwrap()
    }
}

fn nvidias_library_walks_every_kind_of_record(cupti: Cupti) {
    let output = Client::new(Node::h100(), cupti).says(&["trace"]);
    let (plain, forced) = output.split_once("forced\n").expect(&output);
    assert_eq!(plain.matches("kernel idle: 3 blocks, 103 ns\n").count(), 100);
    assert!(plain.contains("marker step\n"));
    for kind in [1, 2, 4, 8, 9, 37, 38, 39, 49] {
        assert!(plain.contains(&format!("kind {kind}\n")), "no record of kind {kind} in {plain}");
    }
    assert!(!plain.contains("spin"));
    assert!(forced.contains("kernel spin: 1 blocks, 0 ns\n"));
}

fn counters_follow_the_launches(cupti: Cupti) {
    let client = Client::new(Node::h100(), cupti);
    assert_eq!(
        client.says(&["count"]),
        "replayed as needed: 1\ndropped: 1\nrange 0: 5, nan\nrange 1: 6, nan\n"
    );
    assert_eq!(client.says(&["ranges"]), "replayed as needed: 1\ndropped: 0\nrange all: 18, nan\n");
    assert!(client.says(&["count", "second"]).starts_with("cuptiRangeProfilerStart: 26\nsecond: 1\n"));
}

/// What an H100 does with driver 580 and CUPTI 13.0.
fn counters_meet_other_uses_as_on_an_h100() {
    let client = Client::new(Node::h100(), Cupti::V13_0);
    let alone = client.says(&["count"]);
    assert_eq!(client.says(&["count", "traced"]), format!("{alone}kernel idle: 4 blocks, 104 ns\n"));
    assert_eq!(client.says(&["count", "two-contexts"]), "cuptiRangeProfilerStart: 26\n");
}

fn nodes_refuse_as_asked() {
    for (node, refusal) in [
        (Node::denied(), "cuptiRangeProfilerStart: 35\n"),
        (Node::busy(), "cuptiRangeProfilerStart: 26\n"),
        (Node::h100().fail("cuLaunchKernel", 719, 3), "cuLaunchKernel: 719\n"),
        (Node::h100().env("CUDA_VISIBLE_DEVICES", ""), "cuInit: 100\n"),
    ] {
        assert_eq!(Client::new(node, Cupti::V13_0).says(&["count"]), refusal);
    }
}

fn mistakes_abort() {
    let client = Client::new(Node::h100(), Cupti::V13_0);
    for (arguments, complaint) in [
        (["trace", "misaligned"], "not aligned"),
        (["trace", "flush-in-callback"], "a flush was made from"),
        (["count", "size"], "structSize is 8"),
        (["count", "uninitialised"], "before cuptiProfilerInitialize"),
        (["count", "freed"], "counter image was freed"),
        (["count", "nccl"], "ncclAllReduce waits"),
    ] {
        let output = client.run(&arguments);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{arguments:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
    }
    assert_eq!(client.says(&["capture"]), "");
    assert_eq!(client.says(&["capture", "synchronise"]), "cuStreamEndCapture: 901\n");
}

fn a_recording_replaces_the_programs_work() {
    let trace = tempfile::NamedTempFile::new().unwrap();
    let events = r#"{"traceEvents": [{"cat": "kernel", "name": " f<a, b>()", "ts": 1428625731622.25, "dur": 18.112,
        "args": {"grid": [9, 1, 1]}}]}"#;
    std::fs::write(&trace, events).unwrap();
    let output = Client::new(Node::h100().replay(trace.path()), Cupti::V13_0).says(&["trace"]);
    let kernels: Vec<_> = output.lines().filter(|line| line.starts_with("kernel")).collect();
    assert_eq!(kernels, ["kernel  f<a, b>(): 9 blocks, 18112 ns"]);
}

fn main() -> ExitCode {
    let mut tests = vec![
        Test::new("nodes_refuse_as_asked", nodes_refuse_as_asked),
        Test::new("counters_meet_other_uses_as_on_an_h100", counters_meet_other_uses_as_on_an_h100),
        Test::new("mistakes_abort", mistakes_abort),
        Test::new("a_recording_replaces_the_programs_work", a_recording_replaces_the_programs_work),
    ];
    for cupti in [Cupti::V11_8, Cupti::V12_6, Cupti::V13_0, Cupti::V13_1] {
        let name = format!("nvidias_library_walks_every_kind_of_record [{cupti}]");
        tests.push(Test::new(name, move || nvidias_library_walks_every_kind_of_record(cupti)));
        if cupti >= Cupti::V12_6 {
            let name = format!("counters_follow_the_launches [{cupti}]");
            tests.push(Test::new(name, move || counters_follow_the_launches(cupti)));
        }
    }
    let patient = |test: Test| test.without_node().timeout(Duration::from_secs(600));
    sim::main(tests.into_iter().map(patient).chain(harness::tests()))
}
