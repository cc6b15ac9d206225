//! What is known of each field: the DCP ones by heart, since NVML needs no libdcgm, and the rest from libdcgm.

use std::sync::LazyLock;

use dcgm_sys::{DCGM_FE_GPU_CI, DCGM_FE_GPU_I, DCGM_FT_BINARY, DCGM_FT_STRING, dcgm_field_meta_t, text};
use once_cell::sync::OnceCell;

use super::EntityKind::{self, ComputeInstance, Gpu, GpuInstance};
use super::{Field, FieldInfo};
use crate::load::{self, Failure, Library, Reason};

/// Id, name, short name, level, and the id of the same metric in NVML's GPM.
const DCP: [(u16, &str, &str, EntityKind, u32); 16] = [
    (1001, "gr_engine_active", "GRACT", ComputeInstance, 1),
    (1002, "sm_active", "SMACT", ComputeInstance, 2),
    (1003, "sm_occupancy", "SMOCC", ComputeInstance, 3),
    (1004, "tensor_active", "TENSO", ComputeInstance, 5),
    (1005, "dram_active", "DRAMA", GpuInstance, 10),
    (1006, "fp64_active", "FP64A", ComputeInstance, 11),
    (1007, "fp32_active", "FP32A", ComputeInstance, 12),
    (1008, "fp16_active", "FP16A", ComputeInstance, 13),
    (1009, "pcie_tx_bytes", "PCITX", Gpu, 20),
    (1010, "pcie_rx_bytes", "PCIRX", Gpu, 21),
    (1011, "nvlink_tx_bytes", "NVLTX", Gpu, 61),
    (1012, "nvlink_rx_bytes", "NVLRX", Gpu, 60),
    (1013, "tensor_imma_active", "TIMMA", ComputeInstance, 9),
    (1014, "tensor_hmma_active", "THMMA", ComputeInstance, 7),
    (1015, "tensor_dfma_active", "TDFMA", ComputeInstance, 6),
    (1016, "integer_active", "INTAC", ComputeInstance, 4),
];

pub(super) fn gpm_metric(field: Field) -> Option<u32> {
    DCP.iter().find(|row| row.0 == field.id()).map(|row| row.4)
}

pub(super) fn is_ratio(field: Field) -> bool {
    matches!(field.id(), 1001..=1008 | 1013..=1034)
}

pub(super) fn is_byte_rate(field: Field) -> bool {
    matches!(field.id(), 1009..=1012 | 1040..=1079)
}

pub(super) fn built_in() -> &'static [FieldInfo] {
    static BUILT_IN: LazyLock<[FieldInfo; 16]> = LazyLock::new(|| {
        DCP.map(|(id, name, short_name, level, _)| FieldInfo {
            field: Field::new(id),
            name: name.to_owned(),
            short_name: short_name.to_owned(),
            unit: String::new(),
            width: if is_byte_rate(Field::new(id)) { 20 } else { 5 },
            level,
            is_text: false,
            is_binary: false,
        })
    });
    &*BUILT_IN
}

pub(super) fn from_dcgm() -> Result<&'static [FieldInfo], Failure> {
    static ALL: OnceCell<Vec<FieldInfo>> = OnceCell::new();
    let all = ALL.get_or_try_init(|| {
        let missing = |_| Failure::new(Library::Dcgm, "DcgmFieldGetById", Reason::MissingSymbol);
        let by_id = load::dcgm()?.DcgmFieldGetById.as_ref().map_err(missing)?;
        // SAFETY: any id is allowed. The result is null, or libdcgm's own entry, which lives until dcgmShutdown.
        Ok((1..=u16::MAX).filter_map(|id| unsafe { by_id(id).as_ref() }).map(describe).collect())
    });
    all.map(Vec::as_slice)
}

fn describe(meta: &dcgm_field_meta_t) -> FieldInfo {
    // SAFETY: the pointer is null, or lives as long as the entry.
    let format = unsafe { meta.valueFormat.as_ref() }.copied().unwrap_or_default();
    let kind = meta.fieldType.to_ne_bytes()[0];
    FieldInfo {
        field: Field::new(meta.fieldId),
        name: text(&meta.tag).into_owned(),
        short_name: text(&format.shortName).into_owned(),
        unit: text(&format.unit).trim().to_owned(),
        width: format.width.try_into().unwrap_or(0),
        level: match meta.entityLevel {
            DCGM_FE_GPU_CI => ComputeInstance,
            DCGM_FE_GPU_I => GpuInstance,
            _ => Gpu,
        },
        is_text: kind == DCGM_FT_STRING,
        is_binary: kind == DCGM_FT_BINARY,
    }
}
