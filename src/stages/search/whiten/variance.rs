//! The variance of each pixel of the difference image. In units of the sky's variance:
//!
//! ```text
//! variance = local^2 (1 + 1/count) / (1 + 1/frames) + photon light + (mismatch nearby)^2
//! ```
//!
//! `local` is the difference image's noise there, `count` the frames that have seen the pixel, `light` the
//! template there and `nearby` its brightest pixel nearby. `photon` and `mismatch` are measured on this
//! frame's stars, so the camera's gain need not be known.

use multiversion::multiversion;
use rayon::prelude::*;

use super::history::HistoryBuffer;
use super::model::TemplateModel;
use super::psf_matching::{LINEAR_RANGE, STAMP_PIXELS, STAMP_SIDE};
use crate::backend::cpu::{self, dot};
use crate::stages::common::image_view::{CORNERS, ImageView, at_least, at_most};
use crate::stages::common::mesh::{CpuMesh, MeshRow};
use crate::stages::common::state::FrameState;
use crate::stages::common::workspace::CpuFrame;

/// Where the fit starts. A field without reference stars keeps these values.
const INITIAL_PHOTON: f32 = 0.2;
const INITIAL_MISMATCH: f32 = 0.05;
const FIT_ROUNDS: usize = 4;
/// Below this, the stars can't tell the photon term from the mismatch.
const MIN_RELATIVE_DETERMINANT: f32 = 1e-4;
/// A squared difference counts for at most this many times its variance.
const FIT_CLIP: f32 = 16.0;
/// The measured mismatch is multiplied by this: the kernel was fitted on the same stars, and its errors add
/// up across a star where noise does not.
pub const MISMATCH_MARGIN: f32 = 3.0;
const MIN_MISMATCH: f32 = 0.01;
/// The mismatch where the kernel reaches past the frame or the history.
const EDGE_MISMATCH: f32 = 0.3;
/// The light nearby is the brightest of a pixel and of the four this far away along its diagonals.
const NEARBY_RADIUS: usize = 2;
/// A pixel this many sigma too bright stays out of the history, even with no `detect` to find it. So does
/// one that far below the sky, as in rows that were lost: its hole in the template would pass for an object.
const OUTLIER_SIGMA: f32 = 5.0;

/// Returns `[light, nearby]` from the template at a pixel and on its diagonals, and whether none was blank.
#[inline(always)]
fn star_light(centre: f32, diagonals: [f32; 4], scale: f32) -> ([f32; 2], bool) {
    let light = at_least(centre, 0.0);
    let nearby = diagonals.iter().fold(light, |nearby, &value| at_least(value, nearby));
    let has_blank = (diagonals[0] + diagonals[1]).is_nan() | (diagonals[2] + diagonals[3]).is_nan();
    ([scale * light, scale * nearby], !has_blank)
}

/// One stamp's squared differences less the sky's variance, and the two terms that should explain them.
pub struct StampSamples {
    excess: [f32; STAMP_PIXELS],
    sky: [f32; STAMP_PIXELS],
    light: [f32; STAMP_PIXELS],
    nearby_squared: [f32; STAMP_PIXELS],
}

/// The same for one pixel, as a GPU keeps it.
#[repr(C, align(16))]
pub struct VarianceSample {
    excess: f32,
    sky: f32,
    light: f32,
    nearby_squared: f32,
}

/// Sets the model's `photon` and `mismatch`, by iteratively reweighted least squares on the stamps.
pub fn fit_variance(samples: &[StampSamples], model: &mut TemplateModel) {
    let (mut photon, mut mismatch) = (INITIAL_PHOTON, INITIAL_MISMATCH * INITIAL_MISMATCH);
    for _ in 0..FIT_ROUNDS {
        let mut sums = [0.0; 5];
        for stamp in samples {
            sums.iter_mut().zip(normal_sums(stamp, photon, mismatch)).for_each(|(total, sum)| *total += sum);
        }
        let [ll, ln, nn, le, ne] = sums;
        let determinant = ll * nn - ln * ln;
        if determinant > MIN_RELATIVE_DETERMINANT * ll * nn {
            mismatch = at_least((ll * ne - ln * le) / determinant, 0.0);
            photon = at_least((le - ln * mismatch) / ll, 0.0);
        }
    }
    (model.photon, model.mismatch) = (photon, mismatch.sqrt());
}

