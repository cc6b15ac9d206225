//! A plain cudarc program with no profiling in it, to try `gpuprof run` on.

mod common;

use std::process::ExitCode;

fn run() -> common::Result<()> {
    let mut vectors = common::Vectors::new()?;
    vectors.add()?;
    vectors.verify(4)
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("vector_add: {error}");
        return ExitCode::FAILURE;
    }
    println!("added 50000 elements");
    ExitCode::SUCCESS
}
