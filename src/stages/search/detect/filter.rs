//! The matched filter. Mirrors `kernels/detect/filter.cuh`.

use std::array::from_fn;

use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu;
use crate::stages::common::image_view::or_zero;
use crate::stages::common::workspace::CpuFrame;

/// The limits of the filter's sigma, in pixels.
const NARROWEST: f32 = 0.6;
const WIDEST: f32 = 4.0;
/// The filter's radius for stars up to `NARROW_SIGMA`, and for wider ones.
const NARROW_RADIUS: usize = 4;
const WIDE_RADIUS: usize = 8;
const NARROW_SIGMA: f32 = 1.9;

/// From the centre outward.
type FilterTaps = [f32; WIDE_RADIUS + 1];

/// A star's profile along one axis: a Gaussian that adds up to one.
pub struct PsfProfile {
    /// In pixels.
    pub sigma: f32,
    /// How far it reaches.
    pub radius: usize,
    /// From the centre outward.
    pub taps: FilterTaps,
}

impl PsfProfile {
    /// The profile of stars of this sigma.
    pub fn new(star_sigma: f32) -> Self {
        let sigma = star_sigma.clamp(NARROWEST, WIDEST);
        let radius = if sigma <= NARROW_SIGMA { NARROW_RADIUS } else { WIDE_RADIUS };
        let heights: FilterTaps =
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
pub fn score(frame: &CpuFrame, profile: &PsfProfile, score: &mut [f32]) {
    match profile.radius {
        NARROW_RADIUS => score_within::<NARROW_RADIUS>(frame, profile, score),
        _ => score_within::<WIDE_RADIUS>(frame, profile, score),
    }
}

fn score_within<const RADIUS: usize>(frame: &CpuFrame, profile: &PsfProfile, score: &mut [f32]) {
    let width = frame.shape.width;
    cpu::bands(score, width).for_each_init(
        || FilterWindow::<RADIUS>::new(profile, width),
        |window, (top, scores)| {
            window.move_to(frame, top);
            for (y, score) in (top..).zip(scores.chunks_exact_mut(width)) {
                window.score_row(frame, y, score);
            }
        },
    );
}

/// The two sums of the significance: `sum(g r w)` and `sum(g^2 w)`.
#[derive(Clone)]
struct FilterSums {
    signal: Vec<f32>,
    information: Vec<f32>,
}

/// The rows within reach of one row, each filtered along itself. It slides down the frame, and stays in the cache.
struct FilterWindow<const RADIUS: usize> {
    taps: FilterTaps,
    squares: FilterTaps,
    /// One row of `r w` and of `w`, with zeros to either side.
    padded: FilterSums,
    /// From the top.
    rows: Vec<FilterSums>,
    /// The row that it is ready to score.
    next: Option<usize>,
}

impl<const RADIUS: usize> FilterWindow<RADIUS> {
    fn new(profile: &PsfProfile, width: usize) -> Self {
        let zeros = |length| FilterSums { signal: vec![0.0; length], information: vec![0.0; length] };
        Self {
            taps: profile.taps,
            squares: profile.taps.map(|tap| tap * tap),
            padded: zeros(width + 2 * RADIUS),
            rows: vec![zeros(width); 2 * RADIUS + 1],
            next: None,
        }
    }

    fn move_to(&mut self, frame: &CpuFrame, y: usize) {
        if self.next != Some(y) {
            (y..y + 2 * RADIUS).for_each(|row| self.take_in(frame, row.wrapping_sub(RADIUS)));
        }
    }

    fn score_row(&mut self, frame: &CpuFrame, y: usize, score: &mut [f32]) {
        self.take_in(frame, y + RADIUS);
        self.next = Some(y + 1);
        score_down::<RADIUS>(&self.rows, &self.taps, &self.squares, score);
    }

    /// Drops the top row, and adds the frame's row `y` at the bottom.
    fn take_in(&mut self, frame: &CpuFrame, y: usize) {
        self.rows.rotate_left(1);
        let (FilterSums { signal, information }, width) = (&mut self.rows[2 * RADIUS], frame.shape.width);
        if y >= frame.shape.height {
            signal.fill(0.0);
            return information.fill(0.0);
        }
        let [residual, weight] = [&frame.image, &frame.weight].map(|plane| &plane[y * width..][..width]);
        let FilterSums { signal: products, information: weights } = &mut self.padded;
        weigh(residual, weight, 1.0 / frame.state.noise, &mut products[RADIUS..], &mut weights[RADIUS..]);
        smooth_across::<RADIUS>(products, &self.taps, signal);
        smooth_across::<RADIUS>(weights, &self.squares, information);
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn weigh(residual: &[f32], weight: &[f32], per_sigma: f32, products: &mut [f32], weights: &mut [f32]) {
    for (((&value, &weight), product), copy) in residual.iter().zip(weight).zip(products).zip(weights) {
        // A plain copy would be split off as a call, and wait for memory by itself.
        (*product, *copy) = (weight * (or_zero(value) * per_sigma), or_zero(weight));
    }
}

/// `padded` starts one radius early.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn smooth_across<const RADIUS: usize>(padded: &[f32], taps: &FilterTaps, smoothed: &mut [f32]) {
    let lines = TapRows::<RADIUS>::new(smoothed.len(), |tap| &padded[tap..]);
    lines.apply(taps, smoothed, |_, sum| sum);
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn score_down<const RADIUS: usize>(
    rows: &[FilterSums],
    taps: &FilterTaps,
    squares: &FilterTaps,
    score: &mut [f32],
) {
    TapRows::<RADIUS>::new(score.len(), |tap| &rows[tap].information).apply(squares, score, |_, sum| sum);
    let normalised = |information: f32, signal: f32| {
        if information > 0.0 { signal / information.sqrt() } else { f32::NAN }
    };
    TapRows::<RADIUS>::new(score.len(), |tap| &rows[tap].signal).apply(taps, score, normalised);
}

/// The values that each tap of a symmetric filter meets, all cut to one length so that no index needs a check.
struct TapRows<'a, const RADIUS: usize> {
    centre: &'a [f32],
    /// From the centre outward.
    pairs: [[&'a [f32]; 2]; RADIUS],
}

impl<'a, const RADIUS: usize> TapRows<'a, RADIUS> {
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