/// Samples the difference image on the stamp with this top left pixel.
pub fn sample_stamp(
    state: &FrameState,
    template: ImageView,
    difference: ImageView,
    background: &CpuMesh,
    model: &TemplateModel,
    [left, top]: [i32; 2],
) -> StampSamples {
    let zeros = [0.0; STAMP_PIXELS];
    let mut samples =
        StampSamples { excess: zeros, sky: [1.0; STAMP_PIXELS], light: zeros, nearby_squared: zeros };
    let VarianceModel { inverse_noise, scale, linear_limit, .. } = VarianceModel::new(state, model);
    let offsets = CORNERS.map(|corner| corner.map(|sign| sign * NEARBY_RADIUS as i32));
    for (j, y) in (top..).take(STAMP_SIDE).enumerate() {
        let mesh = background.row(y as usize);
        for (pixel, x) in (j * STAMP_SIDE..).zip(left..).take(STAMP_SIDE) {
            let diagonals = template.around(x, y, offsets);
            let ([light, nearby], is_complete) = star_light(template.at(x, y), diagonals, scale);
            let error = (difference.at(x, y) - mesh.level(x as usize)) * inverse_noise;
            if is_complete && nearby < linear_limit && !error.is_nan() {
                samples.sky[pixel] = (mesh.noise(x as usize) * inverse_noise).powi(2);
                samples.excess[pixel] = error * error - samples.sky[pixel];
                (samples.light[pixel], samples.nearby_squared[pixel]) = (light, nearby * nearby);
            }
        }
    }
    samples
}

/// One stamp's share of the normal equations, with `l` the light, `n` the light nearby and `e` the excess.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn normal_sums(stamp: &StampSamples, photon: f32, mismatch: f32) -> [f32; 5] {
    let [mut light, mut nearby, mut excess] = [[0.0; STAMP_PIXELS]; 3];
    for pixel in 0..STAMP_PIXELS {
        let weight =
            1.0 / (stamp.sky[pixel] + photon * stamp.light[pixel] + mismatch * stamp.nearby_squared[pixel]);
        (light[pixel], nearby[pixel]) = (stamp.light[pixel] * weight, stamp.nearby_squared[pixel] * weight);
        excess[pixel] = at_most(stamp.excess[pixel] * weight, FIT_CLIP);
    }
    let (l, n, e) = (&light, &nearby, &excess);
    [dot(l, l), dot(l, n), dot(n, n), dot(l, e), dot(n, e)]
}

/// Subtracts the background from `difference`, blanks saturated stars, and sets the frame's weight and mask.
pub fn weigh_pixels(
    frame: &mut CpuFrame,
    history: &HistoryBuffer,
    template: ImageView,
    background: &CpuMesh,
    model: &TemplateModel,
    difference: &mut [f32],
) {
    let (state, width) = (&frame.state, frame.shape.width);
    let outputs = frame.weight.par_chunks_mut(width).zip(frame.mask.par_chunks_mut(width));
    let blank_row = vec![f32::NAN; width];
    let row_or_blank =
        |y: usize| if y < template.shape.height { template.row(y as i32) } else { &blank_row[..] };
    cpu::rows(difference, width).zip(outputs).for_each_init(
        || vec![0.0; width],
        |sky, ((y, difference), (weight, mask))| {
            let (mesh, template) =
                (background.row(y), [y.wrapping_sub(NEARBY_RADIUS), y, y + NEARBY_RADIUS].map(row_or_blank));
            sky_variance_row(state, history, mesh, model, y, sky);
            weigh_row(&VarianceModel::new(state, model), template, mesh, sky, difference, weight, mask);
        },
    );
}

