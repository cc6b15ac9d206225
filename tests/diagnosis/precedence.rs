//! Which cause wins where the facts fit several.

use crate::facts::*;

pub fn tests() -> Vec<sim::Test> {
    crate::pure![
        the_driver_decides_which_capability_counts,
        overlapping_denials_give_the_one_whose_remedy_works,
        containers_are_told_by_their_markers,
        only_a_live_modprobe_line_is_a_pending_option,
        privilege_explains_an_ambiguous_status_unless_a_holder_is_in_sight,
        a_profiler_comes_before_an_engine,
        a_client_is_judged_by_its_engine,
        a_cause_bears_on_what_was_tried,
        one_working_route_silences_the_others,
        the_route_that_got_furthest_is_reported,
        findings_come_in_order_and_once,
        unallocated_gpus_are_warned_of,
        ptrace_scope_is_warned_of,
    ]
}

fn the_driver_decides_which_capability_counts() {
    let with = |driver, set| user().driver(driver).process(1000, set, EVERY);
    with("560.35.03", PERFMON).counters(35).gives("permission/admin-only");
    with("565.57.01", PERFMON).counters(35).gives("permission/unknown");
    with("570.144", PERFMON).mig().counters(35).gives("permission/unknown");
    with("570.144", PERFMON).mig().embedded(-29).gives("permission/admin-only");
    with("515.43.04", SYS_ADMIN).counters(35).gives("permission/unknown");
    user().process(0, 0, 0).counters(35).gives("permission/admin-only");
    user().file(PARAMS, "RmProfilingAdminOnly: 2\n").counters(35).gives("permission/unknown");
    user().driver("615.71.09").capability_node("ok").counters(35).gives("permission/unknown");
    root().driver("615.71.09").capability_node("EACCES").counters(35).gives("permission/unknown");
    user().remove(&["files", PARAMS]).counters(35).gives("permission/admin-only?");
    root().remove(&["files", PARAMS]).counters(35).gives("permission/unknown");
}

fn overlapping_denials_give_the_one_whose_remedy_works() {
    let denied = user().driver("615.71.09").capability_node("EACCES").counters(35);
    denied.gives("permission/capability-node-unreadable");
    let denied = denied.process(0, DOCKER_DEFAULT, DOCKER_DEFAULT).file("/.dockerenv", "");
    denied.gives("permission/capability-not-granted");
    let denied = denied.user_namespace();
    denied.gives("permission/user-namespace");
    let denied = denied.pending_option();
    denied.gives("permission/module-option-not-loaded");
    denied.wsl().gives("permission/wsl-counters-disabled");
    user().opens("/dev/nvidiactl", "EACCES").counters(35).gives("permission/device-node-denied");
    root().pending_option().counters(35).gives("permission/unknown");
}

fn containers_are_told_by_their_markers() {
    let bounded = |set| docker().process(1000, 0, set).counters(35);
    bounded(PERFMON).gives("permission/capability-not-granted");
    bounded(PERFMON).driver("570.144").gives("permission/capability-not-effective");
    bounded(SYS_ADMIN).driver("570.144").gives("permission/capability-not-effective");
    user()
        .process(0, 0, 0)
        .file("/run/.containerenv", "")
        .counters(35)
        .gives("permission/capability-not-granted");
    docker().env("SINGULARITY_CONTAINER", "/lab.sif").counters(35).gives("permission/admin-only");
    user().env("KUBERNETES_SERVICE_HOST", "").counters(35).gives("permission/admin-only");
}

fn only_a_live_modprobe_line_is_a_pending_option() {
    let with = |file: &str, text: &str| {
        let text = text.replace("OPTION", "NVreg_RestrictProfilingToAdminUsers");
        user().file(&format!("/etc/modprobe.d/{file}"), &text).counters(35)
    };
    for live in [
        "  options\tnvidia  NVreg_EnableMSI=1 OPTION=0 # for ncu",
        "options nvidia \"OPTION=0\"\r\n",
        "options nvidia \\\n  OPTION=0x0\n",
        "options nvidia-current OPTION=0",
        "options nvidia OPTION=1\noptions nvidia OPTION=0",
    ] {
        with("a.conf", live).gives("permission/module-option-not-loaded");
    }
    for dead in [
        "# options nvidia OPTION=0",
        "options nvidia NVreg_EnableMSI=1 # OPTION=0",
        "options nvidia_drm OPTION=0",
        "options nvidia OPTION=01",
        "options nvidia OPTION=0 OPTION=1",
    ] {
        with("a.conf", dead).gives("permission/admin-only");
    }
    with("a.conf.bak", "options nvidia OPTION=0").gives("permission/admin-only");
    with("a.conf", "options nvidia OPTION=1").pending_option().gives("permission/module-option-not-loaded");
    with("z.conf", "options nvidia OPTION=1").pending_option().gives("permission/admin-only");
    user().pending_option().remove(&["files", PARAMS]).counters(35).gives("permission/admin-only?");
}

