//! A standalone DCGM host engine for tests: NVIDIA's real libdcgm, in a process of its own on the caller's node.
//!
//! ```no_run
//! use sim::{Test, engine::{self, Engine}};
//!
//! fn main() -> std::process::ExitCode {
//!     let test = || -> anyhow::Result<()> {
//!         let mut engine = Engine::on_tcp()?;
//!         println!("{}", engine.address());
//!         engine.restart()
//!     };
//!     sim::main([engine::role(), Test::new("restarts", test)])
//! }
//! ```

use std::ffi::{CString, c_char, c_int, c_uint};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use tempfile::TempDir;

use crate::{Holder, Test, node, wheels};

const ROLE: &str = "host-engine";

/// The role that an [`Engine`] runs. A binary that starts one passes it to [`main`](crate::main).
pub fn role() -> Test {
    Test::role(ROLE, serve)
}

/// The libdcgm under test: the one that `GPUPROF_DCGM_LIB` names, else the pinned wheel's.
pub fn library() -> Result<PathBuf> {
    env::var_os("GPUPROF_DCGM_LIB").map_or_else(wheels::dcgm, |path| Ok(path.into()))
}

/// Makes libdcgm in `command` take the simulated node's word for who the user is. It shows MIG instances to root alone.
pub fn with_simulated_user(command: &mut Command) -> &mut Command {
    match env::var_os(node::LIBRARIES) {
        Some(folder) => command.env("LD_PRELOAD", PathBuf::from(folder).join("libdcgmmoduleprofiling.so.3")),
        None => command,
    }
}

/// Sets the load that the simulated node's DCP fields report, in percent of the one that it starts with.
pub fn set_load(percent: u32) -> Result<()> {
    let lock = env::var("GPUPROF_SIM_LOCK").context("this needs a simulated node")?;
    // Renamed into place, so that a sampler never sees half of it.
    fs::write(format!("{lock}.next"), percent.to_string())?;
    Ok(fs::rename(format!("{lock}.next"), format!("{lock}.load"))?)
}

/// A running engine. Dropping it kills it.
#[derive(Debug)]
pub struct Engine {
    address: String,
    command: Command,
    process: Option<Holder>,
    _folder: Option<TempDir>,
}

impl Engine {
    /// Starts one on a free port of loopback.
    pub fn on_tcp() -> Result<Self> {
        // Another test may take the port before the engine does.
        let attempt = || Self::at(&TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string(), &[]);
        attempt().or_else(|_| attempt())
    }

    /// Starts one on a unix socket of its own, with these variables added to its environment.
    pub fn on_socket(variables: &[(&str, &str)]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let engine = Self::at(&folder.path().join("engine").to_string_lossy(), variables)?;
        Ok(Self { _folder: Some(folder), ..engine })
    }

    /// Starts one at `127.0.0.1:PORT` or a socket's path.
    pub fn at(address: &str, variables: &[(&str, &str)]) -> Result<Self> {
        let mut command = crate::role(ROLE);
        with_simulated_user(command.arg(address)).envs(variables.iter().copied());
        let mut engine = Self { address: address.to_owned(), command, process: None, _folder: None };
        engine.restart()?;
        Ok(engine)
    }

    /// Where it listens, as `GPUPROF_DCGM_HOST` takes it.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it runs, and starts another at the same address.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        self.process = Some(Holder::start(&mut self.command)?);
        Ok(())
    }

    /// Stops it with SIGSTOP: its socket accepts, and nothing answers.
    pub fn freeze(&self) {
        let id = self.signal(libc::SIGSTOP);
        // SAFETY: a null status is allowed. This returns once every thread has stopped.
        unsafe { libc::waitpid(id, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    /// Lets a frozen engine go on.
    pub fn thaw(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: c_int) -> libc::pid_t {
        let id = self.process.as_ref().expect("the engine runs").id().cast_signed();
        // SAFETY: `kill` takes no pointer, and the id is that of a child which has not been waited for.
        unsafe { libc::kill(id, signal) };
        id
    }
}

fn serve() -> Result<()> {
    let address = env::args().nth(3).context("an address follows the role's name")?;
    let (place, port, is_tcp) = match address.rsplit_once(':') {
        Some((host, port)) => (CString::new(host)?, port.parse()?, 1),
        None => (CString::new(address)?, 0, 0),
    };
    // SAFETY: the library is libdcgm, these are its signatures, and the pointers are valid for the calls.
    unsafe {
        // The name by which a diagnosis knows an engine.
        libc::prctl(libc::PR_SET_NAME, c"nv-hostengine".as_ptr());
        let dcgm = Library::new(library()?)?;
        let status = dcgm.get::<unsafe extern "C" fn() -> c_int>(b"dcgmInit")?();
        ensure!(status == 0, "dcgmInit returned {status}");
        let start = dcgm.get::<unsafe extern "C" fn(c_uint, *mut usize) -> c_int>(b"dcgmStartEmbedded")?;
        let status = start(1, &mut 0);
        ensure!(status == 0, "dcgmStartEmbedded returned {status}");
        let listen = dcgm.get::<unsafe extern "C" fn(u16, *const c_char, c_uint) -> c_int>(b"dcgmEngineRun")?;
        let status = listen(port, place.as_ptr(), is_tcp);
        ensure!(status == 0, "dcgmEngineRun returned {status}");
        crate::hold();
        // libdcgm's destructors are not safe to run beside its threads.
        libc::_exit(0)
    }
}
