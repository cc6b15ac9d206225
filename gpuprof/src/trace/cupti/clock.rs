//! The clock of CUPTI's records.

use std::sync::OnceLock;

use crate::load::{Cupti, Failure, call};

static CUPTI: OnceLock<&'static Cupti> = OnceLock::new();

/// Checks that the clock works, and returns its time.
pub fn start(cupti: &'static Cupti) -> Result<u64, Failure> {
    CUPTI.get_or_init(|| cupti);
    let mut time = 0;
    // SAFETY: the pointer is valid for the call.
    unsafe { call!(cupti.cuptiGetTimestamp(&mut time)) }?;
    Ok(time)
}

/// Nanoseconds, after [`start`]. Not through `call!`: two lines for each scope would flood the call log.
pub fn now() -> u64 {
    let mut time = 0;
    if let Some(Ok(get)) = CUPTI.get().map(|cupti| &cupti.cuptiGetTimestamp) {
        // SAFETY: the pointer is valid for the call, which NVIDIA says fails only on a null one.
        unsafe { get(&mut time) };
    }
    time
}
