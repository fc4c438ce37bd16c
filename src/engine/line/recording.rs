//! The stages on a GPU, and each pass through them recorded as a graph.

use anyhow::Result;

use super::route::{Canvas, Leg, route};
use crate::backend::cuda::{Arena, Graph, Grid, Launcher, Pointer, Transfer};
use crate::layout::Layouts;
use crate::pipeline::Plan;
use crate::stages::common::workspace::CudaFrame;
use crate::stages::common::{CudaStage, Pass};

/// Mirrors `Copy` in `kernels/frame.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Words {
    pub from: Pointer<u32>,
    pub into: Pointer<u32>,
    pub count: usize,
}

impl Words {
    /// Queues the copy.
    ///
    /// # Safety
    /// Both ends must be allocations of an arena, of at least `count` words.
    pub unsafe fn copy(self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        // SAFETY: `Self` mirrors the kernel's struct, and the caller vouches for the rest.
        unsafe { gpu.launch("frame_copy", Grid::threads(self.count.div_ceil(4).max(1)), *frame, self) }
    }
}

/// A stage in its place.
pub struct Step {
    pub leg: Leg,
    pub stage: Box<dyn CudaStage>,
    /// The leg's own plane, if it has one.
    plane: Pointer<f32>,
}

impl Step {
    /// Allocates those of a plan.
    pub fn all(plan: &Plan, layouts: &Layouts, arena: &mut Arena) -> Result<Vec<Self>> {
        let mut steps = Vec::new();
        for (leg, config) in route(plan, layouts) {
            let Some(stage) = config.on_cuda(&leg.layout, arena)? else { continue };
            let plane = arena.zeros(leg.own_plane().map_or(0, |shape| shape.pixels()))?;
            steps.push(Self { leg, stage, plane });
        }
        Ok(steps)
    }

    fn enter(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if let Some(shape) = self.leg.own_plane() {
            frame.move_to(self.plane, shape);
        }
        if self.leg.canvas == Canvas::Copy {
            let (from, into) = (frame.arrived.cast(), frame.image.cast());
            // SAFETY: both are planes of the frame's shape.
            unsafe { Words { from, into, count: frame.shape().pixels() }.copy(frame, gpu) }?;
        }
        self.stage.process(pass, frame, gpu)
    }
}

/// A pass through the stages that take it.
pub struct Recording {
    pub graph: Graph,
    /// The frame as it leaves the last of them.
    pub last: CudaFrame,
    /// The frame as it leaves `detect`, if there is one.
    pub searched: CudaFrame,
}

impl Recording {
    pub fn new(transfer: &Transfer, steps: &[Step], pass: Pass, mut frame: CudaFrame) -> Result<Self> {
        let mut left = Vec::new();
        let graph = transfer.capture(|gpu| {
            for step in steps.iter().take_while(|step| step.leg.takes(pass)) {
                step.enter(pass, &mut frame, gpu)?;
                left.push((step, frame));
            }
            left.iter().rev().try_for_each(|(step, frame)| step.stage.absorb(pass, frame, gpu))
        })?;
        let searched = left.iter().find(|(step, _)| step.leg.detects).map_or(frame, |&(_, frame)| frame);
        Ok(Self { graph, last: frame, searched })
    }
}
