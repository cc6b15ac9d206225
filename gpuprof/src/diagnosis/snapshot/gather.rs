//! Observes the host. Nothing here changes it, starts CUDA, or calls CUPTI or DCGM.

use std::ffi::CString;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use super::{Attempt, Gpu, Installed, Libraries, Process, Snapshot, Version, known};
use crate::device::{self, EngineAddress};
use crate::diagnosis::Library;
use crate::diagnosis::host::parse;
use crate::load;

/// How long a host engine may take to accept a connection.
const KNOCK: Duration = Duration::from_millis(250);

/// A group of facts. Each can block on something of its own, and so is gathered apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// Variables, files, device nodes and processes.
    Host,
    Engine,
    Libraries,
    Gpus,
}

pub(crate) const SOURCES: &[Source] = &[Source::Host, Source::Engine, Source::Libraries, Source::Gpus];

/// Threads that were given up on. Their source is left alone while they last, so failures cannot pile up more.
static STRANDED: Mutex<Vec<(Source, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// Facts on their way.
#[derive(Debug)]
pub(crate) struct Gathering(Vec<(Source, JoinHandle<()>, Receiver<Snapshot>)>);

impl Gathering {
    pub(crate) fn start(sources: &[Source]) -> Self {
        let mut stranded = STRANDED.lock().unwrap_or_else(PoisonError::into_inner);
        stranded.retain(|(_, thread)| !thread.is_finished());
        let free = sources.iter().filter(|&source| stranded.iter().all(|(stuck, _)| stuck != source));
        let start = |&source: &Source| {
            let (sender, receiver) = mpsc::channel();
            let thread = thread::Builder::new().name("gpuprof-facts".into());
            Some((source, thread.spawn(move || drop(sender.send(source.observe()))).ok()?, receiver))
        };
        Self(free.filter_map(start).collect())
    }

    /// Whatever has been observed by `deadline`.
    pub(crate) fn finish(self, deadline: Instant) -> Snapshot {
        let mut snapshot = Snapshot::empty();
        for (source, thread, facts) in self.0 {
            match facts.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(facts) => snapshot.absorb(facts),
                Err(_) => STRANDED.lock().unwrap_or_else(PoisonError::into_inner).push((source, thread)),
            }
        }
        // NVML may tell its version only once it has started, which the search for GPUs has done by now.
        if snapshot.gpus.as_ref().is_some_and(|gpus| !gpus.is_empty())
            && let Some(libraries) = &mut snapshot.libraries
            && let Some(nvml) = libraries.nvml.as_mut().filter(|nvml| nvml.version.is_none())
        {
            nvml.version = installed(Library::Nvml).and_then(|nvml| nvml.version);
        }
        snapshot
    }
}

impl Source {
    pub(crate) fn observe(self) -> Snapshot {
        let mut snapshot = Snapshot::empty();
        match self {
            Self::Host => {
                let value =
                    |name: &str| Some((name.into(), env::var_os(name)?.to_string_lossy().into_owned()));
                snapshot.env = known::VARIABLES.iter().copied().filter_map(value).collect();
                snapshot.read_files();
                snapshot.check_nodes();
                snapshot.processes = matching("/proc/[0-9]*").filter_map(|folder| process(&folder)).collect();
            }
            Self::Engine => snapshot.find_engine(),
            Self::Libraries => {
                let [cuda, cupti, nvml, dcgm] =
                    [Library::Cuda, Library::Cupti, Library::Nvml, Library::Dcgm].map(installed);
                snapshot.libraries = Some(Libraries { cuda, cupti, nvml, dcgm });
            }
            Self::Gpus => snapshot.gpus = Some(gpus()),
        }
        snapshot
    }
}

impl Snapshot {
    fn read_files(&mut self) {
        for path in [known::UID_MAP, known::KERNEL, known::PTRACE_SCOPE, known::PROFILER_DEVICE] {
            self.keep(path, |text| Some(text.into()));
        }
        for path in [known::DOCKER, known::PODMAN].into_iter().filter(|path| Path::new(path).exists()) {
            self.files.insert(path.into(), String::new());
        }
        let starting = |keys: &'static [&str]| move |line: &str| keys.iter().any(|key| line.starts_with(key));
        self.keep(known::STATUS, |text| lines(text, starting(&["Uid:", "Gid:", "CapEff:", "CapBnd:"])));
        self.keep(known::PARAMS, |text| lines(text, starting(&["RmProfiling", "DeviceFile"])));
        self.keep(known::MOUNTS, |text| lines(text, parse::is_driver_tmpfs));
        // What follows the version names whoever built the module.
        self.keep(known::DRIVER_VERSION, |text| {
            let version = parse::dotted_number(text).unwrap_or_default();
            Some(format!("{}{version}\n", text.split_once(version)?.0))
        });
        for path in matching(&format!("{}*.conf", known::MODPROBE)) {
            self.keep(&path, |text| {
                Some(format!("options nvidia {}={}\n", known::MODULE_OPTION, parse::module_option(text)?))
            });
        }
        for path in matching(&format!("{}*/device/uevent", known::INFINIBAND)) {
            self.keep(&path, |text| lines(text, starting(&["DRIVER="])));
        }
    }

