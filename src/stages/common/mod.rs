//! What the pixel stages share: their interface, the frame they work on, and small tools.

pub mod cell;
pub mod clock;
pub mod distortion;
pub use super::search::stack::frame_store;
pub mod image_view;
pub mod mesh;
pub mod motion;
pub mod operand;
pub mod random;
pub mod samples;
pub mod state;
pub mod trajectory;
pub mod workspace;

use anyhow::Result;

use crate::backend::cuda::{DevicePointer, GpuStreams, Launcher};
use frame_store::FrameStore;
use workspace::{CpuFrame, CudaFrame};

/// Why a frame is going through the stages.
///
/// A sequence's opening frames go through three times, so that even its first frame is searched
/// with a history and with the hot pixels known.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Opening, first time: only to learn the sensor's defects.
    HotPixelScan,
    /// Opening, second time: to be placed and put into the history as it is.
    FillHistory,
    /// Every frame's real passage. An opening frame first takes its own share out of the history.
    Search,
    /// Before a bent frame becomes the reference: only to move the history onto it.
    Rebase,
}

impl Pass {
    /// In the order of their numbers.
    pub const ALL: [Self; 4] = [Self::HotPixelScan, Self::FillHistory, Self::Search, Self::Rebase];
}

/// What a stage does to the frame's image, which tells the line what planes to give it.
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
    /// Works on the frame. Runs down the line, and stops at a stage that halts.
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame);

    /// Updates the stage's history, knowing what the later stages found in this same frame.
    fn update_history(&mut self, _pass: Pass, _frame: &CpuFrame) {}

    /// The memory that it carries from one frame to the next, for checkpoints to save and restore.
    /// A GPU's stage allocates the same with `Arena::persistent`.
    fn persistent(&mut self) -> Vec<&mut [u8]> {
        Vec::new()
    }

    /// What it found in the frame that it has just searched, if it has a scribe to read that.
    fn stage_output(&self) -> Option<&[u32]> {
        None
    }

    /// The frames that it keeps for the host to search, if it does.
    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>> {
        None
    }
}

/// A pixel stage on a GPU. Its launches are recorded once per pass and replayed, so whatever varies
/// from frame to frame lives in device memory.
pub trait CudaStage {
    /// As [`CpuStage::process`]. Its kernels return at once while the line is halted. After `shift` they must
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

    /// As [`CpuStage::stage_output`]: where they are, and the most words that there can be.
    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        None
    }

    /// As [`CpuStage::frame_store`], with the work done through `transfer`.
    fn frame_store<'a>(&self, _transfer: &'a GpuStreams) -> Option<Box<dyn FrameStore + 'a>> {
        None
    }
}

crate::core::share_with_cuda!("pass");
