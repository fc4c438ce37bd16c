//! Finds and measures objects that are wider than a star: comets, and fireballs as they swell.
//!
//! The significance image is binned onto a grid of nodes and smoothed again, which is the matched filter for
//! an object four times as wide as a star. At each of its peaks an elliptical Gaussian is fitted, of any size.
//! That is the object's own matched filter, so its significance does not fall as it grows.

use std::array::from_fn;
use std::f32::consts::PI;

use multiversion::multiversion;
use rayon::prelude::*;

use super::profile::PsfProfile;
use crate::backend::cpu;
use crate::core::frame::{Detection, Shape};
use crate::core::statistics::SIGMAS_PER_MAD;
use crate::stages::common::image_view::{ImageView, at_least, median, or_zero};
use crate::stages::common::moments::GaussianEllipse;
use crate::stages::common::workspace::CpuFrame;

/// Pixels from one node to the next, for each of the PSF's spacing.
pub const NODE_SPACING: usize = 4;
/// The wide filter along one axis, from the centre outward: a Gaussian of 1.25 nodes that adds up to one.
const WIDE_TAP_0: f32 = 0.3204;
const WIDE_TAP_1: f32 = 0.2327;
const WIDE_TAP_2: f32 = 0.0891;
const WIDE_TAP_3: f32 = 0.018;
const WIDE_FILTER_NODES: usize = 3;
/// Its sigma with the binning's, in nodes.
const WIDE_SIGMA: f32 = 1.27;
/// Its noise is measured on square tiles of this many nodes a side.
const NOISE_TILE: usize = 32;
/// The least significance of an extended object. Clouds and stray light are not Gaussian noise.
const MIN_EXTENDED_SNR: f32 = 6.0;
/// An extended object is at least this many times as wide as a star.
const MIN_WIDTH_RATIO: f32 = 1.6;
/// It is at most this many times as long as it is wide, unlike a ridge or an edge. From this ratio on, it
/// is reported as a streak.
const MAX_LENGTH_RATIO: f32 = 5.0;
const STREAK_LENGTH_RATIO: f32 = 2.5;
/// Its sigma along its length is at most this many nodes.
const MAX_EXTENDED_SIGMA: f32 = 12.0;
/// The fit takes this many samples along each axis, at most this many of them to a sigma.
const FIT_SAMPLES: usize = 32;
const FIT_SAMPLES_PER_SIGMA: f32 = 5.0;
const EXTENDED_FIT_ROUNDS: usize = 10;
/// Troughs count no deeper than this many sigma: a slow object lies beside its own imprint in the template.
const MAX_TROUGH_DEPTH: f32 = 2.0;
/// At most this share of it may be owed to a dark patch in the template, such as dust leaves as the field moves.
const MAX_HOLE_SHARE: f32 = 0.5;
/// Where the template is this many times as bright as a peak, within so many nodes, that is a star's halo.
const HALO_CONTRAST: f32 = 20.0;
const HALO_NODES: i32 = 2;
/// An extended object's light lies within this many times its size.
pub const EXTENDED_RADIUS: f32 = 3.0;

/// How many tiles a frame has under a narrow PSF.
pub fn most_tiles(shape: Shape) -> usize {
    [shape.width, shape.height].map(|side| (side / NODE_SPACING).div_ceil(NOISE_TILE)).iter().product()
}

/// Finds the extended objects in one frame's significance image.
pub struct ExtendedFinder<'a> {
    frame: &'a CpuFrame,
    score: ImageView<'a>,
    /// The PSF sigma of the matched filter that made it, in pixels.
    sigma: f32,
    /// Pixels from one node to the next.
    node_spacing: usize,
    /// The least significance.
    threshold: f32,
}

impl<'a> ExtendedFinder<'a> {
    pub fn new(frame: &'a CpuFrame, psf: &PsfProfile, threshold: f32) -> Self {
        Self {
            frame,
            score: ImageView::new(&frame.score, frame.shape),
            sigma: psf.sigma,
            node_spacing: NODE_SPACING * psf.spacing(frame.shape),
            threshold: threshold.max(MIN_EXTENDED_SNR),
        }
    }

    /// For each peak, the index of its pixel and the object there, whose significance is 0 if there is none. One may
    /// be found from several.
    pub fn find(&self) -> Vec<(usize, Detection)> {
        let Shape { width, height } = self.frame.shape;
        let grid = Shape { width: width / self.node_spacing, height: height / self.node_spacing };
        if grid.pixels() == 0 {
            return Vec::new();
        }
        let (wide, across) = (self.wide_score(grid), grid.width.div_ceil(NOISE_TILE));
        let tiles = (0..across * grid.height.div_ceil(NOISE_TILE)).into_par_iter();
        let corners = tiles.map(|tile| [tile % across, tile / across].map(|place| place * NOISE_TILE));
        corners.flat_map_iter(|corner| self.find_in_tile(ImageView::new(&wide, grid), corner)).collect()
    }

