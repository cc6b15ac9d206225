//! Remedies for a missing privilege: the narrowest first, then what works without it.

use super::Advice;
use crate::diagnosis::host::{Container, Host};
use crate::diagnosis::rules::Case;
use crate::diagnosis::rules::access::Privilege;
use crate::diagnosis::snapshot::{What, known};
use crate::diagnosis::text::word;

// The reboot that follows is left to the prose, so that nobody pastes one.
const REBUILD: &str = "sudo update-initramfs -u || sudo dracut --force";

fn denied(why: &str) -> Advice {
    Advice::new(format!("{why} (ERR_NVGPUCTRPERM)"))
}

/// A number from the snapshot, which is always safe to paste.
fn id(id: Option<u32>, placeholder: &str) -> String {
    id.map_or_else(|| placeholder.into(), |id| id.to_string())
}

pub(super) fn admin_only(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let advice = denied("the driver keeps the GPU's counters for administrators");
    let advice = match (host.container, Privilege::least(host, &case.attempts)) {
        _ if host.in_slurm_job() => {
            advice.say("A Slurm job cannot gain the privilege, so this is for the cluster's administrator.")
        }
        (Some(_), _) => advice
            .say(
                "Apptainer and Singularity give an ordinary user no capabilities. With sudo on the \
                 host, start the container as root:",
            )
            .paste("sudo apptainer exec --nv IMAGE PROGRAM"),
        (None, _) if host.uid == Some(0) => advice.dropped_by_root(host, case),
        (None, Privilege::Perfmon) => advice.say("Run as yourself, with CAP_PERFMON alone:").paste(format!(
            "sudo setpriv --reuid {} --regid {} --init-groups --inh-caps +perfmon --ambient-caps \
             +perfmon PROGRAM",
            id(host.uid, "UID"),
            id(host.gid, "GID")
        )),
        (None, Privilege::SysAdmin) => {
            advice.say("Run with CAP_SYS_ADMIN, as root has it:").paste("sudo PROGRAM")
        }
    };
    advice.open_to_all(host).still_works(host, case)
}

pub(super) fn not_granted(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let needed = Privilege::least(host, &case.attempts);
    let name = needed.name();
    // A capability that a runtime adds is effective for root only.
    let as_root = host.uid != Some(0);
    let user = if as_root { " --user 0" } else { "" };
    let advice =
        denied(&format!("the container was not granted CAP_{name}, which the driver wants for counters"));
    let advice = match host.container {
        Some(Container::Kubernetes) => advice.say("Add it to the container:").paste(format!(
            "securityContext:\n{}  capabilities:\n    add: [\"{name}\"]",
            if as_root { "  runAsUser: 0\n" } else { "" }
        )),
        Some(Container::Podman) => advice
            .say("Start the container with it:")
            .paste(format!("sudo podman run --device nvidia.com/gpu=all --cap-add {name}{user} IMAGE")),
        _ => advice
            .say("Start the container with it:")
            .paste(format!("docker run --gpus all --cap-add {name}{user} IMAGE")),
    };
    advice
        .say_if(
            needed == Privilege::SysAdmin,
            "SYS_ADMIN grants far more than profiling. On a hardened cluster it also makes the \
             runtime honour NVIDIA_VISIBLE_DEVICES again.",
        )
        .open_to_all(host)
        .still_works(host, case)
}

pub(super) fn not_effective(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let advice = denied("the container has the capability for counters, but this process does not");
    let lead = "A capability added to a container is effective for root only. Run as uid 0:";
    let advice = match host.container {
        _ if host.uid == Some(0) => advice.dropped_by_root(host, case),
        Some(Container::Kubernetes) => advice.say(lead).paste("securityContext:\n  runAsUser: 0"),
        Some(Container::Podman) => advice.say(lead).paste("sudo podman exec --user 0 CONTAINER PROGRAM"),
        _ => advice.say(lead).paste("docker exec --user 0 CONTAINER PROGRAM"),
    };
    advice.open_to_all(host).still_works(host, case)
}

