//! The matched filter. Mirrors `kernels/detect/filter.cuh`.

use std::array::from_fn;

use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu::{self, BAND};
use crate::stages::common::plane::or_zero;
use crate::stages::common::workspace::CpuFrame;

/// The limits of the filter's sigma, in pixels.
const NARROWEST: f32 = 0.6;
const WIDEST: f32 = 4.0;
/// The filter's radius for stars up to `NARROW_SIGMA`, and for wider ones.
const NARROW_RADIUS: usize = 4;
const WIDE_RADIUS: usize = 8;
const NARROW_SIGMA: f32 = 1.9;
/// Pixels whose sums stay in registers through all the taps.
const LANES: usize = 32;

/// A star's profile along one axis: a Gaussian that adds up to one.
pub struct Profile {
    /// In pixels.
    pub sigma: f32,
    /// How far it reaches.
    pub radius: usize,
    /// From the centre outward.
    pub taps: [f32; WIDE_RADIUS + 1],
}

impl Profile {
    /// The profile of stars of this sigma.
    pub fn new(star_sigma: f32) -> Self {
        let sigma = star_sigma.clamp(NARROWEST, WIDEST);
        let radius = if sigma <= NARROW_SIGMA { NARROW_RADIUS } else { WIDE_RADIUS };
        let heights: [f32; WIDE_RADIUS + 1] =
            from_fn(
                |distance| {
                    if distance <= radius { (-0.5 * (distance as f32 / sigma).powi(2)).exp() } else { 0.0 }
                },
            );
        let sum = 2.0 * heights.iter().sum::<f32>() - heights[0];
        Self { sigma, radius, taps: heights.map(|height| height / sum) }
    }
}

/// Fills `score` with each pixel's significance; blank where no pixel in reach is known.
pub fn score(frame: &CpuFrame, profile: &Profile, score: &mut [f32]) {
    let (width, height, radius) = (frame.shape.width, frame.shape.height, profile.radius);
    let stride = width.next_multiple_of(LANES);
    let (taps, squares) = (profile.taps, profile.taps.map(|tap| tap * tap));
    let (taps, squares) = (&taps[..=radius], &squares[..=radius]);
    let band = || vec![0.0; (BAND + 2 * radius) * stride];
    cpu::bands(score, width).for_each_init(
        || (vec![0.0; stride + 2 * radius], vec![0.0; stride], band(), band()),
        |(padded, information, signals, weights), (top, scores)| {
            let rows = signals.chunks_exact_mut(stride).zip(weights.chunks_exact_mut(stride));
            for (y, (signal, weight)) in (top..).map(|y| y.wrapping_sub(radius)).zip(rows) {
                if y >= height {
                    signal.fill(0.0);
                    weight.fill(0.0);
                    continue;
                }
                let pixels = y * width..(y + 1) * width;
                padded[radius..][..width].copy_from_slice(&frame.weight[pixels.clone()]);
                smooth(padded, 1, squares, weight);
                multiply(&frame.image[pixels], 1.0 / frame.state.noise, &mut padded[radius..]);
                smooth(padded, 1, taps, signal);
            }
            for (row, score) in scores.chunks_exact_mut(width).enumerate() {
                smooth(&signals[row * stride..], stride, taps, score);
                smooth(&weights[row * stride..], stride, squares, information);
                normalise(information, score);
            }
        },
    );
}

#[multiversion(targets("x86_64+avx2"))]
fn multiply(residual: &[f32], per_sigma: f32, weight: &mut [f32]) {
    weight.iter_mut().zip(residual).for_each(|(weight, &value)| *weight *= or_zero(value) * per_sigma);
}

/// A symmetric filter along the values that lie `step` apart; `source` starts one radius early.
#[multiversion(targets("x86_64+avx2"))]
fn smooth(source: &[f32], step: usize, taps: &[f32], smoothed: &mut [f32]) {
    let centre = (taps.len() - 1) * step;
    for (run, smoothed) in smoothed.chunks_mut(LANES).enumerate() {
        let at = |start: usize| &source[run * LANES + start..][..LANES];
        let (mut sums, middle) = ([0.0; LANES], at(centre));
        (0..LANES).for_each(|lane| sums[lane] = taps[0] * middle[lane]);
        for (distance, tap) in taps.iter().enumerate().skip(1) {
            let (before, after) = (at(centre - distance * step), at(centre + distance * step));
            (0..LANES).for_each(|lane| sums[lane] += tap * (before[lane] + after[lane]));
        }
        match smoothed.as_mut_array() {
            Some(whole) => *whole = sums,
            None => smoothed.copy_from_slice(&{ sums }[..smoothed.len()]),
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn normalise(information: &[f32], signal: &mut [f32]) {
    for (signal, &information) in signal.iter_mut().zip(information) {
        *signal = if information > 0.0 { *signal / information.sqrt() } else { f32::NAN };
    }
}
