//! The matched filter for a Gaussian PSF, which is separable and symmetric.

use std::array::from_fn;

use multiversion::multiversion;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::profile::{NARROW_RADIUS, PsfProfile, WIDE_RADIUS};
use crate::backend::cpu::{self, LANES, STRIP_ROWS};
use crate::stages::common::workspace::CpuFrame;

/// The most rows that lie under the filter, down a strip.
const MOST_ROWS: usize = STRIP_ROWS + 2 * WIDE_RADIUS;
const _: () = assert!(WIDE_RADIUS <= LANES, "a row's spare vectors must hold its padding");

/// One half of a symmetric filter, from the centre outward.
type FilterTaps = [f32; WIDE_RADIUS + 1];

/// One of each for the two sums of the significance, `sum(g d w)` and `sum(g^2 w)`.
#[derive(Clone, Copy)]
struct BothSums<T> {
    signal: T,
    information: T,
}

/// Fills `score` with each pixel's significance. It is blank where every pixel under the filter is.
pub fn apply(frame: &CpuFrame, psf: &PsfProfile, score: &mut [f32]) {
    match psf.radius {
        NARROW_RADIUS => apply_with_radius::<NARROW_RADIUS>(frame, psf, score),
        _ => apply_with_radius::<WIDE_RADIUS>(frame, psf, score),
    }
}

fn apply_with_radius<const RADIUS: usize>(frame: &CpuFrame, psf: &PsfProfile, score: &mut [f32]) {
    let (arch, width) = (Arch::new(), frame.shape.width);
    let heights: FilterTaps = from_fn(|distance| psf.height(distance.min(RADIUS) as i32, 0));
    let taps = &BothSums { signal: heights, information: heights.map(|height| height * height) };
    let (stride, zeros) = (width.next_multiple_of(LANES) + 2 * LANES, vec![0.0; width]);
    let scratch = || [(); 2].map(|()| vec![0.0; STRIP_ROWS * stride]);
    cpu::bands(score, width).for_each_init(scratch, |[signal, information], (top, band)| {
        for (first, strip) in (top..).step_by(STRIP_ROWS).zip(band.chunks_mut(STRIP_ROWS * width)) {
            let [differences, weights] = [&frame.image, &frame.weight].map(|plane| {
                let row = |y: usize| plane.chunks_exact(width).nth(y.wrapping_sub(RADIUS)).unwrap_or(&zeros);
                from_fn(|n| row(first + n))
            });
            let below =
                |plane| <[f32]>::get(plane, (first + STRIP_ROWS + RADIUS) * width..).unwrap_or_default();
            arch.dispatch(StripFilter::<RADIUS> {
                differences,
                weights,
                inverse_noise: 1.0 / frame.state.noise,
                taps,
                sums: BothSums { signal, information },
                upcoming: [below(&frame.image), below(&frame.weight), strip],
            });
            for (start, score) in (LANES - RADIUS..).step_by(stride).zip(strip.chunks_exact_mut(width)) {
                score_across::<RADIUS>(&signal[start..], &information[start..], taps, score);
            }
        }
    });
}

/// Filters a strip down its columns. It is written in SIMD vectors, so that a column stays in registers.
struct StripFilter<'a, const RADIUS: usize> {
    /// From `RADIUS` above the strip.
    differences: [&'a [f32]; MOST_ROWS],
    weights: [&'a [f32]; MOST_ROWS],
    inverse_noise: f32,
    taps: &'a BothSums<FilterTaps>,
    /// Each of their rows has `LANES` zeros to either side.
    sums: BothSums<&'a mut [f32]>,
    /// A strip of each is prefetched meanwhile.
    upcoming: [&'a [f32]; 3],
}

impl<const RADIUS: usize> WithSimd for StripFilter<'_, RADIUS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let width = self.weights[0].len();
        let whole = width - width % S::F32_LANES;
        for x in (0..whole).step_by(S::F32_LANES) {
            cpu::prefetch_strips(&self.upcoming, x..x + S::F32_LANES);
            self.filter_column(simd, x, |row| S::as_simd_f32s(&row[x..x + S::F32_LANES]).0[0]);
        }
        if whole < width {
            self.filter_column(simd, whole, |row| simd.partial_load_f32s(&row[whole..]));
        }
    }
}

impl<const RADIUS: usize> StripFilter<'_, RADIUS> {
    /// Filters the vector at `x`, which `load` takes from a row.
    #[inline(always)]
    fn filter_column<S: Simd>(&mut self, simd: S, x: usize, load: impl Fn(&[f32]) -> S::f32s) {
        let (zero, mut column) = (simd.splat_f32s(0.0), [simd.splat_f32s(0.0); MOST_ROWS]);
        for (weight, row) in column[..STRIP_ROWS + 2 * RADIUS].iter_mut().zip(&self.weights) {
            *weight = load(row);
        }
        smooth_down::<S, RADIUS>(simd, &column, &self.taps.information, x, self.sums.information);
        for (value, row) in column[..STRIP_ROWS + 2 * RADIUS].iter_mut().zip(&self.differences) {
            let sigmas = simd.mul_f32s(load(row), simd.splat_f32s(self.inverse_noise));
            *value = simd.select_f32s(simd.equal_f32s(sigmas, sigmas), simd.mul_f32s(*value, sigmas), zero);
        }
        smooth_down::<S, RADIUS>(simd, &column, &self.taps.signal, x, self.sums.signal);
    }
}

#[inline(always)]
fn smooth_down<S: Simd, const RADIUS: usize>(
    simd: S,
    column: &[S::f32s; MOST_ROWS],
    taps: &FilterTaps,
    x: usize,
    strip: &mut [f32],
) {
    let stride = strip.len() / STRIP_ROWS;
    for row in 0..STRIP_ROWS {
        let mut sum = simd.mul_f32s(simd.splat_f32s(taps[0]), column[row + RADIUS]);
        for distance in 1..RADIUS + 1 {
            let pair = simd.add_f32s(column[row + RADIUS - distance], column[row + RADIUS + distance]);
            sum = simd.add_f32s(sum, simd.mul_f32s(simd.splat_f32s(taps[distance]), pair));
        }
        S::as_mut_simd_f32s(&mut strip[row * stride + LANES + x..][..S::F32_LANES]).0[0] = sum;
    }
}

/// Filters a row of both sums along itself. They start one radius early.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn score_across<const RADIUS: usize>(
    signal: &[f32],
    information: &[f32],
    taps: &BothSums<FilterTaps>,
    score: &mut [f32],
) {
    let smoothed = |values: &[f32], taps: &FilterTaps| {
        let pair = |distance: usize| taps[distance] * (values[RADIUS - distance] + values[RADIUS + distance]);
        (1..RADIUS + 1).fold(taps[0] * values[RADIUS], |sum, distance| sum + pair(distance))
    };
    let windows = signal.windows(2 * RADIUS + 1).zip(information.windows(2 * RADIUS + 1));
    for (score, (signal, information)) in score.iter_mut().zip(windows) {
        let (signal, information) =
            (smoothed(signal, &taps.signal), smoothed(information, &taps.information));
        *score = if information > 0.0 { signal / information.sqrt() } else { f32::NAN };
    }
}