fn privilege_explains_an_ambiguous_status_unless_a_holder_is_in_sight() {
    for ambiguous in [user().embedded(-37), user().embedded(-44), user().counters(999)] {
        ambiguous.gives("permission/admin-only?");
        ambiguous.clone().remove(&["files", PARAMS]).gives("permission/admin-only?");
        ambiguous.clone().user_namespace().gives("permission/user-namespace?");
        ambiguous.clone().runs("ncu").gives("conflict/profiler-holds-counters?");
        ambiguous.clone().runs("dcgm-exporter").gives("conflict/host-engine-holds-counters?");
        ambiguous.clone().runs("python").gives("permission/admin-only?");
        ambiguous.engine().gives("conflict/host-engine-holds-counters?");
    }
    for privileged in [root(), user().unrestricted()] {
        privileged.clone().embedded(-37).gives("conflict/counters-held-elsewhere?");
        privileged.clone().embedded(-37).advises(&["GPU fault"], &[]);
        privileged.clone().embedded(-44).gives("setup/driver-too-old?");
        privileged.clone().runs("ncu").embedded(-44).gives("conflict/profiler-holds-counters?");
        privileged.counters(999).gives("other/unknown");
    }
    user().mig().embedded(-7).gives("permission/admin-only?");
    user().mig().unrestricted().embedded(-7).gives("permission/mig-needs-root");
    root().mig().embedded(-7).gives("other/unknown");
    user().embedded(-7).gives("other/unknown");
    // A status that is not ambiguous keeps its own kind.
    user().counters(26).gives("conflict/counters-held-elsewhere");
    user().embedded(-34).gives("conflict/counters-held-elsewhere");
    user().runs("ncu").counters(35).gives("permission/admin-only");
    user().engine().embedded(-29).gives("permission/admin-only");
}

fn a_profiler_comes_before_an_engine() {
    let busy = root().runs("nv-hostengine").engine().counters(26);
    let holder = busy.first().holder().unwrap().clone();
    assert_eq!(
        (&*holder.name, holder.pid, holder.address.as_deref()),
        ("nv-hostengine", Some(4100), Some(ENGINE))
    );
    assert_eq!(busy.clone().runs("nsys").first().holder().unwrap().to_string(), "nsys (pid 4101)");
    // From Hopper on an engine takes no lock.
    busy.clone().gpus(&[H100]).gives("conflict/counters-held-elsewhere");
    busy.gpus(&[H100, A100]).gives("conflict/host-engine-holds-counters?");
}

fn a_client_is_judged_by_its_engine() {
    let client = || user().engine().runs("nv-hostengine");
    client().standalone(-29).gives("permission/host-engine-unprivileged");
    client().wsl().standalone(-29).gives("permission/host-engine-unprivileged");
    client().standalone(-44).gives("permission/host-engine-unprivileged?");
    client().standalone(-37).gives("conflict/counters-held-elsewhere?");
    user().engine().runs("dcgm-exporter").standalone(-37).gives("conflict/host-engine-holds-counters?");
    client().standalone(-34).gives("conflict/counters-held-elsewhere");
    client().runs("ncu").standalone(-37).gives("conflict/profiler-holds-counters?");
    assert_eq!(
        client().runs("dcgm-exporter").standalone(-37).first().holder().unwrap().name,
        "dcgm-exporter"
    );
}

fn a_cause_bears_on_what_was_tried() {
    user().trace(999).gives("other/unknown");
    user().runs("ncu").trace(999).gives("other/unknown");
    user().gpus(&[H100]).embedded(-37).gives("conflict/counters-held-elsewhere?");
    user().nvml(999).gives("other/unknown");
    docker().without("cuda").embedded(-29).gives("permission/capability-not-granted");
    docker().without("cuda").without("dcgm").embedded(None).gives("setup/dcgm-not-found");
    root()
        .set(&["libraries", "cuda", "path"], "/cuda/stubs/libcuda.so.1")
        .embedded(-7)
        .gives("other/unknown");
    root().env("CUDA_VISIBLE_DEVICES", "").embedded(-7).gives("other/unknown");
    root().version("cupti", 130001).embedded(-37).gives("conflict/counters-held-elsewhere?");
    user().without("dcgm").without("nvml").counters(35).gives("permission/admin-only");
    user().no_driver().without("cuda").without("nvml").standalone(-21).gives("setup/no-host-engine");
    // A scheduler closes the GPUs of other jobs.
    user().opens("/dev/nvidia1", "EPERM").counters(999).gives("permission/admin-only?");
    user().opens("/dev/nvidia1", "EACCES").trace(0).counters(999).gives("permission/admin-only?");
    user().without("cupti").without("dcgm").opens("/dev/nvidiactl", "EPERM").trace(0).gives("");
}

