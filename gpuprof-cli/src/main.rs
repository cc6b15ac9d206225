//! The `gpuprof` command.

fn main() -> std::process::ExitCode {
    gpuprof_cli::main()
}
