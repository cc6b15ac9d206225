//! Links the `gpuprof` binary so that it is a shared library too, which the CUDA driver can inject into other programs.
//! `cargo install` ships nothing but binaries. Where that link cannot work, the binary is an ordinary one.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(self_injecting)");
    let out = PathBuf::from(variable("OUT_DIR"));
    let exports = out.join("exports.map");
    fs::write(&exports, "{ global: InitializeInjection; local: *; };").expect("OUT_DIR is writable");
    let arguments = [
        "-Wl,--no-pie,-shared,-e,_start,-u,InitializeInjection".to_owned(),
        "-Xlinker".to_owned(),
        format!("--version-script={}", exports.display()),
    ];
    if !lto_is_configured() && links(&out, &arguments) {
        arguments.iter().for_each(|argument| println!("cargo::rustc-link-arg-bins={argument}"));
        println!("cargo::rustc-cfg=self_injecting");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

/// Whether a small program, built with this toolchain's flags and these arguments, links and runs.
fn links(out: &Path, arguments: &[String]) -> bool {
    let interpreter = Path::new(&variable("CARGO_MANIFEST_DIR")).join("src/interpreter.rs");
    let source = format!("include!({interpreter:?}); fn main() {{ println!() }}");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.current_dir(out).args(["probe.rs", "--edition=2024", "--target", &variable("TARGET")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(arguments.iter().map(|argument| format!("-Clink-arg={argument}")));
    rustc.arg("-Clink-arg=-Wl,--defsym=InitializeInjection=main");
    let succeeds = |command: &mut Command| command.output().is_ok_and(|output| output.status.success());
    fs::write(out.join("probe.rs"), source).is_ok()
        && succeeds(&mut rustc)
        && (variable("HOST") != variable("TARGET") || succeeds(&mut Command::new(out.join("probe"))))
}

/// Under LTO, thread-locals are compiled for an executable alone, and the link fails. Cargo does not tell a build script
/// its LTO setting, so this looks wherever one can be given, and counts any profile's.
fn lto_is_configured() -> bool {
    let cargo = format!("/proc/{}", std::os::unix::process::parent_id());
    let command_line = fs::read_to_string(format!("{cargo}/cmdline")).unwrap_or_default().replace('\0', "\n");
    let folders = [
        PathBuf::from(variable("CARGO_MANIFEST_DIR")),
        fs::read_link(format!("{cargo}/cwd")).unwrap_or_default(),
    ];
    let homes = folders.iter().flat_map(|folder| folder.ancestors()).map(|folder| folder.join(".cargo"));
    let homes = homes.chain([PathBuf::from(variable("CARGO_HOME"))]);
    let files = homes.flat_map(|home| [home.join("config.toml"), home.join("config")]);
    let named = command_line
        .lines()
        .map(|word| word.trim_start_matches("--config="))
        .filter(|word| word.ends_with(".toml"));
    let files =
        files.chain(named.map(|file| folders[1].join(file))).chain([folders[0].join("../Cargo.toml")]);

    let mut settings = Vec::new();
    for file in files.filter(|file| file.is_file()) {
        println!("cargo::rerun-if-changed={}", file.display());
        settings.extend(fs::read_to_string(file));
    }
    let is_on = |value: &str| {
        ["true", "fat", "thin"].iter().any(|on| value.trim_start_matches([' ', '"', '\'']).starts_with(on))
    };
    let is_lto = |key: &str| key.trim_end().rsplit([' ', '.', '{', ',', '\t']).next() == Some("lto");
    let turns_on =
        |line: &str| line.match_indices('=').any(|(at, _)| is_lto(&line[..at]) && is_on(&line[at + 1..]));
    let in_files = settings
        .iter()
        .flat_map(|text| text.lines())
        .any(|line| turns_on(line.split('#').next().unwrap_or(line)));
    // The variable outranks the files, which gives a way to install with LTO off.
    let own =
        if variable("PROFILE") == "release" { "CARGO_PROFILE_RELEASE_LTO" } else { "CARGO_PROFILE_DEV_LTO" };
    println!("cargo::rerun-if-env-changed={own}");
    let in_variables = env::vars_os().any(|(name, value)| {
        let name = name.to_string_lossy();
        name.starts_with("CARGO_PROFILE_") && name.ends_with("_LTO") && is_on(&value.to_string_lossy())
    });
    in_variables || command_line.lines().any(turns_on) || in_files && env::var_os(own).is_none()
}
