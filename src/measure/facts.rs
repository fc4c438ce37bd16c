//! What measuring needs to know of a frame, apart from its pixels.

use serde::{Deserialize, Serialize};

use super::profile::LightSource;
use super::stamp::{Grid, StampCutter};
use crate::core::frame::{Detection, Pose, RawImage};
use crate::stages::common::motion::Vector;
use crate::stages::search::calibrate::MasterFrames;

/// A stamp reaches this many widths beyond its object, and this many times as far along a streak as `detect` saw it.
pub const STAMP_WIDTHS: f64 = 7.0;
const STREAK_MARGIN: f64 = 1.3;

/// What the stages have measured of a frame, in the input's pixels.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FrameFacts {
    pub index: u64,
    pub sequence: u32,
    /// How many frames of the sequence were searched before it.
    pub serial: u64,
    /// Its time, in frames.
    pub moment: f64,
    pub row_time: f64,
    pub is_warm_up: bool,
    pub pose: Pose,
    /// The working image.
    pub used: Grid,
    pub star_sigma: f64,
    /// The brightness of its stars, by which templates are scaled.
    pub gain: f32,
    /// That of one pixel of the sky.
    pub noise: f32,
    /// The variance of one pixel for each unit of light.
    pub photon: f32,
    /// The error of a template, as a share of the brightest light nearby.
    pub mismatch: f32,
    /// By this factor the noise on a star's scale exceeds that of independent pixels; NaN if nothing shows it.
    pub scatter: f32,
    pub saturation: f32,
    /// As [`StampCutter::falloff`].
    pub falloff: Option<f32>,
}

impl FrameFacts {
    pub fn cutter<'a>(&self, image: &'a RawImage, masters: Option<&'a MasterFrames>) -> StampCutter<'a> {
        let Self { used, noise, saturation, falloff, .. } = *self;
        StampCutter { image, masters, used, noise, saturation, falloff }
    }

    /// The grid of a stamp that holds a source.
    pub fn grid_for(&self, source: &LightSource) -> Grid {
        let limit = (self.used.shape.width.max(self.used.shape.height) * self.used.bin) as f64;
        let reach = source.reach().map(|part| STREAK_MARGIN * part.abs() + STAMP_WIDTHS * source.width + 1.0);
        Grid::around(source.centre, reach.map(|part| part.min(limit)), source.width, self.used.bin)
    }

    /// The variance that a grid's cells add to the stars' images, which were measured on the working pixels.
    pub fn blur_of(&self, grid: &Grid) -> f32 {
        grid.bin.pow(2).saturating_sub(self.used.bin.pow(2)) as f32 / 12.0
    }

    /// A detection of this frame as a source.
    pub fn source_of(&self, &Detection { x, y, flux, reach: [dx, dy], size, .. }: &Detection) -> LightSource {
        LightSource {
            centre: [x, y].map(f64::from),
            flux: flux.into(),
            width: self.star_sigma.max(size.into()),
            trail: f64::from(dx * dx + dy * dy) / 3.0,
            angle: dy.atan2(dx).into(),
        }
    }

    pub fn to_stars(self, [x, y]: Vector) -> Vector {
        self.pose.to_stars(x, y)
    }
}
