//! The line: a plan's pixel stages, built for one frame size on one device.

mod cpu;
mod cuda;

use std::sync::Arc;

use anyhow::Result;

use super::Engine;
use crate::backend::Device;
use crate::backend::cuda::Timings;
use crate::frame::{Detection, Image, RawImage};
use crate::layout::Layout;
use crate::pipeline::Plan;
use crate::stages::Config;
use crate::stages::common::Pass;
use crate::stages::common::state::{Anchor, Cue, State};

/// One passage of a frame.
#[derive(Clone)]
pub struct Job {
    pub image: Arc<RawImage>,
    pub pass: Pass,
    pub cue: Cue,
}

/// What a passage gave. Only the state counts if it is halted.
pub struct Outcome {
    pub state: State,
    /// With a `detect` stage.
    pub detections: Option<Vec<Detection>>,
    /// When the engine keeps images.
    pub image: Option<Image>,
    pub timings: Option<Timings>,
}

/// Frames go in with `submit` and come out, in order, with `collect`.
pub trait Line {
    /// How many frames may be in it at once.
    fn depth(&self) -> usize;

    fn submit(&mut self, job: &Job) -> Result<()>;

    /// Waits for the oldest frame.
    fn collect(&mut self) -> Result<Outcome>;

    /// The frame that halted the line, as `shift` saw it. Only while the line is empty.
    fn halted_image(&mut self) -> Result<&[f32]>;

    /// Only while the line is empty.
    fn set_anchors(&mut self, anchors: &[Anchor]) -> Result<()>;
}

/// Allocates a line, or says how much memory it would need.
pub fn build(engine: &Engine, layout: &Layout) -> Result<Box<dyn Line>> {
    Ok(match engine.device {
        Device::Cpu => Box::new(cpu::CpuLine::new(engine, layout)?),
        Device::Cuda(gpu) => Box::new(cuda::CudaLine::new(engine, gpu, layout)?),
    })
}

/// The most detections of a frame, if the plan looks for any.
fn detection_limit(plan: &Plan) -> Option<usize> {
    plan.stages.iter().find_map(|stage| match stage {
        Config::Detect(config) => Some(config.limit as usize),
        _ => None,
    })
}
