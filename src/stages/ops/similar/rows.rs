//! Compares the rows of a frame with each other. The output is `k` keys for each row.

use super::ranking::{MatchSortKey, TopMatches};
use super::vectors::UnitVectors;
use crate::stages::op::prelude::*;

/// Rows in one of the GPU's panels.
const GPU_PANEL_ROWS: usize = 128;
/// The GPU takes a row's elements this many at a time.
const ELEMENTS_PER_STEP: usize = 8;

pub struct Cpu {
    units: UnitVectors,
    ranking: TopMatches,
    best: Vec<MatchSortKey>,
}

impl Cpu {
    pub fn new(Shape { width, height }: Shape, k: usize, arena: &mut CpuArena) -> Result<Self> {
        Ok(Self {
            units: UnitVectors::new(height, width, |length| arena.zeros(length))?,
            ranking: TopMatches::new(height, k, |length| arena.zeros(length))?,
            best: arena.zeros(height * k)?,
        })
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass == Pass::Search {
            self.units.set_all(&frame.image);
            self.ranking.rank_among(&self.units);
            self.best.iter_mut().zip(self.ranking.keys()).for_each(|(best, key)| *best = key);
        }
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(bytemuck::cast_slice(&self.best))
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RowMatchKernelArgs {
    /// By panel, then element, then row in the panel.
    units: DevicePointer<f32>,
    /// A `MatchSortKey` for each row and rank.
    best: DevicePointer<u64>,
    k: i32,
    /// The frame's width, rounded up to whole steps.
    depth: i32,
    panels: i32,
    keys: i32,
}

impl RowMatchKernelArgs {
    pub fn new(Shape { width, height }: Shape, k: usize, arena: &mut CudaArena) -> Result<Self> {
        let (panels, depth) = (height.div_ceil(GPU_PANEL_ROWS), width.next_multiple_of(ELEMENTS_PER_STEP));
        Ok(Self {
            units: arena.zeros(panels * depth * GPU_PANEL_ROWS)?,
            best: arena.zeros(height * k)?,
            k: k as i32,
            depth: depth as i32,
            panels: panels as i32,
            keys: (height * k) as i32,
        })
    }
}

impl CudaStage for RowMatchKernelArgs {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        let panels = self.panels as usize;
        // SAFETY: its memory was sized for the frame.
        unsafe {
            gpu.queue(kernel::similar_normalise, LaunchGrid::warps(panels * GPU_PANEL_ROWS), *frame, *self)?;
            gpu.queue(kernel::similar_compare, LaunchGrid::blocks(panels * (panels + 1) / 2), *frame, *self)
        }
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.best.cast(), self.keys as usize * MatchSortKey::WORDS))
    }
}

kernels! { similar_normalise, similar_compare: fn(CudaFrame, RowMatchKernelArgs) }
share_with_cuda!("similar_rows");
