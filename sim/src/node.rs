//! What a simulated node is made of, and the environment that puts a process on it.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{Cupti, build, replay};

/// Every setting of `node.h` is a variable with this prefix.
const PREFIX: &str = "GPUPROF_SIM_";
/// Names the folder of the node's libraries.
pub(crate) const LIBRARIES: &str = "GPUPROF_SIM_LIBRARIES";

/// Whether this process is on a simulated node.
pub fn simulated() -> bool {
    env::var_os(LIBRARIES).is_some()
}

/// The description of a simulated node.
#[derive(Clone, Debug)]
pub struct Node {
    name: &'static str,
    cupti: Cupti,
    chip: &'static str,
    variables: BTreeMap<String, OsString>,
    replay: Option<PathBuf>,
}

impl Node {
    /// One H100: DCP fields come from GPM and take no lock.
    pub fn h100() -> Self {
        Self { name: "h100", cupti: Cupti::V13_0, chip: "GH100", variables: BTreeMap::new(), replay: None }
    }

    /// One A100: DCP fields come from DCGM's profiling module, which takes the counters.
    pub fn a100() -> Self {
        Self { name: "a100", chip: "GA100", ..Self::h100() }
    }

    /// One A100 cut into seven MIG instances.
    pub fn a100_mig() -> Self {
        Self { name: "a100-mig", ..Self::a100() }.set("MIG", 7)
    }

    /// An A100 whose driver keeps the counters from this user.
    pub fn denied() -> Self {
        Self { name: "denied", ..Self::a100() }.set("DENIED", 1)
    }

    /// An A100 whose counters are held by a process that is out of sight.
    pub fn busy() -> Self {
        Self { name: "busy", ..Self::a100() }.set("BUSY", 1)
    }

    /// Plays this release of CUPTI, and a driver of the same release.
    pub fn cupti(self, cupti: Cupti) -> Self {
        Self { cupti, ..self }
    }

    /// Has this many GPUs.
    pub fn gpus(self, count: u32) -> Self {
        self.set("GPUS", count)
    }

    /// Delivers a trace that Kineto recorded (JSON, plain or gzipped) in place of the program's own records.
    ///
    /// It plays once, at its own pace, inside the first launch that is traced.
    pub fn replay(self, trace: impl Into<PathBuf>) -> Self {
        Self { replay: Some(trace.into()), ..self }
    }

    /// Makes the `nth` use of a C function, counted from 1, return `status`. 0 means every use.
    pub fn fail(self, call: &str, status: i32, nth: u32) -> Self {
        let earlier = self.variables.get(&format!("{PREFIX}FAIL")).cloned().unwrap_or_default();
        self.set("FAIL", format!("{}{call}:{status}:{nth},", earlier.display()))
    }

    /// Gives a value to the setting that the C side reads with `sim_setting(name, ..)`.
    pub fn set(self, name: &str, value: impl fmt::Display) -> Self {
        self.env(&format!("{PREFIX}{name}"), value.to_string())
    }

    /// Sets any other variable for the node's processes.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.insert(name.to_owned(), value.into());
        self
    }

    /// Builds the node's libraries if need be, and gives it counters of its own.
    pub fn start(&self) -> Result<Running> {
        let libraries = build::libraries(self.cupti)?;
        let folder = tempfile::Builder::new().prefix("gpuprof-node-").tempdir()?;
        let lock = folder.path().join("counters");
        fs::write(&lock, "")?;
        // A process that has become another user is still on this node.
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;
        fs::set_permissions(&lock, Permissions::from_mode(0o644))?;

        let mut search = vec![libraries.clone()];
        search.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));
        // A libdcgm named from outside is kept, so that the same tests can try other releases.
        let dcgm = env::var_os("GPUPROF_DCGM_LIB").unwrap_or_else(|| libraries.join("libdcgm.so.3").into());
        let mut variables = BTreeMap::from([
            ("LD_LIBRARY_PATH".to_owned(), env::join_paths(search)?),
            ("GPUPROF_CUPTI_LIB".to_owned(), libraries.join(self.cupti.soname()).into()),
            ("GPUPROF_DCGM_LIB".to_owned(), dcgm),
            (LIBRARIES.to_owned(), libraries.clone().into()),
            (format!("{PREFIX}CHIP"), self.chip.into()),
            (format!("{PREFIX}LOCK"), lock.into()),
        ]);
        if let Some(trace) = &self.replay {
            let recording =
                replay::convert(trace).with_context(|| format!("cannot replay {}", trace.display()))?;
            let path = folder.path().join("recording");
            fs::write(&path, recording)?;
            variables.insert(format!("{PREFIX}REPLAY"), path.into());
        }
        variables.extend(self.variables.clone());
        Ok(Running { libraries, variables, _folder: folder })
    }

    /// Whether any healthy machine with a GPU can stand in for this node.
    pub(crate) fn is_ordinary(&self) -> bool {
        self.variables.is_empty() && self.replay.is_none()
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, CUPTI {}", self.name, self.cupti)
    }
}

impl FromStr for Node {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let nodes = [Self::h100(), Self::a100(), Self::a100_mig(), Self::denied(), Self::busy()];
        let known = nodes.each_ref().map(|node| node.name).join(", ");
        let found = nodes.into_iter().find(|node| node.name.eq_ignore_ascii_case(text.trim()));
        found.with_context(|| format!("there is no node {text}; there are {known}"))
    }
}

/// A node that processes can run on. Keep it until they have ended.
#[derive(Debug)]
pub struct Running {
    libraries: PathBuf,
    variables: BTreeMap<String, OsString>,
    _folder: TempDir,
}

impl Running {
    /// A command that runs `program` on this node.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        self.apply(&mut command);
        command
    }

    /// Moves `command` to this node, from whichever this process is on.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(PREFIX)) {
            command.env_remove(name);
        }
        command.env_remove("CUDA_VISIBLE_DEVICES").envs(&self.variables)
    }

    /// The folder that holds the node's libraries.
    pub fn libraries(&self) -> &Path {
        &self.libraries
    }
}
