//! Tests of diagnosis: the rules on snapshots, the gathering on the real kernel, and the library's errors.

mod cases;
mod errors;
mod facts;
mod files;
mod live;
mod precedence;
mod properties;
mod remedies;
mod statuses;

use sim::Test;

/// Tests that need no node, named for their module and function.
#[macro_export]
macro_rules! pure {
    ($($test:ident),* $(,)?) => {
        vec![$(sim::Test::new($crate::name(module_path!(), stringify!($test)), $test).without_node()),*]
    };
}

fn name(module: &str, test: &str) -> String {
    format!("{}::{test}", module.rsplit("::").next().unwrap())
}

fn main() -> std::process::ExitCode {
    let modules: [Vec<Test>; 8] = [
        cases::tests(),
        errors::tests(),
        files::tests(),
        live::tests(),
        precedence::tests(),
        properties::tests(),
        remedies::tests(),
        statuses::tests(),
    ];
    sim::main(modules.into_iter().flatten())
}
