//! The shelf in device memory.

use anyhow::{Result, ensure};
use bytemuck::Zeroable;

use super::shelving::Shelving;
use super::window::{LONGEST_WINDOW, MOST_FANS};
use super::{Config, Cpu};
use crate::backend::cuda::{Arena, Grid, Launcher, Pointer, Transfer};
use crate::frame::Shape;
use crate::stages::common::shelf::{
    Best, Corner, QUARTERS, Receipt, Shelf, Stamp, Sweep, Swept, plots, swaths,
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
struct Planes {
    shelving: Shelving,
    signal: Pointer<i8>,
    weight: Pointer<u8>,
    receipt: Pointer<Receipt>,
}

/// Mirrors `Sweep` in `kernels/stack.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct DeviceSweep {
    frames: Pointer<Swept>,
    drifts: Pointer<[i32; 2]>,
    fans: Pointer<[i32; 2]>,
    best: Pointer<Best>,
    ends: [u32; QUARTERS],
    fan_count: u32,
    /// Blocks per swath.
    shares: u32,
}

/// Mirrors `Piles` in `kernels/stack.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Piles {
    corners: Pointer<Corner>,
    /// Each pile's first corner, and the one after its last.
    ranges: Pointer<[u32; 2]>,
    stamps: Pointer<Stamp>,
}

/// The stage on a GPU.
#[derive(Clone, Copy)]
pub struct Cuda {
    planes: Planes,
    sweep: DeviceSweep,
    piles: Piles,
}

impl Cuda {
    /// Allocates it.
    pub fn new(config: &Config, shape: Shape, arena: &mut Arena) -> Result<Self> {
        let shelving = Shelving::new(shape, config.slots());
        Ok(Self {
            planes: Planes {
                shelving,
                signal: arena.kept(shelving.length())?,
                weight: arena.kept(shelving.length())?,
                receipt: arena.kept(1)?,
            },
            sweep: DeviceSweep {
                frames: arena.zeros(config.window())?,
                drifts: arena.zeros(config.window() * swaths(shape).pixels())?,
                fans: arena.zeros(MOST_FANS)?,
                best: arena.zeros(plots(shape).pixels())?,
                ends: [0; QUARTERS],
                fan_count: 0,
                shares: 0,
            },
            piles: Piles {
                corners: arena.zeros(PILES * config.slots())?,
                ranges: arena.zeros(PILES)?,
                stamps: arena.zeros(PILES)?,
            },
        })
    }

    /// The shelf, with a copy of the frames of another.
    pub(super) fn stocked<'a>(self, with: &Cpu, transfer: &'a Transfer) -> Result<impl Shelf + 'a> {
        ensure!(with.shelving.length() == self.planes.shelving.length(), "the shelves differ in size");
        // SAFETY: all four planes have that length.
        unsafe {
            transfer.write(&with.signal, self.planes.signal)?;
            transfer.write(&with.weight, self.planes.weight)?;
        }
        Ok(Remote { stage: self, transfer })
    }
}

impl CudaStage for Cuda {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        let Shape { width, height } = frame.shape();
        // SAFETY: `Planes` mirrors the kernels' struct, and was sized for the frame's shape.
        unsafe {
            gpu.launch("stack_turn", Grid::single(1), *frame, self.planes)?;
            gpu.launch("stack_shelve", Grid::threads(width.div_ceil(4) * height), *frame, self.planes)?;
            gpu.launch("stack_wipe", Grid::any(), *frame, self.planes)?;
            gpu.launch("stack_wipe_spikes", Grid::threads(width * height), *frame, self.planes)
        }
    }

    fn findings(&self) -> Option<(Pointer<u32>, usize)> {
        Some((self.planes.receipt.cast(), size_of::<Receipt>() / size_of::<u32>()))
    }

    fn shelf<'a>(&self, transfer: &'a Transfer) -> Option<Box<dyn Shelf + 'a>> {
        Some(Box::new(Remote { stage: *self, transfer }))
    }
}

/// The shelf, as the host reaches it.
struct Remote<'a> {
    stage: Cuda,
    transfer: &'a Transfer,
}

impl Shelf for Remote<'_> {
    fn sweep(&self, Sweep { frames, ends, drifts, fans }: &Sweep) -> Result<Vec<Best>> {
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
        let sweep = DeviceSweep { ends: *ends, fan_count: fans.len() as u32, shares: shares as u32, ..sweep };
        let mut best = vec![Best::zeroed(); plots(shape).pixels()];
        // SAFETY: both structs mirror the kernel's, and the lengths were checked against the allocations.
        unsafe {
            transfer.write(frames, sweep.frames)?;
            transfer.write(drifts, sweep.drifts)?;
            transfer.write(fans, sweep.fans)?;
            transfer.write(&best, sweep.best)?;
            transfer.run(|gpu| gpu.launch("stack_sweep", Grid::blocks(swaths * shares), planes, sweep))?;
            transfer.read(sweep.best, &mut best)?;
        }
        Ok(best)
    }

    fn add_up(&self, piles: &[&[Corner]]) -> Result<Vec<Stamp>> {
        let (Cuda { planes, piles: room, .. }, transfer) = (self.stage, self.transfer);
        let slots = planes.shelving.slots;
        let fits =
            |pile: &&[Corner]| pile.len() <= slots as usize && pile.iter().all(|corner| corner.slot < slots);
        ensure!(piles.iter().all(fits), "a pile does not fit the shelf");
        let mut stamps = bytemuck::zeroed_vec(piles.len());
        for (piles, stamps) in piles.chunks(PILES).zip(stamps.chunks_mut(PILES)) {
            let range = |end: &mut u32, pile: &&[Corner]| {
                *end += pile.len() as u32;
                Some([*end - pile.len() as u32, *end])
            };
            let ranges: Vec<_> = piles.iter().scan(0, range).collect();
            // SAFETY: both structs mirror the kernel's, and there is room for this many piles of that length.
            unsafe {
                transfer.write(&piles.concat(), room.corners)?;
                transfer.write(&ranges, room.ranges)?;
                transfer.run(|gpu| gpu.launch("stack_add_up", Grid::blocks(piles.len()), planes, room))?;
                transfer.read(room.stamps, stamps)?;
            }
        }
        Ok(stamps)
    }
}
