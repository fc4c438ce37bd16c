//! The CUDA back end. The kernels are embedded as PTX, so it needs only the NVIDIA driver.

mod kernels;
mod launch;
mod memory;
mod streams;

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::{CudaContext, DriverError, sys};

use crate::core::buffer::BufferPool;
pub use kernels::Kernel;
pub(crate) use kernels::kernels;
use kernels::{LoadedKernels, PtxTarget};
pub use launch::{LaunchGrid, Launcher, TaskCounter};
pub use memory::{CudaArena, DevicePointer};
pub use streams::{
    CapturedGraph, CompletedFrame, ComputeStream, Download, GpuStreams, GpuTimings, StreamMode,
};

/// The oldest GPUs that the embedded PTX runs on: Turing.
const MIN_CAPABILITY: (i32, i32) = (7, 5);
/// The oldest driver that reads it: CUDA 12.0.
const MIN_DRIVER: i32 = 12000;

/// An opened GPU with the kernels loaded.
#[derive(Clone)]
pub struct Gpu {
    context: Arc<CudaContext>,
    kernels: Arc<LoadedKernels>,
    name: String,
}

impl Gpu {
    /// How many GPUs the driver shows, or why it can't be asked.
    pub fn count() -> Result<usize> {
        // SAFETY: this only tries to load the driver's library. Any other call panics without it.
        ensure!(unsafe { sys::is_culib_present() }, "no NVIDIA driver is installed");
        ensure!(
            driver_version()? >= MIN_DRIVER,
            "the NVIDIA driver is too old: version 525 or later is needed"
        );
        Ok(usize::try_from(
            CudaContext::device_count().explain().context("the NVIDIA driver did not start")?,
        )?)
    }

    /// Opens the GPU with this ordinal.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        ensure!(ordinal < count, "the NVIDIA driver shows {count} GPU(s), numbered from 0");
        let context = CudaContext::new(ordinal).explain()?;
        let name = context.name().explain()?;
        let (major, minor) = context.compute_capability().explain()?;
        ensure!(
            (major, minor) >= MIN_CAPABILITY,
            "{name} has compute capability {major}.{minor}, and 7.5 or later is needed"
        );
        // SAFETY: `GpuStreams` orders all work between streams with events of its own.
        unsafe { context.disable_event_tracking() };
        let target = PtxTarget::for_gpu((major, minor), driver_version()?)?;
        let kernels = Arc::new(LoadedKernels::load(&context, target).context("can't load the kernels")?);
        Ok(Self { context, kernels, name })
    }

    /// Free and total bytes of device memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context.mem_get_info().explain()
    }

    /// A pool of page-locked host memory, which the GPU copies from without the CPU's help.
    pub fn pinned_pool(&self) -> BufferPool {
        let context = Arc::clone(&self.context);
        BufferPool::new(move |words| Ok(Box::new(memory::PinnedBlock::new(&context, words)?)))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cuda:{} ({})", self.context.ordinal(), self.name)
    }
}

fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version) }.result().explain().map(|()| version)
}

/// Turns the driver's error codes into its own sentences.
trait ExplainCudaError<T> {
    fn explain(self) -> Result<T>;
}

impl<T> ExplainCudaError<T> for Result<T, DriverError> {
    fn explain(self) -> Result<T> {
        self.map_err(|error| match error.error_string() {
            Ok(text) => anyhow!("{} ({:?})", text.to_string_lossy(), error.0),
            Err(_) => anyhow!("{:?}", error.0),
        })
    }
}
