//! The pipeline without a driver, for this crate's benchmarks and tests.

use super::cupti::clock;
use super::pipeline::Pipeline;
use super::{Batch, Kinds, Losses};
use crate::diagnosis::{Tried, explain};
use crate::{Result, load};

/// Decodes buffers that the caller filled, through the loaded libcupti. It takes over the threads' scope logs, so no
/// trace may run beside it.
#[derive(Debug)]
pub struct Feed(Pipeline);

impl Feed {
    /// Loads libcupti, and starts logging scopes if `kinds` has them.
    pub fn new(kinds: Kinds) -> Result<Self> {
        let cupti = load::cupti_offline().and_then(|cupti| clock::start(cupti).map(|_| cupti));
        let mut pipeline = Pipeline::new(cupti.map_err(|failure| explain(Tried::Trace, failure))?);
        pipeline.want(kinds);
        Ok(Self(pipeline))
    }

    /// Decodes one buffer.
    ///
    /// # Safety
    ///
    /// The buffer must hold records in the loaded CUPTI's layout, whose name pointers are null or valid.
    pub unsafe fn buffer(&mut self, words: &[u64], mut emit: impl FnMut(Batch)) {
        self.0.collect_scopes(&mut emit);
        // SAFETY: any words are bytes, and the rest is the caller's promise.
        unsafe { self.0.add(words.align_to().1, (0, 1), &mut emit) };
    }

    /// Emits the records that wait for later ones, and returns what was lost.
    pub fn drain(&mut self, mut emit: impl FnMut(Batch)) -> Losses {
        self.0.collect_scopes(&mut emit);
        self.0.release_before(u64::MAX, &mut emit);
        self.0.take_losses()
    }

    /// Declares that no later buffer has a record from before now, as a flush does.
    pub fn forget_scopes(&mut self) {
        self.0.forget(clock::now());
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.0.want(Kinds::empty());
    }
}
