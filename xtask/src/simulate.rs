//! `cargo xtask sim`: runs a command on a simulated node.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use sim::{Cupti, Node};

#[derive(clap::Args)]
pub struct Args {
    /// h100, a100, a100-mig, denied or busy
    node: Node,
    /// The release of CUPTI to play: 11.8, 12.6, 13.0 or 13.1
    #[arg(long, default_value = "13.0")]
    cupti: Cupti,
    /// The number of GPUs
    #[arg(long, default_value_t = 1)]
    gpus: u32,
    /// A Kineto trace (.json or .json.gz) to deliver in place of the command's own GPU work
    #[arg(long, value_name = "TRACE")]
    replay: Option<PathBuf>,
    /// Any other setting of the node, such as MIG=7
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let mut node = args.node.cupti(args.cupti).gpus(args.gpus);
    for setting in &args.set {
        let (name, value) =
            setting.split_once('=').with_context(|| format!("{setting} is not NAME=VALUE"))?;
        node = node.set(&name.trim().to_uppercase(), value.trim());
    }
    if let Some(trace) = args.replay {
        node = node.replay(trace);
    }
    let running = node.start()?;
    eprintln!("Simulated node ({node}): every GPU figure below is simulated.");
    let mut command = running.command(&args.command[0]);
    // libdcgm shows MIG instances to root alone, and this makes it take the node's word for who the user is.
    if command.get_envs().any(|(name, value)| name == "GPUPROF_SIM_MIG" && value.is_some()) {
        command.env("LD_PRELOAD", running.libraries().join("libdcgmmoduleprofiling.so.3"));
    }
    // What `cargo xtask` set for this package would make a nested cargo rebuild its dependencies.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    let status = command.args(&args.command[1..]).status();
    let status = status.with_context(|| format!("cannot run {}", args.command[0].display()))?;
    drop(running);
    std::process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()))
}
