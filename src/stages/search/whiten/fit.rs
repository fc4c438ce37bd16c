//! Corrects the recipe by weighted least squares on the stars that `shift` follows.
//!
//! `matched` fits the 7x7 taps of the kernel, which takes up seeing, trailing, cloud and leftover
//! shift alike; `regression` fits the weights of the history's frames. Fitting on every pixel would
//! favour smoothing, since most of them hold only noise. Mirrors `kernels/whiten/fit.cuh`.

use std::array::from_fn;

use multiversion::multiversion;
use rayon::prelude::*;

use super::recipe::{RADIUS, TAPS, TemplateModel};
use super::ring::HistoryBuffer;
use super::{Config, TemplateMethod};
use crate::backend::cpu::dot;
use crate::core::linear_system::solve;
use crate::stages::common::distortion::{WarpDirection, sample};
use crate::stages::common::image_view::{ImageView, at_least, or_zero};
use crate::stages::common::state::PATCH;
use crate::stages::common::workspace::CpuFrame;

/// Side of the square that is fitted around each anchor, in pixels.
pub const STAMP: usize = 12;
/// Its pixels.
pub const STAMP_PIXELS: usize = STAMP * STAMP;
/// A stamp with the kernel's reach around it.
const SURROUND: usize = STAMP + 2 * RADIUS;
/// One over the variance of a tap about its prior value.
const KERNEL_STIFFNESS: f64 = 30.0;
/// Keeps the system positive in spite of the sums' rounding, as a share of its diagonal.
const ROUNDING_RIDGE: f64 = 1e-6;
/// Pixels above this share of the way from the sky to saturation are not linear.
pub const LINEAR_RANGE: f32 = 0.9;
/// A pixel is a cosmic ray or a mover when it exceeds its model by this many sigma...
const INTRUDER_SIGMA: f32 = 6.0;
/// ...plus this share of the brightest model pixel next to it.
const INTRUDER_SHARE: f32 = 0.75;

type BasisStamp = [f32; STAMP_PIXELS];

/// The top left pixels of the stamps: those of the anchors that were found, clear of the edges.
pub fn stamps(frame: &CpuFrame) -> Vec<[i32; 2]> {
    let found =
        frame.reference_stars.iter().zip(&frame.star_matches).filter(|(_, star_match)| star_match.found());
    let corners = found.map(|(reference_star, star_match)| {
        from_fn(|axis| {
            reference_star.corner[axis]
                + star_match.offset[axis].round_ties_even() as i32
                + (PATCH - STAMP) as i32 / 2
        })
    });
    corners
        .filter(|corner| frame.plane().holds(corner.map(|start| start - RADIUS as i32), SURROUND))
        .collect()
}

/// How many unknowns a method fits; 0 if it fits none.
pub fn unknowns(config: &Config) -> usize {
    match config.method {
        TemplateMethod::Matched => TAPS * TAPS,
        TemplateMethod::Regression => config.history as usize,
        TemplateMethod::Polynomial | TemplateMethod::Median => 0,
    }
}

/// Fits the recipe's kernel or weights to the frame, given the history's `mean`.
pub fn fit(
    config: &Config,
    frame: &CpuFrame,
    ring: &HistoryBuffer,
    mean: ImageView,
    recipe: &mut TemplateModel,
) {
    let (n, stamps) = (unknowns(config), stamps(frame));
    let sums: Vec<Vec<f32>> = (stamps.par_iter().with_min_len(4))
        .filter_map(|&corner| stamp_sums(config, frame, ring, mean, recipe, corner))
        .collect();
    let mut system = vec![0.0; n * (n + 1)];
    for stamp in &sums {
        system.iter_mut().zip(stamp).for_each(|(total, &sum)| *total += f64::from(sum));
    }
    let stiffness = match config.method {
        TemplateMethod::Matched => KERNEL_STIFFNESS,
        _ => config.ridge * (sums.len().max(1) * STAMP_PIXELS) as f64,
    };
    for i in 0..n {
        (0..i).for_each(|j| system[i * (n + 1) + j] = system[j * (n + 1) + i]);
        system[i * (n + 2)] += stiffness + ROUNDING_RIDGE * system[i * (n + 2)];
    }
    let fitted = if config.method == TemplateMethod::Matched {
        recipe.kernel.as_flattened_mut()
    } else {
        &mut recipe.weights
    };
    for (value, correction) in fitted.iter_mut().zip(solve(&mut system, n).unwrap_or_default()) {
        *value += correction as f32;
    }
}

