//! What an op implements. An op is a stage that may stand anywhere in a pipeline, and more than once.

use std::any::Any;

use crate::backend::Device;
use crate::core::frame::{InjectionRecovery, Track};
use crate::sources;
use prelude::*;

/// The types that an op is written with.
pub mod prelude {
    pub use anyhow::Result;

    pub use super::{Op, OpTable};
    pub use crate::backend::cpu::CpuArena;
    pub use crate::backend::cuda::{CudaArena, DevicePointer, Kernel, LaunchGrid, Launcher};
    pub use crate::core::frame::{FrameRecord, Shape};
    pub use crate::core::layout::ImageLayout;
    pub use crate::core::table::{StageOutput, StageTable};
    pub use crate::stages::common::workspace::{CpuFrame, CudaFrame};
    pub use crate::stages::common::{CpuStage, CudaStage, ImageAccess, Pass};
    pub(crate) use crate::{backend::cuda::kernels, core::share_with_cuda};
}

/// Implemented by an op's `Config`. The defaults suit one that changes the pixels in place.
pub trait Op: Any {
    /// Builds the stage for the CPU and images of this layout; `None` if it has no work on the pixels.
    fn on_cpu(&self, layout: &ImageLayout, arena: &mut CpuArena) -> Result<Option<Box<dyn CpuStage>>>;

    /// The same for a GPU.
    fn on_cuda(&self, layout: &ImageLayout, arena: &mut CudaArena) -> Result<Option<Box<dyn CudaStage>>>;

    /// Checks what the range of a single option can't say. `earlier` has the `type` of each stage above it.
    fn validate(&self, _earlier: &[&str]) -> Result<(), String> {
        Ok(())
    }

    /// Reads the files that its options name. `source` says how the frames are read.
    fn load(&mut self, _source: &sources::Config) -> Result<()> {
        Ok(())
    }

    /// Refuses a device that it can't run on. No frame reaches it there.
    fn ensure_runs_on(&self, _device: &Device) -> Result<()> {
        Ok(())
    }

    /// The layout of its result, or why it can't take an image of the `given` one.
    fn layout(&self, given: ImageLayout) -> Result<ImageLayout> {
        Ok(given)
    }

    /// What it does to the image.
    fn image_access(&self) -> ImageAccess {
        ImageAccess::Alters
    }

    /// Whether it uses what `shift` has measured, and so needs the same grid of pixels.
    fn builds_on_shift(&self) -> bool {
        false
    }

    /// Whether one of its kernels may run for seconds.
    fn has_long_launch(&self) -> bool {
        false
    }

    /// Whether it reads the cutouts of the detections.
    fn needs_cutouts(&self) -> bool {
        false
    }

    /// The seed and the stream of its random numbers. Two stages that share both get a warning.
    fn random_stream(&self) -> Option<(u64, u32)> {
        None
    }
}

/// The host's part of an op that writes a table. It is made `From` the op's `&Config`, runs on the linker's
/// thread, and is saved in checkpoints.
pub trait OpTable {
    /// The file and its columns.
    const TABLE: StageTable;

    /// Takes every record in order, and gives the cells of its rows. `output` is the stage's, if the frame
    /// was searched, and `detected` counts the detections in earlier frames.
    fn write(
        &mut self,
        record: &FrameRecord,
        output: Option<&StageOutput>,
        detected: u64,
    ) -> Result<Vec<f64>>;

    /// Matches closed tracks to the objects that the op injected, if it injects any.
    fn credit(&mut self, _tracks: &[Track]) {}

    /// How many objects it has injected so far, and how many of them have a track.
    fn recovery(&self) -> Option<InjectionRecovery> {
        None
    }
}
