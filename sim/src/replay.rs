//! Turns a trace that Kineto wrote into the recording that `cupti_replay.c` delivers.

use std::fmt::Write;
use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Kineto's words for CUPTI's kinds of copy and of memory, in the order of their values.
const COPY_KINDS: [&str; 11] =
    ["", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"];
const MEMORY_KINDS: [&str; 6] = ["", "Pageable", "Pinned", "Device", "Array", "Managed"];

struct Entry<'a> {
    letter: char,
    start: u64,
    duration: u64,
    /// The correlation, the place and the details, in the order that the C side lists.
    numbers: [u64; 12],
    name: &'a str,
}

/// Reads Chrome JSON, plain or gzipped.
pub(crate) fn convert(trace: &Path) -> Result<String> {
    let mut bytes = fs::read(trace)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let compressed = std::mem::take(&mut bytes);
        flate2::read::MultiGzDecoder::new(&*compressed).read_to_end(&mut bytes)?;
    }
    let trace: Value = serde_json::from_slice(&bytes)?;
    let events = trace["traceEvents"].as_array().context("it has no traceEvents")?;
    let mut entries: Vec<Entry> = events.iter().filter_map(entry).collect();
    ensure!(entries.iter().any(|entry| entry.letter == 'K'), "it holds no kernel");
    entries.sort_by_key(|entry| entry.start);
    let mut recording = String::new();
    for entry in &entries {
        let start = entry.start - entries[0].start;
        write!(recording, "{} {start} {}", entry.letter, start + entry.duration)?;
        entry.numbers.iter().try_for_each(|number| write!(recording, " {number}"))?;
        write!(recording, " {}\0", entry.name.replace('\0', ""))?;
    }
    Ok(recording)
}

fn entry(event: &Value) -> Option<Entry<'_>> {
    let (name, args) = (event["name"].as_str()?, &event["args"]);
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    let on_gpu = ["correlation", "device", "context", "stream"].map(|key| number(&args[key]));
    let on_cpu = [&args["correlation"], &event["tid"], &args["cbid"], &Value::Null].map(number);
    // As in "Memcpy DtoH (Device -> Pinned)" and "Memset (Device)".
    let word = |index: usize, words: &[&str]| {
        let word = name.split([' ', '(', ')']).filter(|word| !word.is_empty()).nth(index);
        words.iter().position(|known| Some(*known) == word).unwrap_or(0) as u64
    };
    let bytes = number(&args["bytes"]);
    let (letter, place, details) = match event["cat"].as_str()? {
        "kernel" => {
            let shape =
                ["grid", "block"].into_iter().flat_map(|key| (0..3).map(move |axis| &args[key][axis]));
            (
                'K',
                on_gpu,
                shape.chain([&args["shared memory"], &args["registers per thread"]]).map(number).collect(),
            )
        }
        "gpu_memcpy" => {
            ('C', on_gpu, vec![bytes, word(1, &COPY_KINDS), word(2, &MEMORY_KINDS), word(4, &MEMORY_KINDS)])
        }
        "gpu_memset" => ('F', on_gpu, vec![bytes, 0, 0, word(1, &MEMORY_KINDS)]),
        "cuda_driver" => ('D', on_cpu, vec![]),
        "cuda_runtime" => ('R', on_cpu, vec![]),
        "user_annotation" => ('N', on_cpu, vec![]),
        _ => return None,
    };
    let mut all = place.into_iter().chain(details);
    let numbers = std::array::from_fn(|_| all.next().unwrap_or(0));
    Some(Entry {
        letter,
        start: nanoseconds(&event["ts"])?,
        duration: nanoseconds(&event["dur"])?,
        numbers,
        name,
    })
}

/// Scales the whole microseconds apart from the fraction, since their product does not fit a double.
fn nanoseconds(microseconds: &Value) -> Option<u64> {
    let value = microseconds.as_f64()?;
    (value as u64).checked_mul(1000)?.checked_add((value.fract() * 1000.0).round() as u64)
}
