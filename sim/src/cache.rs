//! Folders that are made once and then shared by every test process.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The simulator's own part of cargo's target folder.
pub(crate) fn folder() -> PathBuf {
    crate::target().join("sim")
}

/// A short name for a folder made from `inputs`.
pub(crate) fn key(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Returns `parent/name`, first calling `fill` if it is not there.
///
/// The folder is filled under another name, so one that exists is complete. In the GPU kit, which has no
/// network and no compiler, this ends the test as ignored.
pub(crate) fn once(parent: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    if !crate::root().join("sim").exists() {
        crate::ignore("needs wheels or the simulator, which the GPU kit does not carry");
    }
    let done = parent.join(name);
    if !done.exists() {
        fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
        let lock = File::create(parent.join(format!("{name}.lock")))?;
        lock.lock()?;
        if !done.exists() {
            let scratch = tempfile::tempdir_in(parent)?;
            let partial = scratch.path().join(name);
            fs::create_dir(&partial)?;
            fill(&partial)?;
            fs::rename(partial, &done)?;
        }
    }
    Ok(done)
}

/// Runs a tool, showing what it printed only if it fails.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
