//! Sets of metrics that answer a question, and the answers.

use std::fmt;
use std::str::FromStr;

use super::{Catalog, Values};
use crate::Error;

/// One quantity, under each name that it has on some chip. The first that a chip has is collected; a chip with none,
/// such as a Jetson asked for DRAM, goes without.
type Quantity = &'static [&'static str];

const DURATION: Quantity = &["gpu__time_duration.sum"];
const COMPUTE: Quantity = &["sm__throughput.avg.pct_of_peak_sustained_elapsed"];
const MEMORY: Quantity = &["gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"];
const DRAM: Quantity = &["dram__throughput.avg.pct_of_peak_sustained_elapsed"];
const L2: Quantity = &["lts__throughput.avg.pct_of_peak_sustained_elapsed"];
const L1: Quantity = &["l1tex__throughput.avg.pct_of_peak_sustained_elapsed"];
const READ: Quantity = &["dram__bytes_read.sum", "dram__bytes_op_read.sum"];
const WRITTEN: Quantity = &["dram__bytes_write.sum", "dram__bytes_op_write.sum"];
const L2_HITS: Quantity = &["lts__t_sector_hit_rate.pct"];
const L1_HITS: Quantity = &["l1tex__t_sector_hit_rate.pct"];
const OCCUPANCY: Quantity = &["sm__warps_active.avg.pct_of_peak_sustained_active"];
const WARPS: Quantity = &["sm__warps_active.avg.per_cycle_active"];
const SM_ACTIVE: Quantity = &["sm__cycles_active.avg.pct_of_peak_sustained_elapsed"];
const TENSOR: Quantity = &["sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"];
const FMAS: Quantity = &["smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"];
const ADDS: Quantity = &["smsp__sass_thread_inst_executed_op_fadd_pred_on.sum"];
const MULS: Quantity = &["smsp__sass_thread_inst_executed_op_fmul_pred_on.sum"];
const PEAK_FMAS: Quantity = &["sm__sass_thread_inst_executed_op_ffma_pred_on.sum.peak_sustained_elapsed"];
const BYTES: Quantity = &["dram__bytes.sum", "lts__t_bytes.sum"];
const PEAK_BYTES: Quantity =
    &["dram__bytes.sum.peak_sustained_elapsed", "lts__t_bytes.sum.peak_sustained_elapsed"];

/// With both compute and memory under this share of their peaks, a kernel is mostly waiting.
const BUSY_PERCENT: f64 = 60.0;

/// A set of metrics that answers one question, on every chip from Turing to Blackwell.
///
/// It parses from, and prints as, `speed-of-light`, `memory`, `occupancy`, `tensor` or `roofline`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Preset {
    /// Is the kernel bound by compute, by memory or by latency, and how near is it to the peak?
    SpeedOfLight,
    /// Which level of memory is busiest, and how often do the caches hit?
    Memory,
    /// How full were the SMs, and for how much of the time?
    Occupancy,
    /// How much of the time were the tensor cores at work?
    Tensor,
    /// Where is the kernel on the FP32 roofline?
    Roofline,
}

impl Preset {
    /// Every preset.
    pub const ALL: &[Self] =
        &[Self::SpeedOfLight, Self::Memory, Self::Occupancy, Self::Tensor, Self::Roofline];

    /// The metrics that it stands for on one chip.
    pub fn metrics(self, catalog: &Catalog) -> Vec<&'static str> {
        let quantities: &[Quantity] = match self {
            Self::SpeedOfLight => &[DURATION, COMPUTE, MEMORY],
            Self::Memory => &[DURATION, DRAM, L2, L1, READ, WRITTEN, L2_HITS, L1_HITS],
            Self::Occupancy => &[DURATION, OCCUPANCY, WARPS, SM_ACTIVE],
            Self::Tensor => &[DURATION, TENSOR],
            Self::Roofline => &[DURATION, FMAS, ADDS, MULS, PEAK_FMAS, BYTES, PEAK_BYTES],
        };
        quantities.iter().filter_map(|names| names.iter().copied().find(|name| catalog.has(name))).collect()
    }

    pub(super) fn verdict(self, values: &Values) -> Option<String> {
        let get = |quantity: Quantity| quantity.iter().find_map(|name| values.get(name));
        Some(match self {
            Self::SpeedOfLight => {
                let (compute, memory) = (get(COMPUTE)?, get(MEMORY)?);
                let (bound, share) = if memory > compute { ("memory", memory) } else { ("compute", compute) };
                format!("{} bound, {share:.0}% of peak", if share < BUSY_PERCENT { "latency" } else { bound })
            }
            Self::Memory => {
                let levels = [("L1", get(L1)), ("L2", get(L2)), ("DRAM", get(DRAM))].into_iter();
                let (level, share) = levels
                    .filter_map(|(level, share)| Some((level, share?)))
                    .max_by(|a, b| a.1.total_cmp(&b.1))?;
                format!("{level} is busiest, {share:.0}% of peak; {:.0}% of L2 lookups hit", get(L2_HITS)?)
            }
            Self::Occupancy => {
                format!(
                    "{:.0}% of warp slots filled; SMs active {:.0}% of the time",
                    get(OCCUPANCY)?,
                    get(SM_ACTIVE)?
                )
            }
            Self::Tensor => match get(TENSOR)? {
                0.0 => "tensor cores unused".to_owned(),
                share => format!("tensor cores active {share:.1}% of the time"),
            },
            Self::Roofline => {
                let flops = 2.0 * get(FMAS)? + get(ADDS)? + get(MULS)?;
                roofline(flops, 2.0 * get(PEAK_FMAS)?, get(BYTES)?, get(PEAK_BYTES)?)?
            }
        })
    }

    fn name(self) -> &'static str {
        match self {
            Self::SpeedOfLight => "speed-of-light",
            Self::Memory => "memory",
            Self::Occupancy => "occupancy",
            Self::Tensor => "tensor",
            Self::Roofline => "roofline",
        }
    }
}

