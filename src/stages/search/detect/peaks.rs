//! Picks, vets and measures the peaks of the significance image. Mirrors `kernels/detect/peaks.cuh`.

use multiversion::multiversion;

use super::Config;
use super::filter::PsfProfile;
use super::lines::StreakSegment;
use super::streaks::StreakFinder;
use crate::backend::cpu;
use crate::core::frame::{Detection, Shape};
use crate::stages::common::image_view::{ImageView, at_least, or_zero};
use crate::stages::common::mesh::CpuMesh;
use crate::stages::common::workspace::CpuFrame;

/// A cell's own scatter is a rough figure, so only this share of it can raise the bar.
const LOCAL_SHARE: f32 = 0.8;
/// A peak is the highest within this many pixels.
pub const SEPARATION: i32 = 2;
/// A star's brightest pixel may be this many times what its profile gives, plus some sigma of noise.
const SHARPNESS_MARGIN: f32 = 1.25;
const SHARPNESS_NOISE: f32 = 2.0;
/// A peak beside a trough of this share of its height, and of this many sigma, is a badly subtracted star.
const TROUGH_SHARE: f32 = 0.9;
const TROUGH_SIGMA: f32 = 4.0;
/// That is so only where star light has brought a weight below this. On the sky, a trough is a mover's own ghost.
const STAR_WEIGHT: f32 = 0.6;
/// The mask reaches this many times as far as a Gaussian stands above the noise, for the wings.
const MASK_MARGIN: f32 = 1.4;
const LARGEST_MASK: f32 = 16.0;

/// Everything that picking peaks looks at.
pub struct PeakFinder<'a> {
    pub frame: &'a CpuFrame,
    pub profile: &'a PsfProfile,
    pub score: ImageView<'a>,
    pub scatter: &'a CpuMesh,
    pub tracer: StreakFinder<'a>,
    pub config: &'a Config,
}

impl PeakFinder<'_> {
    /// The detections whose highest pixel is in row `y`, from left to right.
    pub fn pick_row(&self, y: usize) -> Vec<Detection> {
        let (typical, threshold) = (self.scatter.typical.noise, self.config.threshold as f32);
        let pick = |x: usize| {
            let scatter = typical.max(LOCAL_SHARE * self.scatter.row(y).noise(x));
            let (x, y) = (x as i32, y as i32);
            let peak = self.score.at(x, y);
            let real = peak >= threshold * scatter
                && self.is_highest(x, y, peak)
                && !self.is_too_sharp(x, y, peak)
                && !self.has_trough(x, y, peak, scatter);
            real.then(|| self.measure(x, y, peak, scatter))
        };
        columns_above(self.score.row(y as i32), threshold * typical).filter_map(pick).collect()
    }

    /// The pixels within `radius` along both axes, clipped to the frame.
    fn near(&self, x: i32, y: i32, radius: i32) -> impl Iterator<Item = (i32, i32, usize)> {
        let (width, height) = (self.frame.shape.width as i32, self.frame.shape.height as i32);
        let span =
            move |centre: i32, length: i32| (centre - radius).max(0)..(centre + radius + 1).min(length);
        span(y, height)
            .flat_map(move |v| span(x, width).map(move |u| (u - x, v - y, (v * width + u) as usize)))
    }

    /// Ties go to the lower index.
    fn is_highest(&self, x: i32, y: i32, peak: f32) -> bool {
        !self.near(x, y, SEPARATION).any(|(dx, dy, pixel)| {
            let other = self.score.pixels[pixel];
            other > peak || (other == peak && (dy, dx) < (0, 0))
        })
    }

    /// A cosmic ray puts more of its significance into one pixel than the optics could.
    fn is_too_sharp(&self, x: i32, y: i32, peak: f32) -> bool {
        let frame = self.frame;
        let significance = |pixel: usize| frame.image[pixel] / frame.state.noise * frame.weight[pixel].sqrt();
        let brightest =
            self.near(x, y, 1).fold(0.0, |best, (_, _, pixel)| at_least(significance(pixel), best));
        let star_share = 1.0 / (std::f32::consts::PI.sqrt() * self.profile.sigma);
        brightest > (SHARPNESS_MARGIN * star_share).max(1.0) * peak + SHARPNESS_NOISE
    }

    fn has_trough(&self, x: i32, y: i32, peak: f32, scatter: f32) -> bool {
        let depth = (TROUGH_SHARE * peak).max(TROUGH_SIGMA * scatter);
        let (weight, own) = (&self.frame.weight, y as usize * self.frame.shape.width + x as usize);
        let mut reach = self.near(x, y, self.profile.radius as i32);
        reach.any(|(_, _, pixel)| {
            self.score.pixels[pixel] < -depth && weight[pixel].min(weight[own]) < STAR_WEIGHT
        })
    }

    fn measure(&self, x: i32, y: i32, peak: f32, scatter: f32) -> Detection {
        let tap = |distance: i32| self.profile.taps[distance.unsigned_abs() as usize];
        let reach = self.near(x, y, self.profile.radius as i32);
        let information: f32 =
            reach.map(|(dx, dy, pixel)| (tap(dx) * tap(dy)).powi(2) * self.frame.weight[pixel]).sum();
        let (dx, rise_x) = vertex(self.score.at(x - 1, y), peak, self.score.at(x + 1, y));
        let (dy, rise_y) = vertex(self.score.at(x, y - 1), peak, self.score.at(x, y + 1));
        let (place, per_score) =
            ([x as f32 + dx, y as f32 + dy], self.frame.state.noise / information.sqrt());
        match self.config.streaks.then(|| self.tracer.trace(place, scatter)).flatten() {
            Some(StreakSegment { centre: [x, y], direction, reach, significance }) => {
                let flux = significance * self.tracer.stretch(2.0 * reach).sqrt() * per_score;
                Detection {
                    x,
                    y,
                    flux,
                    snr: significance / scatter,
                    reach: direction.map(|part| part * reach),
                }
            }
            None => {
                let flux = (peak + rise_x + rise_y) * per_score;
                Detection { x: place[0], y: place[1], flux, snr: peak / scatter, reach: [0.0; 2] }
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn columns_above(row: &[f32], least: f32) -> std::vec::IntoIter<usize> {
    cpu::positions(row, |value| value >= least)
}

/// Where a parabola through three values peaks, and by how much that exceeds the middle one.
fn vertex(before: f32, peak: f32, after: f32) -> (f32, f32) {
    let slope = or_zero(0.5 * (after - before));
    let offset = or_zero(slope / (2.0 * peak - before - after)).clamp(-0.5, 0.5);
    (offset, 0.5 * slope * offset)
}

/// The pixels that a detection lights up, which are to stay out of the history.
pub fn lit(detection: &Detection, profile: &PsfProfile, shape: Shape) -> impl Iterator<Item = usize> {
    let radius = (1.0 + MASK_MARGIN * profile.sigma * (2.0 * detection.snr.ln()).sqrt()).min(LARGEST_MASK);
    detection.pixels_within(radius, shape).map(move |[x, y]| y * shape.width + x)
}
