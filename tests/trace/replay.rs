//! Workloads that PyTorch's profiler recorded, or that are made to look so, through CUPTI's records and out again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use gpuprof::trace::{Kinds, Tracer};
use serde_json::{Value, json};
use sim::{Node, Test, control};

use crate::support::{events, read_json, validate};
use crate::test;

pub fn tests() -> Vec<Test> {
    let patient =
        |test: Test| test.without_node().simulator_only().timeout(std::time::Duration::from_secs(900));
    vec![
        patient(test!(a_generated_workload_survives)),
        patient(test!(recorded_workloads_survive)),
        Test::role("replays", replays),
    ]
}

/// Saves the replayed trace under each name given.
fn replays() {
    let trace = Tracer::new().kinds(Kinds::all()).rank(5).run(control::replay).1.unwrap();
    assert_eq!((trace.info().losses.dropped, trace.info().losses.unfinished), (0, 0));
    std::env::args_os().skip(3).for_each(|file| trace.save(file).unwrap());
}

fn nanoseconds(microseconds: &Value) -> u64 {
    (microseconds.as_f64().unwrap() * 1000.0).round() as u64
}

/// The name, stream and duration of each event of a category, sorted.
fn work(file: &Value, category: &str) -> Vec<(String, String, u64)> {
    let describe = |event: &&Value| {
        (
            event["name"].as_str().unwrap().to_owned(),
            format!("stream {}", event["args"]["stream"]),
            nanoseconds(&event["dur"]),
        )
    };
    let mut work: Vec<_> = events(file, category).iter().map(describe).collect();
    work.sort();
    work
}

/// Replays a file, checks both exports against it, and returns the Perfetto one as read.
fn survives(original: &Path) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let [theirs, ours] = ["theirs", "ours"].map(|name| folder.path().join(name));
    [&theirs, &ours].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    fs::copy(original, theirs.join(original.file_name().unwrap())).unwrap();
    let (chrome, perfetto) = (ours.join("trace.json.gz"), folder.path().join("trace.pftrace"));
    let node = Node::h100().replay(original).start().unwrap();
    assert!(node.apply(sim::role("replays").args([&chrome, &perfetto])).status().unwrap().success());

    let (original, chrome, perfetto) =
        (read_json(original), read_json(&chrome), validate("perfetto", &perfetto));
    for category in ["kernel", "gpu_memcpy", "gpu_memset"] {
        assert!(work(&chrome, category) == work(&original, category), "{category} in JSON");
        let slices =
            perfetto["slices"].as_array().unwrap().iter().filter(|slice| slice["category"] == category);
        let describe = |slice: &Value| {
            let stream = slice["track"].as_str().unwrap().rsplit('/').next().unwrap().to_owned();
            (slice["name"].as_str().unwrap().to_owned(), stream, slice["duration"].as_u64().unwrap())
        };
        let mut slices: Vec<_> = slices.map(describe).collect();
        slices.sort();
        assert!(slices == work(&original, category), "{category} in Perfetto's format");
    }
    for category in ["cuda_runtime", "cuda_driver", "user_annotation"] {
        assert!(work(&chrome, category) == work(&original, category), "{category} in JSON");
    }

    let (theirs, ours) = (validate("hta", &theirs), validate("hta", &ours));
    assert_eq!((&ours["ranks"], &ours["launches"]), (&json!([5]), &theirs["launches"]));
    // A double holds the times in a file to a nanosecond or so, which adds up over the spans that make a type's time.
    for (table, allowed) in [("kernels", 0.001), ("types", 2.0)] {
        let sums =
            |found: &Value| serde_json::from_value::<BTreeMap<String, f64>>(found[table].clone()).unwrap();
        let (theirs, ours) = (sums(&theirs), sums(&ours));
        assert!(!ours.is_empty() && ours.keys().eq(theirs.keys()), "{ours:?} for {theirs:?}");
        for (name, sum) in &ours {
            assert!((sum - theirs[name]).abs() <= allowed, "{name}: {sum} us for {}", theirs[name]);
        }
    }
    perfetto
}

fn a_generated_workload_survives() {
    let long = format!("void gemm<{}>()", "cutlass::half_t, ".repeat(300));
    let names = ["ncclDevKernel_AllReduce", "say \"rank\": 7 \\ \t\n é \u{1f600} </script>", &long, "plain"];
    let mut all = vec![
        json!({"ph": "X", "cat": "user_annotation", "name": "step", "pid": 99, "tid": 99, "ts": 1000.0, "dur": 90_000.0}),
    ];
    for index in 1..=1500usize {
        let (called, stream) = (1000.0 + 50.0 * index as f64, 7 + index % 7 / 6);
        let (category, name, call, id) = match index % 10 {
            0 => ("gpu_memcpy", "Memcpy DtoH (Device -> Pinned)", "cudaMemcpyAsync", 41),
            5 => ("gpu_memset", "Memset (Device)", "cudaMemsetAsync", 51),
            _ => ("kernel", names[index % 4], "cudaLaunchKernel", 211),
        };
        all.push(json!({"ph": "X", "cat": "cuda_runtime", "name": call, "pid": 99, "tid": 99, "ts": called, "dur": 4.25,
            "args": {"cbid": id, "correlation": index}}));
        // Some touch the next on their stream, some overlap it, and some hold it whole.
        let duration = [20.125, 50.0, 61.5, 140.001, 3.0, 33.333][index % 6];
        all.push(json!({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "ts": called + 8.5, "dur": duration,
            "args": {"device": 0, "context": 1, "stream": stream, "correlation": index, "bytes": 4096, "grid": [2, 1, 1], "block": [64, 1, 1]}}));
    }
    let folder = tempfile::tempdir().unwrap();
    let original = folder.path().join("generated.json");
    fs::write(
        &original,
        json!({"schemaVersion": 1, "traceEvents": all}).to_string().replace("\\\"rank", "\\u0022rank"),
    )
    .unwrap();

    let perfetto = survives(&original);
    let slices = perfetto["slices"].as_array().unwrap();
    let mut arrows = BTreeMap::<u64, Vec<&Value>>::new();
    slices.iter().filter(|slice| slice["flows"][0].is_u64()).for_each(|slice| {
        arrows.entry(slice["flows"][0].as_u64().unwrap()).or_default().push(&slice["category"]);
    });
    assert!(arrows.len() == 1500 && arrows.values().all(|ends| ends.len() == 2 && ends[0] != ends[1]));
    assert_eq!(
        slices.iter().filter(|slice| slice["name"] == "step").count(),
        3,
        "on its thread and on two streams"
    );
}

/// Every `.json.gz` in the folder that `GPUPROF_RECORDED_TRACES` names.
fn recorded_workloads_survive() {
    let Some(folder) = std::env::var_os("GPUPROF_RECORDED_TRACES") else {
        sim::ignore("GPUPROF_RECORDED_TRACES names no folder of PyTorch traces")
    };
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<PathBuf> = files.filter(|path| path.to_string_lossy().ends_with(".json.gz")).collect();
    assert!(!files.is_empty());
    files.iter().for_each(|file| drop(survives(file)));
}
