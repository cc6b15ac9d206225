//! Keeps apart the uses of the GPU's profiling hardware that cannot run in one process at once.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::load::{Failure, Library};

/// Something that this process does with the profiling hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Counters,
    Trace,
    EmbeddedWatch,
}

impl Use {
    const ALL: [Self; 3] = [Self::Counters, Self::Trace, Self::EmbeddedWatch];
    const BITS: u32 = 21;

    /// What one claim adds to [`HELD`].
    fn one(self) -> u64 {
        1 << (Self::BITS * self as u32)
    }

    fn is_in(self, held: u64) -> bool {
        held & (self.one() * ((1 << Self::BITS) - 1)) != 0
    }

    fn excludes(self, other: Self) -> bool {
        self == Self::Counters || other == Self::Counters
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Counters => "gpuprof's counters",
            Self::Trace => "a gpuprof trace",
            Self::EmbeddedWatch => "a gpuprof watch with an embedded engine",
        }
    }
}

/// A count for each use. Not a lock, which a forked child could find taken for ever when it drops a guard.
static HELD: AtomicU64 = AtomicU64::new(0);

/// Proof that nothing in this process conflicts with a [`Use`]. Dropping it ends the use.
#[derive(Debug)]
pub(crate) struct Claim(Use);

impl Claim {
    pub(crate) fn take(wanted: Use) -> Result<Self, Failure> {
        let rival = |held| Use::ALL.into_iter().find(|other| other.is_in(held) && other.excludes(wanted));
        let taken =
            HELD.try_update(SeqCst, SeqCst, |held| rival(held).is_none().then(|| held + wanted.one()));
        let Some(other) = taken.err().and_then(rival) else { return Ok(Self(wanted)) };
        let library = if wanted == Use::EmbeddedWatch { Library::Dcgm } else { Library::Cupti };
        Err(Failure::in_process(library, other.describe()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        HELD.fetch_sub(self.0.one(), SeqCst);
    }
}
