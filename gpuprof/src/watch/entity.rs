//! The things that have fields: GPUs and their MIG instances.

use std::fmt;

/// The kinds of entity, from the largest to the smallest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum EntityKind {
    /// A whole GPU.
    Gpu,
    /// A MIG GPU instance.
    GpuInstance,
    /// A compute instance within a GPU instance.
    ComputeInstance,
}

/// A GPU or a MIG instance. It prints as dcgmi names it: `GPU 0`, `GPU-I 21` or `GPU-CI 3`.
///
/// Its numbers are those of the route, and need not be CUDA's: join it to a CUDA device by `gpu_uuid`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entity {
    /// What it is.
    pub kind: EntityKind,
    /// Its number among the node's entities of that kind.
    pub id: u32,
    /// The `id` of the GPU that it is, or is on.
    pub gpu: u32,
    /// That GPU's UUID, as `GPU-...`.
    pub gpu_uuid: Option<String>,
    /// That GPU's model.
    pub gpu_name: Option<String>,
    /// That GPU's place on the PCI bus.
    pub pci_bus_id: Option<String>,
    /// The id that nvidia-smi gives the GPU instance that it is, or is in.
    pub gpu_instance: Option<u32>,
    /// The id that nvidia-smi gives it within that GPU instance.
    pub compute_instance: Option<u32>,
    /// The profile of that GPU instance, such as `1g.10gb`.
    pub mig_profile: Option<String>,
}

impl Entity {
    pub(super) fn gpu(
        id: u32,
        uuid: Option<String>,
        name: Option<String>,
        pci_bus_id: Option<String>,
    ) -> Self {
        Self {
            kind: EntityKind::Gpu,
            id,
            gpu: id,
            gpu_uuid: uuid,
            gpu_name: name,
            pci_bus_id,
            gpu_instance: None,
            compute_instance: None,
            mig_profile: None,
        }
    }

    /// A GPU instance on this GPU. `name` ends in its profile, as `... MIG 1c.3g.40gb` does in `3g.40gb`.
    pub(super) fn with_instance(&self, id: u32, nvml_id: u32, name: Option<&str>) -> Self {
        let last_word = name.and_then(|name| name.split(' ').next_back()).filter(|word| word.contains("g."));
        let profile = last_word.map(|word| word.split_once("c.").map_or(word, |(_, rest)| rest).to_owned());
        Self {
            kind: EntityKind::GpuInstance,
            id,
            gpu_instance: Some(nvml_id),
            mig_profile: profile,
            ..self.clone()
        }
    }

    /// A compute instance in this GPU instance.
    pub(super) fn with_compute_instance(&self, id: u32, nvml_id: u32) -> Self {
        Self { kind: EntityKind::ComputeInstance, id, compute_instance: Some(nvml_id), ..self.clone() }
    }
}

impl fmt::Display for Entity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            EntityKind::Gpu => "GPU",
            EntityKind::GpuInstance => "GPU-I",
            EntityKind::ComputeInstance => "GPU-CI",
        };
        f.pad(&format!("{kind} {}", self.id))
    }
}
