//! `gpuprof report`: summarises or converts journals, such as a killed `gpuprof run` leaves.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpuprof::Result;
use gpuprof::trace::{Export, Info, Journal, Sink, Summarizer};

use super::output::Output;
use super::progress::Progress;
use super::spool::{self, io_error};
use super::{Rank, say};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A .gpuprof file for each process
    #[arg(required = true, value_name = "JOURNAL")]
    journals: Vec<PathBuf>,
    /// Save each as .json, .json.gz or .pftrace
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace a file that exists
    #[arg(short, long, requires = "output")]
    force: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let output = args.output.map(|path| Output::new(path, args.force)).transpose()?;
    output.iter().try_for_each(|output| output.check(false, None))?;
    // A process that was killed before its first write leaves an empty file.
    let paths = args.journals.iter().filter(|path| args.journals.len() == 1 || !is_empty(path));
    let journals = paths.map(Journal::open).collect::<Result<Vec<_>>>()?;
    let ranks: Vec<_> = journals.iter().map(|journal| journal.info().rank).collect();
    let mut summarizer = Summarizer::new();
    for journal in journals {
        let Info { rank, pid, .. } = *journal.info();
        let Some(output) = &output else {
            replay(journal, &mut summarizer, None)?;
            continue;
        };
        let folder = spool::create(Some(output.path()))?;
        let draft = output.draft(folder.path());
        replay(journal, &mut summarizer, Some(&draft))?;
        let shares_rank = ranks.iter().filter(|&&other| other == rank).count() > 1;
        let rank = rank.map(|number| Rank { number, has_peers: ranks.len() > 1 });
        let saved = output.place(&draft, rank, shares_rank.then_some(pid))?;
        say(format_args!("gpuprof: saved {}", saved.display()));
    }
    writeln!(std::io::stdout(), "{}", summarizer.summary()).map_err(crate::stdout_error)?;
    Ok(ExitCode::SUCCESS)
}

fn is_empty(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() == 0)
}

/// Gives a journal to the summarizer, and exports it to `file`. It says whether the GPU did any work.
pub fn replay(mut journal: Journal, summarizer: &mut Summarizer, file: Option<&Path>) -> Result<bool> {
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