pub(super) fn user_namespace(host: &Host<'_>, case: &Case<'_>) -> Advice {
    denied("this process is in a user namespace, where no capability counts for the driver")
        .say("Neither root nor an added capability helps inside a rootless container.")
        .open_to_all(host)
        .still_works(host, case)
}

pub(super) fn option_not_loaded(host: &Host<'_>, case: &Case<'_>) -> Advice {
    denied("the option that opens the counters is set, but the driver was loaded without it")
        .say(format!(
            "{} is right. The module loads early, from the initramfs, so rebuild that on the \
             host, then reboot:",
            word(host.option_file, "The file in /etc/modprobe.d")
        ))
        .paste(REBUILD)
        .still_works(host, case)
}

pub(super) fn capability_node(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let node = host.capability_node.as_deref().unwrap_or("NODE");
    denied("this user may not read the device node that grants the counters")
        .say("Let this user read it. That lasts until the node is made again, as at a reboot:")
        .paste(format!("sudo setfacl -m u:{}:r {node}", id(host.uid, "UID")))
        .say_if(host.opening(node) == Some("EPERM"), "The job's device cgroup must allow the node too.")
        .still_works(host, case)
}

pub(super) fn wsl(host: &Host<'_>, case: &Case<'_>) -> Advice {
    denied("Windows keeps the GPU's counters from WSL2, even from root")
        .say(
            "On Windows, open NVIDIA Control Panel as an administrator and turn on Desktop > \
             Enable Developer Settings. Under Developer > Manage GPU Performance Counters, allow \
             access to all users. Then restart WSL2 from Windows:",
        )
        .paste("wsl --shutdown")
        .still_works(host, case)
}

pub(super) fn unexplained(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let by_counters = case.attempts.iter().any(|attempt| attempt.what != What::WatchNvml);
    if !by_counters {
        return Advice::new("NVML refused, and the facts of this host do not say why");
    }
    let only_perfmon = host.effective.is_some_and(|set| !Privilege::SysAdmin.is_met_by(set));
    let advice = denied("the counters were refused, though nothing in sight should refuse them")
        .say("A sandbox such as gVisor, a hypervisor, SELinux or AppArmor can refuse them unseen.")
        .say_if(
            only_perfmon && host.restricted != Some(false),
            "Some of the driver's older interfaces take only CAP_SYS_ADMIN.",
        );
    // A sandbox hides the setting, and its capabilities never reach the driver.
    if host.restricted.is_none() { advice.open_to_all(host) } else { advice }.still_works(host, case)
}

pub(super) fn engine(host: &Host<'_>, address: &str) -> Advice {
    let advice = Advice::new("the DCGM host engine lacks the privilege for profiling").say(format!(
        "Restart the engine at {address} as root. This process's own privilege does not matter."
    ));
    match host.container {
        Some(Container::Kubernetes) => advice
            .say("In the engine's container:")
            .paste("securityContext:\n  runAsUser: 0\n  capabilities:\n    add: [\"SYS_ADMIN\"]"),
        _ => advice
            .paste("sudo systemctl restart nvidia-dcgm")
            .say("An engine in a container also needs the capability SYS_ADMIN."),
    }
}

pub(super) fn socket(host: &Host<'_>, address: &str) -> Advice {
    Advice::new("this user may not open the host engine's socket")
        .say("Let this user write to it, or set GPUPROF_DCGM_HOST to the engine's TCP address:")
        .paste(format!("sudo setfacl -m u:{}:rw {address}", id(host.uid, "UID")))
}

pub(super) fn device_node(host: &Host<'_>) -> Advice {
    let closed = host.device_nodes().find(|(_, outcome)| *outcome == "EACCES").map(|(node, _)| node);
    let advice = Advice::new("this user may not open the GPU's device nodes")
        .say("Find the node's group, often video:")
        .paste(format!("ls -l {}", word(closed, known::CONTROL_NODE)));
    match host.container {
        Some(Container::Docker) => advice
            .say("Add its number to the container:")
            .paste("docker run --gpus all --group-add GID IMAGE"),
        Some(Container::Podman) => advice
            .say("Join it on the host, and keep it in the container. SELinux can refuse the nodes too:")
            .paste(
                "podman run --device nvidia.com/gpu=all --group-add keep-groups --security-opt \
                 label=disable IMAGE",
            ),
        Some(Container::Kubernetes) => {
            advice.say("Add its number to the pod:").paste("securityContext:\n  supplementalGroups: [GID]")
        }
        _ => advice.say("Join that group, then log in again:").paste("sudo usermod -aG GROUP USER"),
    }
}

