//! How far each pixel of the residual can be trusted. In units of the sky's variance:
//!
//! ```text
//! variance = local^2 (1 + 1/count) / (1 + 1/frames) + photon light + (mismatch glare)^2
//! ```
//!
//! `local` is the residual's own noise thereabouts, `count` the frames that have seen the pixel,
//! `light` the model there and `glare` the model's brightest nearby. `photon` and `mismatch` are
//! measured on this frame's stars, so no gain need be known. Mirrors `kernels/whiten/variance.cuh`.

use multiversion::multiversion;
use rayon::prelude::*;

use super::fit::{LINEAR_RANGE, STAMP, STAMP_PIXELS, stamps};
use super::recipe::TemplateModel;
use super::ring::HistoryBuffer;
use crate::backend::cpu::{self, dot};
use crate::stages::common::image_view::{ImageView, at_least};
use crate::stages::common::mesh::{CpuMesh, MeshRow};
use crate::stages::common::state::FrameState;
use crate::stages::common::workspace::CpuFrame;

/// Where the fit starts, and what a field without anchors is given.
const FIRST_PHOTON: f32 = 0.2;
const FIRST_MISMATCH: f32 = 0.05;
const FIT_ROUNDS: usize = 4;
/// A squared residual counts for at most this many times its variance.
const FIT_CLIP: f32 = 16.0;
/// The kernel was fitted on these very stars, and its errors add up across a star where noise does
/// not; so the measured mismatch is multiplied by this.
const MISMATCH_MARGIN: f32 = 3.0;
const LEAST_MISMATCH: f32 = 0.01;
/// The mismatch where the kernel reaches past the frame or the history.
const EDGE_MISMATCH: f32 = 0.3;
/// The glare is taken from the pixel and from four others this far away along each diagonal.
const GLARE_REACH: usize = 2;
/// A pixel this many sigma too bright stays out of the history, even with no `detect` to find it.
const OUTLIER_SIGMA: f32 = 5.0;

/// The model at a pixel and along its diagonals, as `[light, glare]`, and whether all were known.
#[inline(always)]
fn star_light(centre: f32, diagonals: [f32; 4], scale: f32) -> ([f32; 2], bool) {
    let light = at_least(centre, 0.0);
    let glare = diagonals.iter().fold(light, |glare, &value| at_least(value, glare));
    (
        [scale * light, scale * glare],
        !((diagonals[0] + diagonals[1]).is_nan() | (diagonals[2] + diagonals[3]).is_nan()),
    )
}

/// One stamp's squared residuals less the sky's share, and the two terms that should explain them.
struct VarianceSamples {
    excess: [f32; STAMP_PIXELS],
    sky: [f32; STAMP_PIXELS],
    light: [f32; STAMP_PIXELS],
    glare_squared: [f32; STAMP_PIXELS],
}

/// Sets the recipe's `photon` and `mismatch`, by reweighted least squares on the stamps.
pub fn measure(
    frame: &CpuFrame,
    model: ImageView,
    residual: ImageView,
    leftover: &CpuMesh,
    recipe: &mut TemplateModel,
) {
    let sampled = |&corner: &[i32; 2]| sample(&frame.state, model, residual, leftover, recipe, corner);
    let samples: Vec<VarianceSamples> = stamps(frame).par_iter().with_min_len(8).map(sampled).collect();
    let (mut photon, mut mismatch) = (FIRST_PHOTON, FIRST_MISMATCH * FIRST_MISMATCH);
    for _ in 0..FIT_ROUNDS {
        let mut sums = [0.0; 5];
        for stamp in &samples {
            sums.iter_mut().zip(normal_sums(stamp, photon, mismatch)).for_each(|(total, sum)| *total += sum);
        }
        let [ll, lg, gg, le, ge] = sums;
        let determinant = ll * gg - lg * lg;
        if determinant > 1e-4 * ll * gg {
            mismatch = at_least((ll * ge - lg * le) / determinant, 0.0);
            photon = at_least((le - lg * mismatch) / ll, 0.0);
        }
    }
    (recipe.photon, recipe.mismatch) = (photon, mismatch.sqrt());
}

