//! The level and the noise of one cell of a mesh. Mirrors `kernels/cell.cuh`.

use std::array::from_fn;
use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;

use super::image_view::{ImageView, at_least};
use crate::backend::cpu::total;

/// Side of a cell, in pixels.
pub const CELL: usize = 32;
/// A cell needs this many of its 32 first samples to be known.
const MIN_CELL_SAMPLES: usize = 6;
/// Pixels further than this many sigma from a cell's level are ignored.
const CELL_CLIP_SIGMAS: f32 = 3.0;
/// What is left of a Gaussian's sigma after that clipping.
const CLIPPED_SIGMA: f32 = 0.985;
/// Noise below this share of the level is rounding.
const FLOAT_RESOLUTION: f32 = 1e-6;

/// The level and the noise of a part of an image.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct MeshCell {
    /// Clipped mean.
    pub level: f32,
    /// Clipped standard deviation.
    pub noise: f32,
}

/// Measures the cells of one image.
pub struct CellEstimator<'a> {
    /// The image, with blanks added if it is narrower than a cell.
    pixels: Cow<'a, [f32]>,
    width: usize,
    /// Rows that are looked at in each cell, and pixels from one to the next.
    rows: usize,
    stride: usize,
    /// From a cell's first pixel to its first samples: one from every row and every column.
    samples: [usize; CELL],
    floor: f32,
}

impl<'a> CellEstimator<'a> {
    /// It looks at every `step`th row, and takes no noise to be below `floor`.
    pub fn new(image: ImageView<'a>, step: usize, floor: f32) -> Self {
        let (columns, rows) = (image.shape.width.min(CELL), image.shape.height.min(CELL));
        let widened = |row: &'a [f32]| row.iter().copied().chain([f32::NAN; CELL]).take(CELL);
        let pixels = match columns {
            CELL => Cow::Borrowed(image.pixels),
            _ => image.pixels.chunks(columns).flat_map(widened).collect(),
        };
        let width = image.shape.width.max(CELL);
        let stride = step * width;
        let samples = from_fn(|n| n * 13 % CELL % rows / step * stride + n % columns);
        Self { pixels, width, rows: rows.div_ceil(step), stride, samples, floor }
    }

    /// Brings a row of cells into the cache. That is faster in the image's own order than cell by cell.
    pub fn fetch(&self, top: usize) {
        const CACHE_LINE: usize = 16;
        for row in self.pixels[top * self.width..].chunks(self.stride).take(self.rows) {
            let lines = row[..self.width].as_chunks::<CACHE_LINE>().0;
            std::hint::black_box(lines.iter().fold(0, |bits, line| bits | line[0].to_bits()));
        }
    }

    /// The cell with this top left pixel.
    pub fn measure(&self, [left, top]: [usize; 2]) -> MeshCell {
        measure(self, &self.pixels[top * self.width + left..])
    }
}

/// A first guess from the median and spread of 32 samples, then two rounds of clipping.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn measure(gauge: &CellEstimator, pixels: &[f32]) -> MeshCell {
    let mut samples = [0.0; CELL];
    for (sample, &offset) in samples.iter_mut().zip(&gauge.samples) {
        *sample = pixels[offset];
    }
    let known = count_known(&samples);
    if known < MIN_CELL_SAMPLES {
        return MeshCell { level: f32::NAN, noise: f32::NAN };
    }
    let mut level = ranked(&samples, known / 2);
    let floor = gauge.floor.max(FLOAT_RESOLUTION * level.abs());
    for sample in &mut samples {
        *sample = (*sample - level).abs();
    }
    let mut noise = ranked(&samples, known * 2 / 3).max(2.0 * floor);
    for _ in 0..2 {
        let [count, sum, squares] = clipped_sums(gauge, pixels, level, 1.0 / noise);
        let count = count.max(1.0);
        let mean = sum / count;
        level += mean * noise;
        noise = at_least(noise * (squares / count - mean * mean).sqrt() / CLIPPED_SIGMA, floor);
    }
    MeshCell { level, noise }
}

/// How many pixels are within `CELL_CLIP_SIGMAS` sigma of `level`, and the sums of their deviations and of the squares.
#[inline(always)]
fn clipped_sums(gauge: &CellEstimator, pixels: &[f32], level: f32, per_sigma: f32) -> [f32; 3] {
    const LANES: usize = 16;
    let (mut count, mut sum, mut squares) = ([0u32; LANES], [0.0; LANES], [0.0; LANES]);
    for row in 0..gauge.rows {
        for values in pixels[row * gauge.stride..][..CELL].as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let deviation = (values[lane] - level) * per_sigma;
                let inside = deviation.abs() <= CELL_CLIP_SIGMAS;
                let deviation = if inside { deviation } else { 0.0 };
                count[lane] += u32::from(inside);
                sum[lane] += deviation;
                squares[lane] += deviation * deviation;
            }
        }
    }
    [total(count.map(|count| count as f32)), total(sum), total(squares)]
}

/// The median of a few values, blanks aside.
#[inline(always)]
pub fn median_of<const N: usize>(values: [f32; N]) -> f32 {
    match count_known(&values) {
        0 => f32::NAN,
        known => ranked(&values, known / 2),
    }
}

#[inline(always)]
fn count_known(values: &[f32]) -> usize {
    values.iter().map(|value| u32::from(!value.is_nan())).sum::<u32>() as usize
}

/// The value that has `rank` others below it; blanks rank nowhere. Counting vectorises, and sorting does not.
#[inline(always)]
fn ranked<const N: usize>(values: &[f32; N], rank: usize) -> f32 {
    let mut below = [0; N];
    for &other in values {
        // Seeing where it comes from, the optimiser would vectorise the outer loop, at several times the cost.
        let other = std::hint::black_box(other);
        for lane in 0..N {
            below[lane] += i32::from(other < values[lane]);
        }
    }
    let mut best = i32::MIN;
    for lane in 0..N {
        let is_low_enough = (below[lane] <= rank as i32) & !values[lane].is_nan();
        best = best.max(if is_low_enough { ordered(values[lane].to_bits() as i32) } else { i32::MIN });
    }
    f32::from_bits(ordered(best) as u32)
}

/// From a float's bits to an integer that sorts as it does, and back. Only the maximum of integers vectorises.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

crate::core::share_with_cuda!("cell");
