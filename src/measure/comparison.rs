//! Measures a frame's transparency and seeing on a few bright stars, in apertures that follow their width.
//!
//! `shift` gives both only to first order in the seeing, and from stars that are mostly faint. That serves the search,
//! but seeing that is a third worse passes for a cloud of 0.15 magnitudes.

use serde::{Deserialize, Serialize};

use super::estimate::Estimate;
use super::facts::FrameFacts;
use super::profile::LightSource;
use super::stamp::{RawStamp, StampCutter};
use crate::core::statistics::median;
use crate::stages::common::moments::GaussianEllipse;

/// The least and the most stars that are compared, and the most that are tried.
const MIN_STARS: usize = 3;
const MAX_STARS: usize = 12;
const MAX_TRIED: usize = 24;
/// A star's light is at least this many times its error.
const MIN_SIGNIFICANCE: f64 = 10.0;
/// The steps that fit its ellipse.
const ELLIPSE_STEPS: usize = 8;
/// The aperture reaches this many of that ellipse's sigmas, and the sky begins at this many.
const APERTURE_SIGMAS: f32 = 4.0;
const SKY_SIGMAS: f32 = 5.0;
/// A cell of that sky counts as at most this many times the noise from its median.
const SKY_CLIP: f32 = 3.0;
/// The shares by which the values of `shift` may be off, and by which stars differ at least.
const PRIOR_ERROR: f64 = 0.05;
const STAR_SCATTER: f64 = 0.004;

/// The stars that the frames of one sequence are compared on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ComparisonStars {
    /// Each with its position among the stars, its light at a transparency of one, and its width at a star sigma of one.
    stars: Vec<LightSource>,
    /// The logarithms of the factors by which the last frame's transparency and star sigma were corrected.
    corrections: [f64; 2],
}

impl ComparisonStars {
    /// The frame with its `gain` and `star_sigma` corrected. `brightest` lists its stars, should new ones be needed.
    pub fn corrected(
        &mut self,
        frame: FrameFacts,
        cutter: &StampCutter,
        brightest: impl FnOnce(&FrameFacts) -> Vec<LightSource>,
    ) -> FrameFacts {
        let expected = self.applied_to(frame);
        let compare = |star: &LightSource| {
            let centre = frame.pose.to_frame(star.centre)?;
            let (now, error) =
                measured(LightSource { centre, width: expected.star_sigma, ..*star }, &frame, cutter)?;
            let ratios =
                [now.flux / f64::from(frame.gain) / star.flux, now.width / frame.star_sigma / star.width];
            // The first frame's noise is in them too.
            Some(ratios.map(|ratio| (ratio.ln(), 2.0 * (error / now.flux).powi(2))))
        };
        let ratios = Vec::from_iter(self.stars.iter().filter_map(compare));
        if ratios.len() >= MIN_STARS {
            self.corrections = [0, 1].map(|kind| {
                let prior = Estimate { value: self.corrections[kind], error: PRIOR_ERROR };
                prior.given_scattered(ratios.iter().map(|ratios| ratios[kind]), STAR_SCATTER).value
            });
        }
        let frame = self.applied_to(frame);
        if ratios.len() < MIN_STARS.max(self.stars.len() / 2) {
            self.choose(&frame, cutter, brightest(&frame), ratios.len());
        }
        frame
    }

    fn applied_to(&self, frame: FrameFacts) -> FrameFacts {
        let [light, width] = self.corrections.map(f64::exp);
        FrameFacts { gain: frame.gain * light as f32, star_sigma: frame.star_sigma * width, ..frame }
    }

    /// Takes new stars if they are clearly more than the old ones that are `left`, as under cloud they are not.
    fn choose(
        &mut self,
        frame: &FrameFacts,
        cutter: &StampCutter,
        candidates: Vec<LightSource>,
        left: usize,
    ) {
        let as_standard = |(star, _): (LightSource, f64)| LightSource {
            centre: frame.to_stars(star.centre),
            flux: star.flux / f64::from(frame.gain),
            width: star.width / frame.star_sigma,
            ..star
        };
        let usable = candidates.into_iter().take(MAX_TRIED).filter_map(|star| measured(star, frame, cutter));
        let stars = Vec::from_iter(usable.take(MAX_STARS).map(as_standard));
        if stars.len() >= left + MIN_STARS {
            self.stars = stars;
        }
    }
}

/// A star with the light and the width that it has in a frame, and the error of that light. `None` if it is faint or
/// blended, or if any of it is saturated or blank.
fn measured(star: LightSource, frame: &FrameFacts, cutter: &StampCutter) -> Option<(LightSource, f64)> {
    let stamp = Some(cutter.cut(frame.grid_for(&star))).filter(|stamp| stamp.clipped.is_empty())?;
    let (grid, noise) = (stamp.grid, frame.noise / stamp.grid.bin as f32);
    let ellipse = fitted_ellipse(&star, &stamp)?;
    let (mut inside, mut sky) = (Vec::new(), Vec::new());
    for (y, row) in stamp.values.chunks(grid.shape.width).enumerate() {
        for (x, &value) in row.iter().enumerate() {
            match ellipse.sigmas_squared([x as f32, y as f32]).sqrt() {
                ..APERTURE_SIGMAS => inside.push(value),
                SKY_SIGMAS.. => sky.push(value),
                _ => {}
            }
        }
    }
    // The median of whole numbers is too coarse to subtract from a sum.
    let middle = median(sky.iter().copied()).filter(|_| 2 * sky.len() > inside.len())?;
    let clipped = |value: &f32| (value - middle).max(-SKY_CLIP * noise).min(SKY_CLIP * noise);
    let level = middle + sky.iter().map(clipped).sum::<f32>() / sky.len() as f32;
    let (cells, area) = (inside.len() as f64, grid.bin.pow(2) as f64);
    let flux = area * inside.iter().map(|value| f64::from(value - level)).sum::<f64>();
    let sky_variance = (area * f64::from(noise)).powi(2) * (cells + cells * cells / sky.len() as f64);
    let error = (sky_variance + f64::from(frame.photon) * flux).sqrt();
    // The length of a trail says nothing of the seeing.
    let [long, short] = ellipse.variances().map(|variance| area * f64::from(variance));
    let variance = if star.trail > short { short } else { (long * short).sqrt() };
    let width = (variance - f64::from(frame.blur_of(&grid))).sqrt();
    let centre = grid.position(ellipse.centre.map(f64::from));
    (flux > MIN_SIGNIFICANCE * error && width > 0.0)
        .then_some((LightSource { centre, flux, width, ..star }, error))
}

/// The Gaussian that matches a star, in the cells of its stamp.
fn fitted_ellipse(star: &LightSource, RawStamp { grid, values, .. }: &RawStamp) -> Option<GaussianEllipse> {
    let level = median(values.iter().copied())?;
    let values = Vec::from_iter(values.iter().map(|value| value - level));
    let columns = Vec::from_iter((0..grid.shape.width).map(|x| x as f32));
    let ([cos, sin], round) = (star.heading(), star.width.powi(2));
    let covariance = [round + star.trail * cos * cos, star.trail * cos * sin, round + star.trail * sin * sin];
    let start = GaussianEllipse {
        centre: grid.cell(star.centre).map(|part| part as f32),
        covariance: covariance.map(|part| part as f32 / grid.bin.pow(2) as f32),
    };
    (0..ELLIPSE_STEPS).try_fold(start, |ellipse, _| {
        let rows = values.chunks(columns.len()).enumerate().map(|(y, row)| (y as f32, row));
        Some(ellipse.refined(&columns, rows)?.0)
    })
}
