//! Picks the peaks of the significance image, rejects artefacts and measures the rest.

use multiversion::multiversion;

use super::matched_filter::PsfProfile;
use super::streaks::{StreakFinder, StreakSegment, light_ratio};
use crate::backend::cpu;
use crate::core::frame::{Detection, Shape};
use crate::stages::common::image_view::{ImageView, at_least, or_zero};
use crate::stages::common::workspace::CpuFrame;

/// A mesh cell's own noise is a rough figure, so only this share of it can raise the threshold.
const LOCAL_NOISE_SHARE: f32 = 0.8;
/// A peak is the highest within this many pixels.
pub const PEAK_SEPARATION: i32 = 2;
/// A source's brightest pixel may be this many times what the PSF gives, plus this many sigma of noise.
const SHARPNESS_MARGIN: f32 = 1.25;
const SHARPNESS_NOISE: f32 = 2.0;
/// A peak beside a trough of this share of its height, and of this many sigma, is a badly subtracted star.
const TROUGH_SHARE: f32 = 0.9;
const TROUGH_SIGMA: f32 = 4.0;
/// That test applies only where star light has brought a weight below this. On empty sky, a trough is the
/// moving object's own imprint in the template.
const STAR_WEIGHT: f32 = 0.6;
/// The mask reaches this many times as far as a Gaussian stands above the noise, for the wings.
const MASK_MARGIN: f32 = 1.4;
const MAX_MASK_RADIUS: f32 = 16.0;

/// Finds and measures the detections in one frame's significance image.
pub struct PeakFinder<'a> {
    frame: &'a CpuFrame,
    psf: &'a PsfProfile,
    score: ImageView<'a>,
    /// In units of the significance image's measured noise.
    threshold: f32,
    streak_finder: Option<StreakFinder<'a>>,
}

impl<'a> PeakFinder<'a> {
    pub fn new(frame: &'a CpuFrame, psf: &'a PsfProfile, threshold: f32, streaks: bool) -> Self {
        let score = ImageView::new(&frame.score, frame.shape);
        let streak_finder = streaks.then(|| StreakFinder::new(score, psf.sigma));
        Self { frame, psf, score, threshold, streak_finder }
    }

    /// The detections whose highest pixel is in row `y`, from left to right. `scatter` is the score's noise.
    pub fn find_in_row(&self, y: usize) -> Vec<Detection> {
        let (typical, threshold) = (self.frame.score_noise.typical.noise, self.threshold);
        let pick = |x: usize| {
            let scatter = typical.max(LOCAL_NOISE_SHARE * self.frame.score_noise.row(y).noise(x));
            let (x, y) = (x as i32, y as i32);
            let peak = self.score.at(x, y);
            let is_detection = peak >= threshold * scatter
                && self.is_highest(x, y, peak)
                && !self.is_too_sharp(x, y, peak)
                && !self.has_trough(x, y, peak, scatter);
            is_detection.then(|| self.measure(x, y, peak, scatter))
        };
        columns_above(self.score.row(y as i32), threshold * typical).filter_map(pick).collect()
    }

    /// The offsets and indices of the pixels within `radius` along both axes, clipped to the frame.
    fn neighbours(&self, x: i32, y: i32, radius: i32) -> impl Iterator<Item = (i32, i32, usize)> {
        let (width, height) = (self.frame.shape.width as i32, self.frame.shape.height as i32);
        let span =
            move |centre: i32, length: i32| (centre - radius).max(0)..(centre + radius + 1).min(length);
        span(y, height)
            .flat_map(move |v| span(x, width).map(move |u| (u - x, v - y, (v * width + u) as usize)))
    }

    /// Ties go to the lower index.
    fn is_highest(&self, x: i32, y: i32, peak: f32) -> bool {
        !self.neighbours(x, y, PEAK_SEPARATION).any(|(dx, dy, pixel)| {
            let other = self.score.pixels[pixel];
            other > peak || (other == peak && (dy, dx) < (0, 0))
        })
    }