/// Row `y` of the variance's first term, that of the sky.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn sky_variance_row(
    state: &FrameState,
    history: &HistoryBuffer,
    background: MeshRow,
    model: &TemplateModel,
    y: usize,
    row: &mut [f32],
) {
    let inverse_noise = 1.0 / state.noise;
    let history_factor = model.frames as f32 / (model.frames + 1) as f32;
    for (columns, cells) in history.row_runs(model, y) {
        let (mesh, counts) = (background.part(columns.clone()), &history.count[cells]);
        for ((variance, noise), &count) in row[columns].iter_mut().zip(mesh.noises()).zip(counts) {
            let local = history_factor * (noise * inverse_noise).powi(2);
            *variance = local + local / f32::from(count.max(1));
        }
    }
}

/// The terms of the variance that are the same for every pixel of a frame.
#[derive(Clone, Copy)]
struct VarianceModel {
    inverse_noise: f32,
    /// Turns the template into star light in units of the noise.
    scale: f32,
    /// The light at which either the frame or the history is no longer linear.
    linear_limit: f32,
    photon: f32,
    mismatch: f32,
}

impl VarianceModel {
    fn new(state: &FrameState, model: &TemplateModel) -> Self {
        let (inverse_noise, range) = (1.0 / state.noise, state.params.reference.saturation - state.sky);
        Self {
            inverse_noise,
            scale: model.gain * inverse_noise,
            linear_limit: LINEAR_RANGE * range * model.gain.min(1.0) / state.noise,
            photon: model.photon,
            mismatch: (MISMATCH_MARGIN * model.mismatch).max(MIN_MISMATCH),
        }
    }

    /// A pixel's difference, weight and mask, from the template there and around it and the sky's variance.
    #[inline(always)]
    fn weigh(self, difference: f32, centre: f32, diagonals: [f32; 4], sky: f32) -> (f32, f32, u8) {
        let ([light, nearby], is_complete) = star_light(centre, diagonals, self.scale);
        // A choice between two fields would compile to a gather.
        let error = nearby * at_least(self.mismatch, if is_complete { 0.0 } else { EDGE_MISMATCH });
        let inverse = 1.0 / (sky + self.photon * light + error * error);
        let difference = if light < self.linear_limit { difference } else { f32::NAN };
        let sigmas = difference * self.inverse_noise;
        let excess = at_least(sigmas, at_least(-sigmas - light, 0.0));
        let is_outlier = excess * excess * inverse > OUTLIER_SIGMA * OUTLIER_SIGMA;
        (difference, if difference.is_nan() { 0.0 } else { inverse }, is_outlier.into())
    }
}

/// One loop reads and writes every plane, so that memory works while the core does.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn weigh_row(
    variance: &VarianceModel,
    template: [&[f32]; 3],
    background: MeshRow,
    sky: &[f32],
    difference: &mut [f32],
    weight: &mut [f32],
    mask: &mut [u8],
) {
    let ([above, centre, below], width) = (template, difference.len());
    let (first, inner) = (NEARBY_RADIUS.min(width), width.saturating_sub(2 * NEARBY_RADIUS));
    for x in (0..first).chain(first + inner..width) {
        let [left, right] = [x.wrapping_sub(NEARBY_RADIUS), x + NEARBY_RADIUS];
        let diagonals = [above.get(left), above.get(right), below.get(left), below.get(right)];
        let diagonals = diagonals.map(|value| value.copied().unwrap_or(f32::NAN));
        (difference[x], weight[x], mask[x]) =
            variance.weigh(difference[x] - background.level(x), centre[x], diagonals, sky[x]);
    }
    let (nw, ne) = (&above[..inner], &above[width - inner..][..inner]);
    let (sw, se) = (&below[..inner], &below[width - inner..][..inner]);
    let (centre, sky, background) =
        (&centre[first..][..inner], &sky[first..][..inner], background.part(first..first + inner));
    let (difference, weight, mask) =
        (&mut difference[first..][..inner], &mut weight[first..][..inner], &mut mask[first..][..inner]);
    for x in 0..inner {
        let (value, diagonals) = (difference[x] - background.level(x), [nw[x], ne[x], sw[x], se[x]]);
        (difference[x], weight[x], mask[x]) = variance.weigh(value, centre[x], diagonals, sky[x]);
    }
}

crate::core::share_with_cuda!("whiten_variance");
