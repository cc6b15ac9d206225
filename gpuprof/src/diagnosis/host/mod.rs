//! What a snapshot's raw text means.

pub(super) mod parse;
mod release;

use std::collections::BTreeMap;

pub(super) use release::Release;

use super::snapshot::{Attempt, Gpu, Process, What, known};
use super::{Library, Snapshot};

pub(super) const VOLTA: (u32, u32) = (7, 0);
pub(super) const TURING: (u32, u32) = (7, 5);
pub(super) const HOPPER: (u32, u32) = (9, 0);
pub(super) const BLACKWELL: (u32, u32) = (10, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Container {
    Apptainer,
    Kubernetes,
    Podman,
    Docker,
}

/// A snapshot with its files parsed. `None` is not observed.
#[derive(Debug)]
pub(super) struct Host<'a> {
    pub snapshot: &'a Snapshot,
    pub gpus: &'a [Gpu],
    pub container: Option<Container>,
    /// Whether NVIDIA's container runtime has chosen the GPUs, as it does from `NVIDIA_VISIBLE_DEVICES`.
    pub driver_tmpfs: bool,
    pub wsl: bool,
    pub kernel_driver: Option<&'a str>,
    /// Whether the loaded module keeps the counters for administrators.
    pub restricted: Option<bool>,
    /// The file whose setting would open the counters at the module's next load.
    pub option_file: Option<&'a str>,
    /// The file whose setting keeps them closed, and could override a new one.
    pub restricting_file: Option<&'a str>,
    pub capability_node: Option<String>,
    pub user_namespace: bool,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub effective: Option<u64>,
    pub bounding: Option<u64>,
}

impl<'a> Host<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let file = |path| snapshot.files.get(path).map(String::as_str);
        let set = |name| snapshot.env.get(name).is_some_and(|value| !value.trim().is_empty());
        let status = |key| parse::field(file(known::STATUS)?, key);
        let mask = |key| u64::from_str_radix(status(key)?, 16).ok();
        let id = |key| status(key)?.split_whitespace().nth(1)?.parse().ok();
        // An image may carry the marker of the tool that built it, and a pod that of its runtime.
        let markers = [
            (Container::Apptainer, set("APPTAINER_CONTAINER") || set("SINGULARITY_CONTAINER")),
            (Container::Kubernetes, set("KUBERNETES_SERVICE_HOST")),
            (Container::Podman, file(known::PODMAN).is_some()),
            (Container::Docker, file(known::DOCKER).is_some()),
        ];
        // modprobe reads these in the order of their names, and the last setting wins.
        let last_setting = (snapshot.files.iter().rev())
            .filter(|(path, _)| path.starts_with(known::MODPROBE) && path.ends_with(".conf"))
            .find_map(|(path, text)| Some((path.as_str(), parse::module_option(text)?)));
        let admin_only = file(known::PARAMS).and_then(|text| parse::field(text, "RmProfilingAdminOnly"));
        Self {
            snapshot,
            gpus: snapshot.gpus.as_deref().unwrap_or_default(),
            container: markers.into_iter().find_map(|(container, marked)| marked.then_some(container)),
            driver_tmpfs: file(known::MOUNTS).is_some_and(|text| text.lines().any(parse::is_driver_tmpfs)),
            wsl: file(known::KERNEL).is_some_and(|text| text.to_ascii_lowercase().contains("microsoft")),
            kernel_driver: file(known::DRIVER_VERSION).and_then(parse::dotted_number),
            restricted: admin_only.and_then(|value| value.parse::<u64>().ok()).map(|value| value == 1),
            option_file: last_setting.and_then(|(path, value)| (value == 0).then_some(path)),
            restricting_file: last_setting.and_then(|(path, value)| (value == 1).then_some(path)),
            capability_node: file(known::PROFILER_DEVICE).and_then(parse::capability_node),
            user_namespace: file(known::UID_MAP).is_some_and(|text| !parse::is_identity(text)),
            uid: id("Uid"),
            gid: id("Gid"),
            effective: mask("CapEff"),
            bounding: mask("CapBnd"),
        }
    }

    /// A variable's value, which may be empty.
    pub fn variable(&self, name: &str) -> Option<&'a str> {
        self.snapshot.env.get(name).map(|value| value.trim())
    }

    pub fn number(&self, variable: &str) -> Option<usize> {
        self.variable(variable)?.parse().ok()
    }

    pub fn in_slurm_job(&self) -> bool {
        self.snapshot.env.keys().any(|name| name.starts_with("SLURM_"))
    }

    pub fn has(&self, library: Library) -> bool {
        self.snapshot.library(library).is_some()
    }

    /// Whether the library was looked for and not found.
    pub fn lacks(&self, library: Library) -> bool {
        self.snapshot.libraries.is_some() && !self.has(library)
    }

    pub fn path(&self, library: Library) -> Option<&'a str> {
        self.snapshot.library(library)?.path.as_deref()
    }

    /// The folder of stubs that `library` came from.
    pub fn stubs_folder(&self, library: Library) -> Option<&'a str> {
        Some(self.path(library)?.rsplit_once('/')?.0).filter(|folder| folder.ends_with("/stubs"))
    }

    /// Whether the kernel's half of the driver shows at all.
    pub fn has_kernel_driver(&self) -> bool {
        !self.gpus.is_empty()
            || self.snapshot.files.keys().any(|path| path.starts_with(known::DRIVER))
            || self.snapshot.opens.keys().any(|node| node.starts_with("/dev/nvidia") || node == "/dev/dxg")
    }

    /// Whether NVML was asked, and showed no GPU.
    pub fn sees_no_gpu(&self) -> bool {
        self.snapshot.gpus.as_ref().is_some_and(Vec::is_empty)
    }

    /// `ok`, `EACCES` or `EPERM`.
    pub fn opening(&self, node: &str) -> Option<&'a str> {
        self.snapshot.opens.get(node).map(String::as_str)
    }

    /// The nodes that CUDA and NVML open, with how that ends.
    pub fn device_nodes(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let nodes = self.snapshot.opens.iter().map(|(node, outcome)| (node.as_str(), outcome.as_str()));
        nodes.filter(|(node, _)| node.starts_with("/dev/nvidia") && !node.starts_with("/dev/nvidia-caps"))
    }

    pub fn has_mig(&self) -> bool {
        self.gpus.iter().any(Gpu::has_mig)
    }

    /// Whether every GPU gives DCP fields through GPM, which takes neither privilege nor the counters.
    pub fn all_have_gpm(&self) -> bool {
        !self.gpus.is_empty() && self.gpus.iter().all(|gpu| gpu.is_at_least(HOPPER))
    }

    /// The visible processes that bear one of `names`.
    pub fn running(&self, names: &[&str]) -> impl Iterator<Item = &'a Process> {
        // A name that the kernel cut short also stands for the whole one.
        let is_named =
            |process: &Process, name: &str| process.name.get(..15).unwrap_or(&process.name) == name;
        self.snapshot.processes.iter().filter(move |process| names.iter().any(|name| is_named(process, name)))
    }

    /// The address of the engine that `attempt` is a client of.
    pub fn engine_of(&self, attempt: &'a Attempt) -> Option<&'a str> {
        let named = attempt.address.as_deref().or(self.snapshot.host_engine.as_deref());
        named.or(self.variable("GPUPROF_DCGM_HOST"))
    }
}

