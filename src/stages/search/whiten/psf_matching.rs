//! Matches the template to the frame, by weighted least squares on stamps around the reference stars.
//!
//! `matched` fits a 7x7 kernel, which takes up seeing, trailing, cloud and the fractional shift alike;
//! `regression` fits the weights of the history's frames. Fitting on every pixel would favour smoothing,
//! since most of them hold only noise.

use std::array::from_fn;

use multiversion::multiversion;
use rayon::prelude::*;

use super::history::{HistoryBuffer, quanta_of};
use super::model::{Config, KERNEL_RADIUS, KERNEL_SIDE, TemplateMethod, TemplateModel};
use super::template::TemplateRows;
use crate::backend::cpu::{LANES, dot};
use crate::core::linear_system::solve;
use crate::stages::common::distortion::{WarpDirection, sample};
use crate::stages::common::image_view::{at_least, or_zero};
use crate::stages::common::state::STAR_PATCH_SIDE;
use crate::stages::common::workspace::CpuFrame;

/// Side of the stamp, the square that is fitted around each reference star, in pixels.
pub const STAMP_SIDE: usize = 12;
/// Pixels in a stamp.
pub const STAMP_PIXELS: usize = STAMP_SIDE * STAMP_SIDE;
/// Side of a stamp with the kernel's radius around it.
const PADDED_SIDE: usize = STAMP_SIDE + 2 * KERNEL_RADIUS;
/// A stamp shows the sky around a star of up to this sigma, in pixels. On a wider one, a sky level of its own would
/// leave only the curvature, which can't tell the star's brightness from its seeing.
const MAX_ENCLOSED_SIGMA: f32 = 3.0;
/// One over the prior variance of a tap of the kernel.
const KERNEL_RIDGE: f64 = 30.0;
/// Keeps the system positive definite in spite of rounding, as a share of its diagonal.
const ROUNDING_RIDGE: f64 = 1e-6;
/// Pixels above this share of the way from the sky to saturation are not linear.
pub const LINEAR_RANGE: f32 = 0.9;
/// A pixel is rejected as a cosmic ray or a moving object when it exceeds the template by this many sigma,
/// plus this share of the brightest template pixel next to it.
const REJECTION_SIGMA: f32 = 6.0;
const REJECTION_SHARE: f32 = 0.75;

/// One term of the fit, at each pixel of a stamp.
type BasisStamp = [f32; STAMP_PIXELS];

/// The top left pixels of the stamps: one for each reference star that was found, clear of the edges.
pub fn stamp_corners(frame: &CpuFrame) -> Vec<[i32; 2]> {
    let matches = frame.reference_stars.iter().zip(&frame.star_matches).filter(|(_, star)| star.found());
    let inset = (STAR_PATCH_SIDE - STAMP_SIDE) as i32 / 2;
    let corners = matches.map(|(star, found)| {
        from_fn(|axis| star.corner[axis] + found.offset[axis].round_ties_even() as i32 + inset)
    });
    let is_inside = |corner: &[i32; 2]| {
        frame.plane().holds(corner.map(|start| start - KERNEL_RADIUS as i32), PADDED_SIDE)
    };
    corners.filter(is_inside).collect()
}

/// How many unknowns a method fits; 0 if it fits none.
pub fn unknowns(config: &Config) -> usize {
    match config.method {
        TemplateMethod::Matched => KERNEL_SIDE * KERNEL_SIDE,
        TemplateMethod::Regression => config.history as usize,
        TemplateMethod::Polynomial | TemplateMethod::Median => 0,
    }
}

/// Fits the model's kernel or weights to the frame, given the history's `mean`.
pub fn match_psf(
    config: &Config,
    frame: &CpuFrame,
    history: &HistoryBuffer,
    mean: TemplateRows,
    model: &mut TemplateModel,
) {
    let (n, corners) = (unknowns(config), stamp_corners(frame));
    let sums: Vec<Vec<f32>> = (corners.par_iter().with_min_len(4))
        .filter_map(|&corner| stamp_sums(config, frame, history, mean, model, corner))
        .collect();
    let mut system = vec![0.0; n * (n + 1)];
    for stamp in &sums {
        system.iter_mut().zip(stamp).for_each(|(total, &sum)| *total += f64::from(sum));
    }
    let (parameters, ridge) = match config.method {
        TemplateMethod::Matched => (model.kernel.as_flattened_mut(), KERNEL_RIDGE),
        _ => (&mut model.weights[..], config.ridge * (sums.len().max(1) * STAMP_PIXELS) as f64),
    };
    for i in 0..n {
        (0..i).for_each(|j| system[i * (n + 1) + j] = system[j * (n + 1) + i]);
        system[i * (n + 2)] += ridge + ROUNDING_RIDGE * system[i * (n + 2)];
    }
    for (value, correction) in parameters.iter_mut().zip(solve(&mut system, n).unwrap_or_default()) {
        *value += correction as f32;
    }
}