    /// A cosmic ray puts more of its significance into one pixel than the optics could.
    fn is_too_sharp(&self, x: i32, y: i32, peak: f32) -> bool {
        let frame = self.frame;
        let significance = |pixel: usize| frame.image[pixel] / frame.state.noise * frame.weight[pixel].sqrt();
        let brightest =
            self.neighbours(x, y, 1).fold(0.0, |best, (_, _, pixel)| at_least(significance(pixel), best));
        let star_share = 1.0 / (std::f32::consts::PI.sqrt() * self.psf.sigma);
        brightest > (SHARPNESS_MARGIN * star_share).max(1.0) * peak + SHARPNESS_NOISE
    }

    /// A badly subtracted star leaves a dipole: a peak with a trough beside it.
    fn has_trough(&self, x: i32, y: i32, peak: f32, scatter: f32) -> bool {
        let depth = (TROUGH_SHARE * peak).max(TROUGH_SIGMA * scatter);
        let (weight, own) = (&self.frame.weight, y as usize * self.frame.shape.width + x as usize);
        self.neighbours(x, y, self.psf.radius as i32).any(|(_, _, pixel)| {
            self.score.pixels[pixel] < -depth && weight[pixel].min(weight[own]) < STAR_WEIGHT
        })
    }

    /// Measures the peak as a streak if it lies on one, and otherwise as a point.
    fn measure(&self, x: i32, y: i32, peak: f32, scatter: f32) -> Detection {
        let tap = |distance: i32| self.psf.taps[distance.unsigned_abs() as usize];
        let pixels = self.neighbours(x, y, self.psf.radius as i32);
        let information: f32 =
            pixels.map(|(dx, dy, pixel)| (tap(dx) * tap(dy)).powi(2) * self.frame.weight[pixel]).sum();
        let (dx, rise_x) = vertex(self.score.at(x - 1, y), peak, self.score.at(x + 1, y));
        let (dy, rise_y) = vertex(self.score.at(x, y - 1), peak, self.score.at(x, y + 1));
        let ([x, y], flux_per_score) =
            ([x as f32 + dx, y as f32 + dy], self.frame.state.noise / information.sqrt());
        let Some(streak) = self.streak_finder.as_ref().and_then(|finder| finder.find([x, y], scatter)) else {
            let flux = (peak + rise_x + rise_y) * flux_per_score;
            return Detection { x, y, flux, snr: peak / scatter, reach: [0.0; 2], size: 0.0 };
        };
        let StreakSegment { centre: [x, y], direction, reach, significance } = streak;
        let flux = significance * light_ratio(2.0 * reach, self.psf.sigma).sqrt() * flux_per_score;
        Detection {
            x,
            y,
            flux,
            snr: significance / scatter,
            reach: direction.map(|part| part * reach),
            size: 0.0,
        }
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn columns_above(row: &[f32], threshold: f32) -> std::vec::IntoIter<usize> {
    cpu::positions(row, |value| value >= threshold)
}

/// Where a parabola through three values peaks, and by how much that exceeds the middle one.
fn vertex(before: f32, peak: f32, after: f32) -> (f32, f32) {
    let slope = or_zero(0.5 * (after - before));
    let offset = or_zero(slope / (2.0 * peak - before - after)).clamp(-0.5, 0.5);
    (offset, 0.5 * slope * offset)
}

/// The pixels that a detection covers, which are to stay out of the history.
pub fn masked_pixels(detection: &Detection, psf: &PsfProfile, shape: Shape) -> impl Iterator<Item = usize> {
    let radius = (1.0 + MASK_MARGIN * psf.sigma * (2.0 * detection.snr.ln()).sqrt()).min(MAX_MASK_RADIUS);
    detection.pixels_within(radius, shape).map(move |[x, y]| y * shape.width + x)
}

crate::core::share_with_cuda!("detect_peaks");
