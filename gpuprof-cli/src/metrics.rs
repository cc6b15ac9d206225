//! `gpuprof metrics`.

use std::process::ExitCode;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn run(_args: Args) -> gpuprof::Result<ExitCode> {
    Err(gpuprof::Error::InvalidInput("`gpuprof metrics` is not built yet".into()))
}
