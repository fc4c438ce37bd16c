//! Measures the level and the noise of a mesh's cells on the CPU: a first guess from the median and the spread of 32
//! samples, then two rounds of clipping. Each step is taken for several cells at once.

use std::array::from_fn;
use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;

use super::image_view::{ImageView, at_least};
use super::lane_samples::LaneSamples;
use crate::backend::cpu::{LANES, total};

/// Side of a cell, in pixels.
pub const MESH_CELL_SIDE: usize = 32;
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

/// Where too little is known.
pub const BLANK_CELL: MeshCell = MeshCell { level: f32::NAN, noise: f32::NAN };

/// Measures the cells of one image.
pub struct CellEstimator<'a> {
    /// The image, with blanks added if it is narrower than a cell.
    pixels: Cow<'a, [f32]>,
    width: usize,
    /// Rows that are looked at in each cell, and pixels from one to the next.
    rows: usize,
    stride: usize,
    /// From a cell's first pixel to its first samples: one from every row and every column.
    samples: [usize; MESH_CELL_SIDE],
    floor: f32,
}

impl<'a> CellEstimator<'a> {
    /// It looks at every `step`th row, and takes no noise to be below `floor`.
    pub fn new(image: ImageView<'a>, step: usize, floor: f32) -> Self {
        let (columns, rows) = (image.shape.width.min(MESH_CELL_SIDE), image.shape.height.min(MESH_CELL_SIDE));
        let widened =
            |row: &'a [f32]| row.iter().copied().chain([f32::NAN; MESH_CELL_SIDE]).take(MESH_CELL_SIDE);
        let pixels = match columns {
            MESH_CELL_SIDE => Cow::Borrowed(image.pixels),
            _ => image.pixels.chunks(columns).flat_map(widened).collect(),
        };
        let width = image.shape.width.max(MESH_CELL_SIDE);
        let stride = step * width;
        let samples = from_fn(|n| n * 13 % MESH_CELL_SIDE % rows / step * stride + n % columns);
        Self { pixels, width, rows: rows.div_ceil(step), stride, samples, floor }
    }

    /// Measures the `cells` that start in the row `top`. `left_of` gives the first column of each.
    pub fn measure_row(&self, top: usize, left_of: impl Fn(usize) -> usize, cells: &mut [MeshCell]) {
        let pixels = &self.pixels[top * self.width..];
        // They come into the cache faster in the image's own order than cell by cell.
        for row in pixels.chunks(self.stride).take(self.rows) {
            let lines = row[..self.width].as_chunks::<LANES>().0;
            std::hint::black_box(lines.iter().fold(0, |bits, line| bits | line[0].to_bits()));
        }
        for (first, cells) in (0..).step_by(LANES).zip(cells.chunks_mut(LANES)) {
            let corners = from_fn(|lane| &pixels[left_of(first + lane.min(cells.len() - 1))..]);
            measure_cells(self, &corners, cells);
        }
    }
}

/// Each of the `corners` starts at a cell's top left pixel.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn measure_cells(estimator: &CellEstimator, corners: &[&[f32]; LANES], cells: &mut [MeshCell]) {
    let mut samples = LaneSamples([[0.0; LANES]; MESH_CELL_SIDE]);
    for (lane, pixels) in corners.iter().enumerate() {
        samples
            .0
            .iter_mut()
            .zip(&estimator.samples)
            .for_each(|(lanes, &offset)| lanes[lane] = pixels[offset]);
    }
    let known = samples.known();
    let [mut levels, mut noises] = samples.medians_and_deviations(known.map(|known| known * 2 / 3));
    let floors = levels.map(|level| at_least(FLOAT_RESOLUTION * level.abs(), estimator.floor));
    (0..LANES).for_each(|lane| noises[lane] = at_least(noises[lane], 2.0 * floors[lane]));
    for _ in 0..2 {
        let [mut counts, mut sums, mut squares] = [[0.0; LANES]; 3];
        for lane in 0..cells.len() {
            [counts[lane], sums[lane], squares[lane]] =
                clipped_sums(estimator, corners[lane], levels[lane], 1.0 / noises[lane]);
        }
        for lane in 0..LANES {
            let (count, noise) = (at_least(counts[lane], 1.0), noises[lane]);
            let mean = sums[lane] / count;
            levels[lane] += mean * noise;
            noises[lane] =
                at_least(noise * (squares[lane] / count - mean * mean).sqrt() / CLIPPED_SIGMA, floors[lane]);
        }
    }
    for (lane, cell) in cells.iter_mut().enumerate() {
        let is_known = known[lane] as usize >= MIN_CELL_SAMPLES;
        *cell = if is_known { MeshCell { level: levels[lane], noise: noises[lane] } } else { BLANK_CELL };
    }
}

/// How many pixels are within `CELL_CLIP_SIGMAS` sigma of `level`, and the sums of their deviations and of the squares.
#[inline(always)]
fn clipped_sums(estimator: &CellEstimator, pixels: &[f32], level: f32, per_sigma: f32) -> [f32; 3] {
    let [mut count, mut sum, mut squares] = [[0.0; LANES]; 3];
    for row in 0..estimator.rows {
        for values in pixels[row * estimator.stride..][..MESH_CELL_SIDE].as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let deviation = (values[lane] - level) * per_sigma;
                let inside = deviation.abs() <= CELL_CLIP_SIGMAS;
                let deviation = if inside { deviation } else { 0.0 };
                count[lane] += if inside { 1.0 } else { -0.0 };
                sum[lane] += deviation;
                squares[lane] += deviation * deviation;
            }
        }
    }
    [total(count), total(sum), total(squares)]
}

crate::core::share_with_cuda!("mesh_cells");
