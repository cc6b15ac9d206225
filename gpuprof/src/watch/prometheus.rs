//! A reading as Prometheus text, named as dcgm-exporter names it.

use std::fmt::{self, Write};

use super::{Entity, EntityKind, Field, Reading, Sample, Value};

const GAUGE: &str = "gauge";
const COUNTER: &str = "counter";

/// dcgm-exporter names a metric after the field's C macro, which libdcgm does not know at run time.
const METRICS: &[(u16, &str, &str)] = &[
    (4, "DCGM_FI_DEV_COUNT", GAUGE),
    (100, "DCGM_FI_DEV_SM_CLOCK", GAUGE),
    (101, "DCGM_FI_DEV_MEM_CLOCK", GAUGE),
    (112, "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", GAUGE),
    (140, "DCGM_FI_DEV_MEMORY_TEMP", GAUGE),
    (150, "DCGM_FI_DEV_GPU_TEMP", GAUGE),
    (155, "DCGM_FI_DEV_POWER_USAGE", GAUGE),
    (156, "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", COUNTER),
    (160, "DCGM_FI_DEV_POWER_MGMT_LIMIT", GAUGE),
    (164, "DCGM_FI_DEV_ENFORCED_POWER_LIMIT", GAUGE),
    (190, "DCGM_FI_DEV_PSTATE", GAUGE),
    (191, "DCGM_FI_DEV_FAN_SPEED", GAUGE),
    (200, "DCGM_FI_DEV_PCIE_TX_THROUGHPUT", COUNTER),
    (201, "DCGM_FI_DEV_PCIE_RX_THROUGHPUT", COUNTER),
    (202, "DCGM_FI_DEV_PCIE_REPLAY_COUNTER", COUNTER),
    (203, "DCGM_FI_DEV_GPU_UTIL", GAUGE),
    (204, "DCGM_FI_DEV_MEM_COPY_UTIL", GAUGE),
    (206, "DCGM_FI_DEV_ENC_UTIL", GAUGE),
    (207, "DCGM_FI_DEV_DEC_UTIL", GAUGE),
    (230, "DCGM_FI_DEV_XID_ERRORS", GAUGE),
    (237, "DCGM_FI_DEV_PCIE_LINK_GEN", GAUGE),
    (238, "DCGM_FI_DEV_PCIE_LINK_WIDTH", GAUGE),
    (240, "DCGM_FI_DEV_POWER_VIOLATION", COUNTER),
    (241, "DCGM_FI_DEV_THERMAL_VIOLATION", COUNTER),
    (242, "DCGM_FI_DEV_SYNC_BOOST_VIOLATION", COUNTER),
    (243, "DCGM_FI_DEV_BOARD_LIMIT_VIOLATION", COUNTER),
    (244, "DCGM_FI_DEV_LOW_UTIL_VIOLATION", COUNTER),
    (245, "DCGM_FI_DEV_RELIABILITY_VIOLATION", COUNTER),
    (250, "DCGM_FI_DEV_FB_TOTAL", GAUGE),
    (251, "DCGM_FI_DEV_FB_FREE", GAUGE),
    (252, "DCGM_FI_DEV_FB_USED", GAUGE),
    (253, "DCGM_FI_DEV_FB_RESERVED", GAUGE),
    (254, "DCGM_FI_DEV_FB_USED_PERCENT", GAUGE),
    (310, "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", COUNTER),
    (311, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", COUNTER),
    (312, "DCGM_FI_DEV_ECC_SBE_AGG_TOTAL", COUNTER),
    (313, "DCGM_FI_DEV_ECC_DBE_AGG_TOTAL", COUNTER),
    (390, "DCGM_FI_DEV_RETIRED_SBE", COUNTER),
    (391, "DCGM_FI_DEV_RETIRED_DBE", COUNTER),
    (392, "DCGM_FI_DEV_RETIRED_PENDING", COUNTER),
    (393, "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", COUNTER),
    (394, "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", COUNTER),
    (395, "DCGM_FI_DEV_ROW_REMAP_FAILURE", GAUGE),
    (396, "DCGM_FI_DEV_ROW_REMAP_PENDING", GAUGE),
    (409, "DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", COUNTER),
    (419, "DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", COUNTER),
    (429, "DCGM_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL", COUNTER),
    (439, "DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", COUNTER),
    (449, "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", COUNTER),
    (526, "DCGM_FI_DEV_VGPU_LICENSE_STATUS", GAUGE),
    (1001, "DCGM_FI_PROF_GR_ENGINE_ACTIVE", GAUGE),
    (1002, "DCGM_FI_PROF_SM_ACTIVE", GAUGE),
    (1003, "DCGM_FI_PROF_SM_OCCUPANCY", GAUGE),
    (1004, "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", GAUGE),
    (1005, "DCGM_FI_PROF_DRAM_ACTIVE", GAUGE),
    (1006, "DCGM_FI_PROF_PIPE_FP64_ACTIVE", GAUGE),
    (1007, "DCGM_FI_PROF_PIPE_FP32_ACTIVE", GAUGE),
    (1008, "DCGM_FI_PROF_PIPE_FP16_ACTIVE", GAUGE),
    (1009, "DCGM_FI_PROF_PCIE_TX_BYTES", GAUGE),
    (1010, "DCGM_FI_PROF_PCIE_RX_BYTES", GAUGE),
    (1011, "DCGM_FI_PROF_NVLINK_TX_BYTES", GAUGE),
    (1012, "DCGM_FI_PROF_NVLINK_RX_BYTES", GAUGE),
    (1013, "DCGM_FI_PROF_PIPE_TENSOR_IMMA_ACTIVE", GAUGE),
    (1014, "DCGM_FI_PROF_PIPE_TENSOR_HMMA_ACTIVE", GAUGE),
    (1015, "DCGM_FI_PROF_PIPE_TENSOR_DFMA_ACTIVE", GAUGE),
    (1016, "DCGM_FI_PROF_PIPE_INT_ACTIVE", GAUGE),
];

pub(super) fn field_named(name: &str) -> Option<Field> {
    METRICS.iter().find(|metric| metric.1.eq_ignore_ascii_case(name)).map(|metric| Field::new(metric.0))
}

/// A [`Reading`] that prints as Prometheus text, for a `/metrics` page.
///
/// Blanks and text are left out. So is a GPU's value where its instances have theirs, so that sums count nothing twice.
/// A field outside dcgm-exporter's usual set is named `DCGM_FIELD_<id>`.
#[derive(Clone, Debug)]
pub struct Prometheus<'a> {
    reading: &'a Reading,
    host_label: &'static str,
}

