//! What the built-in solver is given: one frame, or the mean of a video's next few, with the header's hints.

use anyhow::Result;
use jiff::Timestamp;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::solver::{self, FieldHints, ImageStars};
use crate::core::buffer::zeroed;
use crate::core::frame::{FrameOrigin, RawImage, Shape};
use crate::core::solution::PlateSolution;
use crate::core::wcs::ra_dec;
use crate::formats::fits;

/// No sky is taken to be less noisy than this share of the step between a frame's values.
const ROUNDING_NOISE: f32 = 0.5;
const SECONDS_PER_YEAR: f64 = 365.25 * 86_400.0;
/// The pixels that a thread adds at once.
const BATCH: usize = 1 << 14;

/// The sum of some frames of one size.
#[derive(Clone, Serialize, Deserialize)]
pub struct FrameSum {
    shape: Shape,
    #[serde(with = "crate::core::packed")]
    pixels: Vec<f32>,
    /// The step between the values of each.
    step: f32,
    pub frames: u32,
}

/// Solves a frame by itself.
pub fn solve_frame(config: &Config, origin: &FrameOrigin, image: &RawImage) -> Result<PlateSolution> {
    let mut sum = FrameSum::new(image)?;
    sum.add(image);
    solver::solve(&sum.stars(|_| ()), &hints_of(origin, image.shape), config.star_catalogue())
}

impl FrameSum {
    /// An empty sum of frames like this one.
    pub fn new(like: &RawImage) -> Result<Self> {
        Ok(Self {
            shape: like.shape,
            pixels: zeroed(like.shape.pixels())?,
            step: like.encoding.step(),
            frames: 0,
        })
    }

    pub fn add(&mut self, RawImage { encoding, bytes, .. }: &RawImage) {
        let batches =
            self.pixels.par_chunks_mut(BATCH).zip(bytes.par_chunks(BATCH * encoding.sample.bytes()));
        batches.for_each(|(sums, stored)| {
            let mut values = [0.0; BATCH];
            encoding.decode(stored, &mut values);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        });
        self.frames += 1;
    }

    /// The stars of the mean, once `calibrate` has corrected that.
    pub fn stars(mut self, calibrate: impl FnOnce(&mut [f32])) -> ImageStars {
        let frames = self.frames as f32;
        if self.frames > 1 {
            self.pixels.iter_mut().for_each(|sum| *sum /= frames);
        }
        calibrate(&mut self.pixels);
        // Compression leaves the same blocks in frame after frame, so the floor does not fall with their number.
        solver::find_stars(&mut self.pixels, self.shape, ROUNDING_NOISE * self.step)
    }
}

/// What a frame's WCS says, and then what its mount does.
pub fn hints_of(origin: &FrameOrigin, shape: Shape) -> FieldHints {
    let wcs = origin.wcs.as_ref().and_then(|wcs| wcs.as_ref().ok());
    let (stated, scale) = fits::rough_pointing(&origin.cards);
    let positions = wcs.map(|wcs| ra_dec(&wcs.direction(shape.centre()))).into_iter().chain(stated);
    let scale = wcs.map(|wcs| wcs.scale_at(shape.centre()) / 3600.0).or(scale);
    FieldHints {
        positions: positions.filter(|position| position.iter().all(|angle| angle.is_finite())).collect(),
        scale: scale.filter(|scale| scale.is_normal()),
        year: origin.time.map(|time: Timestamp| 1970.0 + time.as_duration().as_secs_f64() / SECONDS_PER_YEAR),
    }
}
