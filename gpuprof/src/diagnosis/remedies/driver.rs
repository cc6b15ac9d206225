//! Remedies for a driver that is missing, broken or out of reach.

use super::{Advice, FAULT_LOG};
use crate::diagnosis::Library;
use crate::diagnosis::host::{Container, Host};
use crate::diagnosis::rules::Case;
use crate::diagnosis::text::word;

pub(super) fn missing(host: &Host<'_>) -> Advice {
    let has_libraries = host.has(Library::Cuda) || host.has(Library::Nvml);
    let advice = Advice::new(match (host.has_kernel_driver(), has_libraries) {
        (true, false) => "no NVIDIA GPU can be used: the driver's libraries are missing",
        (_, true) => "no NVIDIA GPU was found: the driver is installed, but not running",
        (false, false) => "no NVIDIA GPU or driver was found",
    });
    match host.container {
        _ if host.wsl && host.container.is_none() => advice.say(
            "Install NVIDIA's driver on Windows, and none inside WSL2. Its libraries then appear \
             in /usr/lib/wsl/lib.",
        ),
        Some(_) => advice
            .give_gpus(host)
            .say_if(!host.has_kernel_driver(), "The host needs an NVIDIA GPU and its driver first."),
        None if host.in_slurm_job() && !host.has_kernel_driver() => advice.give_gpus(host),
        None if has_libraries => advice
            .say(
                "If this machine has an NVIDIA GPU, load the module. If that fails, the kernel's log \
                 says why:",
            )
            .paste("sudo modprobe nvidia")
            .paste(FAULT_LOG),
        None => advice
            .say(
                "Run this on a machine with an NVIDIA GPU. If this one has one, install its driver \
                 from your distribution's packages, until this works:",
            )
            .paste("nvidia-smi"),
    }
}

pub(super) fn no_gpu(host: &Host<'_>) -> Advice {
    if host.has_mig() {
        return Advice::new("MIG is on, and this process has no instance to run on")
            .say(
                "CUDA runs on a compute instance, never on the divided GPU itself. List them, and \
                 name one in CUDA_VISIBLE_DEVICES:",
            )
            .paste("nvidia-smi -L")
            .give_gpus(host);
    }
    Advice::new("no NVIDIA GPU was found, though the driver is there")
        .give_gpus(host)
        .say("If the host itself lists none, the kernel's log says why:")
        .paste("nvidia-smi -L")
        .paste(FAULT_LOG)
}

pub(super) fn mismatch(host: &Host<'_>) -> Advice {
    let library = host.version(Library::Nvml);
    let (module, library) = (word(host.kernel_driver, "unknown"), word(library.as_deref(), "unknown"));
    let advice = Advice::new("the driver's libraries do not match its kernel module")
        .say(format!("The module is version {module}, and NVML is version {library}."));
    match host.container {
        Some(_) => advice.say(
            "Recreate the container, and keep driver libraries and cuda-compat out of its image. \
             If the host's own nvidia-smi fails too, reboot the host.",
        ),
        None => advice.say(
            "After an upgrade the old module stays loaded, so reboot. If they still differ, \
             reinstall the driver's packages at one version.",
        ),
    }
}

pub(super) fn library_missing(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let for_cuda =
        case.attempts.iter().any(|attempt| matches!(attempt.library, Library::Cuda | Library::Cupti));
    let (file, part) = if for_cuda { ("libcuda.so.1", "compute") } else { ("libnvidia-ml.so.1", "utility") };
    let advice = Advice::new(format!("the driver is there, but its {file} is not"));
    let lead = format!("The runtime mounts it only if NVIDIA_DRIVER_CAPABILITIES holds {part}:");
    match host.container {
        Some(Container::Apptainer) => advice
            .say(format!("Bind the driver's {part} libraries into the container:"))
            .paste("NVIDIA_DRIVER_CAPABILITIES=compute,utility apptainer exec --nv IMAGE PROGRAM"),
        Some(Container::Kubernetes) => {
            advice.say(lead).paste("env:\n  - name: NVIDIA_DRIVER_CAPABILITIES\n    value: compute,utility")
        }
        Some(Container::Podman) => advice.say(lead).paste(
            "podman run --device nvidia.com/gpu=all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility \
             IMAGE",
        ),
        Some(Container::Docker) => advice
            .say(lead)
            .paste("docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility IMAGE"),
        None if host.driver_tmpfs => advice.say(lead).paste("NVIDIA_DRIVER_CAPABILITIES=compute,utility"),
        None => advice
            .say(format!(
                "Install the driver's package that holds {file}, at the driver's version, or put its \
                 folder on LD_LIBRARY_PATH. To see what the loader knows:"
            ))
            .paste(format!("ldconfig -p | grep {file}")),
    }
}