impl<'a> Prometheus<'a> {
    pub(super) fn new(reading: &'a Reading) -> Self {
        Self { reading, host_label: "hostname" }
    }

    /// Spells the last label `Hostname`, as dcgm-exporter did before May 2026.
    pub fn legacy_hostname(self) -> Self {
        Self { host_label: "Hostname", ..self }
    }

    fn labels(&self, entity: &Entity, host: &str) -> String {
        let text = |fact: &Option<String>| Some(fact.clone().unwrap_or_default());
        let labels = [
            ("gpu", Some(entity.gpu.to_string())),
            ("UUID", text(&entity.gpu_uuid)),
            ("pci_bus_id", text(&entity.pci_bus_id)),
            ("device", Some(format!("nvidia{}", entity.gpu))),
            ("modelName", text(&entity.gpu_name)),
            ("GPU_I_PROFILE", entity.gpu_instance.and(text(&entity.mig_profile))),
            ("GPU_I_ID", entity.gpu_instance.map(|id| id.to_string())),
            ("GPU_CI_ID", entity.compute_instance.map(|id| id.to_string())),
            (self.host_label, Some(host.to_owned())),
        ];
        let mut out = String::new();
        for (name, value) in labels.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            let value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            let _ = write!(out, "{}{name}=\"{value}\"", if out.is_empty() { "" } else { "," });
        }
        out
    }
}

impl fmt::Display for Prometheus<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.reading.0.layout.host.clone().unwrap_or_else(this_host);
        let labels: Vec<String> = self.reading.rows().map(|row| self.labels(row.entity(), &host)).collect();
        for (column, &field) in self.reading.fields().iter().enumerate() {
            let samples = self.reading.rows().filter_map(|row| row.samples().nth(column)).zip(&labels);
            let numbers: Vec<_> = samples.filter(|(sample, _)| sample.value().as_f64().is_some()).collect();
            if numbers.is_empty() {
                continue;
            }
            let other = format!("DCGM_FIELD_{}", field.id());
            let known = METRICS.iter().find(|metric| metric.0 == field.id());
            let (name, kind) = known.map_or((&*other, GAUGE), |metric| (metric.1, metric.2));
            let help = field.info().map_or("", |info| &info.name);
            writeln!(f, "# HELP {name} DCGM field {}, {help}.\n# TYPE {name} {kind}", field.id())?;
            for (at, (sample, labels)) in numbers.iter().enumerate() {
                if numbers.get(at + 1).is_some_and(|(next, _)| is_divided_into(sample, next)) {
                    continue;
                }
                match sample.value() {
                    Value::Ratio(_) | Value::Float(_) => {
                        writeln!(f, "{name}{{{labels}}} {:.6}", sample.value())?
                    }
                    whole => writeln!(f, "{name}{{{labels}}} {whole}")?,
                }
            }
        }
        Ok(())
    }
}

/// A GPU's instances come right after it.
fn is_divided_into(sample: &Sample<'_>, next: &Sample<'_>) -> bool {
    sample.entity().kind == EntityKind::Gpu && next.entity().gpu == sample.entity().gpu
}

/// In Kubernetes a pod's host name is its own, so dcgm-exporter takes `NODE_NAME` first.
fn this_host() -> String {
    let node = std::env::var("NODE_NAME").ok().filter(|name| !name.trim().is_empty());
    let name = node.or_else(|| std::fs::read_to_string("/proc/sys/kernel/hostname").ok());
    name.unwrap_or_default().trim().to_owned()
}
