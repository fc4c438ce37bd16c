//! What the line does at each stage, on either back end.

use crate::core::frame::Shape;
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::pipeline::Plan;
use crate::stages::Config;
use crate::stages::common::{ImageAccess, Pass};

/// Where a stage finds `frame.image`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BufferMode {
    /// As the last stage left it.
    Same,
    /// In a copy, because an earlier stage will look at the original again.
    Copy,
    /// In a plane of this shape, for it to fill from `frame.source_image`.
    New(Shape),
}

/// One stage's part in the line.
#[derive(Clone, Copy)]
pub struct StagePlacement {
    /// The stage's place in the plan.
    pub stage: usize,
    /// Of the image that it is given.
    pub layout: ImageLayout,
    pub canvas: BufferMode,
    /// Whether cut-outs are taken from the frame as it leaves.
    pub detects: bool,
    /// Whether it is `shift`, or comes before that.
    pub surveys: bool,
    primes: bool,
}

impl StagePlacement {
    /// The opening's first two passes end with the last stage that learns from them.
    pub fn takes(&self, pass: Pass) -> bool {
        match pass {
            Pass::HotPixelScan => self.surveys,
            Pass::FillHistory => self.primes,
            Pass::Rebase | Pass::Search => true,
        }
    }

    /// The shape of the plane that the line holds for it, if it needs one.
    pub fn own_plane(&self) -> Option<Shape> {
        match self.canvas {
            BufferMode::Same => None,
            BufferMode::Copy => Some(self.layout.shape),
            BufferMode::New(shape) => Some(shape),
        }
    }
}

/// A leg for every stage of the plan.
pub fn route<'a>(
    plan: &'a Plan,
    layouts: &'a StageLayouts,
) -> impl Iterator<Item = (StagePlacement, &'a Config)> {
    // `whiten` absorbs its residual, and cut-outs are taken, after all stages have run.
    let mut is_needed_again = false;
    plan.stages.iter().enumerate().map(move |(stage, config)| {
        let canvas = match config.image_access() {
            ImageAccess::Rewrites => BufferMode::New(layouts.before(stage + 1).shape),
            ImageAccess::Alters if is_needed_again => BufferMode::Copy,
            ImageAccess::Alters | ImageAccess::Reads => BufferMode::Same,
        };
        let detects = matches!(config, Config::Detect(_));
        is_needed_again &= canvas == BufferMode::Same;
        is_needed_again |= detects || matches!(config, Config::Whiten(_));
        let rest = &plan.stages[stage..];
        let surveys = rest.iter().any(|later| matches!(later, Config::Shift(_)));
        let primes = surveys || rest.iter().any(|later| matches!(later, Config::Whiten(_)));
        (StagePlacement { stage, layout: layouts.before(stage), canvas, detects, surveys, primes }, config)
    })
}
