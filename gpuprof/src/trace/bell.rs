//! Wakes the collector.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use super::lock;

static RUNG: Mutex<bool> = Mutex::new(false);
static BELL: Condvar = Condvar::new();

pub fn ring() {
    *lock(&RUNG) = true;
    BELL.notify_all();
}

pub fn wait(timeout: Duration) {
    if let Ok((mut rung, _)) = BELL.wait_timeout_while(lock(&RUNG), timeout, |rung| !*rung) {
        *rung = false;
    }
}
