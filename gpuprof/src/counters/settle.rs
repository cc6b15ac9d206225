//! Waits out launches that began before the subscription. CUPTI tells of none, and would count their kernels.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

/// More processor time than a launch takes, in nanoseconds.
const ONE_LAUNCH: u64 = 200_000;
const POLL: Duration = Duration::from_micros(200);
const PATIENCE: Duration = Duration::from_millis(250);

/// Returns when each other thread is asleep or has had time to end a launch.
pub(super) fn let_other_threads_run() {
    // SAFETY: it has no preconditions.
    let (this, began) = (unsafe { libc::syscall(libc::SYS_gettid) }.to_string(), Instant::now());
    let mut first_seen = BTreeMap::new();
    while began.elapsed() < PATIENCE {
        let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let behind = threads.filter(|thread| thread.file_name() != *this).filter(|thread| {
            let Some(time) = time_if_runnable(&thread.path()) else { return false };
            time < *first_seen.entry(thread.file_name()).or_insert(time) + ONE_LAUNCH
        });
        if behind.count() == 0 {
            return;
        }
        std::thread::sleep(POLL);
    }
}

/// The nanoseconds for which a thread has run, unless it is asleep.
fn time_if_runnable(thread: &Path) -> Option<u64> {
    let stat = fs::read(thread.join("stat")).ok()?;
    // The thread's name comes first, in brackets, and may hold any bytes.
    stat.rsplit(|&byte| byte == b')').next()?.starts_with(b" R").then_some(())?;
    fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok()
}
