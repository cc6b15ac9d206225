//! Tests of `gpuprof doctor`.

mod broken;
mod nodes;
mod output;

use std::process::{Command, ExitCode, Output};

use serde_json::Value;

fn main() -> ExitCode {
    sim::main(
        [vec![sim::engine::role()], broken::tests(), nodes::tests(), output::tests()].into_iter().flatten(),
    )
}

fn doctor(arguments: &[&str]) -> Command {
    let mut command = sim::cli();
    command.arg("doctor").args(arguments);
    command
}

/// The doctor with all the time that a loaded machine needs.
fn patient() -> Command {
    doctor(&["--json", "--timeout", "60"])
}

/// What `doctor --json` printed, and how it exited.
#[derive(Debug)]
struct Run {
    json: Value,
    status: i32,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let json =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output:?}"));
        Self { json, status: output.status.code().expect("it was not killed") }
    }
}

impl Run {
    fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// For tracing, counters and DCP fields: the cause of failure, else the route, else `ok`.
    fn checks(&self) -> Vec<&str> {
        let checks = self.json["checks"].as_array().unwrap().iter();
        checks
            .map(|check| {
                let otherwise = if check["works"] == true { "ok" } else { "not tried" };
                check["cause"].as_str().or(check["route"].as_str()).unwrap_or(otherwise)
            })
            .collect()
    }

    #[track_caller]
    fn assert(&self, checks: [&str; 3], status: i32) {
        assert_eq!((self.checks(), self.status), (checks.to_vec(), status), "{:#}", self.json);
    }
}

/// Lets the doctor look for a host engine at DCGM's default address, where it can find only this test's.
fn isolate() {
    sim::engine::isolate().unwrap();
    // SAFETY: this process has one thread.
    unsafe { std::env::remove_var("GPUPROF_DCGM_HOST") };
}
