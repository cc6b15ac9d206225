//! The causes of failure, and their kinds.

use std::fmt;

use serde::{Serialize, Serializer};

/// The class of a [`Cause`]. Each but `Warning` is a variant of [`Error`](crate::Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// Privilege is missing.
    Permission,
    /// Someone else holds what was needed.
    Conflict,
    /// This GPU or platform cannot do it.
    Unsupported,
    /// A driver or library is missing, or does not fit.
    Setup,
    /// Any other failure.
    Other,
    /// Nothing is known to have failed, but something deserves a look.
    Warning,
}

impl Kind {
    pub(crate) fn exit_status(self) -> u8 {
        match self {
            Self::Warning => 0,
            Self::Permission => 3,
            Self::Conflict => 4,
            Self::Unsupported | Self::Setup | Self::Other => 1,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

macro_rules! causes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $kind:ident;)*) => {
        /// Why something failed. It prints as its heading in `docs/troubleshooting.md`, such as `admin-only`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])* $variant,)*
        }

        impl Cause {
            /// Every cause.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub(super) fn kind(self) -> Kind {
                match self {
                    $(Self::$variant => Kind::$kind,)*
                }
            }
        }
    };
}

causes! {
    /// The driver keeps the counters for administrators, and this process has no capability.
    AdminOnly = "admin-only", Permission;
    /// The container was started without the capability.
    CapabilityNotGranted = "capability-not-granted", Permission;
    /// The container has the capability, and this process does not.
    CapabilityNotEffective = "capability-not-effective", Permission;
    /// Capabilities held in a user namespace mean nothing to the driver.
    UserNamespace = "user-namespace", Permission;
    /// The option that opens the counters is configured, and not yet in force.
    ModuleOptionNotLoaded = "module-option-not-loaded", Permission;
    /// The device node that grants the counters cannot be read.
    CapabilityNodeUnreadable = "capability-node-unreadable", Permission;
    /// The DCGM host engine lacks privilege.
    HostEngineUnprivileged = "host-engine-unprivileged", Permission;
    /// The host engine's socket may not be opened.
    HostEngineSocketDenied = "host-engine-socket-denied", Permission;
    /// Windows keeps the counters from WSL2.
    WslCountersDisabled = "wsl-counters-disabled", Permission;
    /// The GPU's device nodes may not be opened.
    DeviceNodeDenied = "device-node-denied", Permission;
    /// Under MIG, DCGM starts an engine only for uid 0.
    MigNeedsRoot = "mig-needs-root", Permission;
    /// NVML refuses its GPM metrics to this process.
    GpmDenied = "gpm-denied", Permission;
    /// A DCGM engine holds the node's counters.
    HostEngineHoldsCounters = "host-engine-holds-counters", Conflict;
    /// Nsight Compute or Nsight Systems holds the node's counters.
    ProfilerHoldsCounters = "profiler-holds-counters", Conflict;
    /// The counters are busy, and their holder is out of sight.
    CountersHeldElsewhere = "counters-held-elsewhere", Conflict;
    /// NVML's GPM metrics are in use by a process that is out of sight.
    GpmBusy = "gpm-busy", Conflict;
    /// Another CUPTI tool is in this process.
    SecondSubscriber = "second-subscriber", Conflict;
    /// Another use of gpuprof in this process rules this one out.
    InProcessConflict = "in-process-conflict", Conflict;
    /// This process was forked from one that had profiled or watched.
    ForkedChild = "forked-child", Conflict;
    /// The GPU takes one process at a time, or none.
    GpuExclusive = "gpu-exclusive", Conflict;
    /// DCGM gives no DCP fields on this GPU.
    GpuLacksDcp = "gpu-lacks-dcp", Unsupported;
    /// NVML gives no GPM metrics on this GPU or driver.
    GpuLacksGpm = "gpu-lacks-gpm", Unsupported;
    /// The GPU is too old for CUPTI's Range Profiler.
    GpuLacksCounters = "gpu-lacks-counters", Unsupported;
    /// The hypervisor does not let this vGPU be profiled.
    VirtualGpu = "virtual-gpu", Unsupported;
    /// Confidential computing is on.
    ConfidentialComputing = "confidential-computing", Unsupported;
    /// The GPU is a mining card.
    MiningGpu = "mining-gpu", Unsupported;
    /// CUPTI cannot do this on a MIG instance.
    MigUnsupported = "mig-unsupported", Unsupported;
    /// Counters cannot be collected under MPS.
    MpsUnsupported = "mps-unsupported", Unsupported;
    /// CUPTI cannot do this with SLI on.
    SliUnsupported = "sli-unsupported", Unsupported;
    /// CUPTI cannot do this on this GPU or driver under WSL2.
    WslUnsupported = "wsl-unsupported", Unsupported;
    /// One DCGM group holds GPUs of different models.
    MixedGpuModels = "mixed-gpu-models", Unsupported;
    /// The DCP fields cannot be sampled together.
    SeveralPasses = "several-passes", Unsupported;
    /// There is no NVIDIA driver in sight.
    NoDriver = "no-driver", Setup;
    /// There is a driver, and this process was given no GPU.
    NoGpu = "no-gpu", Setup;
    /// The driver's libraries and its kernel module are of different releases.
    DriverLibraryMismatch = "driver-library-mismatch", Setup;
    /// Only one of libcuda and NVML is installed.
    DriverLibraryMissing = "driver-library-missing", Setup;
    /// The driver is too old for the library above it.
    DriverTooOld = "driver-too-old", Setup;
    /// The container was given NVML and not libcuda.
    ComputeNotMounted = "compute-not-mounted", Setup;
    /// The device cgroup blocks the driver.
    DeviceCgroupLost = "device-cgroup-lost", Setup;
    /// The toolkit's stub was loaded in place of the driver's library.
    StubDriverLibrary = "stub-driver-library", Setup;
    /// `CUDA_VISIBLE_DEVICES` hides every GPU.
    GpusHidden = "gpus-hidden", Setup;
    /// The NVSwitch fabric has not been set up.
    FabricNotReady = "fabric-not-ready", Setup;
    /// A GPU has fallen off the bus, or needs a reset.
    GpuLost = "gpu-lost", Setup;
    /// No libcupti could be loaded.
    CuptiNotFound = "cupti-not-found", Setup;
    /// libcupti is of a later CUDA major version than the driver.
    CuptiNewerThanDriver = "cupti-newer-than-driver", Setup;
    /// libcupti is too old for counters, or for this GPU.
    CuptiTooOld = "cupti-too-old", Setup;
    /// The libraries that libcupti needs for counters are not beside it.
    NvperfMissing = "nvperf-missing", Setup;
    /// No libdcgm could be loaded.
    DcgmNotFound = "dcgm-not-found", Setup;
    /// DCGM's profiling module is not installed.
    DcgmModuleMissing = "dcgm-module-missing", Setup;
    /// libdcgm and the host engine differ in major version.
    DcgmVersionMismatch = "dcgm-version-mismatch", Setup;
    /// No DCGM host engine answers at the address.
    NoHostEngine = "no-host-engine", Setup;
    /// The host engine takes connections and does not reply.
    HostEngineFrozen = "host-engine-frozen", Other;
    /// The DCGM engine has no group or field group left.
    HostEngineFull = "host-engine-full", Other;
    /// The DCGM engine has been paused.
    HostEnginePaused = "host-engine-paused", Other;
    /// The doctor's watch started, and every value was blank.
    FieldsBlank = "fields-blank", Other;
    /// One of the doctor's probes crashed.
    LibraryCrashed = "library-crashed", Other;
    /// One of the doctor's probes hung, or took longer than a healthy driver should.
    NoAnswer = "no-answer", Other;
    /// One of the doctor's probes was given less time than a healthy driver can need.
    OutOfTime = "out-of-time", Warning;
    /// The job sees GPUs that it was not given.
    GpusNotAllocated = "gpus-not-allocated", Warning;
    /// Yama's `ptrace_scope` slows transfers between ranks.
    PtraceRestricted = "ptrace-restricted", Warning;
    /// The facts fit no known cause. The diagnosis takes its kind from the status.
    Unknown = "unknown", Other;
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
