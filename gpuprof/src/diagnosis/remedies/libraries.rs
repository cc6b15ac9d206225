//! Remedies for a CUPTI or a DCGM that is missing, does not fit, or does not answer.

use super::Advice;
use crate::diagnosis::Library;
use crate::diagnosis::host::{Container, Host, Release, TURING, parse};
use crate::diagnosis::rules::Case;
use crate::diagnosis::snapshot::What;

pub(super) fn cupti_missing(host: &Host<'_>, case: &Case<'_>) -> Advice {
    Advice::new("no usable CUPTI library was found").install_cupti(host, case)
}

pub(super) fn cupti_newer(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let (cupti, driver) = (host.cupti_major().unwrap_or_default(), host.driver_major().unwrap_or_default());
    Advice::new(format!("CUPTI is for CUDA {cupti}, and the driver runs only CUDA {driver}"))
        .install_cupti(host, case)
}

pub(super) fn cupti_older(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let for_gpus = host.cupti_for_gpus();
    let (needs, release) = match case.attempts.iter().all(|attempt| attempt.what == What::Trace) {
        _ if for_gpus > Release::COUNTERS => ("This GPU needs", for_gpus),
        true => ("Tracing needs", Release::OLDEST),
        false => ("Counters need", Release::COUNTERS),
    };
    Advice::new("this CUPTI library is too old")
        .say(format!("{needs} CUPTI {release} or later."))
        .install_cupti(host, case)
        .say("A copy that the process has already loaded, such as PyTorch's, is used before any other.")
}

pub(super) fn nvperf(host: &Host<'_>, case: &Case<'_>) -> Advice {
    Advice::new("libnvperf_host.so and libnvperf_target.so, which counters need, are not beside libcupti")
        .install_cupti(host, case)
}

pub(super) fn dcgm_missing(host: &Host<'_>) -> Advice {
    let advice = Advice::new("no usable DCGM library was found").override_is_set(host, "GPUPROF_DCGM_LIB");
    let major = host.driver_major().unwrap_or(12).clamp(11, 13);
    advice
        .say(
            "Install DCGM from NVIDIA's CUDA repository, with apt-get or dnf, or name a libdcgm \
             in GPUPROF_DCGM_LIB:",
        )
        .paste(format!("sudo apt-get install --install-recommends datacenter-gpu-manager-4-cuda{major}"))
        .say_if(
            host.all_have_gpm(),
            "On this GPU, DCP fields need no DCGM: NVML gives them, unless another route is forced.",
        )
        .say_if(
            !host.gpus.is_empty() && host.gpus.iter().all(|gpu| gpu.lacks_dcp()),
            "That gives fields such as power and memory. DCGM has no DCP fields for this GPU, so \
             use CUPTI counters for those.",
        )
}

fn dcgm_major(host: &Host<'_>) -> Option<u32> {
    parse::numbers(&host.version(Library::Dcgm)?).first().copied()
}

pub(super) fn dcgm_module(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let place =
        if case.tried(What::WatchStandalone) { " where the host engine runs, and restart that" } else { "" };
    Advice::new("DCGM's profiling module is not installed")
        .say(format!("The module is closed source, and has a package of its own. Install it{place}:"))
        .paste("sudo apt-get install datacenter-gpu-manager-4-proprietary")
        .say_if(
            dcgm_major(host) == Some(3),
            "DCGM 3 has it in NVIDIA's package datacenter-gpu-manager, but not in a wheel's copy \
             or a build from source.",
        )
}

pub(super) fn dcgm_mismatch(host: &Host<'_>, address: &str) -> Advice {
    let advice = Advice::new("libdcgm and the host engine differ in major version");
    let (ours, theirs, package) = match dcgm_major(host) {
        Some(3) => (3, 4, "datacenter-gpu-manager-4-core"),
        Some(4) => (4, 3, "datacenter-gpu-manager"),
        _ => {
            return advice.say(format!(
                "Install the DCGM of the engine at {address}, or name its libdcgm in GPUPROF_DCGM_LIB."
            ));
        }
    };
    advice
        .say(format!(
            "This client is DCGM {ours}, so the engine at {address} is likely DCGM {theirs}. \
             Bring both to one version, or use the engine's own library, from the package \
             {package}:"
        ))
        .paste(format!("export GPUPROF_DCGM_LIB=libdcgm.so.{theirs}"))
}

