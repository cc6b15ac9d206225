//! The GPU work of the examples: two vectors, added and subtracted through cudarc.

// Each example uses a part of this.
#![allow(dead_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys};
use cudarc::nvrtc::Ptx;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const PTX: &str = include_str!("kernels.ptx");
const THREADS: u32 = 256;

pub struct Vectors {
    pub stream: Arc<CudaStream>,
    add: CudaFunction,
    subtract: CudaFunction,
    a: CudaSlice<i32>,
    b: CudaSlice<i32>,
    c: CudaSlice<i32>,
}

impl Vectors {
    /// 50,000 elements on the first GPU, which makes 196 blocks.
    pub fn new() -> Result<Self> {
        Self::on(0, 50_000)
    }

    pub fn on(gpu: usize, elements: i32) -> Result<Self> {
        // SAFETY: it only loads the driver's library. Without this check, cudarc panics where there is none.
        if !unsafe { sys::is_culib_present() } {
            return Err("no GPU: the NVIDIA driver is not installed".into());
        }
        let context = CudaContext::new(gpu).map_err(|error| format!("no GPU: {:?}", error.0))?;
        let module = context.load_module(Ptx::from_src(PTX))?;
        let stream = context.default_stream();
        Ok(Self {
            add: module.load_function("vector_add")?,
            subtract: module.load_function("vector_sub")?,
            a: stream.clone_htod(&(0..elements).map(|i| 3 * i).collect::<Vec<_>>())?,
            b: stream.clone_htod(&(0..elements).collect::<Vec<_>>())?,
            c: stream.alloc_zeros(elements as usize)?,
            stream,
        })
    }

    /// Launches `vector_add`, which leaves 4 i in element i.
    pub fn add(&mut self) -> Result<()> {
        self.launch(self.add.clone())
    }

    /// Launches `vector_sub`, which leaves 2 i in element i.
    pub fn subtract(&mut self) -> Result<()> {
        self.launch(self.subtract.clone())
    }

    fn launch(&mut self, kernel: CudaFunction) -> Result<()> {
        let n = self.c.len() as u32;
        let config = LaunchConfig {
            grid_dim: (n.div_ceil(THREADS), 1, 1),
            block_dim: (THREADS, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: both kernels take these four arguments, and touch only the first n elements.
        unsafe {
            self.stream
                .launch_builder(&kernel)
                .arg(&self.a)
                .arg(&self.b)
                .arg(&mut self.c)
                .arg(&n)
                .launch(config)
        }?;
        Ok(())
    }

    /// Waits for the GPU, and checks that element i holds `factor` times i.
    pub fn verify(&self, factor: i32) -> Result<()> {
        let c = self.stream.clone_dtoh(&self.c)?;
        self.stream.synchronize()?;
        match c.iter().zip(0..).find(|&(&value, i)| value != factor * i) {
            Some((value, i)) => Err(format!("element {i} is {value}, not {}", factor * i).into()),
            None => Ok(()),
        }
    }
}
