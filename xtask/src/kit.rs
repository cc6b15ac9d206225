//! `cargo xtask gpu-kit`: gathers all that a GPU node needs to check gpuprof, with no toolchain or network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const MAX_BYTES: u64 = 50_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// The cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
}

pub fn run(args: Args) -> Result<()> {
    let (root, kit) = (sim::root(), sim::target().join("gpu-kit"));
    let artifacts = build(&args.profile)?;
    if kit.exists() {
        fs::remove_dir_all(&kit)?;
    }
    for artifact in artifacts.lines() {
        let artifact: Value = serde_json::from_str(artifact)?;
        if let (Some(program), Some(place)) = (artifact["executable"].as_str(), place(&artifact["target"])) {
            copy(program.as_ref(), &kit.join(&place))?;
            tool(Command::new("strip").arg(kit.join(place)))?;
        }
    }
    tool(Command::new("gzip").current_dir(&kit).args(["-r", "tests", "benches"]))?;
    copy(&root.join("kit/run"), &kit.join("run"))?;
    copy(&sim::wheels::dcgm()?, &kit.join("lib/libdcgm.so.3"))?;
    for path in files(&root.join("tests")).chain(files(&root.join("gpuprof-cli/tests"))) {
        let path = path?;
        if path.extension().is_none_or(|extension| extension != "rs") {
            copy(&path, &kit.join("data").join(path.strip_prefix(&root)?))?;
        }
    }
    let bytes = files(&kit).map(|path| Ok(path?.metadata()?.len())).sum::<Result<u64>>()?;
    ensure!(bytes < MAX_BYTES || args.profile != "release", "the kit has {bytes} bytes, over {MAX_BYTES}");
    println!("{} holds {} MB. Copy it to a GPU node, and start its `run`.", kit.display(), bytes / 1_000_000);
    Ok(())
}

/// Builds every program of the kit, and returns cargo's messages about them.
fn build(profile: &str) -> Result<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(sim::root()).args([
        "build",
        "--message-format=json-render-diagnostics",
        "--profile",
        profile,
    ]);
    cargo.args("-p gpuprof -p gpuprof-cli -p gpu-kit --bins --examples --test * --bench *".split(' '));
    let output = cargo.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the build failed");
    Ok(String::from_utf8(output.stdout)?)
}

/// Where a program goes. As in `target/release`, all but the `gpuprof` binary are one folder down.
fn place(target: &Value) -> Option<String> {
    let name = target["name"].as_str()?;
    Some(match target["kind"][0].as_str()? {
        "bin" if name == "gpuprof" => name.to_owned(),
        "bin" => format!("bin/{name}"),
        "example" => format!("examples/{name}"),
        "test" => format!("tests/{name}"),
        "bench" => format!("benches/{name}"),
        _ => return None,
    })
}

fn files(folder: &Path) -> impl Iterator<Item = Result<PathBuf>> + use<> {
    let paths = walkdir::WalkDir::new(folder).into_iter().map(|entry| Ok(entry?.into_path()));
    paths.filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("a file is in a folder")?)?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}

fn tool(command: &mut Command) -> Result<()> {
    let status =
        command.status().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}
