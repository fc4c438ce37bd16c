//! An executor runs a plan's pixel stages, built for one frame size on one device.
//!
//! When `shift` can't register a frame, it *halts* the executor: the later stages skip that frame, and
//! every stage skips the frames behind it, until the host submits one with `FrameParams::resume` set.

pub mod cpu;
pub mod cuda;

use std::io::Write;
use std::sync::Arc;

use anyhow::Result;

use crate::backend::cuda::GpuTimings;
use crate::core::cutout::CutoutPair;
use crate::core::frame::{Detection, FloatImage, RawImage, Shape};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::core::table::StageOutput;
use crate::pipeline::Plan;
use crate::stages::StageKind;
use crate::stages::common::state::{DefectPixel, FrameParams, FrameState, ReferenceStar};
use crate::stages::common::{ImageAccess, Pass};
use crate::stages::search::calibrate::MasterFrames;
use crate::stages::search::stack::FrameStore;

/// Frames go in with `submit` and come out, in order, with `collect`. The methods that reach the stages'
/// memory, from `time` on, may only be called while no frame is in flight.
pub trait Executor {
    /// How many frames may be in flight at once.
    fn depth(&self) -> usize;

    /// How many bytes the stages carry from one frame to the next.
    fn persistent_bytes(&self) -> usize;

    fn submit(&mut self, job: &FramePass) -> Result<()>;

    /// Waits for the oldest frame in flight.
    fn collect(&mut self) -> Result<PassResult>;

    /// Runs one frame, and returns the seconds that the stages took.
    fn time(&mut self, job: &FramePass) -> Result<f64>;

    /// The frame that caused the halt, as `shift` saw it.
    fn halted_image(&mut self) -> Result<&[f32]>;

    fn set_defects(&mut self, defects: &[DefectPixel]) -> Result<()>;

    fn set_reference_stars(&mut self, reference_stars: &[ReferenceStar]) -> Result<()>;

    /// The frames that `stack` has stored, if the plan has that stage.
    fn frame_store(&self) -> Option<Box<dyn FrameStore + '_>>;

    /// Writes the stages' persistent memory.
    fn save(&mut self, saved: &mut dyn Write) -> Result<()>;

    /// Puts back what an executor of the same plan, layout and device saved.
    fn restore(&mut self, saved: &[u8]) -> Result<()>;
}

/// A request to run one frame through the stages once.
#[derive(Clone)]
pub struct FramePass {
    pub image: Arc<RawImage>,
    pub pass: Pass,
    pub params: FrameParams,
    /// What `calibrate` corrects it with.
    pub masters: Option<Arc<MasterFrames>>,
    /// Whether the result should hold the last stage's image.
    pub keeps_image: bool,
    /// Whether the frame's record should hold its raw pixels.
    pub keeps_raw: bool,
}

impl FramePass {
    /// A search pass with default parameters, which keeps no pixels.
    pub fn plain(image: &Arc<RawImage>) -> Self {
        let (image, params) = (Arc::clone(image), FrameParams::default());
        Self { image, pass: Pass::Search, params, masters: None, keeps_image: false, keeps_raw: false }
    }

    /// The raw pixels for the frame's record, if it should hold them.
    pub fn raw(&self) -> Option<Arc<RawImage>> {
        self.keeps_raw.then(|| Arc::clone(&self.image))
    }
}

/// What one pass gave. After a halt, only `state` is meaningful.
pub struct PassResult {
    pub state: FrameState,
    /// Present if the plan has `detect`.
    pub detections: Option<Vec<Detection>>,
    /// Those of the detections that have a [`CutoutPair::slot`], if a stage needs them.
    pub cutouts: Option<Arc<[CutoutPair]>>,
    /// The last stage's image, if the pass keeps it.
    pub image: Option<FloatImage>,
    /// The output of each stage that has one, in a search pass.
    pub stage_output: Vec<StageOutput>,
    pub timings: Option<GpuTimings>,
}

