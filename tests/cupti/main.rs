//! Callbacks, counters and the loading of CUPTI, on the simulator or on a GPU.

#[macro_use]
mod driver;
mod benchmarks;
mod callbacks;
mod catalog;
#[path = "../../examples/common/mod.rs"]
mod common;
mod counters;
mod crowding;
mod examples;
mod faults;
mod loading;
mod ranges;
mod teardown;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: callbacks::Counting = callbacks::Counting;

/// A test named for its module and its function.
#[macro_export]
macro_rules! test {
    ($function:ident) => {
        sim::Test::new(
            concat!(module_path!(), "::", stringify!($function)).trim_start_matches("cupti::"),
            $function,
        )
    };
}

fn main() -> ExitCode {
    let tests = [
        benchmarks::tests(),
        callbacks::tests(),
        catalog::tests(),
        counters::tests(),
        crowding::tests(),
        examples::tests(),
        faults::tests(),
        loading::tests(),
        ranges::tests(),
        teardown::tests(),
    ];
    sim::main(tests.into_iter().flatten())
}
