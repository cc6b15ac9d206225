//! Ends a profile that is still running when the process exits.
//!
//! Exit handlers run newest first, and CUPTI loads and sets up its helper libraries only as they are needed. So a
//! handler from before the first launch, such as the CUDA runtime's or an injected tool's, finds them destroyed.

use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::Duration;

use super::session::{Session, lock};
use crate::{callbacks, load};

/// How long an exit waits for the GPU and the sink.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A process has one profile at a time.
static SESSION: Mutex<Weak<Session>> = Mutex::new(Weak::new());

/// A step after which CUPTI may have registered handlers of its own.
#[derive(Clone, Copy)]
pub(super) enum After {
    Enabling,
    Launch,
    Decode,
}

pub(super) fn cover(session: &Arc<Session>) {
    *lock(&SESSION) = Arc::downgrade(session);
}

/// Puts the handler ahead of all others, the first time that the process takes this step.
pub(super) fn go_first(after: After) {
    static STEPS: [Once; 3] = [const { Once::new() }; 3];
    // SAFETY: the function never unwinds.
    STEPS[after as usize].call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

extern "C" fn at_exit() {
    if load::forked() || callbacks::inside_callback() {
        return;
    }
    let _ = callbacks::catch(|| {
        let Some(session) = std::mem::take(&mut *lock(&SESSION)).upgrade() else { return };
        let (sender, drained) = mpsc::channel();
        let _ = std::thread::Builder::new().name("gpuprof-counters".into()).spawn(move || {
            session.drain(true, || false);
            let _ = sender.send(());
        });
        let _ = drained.recv_timeout(TIMEOUT);
    });
}
