//! The matched filter for a Gaussian PSF, which is separable and symmetric.

use std::array::from_fn;

use multiversion::multiversion;
use rayon::prelude::*;

use super::profile::{NARROW_RADIUS, PsfProfile, WIDE_RADIUS};
use crate::backend::cpu;
use crate::stages::common::image_view::or_zero;
use crate::stages::common::workspace::CpuFrame;

/// One half of a symmetric filter, from the centre outward.
type FilterTaps = [f32; WIDE_RADIUS + 1];

/// Fills `score` with each pixel's significance. It is blank where every pixel under the filter is.
pub fn apply(frame: &CpuFrame, psf: &PsfProfile, score: &mut [f32]) {
    match psf.radius {
        NARROW_RADIUS => apply_with_radius::<NARROW_RADIUS>(frame, psf, score),
        _ => apply_with_radius::<WIDE_RADIUS>(frame, psf, score),
    }
}

fn apply_with_radius<const RADIUS: usize>(frame: &CpuFrame, psf: &PsfProfile, score: &mut [f32]) {
    let width = frame.shape.width;
    cpu::bands(score, width).for_each_init(
        || FilterWindow::<RADIUS>::new(psf, width),
        |window, (top, scores)| {
            for (y, score) in (top..).zip(scores.chunks_exact_mut(width)) {
                window.score_row(frame, y, score);
            }
        },
    );
}

/// One row of the two sums of the significance: `sum(g d w)` and `sum(g^2 w)`.
#[derive(Clone)]
struct FilterSums {
    signal: Vec<f32>,
    information: Vec<f32>,
}

/// The rows under the filter, each filtered along itself. It slides down the frame, and stays in the cache.
struct FilterWindow<const RADIUS: usize> {
    taps: FilterTaps,
    squares: FilterTaps,
    /// One row of `d w` and of `w`, with zeros to either side.
    padded: FilterSums,
    /// From the top.
    rows: Vec<FilterSums>,
    /// The row that it is ready to score.
    next: Option<usize>,
}

impl<const RADIUS: usize> FilterWindow<RADIUS> {
    fn new(psf: &PsfProfile, width: usize) -> Self {
        let zeros = |length| FilterSums { signal: vec![0.0; length], information: vec![0.0; length] };
        let taps = from_fn(|distance| if distance <= RADIUS { psf.height(distance as i32, 0) } else { 0.0 });
        Self {
            taps,
            squares: taps.map(|tap| tap * tap),
            padded: zeros(width + 2 * RADIUS),
            rows: vec![zeros(width); 2 * RADIUS + 1],
            next: None,
        }
    }

    fn score_row(&mut self, frame: &CpuFrame, y: usize, score: &mut [f32]) {
        if self.next != Some(y) {
            (y..y + 2 * RADIUS).for_each(|row| self.push_row(frame, row.wrapping_sub(RADIUS)));
        }
        self.push_row(frame, y + RADIUS);
        self.next = Some(y + 1);
        score_down::<RADIUS>(&self.rows, &self.taps, &self.squares, score);
    }

    /// Drops the top row, and adds the frame's row `y` at the bottom.
    fn push_row(&mut self, frame: &CpuFrame, y: usize) {
        self.rows.rotate_left(1);
        let (FilterSums { signal, information }, width) = (&mut self.rows[2 * RADIUS], frame.shape.width);
        if y >= frame.shape.height {
            signal.fill(0.0);
            return information.fill(0.0);
        }
        let [difference, weight] = [&frame.image, &frame.weight].map(|plane| &plane[y * width..][..width]);
        let FilterSums { signal: products, information: weights } = &mut self.padded;
        weigh_row(
            difference,
            weight,
            1.0 / frame.state.noise,
            &mut products[RADIUS..],
            &mut weights[RADIUS..],
        );
        smooth_across::<RADIUS>(products, &self.taps, signal);
        smooth_across::<RADIUS>(weights, &self.squares, information);
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn weigh_row(
    difference: &[f32],
    weight: &[f32],
    inverse_noise: f32,
    products: &mut [f32],
    weights: &mut [f32],
) {
    for (((&value, &weight), product), copy) in difference.iter().zip(weight).zip(products).zip(weights) {
        // A plain copy would be split off as a call, and wait for memory by itself.
        (*product, *copy) = (weight * (or_zero(value) * inverse_noise), or_zero(weight));
    }
}

/// `padded` starts one radius early.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn smooth_across<const RADIUS: usize>(padded: &[f32], taps: &FilterTaps, smoothed: &mut [f32]) {
    let lines = FilterTapRows::<RADIUS>::new(smoothed.len(), |tap| &padded[tap..]);
    lines.apply(taps, smoothed, |_, sum| sum);
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn score_down<const RADIUS: usize>(
    rows: &[FilterSums],
    taps: &FilterTaps,
    squares: &FilterTaps,
    score: &mut [f32],
) {
    FilterTapRows::<RADIUS>::new(score.len(), |tap| &rows[tap].information).apply(
        squares,
        score,
        |_, sum| sum,
    );
    let normalised = |information: f32, signal: f32| {
        if information > 0.0 { signal / information.sqrt() } else { f32::NAN }
    };
    FilterTapRows::<RADIUS>::new(score.len(), |tap| &rows[tap].signal).apply(taps, score, normalised);
}

/// The values under each tap of a symmetric filter, all cut to one length so that no index needs a check.
struct FilterTapRows<'a, const RADIUS: usize> {
    centre: &'a [f32],
    /// From the centre outward.
    pairs: [[&'a [f32]; 2]; RADIUS],
}

impl<'a, const RADIUS: usize> FilterTapRows<'a, RADIUS> {
    #[inline(always)]
    fn new(length: usize, line: impl Fn(usize) -> &'a [f32]) -> Self {
        let centre = &line(RADIUS)[..length];
        let mut pairs = [[centre; 2]; RADIUS];
        for (distance, pair) in (1..).zip(&mut pairs) {
            *pair = [&line(RADIUS - distance)[..length], &line(RADIUS + distance)[..length]];
        }
        Self { centre, pairs }
    }

    /// Replaces each of `values` by `merge(value, filtered)`.
    #[inline(always)]
    fn apply(&self, taps: &FilterTaps, values: &mut [f32], merge: impl Fn(f32, f32) -> f32) {
        for x in 0..values.len() {
            let mut sum = taps[0] * self.centre[x];
            for (index, [before, after]) in self.pairs.iter().enumerate() {
                sum += taps[index + 1] * (before[x] + after[x]);
            }
            values[x] = merge(values[x], sum);
        }
    }
}
