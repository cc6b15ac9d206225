//! Reaching an engine and leaving it, without harm to the host process.

use std::ffi::CString;
use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Once, mpsc};
use std::time::Duration;
use std::{env, io, mem, ptr, thread};

use dcgm_sys::{
    DCGM_OPERATION_MODE_AUTO, DCGM_ST_CONNECTION_NOT_VALID, DCGM_ST_TIMEOUT, dcgmConnectV2Params_v2,
};

use super::connection::{Connection, UNSTOPPED};
use crate::device::{EngineAddress, output};
use crate::load::{self, Failure, Library, Reason, call};
use crate::watch::threads;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an exit waits for libdcgm's threads. They take milliseconds, unless another library has them in use.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

static CONNECTED: Once = Once::new();

/// The owner of a [`Connection`]. The engine forgets all that a connection made when that closes.
pub(super) struct Engine(Connection);

impl Engine {
    pub(super) fn connect(address: &EngineAddress) -> Result<Self, Failure> {
        let dcgm = load::dcgm()?;
        // libdcgm would retry a refused connection until its timeout.
        address.answers(CONNECT_TIMEOUT).map_err(|error| {
            let is_frozen = error.kind() == io::ErrorKind::TimedOut;
            let status = if is_frozen { DCGM_ST_TIMEOUT } else { DCGM_ST_CONNECTION_NOT_VALID };
            Failure::new(Library::Dcgm, "connect", Reason::Status(status.0))
        })?;
        let is_socket = matches!(address, EngineAddress::Socket(_));
        let mut options = dcgmConnectV2Params_v2 {
            timeoutMs: CONNECT_TIMEOUT.as_millis() as u32,
            addressIsUnixSocket: is_socket.into(),
            ..dcgmConnectV2Params_v2::new()
        };
        let text = CString::new(address.to_string()).unwrap_or_default();
        // SAFETY: the pointers are valid for the call, and the options are tagged.
        let handle =
            output(0, |handle| unsafe { call!(dcgm.dcgmConnect_v2(text.as_ptr(), &mut options, handle)) });
        threads::stop_at_exit(&CONNECTED);
        Ok(Self(Connection::new(dcgm, handle?, Some(address))))
    }

    pub(super) fn embed() -> Result<Self, Failure> {
        static EMBEDDED: Once = Once::new();
        let dcgm = load::dcgm()?;
        let before = ProcessState::save();
        // SAFETY: the pointer is valid for the call.
        let handle =
            output(0, |handle| unsafe { call!(dcgm.dcgmStartEmbedded(DCGM_OPERATION_MODE_AUTO, handle)) });
        before.restore();
        threads::stop_at_exit(&EMBEDDED);
        // A second start succeeds and gives no handle. Sharing another library's engine would let each side stop the
        // other's watches.
        match (handle?, UNSTOPPED.swap(0, Ordering::Relaxed)) {
            (0, 0) => Err(Failure::in_process(Library::Dcgm, "another embedded DCGM engine")),
            (0, handle) | (handle, _) => Ok(Self(Connection::new(dcgm, handle, None))),
        }
    }

    pub(super) fn close(self) -> Result<(), Failure> {
        mem::ManuallyDrop::new(self).0.close()
    }
}

impl Deref for Engine {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.0.close();
    }
}

/// Ends the threads that libdcgm keeps once it has connected. Only for an exit, with every connection closed.
///
/// They close a connection after `dcgmDisconnect` has returned, and crash 3.x if they log beside its destructors.
pub(in crate::watch) fn shut_down() {
    let Some(Ok(dcgm)) = CONNECTED.is_completed().then(load::dcgm) else { return };
    let (sender, done) = mpsc::channel();
    // SAFETY: it takes no arguments.
    let call = move || drop(sender.send(unsafe { call!(dcgm.dcgmShutdown()) }));
    let _ = thread::Builder::new().spawn(call).map(|_| done.recv_timeout(SHUTDOWN_TIMEOUT));
}

/// What starting an engine changes: 3.x takes over SIGUSR2, and any release moves to `DCGM_HOME_DIR`.
struct ProcessState {
    sigusr2: libc::sigaction,
    directory: Option<std::path::PathBuf>,
}

impl ProcessState {
    fn save() -> Self {
        // SAFETY: all zeros is a valid `sigaction`, and with a null action the call only reads.
        let sigusr2 = unsafe {
            let mut action = mem::zeroed();
            libc::sigaction(libc::SIGUSR2, ptr::null(), &mut action);
            action
        };
        Self { sigusr2, directory: env::var_os("DCGM_HOME_DIR").and_then(|_| env::current_dir().ok()) }
    }

    fn restore(self) {
        // libdcgm leaves a handler of the program's alone. Its own is not missed, as its threads block the signal.
        if matches!(self.sigusr2.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
            // SAFETY: the action is the one that was in place.
            unsafe { libc::sigaction(libc::SIGUSR2, &self.sigusr2, ptr::null_mut()) };
        }
        let _ = self.directory.map(env::set_current_dir);
    }
}
