//! What is left to do where the GPU or the platform cannot profile.

use super::Advice;
use crate::diagnosis::host::{Host, VOLTA};

pub(super) fn dcp(host: &Host<'_>) -> Advice {
    let lacking = host.gpus.iter().filter(|gpu| gpu.lacks_dcp()).count();
    let advice = match lacking {
        0 => Advice::new("this release of DCGM has no DCP fields for this GPU")
            .say("If it is a data-centre GPU that is newer than the engine, upgrade DCGM."),
        _ => Advice::new("DCGM has no DCP fields for a GeForce, or for a GPU older than Volta"),
    };
    let advice = match host.gpus.is_empty() || host.gpus.iter().any(|gpu| !gpu.is_before(VOLTA)) {
        true => advice
            .say("CUPTI counters measure the same for each kernel:")
            .paste("gpuprof run --metrics sm__throughput.avg.pct_of_peak_sustained_elapsed -- PROGRAM"),
        false => advice,
    };
    advice
        .say_if((1..host.gpus.len()).contains(&lacking), "Or watch only the GPUs that have them.")
        .say("Tracing works on this GPU, as do DCGM's other fields, such as 203 for utilisation.")
}

pub(super) fn gpm(host: &Host<'_>) -> Advice {
    let summary = match host.all_have_gpm() {
        true => "NVML does not give these fields on this GPU and driver",
        false => "NVML gives DCP fields only from Hopper on",
    };
    Advice::new(summary)
        .say("Read them through DCGM: leave the route unforced, and run a host engine:")
        .paste("sudo systemctl start nvidia-dcgm")
}

pub(super) fn counters() -> Advice {
    Advice::new("counters need a GPU from Volta on")
        .say("Use a newer GPU for counters. Tracing and callbacks work on this one.")
}

pub(super) fn virtual_gpu() -> Advice {
    Advice::new("this is a virtual GPU whose hypervisor does not allow profiling").say(
        "Ask the hypervisor's administrator to set the vGPU plugin parameter \
         enable_profiling=1 for this machine, or to pass a whole GPU through.",
    )
}

pub(super) fn confidential() -> Advice {
    Advice::new("confidential computing is on, and blocks profiling")
        .say(
            "The host's administrator can put the GPU in devtools mode, which allows profiling \
             and gives up the protection. To see the mode:",
        )
        .paste("nvidia-smi conf-compute -q")
}

pub(super) fn mining() -> Advice {
    Advice::new("this is a CMP mining card, which cannot be profiled")
        .say("No setting changes that. Use another GPU.")
}

pub(super) fn mig() -> Advice {
    Advice::new("CUPTI cannot do this on this MIG instance").say(
        "Use a whole GPU, or a compute instance that has its GPU instance to itself. DCP \
         fields work for every instance.",
    )
}

pub(super) fn mps() -> Advice {
    Advice::new("counters cannot be collected under MPS")
        .say("Use a GPU that MPS does not serve, or stop MPS once its other clients have finished:")
        .paste("echo quit | nvidia-cuda-mps-control")
}

pub(super) fn sli() -> Advice {
    Advice::new("CUPTI cannot do this with SLI on")
        .say("Turn SLI off in the display's configuration, and restart the display server.")
}

pub(super) fn wsl() -> Advice {
    Advice::new("CUPTI cannot do this under WSL2 with this GPU and driver")
        .say("Update the Windows driver and WSL2, or profile on Linux itself. On Windows:")
        .paste("wsl --update")
}

pub(super) fn mixed_models() -> Advice {
    Advice::new("DCGM cannot profile GPUs of different models in one group")
        .say("Start one watch for each model.")
}

pub(super) fn several_passes() -> Advice {
    Advice::new("this GPU cannot sample these DCP fields together")
        .say(
            "Watch fewer at once, and mind that other clients of the engine count too. This lists \
             the sets that go together:",
        )
        .paste("dcgmi profile --list")
}
