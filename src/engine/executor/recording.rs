//! The stages on a GPU, and each pass through them recorded as two graphs.
//!
//! The front half ends with `shift`. It needs nothing from the later stages, so it may run some frames
//! ahead of them. Each slot therefore has its own copy of what passes between the halves.

use anyhow::Result;

use super::route::{BufferMode, StagePlacement, route};
use crate::backend::cuda::{
    CapturedGraph, ComputeStream, CudaArena, DevicePointer, GpuStreams, LaunchGrid, Launcher,
};
use crate::core::layout::StageLayouts;
use crate::pipeline::Plan;
use crate::stages::common::state::FrameState;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Mirrors `Copy` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WordCopy {
    pub from: DevicePointer<u32>,
    pub into: DevicePointer<u32>,
    pub count: usize,
}

impl WordCopy {
    /// Those of `count` values.
    pub fn of<T>(from: DevicePointer<T>, into: DevicePointer<T>, count: usize) -> Self {
        Self { from: from.cast(), into: into.cast(), count: count * size_of::<T>() / size_of::<u32>() }
    }

    /// Queues the copy.
    ///
    /// # Safety
    /// Both ends must be allocations of an arena, of at least `count` words.
    pub unsafe fn copy(self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Self` mirrors the kernel's struct, and the caller vouches for the rest.
        unsafe { gpu.launch("frame_copy", LaunchGrid::threads(self.count.div_ceil(4).max(1)), *frame, self) }
    }
}

/// A stage in its place.
pub struct CudaStageSlot {
    pub leg: StagePlacement,
    pub stage: Box<dyn CudaStage>,
    /// The leg's own plane, if it has one.
    plane: DevicePointer<f32>,
}

impl CudaStageSlot {
    /// Allocates those of a plan.
    pub fn all(plan: &Plan, layouts: &StageLayouts, arena: &mut CudaArena) -> Result<Vec<Self>> {
        let mut steps = Vec::new();
        for (leg, config) in route(plan, layouts) {
            let Some(stage) = config.on_cuda(&leg.layout, arena)? else { continue };
            let plane = arena.zeros(leg.own_plane().map_or(0, |shape| shape.pixels()))?;
            steps.push(Self { leg, stage, plane });
        }
        Ok(steps)
    }

    /// Where it runs.
    pub fn half(&self) -> ComputeStream {
        if self.leg.surveys { ComputeStream::Front } else { ComputeStream::Back }
    }

    fn enter(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if !self.stage.decodes(pass) {
            frame.decode(gpu)?;
        }
        if let Some(shape) = self.leg.own_plane() {
            frame.move_to(self.plane, shape);
        }
        if self.leg.canvas == BufferMode::Copy {
            // SAFETY: both are planes of the frame's shape.
            unsafe {
                WordCopy::of(frame.source_image, frame.image, frame.shape().pixels()).copy(frame, gpu)
            }?;
        }
        self.stage.process(pass, frame, gpu)
    }
}

/// A slot's pass through the stages that take it.
pub struct RecordedPass {
    pub front: CapturedGraph,
    pub back: CapturedGraph,
    /// The image as it leaves the last of them.
    pub last: DevicePointer<f32>,
}

impl RecordedPass {
    /// `state` is the slot's own copy of the frame's.
    pub fn new(
        transfer: &GpuStreams,
        steps: &[CudaStageSlot],
        pass: Pass,
        mut frame: CudaFrame,
        state: DevicePointer<FrameState>,
    ) -> Result<Self> {
        let walk = |half: ComputeStream, frame: &mut CudaFrame, gpu: &Launcher| {
            let mut left = Vec::new();
            for step in steps.iter().filter(|step| step.half() == half && step.leg.takes(pass)) {
                step.enter(pass, frame, gpu)?;
                left.push((step, *frame));
            }
            left.iter().rev().try_for_each(|(step, frame)| step.stage.update_history(pass, frame, gpu))
        };
        let front = transfer.capture(ComputeStream::Front, |gpu| {
            walk(ComputeStream::Front, &mut frame, gpu)?;
            hand_over(&mut frame, state, gpu)
        })?;
        let back = transfer.capture(ComputeStream::Back, |gpu| walk(ComputeStream::Back, &mut frame, gpu))?;
        Ok(Self { front, back, last: frame.image })
    }
}

/// Moves the frame out of the front half's own memory, which the next frame is about to take.
fn hand_over(frame: &mut CudaFrame, state: DevicePointer<FrameState>, gpu: &Launcher) -> Result<()> {
    frame.decode(gpu)?;
    // SAFETY: each end is a state, or a plane of the frame's shape.
    unsafe {
        WordCopy::of(frame.state, state, 1).copy(frame, gpu)?;
        if frame.image != frame.registration_image {
            WordCopy::of(frame.image, frame.registration_image, frame.shape().pixels()).copy(frame, gpu)?;
        }
    }
    (frame.state, frame.image) = (state, frame.registration_image);
    Ok(())
}
