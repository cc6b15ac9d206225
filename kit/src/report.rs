//! Runs the steps within the kit's time, and leaves one report and one archive.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sim::Ending;

use crate::steps::{Kind, Step};

/// Leaves time for the archive within eight minutes.
const BUDGET: Duration = Duration::from_secs(465);
const FAILED: &str = "FAIL";

pub fn run(steps: Vec<Step>, out_dir: &Path) -> Result<ExitCode> {
    fs::create_dir_all(out_dir).with_context(|| format!("cannot create {}", out_dir.display()))?;
    let (report, archive) = (out_dir.join("report.txt"), out_dir.join("results.tar.gz"));
    ensure!(!report.exists(), "{} holds an earlier run; name another folder", out_dir.display());
    let work = tempfile::tempdir()?;
    let start = Instant::now();
    let (mut table, mut logs, mut failures) = (String::new(), String::new(), 0);
    if sim::simulated() {
        table.push_str("Simulated node: no figure here is a GPU's.\n");
    }
    for mut step in steps {
        let folder = work.path().join(&step.name);
        fs::create_dir(&folder)?;
        let began = Instant::now();
        let (ending, output) = match BUDGET.checked_sub(start.elapsed()) {
            Some(left) => sim::supervise(
                step.command.current_dir(&folder).env("RUST_BACKTRACE", "0"),
                step.timeout.min(left),
            )
            .unwrap_or_else(|error| (Ending::Failed(format!("{error:#}")), String::new())),
            None => (Ending::Failed("the kit ran out of time; use --step".into()), String::new()),
        };
        let (verdict, remark) = judge(step.kind, ending, &output);
        failures += usize::from(verdict == FAILED);
        let row = format!("{:<26}{verdict:<9}{:>4} s  {remark}", step.name, began.elapsed().as_secs());
        eprintln!("{row}");
        writeln!(table, "{row}")?;
        writeln!(logs, "==== {}\n{output}", step.name)?;
        // Written after every step, so that a run that is cut short still leaves one.
        fs::write(&report, format!("{logs}{table}"))?;
    }
    fs::copy(&report, work.path().join("report.txt"))?;
    let tar =
        Command::new("tar").arg("-czf").arg(&archive).arg("-C").args([work.path(), ".".as_ref()]).status();
    println!(
        "\nThe logs are in {}.\n\n{table}{failures} failed, in {} s",
        report.display(),
        start.elapsed().as_secs()
    );
    ensure!(tar.context("cannot run tar")?.success(), "tar could not write {}", archive.display());
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn judge(kind: Kind, ending: Ending, output: &str) -> (&'static str, String) {
    let last_line = output.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default().to_owned();
    match ending {
        // A test binary succeeds even if it ignored every test.
        Ending::Passed if last_line.is_empty() || last_line.contains("ok. 0 passed") => {
            ("skipped", last_line)
        }
        Ending::Passed if kind == Kind::Question => ("noted", last_line),
        Ending::Passed => ("pass", last_line),
        Ending::Ignored(reason) => ("skipped", reason),
        Ending::Failed(how) => {
            let error = output.lines().rfind(|line| line.starts_with("Error: ")).unwrap_or(&last_line);
            (FAILED, error.strip_prefix("Error: ").map_or_else(|| format!("{how}: {error}"), str::to_owned))
        }
    }
}

#[test]
fn only_a_check_that_ran_passes() {
    let verdict = |kind, ending, output| judge(kind, ending, output).0;
    assert_eq!(verdict(Kind::Check, Ending::Passed, "test result: ok. 10 passed; 0 failed\n\n"), "pass");
    assert_eq!(verdict(Kind::Check, Ending::Passed, "test result: ok. 0 passed; 0 failed\n\n"), "skipped");
    assert_eq!(verdict(Kind::Check, Ending::Ignored("no ncu".into()), ""), "skipped");
    assert_eq!(verdict(Kind::Check, Ending::Passed, ""), "skipped");
    assert_eq!(verdict(Kind::Question, Ending::Passed, "yes"), "noted");
    assert_eq!(verdict(Kind::Question, Ending::Failed("signal: 11".into()), ""), FAILED);
}
