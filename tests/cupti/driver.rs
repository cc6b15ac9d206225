//! The driver's own calls, since cudarc reaches few of the ways to launch.

use std::ffi::CString;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::LazyLock;

// SAFETY: it is the driver, or the simulator's.
pub static DRIVER: LazyLock<libloading::Library> =
    LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so.1") }.unwrap());

/// Calls a driver function whose parameters have the types of these arguments, and gives its status.
macro_rules! try_cu {
    ($name:expr; $($argument:expr),*) => {
        // SAFETY: each use passes what cuda.h declares.
        unsafe {
            let function = $crate::driver::DRIVER.get::<unsafe extern "C" fn($(try_cu!(@any $argument)),*) -> i32>($name.as_bytes());
            function.unwrap()($($argument),*)
        }
    };
    (@any $argument:expr) => { _ };
}

macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {{
        let status = try_cu!(stringify!($name); $($argument),*);
        assert_eq!(status, 0, stringify!($name));
    }};
}

pub const MANGLED: &str = "_Z5scaleIfEvv";
pub const DEMANGLED: &str = "void scale<float>()";
pub const NCCL: &str = "ncclDevKernel_AllGather_RING_LL";

/// A context of its own, with kernels that take no arguments and do nothing.
pub struct Gpu {
    pub context: usize,
    module: usize,
}

impl Gpu {
    /// It is current on this thread.
    pub fn new(device: i32) -> Self {
        Self::with_kernels(device, &["first", "second", MANGLED, NCCL])
    }

    pub fn with_kernels(device: i32, names: &[impl std::fmt::Display]) -> Self {
        let entries: Vec<_> =
            names.iter().map(|name| format!(".visible .entry {name}() {{ ret; }}\n")).collect();
        let ptx =
            CString::new(format!(".version 7.0\n.target sm_70\n.address_size 64\n{}", entries.concat()))
                .unwrap();
        let (mut context, mut module) = (0usize, 0usize);
        cu!(cuInit(0u32));
        cu!(cuCtxCreate_v2(&raw mut context, 0u32, device));
        cu!(cuModuleLoadData(&raw mut module, ptx.as_ptr()));
        Self { context, module }
    }

    pub fn function(&self, name: &str) -> usize {
        let (name, mut function) = (CString::new(name).unwrap(), 0usize);
        cu!(cuCtxSetCurrent(self.context));
        cu!(cuModuleGetFunction(&raw mut function, self.module, name.as_ptr()));
        function
    }

    pub fn launch(&self, name: &str, blocks: u32) {
        self.launch_on(name, blocks, 0);
    }

    pub fn launch_on(&self, name: &str, blocks: u32, stream: usize) {
        assert_eq!(self.try_launch(name, blocks, 32, stream), 0);
    }

    pub fn try_launch(&self, name: &str, blocks: u32, threads: u32, stream: usize) -> i32 {
        let (function, none) = (self.function(name), null_mut::<u8>());
        try_cu!("cuLaunchKernel"; function, blocks, 1u32, 1u32, threads, 1u32, 1u32, 0u32, stream, none, none)
    }

    /// A stream that does not wait for the default one.
    pub fn stream(&self) -> usize {
        let mut stream = 0usize;
        cu!(cuCtxSetCurrent(self.context));
        cu!(cuStreamCreate(&raw mut stream, 1u32));
        stream
    }

    pub fn begin_capture(&self) -> usize {
        let stream = self.stream();
        cu!(cuStreamBeginCapture_v2(stream, 0u32));
        stream
    }

    /// The graph, ready to launch. It panics if the capture was broken.
    pub fn end_capture(&self, stream: usize) -> usize {
        let (mut graph, mut executable) = (0usize, 0usize);
        cu!(cuStreamEndCapture(stream, &raw mut graph));
        cu!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0u64));
        executable
    }

    pub fn destroy(self) {
        cu!(cuCtxDestroy_v2(self.context));
    }
}

/// Waits for something that another thread does soon.
pub fn eventually(what: &str, done: impl Fn() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
    while !done() {
        assert!(std::time::Instant::now() < deadline, "{what} never happened");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

pub fn mapped_cuptis() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut paths: Vec<_> = maps
        .lines()
        .filter(|line| line.contains("/libcupti.so"))
        .map(|line| PathBuf::from(&line[line.find('/').unwrap()..]))
        .collect();
    paths.dedup();
    paths
}

/// The table of the libcupti that gpuprof has loaded.
pub fn resident_cupti() -> cupti_sys::Cupti {
    let path = std::env::var_os("GPUPROF_CUPTI_LIB").map_or_else(|| mapped_cuptis().remove(0), PathBuf::from);
    // SAFETY: it is loaded already, and for good.
    unsafe { cupti_sys::Cupti::new(path) }.unwrap()
}
