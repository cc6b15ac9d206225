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

use crate::build;

/// Calls a C function of one of the node's libraries.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*) $(-> $output:ty)?) => {{
        let folder = std::path::PathBuf::from(std::env::var_os($crate::node::LIBRARIES).expect("this needs a simulated node"));
        // SAFETY: the library is the node's own, is never unloaded, and declares the function so.
        unsafe {
            let library = libloading::Library::new(folder.join($library)).expect("the node's library loads");
            let library = std::mem::ManuallyDrop::new(library);
            let function = library.get::<unsafe extern "C" fn($($type),*) $(-> $output)?>(stringify!($name).as_bytes());
            function.expect("the simulator exports it")($($value),*)
        }
    }};
}

pub(crate) use call;

pub(crate) fn text(text: &str) -> CString {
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

/// Runs `body` as one call of the CUDA runtime, such as `("cudaLaunchKernel", 211)`.
///
/// The runtime domain's callbacks and records surround it, with zeroed parameters. The driver calls inside
/// share its correlation id, and have callbacks but no records.
pub fn runtime_call<R>(name: &str, callback_id: u32, body: impl FnOnce() -> R) -> R {
    let name = text(name);
    call!("libcuda.so.1", sim_enter_runtime(name.as_ptr() => *const c_char, callback_id => u32));
    let output = body();
    call!("libcuda.so.1", sim_leave_runtime());
    output
}

/// Makes CUPTI report a fatal error in the state domain and finalise itself, keeping the buffers it holds.
pub fn fatal_error(status: i32, message: &str) {
    let message = text(message);
    call!(cupti(), sim_fatal_error(status => c_int, message.as_ptr() => *const c_char));
}

/// Makes CUPTI lose its next `count` records, and count them as dropped.
pub fn drop_records(count: usize) {
    call!(cupti(), sim_drop_records(count => usize));
}

/// Plays the node's [recording](crate::Node::replay) now, rather than at a launch.
pub fn replay() {
    call!(cupti(), sim_replay());
}

fn cupti() -> std::ffi::OsString {
    std::env::var_os("GPUPROF_CUPTI_LIB").expect("a node names its libcupti")
}
