//! A percentage on the terminal, for work that turns out to be long.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const EVERY: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Progress {
    label: &'static str,
    /// `None` off a terminal.
    next: Option<Instant>,
    shown: bool,
}

impl Progress {
    pub fn new(label: &'static str) -> Self {
        Self { label, next: stderr().is_terminal().then(|| Instant::now() + EVERY), shown: false }
    }

    pub fn set(&mut self, fraction: f64) {
        if self.next.is_some_and(|next| Instant::now() >= next) {
            let _ = write!(stderr(), "\rgpuprof: {} {:3.0}%", self.label, 100.0 * fraction);
            (self.next, self.shown) = (Some(Instant::now() + EVERY), true);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
