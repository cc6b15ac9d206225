//! The GPU work that steps measure.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, CudaFunction, CudaGraph, CudaStream, LaunchConfig, PushKernelArg, sys};
use cudarc::nvrtc::Ptx;

#[path = "../../examples/common/mod.rs"]
pub mod example;

const KERNELS: &str = include_str!("kernels.ptx");
const TENSOR_KERNEL: &str = include_str!("tensor.ptx");

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    idle: CudaFunction,
    spin: CudaFunction,
}

fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

impl Gpu {
    /// The first GPU's primary context.
    pub fn new() -> Result<Self> {
        // SAFETY: it only loads the driver's library.
        ensure!(unsafe { sys::is_culib_present() }, "no GPU: the NVIDIA driver is not installed");
        Self::on(CudaContext::new(0)?)
    }

    pub fn on(context: Arc<CudaContext>) -> Result<Self> {
        let module = context.load_module(Ptx::from_src(KERNELS))?;
        Ok(Self {
            stream: context.new_stream()?,
            idle: module.load_function("idle")?,
            spin: module.load_function("spin")?,
        })
    }

    pub fn describe(&self) -> Result<String> {
        let mut driver = 0;
        // SAFETY: the pointer is valid for the call.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
        Ok(format!(
            "{}, driver for CUDA {}.{}",
            self.stream.context().name()?,
            driver / 1000,
            driver % 1000 / 10
        ))
    }

    pub fn architecture(&self) -> Result<i32> {
        Ok(self.stream.context().compute_capability()?.0)
    }

    /// Launches an empty kernel of one block `count` times.
    pub fn launch(&self, count: usize) -> Result<()> {
        for _ in 0..count {
            // SAFETY: the kernel takes no argument.
            unsafe { self.stream.launch_builder(&self.idle).launch(shape(1, 32)) }?;
        }
        Ok(())
    }

    /// Does as [`Self::launch`], and waits.
    pub fn run(&self, count: usize) -> Result<()> {
        self.launch(count)?;
        Ok(self.stream.synchronize()?)
    }

    /// A graph of `count` empty kernels.
    pub fn graph(&self, count: usize) -> Result<CudaGraph> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        self.launch(count)?;
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        self.stream.end_capture(flags)?.context("nothing was captured")
    }

    /// Launches a kernel that lasts for `time`.
    pub fn spin(&self, time: Duration) -> Result<()> {
        let nanoseconds = u64::try_from(time.as_nanos())?;
        // SAFETY: the kernel takes one 64-bit integer.
        unsafe { self.stream.launch_builder(&self.spin).arg(&nanoseconds).launch(shape(1, 32)) }?;
        Ok(())
    }

    /// Keeps the tensor pipes busy until `done`.
    pub fn load_tensor_pipes(&self, done: impl Fn() -> bool) -> Result<()> {
        let context = self.stream.context();
        let kernel = context.load_module(Ptx::from_src(TENSOR_KERNEL))?.load_function("tensor_load")?;
        let multiprocessors =
            context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let mut data = self.stream.alloc_zeros::<u32>(24)?;
        while !done() {
            // SAFETY: the kernel takes one pointer, and touches 96 bytes there.
            unsafe {
                self.stream
                    .launch_builder(&kernel)
                    .arg(&mut data)
                    .launch(shape(2 * multiprocessors.cast_unsigned(), 256))
            }?;
            self.stream.synchronize()?;
        }
        Ok(())
    }
}

#[test]
fn nvidias_assembler_takes_the_kernels() -> Result<()> {
    for ptx in [KERNELS, TENSOR_KERNEL] {
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("kernels.ptx"), ptx)?;
        let mut ptxas = std::process::Command::new(sim::wheels::ptxas()?);
        assert!(ptxas.args(["-arch=sm_90", "kernels.ptx"]).current_dir(&folder).status()?.success());
    }
    Ok(())
}
