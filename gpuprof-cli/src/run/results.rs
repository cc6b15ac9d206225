//! Turns the spool into the summary and the saved files.

use std::collections::BTreeMap;

use gpuprof::counters::Profile;
use gpuprof::trace::{Journal, Summarizer};
use gpuprof::{Error, Result};

use super::output::Output;
use super::spool::Process;
use super::{CounterArgs, Settings, report, say};

/// How many kernels' tables are printed where a file has them all.
const TABLES_BESIDE_A_FILE: usize = 10;

/// It says whether everything in the spool was dealt with.
pub fn present(settings: &Settings, output: Option<&Output>) -> Result<bool> {
    let mut processes = Process::all(settings.spool.as_ref())?;
    let (mut summarizer, mut profiles) = (Summarizer::new(), Vec::new());
    let (mut worked, mut troubles) = (Vec::new(), 0);
    // One process's trouble must not cost the others their files.
    let mut note_trouble = |pid: u32, error: Error| {
        say(format_args!("gpuprof: process {pid}: {error}"));
        troubles += 1;
    };
    for process in &mut processes {
        let draft = output.map(|output| output.draft(&process.folder));
        let outcome = if !settings.counters.metrics.is_empty() {
            let profile: Profile = process.counters.drain(..).collect();
            describe_counters(process, &profile, &settings.counters);
            let worked =
                draft.map_or(Ok(()), |draft| profile.save_csv(draft)).map(|()| profile != Profile::default());
            profiles.push(profile);
            worked
        } else if process.journal().metadata().is_ok_and(|journal| journal.len() > 0) {
            Journal::open(process.journal())
                .and_then(|journal| report::replay(journal, &mut summarizer, draft.as_deref()))
        } else {
            Ok(false)
        };
        worked.push(outcome.unwrap_or_else(|error| {
            note_trouble(process.pid, error);
            process.failed = true;
            false
        }));
    }

    // A launcher that only starts the driver gets no file. A process that died before it delivered any work does.
    let any_worked = worked.contains(&true);
    let kept = processes.iter().zip(worked).filter(|(process, worked)| {
        *worked || !any_worked && process.started && !process.finished && !process.failed
    });
    let kept: Vec<_> = kept.map(|(process, _)| process).collect();
    if kept.is_empty() {
        say(format_args!("gpuprof: {}", why_nothing(&processes, settings)));
    } else if settings.counters.metrics.is_empty() {
        say(format_args!("\n{}", summarizer.summary()));
    } else {
        let profile: Profile = profiles.into_iter().collect();
        match output {
            Some(_) => say(format_args!("\n{profile:.TABLES_BESIDE_A_FILE$}")),
            None => say(format_args!("\n{profile}")),
        }
    }

    let mut of_rank = BTreeMap::<_, usize>::new();
    kept.iter().for_each(|process| *of_rank.entry(process.rank).or_default() += 1);
    for process in &kept {
        if let Some(output) = output
            && let draft = output.draft(&process.folder)
            && draft.exists()
        {
            match output.place(&draft, process.rank, (of_rank[&process.rank] > 1).then_some(process.pid)) {
                Ok(saved) => say(format_args!("gpuprof: saved {}", saved.display())),
                Err(error) => note_trouble(process.pid, error),
            }
        }
    }
    Ok(troubles == 0)
}

/// What the tables cannot say of themselves.
fn describe_counters(process: &Process, profile: &Profile, asked: &CounterArgs) {
    if process.started && !process.finished {
        say(format_args!("gpuprof: the counters of process {} were cut short", process.pid));
    }
    if asked.count.is_none() && profile.kernels().len() as u64 >= CounterArgs::DEFAULT_COUNT {
        say(format_args!(
            "gpuprof: process {} reached the cap of {} kernels; --count raises it",
            process.pid,
            CounterArgs::DEFAULT_COUNT
        ));
    }
}

fn why_nothing(processes: &[Process], settings: &Settings) -> &'static str {
    if processes.is_empty() {
        "the program never touched the GPU"
    } else if processes.iter().any(|process| process.failed) {
        "profiling failed, for the reason above"
    } else if settings.is_windowed {
        "the program ran nothing on the GPU within the window of --delay and --duration"
    } else {
        "the program started CUDA, but ran nothing on the GPU"
    }
}