/// One stamp's share of the normal equations: the upper triangle, with the right-hand side last.
/// `None` when its model is incomplete.
#[multiversion(targets("x86_64+avx2"))]
fn stamp_sums(
    config: &Config,
    frame: &CpuFrame,
    ring: &HistoryBuffer,
    mean: ImageView,
    recipe: &TemplateModel,
    [left, top]: [i32; 2],
) -> Option<Vec<f32>> {
    let (state, per_sigma) = (&frame.state, 1.0 / frame.state.noise);
    let model: [[f32; SURROUND]; SURROUND] = from_fn(|j| {
        let row = &mean.row(top - RADIUS as i32 + j as i32)[left as usize - RADIUS..][..SURROUND];
        from_fn(|i| row[i] * per_sigma)
    });
    let ceiling = LINEAR_RANGE * (state.params.reference.saturation - state.sky) * per_sigma;
    if !model.as_flattened().iter().fold(true, |linear, &value| linear & (value < ceiling)) {
        return None;
    }

    let (mut target, mut weight) = ([0.0; STAMP_PIXELS], [0.0; STAMP_PIXELS]);
    for j in 0..STAMP {
        let (pixels, sky) = (frame.plane().row(top + j as i32), frame.sky.row(top as usize + j));
        for i in 0..STAMP {
            let x = left as usize + i;
            let value = (pixels[x] - sky.level(x)) * per_sigma;
            let near = (0..9)
                .fold(0.0, |near, n| at_least(model[j + RADIUS - 1 + n / 3][i + RADIUS - 1 + n % 3], near));
            let (light, near) =
                (recipe.gain * at_least(model[j + RADIUS][i + RADIUS], 0.0), recipe.gain * near);
            let variance = 1.0 + recipe.photon * light + (recipe.mismatch * near).powi(2);
            let ordinary =
                value < ceiling && value - light < INTRUDER_SIGMA * variance.sqrt() + INTRUDER_SHARE * near;
            (target[j * STAMP + i], weight[j * STAMP + i]) =
                (or_zero(value), if ordinary { 1.0 / variance } else { 0.0 });
        }
    }

    let shifted = |across: usize, down: usize| -> BasisStamp {
        let mut column = [0.0; STAMP_PIXELS];
        for (row, source) in column.chunks_exact_mut(STAMP).zip(&model[down..]) {
            row.copy_from_slice(&source[across..][..STAMP]);
        }
        column
    };
    let stored = |slot: usize| -> BasisStamp {
        let mean = shifted(RADIUS, RADIUS);
        let read = |x, y| match ring.slots[slot][ring.cell(recipe, x, y)] {
            0 => f32::NAN,
            value => value as f32 * state.params.reference.quantum * per_sigma,
        };
        from_fn(|pixel| {
            let (x, y) = (left + (pixel % STAMP) as i32, top + (pixel / STAMP) as i32);
            let is_distorted = || {
                sample(
                    frame.shape,
                    read,
                    state.distortion.source(frame.shape, WarpDirection::Distort, [x as f32, y as f32]),
                )
            };
            match if state.distortion.degree > 0 { is_distorted() } else { read(x, y) } {
                _ if !recipe.uses(slot) => 0.0,
                value if value.is_nan() => mean[pixel],
                value => value,
            }
        })
    };
    let n = unknowns(config);
    let mut columns = Vec::with_capacity(n + 1);
    for term in 0..n {
        let (column, prior) = match config.method {
            TemplateMethod::Matched => {
                (shifted(term % TAPS, term / TAPS), recipe.kernel[term / TAPS][term % TAPS])
            }
            _ => (stored(term), recipe.weights[term]),
        };
        target.iter_mut().zip(&column).for_each(|(target, value)| *target -= prior * value);
        columns.push(column);
    }
    columns.push(target);

    // Taking out each column's weighted mean gives the stamp a sky level of its own.
    let (total, root) = (dot(&weight, &[1.0; STAMP_PIXELS]).max(f32::MIN_POSITIVE), weight.map(f32::sqrt));
    for column in &mut columns {
        let level = dot(column, &weight) / total;
        column.iter_mut().zip(&root).for_each(|(value, root)| *value = (*value - level) * root);
    }
    let mut sums = vec![0.0; n * (n + 1)];
    for (i, row) in sums.chunks_exact_mut(n + 1).enumerate() {
        for (sum, other) in row[i..].iter_mut().zip(&columns[i..]) {
            *sum = dot(&columns[i], other);
        }
    }
    Some(sums)
}
