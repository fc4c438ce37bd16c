//! What a sequence's pixels can hold: where they are clipped, and the history's fixed-point unit.

use crate::core::statistics::{quantile, sampled};
use crate::stages::common::image_view::{ImageView, at_least, at_most, median, or_zero};
use crate::stages::common::state::{FrameState, ReferenceFrameStats};

/// This many pixels with the same highest value show where the sensor clips.
const MIN_CLIPPED_PIXELS: usize = 6;

/// The sky is clipped where this share of the pixels have the frame's lowest value.
const CLIPPED_SKY_SHARE: f64 = 0.4;
/// That is judged on so many tiles each way, with so many samples each.
const TILES: usize = 4;
const SAMPLES_PER_TILE: usize = 500;
/// Nine in ten differences of two pixels of Gaussian noise are within this many sigma.
const DIFFERENCE_SIGMAS: f32 = 2.33;

/// What the pixels that reach `shift` can hold, in input units.
#[derive(Clone, Copy, Debug)]
pub struct PixelValueRange {
    /// The step between neighbouring values; 0 for floats.
    pub step: f32,
    /// The largest value that the file's type is sure not to clip.
    pub largest: f32,
}

impl PixelValueRange {
    /// Sets a reference's saturation and, if it is the first, its quantum. Returns false for a uniform frame,
    /// which can't be the first reference.
    pub(super) fn measure(
        self,
        image: ImageView,
        state: &FrameState,
        stats: &mut ReferenceFrameStats,
    ) -> bool {
        let (bottom, top) = image
            .pixels
            .iter()
            .fold((f32::MAX, f32::MIN), |(least, most), &v| (at_most(v, least), at_least(v, most)));
        if stats.quantum == 0.0 {
            if top <= bottom {
                return false;
            }
            stats.quantum =
                quantum(self.step, state.noise, (top - bottom).min(plausible_range(image, state)));
        }
        // A 16-bit file may clip at 4095, so the pixels are trusted before the type.
        let is_clipped = image.pixels.iter().filter(|&&pixel| pixel == top).count() >= MIN_CLIPPED_PIXELS;
        if is_clipped && top > state.sky + 20.0 * state.noise {
            stats.saturation = top;
        } else if top > stats.saturation || stats.saturation.is_infinite() {
            stats.saturation = self.largest;
        }
        true
    }
}

/// The noise of a sky that the black level has clipped, or 0 if it has not. A mesh would take the pixels at that
/// level for the sky, and the others for outliers.
pub(super) fn clipped_noise(image: ImageView) -> f32 {
    let [across, down] = [image.shape.width / TILES, image.shape.height / TILES];
    let samples = |tile: usize| {
        let (left, top) = (tile % TILES * across, tile / TILES * down);
        sampled(0..across * down, SAMPLES_PER_TILE)
            .map(move |n| [left + n % across, top + n / across].map(|at| at as i32))
    };
    let black = (0..TILES * TILES).flat_map(samples).map(|[x, y]| image.at(x, y)).fold(f32::NAN, f32::min);
    let in_tile = |tile: usize| {
        let is_clipped =
            quantile(samples(tile).map(|[x, y]| image.at(x, y)), CLIPPED_SKY_SHARE) == Some(black);
        let differences = samples(tile).map(|[x, y]| (image.at(x, y) - image.at(x + 2, y)).abs());
        quantile(differences, 0.9).filter(|_| is_clipped).map_or(0.0, |most| most / DIFFERENCE_SIGMAS)
    };
    or_zero(median((0..TILES * TILES).map(in_tile)))
}

/// An upper bound on the brightest star, in input units, that one corrupt pixel does not move.
fn plausible_range(image: ImageView, state: &FrameState) -> f32 {
    let deviations = sampled(image.pixels.iter(), 100_000).map(|pixel| (pixel - state.sky).abs());
    // In a small image the brightest thousandth is a single pixel.
    let share = 0.999 - 2.0 / image.pixels.len() as f64;
    match quantile(deviations, share) {
        Some(bright) if bright > 0.0 => (64.0 * bright).max(1e5 * state.noise),
        _ => f32::INFINITY,
    }
}

/// A fixed-point unit far below the noise, with which the history's 24 bits still span the brightest star.
fn quantum(step: f32, noise: f32, range: f32) -> f32 {
    let fine = if step > 0.0 { step / 64.0 } else { noise / 256.0 };
    fine.max(range / (1 << 22) as f32).clamp(f32::MIN_POSITIVE, 1e30)
}