pub(super) fn too_old() -> Advice {
    Advice::new("the driver is too old for this library")
        .say("Upgrade the driver, or install a release of the library that is as old as the driver.")
}

pub(super) fn cgroup(host: &Host<'_>) -> Advice {
    let advice = Advice::new("the device cgroup blocks the GPU's device nodes");
    let advice = match host.container {
        Some(Container::Kubernetes) => advice.say("Recreate the pod:").paste("kubectl delete pod POD"),
        Some(Container::Docker) => {
            advice.say("Recreate the container, or restart it:").paste("docker restart CONTAINER")
        }
        Some(Container::Podman) => {
            advice.say("Recreate the container, or restart it:").paste("podman restart CONTAINER")
        }
        _ => {
            return advice
                .say(
                    "Allow the nodes in whatever confines this process: a unit's DeviceAllow, or the \
                     job's allocation. If it is a container, recreate it.",
                )
                .give_gpus(host);
        }
    };
    advice.say(
        "A container loses its GPUs like this when systemd reloads on the host. GPUs that are \
         passed in through CDI are not lost.",
    )
}

pub(super) fn stub(host: &Host<'_>) -> Advice {
    let folder = host.stubs_folder(Library::Cuda).or(host.stubs_folder(Library::Nvml));
    let search = host.variable("LD_LIBRARY_PATH").unwrap_or_default();
    let advice = Advice::new("the toolkit's stub was loaded in place of the driver's library").say(format!(
        "Stubs are for linking only. Take {} off LD_LIBRARY_PATH, and out of the program's \
         run path and /etc/ld.so.conf.d.",
        word(folder, "the stubs folder")
    ));
    let (stubs, rest): (Vec<_>, Vec<_>) =
        search.split(':').partition(|folder| folder.trim_end_matches('/').ends_with("/stubs"));
    let rest = rest.join(":");
    match (stubs.is_empty(), rest.is_empty()) {
        (true, _) => advice,
        (false, true) => advice.paste("unset LD_LIBRARY_PATH"),
        (false, false) => {
            advice.paste(format!("export LD_LIBRARY_PATH={}", word(Some(&rest), "THE_OTHER_FOLDERS")))
        }
    }
    .say_if(!host.has_kernel_driver(), "No NVIDIA GPU or real driver is in sight either.")
}

pub(super) fn hidden(host: &Host<'_>) -> Advice {
    Advice::new("CUDA_VISIBLE_DEVICES hides every GPU")
        .say(format!("Set it to an index below {} or to a GPU's UUID, or remove it:", host.gpus.len()))
        .paste("unset CUDA_VISIBLE_DEVICES")
        .say_if(
            host.in_slurm_job(),
            "Slurm sets it to the GPUs of the job, so first see that the job asks for one, as \
             with --gpus=1.",
        )
}

pub(super) fn fabric() -> Advice {
    Advice::new("the NVSwitch fabric is not set up, so CUDA will not start")
        .say("On the host, start the fabric manager, whose version must be the driver's:")
        .paste("sudo systemctl enable --now nvidia-fabricmanager")
}

pub(super) fn lost() -> Advice {
    Advice::new("a GPU has fallen off the bus, or needs a reset")
        .say("Drain the node and reboot it. The kernel's log names the fault:")
        .paste(FAULT_LOG)
}

impl Advice {
    /// How a job or a container gets a GPU. On a bare host there is nothing to add.
    fn give_gpus(self, host: &Host<'_>) -> Self {
        let advice = match host.in_slurm_job() {
            true => self.say("Ask Slurm for a GPU:").paste("srun --gpus=1 PROGRAM"),
            false => self,
        };
        let lines = match host.container {
            Some(Container::Kubernetes) => "resources:\n  limits:\n    nvidia.com/gpu: 1",
            Some(Container::Docker) => "docker run --gpus all IMAGE",
            Some(Container::Podman) => "podman run --device nvidia.com/gpu=all IMAGE",
            Some(Container::Apptainer) => "apptainer exec --nv IMAGE PROGRAM",
            None => return advice,
        };
        advice.say("Pass a GPU into the container:").paste(lines)
    }
}