/// The peaks are what the GPU could have done in the kernel's time. The roof that a kernel lies under is that of the
/// resource of which it used the larger share.
fn roofline(flops: f64, peak_flops: f64, bytes: f64, peak_bytes: f64) -> Option<String> {
    if peak_flops <= 0.0 || peak_bytes <= 0.0 {
        return None;
    }
    let (compute, memory) = (100.0 * flops / peak_flops, 100.0 * bytes / peak_bytes);
    let (roof, share) = if memory > compute { ("memory", memory) } else { ("FP32", compute) };
    let intensity = match (flops, bytes) {
        (0.0, _) => "no FP32 arithmetic".to_owned(),
        (_, 0.0) => "no memory traffic".to_owned(),
        _ => format!("{:.2} FLOP/byte, ridge at {:.1}", flops / bytes, peak_flops / peak_bytes),
    };
    Some(format!("{share:.0}% of the {roof} roof; {intensity}"))
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let letters = |text: &str| text.replace(['-', '_', ' '], "").to_ascii_lowercase();
        let found = Self::ALL.iter().find(|preset| letters(preset.name()) == letters(text.trim()));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|preset| preset.name()).collect();
            Error::InvalidInput(format!("no preset is named {text:?}; there are {}", names.join(", ")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Metric;
    use super::*;

    fn verdict(preset: Preset, given: &[(Quantity, f64)]) -> Option<String> {
        let metrics = given.iter().map(|(names, _)| Metric::new(names[0].into(), String::new())).collect();
        Values::new(metrics, &[preset], given.iter().map(|(_, value)| *value).collect())
            .verdicts()
            .first()
            .cloned()
    }

    #[test]
    fn speed_of_light_names_the_limit() {
        let of = |compute, memory| verdict(Preset::SpeedOfLight, &[(COMPUTE, compute), (MEMORY, memory)]);
        assert_eq!(of(20.0, 91.2).unwrap(), "memory bound, 91% of peak");
        assert_eq!(of(75.0, 61.0).unwrap(), "compute bound, 75% of peak");
        assert_eq!(of(12.0, 30.0).unwrap(), "latency bound, 30% of peak");
        assert_eq!(of(f64::NAN, 91.0), None);
    }

    #[test]
    fn memory_needs_no_dram() {
        let said = verdict(Preset::Memory, &[(L1, 10.0), (L2, 55.0), (L2_HITS, 80.0)]);
        assert_eq!(said.unwrap(), "L2 is busiest, 55% of peak; 80% of L2 lookups hit");
    }

    #[test]
    fn the_roofline_turns_at_the_ridge() {
        let of = |fmas, bytes| {
            let given = [
                (FMAS, fmas),
                (ADDS, 0.0),
                (MULS, 0.0),
                (PEAK_FMAS, 1000.0),
                (BYTES, bytes),
                (PEAK_BYTES, 100.0),
            ];
            verdict(Preset::Roofline, &given).unwrap()
        };
        assert_eq!(of(40.0, 80.0), "80% of the memory roof; 1.00 FLOP/byte, ridge at 20.0");
        assert_eq!(of(500.0, 10.0), "50% of the FP32 roof; 100.00 FLOP/byte, ridge at 20.0");
        assert_eq!(of(0.0, 10.0), "10% of the memory roof; no FP32 arithmetic");
    }

    #[test]
    fn names_parse_as_people_type_them() {
        assert_eq!(" Speed_of_Light\n".parse::<Preset>().unwrap(), Preset::SpeedOfLight);
        assert!("fast".parse::<Preset>().unwrap_err().to_string().contains("roofline"));
    }
}
