//! `gpuprof report`: summarises or converts a journal, such as a killed `gpuprof run` leaves.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpuprof::Result;
use gpuprof::trace::{Export, Journal, Sink, Summarizer};

use super::output::Output;
use super::progress::Progress;
use super::spool::{self, io_error};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A .gpuprof file
    journal: PathBuf,
    /// Save it as .json, .json.gz or .pftrace
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace a file that exists
    #[arg(short, long, requires = "output")]
    force: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut summarizer = Summarizer::new();
    match args.output.map(|path| Output::new(path, args.force)).transpose()? {
        None => drop(replay(&args.journal, &mut summarizer, None)?),
        Some(output) => {
            output.check(false, None)?;
            let folder = spool::create(Some(output.path()))?;
            let draft = output.draft(folder.path());
            replay(&args.journal, &mut summarizer, Some(&draft))?;
            output.place(&draft, None, None)?;
        }
    }
    writeln!(std::io::stdout(), "{}", summarizer.summary()).map_err(crate::stdout_error)?;
    Ok(ExitCode::SUCCESS)
}

/// Gives a journal to the summarizer, and exports it to `file`. It says whether the GPU did any work.
pub fn replay(journal: &Path, summarizer: &mut Summarizer, file: Option<&Path>) -> Result<bool> {
    let failed = io_error(file.unwrap_or(journal));
    let (mut journal, mut export) = (Journal::open(journal)?, file.map(Export::create).transpose()?);
    let mut sinks: Vec<&mut dyn Sink> = vec![summarizer];
    sinks.extend(export.as_mut().map(|export| export as &mut dyn Sink));
    let (mut progress, mut worked) =
        (Progress::new(if file.is_some() { "saving" } else { "summarising" }), false);
    while let Some(batch) = journal.next_batch()? {
        worked = worked || batch.records().any(|record| record.activity.queue().is_some());
        sinks.iter_mut().try_for_each(|sink| sink.write(journal.info(), &batch)).map_err(&failed)?;
        progress.set(journal.progress());
    }
    sinks.iter_mut().try_for_each(|sink| sink.finish(journal.info())).map_err(&failed)?;
    Ok(worked || !journal.info().losses.is_empty())
}
