//! A failure on its way to the caller.

use crate::Error;
use crate::diagnosis::{Tried, explain};
use crate::load::Failure;

/// A failed call stays raw until it has left the callback, where no diagnosis may run.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    Call(Failure),
    Known(Error),
}

impl Fault {
    pub(super) fn incomplete(why: impl Into<String>) -> Self {
        Self::Known(Error::Incomplete(why.into()))
    }

    pub(super) fn explain(self, tried: Tried) -> Error {
        match self {
            Self::Call(failure) => explain(tried, failure),
            Self::Known(error) => error,
        }
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self::Call(failure)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Known(error)
    }
}
