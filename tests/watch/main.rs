//! Watches, on NVIDIA's real libdcgm.

mod allocation;
mod applications;
mod common;
mod faults;
mod host;
mod raw;
mod routes;
mod scale;
mod sharing;
mod values;
#[path = "../../examples/common/mod.rs"]
mod workload;

fn main() -> std::process::ExitCode {
    let parts = [
        common::roles(),
        allocation::tests(),
        applications::tests(),
        faults::tests(),
        host::tests(),
        routes::tests(),
        scale::tests(),
        sharing::tests(),
        values::tests(),
    ];
    sim::main(parts.into_iter().flatten())
}