    /// The significance image under the wide filter, at each node. Blanks, and all beyond the grid, count as 0.
    fn wide_score(&self, grid: Shape) -> Vec<f32> {
        let (width, spacing) = (grid.width, self.node_spacing);
        let mut wide = vec![0.0; grid.pixels()];
        cpu::bands(&mut wide, width).for_each(|(top, band)| {
            let mut binned = vec![0.0; width + 2 * WIDE_FILTER_NODES];
            let mut smoothed = vec![0.0; band.len() + 2 * WIDE_FILTER_NODES * width];
            let rows = (top..).map(|row| row.wrapping_sub(WIDE_FILTER_NODES)).zip(smoothed.chunks_mut(width));
            for (row, smoothed) in rows.filter(|&(row, _)| row < grid.height) {
                let rows =
                    [1, 3].map(|quarter| self.score.row((row * spacing + quarter * spacing / 4) as i32));
                bin_rows(rows, spacing, &mut binned[WIDE_FILTER_NODES..]);
                smooth_nodes(&binned, 1, smoothed);
            }
            for (row, wide) in band.chunks_mut(width).enumerate() {
                smooth_nodes(&smoothed[row * width..], width, wide);
            }
        });
        wide
    }

    fn find_in_tile(&self, wide: ImageView, [left, top]: [usize; 2]) -> Vec<(usize, Detection)> {
        let span = |first: usize, length: usize| first..(first + NOISE_TILE).min(length);
        let (columns, rows) = (span(left, wide.shape.width), span(top, wide.shape.height));
        let row = |y: usize| &wide.row(y as i32)[columns.clone()];
        let wide_sigma = WIDE_SIGMA * self.node_spacing as f32;
        let white_noise = self.sigma / self.sigma.hypot(wide_sigma);
        let is_high = |high: bool, &value: &f32| high | (value >= self.threshold * white_noise);
        if !rows.clone().any(|y| row(y).iter().fold(false, is_high)) {
            return Vec::new();
        }
        // Objects only add light, so the troughs give the noise however much of the tile one covers.
        let samples = rows.clone().step_by(2).flat_map(|y| row(y).iter().step_by(2));
        let noise =
            (-SIGMAS_PER_MAD * median(samples.copied().filter(|&value| value < 0.0))).max(white_noise);
        let nodes = rows.flat_map(|y| columns.clone().map(move |x| [x as i32, y as i32]));
        let peaks = nodes.filter(|&[x, y]| wide.at(x, y) >= self.threshold * noise && is_highest(wide, x, y));
        let measured = peaks.filter_map(|node| {
            let [x, y] = node.map(|index| index as usize * self.node_spacing + self.node_spacing / 2);
            let start = GaussianEllipse::round([x as f32, y as f32], wide_sigma);
            let measure = || self.measure(start, noise / white_noise).unwrap_or_default();
            (!self.is_halo(x, y, wide.at(node[0], node[1])))
                .then(|| (y * self.frame.shape.width + x, measure()))
        });
        measured.collect()
    }

    /// Whether a peak of this height is what a change in the seeing leaves of a bright star.
    fn is_halo(&self, x: usize, y: usize, height: f32) -> bool {
        let CpuFrame { shape, unsubtracted, image, sky, state, .. } = self.frame;
        let (sky, offsets) =
            (sky.row(y).level(x), (-HALO_NODES..=HALO_NODES).map(|n| n * self.node_spacing as i32));
        let places =
            offsets.clone().flat_map(|dy| offsets.clone().map(move |dx| (x as i32 + dx, y as i32 + dy)));
        let at = |pixels, (x, y)| ImageView::new(pixels, *shape).at(x, y);
        let template: f32 =
            places.map(|place| or_zero(at(unsubtracted, place) - sky - or_zero(at(image, place)))).sum();
        // An even light of one sigma has a score of `2 sqrt(pi) sigma`.
        let light = height * state.noise / (2.0 * PI.sqrt() * self.sigma);
        template > HALO_CONTRAST * light * (2 * HALO_NODES + 1).pow(2) as f32
    }

