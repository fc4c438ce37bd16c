//! What flows through a pipeline: frames going in, and records of them coming out.
//!
//! `x` is the column and `y` the row, from 0, with pixel centres at integers. A blank pixel is NaN.

use std::f64::consts::PI;
use std::fmt::Display;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::cutout::CutoutPair;
pub use super::detection::{
    Detection, InjectionRecovery, PointErrors, PointExposure, SkyPosition, Track, TrackMethod, TrackPoint,
    distance_to_segment,
};
pub use super::image::{FloatImage, MAX_PIXELS, RawImage, SampleEncoding, SampleType, Shape};
use super::layout::ImageLayout;
use super::photometry::magnitudes_of;
pub use super::pose::Pose;
use super::solution::FrameCalibration;
use super::table::{StageOutput, StageRows};
use super::trail::StreakPatches;
use super::wcs::Wcs;

/// Where a frame came from and when it was taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrameOrigin {
    /// Position in the input, from 0, skipped frames included.
    pub index: u64,
    /// The file, relative to the input.
    pub source: String,
    /// What images made from this frame are called, with no extension. Unique within a run.
    pub name: String,
    /// Mid-exposure of row 0, when it is known.
    pub time: Option<Timestamp>,
    /// The same on a clock that never steps, even where `time` is wrong. Only differences mean anything.
    #[serde(default)]
    pub steady_time: Option<Timestamp>,
    /// The pause before it, as the stamps have it.
    #[serde(default)]
    pub pause: Option<Pause>,
    /// Seconds.
    pub exposure: Option<f64>,
    /// Seconds since the first frame of its file, which may be known when `time` is not.
    pub elapsed: Option<f64>,
    /// Seconds by which a rolling shutter exposes each row after the one above it; otherwise 0.
    pub row_time: f64,
    /// Seconds from its time to the moment at which it shows the stars. 0 but in an FF file, whose frames share a mean.
    #[serde(default)]
    pub star_delay: f64,
    /// The FITS cards that still hold for a processed copy of the frame (time, pointing, WCS).
    #[serde(with = "crate::core::packed")]
    pub cards: Vec<[u8; 80]>,
    /// Its plate solution, in the input's own pixels, or why the one that it has can't be used.
    #[serde(skip)]
    pub wcs: Option<Result<Arc<Wcs>, String>>,
    /// What the master dark is multiplied by for it, where one of the two runs from 0 to 1 and the other has counts.
    #[serde(default)]
    pub dark_scale: Option<f32>,
    /// Why it is not searched, or what was put right in it. [`Self::add_reason`] sets it.
    #[serde(default)]
    pub reason: Option<String>,
}

/// By how much a frame comes later than the cadence has it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// In seconds.
    pub seconds: f64,
    /// In frames at that cadence.
    pub frames: f64,
}

impl FrameOrigin {
    /// Adds to the frame's `reason`. The text must hold no full path, so that it is the same wherever the file lies.
    pub fn add_reason(&mut self, text: impl Display) {
        let line = text.to_string().replace(char::is_control, " ");
        self.reason = Some(match self.reason.take() {
            Some(earlier) => format!("{earlier}; {line}"),
            None => line,
        });
    }

    /// Mid-exposure of the row `y`.
    #[inline]
    pub fn time_at_row(&self, y: f64) -> Option<Timestamp> {
        if self.row_time == 0.0 {
            return self.time;
        }
        self.time?.checked_add(SignedDuration::try_from_secs_f64(y * self.row_time).ok()?).ok()
    }
}

/// What a frame is timed by: its steady time, or else the time elapsed in a video of unknown start.
pub fn timestamp_of(origin: &FrameOrigin) -> Option<Timestamp> {
    let elapsed = || Timestamp::from_duration(SignedDuration::try_from_secs_f64(origin.elapsed?).ok()?).ok();
    origin.steady_time.or(origin.time).or_else(elapsed)
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FrameStatus {
    /// Every stage processed it.
    #[default]
    Ok,
    /// Its sequence has too few frames for difference imaging.
    Short,
    /// It is clouded or saturated, so that the field can't be seen.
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
    /// Noise per pixel on the sky, in input units; after `whiten`, that of the difference image.
    pub noise: f32,
    /// Gaussian sigma of the PSF, in pixels. Where no star is seen, it is assumed.
    pub star_sigma: f32,
    /// The same as stars in this frame show it, if any do.
    pub measured_star_sigma: Option<f32>,
    /// How many reference stars were found in it.
    pub stars: u32,
    /// Their brightness relative to the sequence's first reference frame.
    pub transparency: Option<f32>,
    /// `xx`, `xy` and `yy` of the stars' images, with any trail, in square pixels; zeros if unknown.
    pub star_covariance: [f32; 3],
}

/// One frame after the pixel stages.
#[derive(Default)]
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
    /// Present when `shift` registered it.
    pub pose: Option<Pose>,
    /// Present when `shift` measured it.
    pub conditions: Option<SkyConditions>,
    /// What its stars say of its place on the sky and of its magnitudes.
    pub calibration: FrameCalibration,
    /// Present when `detect` searched it.
    pub detections: Option<Vec<Detection>>,
    /// The last image stage's output, when a sink asked for it and there is one.
    pub image: Option<Arc<FloatImage>>,
    /// The unprocessed frame, when it was picked for a preview or for the report.
    pub raw: Option<Arc<RawImage>>,
    /// One for each detection, when the engine takes them.
    pub cutouts: Option<Arc<[CutoutPair]>>,
    /// Its long streaks from end to end, when a sink asked for raw pixels.
    pub streaks: Vec<StreakPatches>,
    /// The raw output of the stages that have tables, until it has been turned into `rows`.
    pub stage_output: Vec<StageOutput>,
    /// The rows of those stages' tables.
    pub rows: Vec<StageRows>,
}

impl FrameRecord {
    /// Whether it was searched with no star in sight, so that it says nothing of a clear sky.
    pub fn is_starless(&self) -> bool {
        self.status == FrameStatus::Ok && self.conditions.is_some_and(|seen| seen.stars == 0)
    }

    /// The magnitude of a point at its centre that has a significance of 5 sigma.
    pub fn limiting_magnitude(&self) -> Option<f64> {
        let (zero_point, seen) = self.calibration.zero_point.zip(self.conditions)?;
        // Binning takes means, so each input pixel is noisier.
        let noise = f64::from(seen.noise) * self.layout?.bin as f64;
        let core_flux = 5.0 * noise * 2.0 * PI.sqrt() * f64::from(seen.star_sigma);
        Some(zero_point.central() - magnitudes_of(core_flux / zero_point.core_share))
    }

    /// A record with no results yet.
    #[cfg(test)]
    pub fn new(origin: FrameOrigin, sequence: u32, status: FrameStatus) -> Self {
        Self { origin, sequence, status, ..Self::default() }
    }
}
