//! Picks the peaks of the significance image, rejects artefacts and measures the rest.

use multiversion::multiversion;

use super::profile::PsfProfile;
use super::streaks::{StreakFinder, StreakSegment, light_ratio};
use crate::backend::cpu;
use crate::core::frame::Detection;
use crate::stages::common::image_view::{ImageView, or_zero};
use crate::stages::common::workspace::CpuFrame;

/// A mesh cell's own noise is a rough figure, so only this share of it can raise the threshold.
const LOCAL_NOISE_SHARE: f32 = 0.8;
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
/// In the warm-up a mask darkens the noise too, so beyond this many pixels it reaches only this many sigma.
const WARM_UP_MASK_RADIUS: f32 = 10.0;
const WARM_UP_MASK_SIGMAS: f32 = 1.5;
/// A trough this many sigma deep is the object's earlier imprint in the template, and is left unmasked to fade.
const UNMASKED_DEPTH: f32 = 2.0;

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
        let streak_finder =
            streaks.then(|| StreakFinder::new(score, psf.sigma, frame.state.params.reference.camera));
        Self { frame, psf, score, threshold, streak_finder }
    }

    /// The detections whose highest pixel is in row `y`, each with its index. `scatter` is the score's noise.
    pub fn find_in_row(&self, y: usize) -> Vec<(usize, Detection)> {
        let separation = self.psf.peak_separation(self.frame.shape) as i32;
        let (typical, threshold) = (self.frame.score_noise.typical.noise, self.threshold);
        let pick = |x: usize| {
            let scatter = typical.max(LOCAL_NOISE_SHARE * self.frame.score_noise.row(y).noise(x));
            let (pixel, x, y) = (y * self.frame.shape.width + x, x as i32, y as i32);
            let peak = self.score.at(x, y);
            let is_detection = peak >= threshold * scatter
                && [1, separation].into_iter().all(|radius| self.is_highest(x, y, peak, radius))
                && !self.is_too_sharp(x, y, peak)
                && !self.has_trough(x, y, peak, scatter);
            is_detection.then(|| (pixel, self.measure(x, y, peak, scatter)))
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
    fn is_highest(&self, x: i32, y: i32, peak: f32, radius: i32) -> bool {
        !self.neighbours(x, y, radius).any(|(dx, dy, pixel)| {
            let other = self.score.pixels[pixel];
            other > peak || (other == peak && (dy, dx) < (0, 0))
        })
    }

    /// A cosmic ray puts more of its significance into one pixel than the optics could.
    fn is_too_sharp(&self, x: i32, y: i32, peak: f32) -> bool {
        let frame = self.frame;
        let significance = |pixel: usize| frame.image[pixel] / frame.state.noise * frame.weight[pixel].sqrt();
        let star_share = 1.0 / (std::f32::consts::PI.sqrt() * self.psf.sigma);
        let sharpest = (SHARPNESS_MARGIN * star_share).max(1.0) * peak + SHARPNESS_NOISE;
        self.neighbours(x, y, self.psf.radius as i32).any(|(dx, dy, pixel)| {
            let share = || if dx.abs().max(dy.abs()) <= 1 { 1.0 } else { self.psf.height(dx, dy) };
            significance(pixel) > sharpest && significance(pixel) * share() > sharpest
        })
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
        let pixels = self.neighbours(x, y, self.psf.radius as i32);
        let information: f32 =
            pixels.map(|(dx, dy, pixel)| self.psf.height(dx, dy).powi(2) * self.frame.weight[pixel]).sum();
        let (dx, rise_x) = vertex(self.score.at(x - 1, y), peak, self.score.at(x + 1, y));
        let (dy, rise_y) = vertex(self.score.at(x, y - 1), peak, self.score.at(x, y + 1));
        let ([x, y], flux_per_score) =
            ([x as f32 + dx, y as f32 + dy], self.frame.state.noise * self.psf.volume() / information.sqrt());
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
pub fn masked_pixels(
    detection: &Detection,
    psf: &PsfProfile,
    frame: &CpuFrame,
) -> impl Iterator<Item = usize> {
    let sigma = detection.size.max(psf.sigma);
    let mut radius = 1.0 + MASK_MARGIN * sigma * (2.0 * detection.snr.ln()).sqrt();
    if frame.state.params.warm_up >= 0 {
        radius = radius.min(WARM_UP_MASK_RADIUS.max(WARM_UP_MASK_SIGMAS * sigma));
    }
    let pixels = detection.pixels_within(radius, frame.shape).map(|[x, y]| y * frame.shape.width + x);
    pixels.filter(|&pixel| or_zero(frame.score[pixel]) > -UNMASKED_DEPTH * frame.score_noise.typical.noise)
}

crate::core::share_with_cuda!("detect_peaks");
