//! The cause of each status, and that no cause is left without a way to reach it or a page that tells of it.

use std::collections::HashSet;

use gpuprof::diagnosis::Cause;
use serde_json::json;

use crate::cases;
use crate::facts::*;

pub fn tests() -> Vec<sim::Test> {
    crate::pure![each_status_has_its_cause, every_cause_is_reached, every_cause_is_in_the_manual]
}

fn of_the_driver() -> Vec<(Facts, &'static str)> {
    let bare = || user().no_driver().without("cuda").without("nvml");
    let blind = || user().gpus(&[]);
    let hiding = |list: &str| user().env("CUDA_VISIBLE_DEVICES", list).cuda(100);
    vec![
        (bare().trace(15), "setup/no-driver"),
        (bare().trace(999), "setup/no-driver"),
        (bare().without("cupti").trace(None), "setup/no-driver"),
        (bare().embedded(-7), "setup/no-driver"),
        (bare().nvml(None), "setup/no-driver"),
        (bare().without("cupti").tried("catalog", "cupti", None), "setup/cupti-not-found"),
        (user().no_driver().cuda(100), "setup/no-driver"),
        (user().no_driver().nvml(9), "setup/no-driver"),
        (docker().gpus(&[]).without("cuda").without("nvml").cuda(None), "setup/no-driver"),
        (blind().opens("/dev/nvidia0", "EPERM").cuda(100), "setup/no-gpu"),
        (blind().env("CUDA_VISIBLE_DEVICES", "").cuda(100), "setup/no-gpu"),
        (blind().embedded(-56), "setup/no-gpu?"),
        (user().mig().cuda(100), "setup/no-gpu?"),
        (blind().opens("/dev/nvidiactl", "EPERM").cuda(100), "setup/device-cgroup-lost"),
        (blind().opens("/dev/nvidiactl", "EPERM").embedded(-7), "setup/device-cgroup-lost"),
        (blind().opens("/dev/nvidia0", "EACCES").cuda(100), "permission/device-node-denied"),
        (user().opens("/dev/nvidia-uvm", "EACCES").cuda(999), "permission/device-node-denied?"),
        (user().capability_node("EACCES").cuda(999), "other/unknown"),
        (user().cuda(803), "setup/driver-library-mismatch"),
        (blind().version("nvml", "550.144.03").embedded(-7), "setup/driver-library-mismatch?"),
        (docker().without("cuda").trace(15), "setup/compute-not-mounted"),
        (docker().without("cuda").without("cupti").trace(None), "setup/compute-not-mounted"),
        (user().without("cuda").cuda(None), "setup/driver-library-missing"),
        (docker().without("nvml").gpus(&[]).embedded(-56), "setup/driver-library-missing"),
        (
            user().set(&["libraries", "cuda", "path"], "/cuda/stubs/libcuda.so").trace(15),
            "setup/stub-driver-library",
        ),
        (hiding("-1"), "setup/gpus-hidden"),
        (hiding("1,0"), "setup/gpus-hidden"),
        (hiding("NoDevFiles"), "setup/gpus-hidden"),
        (hiding(&uuid(7)), "setup/gpus-hidden"),
        (hiding(&uuid(0)[..10]), "other/unknown"),
        (hiding("0,-1"), "other/unknown"),
        (user().cuda(802), "setup/fabric-not-ready?"),
        (user().cuda(46), "conflict/gpu-exclusive?"),
        // CUDA's numbers are not CUPTI's.
        (user().cuda(35), "other/unknown"),
        (user().nvml(15), "setup/gpu-lost"),
    ]
}

fn of_cupti() -> Vec<(Facts, &'static str)> {
    let thirteen =
        || root().set(&["libraries", "cupti"], json!({"path": "/lib/libcupti.so.13", "version": null}));
    vec![
        (thirteen().trace(None), "setup/cupti-newer-than-driver"),
        (thirteen().runs("ncu").counters(999), "setup/cupti-newer-than-driver"),
        (thirteen().version("cuda", json!(null)).trace(999), "setup/cupti-newer-than-driver"),
        (root().version("cupti", 28).trace(999), "other/unknown"),
        (root().version("cuda", 13000).trace(15), "other/unknown"),
        (root().version("cupti", 18).counters(None), "setup/cupti-too-old"),
        (user().version("cupti", 22).counters(None), "setup/cupti-too-old"),
        (root().counters(None), "setup/cupti-too-old?"),
        (root().version("cupti", 26).counters(None), "other/unknown"),
        (root().gpus(&[B200]).trace(2), "setup/cupti-too-old"),
        (root().gpus(&[B200]).version("cupti", 25).counters(None), "setup/cupti-too-old"),
        (root().gpus(&[B200]).trace(7), "setup/cupti-too-old?"),
        (thirteen().counters(7), "setup/cupti-newer-than-driver?"),
        (root().gpus(&[B200]).counters(46), "setup/cupti-too-old"),
        (root().gpus(&[B200]).version("cupti", 26).trace(2), "other/unknown"),
        (root().trace(None).with("trouble", "not-loaded"), "setup/cupti-not-found"),
        (root().set(&["libraries", "cupti", "nvperf"], false).counters(15), "setup/nvperf-missing"),
        (root().trace(0).counters(15), "setup/nvperf-missing?"),
        (root().trace(23), "conflict/second-subscriber"),
        (root().counters(33), "unsupported/virtual-gpu"),
        (user().counters(40), "unsupported/virtual-gpu"),
        (root().counters(43), "unsupported/mig-unsupported"),
        (root().counters(44), "unsupported/sli-unsupported"),
        (root().wsl().counters(45), "unsupported/wsl-unsupported"),
        (root().runs("nvidia-cuda-mps-server").counters(27), "unsupported/mps-unsupported?"),
        (root().gpus(&[P100]).counters(27), "unsupported/gpu-lacks-counters"),
        (root().counters(27), "unsupported/unknown"),
        (root().counters(12345), "other/unknown"),
        (root().counters(None).with("trouble", "in-process"), "conflict/in-process-conflict"),
        (root().counters(None).with("trouble", "forked"), "conflict/forked-child"),
        (root().counters(None).with("trouble", "crashed"), "other/library-crashed"),
        (root().counters(None).with("trouble", "no-answer"), "other/no-answer"),
        (root().counters(None).with("trouble", "cut-off"), "warning/out-of-time"),
        (root().remove(&["libraries"]).counters(None).with("trouble", "cut-off"), "other/no-answer"),
        (
            user().trace(None).with("trouble", "cut-off").embedded(-29),
            "permission/admin-only warning/out-of-time",
        ),
        (root().counters(None).with("trouble", "of-a-later-release"), "other/unknown"),
    ]
}

