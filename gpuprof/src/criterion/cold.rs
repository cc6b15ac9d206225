//! Iterations that find nothing of theirs in the L2 cache.

use criterion::measurement::Measurement;
use criterion::{BatchSize, Bencher};
use cupti_sys::{CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, CUdeviceptr};

use super::or_panic;
use crate::diagnosis::{Tried, explain};
use crate::load::{self, Cuda, Failure, call};
use crate::{Error, Result, context};

/// Adds [`iter_cold`](Self::iter_cold) to criterion's `Bencher`.
pub trait ColdL2 {
    /// As `iter`, but first fills the L2 cache with other data, before each iteration and outside the measurement.
    ///
    /// It works on the GPU of this thread's current context, where it takes twice the cache's size in memory.
    fn iter_cold<T>(&mut self, routine: impl FnMut() -> T);
}

impl<M: Measurement> ColdL2 for Bencher<'_, M> {
    fn iter_cold<T>(&mut self, mut routine: impl FnMut() -> T) {
        let filler = or_panic(Filler::new());
        self.iter_batched(
            || or_panic(filler.flush().map_err(diagnose)),
            |()| routine(),
            BatchSize::PerIteration,
        );
    }
}

fn diagnose(failure: Failure) -> Error {
    explain(Tried::Trace, failure)
}

struct Filler {
    cuda: &'static Cuda,
    address: CUdeviceptr,
    bytes: usize,
}

impl Filler {
    fn new() -> Result<Self> {
        let cuda = load::cuda().map_err(diagnose)?;
        if context::current(cuda).map_err(diagnose)?.is_none() {
            return Err(Error::InvalidInput(
                "`iter_cold` needs a current CUDA context: make one first".into(),
            ));
        }
        Self::allocate(cuda).map_err(diagnose)
    }

    fn allocate(cuda: &'static Cuda) -> Result<Self, Failure> {
        let (mut device, mut cache, mut address) = (0, 0, 0);
        // SAFETY: the pointers are valid.
        unsafe {
            call!(cuda.cuCtxGetDevice(&mut device))?;
            call!(cuda.cuDeviceGetAttribute(&mut cache, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, device))?;
            // The cache does not evict strictly by age, so once its size would leave some lines.
            let bytes = 2 * cache as usize;
            call!(cuda.cuMemAlloc_v2(&mut address, bytes)).map(|()| Self { cuda, address, bytes })
        }
    }

    /// It waits, since the routine may launch on a stream that would not.
    fn flush(&self) -> Result<(), Failure> {
        let cuda = self.cuda;
        // SAFETY: the memory is this value's own.
        unsafe {
            call!(cuda.cuMemsetD8_v2(self.address, 0, self.bytes))?;
            call!(cuda.cuCtxSynchronize())
        }
    }
}

impl Drop for Filler {
    fn drop(&mut self) {
        let cuda = self.cuda;
        // SAFETY: the memory is this value's own.
        let _ = unsafe { call!(cuda.cuMemFree_v2(self.address)) };
    }
}
