//! The `gpuprof` command. Code in this crate is compiled for an executable alone, so a thread-local here would break the
//! link that `build.rs` asks for.

#[cfg(self_injecting)]
mod interpreter;

fn main() -> std::process::ExitCode {
    gpuprof_cli::main()
}