fn of_watches() -> Vec<(Facts, &'static str)> {
    let no_module = || root().set(&["libraries", "dcgm", "profiling_module"], false);
    let socket = || user().standalone(-21).with("address", "/run/engine");
    vec![
        (no_module().gpus(&[GEFORCE]).embedded(-33), "unsupported/gpu-lacks-dcp"),
        (no_module().gpus(&[GEFORCE, A100]).embedded(-33), "setup/dcgm-module-missing"),
        (user().gpus(&[P100]).embedded(-36), "unsupported/gpu-lacks-dcp"),
        (user().gpus(&[GEFORCE]).engine().standalone(-33), "unsupported/gpu-lacks-dcp"),
        (root().gpus(&[V100]).embedded(-36), "unsupported/gpu-lacks-dcp?"),
        (user().gpus(&[]).engine().standalone(-36), "unsupported/gpu-lacks-dcp?"),
        (root().embedded(-22), "unsupported/unknown"),
        (user().gpus(&[H100]).standalone(-14).with("call", "read"), "permission/host-engine-unprivileged?"),
        (user().gpus(&[]).standalone(-14).with("call", "read"), "conflict/gpm-busy?"),
        (root().embedded(-33), "other/unknown"),
        (root().engine().standalone(-33), "setup/dcgm-module-missing?"),
        (root().embedded(-38), "unsupported/several-passes"),
        (root().gpus(&[A100, V100]).embedded(-23), "unsupported/mixed-gpu-models"),
        (root().unrestricted().embedded(-29), "permission/unknown"),
        (root().engine().standalone(-12), "setup/dcgm-version-mismatch"),
        (root().engine().standalone(-11), "other/host-engine-frozen"),
        (root().engine().standalone(-21), "other/host-engine-frozen?"),
        (root().engine().standalone(None).with("trouble", "no-answer"), "other/host-engine-frozen?"),
        (root().engine().standalone(None).with("trouble", "cut-off"), "other/host-engine-frozen?"),
        (root().engine().standalone(-24), "other/host-engine-full"),
        (root().engine().standalone(-54), "other/host-engine-paused"),
        (root().engine().standalone(None).with("trouble", "blank"), "other/fields-blank"),
        (socket(), "setup/no-host-engine"),
        (socket().opens("/run/engine", "EACCES"), "permission/host-engine-socket-denied"),
        (user().nvml(3), "unsupported/gpu-lacks-gpm"),
        (user().gpus(&[H100]).nvml(4), "permission/gpm-denied"),
        (user().gpus(&[H100]).nvml(19), "conflict/gpm-busy"),
        (user().gpus(&[H100]).runs("ncu").nvml(19), "conflict/profiler-holds-counters?"),
    ]
}

fn table() -> impl Iterator<Item = (Facts, &'static str)> {
    [of_the_driver(), of_cupti(), of_watches()].into_iter().flatten()
}

/// Snapshots that between them give every cause.
pub fn samples() -> Vec<Facts> {
    let others = [user().mig().unrestricted().embedded(-7), root().embedded(-44)];
    let cases = cases::paths().into_iter().map(|path| cases::read(&path));
    table().map(|(facts, _)| facts).chain(others).chain(cases).collect()
}

fn each_status_has_its_cause() {
    table().for_each(|(facts, expected)| facts.gives(expected));
}

fn every_cause_is_reached() {
    let mut reached = HashSet::new();
    for finding in samples().iter().flat_map(|facts| facts.report().findings().to_vec()) {
        assert!(!finding.remedy().is_empty() && !finding.evidence().is_empty(), "{finding}");
        assert_eq!(finding.summary().starts_with("most likely"), !finding.is_certain(), "{finding}");
        reached.insert(finding.cause());
    }
    let missed: Vec<_> = Cause::ALL.iter().filter(|cause| !reached.contains(cause)).collect();
    assert!(missed.is_empty(), "{missed:?}");
}

fn every_cause_is_in_the_manual() {
    let page = include_str!("../../docs/troubleshooting.md");
    let mut headings: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    let mut causes: Vec<_> = Cause::ALL.iter().map(Cause::to_string).collect();
    headings.sort_unstable();
    causes.sort_unstable();
    assert_eq!(headings, causes);
}
