//! The matched filter for a measured PSF, which is a sum of separable terms.
//!
//! The PSF's square is the sum of the terms' products in pairs, and those are separable too.

use multiversion::multiversion;
use rayon::prelude::*;

use super::profile::{FilterTerm, PsfProfile};
use crate::backend::cpu;
use crate::stages::common::image_view::or_zero;
use crate::stages::common::workspace::CpuFrame;

/// Pixels whose sums stay in registers together.
const RUN: usize = 64;
/// Below this sum of weights, as in the midst of blank pixels, rounding would decide the significance.
const MIN_INFORMATION: f32 = 1e-6;

/// Fills `score` with each pixel's significance. It is blank where every pixel under the filter is.
pub fn apply(frame: &CpuFrame, psf: &PsfProfile, score: &mut [f32]) {
    let (width, height, radius) = (frame.shape.width, frame.shape.height, psf.radius);
    let (stride, squares, inverse_noise) =
        (width.next_multiple_of(RUN), squared(&psf.terms), 1.0 / frame.state.noise);
    cpu::bands(score, width).for_each(|(top, scores)| {
        // The band's `d w` and `w`, with the filter's radius above and below.
        let [mut products, mut weights] = [(); 2].map(|()| vec![0.0; (cpu::BAND + 2 * radius) * stride]);
        for y in top.saturating_sub(radius)..(top + cpu::BAND + radius).min(height) {
            let (from, into) = (y * width..(y + 1) * width, (y + radius - top) * stride);
            weights[into..][..width].copy_from_slice(&frame.weight[from.clone()]);
            let pixels = frame.image[from.clone()].iter().zip(&frame.weight[from]);
            for (product, (&value, weight)) in products[into..].iter_mut().zip(pixels) {
                *product = weight * or_zero(value);
            }
        }
        for (row, scores) in scores.chunks_exact_mut(width).enumerate() {
            let signal = filtered_row(&products[row * stride..], stride, &psf.terms);
            let information = filtered_row(&weights[row * stride..], stride, &squares);
            for (score, (signal, information)) in scores.iter_mut().zip(signal.into_iter().zip(information)) {
                let is_known = information > MIN_INFORMATION;
                *score = if is_known { signal * inverse_noise / information.sqrt() } else { f32::NAN };
            }
        }
    });
}

/// The terms of the square of these terms' sum.
fn squared(terms: &[FilterTerm]) -> Vec<FilterTerm> {
    let product = |i: usize, j: usize, axis: usize| {
        let count = if axis == 0 && i != j { 2.0 } else { 1.0 };
        terms[i][axis].iter().zip(&terms[j][axis]).map(|(a, b)| count * a * b).collect()
    };
    (0..terms.len()).flat_map(|i| (0..=i).map(move |j| [0, 1].map(|axis| product(i, j, axis)))).collect()
}

/// One row of a plane, filtered. `rows` starts with the first that lies under the filter.
fn filtered_row(rows: &[f32], stride: usize, terms: &[FilterTerm]) -> Vec<f32> {
    let mut sums = vec![0.0; stride];
    for [across, down] in terms {
        let mut columns = vec![0.0; stride + across.len() - 1];
        add_filtered(rows, stride, down, &mut columns[across.len() / 2..][..stride]);
        add_filtered(&columns, 1, across, &mut sums);
    }
    sums
}

/// Adds to each of `sums` the taps times the values that start at its index and lie `step` apart.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn add_filtered(values: &[f32], step: usize, taps: &[f32], sums: &mut [f32]) {
    for (first, run) in (0..).step_by(RUN).zip(sums.as_chunks_mut::<RUN>().0) {
        let mut totals = *run;
        for (index, tap) in taps.iter().enumerate() {
            let values = &values[first + index * step..][..RUN];
            for lane in 0..RUN {
                totals[lane] += tap * values[lane];
            }
        }
        *run = totals;
    }
}

crate::core::share_with_cuda!("detect_measured_filter");