pub(super) fn mig() -> Advice {
    Advice::new("under MIG, DCGM starts an engine only for root")
        .say("A client of a host engine needs no privilege. Start one, or run this program as uid 0:")
        .paste("sudo systemctl start nvidia-dcgm")
}

pub(super) fn gpm(host: &Host<'_>) -> Advice {
    Advice::new("NVML refuses its GPM metrics, which are the DCP fields, to this process")
        .say_if(
            host.has_mig(),
            "Under MIG a process may sample only the instances that it was given. A container \
             that monitors all of them needs NVIDIA_MIG_MONITOR_DEVICES=all and the capability \
             SYS_ADMIN.",
        )
        .say(
            "A client of a privileged host engine needs no privilege. Start one, or name one in \
             GPUPROF_DCGM_HOST:",
        )
        .paste("sudo systemctl start nvidia-dcgm")
}

impl Advice {
    fn dropped_by_root(self, host: &Host<'_>, case: &Case<'_>) -> Self {
        self.say(format!(
            "The driver checks capabilities, never the uid, and this root process has given up \
             CAP_{}. Keep it in whatever starts the program, such as a unit's \
             CapabilityBoundingSet.",
            Privilege::least(host, &case.attempts).name()
        ))
    }

    /// The module option, by this platform's means.
    fn open_to_all(self, host: &Host<'_>) -> Self {
        let option = format!("{}=0", known::MODULE_OPTION);
        let patch = r#"{"spec":{"driver":{"kernelModuleConfig":{"name":"kernel-module-params"}}}}"#;
        let advice = match host.container {
            Some(Container::Kubernetes) => self
                .say(
                    "To open the counters to every pod on every node, set the GPU Operator's \
                     driver.kernelModuleConfig. This restarts the driver:",
                )
                .paste(format!(
                    "kubectl create configmap kernel-module-params -n gpu-operator \
                     --from-literal=nvidia.conf={option}"
                ))
                .paste(format!("kubectl patch clusterpolicy cluster-policy --type merge -p '{patch}'"))
                .say(
                    "Where the node's image brings the driver, run this on the node instead, then reboot it:",
                ),
            _ => self.say("To open the counters to every user, run this on the host, then reboot it:"),
        };
        advice
            .paste(format!("echo 'options nvidia {option}' | sudo tee /etc/modprobe.d/nvidia-profiling.conf"))
            .paste(REBUILD)
            .say_if(
                host.restricting_file.is_some(),
                format!(
                    "{} sets the option to 1. Take that out first, or it may override this.",
                    word(host.restricting_file, "A file in /etc/modprobe.d")
                ),
            )
    }

    fn still_works(self, host: &Host<'_>, case: &Case<'_>) -> Self {
        let engine =
            host.snapshot.host_engine.as_deref().filter(|_| !host.snapshot.failed(What::WatchStandalone));
        let dcp = match engine {
            _ if host.all_have_gpm() && !host.snapshot.failed(What::WatchNvml) => {
                "on this GPU, through NVML".into()
            }
            Some(_) => format!("through the host engine at {}", word(engine, "its address")),
            None if host.all_have_gpm() => "through a privileged host engine".into(),
            None => "through a privileged host engine, or through NVML from Hopper on".into(),
        };
        let advice = self.say_if(
            case.tried(What::WatchEmbedded) && host.has_mig() && host.uid != Some(0),
            "Under MIG an embedded engine also needs uid 0, whatever the driver allows.",
        );
        match case.tried(What::Trace) {
            true => advice.say(format!("DCP fields need no privilege {dcp}.")),
            false => advice.say(format!("Tracing needs no privilege. Nor do DCP fields {dcp}.")),
        }
    }
}
