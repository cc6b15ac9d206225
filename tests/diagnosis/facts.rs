//! Builds snapshots, and diagnoses them as `gpuprof doctor --from` does.

use gpuprof::diagnosis::{Diagnosis, Kind, Snapshot};
use gpuprof::doctor::Report;
use serde_json::{Value, json};

pub const SYS_ADMIN: u64 = 1 << 21;
pub const PERFMON: u64 = 1 << 38;
pub const EVERY: u64 = (1 << 41) - 1;
pub const DOCKER_DEFAULT: u64 = 0xa804_25fb;

pub const A100: (&str, &str) = ("NVIDIA A100-SXM4-80GB", "8.0");
pub const H100: (&str, &str) = ("NVIDIA H100 80GB HBM3", "9.0");
pub const B200: (&str, &str) = ("NVIDIA B200", "10.0");
pub const V100: (&str, &str) = ("Tesla V100-SXM2-32GB", "7.0");
pub const P100: (&str, &str) = ("Tesla P100-PCIE-16GB", "6.0");
pub const GEFORCE: (&str, &str) = ("NVIDIA GeForce RTX 3090", "8.6");

pub const PARAMS: &str = "/proc/driver/nvidia/params";
pub const CAPABILITY_NODE: &str = "/dev/nvidia-caps/nvidia-cap4324";
pub const ENGINE: &str = "127.0.0.1:5555";

pub fn uuid(index: usize) -> String {
    format!("GPU-{index}e1f0c3a-0000-4000-8000-000000000000")
}

pub fn load(bytes: impl AsRef<[u8]>) -> gpuprof::Result<Snapshot> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Snapshot::load(&file)
}

#[derive(Clone, Debug)]
pub struct Facts(pub Value);

/// An ordinary user on a bare, healthy host: one A100, driver 550, and the counters restricted.
pub fn user() -> Facts {
    let libraries = json!({
        "cuda": {"path": "/usr/lib/libcuda.so.1", "version": 12040},
        "cupti": {"path": "/usr/local/cuda/lib64/libcupti.so.12", "version": 24},
        "nvml": {"path": "/usr/lib/libnvidia-ml.so.1"},
        "dcgm": {"path": "/usr/lib/libdcgm.so.4", "version": "4.2.3", "profiling_module": true},
    });
    Facts(
        json!({"snapshot": 1, "libraries": libraries, "processes": [], "host_engine": null, "attempts": []}),
    )
    .file("/proc/self/uid_map", "         0          0 4294967295\n")
    .file("/proc/sys/kernel/osrelease", "6.8.0-60-generic\n")
    .file(PARAMS, "ModifyDeviceFiles: 1\nRmProfilingAdminOnly: 1\n")
    .opens("/dev/nvidiactl", "ok")
    .opens("/dev/nvidia0", "ok")
    .driver("550.127.05")
    .gpus(&[A100])
    .process(1000, 0, EVERY)
}

pub fn root() -> Facts {
    user().process(0, EVERY, EVERY)
}

/// Root in a Docker container with the default capabilities.
pub fn docker() -> Facts {
    user().process(0, DOCKER_DEFAULT, DOCKER_DEFAULT).file("/.dockerenv", "")
}

pub fn pod() -> Facts {
    user().process(0, DOCKER_DEFAULT, DOCKER_DEFAULT).env("KUBERNETES_SERVICE_HOST", "kubernetes.default")
}

impl Facts {
    pub fn set(mut self, keys: &[&str], value: impl Into<Value>) -> Self {
        *keys.iter().fold(&mut self.0, |object, key| &mut object[key]) = value.into();
        self
    }

    pub fn remove(mut self, keys: &[&str]) -> Self {
        let (last, above) = keys.split_last().unwrap();
        above.iter().fold(&mut self.0, |object, key| &mut object[key]).as_object_mut().unwrap().remove(*last);
        self
    }

    pub fn file(self, path: &str, text: &str) -> Self {
        self.set(&["files", path], text)
    }

    pub fn env(self, name: &str, value: &str) -> Self {
        self.set(&["env", name], value)
    }

    pub fn opens(self, node: &str, outcome: &str) -> Self {
        self.set(&["opens", node], outcome)
    }

    pub fn without(self, library: &str) -> Self {
        self.remove(&["libraries", library])
    }

    pub fn version(self, library: &str, version: impl Into<Value>) -> Self {
        self.set(&["libraries", library, "version"], version)
    }

    pub fn process(self, uid: u32, effective: u64, bounding: u64) -> Self {
        let status = format!(
            "Uid:\t{uid}\t{uid}\t{uid}\t{uid}\nCapEff:\t{effective:016x}\nCapBnd:\t{bounding:016x}\n"
        );
        self.file("/proc/self/status", &status)
    }

