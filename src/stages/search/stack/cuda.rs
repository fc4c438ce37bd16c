//! The frame store in device memory.

use std::ops::Deref;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use parking_lot::Mutex;

use super::config::Config;
use super::cpu::Cpu;
use super::frame_store::*;
use super::seed_fit::{SeedFit, SeedPath};
use super::summed_frames::{EIGHTHS, SummedFrame, SummedFrames};
use crate::backend::cuda::{self, ComputeStream, CudaArena, DevicePointer, GpuStreams, LaunchGrid, Launcher};
use crate::core::buffer::PooledBuffer;
use crate::core::frame::Shape;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// A small frame's velocity blocks are shared out until a search has about this many thread blocks.
const SEARCH_THREAD_BLOCKS: usize = 4096;
/// The pixels that one thread of `stack_mask_spikes` examines.
const SPIKE_PIXELS: usize = 4;
const COADDS_PER_LAUNCH: usize = 1024;
/// Pinned memory is taken for a multiple of this many coadds, so that one block serves again and again.
const COADDS_PER_BUFFER: usize = 4096;
const SEEDS_PER_LAUNCH: usize = 1 << 16;

cuda::kernels! {
    stack_next_slot, stack_store, stack_mask, stack_mask_spikes: fn(CudaFrame, StackKernelArgs);
    stack_search: fn(StackKernelArgs, VelocitySearchKernelArgs);
    stack_fit_seeds: fn(StackKernelArgs, SeedFitKernelArgs);
    stack_coadd: fn(StackKernelArgs, CoaddKernelArgs);
}
crate::core::share_with_cuda!("stack");

#[repr(C)]
#[derive(Clone, Copy)]
struct StackKernelArgs {
    layout: FrameStoreLayout,
    psi: DevicePointer<i8>,
    phi: DevicePointer<u8>,
    info: DevicePointer<StoredFrameInfo>,
}

/// [`SummedFrames`] on the device.
#[repr(C)]
#[derive(Clone, Copy)]
struct DeviceWindow {
    frames: DevicePointer<SummedFrame>,
    eighth_ends: [u32; EIGHTHS],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct VelocitySearchKernelArgs {
    window: DeviceWindow,
    blocks: DevicePointer<[i32; 2]>,
    best: DevicePointer<BestVelocitySum>,
    block_count: u32,
    /// Thread blocks per tile.
    shares: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct SeedFitKernelArgs {
    window: DeviceWindow,
    seeds: DevicePointer<SeedPath>,
    fits: DevicePointer<SeedFit>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct CoaddKernelArgs {
    corners: DevicePointer<SubpixelCorner>,
    /// Each coadd's first corner, and the one after its last.
    ranges: DevicePointer<[u32; 2]>,
    stamps: DevicePointer<CoaddStamp>,
}

/// The stage on a GPU.
#[derive(Clone, Copy)]
pub struct Cuda {
    planes: StackKernelArgs,
    search: VelocitySearchKernelArgs,
    seed_fit: SeedFitKernelArgs,
    coadd: CoaddKernelArgs,
}

impl Cuda {
    /// Allocates an empty frame store.
    pub fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let layout = FrameStoreLayout::new(shape, config.slots(shape));
        // The search numbers the pixels in eights.
        ensure!(
            u32::try_from(layout.length() / 8).is_ok(),
            "a GPU can store 64 GiB of frames; lower stack.memory"
        );
        let slots = layout.slots as usize;
        let window = DeviceWindow { frames: arena.zeros(slots)?, eighth_ends: [0; EIGHTHS] };
        Ok(Self {
            planes: StackKernelArgs {
                layout,
                psi: arena.persistent(layout.length())?,
                phi: arena.persistent(layout.length())?,
                info: arena.persistent(1)?,
            },
            search: VelocitySearchKernelArgs {
                window,
                blocks: arena.zeros(MAX_VELOCITY_BLOCKS)?,
                best: arena.zeros(cells(shape).pixels())?,
                block_count: 0,
                shares: 0,
            },
            seed_fit: SeedFitKernelArgs {
                window,
                seeds: arena.zeros(SEEDS_PER_LAUNCH)?,
                fits: arena.zeros(SEEDS_PER_LAUNCH)?,
            },
            coadd: CoaddKernelArgs {
                corners: arena.zeros(COADDS_PER_LAUNCH * slots)?,
                ranges: arena.zeros(COADDS_PER_LAUNCH)?,
                stamps: arena.zeros(COADDS_PER_LAUNCH)?,
            },
        })
    }

    /// The stored frames, for the host to search through `streams`.
    pub fn frame_store<'a>(&self, streams: &'a GpuStreams) -> Box<dyn FrameStore + 'a> {
        Box::new(CudaFrameStore::new(*self, streams))
    }

