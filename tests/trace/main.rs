//! Tracing, on the simulator or on a GPU.

#[macro_use]
#[allow(dead_code)]
#[path = "../cupti/driver.rs"]
mod driver;
#[path = "../../examples/common/mod.rs"]
mod common;
mod decoding;
mod faults;
mod files;
mod limits;
mod recording;
#[path = "../../benches/pipeline/records.rs"]
mod records;
mod replay;
mod scopes;
mod stopping;
mod support;

use std::process::ExitCode;

/// A test named for its module and its function.
#[macro_export]
macro_rules! test {
    ($function:ident) => {
        sim::Test::new(
            concat!(module_path!(), "::", stringify!($function)).trim_start_matches("trace::"),
            $function,
        )
    };
}

fn main() -> ExitCode {
    let tests = [
        decoding::tests(),
        faults::tests(),
        files::tests(),
        limits::tests(),
        recording::tests(),
        replay::tests(),
        scopes::tests(),
        stopping::tests(),
    ];
    sim::main(tests.into_iter().flatten())
}
