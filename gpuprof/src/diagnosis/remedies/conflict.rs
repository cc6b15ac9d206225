//! Remedies for counters or a subscription that someone else holds.

use super::Advice;
use crate::diagnosis::host::{Container, Host};
use crate::diagnosis::rules::{Case, access};
use crate::diagnosis::snapshot::{What, known};
use crate::diagnosis::status::dcgm;
use crate::diagnosis::text::word;
use crate::diagnosis::{Cause, Holder};

/// The holder in full, for a summary.
fn described(case: &Case<'_>, otherwise: &str) -> String {
    case.verdict.holder.as_ref().map_or_else(|| otherwise.into(), Holder::to_string)
}

/// The holder's name, for a remedy.
fn named<'a>(case: &'a Case<'_>, otherwise: &'a str) -> &'a str {
    word(case.verdict.holder.as_ref().map(|holder| holder.name.as_str()), otherwise)
}

pub(super) fn engine(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let mut advice = Advice::new(format!("{} holds the GPU's counters", described(case, "a DCGM engine")));
    let listening = case.verdict.holder.as_ref().and_then(|holder| holder.address.as_deref());
    let address = word(listening, "ADDRESS");
    if case.tried(What::WatchEmbedded) {
        advice = match listening {
            Some(_) => advice.say(
                "Only one engine on a node can profile. Connect to that one rather than embed a second:",
            ),
            None => advice.say(format!(
                "Only one engine on a node can profile, and {} takes no connection at the usual \
                 address. Connect to it rather than embed a second. If it is an exporter with an \
                 engine inside, run nv-hostengine and point both at that:",
                named(case, "that one")
            )),
        }
        .paste(format!("export GPUPROF_DCGM_HOST={address}"));
    }
    if case.tried(What::WatchStandalone) {
        advice = advice.say(format!(
            "Only one engine on a node can profile. Stop {}, or make it a client of the engine \
             that you connect to.",
            named(case, "the other")
        ));
    }
    if case.attempts.iter().any(|attempt| !attempt.what.is_watch()) {
        let scheme = if address.starts_with('/') { "unix://" } else { "" };
        let at = listening.map(|_| format!(" --host {scheme}{address}")).unwrap_or_default();
        advice = advice
            .say(
                "Pause its profiling while you collect counters. Its DCP fields are blank for \
                 everyone until you resume:",
            )
            .paste(format!("dcgmi profile --pause{at}\nPROGRAM\ndcgmi profile --resume{at}"))
            .say("In a program, the guard gpuprof::watch::PauseDcgm does both.")
            .say_if(
                listening.is_none(),
                "An engine inside dcgm-exporter cannot be paused: stop the exporter, or take the \
                 DCGM_FI_PROF fields out of its list.",
            );
    }
    advice.caveats(host, case)
}

pub(super) fn profiler(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let advice =
        Advice::new(format!("{} holds the GPU's counters", described(case, "a profiler"))).say(format!(
            "One process at a time can use them. Wait for {} to finish, then try again.",
            named(case, "it")
        ));
    match case.verdict.holder.as_ref().and_then(|holder| holder.pid) {
        Some(pid) => advice.say("To see whose it is:").paste(format!("ps -o user,etime,comm -p {pid}")),
        None => advice,
    }
    .caveats(host, case)
}

pub(super) fn elsewhere(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let what = if case.verdict.cause == Cause::GpmBusy { "GPM metrics" } else { "counters" };
    let advice = Advice::new(format!("a process that is out of sight holds the GPU's {what}"))
        .say(
            "Look for a profiler or a DCGM engine on the host, where other containers' processes \
             show too:",
        )
        .paste("pgrep -l 'ncu|nsys|nv-hostengine|dcgm-exporter'");
    let advice = match host.container {
        Some(Container::Kubernetes) => advice
            .say("The GPU Operator runs dcgm-exporter on every node:")
            .paste("kubectl get pods --all-namespaces -o wide | grep dcgm"),
        _ => advice,
    };
    advice
        .say(
            "Any program that collects counters, or embeds DCGM, can be the holder as well. Wait \
             for it to finish.",
        )
        .say_if(
            case.tried(What::WatchEmbedded),
            "If it is a host engine, name it in GPUPROF_DCGM_HOST rather than embed a second.",
        )
        .say_if(
            case.tried(What::Counters),
            "If it is a host engine, dcgmi profile --pause or the guard gpuprof::watch::PauseDcgm \
             makes it let go.",
        )
        .caveats(host, case)
}

pub(super) fn subscriber(host: &Host<'_>, case: &Case<'_>) -> Advice {
    let advice =
        Advice::new(format!("{} already uses CUPTI in this process", described(case, "another tool"))).say(
            format!(
                "CUPTI serves one tool per process. Run without {}, or leave the profiling to it.",
                named(case, "the other one (nsys, ncu, compute-sanitizer, cuda-gdb or torch.profiler)")
            ),
        );
    match host.variable("CUDA_INJECTION64_PATH") {
        Some("") | None => advice,
        Some(_) => {
            advice.say("The driver loads it because of a variable:").paste("unset CUDA_INJECTION64_PATH")
        }
    }
}

pub(super) fn in_process(case: &Case<'_>) -> Advice {
    Advice::new(format!("this cannot start beside {}", described(case, "another use of gpuprof"))).say(
        "Counters run alone: not beside other counters, a trace or an embedded watch. Finish \
         or drop the first before you start the second. One whose end timed out lasts until \
         its kernels have ended.",
    )
}

pub(super) fn forked() -> Advice {
    Advice::new("this process was forked from one that had used gpuprof").say(
        "The threads of CUPTI and of a watch do not survive a fork. Profile in the parent, fork \
         before the first use, or have the child exec a program.",
    )
}

pub(super) fn exclusive() -> Advice {
    Advice::new("another process has the GPU to itself")
        .say("See the GPU's compute mode and its users, then wait for them or pick another GPU:")
        .paste("nvidia-smi -q -d COMPUTE,PIDS")
}

impl Advice {
    /// What else could give the same status, or would stop the next try.
    fn caveats(self, host: &Host<'_>, case: &Case<'_>) -> Self {
        let ambiguous =
            case.attempts.iter().any(|attempt| attempt.status() == Some(dcgm::PROFILING_LIBRARY_ERROR));
        let unprivileged =
            case.attempts.iter().any(|attempt| access::likely_refusal(host, attempt).is_some());
        self.say_if(
            unprivileged && host.restricted == Some(true),
            format!(
                "To take the counters itself, this process also needs privilege, or the module option {}.",
                known::MODULE_OPTION
            ),
        )
        .say_if(ambiguous, "A GPU fault gives this status too. The kernel's log then has an Xid line.")
    }
}
