//! Remedies fit the platform, and ask for the least privilege that works.

use crate::facts::*;

pub fn tests() -> Vec<sim::Test> {
    crate::pure![
        each_platform_gets_its_own_commands,
        the_least_privilege_comes_first,
        a_denial_says_what_still_works,
        the_wheel_fits_the_driver_and_the_gpu,
        an_engine_is_joined_or_paused,
        the_facts_that_a_fix_needs_are_in_it,
        many_processes_take_one_line,
    ]
}

fn each_platform_gets_its_own_commands() {
    let podman = || docker().remove(&["files", "/.dockerenv"]).file("/run/.containerenv", "");
    let apptainer = || user().env("APPTAINER_CONTAINER", "/lab.sif");
    podman().counters(35).advises(&["podman run", "--cap-add SYS_ADMIN"], &["docker"]);
    pod().file("/run/.containerenv", "").counters(35).advises(&["securityContext"], &["podman", "--cap-add"]);
    pod().process(1000, 0, SYS_ADMIN).counters(35).advises(&["runAsUser: 0"], &["docker"]);
    docker().process(1000, 0, 0).counters(35).advises(&["--cap-add SYS_ADMIN --user 0"], &[]);
    docker().user_namespace().counters(35).advises(&["modprobe.d"], &["--cap-add"]);
    apptainer().counters(35).advises(&["sudo apptainer"], &["--cap-add"]);
    user().env("SLURM_JOB_ID", "7").counters(35).advises(&["administrator", "modprobe.d"], &["sudo PROGRAM"]);

    let no_gpu = |facts: Facts| facts.no_driver().without("cuda").without("nvml").cuda(None);
    assert_eq!(no_gpu(user()).first().summary(), "no NVIDIA GPU or driver was found");
    no_gpu(docker()).advises(&["--gpus all"], &[]);
    no_gpu(pod()).advises(&["nvidia.com/gpu: 1"], &["docker"]);
    no_gpu(apptainer()).advises(&["--nv"], &["docker"]);
    no_gpu(user().env("SLURM_JOB_ID", "7")).advises(&["srun --gpus=1"], &[]);
    no_gpu(user().wsl()).advises(&["on Windows"], &["modprobe"]);
}

fn the_least_privilege_comes_first() {
    user().counters(35).advises(&["sudo PROGRAM"], &["PERFMON", "perfmon"]);
    user().driver("570.144").counters(35).advises(&["--reuid 1000", "+perfmon"], &["SYS_ADMIN"]);
    pod().driver("565.57.01").counters(35).advises(&["[\"PERFMON\"]"], &["SYS_ADMIN"]);
    let divided = docker().driver("570.144").mig().counters(35);
    divided.advises(&["PERFMON"], &["SYS_ADMIN"]);
    divided.embedded(-29).advises(&["SYS_ADMIN", "NVIDIA_VISIBLE_DEVICES"], &["PERFMON"]);
    user().capability_node("EACCES").counters(35).advises(&[&format!("u:1000:r {CAPABILITY_NODE}")], &[]);
}

fn a_denial_says_what_still_works() {
    user().counters(35).advises(&["Tracing needs no privilege", "privileged host engine", "Hopper"], &[]);
    user().gpus(&[H100]).counters(35).advises(&["on this GPU, through NVML"], &[]);
    user().engine().counters(35).advises(&[ENGINE], &[]);
    user().trace(35).advises(&[], &["Tracing needs no privilege"]);
}

fn the_wheel_fits_the_driver_and_the_gpu() {
    let missing = |driver: i32| user().without("cupti").version("cuda", driver);
    missing(11080).trace(None).advises(&["nvidia-cuda-cupti-cu11"], &["cu12"]);
    missing(11080).counters(None).advises(&["Upgrade the driver", "cu12"], &["cu11"]);
    missing(13000).trace(None).advises(&["'nvidia-cuda-cupti>=13,<14'"], &["cu12"]);
    missing(13000).gpus(&[V100]).trace(None).advises(&["nvidia-cuda-cupti-cu12"], &[]);
    missing(12080).gpus(&[B200]).trace(None).advises(&["cu12>=12.8"], &[]);
    missing(12040).env("GPUPROF_CUPTI_LIB", "/x").trace(None).advises(&["GPUPROF_CUPTI_LIB is set"], &[]);
    user().version("cupti", 130001).trace(15).advises(&["nvidia-cuda-cupti-cu12"], &[]);
    user().gpus(&[B200]).trace(2).advises(&["CUPTI 12.8"], &[]);
}

fn an_engine_is_joined_or_paused() {
    root()
        .engine()
        .counters(26)
        .advises(&["dcgmi profile --pause", "--resume", "gpuprof::watch::PauseDcgm"], &[]);
    root().engine().embedded(-37).advises(&["GPUPROF_DCGM_HOST=127.0.0.1:5555"], &["--pause"]);
    root().set(&["host_engine"], "/run/engine").counters(26).advises(&["--host unix:///run/engine"], &[]);
    user().engine().counters(26).advises(&["also needs privilege"], &[]);
}

fn the_facts_that_a_fix_needs_are_in_it() {
    user().version("nvml", "550.144.03").nvml(18).advises(&["550.127.05", "550.144.03"], &[]);
    let injected = user().env("CUDA_INJECTION64_PATH", "/opt/nvidia/nsight-systems/libToolsInjection64.so");
    injected.trace(39).advises(&["without nsys", "unset CUDA_INJECTION64_PATH"], &[]);
    user().trace(39).with("holder", "Kineto").advises(&["without Kineto"], &["unset"]);
    user()
        .env("LD_LIBRARY_PATH", "/a:/cuda/stubs/:/b")
        .cuda(34)
        .advises(&["export LD_LIBRARY_PATH=/a:/b"], &[]);
    let closed = "options nvidia NVreg_RestrictProfilingToAdminUsers=1\n";
    user().file("/etc/modprobe.d/z.conf", closed).counters(35).advises(&["/etc/modprobe.d/z.conf sets"], &[]);
    assert!(root().counters(12345).first().evidence()[0].contains("12345"));
}

fn many_processes_take_one_line() {
    let crowded = (0..30).fold(root().runs("ncu"), |facts, _| facts.runs("nv-hostengine"));
    assert_eq!(
        crowded.counters(26).first().evidence()[1..3],
        ["ncu runs as pid 4100", "nv-hostengine runs 30 times, as pid 4101, 4102, 4103 and others"]
    );
}
