//! Tests of `gpuprof run` and `gpuprof report`.

#[path = "../../../examples/common/mod.rs"]
mod common;
mod counters;
mod files;
mod program;
mod signals;
mod support;
mod tracing;

use std::process::ExitCode;

/// A test named for its module and its function.
#[macro_export]
macro_rules! test {
    ($function:ident) => {
        sim::Test::new(
            concat!(module_path!(), "::", stringify!($function)).trim_start_matches("run::"),
            $function,
        )
    };
}

fn main() -> ExitCode {
    let tests = [tracing::tests(), counters::tests(), signals::tests(), files::tests()];
    sim::main(tests.into_iter().flatten().chain([sim::Test::role("program", program::run)]))
}
