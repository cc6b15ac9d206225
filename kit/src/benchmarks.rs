//! Runs a criterion benchmark in short rounds, so that each member alternates with its baseline.

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail};
use sim::Ending;

use crate::steps::argument;

const ROUNDS: usize = 3;
const OPTIONS: &str = "--bench --output-format bencher --noplot --nresamples 1001 --sample-size 10 \
                       --warm-up-time 0.1 --measurement-time 0.3";

/// The name and value in each of criterion's lines, such as `test walk ... bench: 1,024 ns/iter (+/- 3)`.
fn results(output: &str) -> impl Iterator<Item = (&str, f64)> {
    output.split("test ").skip(1).filter_map(|entry| {
        let (name, rest) = entry.split_once(" ... ")?;
        let value = rest.split_once("bench:")?.1.split_whitespace().next()?;
        Some((name, value.replace(',', "").parse().ok()?))
    })
}

/// Times, instructions and bytes have no common baseline.
fn has_baseline(name: &str) -> bool {
    !name.starts_with("kernels")
}

/// Prints each member's best round as a ratio to that of the first member of its group.
pub fn benchmark() -> Result<()> {
    let mut best: Vec<(String, f64)> = Vec::new();
    let mut last_line = String::new();
    for _ in 0..ROUNDS {
        let mut command = Command::new(argument()?);
        let scratch = tempfile::tempdir()?;
        command.args(OPTIONS.split(' ')).env("CRITERION_HOME", scratch.path());
        let (ending, output) = sim::supervise(&mut command, Duration::from_secs(60))?;
        print!("{output}");
        match ending {
            Ending::Passed => last_line = output.lines().last().unwrap_or_default().to_owned(),
            Ending::Ignored(reason) => sim::ignore(reason),
            Ending::Failed(how) => bail!("{how}"),
        }
        for (name, value) in results(&output) {
            match best.iter_mut().find(|(known, _)| known == name) {
                Some((_, least)) => *least = least.min(value),
                None => best.push((name.to_owned(), value)),
            }
        }
        if !best.iter().any(|(name, _)| has_baseline(name)) {
            break;
        }
    }
    if best.is_empty() {
        sim::ignore(format!("it measured nothing: {last_line}"));
    }
    let groups =
        best.chunk_by(|(a, _), (b, _)| a.rsplit_once('/').map(|a| a.0) == b.rsplit_once('/').map(|b| b.0));
    let ratios = groups.flat_map(|group| {
        group.iter().map(|(name, value)| match has_baseline(name) {
            true => format!("{name} {:.2}x", value / group[0].1),
            false => format!("{name} {value}"),
        })
    });
    println!("{}", ratios.collect::<Vec<_>>().join(", "));
    Ok(())
}

#[test]
fn reads_criterions_lines() {
    let output = "test a/raw ... bench:       1,024 ns/iter (+/- 3)\ntest a/safe ... \nWarning\nbench: 7 ns/iter (+/- 0)\n";
    assert_eq!(results(output).collect::<Vec<_>>(), [("a/raw", 1024.0), ("a/safe", 7.0)]);
}