    fn keep(&mut self, path: &str, what_matters: impl FnOnce(&str) -> Option<String>) {
        let text = fs::read(path).ok().and_then(|bytes| what_matters(&String::from_utf8_lossy(&bytes)));
        self.files.extend(text.map(|text| (path.to_owned(), text)));
    }

    fn check_nodes(&mut self) {
        let for_use = [known::CONTROL_NODE, "/dev/nvidia-uvm", "/dev/dxg"].map(String::from);
        let for_use = for_use.into_iter().chain(matching("/dev/nvidia[0-9]*"));
        let grant = self.files.get(known::PROFILER_DEVICE).and_then(|text| parse::capability_node(text));
        let nodes =
            for_use.map(|node| (node, libc::R_OK | libc::W_OK)).chain(grant.map(|node| (node, libc::R_OK)));
        for (node, mode) in nodes {
            self.opens.extend(would_open(&node, mode).map(|outcome| (node, outcome.into())));
        }
    }

    /// Records the attempts, and what only their addresses can tell.
    pub(crate) fn record(&mut self, attempts: Vec<Attempt>) {
        let sockets = attempts.iter().filter_map(|attempt| attempt.address.as_ref());
        for socket in sockets.filter(|address| address.contains('/')) {
            let closed = would_open(socket, libc::W_OK).filter(|&outcome| outcome != "ok");
            self.opens.extend(closed.map(|outcome| (socket.clone(), outcome.into())));
        }
        self.attempts.extend(attempts);
    }

    fn find_engine(&mut self) {
        let Some(configured) = EngineAddress::configured() else {
            self.host_engine = EngineAddress::running().map(|address| address.to_string());
            return;
        };
        self.host_engine = configured
            .ok()
            .filter(|address| address.answers(KNOCK).is_ok())
            .map(|address| address.to_string());
    }
}

/// Asks the kernel's permission checks, the device cgroup's among them. Opening a GPU's node would wake the GPU.
fn would_open(node: &str, mode: i32) -> Option<&'static str> {
    let node = CString::new(node).ok()?;
    // SAFETY: the path is a C string that outlives the call.
    if unsafe { libc::access(node.as_ptr(), mode) } == 0 {
        return Some("ok");
    }
    match io::Error::last_os_error().raw_os_error()? {
        libc::EACCES => Some("EACCES"),
        libc::EPERM => Some("EPERM"),
        _ => None,
    }
}

fn matching(pattern: &str) -> impl Iterator<Item = String> + use<> {
    glob::glob(pattern).into_iter().flatten().flatten().map(|path| path.to_string_lossy().into_owned())
}

fn lines(text: &str, matters: impl Fn(&str) -> bool) -> Option<String> {
    Some(text.split_inclusive('\n').filter(|line| matters(line)).collect())
        .filter(|kept: &String| !kept.is_empty())
}

fn process(folder: &str) -> Option<Process> {
    let name = fs::read_to_string(format!("{folder}/comm")).ok()?;
    let name = name.trim_end();
    if ![known::PROFILERS, known::ENGINES, known::MPS].iter().any(|names| names.contains(&name)) {
        return None;
    }
    let pid = folder.rsplit('/').next()?.parse().ok().filter(|&pid| pid != std::process::id())?;
    // A zombie holds nothing.
    let status = fs::read_to_string(format!("{folder}/status")).ok()?;
    (!parse::field(&status, "State")?.starts_with('Z')).then(|| Process { pid: Some(pid), name: name.into() })
}

pub(crate) fn installed(library: Library) -> Option<Installed> {
    let seen = load::seen(library)?;
    let folder = glob::Pattern::escape(&seen.path.parent()?.to_string_lossy());
    let beside = |pattern: &str| matching(&format!("{folder}/{pattern}")).next().is_some();
    Some(Installed {
        path: Some(seen.path.to_string_lossy().into_owned()),
        version: seen.version.map(|version| match version {
            load::Version::Number(number) => Version::Number(number),
            load::Version::Text(text) => Version::Text(text),
        }),
        profiling_module: (library == Library::Dcgm).then(|| beside("libdcgmmoduleprofiling.so.*")),
        nvperf: (library == Library::Cupti)
            .then(|| beside("libnvperf_host.so") && beside("libnvperf_target.so")),
    })
}

fn gpus() -> Vec<Gpu> {
    let describe = |gpu: device::Gpu| Gpu {
        uuid: gpu.uuid,
        name: gpu.name,
        compute_capability: gpu.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
        mig: gpu.mig,
    };
    device::gpus().unwrap_or_default().into_iter().map(describe).collect()
}