/// One stamp's share of the normal equations: the upper triangle, with the right-hand side last. Returns
/// `None` when the template is blank or saturated anywhere on it.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn stamp_sums(
    config: &Config,
    frame: &CpuFrame,
    history: &HistoryBuffer,
    mean: TemplateRows,
    model: &TemplateModel,
    [left, top]: [i32; 2],
) -> Option<Vec<f32>> {
    let (state, inverse_noise) = (&frame.state, 1.0 / frame.state.noise);
    let mut template = [[0.0; PADDED_SIDE]; PADDED_SIDE];
    for (y, row) in (top as usize - KERNEL_RADIUS..).zip(&mut template) {
        mean.read([left as usize - KERNEL_RADIUS, y], row);
    }
    template.as_flattened_mut().iter_mut().for_each(|value| *value *= inverse_noise);
    let linear_limit = LINEAR_RANGE * (state.params.reference.saturation - state.sky) * inverse_noise;
    if !template.as_flattened().iter().fold(true, |linear, &value| linear & (value < linear_limit)) {
        return None;
    }

    let shifted = |across: usize, down: usize| -> BasisStamp {
        let mut column = [0.0; STAMP_PIXELS];
        for (row, source) in column.chunks_exact_mut(STAMP_SIDE).zip(&template[down..]) {
            row.copy_from_slice(&source[across..][..STAMP_SIDE]);
        }
        column
    };
    let [mut target, mut nearby, mut weight] = [[0.0; STAMP_PIXELS]; 3];
    for (y, row) in (top..).zip(target.as_chunks_mut::<STAMP_SIDE>().0) {
        let columns = left as usize..left as usize + STAMP_SIDE;
        let (pixels, sky) = (&frame.plane().row(y)[columns.clone()], frame.sky.row(y as usize).part(columns));
        (0..STAMP_SIDE).for_each(|i| row[i] = (pixels[i] - sky.level(i)) * inverse_noise);
    }
    for n in 0..9 {
        let neighbours = shifted(KERNEL_RADIUS - 1 + n % 3, KERNEL_RADIUS - 1 + n / 3);
        nearby.iter_mut().zip(&neighbours).for_each(|(nearby, &value)| *nearby = at_least(value, *nearby));
    }
    let mean = shifted(KERNEL_RADIUS, KERNEL_RADIUS);
    for pixel in 0..STAMP_PIXELS {
        let (value, light, nearby) =
            (target[pixel], model.gain * at_least(mean[pixel], 0.0), model.gain * nearby[pixel]);
        let variance = 1.0 + model.photon * light + (model.mismatch * nearby).powi(2);
        let is_usable = (value < linear_limit)
            & (value - light < REJECTION_SIGMA * variance.sqrt() + REJECTION_SHARE * nearby);
        (target[pixel], weight[pixel]) = (or_zero(value), if is_usable { 1.0 / variance } else { 0.0 });
    }

    let stored = |slot: usize| -> BasisStamp {
        let read = |x, y| match history.slots[slot][history.cell(model, x, y)] {
            0 => f32::NAN,
            value => quanta_of(value) as f32 * state.params.reference.quantum * inverse_noise,
        };
        from_fn(|pixel| {
            let (x, y) = (left + (pixel % STAMP_SIDE) as i32, top + (pixel / STAMP_SIDE) as i32);
            let source =
                || state.distortion.source(frame.shape, WarpDirection::Distort, [x as f32, y as f32]);
            match if state.distortion.degree > 0 { sample(frame.shape, read, source()) } else { read(x, y) } {
                _ if !model.uses(slot) => 0.0,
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
                (shifted(term % KERNEL_SIDE, term / KERNEL_SIDE), model.kernel.as_flattened()[term])
            }
            _ => (stored(term), model.weights[term]),
        };
        target.iter_mut().zip(&column).for_each(|(target, value)| *target -= prior * value);
        columns.push(column);
    }
    columns.push(target);

    // Taking out each column's weighted mean gives the stamp a sky level of its own.
    let has_own_level = state.params.reference.star_sigma <= MAX_ENCLOSED_SIGMA;
    let (total, root) = (dot(&weight, &[1.0; STAMP_PIXELS]).max(f32::MIN_POSITIVE), weight.map(f32::sqrt));
    for column in &mut columns {
        let level = if has_own_level { dot(column, &weight) / total } else { 0.0 };
        column.iter_mut().zip(&root).for_each(|(value, root)| *value = (*value - level) * root);
    }
    Some(products(&columns))
}

/// For each column but the last, a row of its products with the columns. Those with earlier ones may be missing.
fn products(columns: &[BasisStamp]) -> Vec<f32> {
    const OTHERS: usize = 5;
    let (length, n) = (columns.len(), columns.len() - 1);
    let (mut sums, mut pixels) = (vec![0.0; n * length], [[0.0; LANES]; STAMP_PIXELS]);
    // With a column in each lane, no sum runs across lanes.
    for (group, first) in columns[..n].chunks(LANES).zip((0..).step_by(LANES)) {
        for (lane, column) in group.iter().enumerate() {
            pixels.iter_mut().zip(column).for_each(|(lanes, &value)| lanes[lane] = value);
        }
        for left in (first..length).step_by(OTHERS) {
            let block = product_block::<OTHERS>(&pixels, from_fn(|other| &columns[(left + other).min(n)]));
            for (other, lanes) in (left..length).zip(&block) {
                (first..n).zip(lanes).for_each(|(own, &sum)| sums[own * length + other] = sum);
            }
        }
    }
    sums
}

/// The products of the columns in the lanes of `pixels` with each of the `others`.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn product_block<const N: usize>(
    pixels: &[[f32; LANES]; STAMP_PIXELS],
    others: [&BasisStamp; N],
) -> [[f32; LANES]; N] {
    let mut block = [[0.0; LANES]; N];
    for (pixel, lanes) in pixels.iter().enumerate() {
        for other in 0..N {
            for lane in 0..LANES {
                block[other][lane] += others[other][pixel] * lanes[lane];
            }
        }
    }
    block
}

crate::core::share_with_cuda!("whiten_psf_matching");
