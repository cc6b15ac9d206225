//! DCGM's fields, and their names.

use std::fmt;
use std::str::FromStr;

use super::{EntityKind, catalog, prometheus};
use crate::{Error, Result};

/// One of DCGM's fields, by its id.
///
/// It parses from an id or a name in any letter case: `1002`, `SMACT`, `sm_active` or `DCGM_FI_PROF_SM_ACTIVE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Field(u16);

impl Field {
    /// 1001: the share of time in which any kernel ran.
    pub const GRAPHICS_ACTIVE: Self = Self(1001);
    /// 1002: the share of time in which a multiprocessor had a warp, averaged over all of them.
    pub const SM_ACTIVE: Self = Self(1002);
    /// 1003: resident warps, as a share of the most that fit.
    pub const SM_OCCUPANCY: Self = Self(1003);
    /// 1004: the share of time in which the tensor cores worked.
    pub const TENSOR_ACTIVE: Self = Self(1004);
    /// 1005: the share of time in which device memory moved data.
    pub const DRAM_ACTIVE: Self = Self(1005);
    /// 1006: the share of time in which the FP64 pipes worked.
    pub const FP64_ACTIVE: Self = Self(1006);
    /// 1007: the same for FP32.
    pub const FP32_ACTIVE: Self = Self(1007);
    /// 1008: the same for FP16, outside the tensor cores.
    pub const FP16_ACTIVE: Self = Self(1008);
    /// 1009: bytes a second that the GPU sent over PCIe.
    pub const PCIE_TX: Self = Self(1009);
    /// 1010: bytes a second that it received over PCIe.
    pub const PCIE_RX: Self = Self(1010);
    /// 1011: bytes a second that it sent over NVLink.
    pub const NVLINK_TX: Self = Self(1011);
    /// 1012: bytes a second that it received over NVLink.
    pub const NVLINK_RX: Self = Self(1012);

    /// Fields 1001 to 1004, which together say how well a GPU is used.
    pub const DCP: [Self; 4] =
        [Self::GRAPHICS_ACTIVE, Self::SM_ACTIVE, Self::SM_OCCUPANCY, Self::TENSOR_ACTIVE];

    /// The field with this id, such as 155 for power. A watch refuses an id that DCGM does not know.
    pub const fn new(id: u16) -> Self {
        Self(id)
    }

    /// DCGM's id for it.
    pub const fn id(self) -> u16 {
        self.0
    }

    /// Its names and unit. Only fields 1001 to 1016 are known without libdcgm.
    pub fn info(self) -> Option<&'static FieldInfo> {
        self.among(catalog::built_in()).or_else(|| self.among(catalog::from_dcgm().ok()?))
    }

    /// Its entry in a list that is in order of id.
    pub(super) fn among(self, list: &[FieldInfo]) -> Option<&FieldInfo> {
        list.get(list.binary_search_by_key(&self, |info| info.field).ok()?)
    }

    /// Whether it comes from the profiling hardware.
    pub(super) fn is_profiling(self) -> bool {
        (1001..1100).contains(&self.0)
    }

    /// Whether an old sample of it still holds. DCGM records these on an event, or every 30 s at most.
    pub(super) fn is_seldom_sampled(self) -> bool {
        matches!(self.0, 83 | 84 | 230 | 450)
    }
}

/// Prints the short name, or the id of a field that is not known.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.info() {
            Some(info) => f.pad(&info.short_name),
            None => self.0.fmt(f),
        }
    }
}

impl FromStr for Field {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let named = |list: &[FieldInfo]| -> Vec<Self> {
            let fits = |info: &&FieldInfo| {
                [&info.short_name, &info.name].iter().any(|name| name.eq_ignore_ascii_case(text))
            };
            list.iter().filter(fits).map(|info| info.field).filter(|_| !text.is_empty()).collect()
        };
        let known = text.parse().ok().map(Self).or_else(|| prometheus::field_named(text));
        if let Some(field) = known.or_else(|| named(catalog::built_in()).pop()) {
            return Ok(field);
        }
        let unknown = format!("no field has the id or name {text:?}");
        Err(Error::InvalidInput(match catalog::from_dcgm().map(named).as_deref() {
            Ok(&[field]) => return Ok(field),
            Ok([]) => unknown,
            Ok(several) => {
                let ids: Vec<_> = several.iter().map(|field| field.0.to_string()).collect();
                format!("{text:?} names each of the fields {}; give an id", ids.join(", "))
            }
            Err(_) => format!("{unknown}; without libdcgm, only those of 1001 to 1016 are known"),
        }))
    }
}

/// What DCGM says of a field.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FieldInfo {
    /// The field.
    pub field: Field,
    /// Such as `sm_active`.
    pub name: String,
    /// Such as `SMACT`.
    pub short_name: String,
    /// Such as `W`. It is often empty.
    pub unit: String,
    /// How many characters DCGM expects a value to take.
    pub width: usize,
    /// The smallest kind of entity for which it is measured.
    pub(super) level: EntityKind,
    pub(super) is_text: bool,
    pub(super) is_binary: bool,
}

impl FieldInfo {
    /// Every field that is known here, in order of id.
    pub fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> =
            catalog::built_in().iter().chain(catalog::from_dcgm().unwrap_or_default()).collect();
        all.sort_by_key(|info| info.field);
        all.dedup_by_key(|info| info.field);
        all
    }
}
