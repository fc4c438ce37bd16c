//! A frame as it comes out.

use std::sync::Arc;

use super::{Detection, FloatImage, FrameOrigin, Pose, RawImage};
use crate::core::cutout::Cutout;
use crate::core::layout::ImageLayout;
use crate::core::table::{StageOutput, StageRows};

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameStatus {
    /// Every stage processed it.
    Ok,
    /// Its sequence has too few frames to whiten.
    Short,
    /// The field can't be seen in it.
    Blind,
    /// It is truncated, corrupt or of the wrong size.
    Unreadable,
    /// It came too fast or too late to be processed.
    Dropped,
}

impl FrameStatus {
    /// The word in `frames.csv`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Short => "short",
            Self::Blind => "blind",
            Self::Unreadable => "unreadable",
            Self::Dropped => "dropped",
        }
    }
}

/// What the stages measured on a whole frame.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SkyConditions {
    /// Median sky level, in input units.
    pub sky: f32,
    /// Noise per pixel on the sky, in input units; after `whiten`, that of the whitened frame.
    pub noise: f32,
    /// Gaussian sigma of a star, in pixels.
    pub star_sigma: f32,
}

/// One frame after the pixel stages.
pub struct FrameRecord {
    /// Where it came from.
    pub origin: FrameOrigin,
    /// Its sequence, from 0. Nothing is linked across sequences.
    pub sequence: u32,
    /// The size of its sequence's frames, and the part that is used; `None` before the first readable one.
    pub layout: Option<ImageLayout>,
    /// The same for `image`, which a stage after the search may have put on another grid.
    pub image_layout: Option<ImageLayout>,
    /// What became of it.
    pub status: FrameStatus,
    /// Present when `shift` placed it.
    pub pose: Option<Pose>,
    /// Present when `shift` saw it.
    pub conditions: Option<SkyConditions>,
    /// Present when `detect` searched it.
    pub detections: Option<Vec<Detection>>,
    /// The last image stage's output, when a sink asked for it and there is one.
    pub image: Option<Arc<FloatImage>>,
    /// The frame as it came, when it was picked for a preview or for the report.
    pub raw: Option<Arc<RawImage>>,
    /// One for each detection, when the engine takes them.
    pub cutouts: Option<Vec<Cutout>>,
    /// From the stages that have tables, until their scribes have read them.
    pub stage_output: Vec<StageOutput>,
    /// What the scribes made of those.
    pub rows: Vec<StageRows>,
}