    /// The frame store, filled with a copy of the frames of `host`.
    pub(super) fn copied_from<'a>(self, host: &Cpu, streams: &'a GpuStreams) -> Result<impl FrameStore + 'a> {
        ensure!(host.layout.length() == self.planes.layout.length(), "the frame stores differ in size");
        // SAFETY: all four planes have that length.
        unsafe {
            streams.write(&host.psi, self.planes.psi)?;
            streams.write(&host.phi, self.planes.phi)?;
        }
        Ok(CudaFrameStore::new(self, streams))
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        let Shape { width, height } = frame.shape();
        let planes = self.planes;
        // SAFETY: the planes were sized for the frame's shape.
        unsafe {
            gpu.queue(kernel::stack_next_slot, LaunchGrid::single(1), *frame, planes)?;
            gpu.queue(kernel::stack_store, LaunchGrid::threads(width.div_ceil(4) * height), *frame, planes)?;
            gpu.queue(kernel::stack_mask, LaunchGrid::grid_stride(), *frame, planes)?;
            gpu.queue(
                kernel::stack_mask_spikes,
                LaunchGrid::threads((width * height).div_ceil(SPIKE_PIXELS)),
                *frame,
                planes,
            )
        }
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.planes.info.cast(), size_of::<StoredFrameInfo>() / size_of::<u32>()))
    }
}

/// The frame store, as the host reaches it.
struct CudaFrameStore<'a> {
    stage: Cuda,
    streams: &'a GpuStreams,
    /// Seeds and coadds each have a stream and buffers of their own, which serve one call at a time.
    seeding: Mutex<ComputeStream>,
    coadding: Mutex<ComputeStream>,
}

impl<'a> CudaFrameStore<'a> {
    fn new(stage: Cuda, streams: &'a GpuStreams) -> Self {
        Self { stage, streams, seeding: ComputeStream::Front.into(), coadding: ComputeStream::Back.into() }
    }

    /// Where the frames of `window` go, if they are stored and at most so many.
    fn room_for(&self, window: &SummedFrames, most: usize) -> Result<DeviceWindow> {
        let (&SummedFrames { ref frames, eighth_ends }, slots) = (window, self.stage.planes.layout.slots);
        let is_stored =
            frames.len() <= most.min(slots as usize) && frames.iter().all(|frame| frame.slot < slots);
        let is_whole = eighth_ends.is_sorted() && eighth_ends[EIGHTHS - 1] as usize == frames.len();
        ensure!(is_stored && is_whole, "the window does not fit the frame store");
        Ok(DeviceWindow { eighth_ends, ..self.stage.search.window })
    }
}

