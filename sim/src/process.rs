//! The other processes that a test starts. Each is on the test's own node.

use std::env;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use anyhow::{Context, Result, bail};

use crate::{harness, node};

const READY: &str = "holding";
const NOBODY: u32 = 65534;

/// The root of the checkout, or the folder that `GPUPROF_ROOT` names, as it does in the GPU kit.
pub fn root() -> PathBuf {
    let checkout = || Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("sim is in a workspace").into();
    env::var_os("GPUPROF_ROOT").map_or_else(checkout, PathBuf::from)
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// A command that runs the [`Test::role`](crate::Test::role) of this name.
///
/// Arguments added to it are `std::env::args().skip(3)` in the role.
pub fn role(name: &str) -> Command {
    let mut command = Command::new(this_binary());
    command.args([harness::CHILD, name]);
    command
}

/// A command that runs an example. `cargo test` builds them; `cargo test --test NAME` does not.
pub fn example(name: &str) -> Command {
    built(&format!("examples/{name}"))
}

/// A command that runs the `gpuprof` binary.
pub fn cli() -> Command {
    built("gpuprof")
}

fn this_binary() -> PathBuf {
    env::current_exe().expect("/proc is mounted")
}

/// A test is somewhere below the folder that holds the programs: `target/debug`, or the GPU kit.
fn built(relative: &str) -> Command {
    let found = this_binary().ancestors().map(|folder| folder.join(relative)).find(|path| path.is_file());
    Command::new(
        found.unwrap_or_else(|| panic!("{relative} is missing: run `cargo build --bins --examples`")),
    )
}

/// In a role: tells [`Holder::start`] that it is ready, then waits until the holder is dropped.
pub fn hold() {
    println!("{READY}");
    // An error ends the wait, as the end of input does.
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
}

/// A role that has reached [`hold`]. Dropping this kills it.
#[derive(Debug)]
pub struct Holder(Child);

impl Holder {
    /// Starts `command` and waits for it to call [`hold`].
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut holder = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        for line in BufReader::new(holder.0.stdout.as_mut().context("stdout is piped")?).lines() {
            if line? == READY {
                return Ok(holder);
            }
        }
        bail!("{command:?} ended before it was ready: {}", holder.0.wait()?)
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Lets [`hold`] return, and waits for the role to succeed.
    pub fn release(mut self) -> Result<()> {
        let status = self.0.wait()?;
        anyhow::ensure!(status.success(), "the holder ended with {status}");
        Ok(())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `command` to its end as an ordinary user with no capabilities.
///
/// Root becomes `nobody`; anyone else stays who they are. A simulated driver denies the process its counters.
pub fn unprivileged(command: &Command) -> Result<Output> {
    let mut variables: std::collections::BTreeMap<OsString, OsString> = env::vars_os().collect();
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(name),
        };
    }
    let libraries = variables.get(&OsString::from(node::LIBRARIES)).cloned();
    if libraries.is_some() {
        variables.insert("GPUPROF_SIM_DENIED".into(), "1".into());
    }
    // SAFETY: `geteuid` has no preconditions.
    if unsafe { libc::geteuid() } != 0 {
        let mut same_user = Command::new(command.get_program());
        return Ok(same_user.args(command.get_args()).env_clear().envs(variables).output()?);
    }

    // Root's checkout is often closed to others, so the program and its node run from a copy.
    let copy = tempfile::tempdir()?;
    fs::set_permissions(copy.path(), Permissions::from_mode(0o755))?;
    let bring = |file: &Path| -> Result<PathBuf> {
        let to = copy.path().join(file.file_name().context("a file has a name")?);
        fs::copy(file, &to).with_context(|| format!("cannot copy {}", file.display()))?;
        fs::set_permissions(&to, Permissions::from_mode(0o755))?;
        Ok(to)
    };
    if let Some(libraries) = libraries {
        for entry in fs::read_dir(&libraries)? {
            let entry = entry?;
            match fs::read_link(entry.path()) {
                // Two names of one library have to stay one file, or it is loaded twice.
                Ok(sibling) if sibling.is_relative() => {
                    symlink(sibling, copy.path().join(entry.file_name()))?
                }
                _ => drop(bring(&entry.path())?),
            }
        }
        let (from, to) = (libraries.to_string_lossy(), copy.path().to_string_lossy());
        for value in variables.values_mut().filter(|value| value.to_string_lossy().contains(&*from)) {
            *value = value.to_string_lossy().replace(&*from, &to).into();
        }
    }
    let mut nobody = Command::new(bring(command.get_program().as_ref())?);
    nobody.args(command.get_args()).env_clear().envs(variables).current_dir(copy.path());
    Ok(nobody.uid(NOBODY).gid(NOBODY).output()?)
}