/// What an executor is built from, on either device.
pub struct ExecutorSpec<'a> {
    pub plan: &'a Plan,
    pub layouts: &'a StageLayouts,
    /// Whether any pass may keep the last stage's image.
    pub images: bool,
}

impl ExecutorSpec<'_> {
    /// The most detections of a frame, if the plan looks for any.
    fn detection_limit(&self) -> Option<usize> {
        self.plan.search.detect.as_ref().map(|detect| detect.config.limit as usize)
    }

    /// The most cutouts of a frame: ten times what noise alone gives, since a GPU downloads the whole list.
    fn cutout_limit(&self) -> Option<usize> {
        let is_needed = self.plan.stages.iter().any(|stage| stage.needs_cutouts());
        let detections = self.detection_limit().filter(|_| is_needed)?;
        Some(detections.min((self.layouts.searched().shape.pixels() / 2048).max(1024)))
    }

    /// Every stage of the plan, in order, with its placement.
    fn placements(&self) -> impl Iterator<Item = (StageRunSpec, StageKind<'_>)> {
        let chain = &self.plan.search;
        let shift = chain.shift.as_ref().map(|stage| stage.index);
        let whiten = chain.whiten.as_ref().map(|stage| stage.index);
        let detect = chain.detect.as_ref().map(|stage| stage.index);
        // `whiten` updates its history, and cutouts are taken, after all stages have run.
        let mut is_read_again = false;
        self.plan.stages.iter().enumerate().map(move |(index, config)| {
            let buffer = match config.image_access() {
                ImageAccess::Rewrites => BufferMode::New(self.layouts.before(index + 1).shape),
                ImageAccess::Alters if is_read_again => BufferMode::Copy,
                ImageAccess::Alters | ImageAccess::Reads => BufferMode::Same,
            };
            is_read_again &= buffer == BufferMode::Same;
            is_read_again |= [whiten, detect].contains(&Some(index));
            let placement = StageRunSpec {
                index,
                layout: self.layouts.before(index),
                buffer,
                is_detect: Some(index) == detect,
                is_up_to_shift: Some(index) <= shift,
                fills_history: Some(index) <= shift.max(whiten),
            };
            (placement, config.kind())
        })
    }
}

/// Where a stage finds `frame.image`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum BufferMode {
    /// Where the stage before it left it.
    Same,
    /// In a copy, because an earlier stage will read the original again.
    Copy,
    /// In a new plane of this shape, which it fills from `frame.source_image`.
    New(Shape),
}

/// Where a stage stands in the plan, and so which buffer it gets and which passes it runs in.
#[derive(Clone, Copy)]
struct StageRunSpec {
    index: usize,
    /// That of the image that it is given.
    layout: ImageLayout,
    buffer: BufferMode,
    /// Cutouts are taken from the image as it leaves `detect`.
    is_detect: bool,
    /// Whether it is `shift`, or comes before it.
    is_up_to_shift: bool,
    /// Whether it is `shift` or `whiten`, or comes before either.
    fills_history: bool,
}

impl StageRunSpec {
    /// The warm-up's first two passes end with the last stage that learns from them.
    fn runs_in(&self, pass: Pass) -> bool {
        match pass {
            Pass::HotPixelScan => self.is_up_to_shift,
            Pass::FillHistory => self.fills_history,
            Pass::Rebase | Pass::Search => true,
        }
    }

    /// The shape of the plane that the executor holds for the stage, if it needs one.
    fn own_plane(&self) -> Option<Shape> {
        match self.buffer {
            BufferMode::Same => None,
            BufferMode::Copy => Some(self.layout.shape),
            BufferMode::New(shape) => Some(shape),
        }
    }

    fn output(&self, words: &[u32]) -> StageOutput {
        StageOutput { stage: self.index, layout: self.layout, words: words.to_vec() }
    }
}