pub(super) fn no_engine(host: &Host<'_>, address: &str) -> Advice {
    let advice = Advice::new(format!("no DCGM host engine answers at {address}"));
    match host.container {
        Some(Container::Kubernetes) => advice
            .say("With dcgm.enabled, the GPU Operator runs one on each node:")
            .paste("export GPUPROF_DCGM_HOST=nvidia-dcgm.gpu-operator:5555"),
        _ => {
            advice.say("Start it, or correct the address:").paste("sudo systemctl start nvidia-dcgm").say_if(
                matches!(host.container, Some(Container::Docker | Container::Podman)),
                "A container's 127.0.0.1 is not the host's: share the host's network, or mount the \
                 engine's socket.",
            )
        }
    }
    .say("With no address given and GPUPROF_DCGM_HOST unset, a watch needs no host engine.")
}

pub(super) fn frozen_engine(host: &Host<'_>, address: &str) -> Advice {
    Advice::new(format!("the DCGM host engine at {address} does not reply"))
        .say(
            "It is stopped, overloaded or stuck in the driver, or another program has its port. \
             If this lasts, restart it:",
        )
        .restart_engine(host)
}

pub(super) fn full_engine() -> Advice {
    Advice::new("the DCGM engine has no room for another group")
        .say(
            "It has about 60 groups and 60 field groups for all of its clients. Run fewer \
             watches, or delete those that were left behind:",
        )
        .paste("dcgmi group --list\ndcgmi fieldgroup --list")
}

pub(super) fn paused_engine(host: &Host<'_>) -> Advice {
    Advice::new("the DCGM engine is paused")
        .say("A diagnostic or a GPU reset pauses it for a while. Wait for that to end, or restart it:")
        .restart_engine(host)
}

pub(super) fn blank_fields() -> Advice {
    Advice::new("a watch starts, but its DCP fields are blank")
        .say(
            "Most often the engine's profiling has been paused so that someone can collect \
             counters. Once they are done:",
        )
        .paste("dcgmi profile --resume")
}

impl Advice {
    fn restart_engine(self, host: &Host<'_>) -> Self {
        self.paste(match host.container {
            Some(Container::Kubernetes) => {
                "kubectl delete pod -n gpu-operator -l app=nvidia-dcgm --field-selector \
                 spec.nodeName=NODE"
            }
            _ => "sudo systemctl restart nvidia-dcgm",
        })
    }

    fn override_is_set(self, host: &Host<'_>, variable: &str) -> Self {
        self.say_if(
            host.variable(variable).is_some_and(|path| !path.is_empty()),
            format!("{variable} is set, so no other copy is tried. Correct it, or unset it."),
        )
    }

    /// The wheel that fits this driver and these GPUs.
    fn install_cupti(self, host: &Host<'_>, case: &Case<'_>) -> Self {
        let only = |what| case.attempts.iter().all(|attempt| attempt.what == what);
        // CUDA 13 dropped the GPUs before Turing.
        let old_gpu = host.gpus.iter().any(|gpu| gpu.is_before(TURING));
        let for_12 = match host.cupti_for_gpus() {
            release if release > Release::COUNTERS => format!("'nvidia-cuda-cupti-cu12>={release}'"),
            _ => "'nvidia-cuda-cupti-cu12>=12.6.80'".into(),
        };
        let (lead, wheel) = match host.driver_major() {
            Some(..=11) if !only(What::Trace) => {
                ("Upgrade the driver to 525 or later, then install CUPTI", for_12)
            }
            Some(..=11) => ("Install the CUPTI that fits this driver", "nvidia-cuda-cupti-cu11".into()),
            Some(12) => ("Install the CUPTI that fits this driver", for_12),
            _ if only(What::Catalog) => {
                ("Install a CUPTI that works without a GPU", "nvidia-cuda-cupti==13.1.115".into())
            }
            Some(_) if !old_gpu => {
                ("Install the CUPTI that fits this driver", "'nvidia-cuda-cupti>=13,<14'".into())
            }
            _ => ("Install CUPTI", for_12),
        };
        self.override_is_set(host, "GPUPROF_CUPTI_LIB")
            .say(format!("{lead}. gpuprof finds it where pip puts it:"))
            .paste(format!("pip install {wheel}"))
    }
}
