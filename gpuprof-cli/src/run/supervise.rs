//! Runs the command so that its signals and its exit status stay its own.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, pid_t, sigset_t};

use super::say;

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: all zeros is the empty set, and the pointer is valid.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

/// Changes this thread's mask, and returns the earlier one.
fn mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut earlier = set_of([]);
    // SAFETY: the pointers are valid.
    unsafe { libc::pthread_sigmask(how, set, &mut earlier) };
    earlier
}

pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            mask(libc::SIG_SETMASK, &self.0);
        }
    }
    let _restore = Restore(mask(libc::SIG_BLOCK, &set_of(1..=libc::SIGRTMAX())));
    work()
}

/// Runs `work` so that the threads it leaves behind, such as the driver's, never take a signal that [`run`] waits for.
pub fn out_of_signals_way<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let output = std::thread::scope(|scope| scope.spawn(|| with_signals_blocked(work)).join());
    output.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Waits for the command, then for what it left in the background. Signals stay blocked afterwards, so that a second
/// Ctrl-C does not cost the trace.
pub fn run(command: &mut Command, is_profiled: impl Fn(u32) -> bool) -> io::Result<ExitStatus> {
    let awaited = set_of(FORWARDED.into_iter().chain([SIGCHLD]));
    let inherited = mask(libc::SIG_BLOCK, &awaited);
    // SAFETY: these take no pointer that outlives them, and the closure makes only calls that are allowed after a fork.
    unsafe {
        let on_child = libc::signal(SIGCHLD, libc::SIG_DFL);
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
        command.pre_exec(move || {
            // SIGKILL cannot be forwarded, so the kernel is asked to.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &inherited, null_mut());
            Ok(())
        });
    }
    let child = command.spawn()?.id() as pid_t;

    let mut interrupted = false;
    let status = loop {
        if let Some(status) = reap(child) {
            break status;
        }
        let Some(signal) = next_signal(&awaited).filter(|signal| signal.si_signo != SIGCHLD) else {
            continue;
        };
        interrupted |= ends_the_wait(signal.si_signo);
        // A terminal sends these to the whole group, so the command has had its own.
        let from_keyboard = signal.si_code == libc::SI_KERNEL && matches!(signal.si_signo, SIGINT | SIGQUIT);
        // SAFETY: the sender's id is only compared, and the child has not been reaped, so its id is still its own.
        unsafe {
            if !from_keyboard && signal.si_pid() != child {
                libc::kill(child, signal.si_signo);
            }
        }
    };

    // After an interrupt, the others were most likely interrupted too, and need only a moment.
    for tenths in 0.. {
        reap(child);
        if !has_orphans(&is_profiled) || interrupted && tenths >= 20 {
            break;
        }
        if tenths == 20 {
            say("gpuprof: waiting for the command's background processes; press Ctrl-C to stop");
        }
        interrupted |= next_signal(&awaited).is_some_and(|signal| ends_the_wait(signal.si_signo));
    }
    Ok(status)
}

fn ends_the_wait(signal: c_int) -> bool {
    matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM)
}

/// Waits a tenth of a second at most.
fn next_signal(awaited: &sigset_t) -> Option<libc::siginfo_t> {
    let timeout = libc::timespec { tv_sec: 0, tv_nsec: 100_000_000 };
    // SAFETY: all zeros is a valid `siginfo_t`, and the pointers are valid.
    unsafe {
        let mut info = std::mem::zeroed();
        (libc::sigtimedwait(awaited, &mut info, &timeout) > 0).then_some(info)
    }
}

/// Collects every child that has ended, and gives the status of `wanted` if it is among them.
fn reap(wanted: pid_t) -> Option<ExitStatus> {
    let (mut status, mut found) = (0, None);
    // SAFETY: the pointer is valid.
    while let pid @ 1.. = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
        found = found.or((pid == wanted).then(|| ExitStatus::from_raw(status)));
    }
    found
}

/// Whether the command left processes that are being profiled, or may yet be. A daemon, which has a session of its own, is
/// not waited for.
fn has_orphans(is_profiled: impl Fn(u32) -> bool) -> bool {
    let is_awaited = |pid: u32| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // After the name, which may hold anything: the state, the parent, the group and the session.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace().map(str::parse::<u32>);
        let (parent, session) = (fields.nth(1)?.ok()?, fields.nth(1)?.ok()?);
        // SAFETY: it takes no pointer.
        Some(
            parent == std::process::id()
                && (session as pid_t == unsafe { libc::getsid(0) } || is_profiled(pid)),
        )
    };
    // SAFETY: all zeros is a valid `siginfo_t`. This asks whether there is any child at all, and collects none.
    let has_children = unsafe {
        libc::waitid(libc::P_ALL, 0, &mut std::mem::zeroed(), libc::WEXITED | libc::WNOHANG | libc::WNOWAIT)
    } == 0;
    let mut pids = std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    has_children && pids.any(|pid| is_awaited(pid) == Some(true))
}

/// Ends as the command did. A shell stops a loop on Ctrl-C only if the process died of it.
pub fn pass_on(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(1) as u8) };
    // SAFETY: these take no pointer.
    unsafe {
        // A core dump of gpuprof could replace the program's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        mask(libc::SIG_UNBLOCK, &set_of([signal]));
        libc::raise(signal);
    }
    // The first process of a container cannot die of its own signal.
    ExitCode::from(128 + signal as u8)
}
