//! Turns CUPTI's activity kinds on and off, and asks for its buffers.

use std::ptr::null_mut;

use cupti_sys::*;

use super::buffers;
use crate::load::{self, Cupti, Failure, call};
use crate::trace::Kinds;

const NEED_CALLS: Kinds = Kinds::CALLS.union(Kinds::SCOPES).union(Kinds::NVTX);

/// Each of CUPTI's kinds, with ours that need it. Calls come first, so that no kernel lacks its call.
const KINDS: [(CUpti_ActivityKind, Kinds); 11] = [
    (CUPTI_ACTIVITY_KIND_DEVICE, Kinds::all()),
    (CUPTI_ACTIVITY_KIND_CONTEXT, Kinds::WAITS),
    (CUPTI_ACTIVITY_KIND_MARKER, Kinds::NVTX),
    (CUPTI_ACTIVITY_KIND_DRIVER, NEED_CALLS),
    (CUPTI_ACTIVITY_KIND_RUNTIME, NEED_CALLS),
    (CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, Kinds::KERNELS),
    (CUPTI_ACTIVITY_KIND_MEMCPY, Kinds::COPIES),
    (CUPTI_ACTIVITY_KIND_MEMCPY2, Kinds::COPIES),
    (CUPTI_ACTIVITY_KIND_MEMSET, Kinds::MEMSETS),
    (CUPTI_ACTIVITY_KIND_MEMORY2, Kinds::MEMORY),
    (CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, Kinds::WAITS),
];

/// Which kinds are on. It outlives each trace, so that a kind that failed to turn off is tried again.
#[derive(Debug)]
pub struct Activities {
    on: [bool; KINDS.len()],
    kernel_sessions: u32,
}

impl Activities {
    pub const fn new() -> Self {
        Self { on: [false; KINDS.len()], kernel_sessions: 0 }
    }

    /// Makes CUPTI record what `wanted` needs and no more. A failure does not stop other kinds from turning off.
    pub fn select(&mut self, cupti: &Cupti, wanted: Kinds) -> Result<(), Failure> {
        let mut result = Ok(());
        for (on, &(kind, _)) in
            self.on.iter_mut().zip(&KINDS).rev().filter(|(_, (_, by))| !wanted.intersects(*by))
        {
            if *on {
                // SAFETY: it takes no pointers.
                let disabled = unsafe { call!(cupti.cuptiActivityDisable(kind)) };
                *on = disabled.is_err();
                result = result.and(disabled);
            }
        }
        result?;
        for (on, &(kind, _)) in self.on.iter_mut().zip(&KINDS).filter(|(_, (_, by))| wanted.intersects(*by)) {
            if !*on {
                // SAFETY: they take no pointers, and the buffer callbacks are registered.
                unsafe {
                    match kind {
                        // Inside cuInit the driver cannot be asked, and these records are yet to come by themselves.
                        CUPTI_ACTIVITY_KIND_DEVICE | CUPTI_ACTIVITY_KIND_CONTEXT
                            if !load::inside_cuda_init() =>
                        {
                            call!(cupti.cuptiActivityEnableAndDump(kind))
                        }
                        _ => call!(cupti.cuptiActivityEnable(kind)),
                    }
                }?;
                *on = true;
                self.kernel_sessions += u32::from(kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
            }
        }
        Ok(())
    }

    /// CUPTI has finalised, which turns everything off.
    pub fn finalized(&mut self) {
        self.on.fill(false);
    }

    /// Before 13.1.1, a graph's work has wrong correlation ids once kernel tracing has been restarted.
    pub fn graph_ids_are_wrong(&self, cupti: &Cupti) -> bool {
        cupti.version < 130_101 && self.kernel_sessions > 1
    }
}

/// Done at each start, since another tool may have registered its own callbacks in between.
pub fn register(cupti: &'static Cupti, now: u64) -> Result<(), Failure> {
    // SAFETY: it takes no pointers.
    unsafe { call!(cupti.cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM)) }?;
    promise_zeroed_buffers(cupti, true)?;
    // SAFETY: the functions live for ever, and never unwind.
    unsafe {
        call!(cupti.cuptiActivityRegisterCallbacks(Some(buffers::requested), Some(buffers::completed)))
    }?;
    // An earlier tool, or a call that outlasted the previous trace, may have left a buffer open. Its records are not this
    // trace's, and this trace's must not join them. A CUPTI that has never recorded may refuse; one that is broken fails again.
    let time = buffers::before_flush(now);
    if !load::inside_cuda_init() && flush(cupti, true).is_ok() {
        buffers::write_off(time);
    }
    buffers::reset(Some(cupti));
    Ok(())
}

/// The promise is taken back at the end, since the next tool's buffers need not be zeroed.
pub fn promise_zeroed_buffers(cupti: &Cupti, zeroed: bool) -> Result<(), Failure> {
    let (attribute, mut size, mut value) =
        (CUPTI_ACTIVITY_ATTR_ZEROED_OUT_ACTIVITY_BUFFER, 1, u8::from(zeroed));
    // SAFETY: the attribute is one byte, and the pointers are valid for the call.
    unsafe { call!(cupti.cuptiActivitySetAttribute(attribute, &mut size, (&raw mut value).cast())) }
}

/// Asks for the buffers whose records are complete, or by force for all. Returns how many records CUPTI has dropped.
pub fn flush(cupti: &Cupti, force: bool) -> Result<u64, Failure> {
    let (flag, mut dropped) = (if force { CUPTI_ACTIVITY_FLAG_FLUSH_FORCED.0 } else { 0 }, 0);
    // SAFETY: the pointer is valid for the call. No caller is in a callback, or holds the pool's lock.
    unsafe {
        call!(cupti.cuptiActivityFlushAll(flag))?;
        call!(cupti.cuptiActivityGetNumDroppedRecords(null_mut(), 0, &mut dropped))?;
    }
    Ok(dropped as u64)
}
