//! About how much memory a run takes, known before it starts.

use anyhow::Result;

use super::{Engine, executor};
use crate::backend::Device;
use crate::core::frame::Shape;

/// Frames that the engine holds outside the line: an opening, and those on their way to the writer.
const HELD_FRAMES: usize = 12;
const FRAMES_PER_READER: usize = 3;
/// The raw and the finished frames of a GPU's slots.
const FRAMES_IN_FLIGHT: usize = 8;
/// Threads, tables and tracks.
const FIXED_BYTES: usize = 32 << 20;

/// Bytes at the peak, which is while a checkpoint is written.
pub struct MemoryFootprint {
    pub host: usize,
    /// Of a GPU.
    pub device: usize,
}

impl Engine<'_> {
    /// For frames of this shape, decoded by so many threads.
    pub fn footprint(&self, shape: Shape, readers: usize) -> Result<MemoryFootprint> {
        // A GPU's line has much the same planes as the CPU's.
        let line = executor::host_bytes(self, &self.plan.layouts(shape)?)?;
        let frame = shape.pixels() * size_of::<f32>();
        // A checkpoint copies the history, which is most of the line.
        let beside = line + (HELD_FRAMES + FRAMES_PER_READER * readers) * frame + FIXED_BYTES;
        Ok(match self.device {
            Device::Cpu => MemoryFootprint { host: line + beside, device: 0 },
            Device::Cuda(_) => MemoryFootprint { host: beside, device: line + FRAMES_IN_FLIGHT * frame },
        })
    }
}
