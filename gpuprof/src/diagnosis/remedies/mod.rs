//! The words for each cause: what is wrong, and what to do about it on this platform.
//!
//! A remedy is pasted into shells, so text from a snapshot enters one only through [`word`].

mod conflict;
mod driver;
mod libraries;
mod permission;
mod unsupported;
mod warnings;

use super::host::Host;
use super::rules::Case;
use super::text::word;
use super::{Cause, Kind};

#[derive(Debug)]
pub(super) struct Advice {
    pub summary: String,
    pub remedy: String,
}

impl Advice {
    fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), remedy: String::new() }
    }

    /// Adds a line of prose.
    fn say(mut self, line: impl AsRef<str>) -> Self {
        if !self.remedy.is_empty() {
            self.remedy.push('\n');
        }
        self.remedy.push_str(line.as_ref());
        self
    }

    fn say_if(self, applies: bool, line: impl AsRef<str>) -> Self {
        if applies { self.say(line) } else { self }
    }

    /// Adds lines to paste.
    fn paste(self, lines: impl AsRef<str>) -> Self {
        lines.as_ref().lines().fold(self, |advice, line| advice.say(format!("    {line}")))
    }
}

pub(super) fn advise(host: &Host<'_>, case: &Case<'_>) -> Advice {
    use Cause::*;

    let engine = case.attempts.first().and_then(|attempt| host.engine_of(attempt));
    let address = word(engine, "the address that was tried");
    match case.verdict.cause {
        AdminOnly => permission::admin_only(host, case),
        CapabilityNotGranted => permission::not_granted(host, case),
        CapabilityNotEffective => permission::not_effective(host, case),
        UserNamespace => permission::user_namespace(host, case),
        ModuleOptionNotLoaded => permission::option_not_loaded(host, case),
        CapabilityNodeUnreadable => permission::capability_node(host, case),
        HostEngineUnprivileged => permission::engine(host, address),
        HostEngineSocketDenied => permission::socket(host, word(engine, "SOCKET")),
        WslCountersDisabled => permission::wsl(host, case),
        DeviceNodeDenied => permission::device_node(host),
        MigNeedsRoot => permission::mig(),
        GpmDenied => permission::gpm(host),

        HostEngineHoldsCounters => conflict::engine(host, case),
        ProfilerHoldsCounters => conflict::profiler(host, case),
        CountersHeldElsewhere | GpmBusy => conflict::elsewhere(host, case),
        SecondSubscriber => conflict::subscriber(host, case),
        InProcessConflict => conflict::in_process(case),
        ForkedChild => conflict::forked(),
        GpuExclusive => conflict::exclusive(),

        GpuLacksDcp => unsupported::dcp(host),
        GpuLacksGpm => unsupported::gpm(host),
        GpuLacksCounters => unsupported::counters(),
        VirtualGpu => unsupported::virtual_gpu(),
        ConfidentialComputing => unsupported::confidential(),
        MiningGpu => unsupported::mining(),
        MigUnsupported => unsupported::mig(),
        MpsUnsupported => unsupported::mps(),
        SliUnsupported => unsupported::sli(),
        WslUnsupported => unsupported::wsl(),
        MixedGpuModels => unsupported::mixed_models(),
        SeveralPasses => unsupported::several_passes(),

        NoDriver => driver::missing(host),
        NoGpu => driver::no_gpu(host),
        DriverLibraryMismatch => driver::mismatch(host),
        DriverLibraryMissing | ComputeNotMounted => driver::library_missing(host, case),
        DriverTooOld => driver::too_old(),
        DeviceCgroupLost => driver::cgroup(host),
        StubDriverLibrary => driver::stub(host),
        GpusHidden => driver::hidden(host),
        FabricNotReady => driver::fabric(),
        GpuLost => driver::lost(),

        CuptiNotFound => libraries::cupti_missing(host, case),
        CuptiNewerThanDriver => libraries::cupti_newer(host, case),
        CuptiTooOld => libraries::cupti_older(host, case),
        NvperfMissing => libraries::nvperf(host, case),
        DcgmNotFound => libraries::dcgm_missing(host),
        DcgmModuleMissing => libraries::dcgm_module(host, case),
        DcgmVersionMismatch => libraries::dcgm_mismatch(host, address),
        NoHostEngine => libraries::no_engine(host, address),
        HostEngineFrozen => libraries::frozen_engine(host, address),
        HostEngineFull => libraries::full_engine(),
        HostEnginePaused => libraries::paused_engine(host),
        FieldsBlank => libraries::blank_fields(),

        GpusNotAllocated => warnings::unallocated_gpus(host),
        PtraceRestricted => warnings::ptrace(host),

        LibraryCrashed => Advice::new("one of NVIDIA's libraries crashed the probe")
            .say(
                "A program that loads the library would crash too. Reinstall it, or name another copy \
                 in GPUPROF_CUPTI_LIB or GPUPROF_DCGM_LIB.",
            )
            .report(),
        OutOfTime => Advice::new("the doctor's time was too short to tell whether this works").give_longer(),
        NoAnswer => Advice::new("the probe got no answer, so it is not known whether this works")
            .give_longer()
            .say("If that runs out too, look for a GPU fault:")
            .paste(FAULT_LOG),
        Unknown if case.kind == Kind::Permission => permission::unexplained(host, case).report(),
        Unknown if case.kind == Kind::Unsupported => {
            Advice::new("the library does not support this here, and the facts do not say why").report()
        }
        Unknown => Advice::new("a call failed, and the facts of this host do not say why").report(),
    }
}

const FAULT_LOG: &str = "sudo dmesg | grep -e Xid -e NVRM";

impl Advice {
    fn give_longer(self) -> Self {
        self.say(
            "A healthy driver can take seconds to start, on many GPUs or with persistence mode \
             off. Give it longer:",
        )
        .paste("gpuprof doctor --timeout 60")
    }

    fn report(self) -> Self {
        self.say("To ask an administrator or report a bug, save the facts:")
            .paste("gpuprof doctor --save snapshot.json")
    }
}
