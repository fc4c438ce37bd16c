//! The block of a slot's memory that the host fetches for every frame.

use anyhow::Result;

use crate::backend::cuda::{Arena, Download, Grid, Launcher, Pointer};
use crate::buffer::Pool;
use crate::cutout::Cutout;
use crate::frame::Detection;
use crate::stages::common::state::State;
use crate::stages::common::workspace::CudaFrame;

/// The state, then room for the detections, and then for their cut-outs.
#[derive(Clone, Copy)]
pub struct Results {
    start: Pointer<u8>,
    /// The most of each, if they are wanted.
    detections: Option<usize>,
    cutouts: Option<usize>,
}

/// Mirrors `Cutouts` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Cutouts {
    list: Pointer<Cutout>,
    limit: u32,
}

impl Results {
    pub fn new(detections: Option<usize>, cutouts: Option<usize>, arena: &mut Arena) -> Result<Self> {
        Ok(Self { start: arena.zeros(Self::bytes(detections, cutouts))?, detections, cutouts })
    }

    fn bytes(detections: Option<usize>, cutouts: Option<usize>) -> usize {
        size_of::<State>()
            + detections.unwrap_or(0) * size_of::<Detection>()
            + cutouts.unwrap_or(0) * size_of::<Cutout>()
    }

    pub fn state(self) -> Pointer<State> {
        self.start.cast()
    }

    pub fn detections(self) -> Pointer<Detection> {
        self.state().after(1)
    }

    /// Queues the taking of cut-outs from a frame that has just left `detect`.
    pub fn cut_out(self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        let Some(limit) = self.cutouts else { return Ok(()) };
        let cutouts =
            Cutouts { list: self.detections().after(self.detections.unwrap_or(0)), limit: limit as u32 };
        // SAFETY: `Cutouts` mirrors the kernel's struct, and the block has room for `limit` of them.
        unsafe { gpu.launch("frame_cut_out", Grid::any(), *frame, cutouts) }
    }

    pub fn download(self, pool: &Pool) -> Result<Download> {
        Ok(Download { from: self.start, into: pool.take(Self::bytes(self.detections, self.cutouts))? })
    }

    /// Takes apart what was downloaded.
    pub fn read(self, bytes: &[u8]) -> (State, Option<Vec<Detection>>, Option<Vec<Cutout>>) {
        let (state, lists) = bytes.split_at(size_of::<State>());
        let (detections, cutouts) = lists.split_at(self.detections.unwrap_or(0) * size_of::<Detection>());
        let state: State = bytemuck::pod_read_unaligned(state);
        let found = |limit: usize| limit.min(state.peaks as usize);
        (
            state,
            self.detections.map(|limit| bytemuck::cast_slice(detections)[..found(limit)].to_vec()),
            self.cutouts.map(|limit| bytemuck::cast_slice(cutouts)[..found(limit)].to_vec()),
        )
    }
}
