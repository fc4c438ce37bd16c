//! The embedded kernels, and how they are launched.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use super::{ExplainCudaError, chain};
use crate::core::frame::Shape;

/// `make ptx` writes these from `kernels/*.cu`.
pub(super) const MODULES: &[&str] = &[
    include_str!("../../../kernels/ptx/frame.ptx"),
    include_str!("../../../kernels/ptx/mesh.ptx"),
    include_str!("../../../kernels/ptx/calibrate.ptx"),
    include_str!("../../../kernels/ptx/add.ptx"),
    include_str!("../../../kernels/ptx/noise.ptx"),
    include_str!("../../../kernels/ptx/inject.ptx"),
    include_str!("../../../kernels/ptx/shift.ptx"),
    include_str!("../../../kernels/ptx/whiten.ptx"),
    include_str!("../../../kernels/ptx/detect.ptx"),
    include_str!("../../../kernels/ptx/stack.ptx"),
    include_str!("../../../kernels/ptx/diffuse.ptx"),
    include_str!("../../../kernels/ptx/matmul.ptx"),
    include_str!("../../../kernels/ptx/similar.ptx"),
    include_str!("../../../kernels/ptx/paths.ptx"),
];

/// Every kernel, by name.
pub struct Kernels {
    functions: HashMap<&'static str, CudaFunction>,
    /// Whether they are prepared for [`chain`].
    chains: bool,
}

impl Kernels {
    pub fn load(context: &Arc<CudaContext>, chains: bool) -> Result<Self> {
        let mut functions = HashMap::new();
        for &ptx in MODULES {
            let source = if chains { chain::prepare(ptx) } else { ptx.to_owned() };
            let module = context.load_module(Ptx::from_src(source)).explain()?;
            for name in
                ptx.lines().filter_map(|line| line.strip_prefix(".visible .entry ")?.strip_suffix('('))
            {
                functions.insert(name, module.load_function(name).explain()?);
            }
        }
        Ok(Self { functions, chains })
    }
}

/// How many blocks a launch has, and how many threads each.
#[derive(Clone, Copy)]
pub struct LaunchGrid {
    /// `None` for as many as run at once.
    blocks: Option<usize>,
    threads: usize,
}

impl LaunchGrid {
    /// Threads per block, unless a kernel asks for another number. Mirrors `kernels/common.cuh`.
    pub const THREADS: usize = 256;
    /// Threads per warp.
    pub const WARP: usize = 32;
    /// Side of the square of pixels that a block of a tiled kernel covers.
    pub const TILE: usize = 32;
    /// The blocks of [`Self::any`].
    pub const ANY_BLOCKS: usize = 528;

    /// This many blocks.
    pub fn blocks(blocks: usize) -> Self {
        Self { blocks: Some(blocks), threads: Self::THREADS }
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
        Self::blocks(threads.div_ceil(Self::THREADS))
    }

    /// At least this many warps.
    pub fn warps(warps: usize) -> Self {
        Self::threads(Self::WARP * warps)
    }

    /// For a kernel that takes any grid: enough blocks to fill a large GPU, and few enough to cost
    /// little when there is nothing to do.
    pub fn any() -> Self {
        Self::blocks(Self::ANY_BLOCKS)
    }

    /// One block per pane of a plane. Mirrors `kernels/pane.cuh`.
    pub fn panes(shape: Shape) -> Self {
        const PANE_WIDTH: usize = 64;
        const PANE_HEIGHT: usize = 32;
        Self::blocks(shape.width.div_ceil(PANE_WIDTH) * shape.height.div_ceil(PANE_HEIGHT))
    }

    /// How many warps it has, unless it is resident.
    pub fn warp_count(self) -> usize {
        self.blocks.unwrap_or(0) * self.threads / Self::WARP
    }

    /// One block per tile of a plane.
    pub fn tiles(shape: Shape) -> Self {
        Self::blocks(shape.width.div_ceil(Self::TILE) * shape.height.div_ceil(Self::TILE))
    }
}

