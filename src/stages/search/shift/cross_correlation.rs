//! Finds a jump of the field of any size, by cross-correlating binned copies of two frames.

use rayon::prelude::*;
use rustfft::num_complex::Complex32;
use rustfft::{FftDirection, FftPlanner};
use serde::{Deserialize, Serialize};

use crate::core::frame::Shape;
use crate::stages::common::image_view::{ImageView, or_zero};

/// Frames are binned until they have about this many pixels.
const BINNED_PIXELS: usize = 400 * 400;
/// With more binning, a peak could be further off than star matching searches.
const MAX_BIN: usize = 12;
/// Structure wider than this many binned pixels is background.
const BACKGROUND_RADIUS: usize = 6;
/// The least significance of a peak that is worth trying.
const MIN_PEAK_SIGMA: f32 = 5.5;
/// Several peaks are tried, since dust and the sensor's fixed pattern make one at zero shift.
const MAX_PEAKS: usize = 3;

/// A binned, high-pass filtered copy of a frame, with its bright stars compressed.
#[derive(Clone, Serialize, Deserialize)]
pub struct CorrelationImage {
    bin: usize,
    shape: Shape,
    #[serde(with = "crate::core::packed")]
    pixels: Vec<f32>,
}

impl CorrelationImage {
    pub fn new(image: ImageView, sky: f32, noise: f32) -> Self {
        let bin = (image.shape.pixels() / BINNED_PIXELS).isqrt().clamp(1, MAX_BIN);
        let shape =
            Shape { width: image.shape.width.div_ceil(bin), height: image.shape.height.div_ceil(bin) };
        let mut binned = vec![0.0; shape.pixels()];
        binned.par_chunks_mut(shape.width).enumerate().for_each(|(row, sums)| {
            for y in (row * bin..).take(bin) {
                for (sum, pixels) in sums.iter_mut().zip(image.row(y as i32).chunks(bin)) {
                    let light: f32 = pixels.iter().map(|pixel| or_zero((pixel - sky) / noise)).sum();
                    *sum += light / pixels.len() as f32;
                }
            }
        });
        // A moving object or a saturated star must not outweigh the rest of the field.
        binned.iter_mut().for_each(|value| *value = (0.2 * *value).clamp(-1e6, 1e6).asinh());
        let across = transposed(&row_means(&binned, shape.width), shape.width);
        let background = transposed(&row_means(&across, shape.height), shape.height);
        let pixels = binned.iter().zip(background).map(|(value, level)| value - level).collect();
        Self { bin, shape, pixels }
    }

    /// The likeliest shifts from this frame to `later`, best first, in the frames' own pixels.
    pub fn shifts_to(&self, later: &Self) -> Vec<[f64; 2]> {
        // The padding tells apart shifts of up to three quarters of the frame either way.
        let padded = |length: usize| (3 * length / 2).next_multiple_of(32);
        let shape = Shape { width: padded(self.shape.width), height: padded(self.shape.height) };
        let (before, after) = rayon::join(|| self.spectrum(shape), || later.spectrum(shape));
        // This is halfway to phase correlation, which sharpens the peak without amplifying empty frequencies
        // fully.
        let cross = after.iter().zip(before).map(|(after, before)| {
            let product = after * before.conj();
            product / product.norm().sqrt().max(1e-12)
        });
        let surface = fft_2d(cross.collect(), shape.height, FftDirection::Inverse);
        let surface: Vec<f32> = surface.iter().map(|value| value.re).collect();
        peaks(&surface, shape).into_iter().map(|peak| peak.map(|shift| shift * self.bin as f64)).collect()
    }

    fn spectrum(&self, shape: Shape) -> Vec<Complex32> {
        let mut padded = vec![Complex32::ZERO; shape.pixels()];
        for (row, source) in padded.chunks_mut(shape.width).zip(self.pixels.chunks(self.shape.width)) {
            row.iter_mut().zip(source).for_each(|(value, pixel)| value.re = *pixel);
        }
        fft_2d(padded, shape.width, FftDirection::Forward)
    }
}

/// The 2-D Fourier transform, transposed. Two of them restore the orientation.
fn fft_2d(mut values: Vec<Complex32>, width: usize, direction: FftDirection) -> Vec<Complex32> {
    let (mut planner, height) = (FftPlanner::new(), values.len() / width);
    planner.plan_fft(width, direction).process(&mut values);
    values = transposed(&values, width);
    planner.plan_fft(height, direction).process(&mut values);
    values
}

fn transposed<T: Copy>(values: &[T], width: usize) -> Vec<T> {
    (0..width).flat_map(|x| values[x..].iter().step_by(width).copied()).collect()
}

fn row_means(values: &[f32], width: usize) -> Vec<f32> {
    let mean_near = |row: &[f32], x: usize| {
        let near = &row[x.saturating_sub(BACKGROUND_RADIUS)..(x + BACKGROUND_RADIUS + 1).min(width)];
        near.iter().sum::<f32>() / near.len() as f32
    };
    values.chunks(width).flat_map(|row| (0..width).map(move |x| mean_near(row, x))).collect()
}

/// The highest local maxima of a periodic surface, each refined by a parabola.
fn peaks(surface: &[f32], shape: Shape) -> Vec<[f64; 2]> {
    let (width, height) = (shape.width as i64, shape.height as i64);
    let at = |x: i64, y: i64| surface[(y.rem_euclid(height) * width + x.rem_euclid(width)) as usize];
    let power: f64 = surface.iter().map(|&value| f64::from(value).powi(2)).sum();
    let threshold = MIN_PEAK_SIGMA * (power / surface.len() as f64).sqrt() as f32;
    let high = (0..).zip(surface).filter(|(_, value)| **value > threshold);
    let mut maxima: Vec<_> = high
        .map(|(index, &value)| (value, index % width, index / width))
        .filter(|&(value, x, y)| (-1..=1).all(|dy| (-1..=1).all(|dx| at(x + dx, y + dy) <= value)))
        .collect();
    maxima.sort_by(|a, b| b.0.total_cmp(&a.0));
    let shift_along = |index: i64, length: i64, [before, top, after]: [f32; 3]| {
        let vertex = or_zero(0.5 * (after - before) / (2.0 * top - before - after));
        (if 2 * index > length { index - length } else { index }) as f64 + f64::from(vertex)
    };
    let refined = |&(top, x, y): &(f32, i64, i64)| {
        [
            shift_along(x, width, [at(x - 1, y), top, at(x + 1, y)]),
            shift_along(y, height, [at(x, y - 1), top, at(x, y + 1)]),
        ]
    };
    maxima.iter().take(MAX_PEAKS).map(refined).collect()
}