    /// Fits the object at a peak, unless it is a point, a thin streak, a ridge or a hole. `scatter` is the factor by
    /// which the noise on its scale exceeds white noise.
    fn measure(&self, mut ellipse: GaussianEllipse, scatter: f32) -> Option<Detection> {
        let (psf_variance, mut height) = (self.sigma * self.sigma, 0.0);
        // The filter has added the PSF's variance to the object's own.
        let least = (1.0 + MIN_WIDTH_RATIO * MIN_WIDTH_RATIO) * psf_variance;
        let most = (MAX_EXTENDED_SIGMA * self.node_spacing as f32).powi(2);
        for _ in 0..EXTENDED_FIT_ROUNDS {
            let [long, short] = ellipse.variances();
            let step = (long.sqrt() / FIT_SAMPLES_PER_SIGMA).ceil() as i32;
            let (next, sum) = self.refined(ellipse, step, scatter)?;
            (ellipse, height) = (next, sum * (step * step) as f32 / (PI * (long * short).sqrt()));
            let [long, short] = ellipse.variances();
            if short < least || long > most.min(MAX_LENGTH_RATIO * MAX_LENGTH_RATIO * short) {
                return None;
            }
        }
        let ([x, y], [long, short]) = (ellipse.centre, ellipse.variances());
        let [length, size] = [long, short].map(|variance| (variance - psf_variance).sqrt());
        let snr = height * (long * short / (length * size)).sqrt() / (2.0 * self.sigma * scatter);
        if snr.is_nan() || snr < self.threshold {
            return None;
        }
        // An even line of half length `h` has a variance of `h^2 / 3`.
        let is_streak = length > STREAK_LENGTH_RATIO * size;
        let half_length = if is_streak { (3.0 * (long - short)).sqrt() } else { 0.0 };
        let found = Detection {
            x,
            y,
            flux: 0.0,
            snr,
            reach: ellipse.direction().map(|part| part * half_length),
            size,
        };
        let pixels =
            found.pixels_within(EXTENDED_RADIUS * if is_streak { size } else { length }, self.frame.shape);
        let (mut flux, mut light, mut hole) = (0.0, 0.0, 0.0);
        for [x, y] in pixels {
            let (pixel, weight) = (y * self.frame.shape.width + x, ellipse.height([x as f32, y as f32]));
            let difference = self.frame.image[pixel];
            let template = self.frame.unsubtracted[pixel] - self.frame.sky.row(y).level(x) - difference;
            flux += or_zero(difference);
            light += weight * or_zero(difference);
            hole += weight * at_least(-template, 0.0);
        }
        (hole < MAX_HOLE_SHARE * light).then_some(Detection { flux, ..found })
    }

    /// One step of the fit, on a square of samples that are `step` pixels apart.
    fn refined(&self, ellipse: GaussianEllipse, step: i32, scatter: f32) -> Option<(GaussianEllipse, f32)> {
        let [columns, rows]: [[i32; FIT_SAMPLES]; 2] = ellipse.centre.map(|centre| {
            from_fn(|n| (centre + 0.5).floor() as i32 + (n as i32 - FIT_SAMPLES as i32 / 2) * step)
        });
        let rows = rows.into_iter().filter(|&y| self.score.holds([0, y], 1)).map(|y| {
            let row = self.score.row(y);
            let pixel = |x: i32| row.get(x as usize).map_or(0.0, |&value| or_zero(value));
            (y as f32, columns.map(|x| at_least(pixel(x), -MAX_TROUGH_DEPTH * scatter)))
        });
        ellipse.refined(&columns.map(|x| x as f32), rows)
    }
}

/// Whether a node is higher than those around it. Ties go to the lower index.
fn is_highest(wide: ImageView, x: i32, y: i32) -> bool {
    let around = (-1..=1).flat_map(|dy| (-1..=1).map(move |dx| (dy, dx)));
    !around.filter(|(dy, dx)| wide.holds([x + dx, y + dy], 1)).any(|(dy, dx)| {
        let (other, peak) = (wide.at(x + dx, y + dy), wide.at(x, y));
        other > peak || (other == peak && (dy, dx) < (0, 0))
    })
}

/// The mean of four pixels for each node, which lie at the middles of its quarters.
#[multiversion(targets("x86_64+avx2"))]
fn bin_rows([upper, lower]: [&[f32]; 2], spacing: usize, binned: &mut [f32]) {
    #[inline(always)]
    fn bin(upper: &[f32], lower: &[f32], spacing: usize, binned: &mut [f32]) {
        let pair = |pixels: &[f32]| or_zero(pixels[spacing / 4]) + or_zero(pixels[3 * spacing / 4]);
        let squares = upper.chunks_exact(spacing).zip(lower.chunks_exact(spacing));
        for (node, (upper, lower)) in binned.iter_mut().zip(squares) {
            *node = 0.25 * (pair(upper) + pair(lower));
        }
    }
    // Only a constant spacing vectorises.
    if spacing == NODE_SPACING {
        bin(upper, lower, NODE_SPACING, binned)
    } else {
        bin(upper, lower, spacing, binned)
    }
}

/// Applies the wide filter to values that lie `step` apart, and start its radius early.
#[multiversion(targets("x86_64+avx2"))]
fn smooth_nodes(values: &[f32], step: usize, smoothed: &mut [f32]) {
    let lines: [&[f32]; 2 * WIDE_FILTER_NODES + 1] = from_fn(|tap| &values[tap * step..][..smoothed.len()]);
    for (x, node) in smoothed.iter_mut().enumerate() {
        let pair =
            |distance: usize| lines[WIDE_FILTER_NODES - distance][x] + lines[WIDE_FILTER_NODES + distance][x];
        *node = WIDE_TAP_0 * lines[WIDE_FILTER_NODES][x]
            + WIDE_TAP_1 * pair(1)
            + WIDE_TAP_2 * pair(2)
            + WIDE_TAP_3 * pair(3);
    }
}

crate::core::share_with_cuda!("detect_extended");
