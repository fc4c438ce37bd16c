//! Typed kernels, their launch grids, and queueing them on a stream.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;

use anyhow::{Context, Result};
use bytemuck::Pod;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaFunction, CudaStream, DriverError, result, sys};

use super::function::UserFunction;
use super::gpu::{ExplainCudaError, Gpu, PtxTarget};
use super::memory::DevicePointer;
use crate::core::frame::Shape;

/// Threads per block, unless a kernel asks for another number.
const THREADS: usize = 256;
const WARP: usize = 32;
/// Side of the square of pixels that a block of a tiled kernel covers.
const TILE: usize = 32;
/// A region is the rectangle of pixels that a block covers in the kernels that pass over every frame.
const REGION_WIDTH: usize = 64;
const REGION_HEIGHT: usize = 32;

/// How many tasks the blocks of a kernel have taken and finished. It starts at zero.
#[repr(C)]
pub struct TaskCounter {
    taken: u32,
    finished: u32,
}

crate::core::share_with_cuda!("launch");

/// A kernel whose parameters have the types `A` and `B`. `kernels!` declares them.
#[derive(Clone, Copy)]
pub struct Kernel<A, B>(pub &'static str, pub PhantomData<fn(A, B)>);

/// How many blocks a launch has, and how many threads each.
#[derive(Clone, Copy)]
pub struct LaunchGrid {
    /// `None` for as many as run at once.
    blocks: Option<usize>,
    threads: usize,
}

impl LaunchGrid {
    /// Threads per warp.
    pub const WARP: usize = WARP;
    /// The blocks of [`Self::grid_stride`].
    pub const GRID_STRIDE_BLOCKS: usize = 528;

    /// This many blocks.
    pub fn blocks(blocks: usize) -> Self {
        Self { blocks: Some(blocks), threads: THREADS }
    }

    /// One block of this many threads.
    pub fn single(threads: usize) -> Self {
        Self { blocks: Some(1), threads }
    }

    /// As many blocks of this many threads as the GPU runs at once. They start together, so they may
    /// wait for each other at a `grid_barrier`.
    pub const fn resident(threads: usize) -> Self {
        Self { blocks: None, threads }
    }

    /// At least this many threads.
    pub fn threads(threads: usize) -> Self {
        Self::blocks(threads.div_ceil(THREADS))
    }

    /// At least this many warps.
    pub fn warps(warps: usize) -> Self {
        Self::threads(WARP * warps)
    }

    /// For a kernel that takes any grid: enough blocks to fill a large GPU, and few enough to cost
    /// little when there is nothing to do.
    pub fn grid_stride() -> Self {
        Self::blocks(Self::GRID_STRIDE_BLOCKS)
    }

    /// One block per region of a plane.
    pub fn regions(shape: Shape) -> Self {
        Self::blocks(shape.width.div_ceil(REGION_WIDTH) * shape.height.div_ceil(REGION_HEIGHT))
    }

    /// How many warps it has, unless it is resident.
    pub fn warp_count(self) -> usize {
        self.blocks.unwrap_or(0) * self.threads / WARP
    }

    /// One block per tile of a plane.
    pub fn tiles(shape: Shape) -> Self {
        Self::blocks(shape.width.div_ceil(TILE) * shape.height.div_ceil(TILE))
    }
}

/// Queues kernels on a stream.
pub struct Launcher<'a> {
    gpu: &'a Gpu,
    pub(super) stream: &'a CudaStream,
    /// While a graph of [`PtxTarget::Sm90`] kernels is recorded: whether the next may start before the last ends.
    may_overlap: Option<Cell<bool>>,
    /// Where `on_side_stream` queues.
    side: Option<&'a CudaStream>,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(gpu: &'a Gpu, stream: &'a CudaStream) -> Self {
        Self { gpu, stream, may_overlap: None, side: None }
    }

    /// The same, for a stream that is recording a graph.
    pub(super) fn recording(self, side: &'a CudaStream) -> Self {
        let may_overlap = (self.gpu.target == PtxTarget::Sm90).then(Cell::default);
        Self { may_overlap, side: Some(side), ..self }
    }

    /// Queues kernels that follow those so far, but hold up no later ones: they take what room those leave on
    /// the GPU. `join_side_stream` must come before the recording ends.
    pub fn on_side_stream(&self, launch: impl FnOnce(&Launcher) -> Result<()>) -> Result<()> {
        let Some(side) = self.side else { return launch(self) };
        side.join(self.stream).explain()?;
        launch(&Launcher::new(self.gpu, side))
    }

    /// Makes later kernels wait for those on the side stream.
    pub fn join_side_stream(&self) -> Result<()> {
        self.side.map_or(Ok(()), |side| self.stream.join(side).explain())
    }

    /// Waits for all that is queued. Not while a graph is being recorded.
    pub fn wait(&self) -> Result<()> {
        self.stream.synchronize().explain()
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `into` must be as long as `from`, which must stay as it is until the stream has been waited for.
    pub unsafe fn upload<T: Pod>(&self, from: &[T], into: DevicePointer<T>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_htod_async(into.address, from, self.stream.cu_stream()) }.explain()
    }

    /// Queues a copy from the device.
    ///
    /// # Safety
    /// `from` must be as long as `into`, which must not be touched until the stream has been waited for.
    pub unsafe fn download<T: Pod>(&self, from: DevicePointer<T>, into: &mut [T]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_dtoh_async(into, from.address, self.stream.cu_stream()) }.explain()
    }

    /// Queues a kernel. Every kernel takes two arguments by value: usually the frame, and its stage's own.
    ///
    /// # Safety
    /// The arguments' pointers must stay allocated while the kernel can run, with the lengths that it expects,
    /// and `grid` must be the one that the kernel's comment asks for.
    pub unsafe fn queue<A: Copy, B: Copy>(
        &self,
        Kernel(name, _): Kernel<A, B>,
        grid: LaunchGrid,
        a: A,
        b: B,
    ) -> Result<()> {
        let function = self.gpu.kernels.get(name).with_context(|| format!("there is no kernel {name}"))?;
        self.gpu.context.bind_to_thread().explain()?;
        let threads = u32::try_from(grid.threads)?;
        let blocks = match grid.blocks {
            Some(blocks) => u32::try_from(blocks)?,
            None => self.resident_blocks(function, threads)?,
        };
        let is_resident = grid.blocks.is_none();
        let may_overlap = self.may_overlap.as_ref().is_some_and(|may| may.replace(!is_resident));
        let arguments = &mut [(&raw const a).cast_mut().cast(), (&raw const b).cast_mut().cast()];
        let (function, stream) = (function.cu_function(), self.stream.cu_stream());
        let (blocks, threads) = ((blocks, 1, 1), (threads, 1, 1));
        // SAFETY: the caller's promise. The generated headers hold the arguments to the kernel's parameters.
        let launched = unsafe {
            if is_resident {
                result::launch_cooperative_kernel(function, blocks, threads, 0, stream, arguments)
            } else if may_overlap {
                launch_dependent(function, blocks.0, threads.0, stream, arguments)
            } else {
                result::launch_kernel(function, blocks, threads, 0, stream, arguments)
            }
        };
        launched.explain().with_context(|| format!("can't launch {name}"))
    }

    /// Queues a user's function, on these columns and rows of blocks and of threads in each.
    ///
    /// # Safety
    /// `arguments` must point at values for its parameters, and their pointers must stay allocated while it can run.
    pub unsafe fn queue_user_function(
        &self,
        UserFunction(function): UserFunction,
        blocks: [usize; 2],
        threads: [usize; 2],
        arguments: &[*const ()],
    ) -> Result<()> {
        self.gpu.context.bind_to_thread().explain()?;
        // It has no wait for the kernel before it, so it overlaps with none.
        self.may_overlap.iter().for_each(|may| may.set(false));
        let sides = |[x, y]: [usize; 2]| anyhow::Ok((u32::try_from(x)?, u32::try_from(y)?, 1));
        let (blocks, threads, stream) = (sides(blocks)?, sides(threads)?, self.stream.cu_stream());
        let mut arguments = Vec::from_iter(arguments.iter().map(|argument| argument.cast_mut().cast()));
        // SAFETY: the caller's promise.
        let launched = unsafe { result::launch_kernel(function, blocks, threads, 0, stream, &mut arguments) };
        launched
            .explain()
            .with_context(|| format!("can't launch a function in blocks of {threads:?} threads"))
    }

    fn resident_blocks(&self, function: &CudaFunction, threads: u32) -> Result<u32> {
        let processors = self.gpu.context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).explain()?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(threads, 0, None).explain()?;
        Ok(each * u32::try_from(processors)?)
    }
}

/// Queues a kernel that may start before the last has ended.
///
/// # Safety
/// It must be built for [`PtxTarget::Sm90`], and `arguments` must point at its parameters.
unsafe fn launch_dependent(
    function: sys::CUfunction,
    blocks: u32,
    threads: u32,
    stream: sys::CUstream,
    arguments: &mut [*mut c_void],
) -> Result<(), DriverError> {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; _] };
    value.programmaticStreamSerializationAllowed = 1;
    let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    let mut attribute = sys::CUlaunchAttribute { id, pad: [0; _], value };
    let config = sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream,
        attrs: &raw mut attribute,
        numAttrs: 1,
    };
    // SAFETY: the caller's promise; the driver copies all that is pointed at.
    unsafe {
        sys::cuLaunchKernelEx(&raw const config, function, arguments.as_mut_ptr(), std::ptr::null_mut())
    }
    .result()
}
