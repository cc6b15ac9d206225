//! Turns the spool into the summary and the saved files.

use std::fs::File;
use std::path::Path;

use gpuprof::Result;
use gpuprof::counters::Profile;
use gpuprof::trace::Summarizer;

use super::output::Output;
use super::spool::{Process, io_error};
use super::{CounterArgs, Settings, report, say};

/// How many kernels' tables are printed where a file has them all.
const TABLES_BESIDE_A_FILE: usize = 10;

pub fn present(settings: &Settings, output: Option<&Output>) -> Result<()> {
    let mut processes = Process::all(settings.spool.as_ref())?;
    let (mut summarizer, mut profiles) = (Summarizer::new(), Vec::new());
    let mut worked = Vec::new();
    for process in &mut processes {
        let draft = output.map(|output| output.draft(&process.folder));
        worked.push(if settings.counters.metrics.is_empty() {
            process.journal().exists()
                && report::replay(&process.journal(), &mut summarizer, draft.as_deref())?
        } else {
            let profile: Profile = process.counters.drain(..).collect();
            draft.map_or(Ok(()), |draft| write_csv(&profile, &draft))?;
            describe_counters(process, &profile, &settings.counters);
            let worked = profile != Profile::default();
            profiles.push(profile);
            worked
        });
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
        let tables = if output.is_some() { TABLES_BESIDE_A_FILE } else { u16::MAX.into() };
        say(format_args!("\n{:.tables$}", profiles.into_iter().collect::<Profile>()));
    }

    let Some(output) = output else { return Ok(()) };
    for process in &kept {
        let draft = output.draft(&process.folder);
        let has_twin = kept.iter().filter(|other| other.rank == process.rank).count() > 1;
        if draft.exists() {
            let saved = output.place(&draft, process.rank, has_twin.then_some(process.pid))?;
            say(format_args!("gpuprof: saved {}", saved.display()));
        }
    }
    Ok(())
}

fn write_csv(profile: &Profile, path: &Path) -> Result<()> {
    File::create(path).and_then(|file| profile.write_csv(file)).map_err(io_error(path))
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