/// Queues kernels on a stream.
pub struct Launcher<'a> {
    kernels: &'a Kernels,
    pub(super) stream: &'a CudaStream,
    /// While a graph is recorded with [`chain`]: whether the next launch can be chained to the last.
    chain_end: Option<Cell<bool>>,
    /// Where `aside` queues.
    side: Option<&'a CudaStream>,
}

#[repr(transparent)]
struct ByValue<T>(T);

// SAFETY: the bytes are only copied into the launch; `launch` makes its caller vouch for their layout.
unsafe impl<T: Copy> DeviceRepr for ByValue<T> {}

impl<'a> Launcher<'a> {
    pub(super) fn new(kernels: &'a Kernels, stream: &'a CudaStream) -> Self {
        Self { kernels, stream, chain_end: None, side: None }
    }

    /// The same, for a stream that is recording a graph.
    pub(super) fn recording(self, side: &'a CudaStream) -> Self {
        Self { chain_end: self.kernels.chains.then(Cell::default), side: Some(side), ..self }
    }

    /// Queues kernels that follow those so far, but hold up no later ones: they take what room those leave on
    /// the GPU. `rejoin` must come before the recording ends.
    pub fn aside(&self, launch: impl FnOnce(&Launcher) -> Result<()>) -> Result<()> {
        let Some(side) = self.side else { return launch(self) };
        side.join(self.stream).explain()?;
        launch(&Launcher::new(self.kernels, side))
    }

    /// Makes later kernels wait for those that were put aside.
    pub fn rejoin(&self) -> Result<()> {
        self.side.map_or(Ok(()), |side| self.stream.join(side).explain())
    }

    /// Waits for all that is queued. Not while a graph is being recorded.
    pub fn wait(&self) -> Result<()> {
        self.stream.synchronize().explain()
    }

    /// Queues a kernel. Every kernel takes two structs by value: the frame, and its stage's own.
    ///
    /// # Safety
    /// Both must have the layout of the kernel's parameters, their pointers must stay allocated
    /// while it can run, and `grid` must be the one that the kernel's comment asks for.
    pub unsafe fn launch(
        &self,
        name: &str,
        grid: LaunchGrid,
        frame: impl Copy,
        stage: impl Copy,
    ) -> Result<()> {
        let function =
            self.kernels.functions.get(name).with_context(|| format!("there is no kernel {name}"))?;
        let threads = u32::try_from(grid.threads)?;
        let blocks = match grid.blocks {
            Some(blocks) => u32::try_from(blocks)?,
            None => self.resident_blocks(function, threads)?,
        };
        let is_resident = grid.blocks.is_none();
        if self.chain_end.as_ref().is_some_and(|end| end.replace(!is_resident)) && !is_resident {
            let mut arguments = [(&raw const frame).cast_mut().cast(), (&raw const stage).cast_mut().cast()];
            // SAFETY: the caller's promise, and only prepared kernels are chained.
            let launched = unsafe { chain::launch(function, self.stream, [blocks, threads], &mut arguments) };
            return launched.explain().with_context(|| format!("can't launch {name}"));
        }
        let config =
            LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 };
        let (frame, stage) = (ByValue(frame), ByValue(stage));
        let mut launch = self.stream.launch_builder(function);
        launch.arg(&frame).arg(&stage);
        // SAFETY: the caller's promise.
        let launched =
            unsafe { if is_resident { launch.launch_cooperative(config) } else { launch.launch(config) } };
        launched.map(drop).explain().with_context(|| format!("can't launch {name}"))
    }

    fn resident_blocks(&self, function: &CudaFunction, threads: u32) -> Result<u32> {
        let context = self.stream.context();
        context.bind_to_thread().explain()?;
        let processors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).explain()?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(threads, 0, None).explain()?;
        Ok(each * u32::try_from(processors)?)
    }
}
