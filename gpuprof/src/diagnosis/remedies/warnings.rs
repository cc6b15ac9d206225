//! Remedies for what the doctor warns of.

use super::Advice;
use crate::diagnosis::host::{Container, Host};
use crate::diagnosis::rules::warnings::{self, Leak};

pub(super) fn unallocated_gpus(host: &Host<'_>) -> Advice {
    let advice = Advice::new("this job sees GPUs that were not allocated to it");
    let advice = match warnings::unallocated_gpus(host) {
        Some((_, Leak::BeyondGrant)) => advice
            .say("Slurm is not confining devices. Its administrator can set this in cgroup.conf:")
            .paste("ConstrainDevices=yes"),
        Some((_, Leak::PodSeesAll)) => advice.say(
            "CUDA images set NVIDIA_VISIBLE_DEVICES=all, which gives every GPU to a pod that \
             asked for none. Monitoring pods do this on purpose. Any other should ask for \
             nvidia.com/gpu.",
        ),
        _ if host.container == Some(Container::Kubernetes) => advice.say(
            "A privileged container sees every GPU. Drop privileged: true, and add only the \
             capability that it needs.",
        ),
        _ => advice.say(
            "A privileged container sees every GPU. Drop --privileged, and add only the \
             capability that it needs.",
        ),
    };
    advice.say("For a job that needs no GPU, set:").paste("NVIDIA_VISIBLE_DEVICES=void")
}

pub(super) fn ptrace(host: &Host<'_>) -> Advice {
    Advice::new(
        "ptrace_scope keeps ranks from reading each other's memory, which slows transfers \
         between them",
    )
    .say(
        "It does not block gpuprof. Where one user's processes may inspect each other, on the \
         host:",
    )
    .paste("echo kernel.yama.ptrace_scope=0 | sudo tee /etc/sysctl.d/99-ptrace.conf\nsudo sysctl --system")
    .say_if(warnings::ptrace_scope(host) == Some(3), "A scope of 3 can be lowered only by a reboot.")
}
