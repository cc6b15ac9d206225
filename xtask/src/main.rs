//! Development commands, run as `cargo xtask`.

mod abi;
mod bindings;
mod kit;
mod simulate;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development commands for gpuprof")]
enum Task {
    /// Compares the DCGM declarations with NVIDIA's headers
    Abi(abi::Args),
    /// Regenerates the committed bindings
    Bindings(bindings::Args),
    /// Builds target/gpu-kit, which checks gpuprof on a real GPU
    GpuKit(kit::Args),
    /// Runs a command on a simulated GPU node
    Sim(simulate::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Abi(args) => abi::run(args),
        Task::Bindings(args) => bindings::run(args),
        Task::GpuKit(args) => kit::run(args),
        Task::Sim(args) => simulate::run(args),
    }
}
