//! What one field of one entity read.

use std::fmt;

/// A field's value, or the reason why there is none.
///
/// It prints as `dcgmi dmon` prints it: fractions to three decimals, and `N/A` for a blank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A share of the interval, from 0 to 1.
    Ratio(f64),
    /// A transfer rate.
    BytesPerSecond(u64),
    /// Any other whole number, in the field's [unit](super::FieldInfo::unit).
    Integer(i64),
    /// Any other number, in the field's [unit](super::FieldInfo::unit).
    Float(f64),
    /// A name or a version.
    Text(String),
    /// The buffer of a binary field, which starts with the C struct that DCGM documents for it.
    Bytes(Vec<u8>),
    /// No value.
    Blank(Blank),
}

/// Why a field has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Blank {
    /// Nothing was measured, as while profiling is paused.
    NoData,
    /// The engine has only an old sample.
    Stale,
    /// The entity or the field is gone.
    NotFound,
    /// This entity has no such field, as a MIG instance has no PCIe traffic.
    Unsupported,
    /// The driver refused.
    Denied,
    /// Another tool holds the hardware.
    Busy,
    /// Any other status of the route's library.
    Status(i32),
}

impl Value {
    /// The value, if it is a number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Ratio(number) | Self::Float(number) => Some(number),
            Self::BytesPerSecond(number) => Some(number as f64),
            Self::Integer(number) => Some(number as f64),
            _ => None,
        }
    }

    /// Why there is no value, if there is none.
    pub fn blank(&self) -> Option<Blank> {
        match *self {
            Self::Blank(reason) => Some(reason),
            _ => None,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ratio(number) | Self::Float(number) if f.precision().is_some() => number.fmt(f),
            Self::Ratio(number) | Self::Float(number) => f.pad(&format!("{number:.3}")),
            Self::BytesPerSecond(number) => number.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Text(text) => f.pad(text),
            Self::Bytes(_) | Self::Blank(_) => f.pad("N/A"),
        }
    }
}

impl fmt::Display for Blank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoData => "no data",
            Self::Stale => "stale",
            Self::NotFound => "not found",
            Self::Unsupported => "unsupported",
            Self::Denied => "denied",
            Self::Busy => "busy",
            Self::Status(status) => return write!(f, "status {status}"),
        })
    }
}
