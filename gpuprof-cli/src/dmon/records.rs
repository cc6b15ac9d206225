//! CSV and JSON lines: one record for each entity of a reading.

use std::collections::BTreeMap;
use std::io;
use std::time::SystemTime;

use gpuprof::watch::{Field, Reading, Value};
use serde::Serialize;
use serde_json::json;

#[derive(Serialize)]
struct Record<'a> {
    time: f64,
    entity: String,
    gpu: u32,
    uuid: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu_instance: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compute_instance: Option<u32>,
    values: BTreeMap<String, serde_json::Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    blanks: BTreeMap<String, String>,
}

/// Seconds since the Unix epoch, to the millisecond.
fn time(reading: &Reading) -> f64 {
    reading.time().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1000.0
}

/// The long name, since short ones are not unique.
fn name(field: Field) -> String {
    field.info().map_or_else(|| field.id().to_string(), |info| info.name.clone())
}

fn plain(value: &Value) -> serde_json::Value {
    match value {
        Value::Ratio(number) | Value::Float(number) => json!((number * 1e6).round() / 1e6),
        Value::BytesPerSecond(number) => json!(number),
        Value::Integer(number) => json!(number),
        Value::Text(text) => json!(text),
        _ => json!(null),
    }
}

pub(super) fn json(reading: &Reading, out: &mut Vec<u8>) -> io::Result<()> {
    for row in reading.rows() {
        let entity = row.entity();
        let blanks = row
            .samples()
            .filter_map(|sample| Some((name(sample.field()), sample.value().blank()?.to_string())));
        let record = Record {
            time: time(reading),
            entity: entity.to_string(),
            gpu: entity.gpu,
            uuid: entity.gpu_uuid.as_deref(),
            gpu_instance: entity.gpu_instance,
            compute_instance: entity.compute_instance,
            values: row.samples().map(|sample| (name(sample.field()), plain(sample.value()))).collect(),
            blanks: blanks.collect(),
        };
        serde_json::to_writer(&mut *out, &record)?;
        out.push(b'\n');
    }
    Ok(())
}

pub(super) fn csv(reading: &Reading, with_header: bool, out: &mut Vec<u8>) -> io::Result<()> {
    let mut out = csv::Writer::from_writer(out);
    if with_header {
        let names = reading.fields().iter().map(|&field| name(field));
        out.write_record(["time", "entity", "gpu", "uuid"].map(String::from).into_iter().chain(names))?;
    }
    for row in reading.rows() {
        let entity = row.entity();
        let uuid = cell(json!(entity.gpu_uuid));
        let start = [format!("{:.3}", time(reading)), entity.to_string(), entity.gpu.to_string(), uuid];
        out.write_record(start.into_iter().chain(row.samples().map(|sample| cell(plain(sample.value())))))?;
    }
    out.flush()
}

fn cell(value: serde_json::Value) -> String {
    match value {
        serde_json::Value::Null => String::new(),
        // A spreadsheet would run it as a formula.
        serde_json::Value::String(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => {
            format!("'{text}")
        }
        serde_json::Value::String(text) => text,
        number => number.to_string(),
    }
}
