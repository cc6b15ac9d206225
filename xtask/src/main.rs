//! Development commands, run as `cargo xtask`.

mod abi;
mod bindings;
mod simulate;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development commands for gpuprof")]
enum Task {
    /// Compares the DCGM declarations with NVIDIA's headers
    Abi(abi::Args),
    /// Regenerates the committed bindings
    Bindings(bindings::Args),
    /// Runs a command on a simulated GPU node
    Sim(simulate::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Abi(args) => abi::run(args),
        Task::Bindings(args) => bindings::run(args),
        Task::Sim(args) => simulate::run(args),
    }
}
