//! Traces a few kernels, prints where the time went, and saves the trace if a file is named.
//!
//! ```sh
//! cargo run --example trace -- steps.pftrace    # or .json, .json.gz
//! ```

mod common;

use std::process::ExitCode;

use gpuprof::trace::{scope, trace};

fn steps() -> common::Result<()> {
    let mut vectors = common::Vectors::new()?;
    for _ in 0..10 {
        let _step = scope("step");
        {
            let _forward = scope("forward");
            vectors.add()?;
            vectors.add()?;
        }
        let _backward = scope("backward");
        vectors.subtract()?;
    }
    vectors.verify(2)
}

fn main() -> ExitCode {
    let (worked, traced) = trace(steps);
    let reported = traced.and_then(|trace| {
        println!("{}", trace.summary());
        std::env::args_os().nth(1).map_or(Ok(()), |file| trace.save(file))
    });
    match (reported, worked) {
        (Err(error), _) => {
            eprintln!("{error}");
            ExitCode::from(error.exit_status())
        }
        (_, Err(error)) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
