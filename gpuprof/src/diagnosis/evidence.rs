//! The lines that back a finding: what failed, then the facts that the rules weighed.

use super::host::Host;
use super::rules::access::Privilege;
use super::rules::{Case, warnings};
use super::snapshot::{Attempt, Trouble, known};
use super::{Cause, Kind, Library, status};

/// The most lines that one list of facts gives.
const MOST: usize = 40;
const MOST_PIDS: usize = 3;

pub(super) fn of(host: &Host<'_>, case: &Case<'_>) -> Vec<String> {
    use Cause::*;
    use Library::{Cuda, Cupti, Dcgm, Nvml};

    let cause = case.verdict.cause;
    let mut lines = Lines { host, lines: Vec::new() };
    // With no driver, every attempt tells the same story.
    for attempt in case.attempts.iter().take(if cause == NoDriver { 1 } else { MOST }) {
        lines.add(Some(outcome(attempt)));
        // Nor does it matter then where the libraries above it were sought.
        if cause != NoDriver || matches!(attempt.library, Cuda | Nvml) {
            let prefix = if attempt.trouble == Some(Trouble::NotLoaded) { "tried " } else { "" };
            lines.add(attempt.details.iter().map(|detail| format!("{prefix}{detail}")));
        }
    }
    match cause {
        AdminOnly
        | CapabilityNotGranted
        | CapabilityNotEffective
        | UserNamespace
        | ModuleOptionNotLoaded
        | CapabilityNodeUnreadable => lines.access(case),
        MigNeedsRoot => lines.add(host.uid.map(|uid| format!("this process has uid {uid}"))).gpus(),
        WslCountersDisabled | WslUnsupported => lines.file(known::KERNEL).gpus(),
        DeviceNodeDenied | DeviceCgroupLost | HostEngineSocketDenied => lines.nodes(),
        HostEngineHoldsCounters | ProfilerHoldsCounters | CountersHeldElsewhere | GpmBusy => {
            lines.others().gpus()
        }
        SecondSubscriber => lines.variables(&["CUDA_INJECTION64_PATH"]),
        MpsUnsupported => lines.variables(&["CUDA_MPS_PIPE_DIRECTORY"]).others(),
        GpmDenied | GpuLacksGpm | DriverTooOld => lines.driver().gpus(),
        GpuLacksDcp
        | GpuLacksCounters
        | VirtualGpu
        | ConfidentialComputing
        | MiningGpu
        | MigUnsupported
        | SliUnsupported
        | MixedGpuModels
        | SeveralPasses
        | GpuExclusive
        | GpuLost
        | FabricNotReady => lines.gpus(),
        NoDriver | DriverLibraryMismatch | DriverLibraryMissing => lines.driver().libraries(&[Cuda, Nvml]),
        ComputeNotMounted => lines.libraries(&[Cuda, Nvml]).variables(&["NVIDIA_DRIVER_CAPABILITIES"]),
        StubDriverLibrary => lines.libraries(&[Cuda, Nvml]).variables(&["LD_LIBRARY_PATH"]),
        NoGpu => lines.driver().gpus().nodes().variables(&["NVIDIA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE"]),
        GpusHidden => lines.variables(&["CUDA_VISIBLE_DEVICES"]).gpus(),
        CuptiNotFound | CuptiNewerThanDriver | CuptiTooOld | NvperfMissing => {
            lines.libraries(&[Cupti, Cuda]).variables(&["GPUPROF_CUPTI_LIB"])
        }
        DcgmNotFound | DcgmModuleMissing | DcgmVersionMismatch => {
            lines.libraries(&[Dcgm]).variables(&["GPUPROF_DCGM_LIB"])
        }
        HostEngineUnprivileged
        | NoHostEngine
        | HostEngineFrozen
        | HostEngineFull
        | HostEnginePaused
        | FieldsBlank => lines.others().variables(&["GPUPROF_DCGM_HOST"]),
        GpusNotAllocated => lines.variables(&["NVIDIA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE"]).uuids(),
        PtraceRestricted => lines.file(known::PTRACE_SCOPE).variables(warnings::RANKS).efa(),
        InProcessConflict | ForkedChild | OutOfTime => &mut lines,
        LibraryCrashed | NoAnswer | Unknown => {
            let libraries: Vec<_> = case.attempts.iter().map(|attempt| attempt.library).collect();
            lines.libraries(&libraries).driver().gpus();
            if case.kind == Kind::Permission { lines.access(case) } else { &mut lines }
        }
    };
    lines.lines
}

fn outcome(attempt: &Attempt) -> String {
    let Attempt { what, library, .. } = attempt;
    let call = attempt.call.clone().unwrap_or_else(|| library.to_string());
    let ending = match (attempt.status(), attempt.trouble) {
        (Some(code), _) => match status::name(*library, code) {
            Some(name) => format!("{call} returned {name} ({code})"),
            None => format!("{call} returned status {code}"),
        },
        (None, Some(Trouble::NotLoaded)) => format!("the {library} library could not be loaded"),
        (None, Some(Trouble::MissingSymbol)) => format!("the {library} library has no function {call}"),
        (None, Some(Trouble::InProcess | Trouble::Forked)) => "gpuprof refused to start it".into(),
        (None, Some(Trouble::Crashed)) => format!("the probe crashed while using {library}"),
        (None, Some(Trouble::NoAnswer)) => format!("{library} did not answer in time"),
        (None, Some(Trouble::CutOff)) => format!("{library} was still at work when the time was up"),
        (None, Some(Trouble::NotStarted)) => "the probe could not be started".into(),
        (None, Some(Trouble::Blank)) => "no field had a value".into(),
        (None, Some(Trouble::Other)) => "it did not finish".into(),
        (None, None) => format!("the {library} library could not be loaded, or lacks the call"),
    };
    match &attempt.address {
        Some(address) => format!("{what} at {address}: {ending}"),
        None => format!("{what}: {ending}"),
    }
}

