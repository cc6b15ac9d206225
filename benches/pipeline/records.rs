//! Buffers as CUPTI fills them, for a machine with no GPU.

use std::ffi::CStr;
use std::path::PathBuf;
use std::time::SystemTime;

use cupti_sys::*;

/// The real libcupti that a `Feed` has loaded.
pub struct Walker(Cupti);

impl Walker {
    pub fn new() -> Self {
        let mapped = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let line = maps.lines().find(|line| line.contains("/libcupti.so")).expect("libcupti is loaded");
            PathBuf::from(&line[line.find('/').unwrap()..])
        };
        // SAFETY: it is libcupti, and loaded for good already.
        Self(
            unsafe { Cupti::new(std::env::var_os("GPUPROF_CUPTI_LIB").map_or_else(mapped, PathBuf::from)) }
                .unwrap(),
        )
    }

    /// The bare loop.
    #[inline]
    pub fn walk(&self, buffer: &[u64], mut visit: impl FnMut(*mut CUpti_Activity)) {
        let (next, mut record) = (*self.0.cuptiActivityGetNextRecord.as_ref().unwrap(), std::ptr::null_mut());
        // SAFETY: CUPTI only reads the buffer, within its size.
        while unsafe { next(buffer.as_ptr().cast_mut().cast(), size_of_val(buffer), &mut record) }
            == CUPTI_SUCCESS
        {
            visit(record);
        }
    }

    /// A record's size in this release: where CUPTI finds the second, in a buffer whose every word is that kind.
    fn words(&self, kind: CUpti_ActivityKind) -> usize {
        let (buffer, mut starts) = ([u64::from(kind.0); 128], Vec::new());
        self.walk(&buffer, |record| starts.push(record.addr()));
        (starts[1] - starts[0]) / 8
    }
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

pub fn this_thread() -> u32 {
    // SAFETY: it has no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Appends records to buffers of 128 KiB.
pub struct Buffers {
    pub full: Vec<Vec<u64>>,
    pub records: u64,
    sizes: Vec<(CUpti_ActivityKind, usize)>,
    walker: Walker,
}

impl Buffers {
    const WORDS: usize = 16 << 10;

    pub fn new() -> Self {
        Self { full: Vec::new(), records: 0, sizes: Vec::new(), walker: Walker::new() }
    }

    /// `record` is the start of a record of `kind`.
    pub fn push<T: Copy>(&mut self, kind: CUpti_ActivityKind, record: T) {
        let words = self.sizes.iter().find(|size| size.0 == kind).map(|size| size.1).unwrap_or_else(|| {
            self.sizes.push((kind, self.walker.words(kind)));
            self.sizes[self.sizes.len() - 1].1
        });
        assert!(size_of::<T>() <= 8 * words, "{kind:?} is shorter than its declaration");
        if self.full.last().is_none_or(|buffer| buffer.len() + words > Self::WORDS) {
            self.full.push(Vec::with_capacity(Self::WORDS));
        }
        let buffer = self.full.last_mut().unwrap();
        let at = buffer.len();
        buffer.resize(at + words, 0);
        // SAFETY: there is room, and CUPTI's records have no padding but their own fields.
        unsafe {
            let start = buffer.as_mut_ptr().add(at);
            start.cast::<T>().write(record);
            start.cast::<CUpti_ActivityKind>().write(kind);
        }
        self.records += 1;
    }

    pub fn kernel(&mut self, name: &'static CStr, stream: u32, (start, end): (u64, u64), correlation: u32) {
        let kernel = CUpti_ActivityKernel8 {
            name: name.as_ptr(),
            start,
            end,
            contextId: 1,
            streamId: stream,
            correlationId: correlation,
            gridX: 132 * (1 + correlation % 8) as i32,
            gridY: 1,
            gridZ: 1,
            blockX: 128,
            blockY: 1,
            blockZ: 1,
            registersPerThread: 32,
            ..Default::default()
        };
        self.push(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kernel);
    }

    pub fn call(&mut self, thread: u32, (start, end): (u64, u64), correlation: u32) {
        let cbid = CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel.0;
        let call = CUpti_ActivityAPI {
            cbid,
            start,
            end,
            threadId: thread,
            correlationId: correlation,
            ..Default::default()
        };
        self.push(CUPTI_ACTIVITY_KIND_DRIVER, call);
    }
}
