//! The variables, files and programs that a snapshot may speak of.

/// By full name, never by prefix: `NVIDIA_API_KEY` and `SLURM_JWT` are secrets.
pub const VARIABLES: &[&str] = &[
    "APPTAINER_CONTAINER",
    "CUDA_INJECTION64_PATH",
    "CUDA_MPS_PIPE_DIRECTORY",
    "CUDA_VISIBLE_DEVICES",
    "GPUPROF_CUPTI_LIB",
    "GPUPROF_DCGM_HOST",
    "GPUPROF_DCGM_LIB",
    "KUBERNETES_SERVICE_HOST",
    "LD_LIBRARY_PATH",
    "NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA_VISIBLE_DEVICES",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SINGULARITY_CONTAINER",
    "SLURM_GPUS_ON_NODE",
    "SLURM_JOB_ID",
    "SLURM_NTASKS",
    "WORLD_SIZE",
];

pub const STATUS: &str = "/proc/self/status";
pub const UID_MAP: &str = "/proc/self/uid_map";
pub const MOUNTS: &str = "/proc/self/mountinfo";
pub const KERNEL: &str = "/proc/sys/kernel/osrelease";
pub const PTRACE_SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
pub const DRIVER: &str = "/proc/driver/nvidia";
pub const DRIVER_VERSION: &str = "/proc/driver/nvidia/version";
pub const PARAMS: &str = "/proc/driver/nvidia/params";
pub const PROFILER_DEVICE: &str = "/proc/driver/nvidia/capabilities/profiler-device";
pub const DOCKER: &str = "/.dockerenv";
pub const PODMAN: &str = "/run/.containerenv";
pub const MODPROBE: &str = "/etc/modprobe.d/";
pub const INFINIBAND: &str = "/sys/class/infiniband/";

pub const CONTROL_NODE: &str = "/dev/nvidiactl";
pub const MODULE_OPTION: &str = "NVreg_RestrictProfilingToAdminUsers";

// The kernel cuts a process's name to 15 bytes.
pub const PROFILERS: &[&str] = &["ncu", "nv-nsight-cu-cl", "nsys", "nvprof"];
pub const HOST_ENGINE: &str = "nv-hostengine";
pub const ENGINES: &[&str] = &[HOST_ENGINE, "dcgm-exporter"];
pub const MPS: &[&str] = &["nvidia-cuda-mps"];