    pub fn driver(self, version: &str) -> Self {
        let text = format!(
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Mon\nGCC version:  gcc version 12.3.0\n"
        );
        self.file("/proc/driver/nvidia/version", &text).version("nvml", version)
    }

    pub fn no_driver(self) -> Self {
        let files = self.remove(&["files", PARAMS]).remove(&["files", "/proc/driver/nvidia/version"]);
        files.set(&["opens"], json!({})).gpus(&[])
    }

    pub fn gpus(self, models: &[(&str, &str)]) -> Self {
        let gpu = |(at, (name, chip))| json!({"uuid": uuid(at), "name": name, "compute_capability": chip, "mig": false});
        self.set(&["gpus"], models.iter().copied().enumerate().map(gpu).collect::<Vec<_>>())
    }

    pub fn mig(mut self) -> Self {
        self.0["gpus"].as_array_mut().unwrap().iter_mut().for_each(|gpu| gpu["mig"] = true.into());
        self
    }

    pub fn unrestricted(self) -> Self {
        self.file(PARAMS, "RmProfilingAdminOnly: 0\n")
    }

    pub fn pending_option(self) -> Self {
        self.file("/etc/modprobe.d/nvidia.conf", "options nvidia NVreg_RestrictProfilingToAdminUsers=0\n")
    }

    pub fn user_namespace(self) -> Self {
        self.file("/proc/self/uid_map", "         0       1000          1\n")
    }

    pub fn wsl(self) -> Self {
        self.file("/proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2\n")
    }

    pub fn driver_tmpfs(self) -> Self {
        self.file(
            "/proc/self/mountinfo",
            "912 880 0:71 / /proc/driver/nvidia rw,nosuid shared:1 - tmpfs tmpfs rw\n",
        )
    }

    pub fn capability_node(self, outcome: &str) -> Self {
        self.file("/proc/driver/nvidia/capabilities/profiler-device", "DeviceFileMinor: 4324\n")
            .opens(CAPABILITY_NODE, outcome)
    }

    pub fn runs(mut self, name: &str) -> Self {
        let processes = self.0["processes"].as_array_mut().unwrap();
        processes.push(json!({"pid": 4100 + processes.len(), "name": name}));
        self
    }

    pub fn engine(self) -> Self {
        self.set(&["host_engine"], ENGINE)
    }

    pub fn tried(mut self, what: &str, library: &str, status: impl Into<Option<i32>>) -> Self {
        self.0["attempts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"what": what, "library": library, "status": status.into()}));
        self
    }

    /// Adds a key to the last attempt.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.0["attempts"].as_array_mut().unwrap().last_mut().unwrap()[key] = value.into();
        self
    }

    pub fn cuda(self, status: impl Into<Option<i32>>) -> Self {
        self.tried("trace", "cuda", status)
    }

    pub fn trace(self, status: impl Into<Option<i32>>) -> Self {
        self.tried("trace", "cupti", status)
    }

    pub fn counters(self, status: impl Into<Option<i32>>) -> Self {
        self.tried("counters", "cupti", status)
    }

    pub fn embedded(self, status: impl Into<Option<i32>>) -> Self {
        self.tried("watch-embedded", "dcgm", status)
    }

    pub fn standalone(self, status: impl Into<Option<i32>>) -> Self {
        self.tried("watch-standalone", "dcgm", status)
    }

    pub fn nvml(self, status: impl Into<Option<i32>>) -> Self {
        self.tried("watch-nvml", "nvml", status)
    }

    pub fn report(&self) -> Report {
        load(self.0.to_string()).unwrap().into()
    }

    #[track_caller]
    pub fn first(&self) -> Diagnosis {
        self.report().findings().first().expect("there is a finding").clone()
    }

    /// Each finding as `kind/cause`, with `?` after one that is only likely.
    pub fn verdicts(&self) -> String {
        let verdict = |why: &Diagnosis| {
            format!("{}/{}{}", why.kind(), why.cause(), if why.is_certain() { "" } else { "?" })
        };
        self.report().findings().iter().map(verdict).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn gives(&self, expected: &str) {
        assert_eq!(self.verdicts(), expected, "\n{}", self.report());
    }

    #[track_caller]
    pub fn advises(&self, has: &[&str], lacks: &[&str]) {
        let remedy = self.first().remedy().to_owned();
        for word in has {
            assert!(remedy.contains(word), "no {word:?} in:\n{remedy}");
        }
        for word in lacks {
            assert!(!remedy.contains(word), "{word:?} in:\n{remedy}");
        }
    }
}

pub fn failures(report: &Report) -> impl Iterator<Item = &Diagnosis> {
    report.findings().iter().filter(|why| why.kind() != Kind::Warning)
}
