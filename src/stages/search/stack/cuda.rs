//! The shelf in device memory.

use anyhow::{Result, ensure};
use bytemuck::Zeroable;

use super::shelving::FrameStoreLayout;
use super::window::{LONGEST_WINDOW, MOST_FANS};
use super::{Config, Cpu};
use crate::backend::cuda::{CudaArena, DevicePointer, GpuStreams, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::stages::common::frame_store::{
    BestSum, CoaddStamp, FrameStore, QUARTERS, StampCorner, StoredFrameInfo, VelocitySearch,
    VelocitySearchFrame, plots, swaths,
};
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// The fans of a small frame are shared out until a sweep has about this many blocks.
const SWEEP_BLOCKS: usize = 4096;
/// Piles per launch.
const PILES: usize = 2048;

/// Mirrors `Stack` in `kernels/stack.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct StackArgs {
    shelving: FrameStoreLayout,
    signal: DevicePointer<i8>,
    weight: DevicePointer<u8>,
    receipt: DevicePointer<StoredFrameInfo>,
}

/// Mirrors `VelocitySearch` in `kernels/stack.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct VelocitySearchArgs {
    frames: DevicePointer<VelocitySearchFrame>,
    drifts: DevicePointer<[i32; 2]>,
    fans: DevicePointer<[i32; 2]>,
    best: DevicePointer<BestSum>,
    ends: [u32; QUARTERS],
    fan_count: u32,
    /// Blocks per swath.
    shares: u32,
}

/// Mirrors `CoaddArgs` in `kernels/stack.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct CoaddArgs {
    corners: DevicePointer<StampCorner>,
    /// Each pile's first corner, and the one after its last.
    ranges: DevicePointer<[u32; 2]>,
    stamps: DevicePointer<CoaddStamp>,
}

/// The stage on a GPU.
#[derive(Clone, Copy)]
pub struct Cuda {
    planes: StackArgs,
    sweep: VelocitySearchArgs,
    piles: CoaddArgs,
}

impl Cuda {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut CudaArena) -> Result<Self> {
        let shelving = FrameStoreLayout::new(shape, config.slots());
        Ok(Self {
            planes: StackArgs {
                shelving,
                signal: arena.persistent(shelving.length())?,
                weight: arena.persistent(shelving.length())?,
                receipt: arena.persistent(1)?,
            },
            sweep: VelocitySearchArgs {
                frames: arena.zeros(config.window())?,
                drifts: arena.zeros(config.window() * swaths(shape).pixels())?,
                fans: arena.zeros(MOST_FANS)?,
                best: arena.zeros(plots(shape).pixels())?,
                ends: [0; QUARTERS],
                fan_count: 0,
                shares: 0,
            },
            piles: CoaddArgs {
                corners: arena.zeros(PILES * config.slots())?,
                ranges: arena.zeros(PILES)?,
                stamps: arena.zeros(PILES)?,
            },
        })
    }

    /// The stored frames, for the host to search through `streams`.
    pub fn frame_store<'a>(&self, streams: &'a GpuStreams) -> Box<dyn FrameStore + 'a> {
        Box::new(CudaFrameStore { stage: *self, transfer: streams })
    }

    /// The shelf, with a copy of the frames of another.
    pub(super) fn stocked<'a>(self, with: &Cpu, transfer: &'a GpuStreams) -> Result<impl FrameStore + 'a> {
        ensure!(with.shelving.length() == self.planes.shelving.length(), "the shelves differ in size");
        // SAFETY: all four planes have that length.
        unsafe {
            transfer.write(&with.signal, self.planes.signal)?;
            transfer.write(&with.weight, self.planes.weight)?;
        }
        Ok(CudaFrameStore { stage: self, transfer })
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        let Shape { width, height } = frame.shape();
        // SAFETY: `StackArgs` mirrors the kernels' struct, and was sized for the frame's shape.
        unsafe {
            gpu.launch("stack_turn", LaunchGrid::single(1), *frame, self.planes)?;
            gpu.launch("stack_shelve", LaunchGrid::threads(width.div_ceil(4) * height), *frame, self.planes)?;
            gpu.launch("stack_wipe", LaunchGrid::any(), *frame, self.planes)?;
            gpu.launch("stack_wipe_spikes", LaunchGrid::threads(width * height), *frame, self.planes)
        }
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.planes.receipt.cast(), size_of::<StoredFrameInfo>() / size_of::<u32>()))
    }

    fn frame_store<'a>(&self, transfer: &'a GpuStreams) -> Option<Box<dyn FrameStore + 'a>> {
        Some(self.frame_store(transfer))
    }
}

