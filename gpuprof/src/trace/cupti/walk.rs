//! Steps through a buffer. CUPTI finds each record, since their sizes differ from release to release.

use cupti_sys::{CUPTI_ERROR_MAX_LIMIT_REACHED, CUPTI_SUCCESS, CUpti_Activity, CUpti_ActivityKind};

use crate::load::Cupti;

/// Calls `visit` with each record's kind and address. Returns the bytes left where CUPTI could not go on.
///
/// # Safety
///
/// `buffer` must be 8-byte aligned, and hold records in the layout of this CUPTI.
#[inline]
pub unsafe fn walk(
    cupti: &Cupti,
    buffer: &[u8],
    mut visit: impl FnMut(CUpti_ActivityKind, *const CUpti_Activity),
) -> u64 {
    // Not through `call!`, which would double the cost of a record.
    let Ok(next) = cupti.cuptiActivityGetNextRecord else { return buffer.len() as u64 };
    let (mut record, mut last) = (std::ptr::null_mut(), buffer.as_ptr());
    loop {
        // SAFETY: CUPTI only reads the buffer, and `record` is null or the one that it last gave.
        match unsafe { next(buffer.as_ptr().cast_mut(), buffer.len(), &mut record) } {
            // SAFETY: on success it points to a whole record in the buffer.
            CUPTI_SUCCESS => visit(unsafe { (*record).kind }, record),
            CUPTI_ERROR_MAX_LIMIT_REACHED => return 0,
            _ => return (buffer.as_ptr_range().end.addr() - last.addr()) as u64,
        }
        last = record.cast();
    }
}
