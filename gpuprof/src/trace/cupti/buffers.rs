//! The buffers that CUPTI fills. Its callbacks only move a buffer between lists, and never wait for a consumer.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ptr::{NonNull, null_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use cupti_sys::*;

use super::walk::walk;
use crate::load::{self, Cupti};
use crate::trace::{bell, lock};

/// Small, because from 13.0 each thread holds one; still, some 500 launches share the cost of changing it.
const SIZE: usize = 128 << 10;
const LAYOUT: Layout = Layout::new::<[u64; SIZE / 8]>();
const MAX_FREE: usize = 16;
/// Once this many more buffers exist than CUPTI has needed at once, the records of further ones are counted and dropped.
/// Those of 200 threads coming back together are no backlog.
const MAX_BACKLOG: usize = 128;
/// Past this many in CUPTI's hands, requests are declined and CUPTI counts what it drops.
const MAX_LENT: usize = 1024;
/// CUPTI may sit on full buffers for long, so after lending this many the collector asks for them.
const LENT_BETWEEN_FLUSHES: usize = 32;
/// 12.9. Earlier releases can crash when a request is declined.
const MAY_DECLINE: u32 = 28;

/// `SIZE` bytes, of which those from `valid` on are zero.
pub struct Buffer {
    memory: NonNull<u8>,
    valid: usize,
    /// No record in it was made before this time.
    pub since: u64,
}

// SAFETY: it owns its memory.
unsafe impl Send for Buffer {}

impl Buffer {
    fn new() -> Option<Self> {
        // SAFETY: the layout's size is not zero.
        Some(Self { memory: NonNull::new(unsafe { alloc_zeroed(LAYOUT) })?, valid: 0, since: 0 })
    }

    pub fn records(&self) -> &[u8] {
        // SAFETY: the memory is initialised, ours alone, and at least this long.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr(), self.valid) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it came from `new`, and CUPTI does not hold it: a lent buffer is forgotten until it returns.
        unsafe { dealloc(self.memory.as_ptr(), LAYOUT) };
    }
}

struct Pool {
    /// Set while a trace runs.
    cupti: Option<&'static Cupti>,
    free: Vec<Buffer>,
    /// The `since` of each, by address.
    lent: BTreeMap<usize, u64>,
    full: VecDeque<Buffer>,
    /// A time that has passed. The callbacks read no clock, since that would be a call into CUPTI.
    time: u64,
    lent_since_flush: usize,
    /// Since the collector last caught up.
    most_lent: usize,
    dropped: u64,
}

impl Pool {
    const fn new(cupti: Option<&'static Cupti>) -> Self {
        Self {
            cupti,
            free: Vec::new(),
            lent: BTreeMap::new(),
            full: VecDeque::new(),
            time: 0,
            lent_since_flush: 0,
            most_lent: 0,
            dropped: 0,
        }
    }
}

static POOL: Mutex<Pool> = Mutex::new(Pool::new(None));

/// Frees every buffer but those that CUPTI holds.
pub fn reset(cupti: Option<&'static Cupti>) {
    let mut pool = lock(&POOL);
    *pool = Pool { lent: std::mem::take(&mut pool.lent), time: pool.time, ..Pool::new(cupti) };
}

/// Leaks the buffers that a forced flush at `time` should have brought back. After a fatal error, CUPTI returns none.
pub fn write_off(time: u64) {
    let mut pool = lock(&POOL);
    // SAFETY: the addresses are in `lent`, and the lock is held.
    pool.lent.retain(|&address, since| *since >= time || !unsafe { has_records(address) });
}

/// Should CUPTI keep an empty buffer in reserve, no flush would bring it back, and there is nothing to wait for.
///
/// # Safety
///
/// The buffer must be in `lent`, with the pool locked: it is freed only after leaving there.
unsafe fn has_records(address: usize) -> bool {
    // More than the first record's kind, which NVIDIA says may be invalid until the record is complete.
    // SAFETY: the memory is live and aligned, and is only compared with the zeros that it was lent with.
    let start = unsafe { &*std::ptr::with_exposed_provenance::<[AtomicU32; 32]>(address) };
    start.iter().any(|word| word.load(Ordering::Relaxed) != 0)
}

pub unsafe extern "C" fn requested(memory: *mut *mut u8, size: *mut usize, max_records: *mut usize) {
    let buffer = if load::forked() { Buffer::new() } else { lend() }.map(std::mem::ManuallyDrop::new);
    // SAFETY: CUPTI passes three valid pointers.
    unsafe {
        *memory = buffer.as_ref().map_or(null_mut(), |buffer| buffer.memory.as_ptr());
        *size = if buffer.is_some() { SIZE } else { 0 };
        *max_records = 0;
    }
}

