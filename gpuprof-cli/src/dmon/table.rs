//! The layout of `dcgmi dmon` 4.

use std::io::{self, Write};

use gpuprof::watch::{Field, FieldInfo, Reading};

/// The header comes again after this many readings.
const PAGE: usize = 14;

pub(super) fn reading(reading: &Reading, earlier: usize, out: &mut Vec<u8>) -> io::Result<()> {
    let fields = reading.fields();
    if earlier == 0 || (earlier > PAGE && earlier % PAGE == 1) {
        line("#Entity", fields.iter().map(|&field| (field, field.to_string())), out)?;
        let unit = |field: Field| field.info().map(|info| info.unit.clone()).unwrap_or_default();
        line("ID", fields.iter().map(|&field| (field, unit(field))), out)?;
    }
    reading.rows().try_for_each(|row| {
        let cells = row.samples().map(|sample| (sample.field(), sample.value().to_string()));
        line(&row.entity().to_string(), cells, out)
    })
}

fn line(first: &str, cells: impl Iterator<Item = (Field, String)>, out: &mut Vec<u8>) -> io::Result<()> {
    write!(out, "{first:16}")?;
    for (field, text) in cells {
        // dcgmi cuts a long value short. Here it pushes the rest of the line along instead.
        let width = field.info().map_or(5, |info| info.width) + 6;
        write!(out, "{:width$}  ", text.replace(char::is_control, " "))?;
    }
    writeln!(out)
}

pub(super) fn list(out: &mut Vec<u8>) -> io::Result<()> {
    let rule = "_".repeat(80);
    writeln!(out, "{rule}\n{:50}{:20}Field ID\n{rule}", "Long Name", "Short Name")?;
    FieldInfo::all()
        .iter()
        .try_for_each(|info| writeln!(out, "{:49} {:20}{}", info.name, info.short_name, info.field.id()))
}