impl FrameStore for CudaFrameStore<'_> {
    fn search_velocities(&self, window: &SummedFrames, blocks: &[[i32; 2]]) -> Result<Vec<BestVelocitySum>> {
        let (Cuda { planes, search, .. }, streams) = (self.stage, self.streams);
        ensure!(blocks.len() <= MAX_VELOCITY_BLOCKS, "the search has too many velocities");
        let (shape, tiles) = (planes.layout.shape(), tiles(planes.layout.shape()).pixels());
        let shares = SEARCH_THREAD_BLOCKS.div_ceil(tiles).min(blocks.len()).max(1);
        let args = VelocitySearchKernelArgs {
            window: self.room_for(window, MAX_WINDOW_FRAMES)?,
            block_count: blocks.len() as u32,
            shares: shares as u32,
            ..search
        };
        let grid = LaunchGrid::blocks(tiles * shares);
        let mut best = vec![BestVelocitySum::zeroed(); cells(shape).pixels()];
        // SAFETY: the lengths were checked against the allocations, and the stream reads `best` before it writes it.
        streams.run_on(*self.seeding.lock(), |gpu| unsafe {
            gpu.upload(&window.frames, args.window.frames)?;
            gpu.upload(blocks, args.blocks)?;
            gpu.upload(&best, args.best)?;
            gpu.queue(kernel::stack_search, grid, planes, args)?;
            gpu.download(args.best, &mut best)
        })?;
        Ok(best)
    }

    fn fit_seeds(&self, window: &SummedFrames, seeds: &[SeedPath]) -> Result<Vec<SeedFit>> {
        let (Cuda { planes, seed_fit, .. }, streams) = (self.stage, self.streams);
        let args = SeedFitKernelArgs { window: self.room_for(window, MAX_STORED_FRAMES)?, ..seed_fit };
        let mut fits = bytemuck::zeroed_vec(seeds.len());
        for (seeds, fits) in seeds.chunks(SEEDS_PER_LAUNCH).zip(fits.chunks_mut(SEEDS_PER_LAUNCH)) {
            let grid = LaunchGrid::blocks(seeds.len());
            // SAFETY: there is room for this many frames and seeds.
            streams.run_on(*self.seeding.lock(), |gpu| unsafe {
                gpu.upload(&window.frames, args.window.frames)?;
                gpu.upload(seeds, args.seeds)?;
                gpu.queue(kernel::stack_fit_seeds, grid, planes, args)?;
                gpu.download(args.fits, fits)
            })?;
        }
        Ok(fits)
    }

    fn coadd(&self, lists: &[&[SubpixelCorner]]) -> Result<CoaddStamps> {
        let (Cuda { planes, coadd: args, .. }, streams) = (self.stage, self.streams);
        let slots = planes.layout.slots;
        let fits = |list: &&[SubpixelCorner]| {
            list.len() <= slots as usize && list.iter().all(|corner| corner.pixel.slot < slots)
        };
        ensure!(lists.iter().all(fits), "a coadd does not fit the frame store");
        let room = lists.len().next_multiple_of(COADDS_PER_BUFFER);
        let mut bytes = streams.pinned_buffer(room * size_of::<CoaddStamp>())?;
        let stamps = &mut bytemuck::cast_slice_mut(&mut bytes)[..lists.len()];
        for (lists, stamps) in lists.chunks(COADDS_PER_LAUNCH).zip(stamps.chunks_mut(COADDS_PER_LAUNCH)) {
            let range = |end: &mut u32, list: &&[SubpixelCorner]| {
                *end += list.len() as u32;
                Some([*end - list.len() as u32, *end])
            };
            let (corners, ranges) = (lists.concat(), Vec::from_iter(lists.iter().scan(0, range)));
            let grid = LaunchGrid::blocks(lists.len());
            // SAFETY: there is room for this many lists of that length.
            streams.run_on(*self.coadding.lock(), |gpu| unsafe {
                gpu.upload(&corners, args.corners)?;
                gpu.upload(&ranges, args.ranges)?;
                gpu.queue(kernel::stack_coadd, grid, planes, args)?;
                gpu.download(args.stamps, stamps)
            })?;
        }
        Ok(Box::new(PinnedStamps { bytes, count: lists.len() }))
    }
}

struct PinnedStamps {
    bytes: PooledBuffer,
    count: usize,
}

impl Deref for PinnedStamps {
    type Target = [CoaddStamp];

    fn deref(&self) -> &[CoaddStamp] {
        &bytemuck::cast_slice(&self.bytes)[..self.count]
    }
}