fn lend() -> Option<Buffer> {
    let mut pool = lock(&POOL);
    if pool.lent.len() >= MAX_LENT && pool.cupti.is_some_and(|cupti| cupti.version >= MAY_DECLINE) {
        return None;
    }
    let buffer = pool.free.pop().or_else(Buffer::new)?;
    let time = pool.time;
    pool.lent.insert(buffer.memory.as_ptr().expose_provenance(), time);
    pool.most_lent = pool.most_lent.max(pool.lent.len());
    // A flush takes each thread's buffer. If their replacements counted, many threads would keep the flushes coming.
    thread_local!(static LAST_LENT: Cell<Option<u64>> = const { Cell::new(None) });
    if LAST_LENT.replace(Some(time)).is_none_or(|last| last == time) {
        pool.lent_since_flush += 1;
        if pool.lent_since_flush == LENT_BETWEEN_FLUSHES {
            bell::ring();
        }
    }
    Some(buffer)
}

pub unsafe extern "C" fn completed(_: CUcontext, _: u32, memory: *mut u8, _: usize, valid: usize) {
    let Some(memory) = NonNull::new(memory).filter(|_| !load::forked()) else { return };
    let mut pool = lock(&POOL);
    // Any other was lent by a tool that had registered before, and is not ours to free.
    let Some(&since) = pool.lent.get(&memory.as_ptr().addr()) else { return };
    let buffer = Buffer { memory, valid: valid.min(SIZE), since };
    let Some(cupti) = pool.cupti else {
        pool.lent.remove(&memory.as_ptr().addr());
        return;
    };
    let has_room = pool.full.len() + pool.lent.len() < pool.most_lent + MAX_BACKLOG;
    drop(pool);
    let (mut records, mut describes_gpus) = (0, false);
    if !has_room {
        // SAFETY: CUPTI filled it.
        unsafe {
            walk(cupti, buffer.records(), |kind, _| match kind {
                CUPTI_ACTIVITY_KIND_DEVICE => describes_gpus = true,
                CUPTI_ACTIVITY_KIND_CONTEXT => {}
                _ => records += 1,
            })
        };
    }
    let mut pool = lock(&POOL);
    // Only now, so that a buffer is always either waited for or accounted for.
    pool.lent.remove(&memory.as_ptr().addr());
    if has_room || describes_gpus {
        pool.full.push_back(buffer);
        drop(pool);
        bell::ring();
    } else {
        pool.dropped += records;
        drop(pool);
        recycle(buffer);
    }
}

/// Zeroes a buffer here, so that CUPTI need not on the program's thread.
pub fn recycle(mut buffer: Buffer) {
    // SAFETY: the memory is ours alone, and at least this long.
    unsafe { buffer.memory.write_bytes(0, std::mem::take(&mut buffer.valid)) };
    let mut pool = lock(&POOL);
    if pool.free.len() < MAX_FREE && pool.cupti.is_some() {
        pool.free.push(buffer);
    }
}

/// What CUPTI has delivered.
pub struct Delivery {
    /// How many [`next`] has ready.
    pub buffers: usize,
    pub dropped: u64,
    /// With these buffers, every record made before this time has been delivered.
    pub settled: u64,
}

/// Notes the time of a flush. It comes back later than any before, even if the clock has been set back.
pub fn before_flush(time: u64) -> u64 {
    let mut pool = lock(&POOL);
    pool.time = time.max(pool.time + 1);
    pool.lent_since_flush = 0;
    pool.time
}

pub fn wants_flush() -> bool {
    lock(&POOL).lent_since_flush >= LENT_BETWEEN_FLUSHES
}

/// The oldest full buffer. The others stay here, where they count as backlog.
pub fn next() -> Option<Buffer> {
    let mut pool = lock(&POOL);
    if pool.full.len() <= 1 {
        pool.most_lent = pool.lent.len();
    }
    pool.full.pop_front()
}

pub fn delivery() -> Delivery {
    let mut pool = lock(&POOL);
    // SAFETY: the addresses are in `lent`, and the lock is held.
    let in_use = pool.lent.iter().filter(|(address, _)| unsafe { has_records(**address) });
    let oldest = in_use.map(|(_, since)| *since).min();
    Delivery {
        settled: oldest.unwrap_or(pool.time),
        buffers: pool.full.len(),
        dropped: std::mem::take(&mut pool.dropped),
    }
}