/// The shelf, as the host reaches it.
struct CudaFrameStore<'a> {
    stage: Cuda,
    transfer: &'a GpuStreams,
}

impl FrameStore for CudaFrameStore<'_> {
    fn sweep(&self, VelocitySearch { frames, ends, drifts, fans }: &VelocitySearch) -> Result<Vec<BestSum>> {
        let (Cuda { planes, sweep, .. }, transfer) = (self.stage, self.transfer);
        let (slots, shape) = (planes.shelving.slots, planes.shelving.shape());
        let swaths = swaths(shape).pixels();
        let fits = frames.len() <= LONGEST_WINDOW.min(slots as usize / 2)
            && frames.iter().all(|frame| frame.slot < slots);
        let is_whole = drifts.len() == swaths * frames.len() && ends[QUARTERS - 1] as usize == frames.len();
        ensure!(
            fits && is_whole && ends.is_sorted() && fans.len() <= MOST_FANS,
            "the sweep does not fit the shelf"
        );
        let shares = SWEEP_BLOCKS.div_ceil(swaths).min(fans.len()).max(1);
        let sweep =
            VelocitySearchArgs { ends: *ends, fan_count: fans.len() as u32, shares: shares as u32, ..sweep };
        let mut best = vec![BestSum::zeroed(); plots(shape).pixels()];
        // SAFETY: both structs mirror the kernel's, and the lengths were checked against the allocations.
        unsafe {
            transfer.write(frames, sweep.frames)?;
            transfer.write(drifts, sweep.drifts)?;
            transfer.write(fans, sweep.fans)?;
            transfer.write(&best, sweep.best)?;
            transfer
                .run(|gpu| gpu.launch("stack_sweep", LaunchGrid::blocks(swaths * shares), planes, sweep))?;
            transfer.read(sweep.best, &mut best)?;
        }
        Ok(best)
    }

    fn add_up(&self, piles: &[&[StampCorner]]) -> Result<Vec<CoaddStamp>> {
        let (Cuda { planes, piles: room, .. }, transfer) = (self.stage, self.transfer);
        let slots = planes.shelving.slots;
        let fits = |pile: &&[StampCorner]| {
            pile.len() <= slots as usize && pile.iter().all(|corner| corner.slot < slots)
        };
        ensure!(piles.iter().all(fits), "a pile does not fit the shelf");
        let mut stamps = bytemuck::zeroed_vec(piles.len());
        for (piles, stamps) in piles.chunks(PILES).zip(stamps.chunks_mut(PILES)) {
            let range = |end: &mut u32, pile: &&[StampCorner]| {
                *end += pile.len() as u32;
                Some([*end - pile.len() as u32, *end])
            };
            let ranges: Vec<_> = piles.iter().scan(0, range).collect();
            // SAFETY: both structs mirror the kernel's, and there is room for this many piles of that length.
            unsafe {
                transfer.write(&piles.concat(), room.corners)?;
                transfer.write(&ranges, room.ranges)?;
                transfer
                    .run(|gpu| gpu.launch("stack_add_up", LaunchGrid::blocks(piles.len()), planes, room))?;
                transfer.read(room.stamps, stamps)?;
            }
        }
        Ok(stamps)
    }
}
