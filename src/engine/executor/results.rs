//! The block of a slot's memory that the host fetches for every frame.

use anyhow::Result;

use crate::backend::cuda::{CudaArena, DevicePointer, Download};
use crate::core::buffer::BufferPool;
use crate::core::cutout::Cutout;
use crate::core::frame::Detection;
use crate::stages::common::state::FrameState;
use crate::stages::common::workspace::DetectionLists;

/// The state, then room for the detections, and then for their cut-outs.
#[derive(Clone, Copy)]
pub struct ResultBlock {
    start: DevicePointer<u8>,
    /// The most of each, if they are wanted.
    detections: Option<usize>,
    cutouts: Option<usize>,
}

impl ResultBlock {
    pub fn new(detections: Option<usize>, cutouts: Option<usize>, arena: &mut CudaArena) -> Result<Self> {
        Ok(Self { start: arena.zeros(Self::bytes(detections, cutouts))?, detections, cutouts })
    }

    fn bytes(detections: Option<usize>, cutouts: Option<usize>) -> usize {
        size_of::<FrameState>()
            + detections.unwrap_or(0) * size_of::<Detection>()
            + cutouts.unwrap_or(0) * size_of::<Cutout>()
    }

    pub fn state(self) -> DevicePointer<FrameState> {
        self.start.cast()
    }

    pub fn lists(self) -> DetectionLists {
        let detections = self.state().after(1);
        let cutouts = detections.after(self.detections.unwrap_or(0));
        DetectionLists { detections, cutouts, most_cutouts: self.cutouts.unwrap_or(0) as u32 }
    }

    pub fn download(self, pool: &BufferPool) -> Result<Download> {
        Ok(Download { from: self.start, into: pool.take(Self::bytes(self.detections, self.cutouts))? })
    }

    /// Takes apart what was downloaded.
    pub fn read(self, bytes: &[u8]) -> (FrameState, Option<Vec<Detection>>, Option<Vec<Cutout>>) {
        let (state, lists) = bytes.split_at(size_of::<FrameState>());
        let (detections, cutouts) = lists.split_at(self.detections.unwrap_or(0) * size_of::<Detection>());
        let state: FrameState = bytemuck::pod_read_unaligned(state);
        let found = |limit: usize| limit.min(state.peaks as usize);
        (
            state,
            self.detections.map(|limit| bytemuck::cast_slice(detections)[..found(limit)].to_vec()),
            self.cutouts.map(|limit| bytemuck::cast_slice(cutouts)[..found(limit)].to_vec()),
        )
    }
}
