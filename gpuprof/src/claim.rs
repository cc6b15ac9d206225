//! Keeps apart the uses of the GPU's profiling hardware that cannot run in one process at once.

use std::sync::{Mutex, PoisonError};

use crate::load::{Failure, Library};

/// Something that this process does with the profiling hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Counters,
    Trace,
    EmbeddedWatch,
}

impl Use {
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

static HELD: Mutex<Vec<Use>> = Mutex::new(Vec::new());

/// Proof that nothing in this process conflicts with a [`Use`]. Dropping it ends the use.
#[derive(Debug)]
pub(crate) struct Claim(Use);

impl Claim {
    pub(crate) fn take(wanted: Use) -> Result<Self, Failure> {
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(other) = held.iter().find(|other| other.excludes(wanted)) {
            let library = if wanted == Use::EmbeddedWatch { Library::Dcgm } else { Library::Cupti };
            return Err(Failure::in_process(library, other.describe()));
        }
        held.push(wanted);
        Ok(Self(wanted))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(at) = held.iter().position(|&other| other == self.0) {
            held.swap_remove(at);
        }
    }
}