fn one_working_route_silences_the_others() {
    user().standalone(-21).embedded(None).nvml(0).gives("");
    user().engine().embedded(-37).nvml(3).standalone(0).gives("");
    user().counters(35).embedded(-29).standalone(0).gives("permission/admin-only");
    user().trace(0).counters(0).embedded(-29).gives("permission/admin-only");
}

fn the_route_that_got_furthest_is_reported() {
    user().standalone(-21).nvml(3).embedded(-29).gives("permission/admin-only");
    user().without("dcgm").standalone(None).nvml(3).embedded(None).gives("setup/dcgm-not-found");
    user().gpus(&[H100]).without("dcgm").nvml(4).embedded(None).gives("permission/gpm-denied");
    user().nvml(3).standalone(-21).gives("setup/no-host-engine");
    root()
        .engine()
        .embedded(-37)
        .standalone(-20)
        .gives("setup/dcgm-version-mismatch conflict/host-engine-holds-counters?");
}

fn findings_come_in_order_and_once() {
    let both = user().without("dcgm").embedded(None).counters(35);
    both.gives("permission/admin-only setup/dcgm-not-found");
    assert_eq!(both.report().exit_status(), 3);
    user().counters(35).embedded(-37).gives("permission/admin-only");
    root().trace(7).embedded(-34).gives("conflict/counters-held-elsewhere other/unknown");
    let nothing = user().no_driver().set(&["libraries"], serde_json::json!({}));
    nothing.cuda(None).counters(None).standalone(None).nvml(None).embedded(None).gives("setup/no-driver");
    let warned = user().env("SLURM_GPUS_ON_NODE", "0");
    assert_eq!(warned.report().exit_status(), 0);
    warned.counters(26).gives("conflict/counters-held-elsewhere warning/gpus-not-allocated");
}

fn unallocated_gpus_are_warned_of() {
    let (certain, likely) = ("warning/gpus-not-allocated", "warning/gpus-not-allocated?");
    let visible = |facts: Facts, value: &str| facts.gpus(&[A100, A100]).env("NVIDIA_VISIBLE_DEVICES", value);
    visible(docker(), &uuid(1)).gives(certain);
    visible(docker(), &format!("nvidia.com/gpu={}", uuid(1))).gives(certain);
    visible(docker(), &format!("{}, {}", uuid(1).to_uppercase(), &uuid(0)[..12])).gives("");
    visible(docker(), "MIG-aaaa").mig().gives(certain);
    visible(docker(), "MIG-aaaa,MIG-bbbb").mig().gives("");
    visible(docker(), &format!("MIG-{}/1/0,MIG-{}/2/0", uuid(0), uuid(0))).mig().gives(certain);
    visible(docker(), "0,1").gives("");
    visible(docker().driver_tmpfs(), "all").gives("");
    visible(pod(), "all").gives("");
    visible(pod().driver_tmpfs(), "all").gives(likely);
    visible(pod().driver_tmpfs(), "all").advises(&["Monitoring pods", "NVIDIA_VISIBLE_DEVICES=void"], &[]);
    visible(pod().driver_tmpfs(), "all").gpus(&[]).gives("");
    visible(pod().driver_tmpfs(), "void").gives("");
    user().gpus(&[A100, A100]).env("SLURM_GPUS_ON_NODE", "1").gives(certain);
    user().gpus(&[A100, A100]).env("SLURM_GPUS_ON_NODE", "2").gives("");
    // Only what NVML sees counts.
    user().opens("/dev/nvidia1", "ok").env("SLURM_GPUS_ON_NODE", "1").gives("");
}

fn ptrace_scope_is_warned_of() {
    let scope = |value: &str| user().file("/proc/sys/kernel/yama/ptrace_scope", value);
    let uevent = "/sys/class/infiniband/x/device/uevent";
    for ranks in ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE"] {
        scope("2\n").env(ranks, "8").gives("warning/ptrace-restricted");
        scope("1\n").env(ranks, "1").gives("");
        scope("0\n").env(ranks, "8").gives("");
    }
    scope("1\n").file(uevent, "DRIVER=efa\nPCI_CLASS=20000\n").gives("warning/ptrace-restricted");
    scope("1\n").file(uevent, "DRIVER=mlx5_core\n").gives("");
    user().file(uevent, "DRIVER=efa\n").gives("");
}