impl Snapshot {
    pub(crate) fn failed(&self, what: What) -> bool {
        self.attempts.iter().any(|attempt| attempt.what == what && attempt.has_failed())
    }

    /// Whether `what` was tried, and no step of it failed.
    pub(crate) fn worked(&self, what: What) -> bool {
        self.attempts.iter().any(|attempt| attempt.what == what && attempt.has_worked()) && !self.failed(what)
    }

    /// The GPUs by model, as in `8 x NVIDIA H100 (9.0, MIG)`.
    pub(crate) fn gpu_models(&self) -> Vec<String> {
        let mut counts = BTreeMap::<String, usize>::new();
        for gpu in self.gpus.iter().flatten() {
            let traits: Vec<_> =
                gpu.compute_capability.as_deref().into_iter().chain(gpu.has_mig().then_some("MIG")).collect();
            let traits = if traits.is_empty() { String::new() } else { format!(" ({})", traits.join(", ")) };
            *counts.entry(format!("{}{traits}", gpu.name.as_deref().unwrap_or("GPU"))).or_default() += 1;
        }
        counts.into_iter().map(|(model, count)| format!("{count} x {model}")).collect()
    }

    /// The route by which DCP fields can be read.
    pub(crate) fn working_route(&self) -> Option<What> {
        [What::WatchStandalone, What::WatchNvml, What::WatchEmbedded]
            .into_iter()
            .find(|&what| self.worked(what))
    }
}

impl Gpu {
    fn architecture(&self) -> Option<(u32, u32)> {
        match parse::numbers(self.compute_capability.as_deref()?)[..] {
            [major, minor] => Some((major, minor)),
            _ => None,
        }
    }

    pub(super) fn is_at_least(&self, architecture: (u32, u32)) -> bool {
        self.architecture().is_some_and(|own| own >= architecture)
    }

    pub(super) fn is_before(&self, architecture: (u32, u32)) -> bool {
        self.architecture().is_some_and(|own| own < architecture)
    }

    pub(super) fn has_mig(&self) -> bool {
        self.mig == Some(true)
    }

    /// Whether DCGM's profiling module refuses this model.
    pub(super) fn lacks_dcp(&self) -> bool {
        self.is_before(VOLTA)
            || self.name.as_ref().is_some_and(|name| name.to_lowercase().contains("geforce"))
    }
}
