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
    let mut journal = Journal::open(journal)?;
    let worked = copy(&mut journal, summarizer, file);
    // Also after a failure, so that the summarizer keeps this process apart from the next.
    let mut info = journal.info().clone();
    info.cut_short |= worked.is_err();
    let _ = summarizer.finish(&info);
    Ok(worked? || !info.losses.is_empty())
}

fn copy(journal: &mut Journal, summarizer: &mut Summarizer, file: Option<&Path>) -> Result<bool> {
    let mut export =
        file.map(|file| Export::create(file).map(|export| (export, io_error(file)))).transpose()?;
    let (mut progress, mut worked) =
        (Progress::new(if file.is_some() { "saving" } else { "summarising" }), false);
    while let Some(batch) = journal.next_batch()? {
        worked = worked || batch.records().any(|record| record.activity.queue().is_some());
        // A summarizer only adds up, and cannot fail.
        let _ = summarizer.write(journal.info(), &batch);
        if let Some((export, failed)) = &mut export {
            export.write(journal.info(), &batch).map_err(&*failed)?;
        }
        progress.set(journal.progress());
    }
    export.map_or(Ok(()), |(mut export, failed)| export.finish(journal.info()).map_err(failed))?;
    Ok(worked)
}
