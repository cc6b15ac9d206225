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
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use tempfile::TempDir;

use crate::{Holder, Test, node, wheels};

const ROLE: &str = "host-engine";
/// The node's library that [`with_simulated_user`] preloads.
pub const SIMULATED_USER: &str = "libdcgmmoduleprofiling.so.3";

/// Whether this process was started to be an [`Engine`]. A binary that is not a test then calls [`main`](crate::main).
pub fn is_requested() -> bool {
    env::args_os().nth(2).is_some_and(|name| name == ROLE)
}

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
        Some(folder) => command.env("LD_PRELOAD", PathBuf::from(folder).join(SIMULATED_USER)),
        None => command,
    }
}

/// Puts a proxy between this process and libdcgm, so that [`control::fail`](crate::control::fail) reaches its calls.
///
/// # Safety
///
/// It sets variables, so no other thread may read the environment meanwhile.
pub unsafe fn use_proxy() -> Result<()> {
    let folder = PathBuf::from(env::var_os(node::LIBRARIES).context("this needs a simulated node")?);
    // SAFETY: the caller has promised it.
    unsafe {
        env::set_var("GPUPROF_SIM_DCGM", library()?);
        env::set_var("GPUPROF_DCGM_LIB", folder.join("libdcgm-proxy.so.3"));
    }
    Ok(())
}

/// Sets the load that the simulated node's DCP fields report, in percent of the one that it starts with.
pub fn set_load(percent: u32) -> Result<()> {
    let lock = env::var("GPUPROF_SIM_LOCK").context("this needs a simulated node")?;
    // Renamed into place, so that a sampler never sees half of it.
    fs::write(format!("{lock}.next"), percent.to_string())?;
    Ok(fs::rename(format!("{lock}.next"), format!("{lock}.load"))?)
}

/// While this lives, the simulated node's slow calls block: NVML's start, a GPM sample, and a profiling watch's set-up.
#[derive(Debug)]
pub struct Stall(String);

impl Stall {
    /// Stalls them in every process on the node.
    pub fn start() -> Result<Self> {
        let path = env::var("GPUPROF_SIM_LOCK").context("this needs a simulated node")? + ".stall";
        fs::write(&path, "")?;
        Ok(Self(path))
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Gives this process a loopback of its own, so that DCGM's default address can reach nobody else's engine.
///
/// Call it before any thread starts. Where that cannot be done, the test is ignored.
pub fn isolate() -> Result<()> {
    if fs::exists("/tmp/nv-hostengine")? {
        crate::ignore("the machine has an engine's socket at the default path");
    }
    // SAFETY: these calls take no pointer.
    if unsafe {
        libc::unshare(libc::CLONE_NEWNET) != 0 && libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNET) != 0
    } {
        crate::ignore("no network namespace can be made here");
    }
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    // SAFETY: all zeros is a valid `ifreq`, and the pointer is valid for the call.
    let status = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|letter| letter as _));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request)
    };
    if status != 0 {
        crate::ignore("the namespace's loopback cannot be brought up");
    }
    Ok(())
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
        let attempt = || {
            let free = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
            Self::at(&free.to_string(), &[])
        };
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
        let listen =
            dcgm.get::<unsafe extern "C" fn(u16, *const c_char, c_uint) -> c_int>(b"dcgmEngineRun")?;
        let status = listen(port, place.as_ptr(), is_tcp);
        ensure!(status == 0, "dcgmEngineRun returned {status}");
        crate::hold();
        // libdcgm's destructors are not safe to run beside its threads.
        libc::_exit(0)
    }
}
