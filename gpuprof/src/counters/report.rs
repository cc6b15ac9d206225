//! Results as tables and as CSV.

use std::borrow::Cow;
use std::fs::File;
use std::path::Path;
use std::{fmt, io};

use super::{Kernel, Profile, Range, Skipped, Values};
use crate::{Error, Result};

const NCU_COLUMNS: [&str; 15] = [
    "ID",
    "Process ID",
    "Process Name",
    "Host Name",
    "Kernel Name",
    "Context",
    "Stream",
    "Block Size",
    "Grid Size",
    "Device",
    "CC",
    "Section Name",
    "Metric Name",
    "Metric Unit",
    "Metric Value",
];

/// A framework launches hundreds of kernels, which would bury the few that a filter picked.
const NAMES_FOR_A_REASON: usize = 10;

fn dimensions([x, y, z]: [u32; 3]) -> String {
    format!("({x}, {y}, {z})")
}

/// A name that cannot move a terminal's cursor.
fn printable(name: &str) -> String {
    name.replace(char::is_control, "\u{fffd}")
}

fn number(value: Option<f64>) -> String {
    match value {
        None => "n/a".to_owned(),
        Some(value) if value.fract() == 0.0 => format!("{value}"),
        Some(value) if value.abs() < 0.01 => format!("{value:.2e}"),
        Some(value) => format!("{value:.2}"),
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> = self.iter().map(|(metric, value)| (metric, number(value))).collect();
        let names = rows.iter().map(|(metric, _)| metric.name().len()).max().unwrap_or(0);
        let numbers = rows.iter().map(|(_, number)| number.len()).max().unwrap_or(0);
        let rows = rows.iter().map(|(metric, number)| {
            format!("  {:names$}  {number:>numbers$} {}", metric.name(), metric.unit()).trim_end().to_owned()
        });
        let lines: Vec<_> =
            rows.chain(self.verdicts().iter().map(|verdict| format!("  => {verdict}"))).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, grid, block) = (printable(self.name()), dimensions(self.grid()), dimensions(self.block()));
        write!(f, "{name}  grid {grid}  block {block}  GPU {}\n{}", self.device(), self.values)
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", printable(self.path()), self.values())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = f.precision().unwrap_or(usize::MAX);
        self.kernels.iter().take(tables).try_for_each(|kernel| writeln!(f, "{kernel}\n"))?;
        let launches = |skipped: &[Skipped]| skipped.iter().map(|skipped| skipped.launches).sum::<u64>();
        let profiled = self.kernels.len() as u64 + self.streamed;
        write!(f, "{profiled} profiled, {} skipped", launches(&self.skipped))?;
        if tables < self.kernels.len() {
            write!(f, "; the first {tables} are shown")?;
        }
        for group in self.skipped.chunk_by(|a, b| a.reason == b.reason) {
            let (named, rest) = group.split_at(group.len().min(NAMES_FOR_A_REASON));
            for Skipped { name, reason, launches } in named {
                write!(f, "\n  {launches} x {}: {reason}", printable(name))?;
            }
            if let Some(Skipped { reason, .. }) = rest.first() {
                write!(f, "\n  {} x other kernels: {reason}", launches(rest))?;
            }
        }
        Ok(())
    }
}

impl Profile {
    /// Saves what [`write_csv`](Self::write_csv) writes.
    pub fn save_csv(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let saved = File::create(path).and_then(|file| self.write_csv(file));
        saved.map_err(|source| Error::Io { path: path.to_owned(), source })
    }

    /// Writes a row for each kernel and metric, with the columns of `ncu --csv`. Values are in their base units, as with
    /// `--print-units base`, and a missing one is `n/a`.
    pub fn write_csv(&self, writer: impl io::Write) -> io::Result<()> {
        let mut csv = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(writer);
        csv.write_record(NCU_COLUMNS)?;
        for (id, Kernel { origin, values }) in self.kernels.iter().enumerate() {
            let launch: [Cow<'_, str>; 12] = [
                id.to_string().into(),
                origin.process.id.to_string().into(),
                as_text(&origin.process.name),
                as_text(&origin.process.host),
                as_text(&origin.name),
                origin.context.to_string().into(),
                origin.stream.to_string().into(),
                dimensions(origin.block).into(),
                dimensions(origin.grid).into(),
                origin.device.to_string().into(),
                compute_capability(&origin.chip).into(),
                "Command line profiler metrics".into(),
            ];
            for (metric, value) in values.iter() {
                let value = value.map_or_else(|| number(None), |value| value.to_string());
                csv.write_record(launch.iter().map(|cell| &**cell).chain([
                    metric.name(),
                    ncu_unit(metric.unit()),
                    &value,
                ]))?;
            }
        }
        csv.flush()
    }
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: &str) -> Cow<'_, str> {
    if cell.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{cell}").into() } else { cell.into() }
}

fn ncu_unit(unit: &str) -> &str {
    match unit {
        "percent" => "%",
        "nanosecond" => "ns",
        "instruction" => "inst",
        _ => unit,
    }
}

/// From the chip's name, since counters are collected in callbacks, where the driver may not be asked.
fn compute_capability(chip: &str) -> &'static str {
    const BY_PREFIX: [(&str, &str); 12] = [
        ("GV100", "7.0"),
        ("TU1", "7.5"),
        ("GA100", "8.0"),
        ("GA10B", "8.7"),
        ("GA10", "8.6"),
        ("AD10", "8.9"),
        ("GH100", "9.0"),
        ("GB10B", "11.0"),
        ("GB10", "10.0"),
        ("GB110", "10.3"),
        ("GB20B", "12.1"),
        ("GB20", "12.0"),
    ];
    BY_PREFIX.iter().find(|(prefix, _)| chip.starts_with(prefix)).map_or("", |(_, capability)| capability)
}
