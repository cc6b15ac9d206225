//! `gpuprof metrics`: the hardware metrics of a chip.

use std::io::{BufWriter, Write};
use std::process::ExitCode;

use gpuprof::Result;
use gpuprof::counters::{Catalog, Description, Preset};

/// The chip that is listed where there is no GPU to ask.
const DEFAULT_CHIP: &str = "GH100";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A metric or preset to describe, or text to look for; `*` stands for any text and `|` separates alternatives
    #[arg(conflicts_with = "passes")]
    pattern: Option<String>,
    /// The chip, such as GA100 or GH100 [default: the first GPU's, or GH100 where there is none]
    #[arg(long)]
    chip: Option<String>,
    /// Count the passes that these metrics or presets need together
    #[arg(long, value_name = "A,B")]
    passes: Vec<String>,
    /// List the chips that this CUPTI knows
    #[arg(long, exclusive = true)]
    chips: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let lines = if args.chips { Catalog::chips()? } else { lines(&args, &catalog(args.chip.as_deref())?)? };
    let mut out = BufWriter::new(std::io::stdout().lock());
    lines
        .iter()
        .try_for_each(|line| writeln!(out, "{line}"))
        .and_then(|()| out.flush())
        .map_err(crate::stdout_error)?;
    Ok(ExitCode::SUCCESS)
}

fn catalog(chip: Option<&str>) -> Result<Catalog> {
    match chip {
        Some(chip) => Catalog::for_chip(chip),
        None => Catalog::for_device(0).or_else(|_| {
            let catalog = Catalog::for_chip(DEFAULT_CHIP)?;
            eprintln!(
                "gpuprof: no GPU could name its chip, so this is {DEFAULT_CHIP}; choose another with --chip"
            );
            Ok(catalog)
        }),
    }
}

fn lines(args: &Args, catalog: &Catalog) -> Result<Vec<String>> {
    if !args.passes.is_empty() {
        return Ok(vec![
            format!("chip: {}", catalog.chip()),
            format!("passes: {}", catalog.passes(&args.passes)?),
        ]);
    }
    let pattern = args.pattern.as_deref().unwrap_or_default();
    let found = match pattern.parse::<Preset>() {
        // These two are also words to look for.
        Ok(Preset::Memory | Preset::Tensor) | Err(_) => catalog.search(pattern)?,
        Ok(preset) => {
            preset.metrics(catalog).iter().map(|name| catalog.describe(name)).collect::<Result<_>>()?
        }
    };
    match (found.as_slice(), catalog.describe(pattern)) {
        ([] | [_], Ok(metric)) => details(catalog, &metric),
        ([], Err(error)) => Err(error),
        ([only], _) => details(catalog, only),
        _ => Ok(table(&found)),
    }
}

fn table(metrics: &[Description]) -> Vec<String> {
    // A few very long names must not push every row's text off the screen.
    let width = metrics.iter().map(|metric| metric.name.len()).max().unwrap_or(0).min(60);
    let units = metrics.iter().map(|metric| metric.unit.len()).max().unwrap_or(0).min(12);
    metrics
        .iter()
        .map(|Description { name, unit, text, .. }| format!("{name:width$}  {unit:units$}  {text}"))
        .collect()
}

fn details(catalog: &Catalog, metric: &Description) -> Result<Vec<String>> {
    Ok(vec![
        metric.name.clone(),
        format!("  {}", metric.text),
        format!("  chip:     {}", catalog.chip()),
        format!("  kind:     {}", metric.kind),
        format!("  unit:     {}", if metric.unit.is_empty() { "none" } else { &metric.unit }),
        format!("  suffixes: {}", catalog.suffixes(metric)?.join(" ")),
    ])
}
