//! What several tests need.

use std::ffi::CStr;
use std::io::{self, Read};
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use gpuprof::trace::{Activity, Batch, Info, Record, Sink, Summary, Trace};
use serde_json::Value;

use crate::driver::Gpu;

const SPIN: &CStr = c".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 %length, %start, %passed;
    .reg .pred %more;
    ld.param.u64 %length, [nanoseconds];
    mov.u64 %start, %globaltimer;
AGAIN:
    mov.u64 %passed, %globaltimer;
    sub.u64 %passed, %passed, %start;
    setp.lt.u64 %more, %passed, %length;
    @%more bra AGAIN;
    ret;
}";

/// A kernel named `spin` that runs for as long as it is told.
pub struct Spin(usize);

impl Spin {
    pub fn new(gpu: &Gpu) -> Self {
        let (mut module, mut function) = (0usize, 0usize);
        cu!(cuCtxSetCurrent(gpu.context));
        cu!(cuModuleLoadData(&raw mut module, SPIN.as_ptr()));
        cu!(cuModuleGetFunction(&raw mut function, module, c"spin".as_ptr()));
        Self(function)
    }

    /// `Duration::MAX` never ends.
    pub fn launch(&self, duration: Duration, stream: usize) {
        let mut nanoseconds = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let (mut arguments, none) = ([&raw mut nanoseconds], null_mut::<u8>());
        cu!(cuLaunchKernel(
            self.0,
            1u32,
            1u32,
            1u32,
            1u32,
            1u32,
            1u32,
            0u32,
            stream,
            arguments.as_mut_ptr(),
            none
        ));
    }
}

/// Launches `first` many times, with one call each.
pub fn launch_many(gpu: &Gpu, count: u64) {
    let (function, none) = (gpu.function("first"), null_mut::<u8>());
    for _ in 0..count {
        cu!(cuLaunchKernel(function, 1u32, 1u32, 1u32, 32u32, 1u32, 1u32, 0u32, 0usize, none, none));
    }
}

/// The kernels' grid sizes, by which the tests tell launches apart.
pub fn grids(trace: &Trace) -> Vec<u32> {
    trace.kernels().iter().map(grid).collect()
}

pub fn grid(record: &Record<'_>) -> u32 {
    let Activity::Kernel(kernel) = record.activity else { panic!("{record:?} is no kernel") };
    kernel.grid[0]
}

/// Such as `outer/inner`, or nothing.
pub fn path(record: &Record<'_>) -> String {
    let mut names: Vec<_> =
        std::iter::successors(record.scope, |scope| scope.parent()).map(|s| s.name()).collect();
    names.reverse();
    names.join("/")
}

pub fn paths(trace: &Trace) -> Vec<String> {
    trace.kernels().iter().map(path).collect()
}

pub fn kernel_count(summary: &Summary) -> u64 {
    summary.kernels.iter().map(|row| row.count).sum()
}

pub struct SinkFn<F>(pub F);

impl<F: FnMut(&Batch) -> io::Result<()>> Sink for SinkFn<F> {
    fn write(&mut self, _: &Info, batch: &Batch) -> io::Result<()> {
        self.0(batch)
    }
}

pub fn read_json(path: &Path) -> Value {
    let mut bytes = std::fs::read(path).unwrap();
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
        let compressed = std::mem::take(&mut bytes);
        flate2::read::GzDecoder::new(&*compressed).read_to_end(&mut bytes).unwrap();
    }
    serde_json::from_slice(&bytes).unwrap()
}

pub fn events<'a>(file: &'a Value, category: &str) -> Vec<&'a Value> {
    file["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == category).collect()
}

/// What `validate.py` prints.
pub fn validate(tool: &str, path: &Path) -> Value {
    let packages: &[&str] = match tool {
        "hta" => &["holistictraceanalysis==0.5.0", "pyyaml"],
        _ => &["perfetto"],
    };
    let mut python = sim::wheels::python(packages).unwrap();
    let output =
        python.arg(sim::root().join("tests/trace/validate.py")).arg(tool).arg(path).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Bytes that the allocator has handed out and not got back.
pub fn heap() -> usize {
    // SAFETY: it only reads the allocator's totals.
    let totals = unsafe { libc::mallinfo() };
    totals.uordblks as usize + totals.hblkhd as usize
}