struct Lines<'a> {
    host: &'a Host<'a>,
    lines: Vec<String>,
}

impl Lines<'_> {
    fn add(&mut self, lines: impl IntoIterator<Item = String>) -> &mut Self {
        let mut lines = lines.into_iter();
        for line in lines.by_ref().take(MOST) {
            if !self.lines.contains(&line) {
                self.lines.push(line);
            }
        }
        self.lines.extend(lines.next().map(|_| format!("and {} more", lines.count() + 1)));
        self
    }

    fn file(&mut self, path: &str) -> &mut Self {
        self.add(self.host.snapshot.files.get(path).map(|text| format!("{path} is {}", text.trim())))
    }

    fn variables(&mut self, names: &[&str]) -> &mut Self {
        let host = self.host;
        self.add(names.iter().filter_map(|name| Some(format!("{name}=\"{}\"", host.variable(name)?))))
    }

    fn driver(&mut self) -> &mut Self {
        let missing = !self.host.has_kernel_driver() && !self.host.snapshot.files.is_empty();
        self.add(self.host.kernel_driver.map(|version| format!("the kernel module is driver {version}")))
            .add(missing.then(|| format!("there is no {} and no {}", known::DRIVER, known::CONTROL_NODE)))
    }

    fn libraries(&mut self, libraries: &[Library]) -> &mut Self {
        let host = self.host;
        self.add(libraries.iter().filter_map(|&library| {
            if host.lacks(library) {
                return Some(format!("no {library} library was found"));
            }
            let version = match library {
                Library::Cuda => host.cuda_release().map(|release| release.to_string()),
                Library::Cupti => host.cupti_release().map(|release| release.to_string()),
                _ => host.version(library),
            };
            let version = version.map(|version| format!(" {version}")).unwrap_or_default();
            Some(format!("{library}{version} is {}", host.path(library)?))
        }))
    }

    fn gpus(&mut self) -> &mut Self {
        let (models, none) = (self.host.snapshot.gpu_models(), self.host.sees_no_gpu());
        self.add(models.into_iter().map(|model| format!("NVML sees {model}")))
            .add(none.then(|| "NVML sees no GPU".into()))
    }

    fn uuids(&mut self) -> &mut Self {
        self.add(self.host.gpus.iter().filter_map(|gpu| Some(format!("NVML sees {}", gpu.uuid.as_ref()?))))
    }

    fn efa(&mut self) -> &mut Self {
        self.add(warnings::efa_device(self.host).map(|path| format!("{path} is that of an EFA device")))
    }

    fn nodes(&mut self) -> &mut Self {
        let closed = self.host.snapshot.opens.iter().filter(|(_, outcome)| *outcome != "ok");
        self.add(closed.map(|(node, outcome)| format!("opening {node} gives {outcome}")))
    }

    fn others(&mut self) -> &mut Self {
        let host = self.host;
        let names = [known::PROFILERS, known::ENGINES, known::MPS].concat();
        let running = names.iter().filter_map(|&name| {
            let processes: Vec<_> = host.running(&[name]).collect();
            let name = &processes.first()?.name;
            let pids = processes.iter().filter_map(|process| Some(process.pid?.to_string()));
            let pids = pids.take(MOST_PIDS).collect::<Vec<_>>().join(", ");
            Some(match processes.len() {
                _ if pids.is_empty() => format!("{name} runs"),
                ..=MOST_PIDS => format!("{name} runs as pid {pids}"),
                count => format!("{name} runs {count} times, as pid {pids} and others"),
            })
        });
        self.add(running)
            .add(host.snapshot.host_engine.iter().map(|at| format!("a host engine listens at {at}")))
    }

    fn access(&mut self, case: &Case<'_>) -> &mut Self {
        let host = self.host;
        let setting = match host.restricted {
            Some(true) => format!("RmProfilingAdminOnly is 1 in {}", known::PARAMS),
            Some(false) => format!("RmProfilingAdminOnly is not 1 in {}", known::PARAMS),
            None => format!("{} does not give RmProfilingAdminOnly, whose default is 1", known::PARAMS),
        };
        let needed = Privilege::least(host, &case.attempts);
        let holds = |set: u64, name: &str| {
            let verb = if needed.is_met_by(set) { "grants" } else { "lacks" };
            format!("the {name} set, {set:016x}, {verb} CAP_{}", needed.name())
        };
        let node = host.capability_node.as_ref();
        self.add(Some(setting))
            .add(host.option_file.map(|path| format!("{path} sets {} to 0", known::MODULE_OPTION)))
            .add(host.effective.map(|set| holds(set, "effective")))
            .add(host.bounding.filter(|_| host.container.is_some()).map(|set| holds(set, "bounding")))
            .add(host.user_namespace.then(|| format!("{} is not the identity", known::UID_MAP)))
            .add(node.and_then(|node| Some(format!("opening {node} gives {}", host.opening(node)?))))
            .add(host.container.map(|container| format!("this process runs under {container:?}")))
            .add(host.kernel_driver.map(|version| format!("the kernel module is driver {version}")))
    }
}
