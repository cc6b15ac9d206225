//! Steers and questions the simulated node from a process that is on it.
//!
//! ```no_run
//! sim::control::fail("cuptiRangeProfilerDecodeData", 999, 1);
//! // Profile something, expect an error, and then:
//! assert_eq!(sim::control::live("range profiler"), 0);
//! ```
//!
//! Everything here panics on a real GPU, so its tests are [`simulator_only`](crate::Test::simulator_only).

use std::ffi::{CString, c_char, c_int, c_uint};
use std::path::PathBuf;

use libloading::Library;

use crate::{build, node};

/// Calls a C function of one of the node's libraries.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*) $(-> $output:ty)?) => {{
        let folder = PathBuf::from(std::env::var_os(node::LIBRARIES).expect("this needs a simulated node"));
        // SAFETY: the library is the simulator's own, is never unloaded, and declares the function so.
        unsafe {
            let library = Library::new(folder.join($library)).expect("the node's library loads");
            let function = library.get::<unsafe extern "C" fn($($type),*) $(-> $output)?>(stringify!($name).as_bytes());
            function.expect("the simulator exports it")($($value),*)
        }
    }};
}

fn text(text: &str) -> CString {
    CString::new(text).expect("no NUL")
}

/// Makes the `nth` use of a C function from now on, counted from 1, return `status`. 0 means every use.
pub fn fail(call: &str, status: i32, nth: u32) {
    let call = text(call);
    call!(build::NODE_LIBRARY, sim_fail(call.as_ptr() => *const c_char, status => c_int, nth => c_uint));
}

/// Forgets every failure that was asked for.
pub fn heal() {
    call!(build::NODE_LIBRARY, sim_heal());
}

/// How often this process has used a C function of the node.
pub fn calls(call: &str) -> u64 {
    let call = text(call);
    call!(build::NODE_LIBRARY, sim_calls(call.as_ptr() => *const c_char) -> u64)
}

/// The names of the node's C functions that this process has used, in order of first use.
pub fn called() -> Vec<String> {
    let name = |index: c_uint| {
        let name = call!(build::NODE_LIBRARY, sim_called(index => c_uint) -> *const c_char);
        // SAFETY: a name that is not null is a C string that lives for ever.
        (!name.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(name) }.to_string_lossy().into_owned())
    };
    (0..).map_while(name).collect()
}

/// How many things of a kind this process holds: `counters` (the node's lock), `subscriber`,
/// `range profiler`, `host object`, `activity buffer` or `activity kind`.
pub fn live(kind: &str) -> i64 {
    let kind = text(kind);
    call!(build::NODE_LIBRARY, sim_live(kind.as_ptr() => *const c_char, 0 => c_int) -> i64)
}
