//! Runs one test's process to its end, within a time limit, and cleans up after it.

use std::fmt;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The exit status of a test that cannot run here. Its last line of output says why.
const IGNORED: i32 = 77;
const ENGINE: &str = "GPUPROF_DCGM_HOST";

/// How a test's process ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    /// With success.
    Passed,
    /// In [`ignore`], with this reason.
    Ignored(String),
    /// With this status or signal, or at its time limit.
    Failed(String),
}

/// Ends the running test, which is reported as ignored for this reason.
pub fn ignore(reason: impl fmt::Display) -> ! {
    println!("\n{}", reason.to_string().replace('\n', " "));
    std::process::exit(IGNORED)
}

/// Runs `command` as a test, and returns its ending and all that it printed.
///
/// Unless `command` sets `GPUPROF_DCGM_HOST`, that names a socket on which nothing listens, so that the
/// test never reaches a host engine of the machine's.
pub fn supervise(command: &mut Command, timeout: Duration) -> Result<(Ending, String)> {
    let log = tempfile::NamedTempFile::new()?;
    if !command.get_envs().any(|(name, _)| name == ENGINE) {
        command.env(ENGINE, log.path().with_extension("no-engine"));
    }
    command.stdin(Stdio::null()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
    // In a group of its own the test misses Ctrl-C, so it ends with its parent instead.
    // SAFETY: `prctl` is one system call, which is allowed between fork and exec.
    unsafe {
        command.process_group(0).pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
    let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let status = wait(child, timeout)?;
    let output = String::from_utf8_lossy(&fs::read(log.path())?).into_owned();
    let ending = match status {
        Some(status) if status.success() => Ending::Passed,
        Some(status) if status.code() == Some(IGNORED) => {
            Ending::Ignored(output.lines().last().unwrap_or_default().to_owned())
        }
        Some(status) => Ending::Failed(status.to_string()),
        None => Ending::Failed(format!("still running after {timeout:.0?}")),
    };
    Ok((ending, output))
}

/// Waits for a test, then ends whatever it left running. `None` means that it timed out.
fn wait(mut child: Child, timeout: Duration) -> Result<Option<ExitStatus>> {
    let deadline = Instant::now() + timeout;
    let ended = loop {
        // SAFETY: all zeroes is a valid `siginfo_t`, and `waitid` writes only to it. With `WNOWAIT` the
        // child keeps its id, so the group killed below is still its own.
        let ended = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, child.id(), &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
            info.si_pid() != 0
        };
        if ended || Instant::now() > deadline {
            break ended;
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    // SAFETY: `killpg` takes no pointer.
    unsafe { libc::killpg(child.id().cast_signed(), libc::SIGKILL) };
    let status = child.wait()?;
    Ok(ended.then_some(status))
}
