//! `gpuprof dmon`.

mod records;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use gpuprof::watch::{Entities, Field, Reading, Route, Watch};
use gpuprof::{Error, Result};

use crate::stdout_error;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Fields by id or name, with commas: 1001,1002 or 1001-1004 or gract,sm_active
    #[arg(short = 'e', long = "field-id", value_name = "IDS", required_unless_present = "list")]
    fields: Vec<String>,
    /// GPUs and MIG instances: 0,1 or i:7 or */* [default: those that this process may use]
    #[arg(short = 'i', long = "entity-id", value_name = "GPUS", allow_negative_numbers = true)]
    entities: Option<Entities>,
    /// Milliseconds between readings, 100 at least
    #[arg(short, long, value_name = "MS", default_value_t = 1000, value_parser = number)]
    delay: u64,
    /// How many readings to print; 0 is for ever [default: 0, and 1 for prometheus]
    #[arg(short, long, value_name = "N", value_parser = number)]
    count: Option<u64>,
    /// List the fields' names and ids
    #[arg(short, long, conflicts_with_all = ["fields", "entities", "delay", "count", "format"])]
    list: bool,
    /// Use the host engine at HOST, HOST:PORT or a socket's path
    #[arg(long, value_name = "ADDR", group = "route")]
    host: Option<String>,
    /// Use an engine inside this process
    #[arg(long, group = "route")]
    embedded: bool,
    /// Use NVML, which has the DCP fields from Hopper on
    #[arg(long, group = "route")]
    nvml: bool,
    /// Milliseconds for which the engine may stay silent [default: 4000]
    #[arg(long, value_name = "MS", value_parser = number)]
    timeout: Option<u64>,
    /// How to print
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
    /// Spell Prometheus's host label `Hostname`, as dcgm-exporter did before May 2026
    #[arg(long)]
    legacy_hostname: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// As dcgmi dmon
    Table,
    /// A header, then a row for each entity and reading
    Csv,
    /// An object a line, for each entity and reading
    #[value(alias = "jsonl")]
    Json,
    /// As dcgm-exporter
    Prometheus,
}

fn number(text: &str) -> std::result::Result<u64, &'static str> {
    text.trim().parse().map_err(|_| "give a whole number, with no unit")
}

fn fields(list: &str) -> Result<Vec<Field>> {
    let names = list.split(|letter: char| matches!(letter, ',' | '\u{feff}') || letter.is_whitespace());
    let range = |name: &str| {
        let (first, last) = name.split_once('-')?;
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?).filter(|ids| !ids.is_empty())
    };
    let mut fields = Vec::new();
    for name in names.filter(|name| !name.is_empty()) {
        match range(name) {
            Some(ids) => fields.extend(ids.map(Field::new)),
            None => fields.push(name.parse()?),
        }
    }
    Ok(fields)
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.list {
        return print(table::list).map(|()| ExitCode::SUCCESS);
    }
    // Nothing is buffered between readings, and an engine forgets a client that has gone.
    signal_hook::flag::register_conditional_shutdown(libc::SIGINT, 0, Arc::new(AtomicBool::new(true)))
        .map_err(|error| Error::Incomplete(format!("cannot handle Ctrl-C: {error}")))?;

    let mut watcher = args.watch()?.start()?;
    let count = args.count.unwrap_or((args.format == Format::Prometheus).into());
    let (mut printed, mut skipped) = (0, 0);
    // An error takes a reading's turn, so that a run with a count ends even if the engine never comes back.
    for turn in (1..).take_while(|&turn| count == 0 || turn <= count) {
        match watcher.next() {
            Some(Ok(reading)) => {
                print(|out| args.render(&reading, printed, out))?;
                printed += 1;
            }
            Some(Err(error @ (Error::PermissionDenied(_) | Error::Conflict(_)))) => return Err(error),
            Some(Err(error)) if turn == count => return Err(error),
            Some(Err(error)) => warn(error.to_string().lines().next().unwrap_or_default()),
            None => return Err(Error::Incomplete("the watch has ended".into())),
        }
        let lost = watcher.skipped() - skipped;
        if lost > 0 {
            warn(&format!("{lost} readings were skipped, because the output was not read in time"));
            skipped += lost;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn watch(&self) -> Result<Watch> {
        let fields = fields(&self.fields.join(","))?;
        let entities = self.entities.clone().unwrap_or_default();
        let mut watch = Watch::new(fields).entities(entities).every(Duration::from_millis(self.delay));
        let local = self.embedded.then_some(Route::Embedded).or(self.nvml.then_some(Route::Nvml));
        if let Some(route) = self.host.clone().map(Route::Engine).or(local) {
            watch = watch.route(route);
        }
        if let Some(timeout) = self.timeout {
            watch = watch.timeout(Duration::from_millis(timeout));
        }
        Ok(watch)
    }

    fn render(&self, reading: &Reading, earlier: usize, out: &mut Vec<u8>) -> io::Result<()> {
        match self.format {
            Format::Table => table::reading(reading, earlier, out),
            Format::Csv => records::csv(reading, earlier == 0, out),
            Format::Json => records::json(reading, out),
            Format::Prometheus => {
                let page = reading.prometheus();
                let page = if self.legacy_hostname { page.legacy_hostname() } else { page };
                write!(out, "{}{page}", if earlier == 0 { "" } else { "\n" })
            }
        }
    }
}

/// Writes in one piece, so that Ctrl-C leaves no half of a reading.
fn print(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> Result<()> {
    let mut text = Vec::new();
    render(&mut text).and_then(|()| io::stdout().write_all(&text)).map_err(stdout_error)
}

fn warn(message: &str) {
    let _ = writeln!(anstream::stderr(), "warning: {message}");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ids_may_come_as_ranges() {
        assert_eq!(fields("1001-1003,tenso").unwrap(), Field::DCP);
        assert!(fields("1004-1001").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_list_gives_its_fields_however_it_is_typed(
            start in "\u{feff}?[ \r\n]*",
            items in prop::collection::vec((1001..=1016u16, 0..4usize, "[, \t\r\n]{1,3}"), 0..8),
        ) {
            let mut list = start;
            for (id, spelling, gap) in &items {
                let info = Field::new(*id).info().unwrap();
                let spellings = [id.to_string(), info.name.to_uppercase(), info.short_name.to_lowercase(), info.name.clone()];
                list.extend([&*spellings[*spelling], gap]);
            }
            prop_assert!(fields(&list).unwrap().iter().map(|field| field.id()).eq(items.iter().map(|item| item.0)));
        }
    }
}