fn sample(
    state: &FrameState,
    model: ImageView,
    residual: ImageView,
    leftover: &CpuMesh,
    recipe: &TemplateModel,
    [left, top]: [i32; 2],
) -> VarianceSamples {
    let zeros = [0.0; STAMP_PIXELS];
    let mut samples =
        VarianceSamples { excess: zeros, sky: [1.0; STAMP_PIXELS], light: zeros, glare_squared: zeros };
    let (per_sigma, ceiling, reach) = (1.0 / state.noise, ceiling(state, recipe), GLARE_REACH as i32);
    for (j, y) in (top..).take(STAMP).enumerate() {
        let mesh = leftover.row(y as usize);
        for (pixel, x) in (j * STAMP..).zip(left..).take(STAMP) {
            let diagonals =
                model.around(x, y, [[-reach, -reach], [reach, -reach], [-reach, reach], [reach, reach]]);
            let ([light, glare], whole) = star_light(model.at(x, y), diagonals, recipe.gain * per_sigma);
            let error = (residual.at(x, y) - mesh.level(x as usize)) * per_sigma;
            if whole && glare < ceiling && !error.is_nan() {
                samples.sky[pixel] = (mesh.noise(x as usize) * per_sigma).powi(2);
                samples.excess[pixel] = error * error - samples.sky[pixel];
                (samples.light[pixel], samples.glare_squared[pixel]) = (light, glare * glare);
            }
        }
    }
    samples
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn normal_sums(stamp: &VarianceSamples, photon: f32, mismatch: f32) -> [f32; 5] {
    let [mut light, mut glare, mut excess] = [[0.0; STAMP_PIXELS]; 3];
    for pixel in 0..STAMP_PIXELS {
        let weight =
            1.0 / (stamp.sky[pixel] + photon * stamp.light[pixel] + mismatch * stamp.glare_squared[pixel]);
        (light[pixel], glare[pixel]) = (stamp.light[pixel] * weight, stamp.glare_squared[pixel] * weight);
        excess[pixel] = -at_least(-stamp.excess[pixel] * weight, -FIT_CLIP);
    }
    [
        dot(&light, &light),
        dot(&light, &glare),
        dot(&glare, &glare),
        dot(&light, &excess),
        dot(&glare, &excess),
    ]
}

/// The `light` at which either the frame or the history is no longer linear.
#[inline(always)]
fn ceiling(state: &FrameState, recipe: &TemplateModel) -> f32 {
    LINEAR_RANGE * (state.params.reference.saturation - state.sky) * recipe.gain.min(1.0) / state.noise
}

/// Takes the leftover sky from `residual`, blanks saturated stars, and sets the frame's weight and mask.
pub fn finish(
    frame: &mut CpuFrame,
    ring: &HistoryBuffer,
    model: ImageView,
    leftover: &CpuMesh,
    recipe: &TemplateModel,
    residual: &mut [f32],
) {
    let (state, width) = (&frame.state, frame.shape.width);
    let outputs = frame.weight.par_chunks_mut(width).zip(frame.mask.par_chunks_mut(width));
    let beyond = vec![f32::NAN; width];
    let row_or_blank = |y: usize| if y < model.shape.height { model.row(y as i32) } else { &beyond[..] };
    cpu::rows(residual, width).zip(outputs).for_each_init(
        || vec![0.0; width],
        |sky, ((y, residual), (weight, mask))| {
            let (mesh, model) =
                (leftover.row(y), [y.wrapping_sub(GLARE_REACH), y, y + GLARE_REACH].map(row_or_blank));
            sky_variance_row(state, ring, mesh, recipe, y, sky);
            weigh_row(&VarianceModel::new(state, recipe), model, mesh, sky, residual, weight, mask);
        },
    );
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn sky_variance_row(
    state: &FrameState,
    ring: &HistoryBuffer,
    leftover: MeshRow,
    recipe: &TemplateModel,
    y: usize,
    row: &mut [f32],
) {
    let (per_sigma, usual) = (1.0 / state.noise, recipe.frames as f32 / (recipe.frames + 1) as f32);
    for (columns, cells) in ring.runs(recipe, y) {
        let noises = leftover.part(columns.clone());
        for ((variance, noise), &count) in
            row[columns].iter_mut().zip(noises.noises()).zip(&ring.count[cells])
        {
            let local = usual * (noise * per_sigma).powi(2);
            *variance = local + local / f32::from(count.max(1));
        }
    }
}

/// What is the same for every pixel of a frame.
#[derive(Clone, Copy)]
struct VarianceModel {
    per_sigma: f32,
    /// From the model to star light in sigma.
    scale: f32,
    ceiling: f32,
    photon: f32,
    mismatch: f32,
}

impl VarianceModel {
    fn new(state: &FrameState, recipe: &TemplateModel) -> Self {
        let per_sigma = 1.0 / state.noise;
        Self {
            per_sigma,
            scale: recipe.gain * per_sigma,
            ceiling: ceiling(state, recipe),
            photon: recipe.photon,
            mismatch: (MISMATCH_MARGIN * recipe.mismatch).max(LEAST_MISMATCH),
        }
    }

    /// A pixel's residual, weight and mask, from the model there and around it and the sky's variance.
    #[inline(always)]
    fn weigh(self, residual: f32, centre: f32, diagonals: [f32; 4], sky: f32) -> (f32, f32, u8) {
        let ([light, glare], whole) = star_light(centre, diagonals, self.scale);
        // A choice between two fields would compile to a gather.
        let error = glare * at_least(self.mismatch, if whole { 0.0 } else { EDGE_MISMATCH });
        let inverse = 1.0 / (sky + self.photon * light + error * error);
        let residual = if light < self.ceiling { residual } else { f32::NAN };
        let excess = at_least(residual * self.per_sigma, 0.0);
        let is_outlier = excess * excess * inverse > OUTLIER_SIGMA * OUTLIER_SIGMA;
        (residual, if residual.is_nan() { 0.0 } else { inverse }, is_outlier.into())
    }
}

/// One loop reads and writes every plane, so that memory works while the core does.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn weigh_row(
    weigher: &VarianceModel,
    model: [&[f32]; 3],
    leftover: MeshRow,
    sky: &[f32],
    residual: &mut [f32],
    weight: &mut [f32],
    mask: &mut [u8],
) {
    let ([above, centre, below], width) = (model, residual.len());
    let (first, inner) = (GLARE_REACH.min(width), width.saturating_sub(2 * GLARE_REACH));
    for x in (0..first).chain(first + inner..width) {
        let [left, right] = [x.wrapping_sub(GLARE_REACH), x + GLARE_REACH];
        let diagonals = [above.get(left), above.get(right), below.get(left), below.get(right)];
        let diagonals = diagonals.map(|value| value.copied().unwrap_or(f32::NAN));
        (residual[x], weight[x], mask[x]) =
            weigher.weigh(residual[x] - leftover.level(x), centre[x], diagonals, sky[x]);
    }
    let (nw, ne) = (&above[..inner], &above[width - inner..][..inner]);
    let (sw, se) = (&below[..inner], &below[width - inner..][..inner]);
    let (centre, sky, leftover) =
        (&centre[first..][..inner], &sky[first..][..inner], leftover.part(first..first + inner));
    let (residual, weight, mask) =
        (&mut residual[first..][..inner], &mut weight[first..][..inner], &mut mask[first..][..inner]);
    for x in 0..inner {
        (residual[x], weight[x], mask[x]) =
            weigher.weigh(residual[x] - leftover.level(x), centre[x], [nw[x], ne[x], sw[x], se[x]], sky[x]);
    }
}
