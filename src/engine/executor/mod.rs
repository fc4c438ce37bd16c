//! The line: a plan's pixel stages, built for one frame size on one device.

mod cpu;
mod cuda;
mod recording;
mod results;
mod route;

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Engine;
use crate::backend::Device;
use crate::backend::cuda::GpuTimings;
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, FloatImage, RawImage, Shape};
use crate::core::layout::StageLayouts;
use crate::core::table::StageOutput;
use crate::pipeline::Plan;
use crate::stages::Config;
use crate::stages::common::Pass;
use crate::stages::common::frame_store::FrameStore;
use crate::stages::common::state::{FrameParams, FrameState, ReferenceStar};

/// One passage of a frame.
#[derive(Clone)]
pub struct FramePass {
    pub image: Arc<RawImage>,
    pub pass: Pass,
    pub params: FrameParams,
    /// Whether the outcome has the last stage's image.
    pub keeps_image: bool,
    pub is_previewed: bool,
}

impl FramePass {
    /// A search with no cue, that keeps nothing.
    pub fn plain(image: &Arc<RawImage>) -> Self {
        let (image, params) = (Arc::clone(image), FrameParams::default());
        Self { image, pass: Pass::Search, params, keeps_image: false, is_previewed: false }
    }

    /// The frame as it came, if it was picked for a preview.
    pub fn preview(&self) -> Option<Arc<RawImage>> {
        self.is_previewed.then(|| Arc::clone(&self.image))
    }
}

/// What a passage gave. Only the state counts if it is halted.
pub struct PassResult {
    pub state: FrameState,
    /// With a `detect` stage.
    pub detections: Option<Vec<Detection>>,
    /// When the engine takes them: of the first detections, up to `cutout_limit`.
    pub cutouts: Option<Vec<Cutout>>,
    /// When the job keeps it.
    pub image: Option<FloatImage>,
    /// Of a search, from each stage that has any.
    pub stage_output: Vec<StageOutput>,
    pub timings: Option<GpuTimings>,
}

/// Frames go in with `submit` and come out, in order, with `collect`.
pub trait Executor {
    /// How many frames may be in it at once.
    fn depth(&self) -> usize;

    fn submit(&mut self, job: &FramePass) -> Result<()>;

    /// Waits for the oldest frame.
    fn collect(&mut self) -> Result<PassResult>;

    /// Passes a frame, and gives the seconds that the stages took. Only while the line is empty.
    fn time(&mut self, job: &FramePass) -> Result<f64>;

    /// The frame that halted the line, as `shift` saw it. Only while the line is empty.
    fn halted_image(&mut self) -> Result<&[f32]>;

    /// Only while the line is empty.
    fn set_reference_stars(&mut self, reference_stars: &[ReferenceStar]) -> Result<()>;

    /// The frames that a stage keeps to be searched, if one does. Only while the line is empty.
    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>>;

    /// How much the stages carry from one frame to the next.
    fn persistent_bytes(&self) -> usize;

    /// A copy of that. Only while the line is empty.
    fn save(&mut self) -> Result<Vec<u8>>;

    /// Puts back what a line of the same plan, layout and device saved.
    fn restore(&mut self, saved: Vec<u8>) -> Result<()>;
}

/// Allocates a line, or says how much memory it would need.
pub fn build(engine: &Engine, layouts: &StageLayouts) -> Result<Box<dyn Executor>> {
    Ok(match engine.device {
        Device::Cpu => Box::new(cpu::CpuExecutor::new(engine, layouts)?),
        Device::Cuda(gpu) => Box::new(cuda::CudaExecutor::new(engine, gpu, layouts)?),
    })
}

/// What a line would allocate on the CPU.
pub fn host_bytes(engine: &Engine, layouts: &StageLayouts) -> Result<usize> {
    crate::backend::cpu::CpuArena::count(|arena| cpu::CpuExecutor::allocate(engine, layouts, arena))
}

/// The most detections of a frame, if the plan looks for any.
fn detection_limit(plan: &Plan) -> Option<usize> {
    plan.stages.iter().find_map(|stage| match stage {
        Config::Detect(config) => Some(config.limit as usize),
        _ => None,
    })
}

/// The most cut-outs of a frame: ten times what noise alone gives, since a GPU downloads the whole list.
fn cutout_limit(engine: &Engine, shape: Shape) -> Option<usize> {
    let detections = detection_limit(engine.plan).filter(|_| engine.cutouts)?;
    Some(detections.min((shape.pixels() / 2048).max(1024)))
}

fn ensure_fits(saved: &[u8], line: &dyn Executor) -> Result<()> {
    ensure!(saved.len() == line.persistent_bytes(), "the checkpoint's history does not fit this pipeline");
    Ok(())
}
