//! What the pixel stages share: their interface, the frame that they work on, and small tools.

pub mod clock;
pub mod distortion;
pub mod image_view;
pub mod lane_samples;
pub mod mesh;
mod mesh_cells;
pub mod moments;
pub mod motion;
pub mod operand;
pub mod psf;
pub mod random;
pub mod samples;
pub mod state;
pub mod trajectory;
pub mod workspace;

use anyhow::Result;

use crate::backend::cuda::{DevicePointer, Launcher};
use workspace::{CpuFrame, CudaFrame};

/// Why a frame is going through the stages.
///
/// A sequence's warm-up frames go through three times, so that even its first frame is searched
/// with a template and with the hot pixels known.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// The warm-up's first pass, which only finds the sensor's defects.
    HotPixelScan,
    /// The warm-up's second pass, which registers the frame and puts it into the history as it is.
    FillHistory,
    /// The pass that gives a frame's results. A warm-up frame is first taken out of the history.
    Search,
    /// Resamples the history onto a distorted frame, before that becomes the reference.
    Rebase,
}

impl Pass {
    /// Every pass, in the order of their numbers.
    pub const ALL: [Self; 4] = [Self::HotPixelScan, Self::FillHistory, Self::Search, Self::Rebase];
}

/// What a stage does to the frame's image, which tells the executor which planes to give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageAccess {
    /// It leaves the values as they are.
    Reads,
    /// It changes them: in place, or by putting a plane of its own, of the same size, in their place.
    Alters,
    /// It reads `frame.source_image`, and fills a new `frame.image` of the shape that its layout has.
    Rewrites,
}

/// A pixel stage on the CPU.
pub trait CpuStage: Send {
    /// Works on the frame. The stages run in the plan's order, until one halts the executor.
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame);

    /// Updates the stage's history, knowing what the later stages found in this same frame.
    fn update_history(&mut self, _pass: Pass, _frame: &CpuFrame) {}

    /// The memory that it carries from one frame to the next, for checkpoints to save and restore.
    /// A GPU's stage allocates the same with `CudaArena::persistent`.
    fn persistent(&mut self) -> Vec<&mut [u8]> {
        Vec::new()
    }

    /// What it found in the frame that it has just searched, if the host reads that, as for a table.
    fn stage_output(&self) -> Option<&[u32]> {
        None
    }
}

/// A pixel stage on a GPU. Its launches are recorded once per pass and replayed, so whatever varies
/// from frame to frame lives in device memory.
pub trait CudaStage {
    /// As [`CpuStage::process`]. Its kernels return at once while the executor is halted. After `shift` they must
    /// leave alone the sky and what `shift` put in the state, which `whiten` may be reading on a side branch.
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()>;

    /// Whether it reads the file's own samples, so that a frame need not be decoded for it.
    fn decodes(&self, _pass: Pass) -> bool {
        false
    }

    /// As [`CpuStage::update_history`].
    fn update_history(&self, _pass: Pass, _frame: &CudaFrame, _gpu: &Launcher) -> Result<()> {
        Ok(())
    }

    /// As [`CpuStage::stage_output`]: where the output is, and the most words that it can have.
    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        None
    }
}

crate::core::share_with_cuda!("pass");
