//! Rectangles of a frame's pixels: how they are cut out, and resampled onto another frame's.

use std::array::from_fn;

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::profile::PixelPlaces;
use crate::backend::cpu;
use crate::core::frame::{RawImage, Shape};
use crate::stages::common::image_view::at_least;
use crate::stages::common::motion::{Vector, advance, between};
use crate::stages::search::calibrate::MasterFrames;

/// A stamp is binned until it has at most this many cells.
const MAX_CELLS: f64 = 65_536.0;
/// It is also binned as long as its object stays this many cells wide.
const CELLS_PER_WIDTH: f64 = 2.0;
/// Cubic interpolation reads this many cells to either side.
const INTERPOLATION_REACH: f64 = 2.0;
/// A map that departs from a shift by less than this many cells is taken for one.
const NEGLIGIBLE_WARP: f64 = 0.05;
/// A hot pixel stands this many sigma above its neighbours, and spreads less than this share of what a star does.
const SPIKE_SIGMAS: f32 = 5.0;
const SPIKE_SPREAD: f32 = 0.5;
/// It does so even if noise has taken this many sigma from its neighbours, as it may from those of a bright object.
const SPREAD_SIGMAS: f32 = 3.0;

/// A rectangle of square cells on the input's pixels.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Grid {
    /// The first pixel of its first cell.
    pub corner: [i32; 2],
    /// Pixels along a cell's side.
    pub bin: usize,
    /// In cells.
    pub shape: Shape,
}

impl Grid {
    /// The grid that reaches so far from a centre along either axis, for an object of this width.
    pub fn around(centre: Vector, reach: Vector, width: f64, least_bin: usize) -> Self {
        let bin = (width / CELLS_PER_WIDTH).max((4.0 * reach[0] * reach[1] / MAX_CELLS).sqrt().ceil());
        Self::binned_around(centre, reach, (bin as usize).max(least_bin))
    }

    fn binned_around(centre: Vector, reach: Vector, bin: usize) -> Self {
        let [across, down] = reach.map(|reach| (reach / bin as f64).ceil() as usize);
        let first =
            |centre: f64, cells: usize| (centre - (cells as f64 + 0.5) * bin as f64 + 1.0).floor() as i32;
        let corner = [first(centre[0], across), first(centre[1], down)];
        Self { corner, bin, shape: Shape { width: 2 * across + 1, height: 2 * down + 1 } }
    }

    /// The input position of a column and row of cells.
    pub fn position(&self, cell: Vector) -> Vector {
        from_fn(|axis| f64::from(self.corner[axis]) + (cell[axis] + 0.5) * self.bin as f64 - 0.5)
    }

    /// The reverse.
    pub fn cell(&self, position: Vector) -> Vector {
        from_fn(|axis| (position[axis] + 0.5 - f64::from(self.corner[axis])) / self.bin as f64 - 0.5)
    }

    /// The map from its cells to the input's pixels.
    pub fn map(&self) -> CellMap {
        let bin = self.bin as f64;
        CellMap { origin: self.position([0.0; 2]), steps: [[bin, 0.0], [0.0, bin]] }
    }
}

/// Where the cells of a grid lie in some frame.
#[derive(Clone, Copy)]
pub struct CellMap {
    /// The first cell.
    origin: Vector,
    /// To the next cell of a row, and to the next row.
    steps: [Vector; 2],
}

impl CellMap {
    /// The map that agrees with `to_other` in the middle of a grid, if that is defined there.
    pub fn through(grid: &Grid, to_other: impl Fn(Vector) -> Option<Vector>) -> Option<Self> {
        let [x, y] = grid.shape.centre();
        let at = |cell| to_other(grid.position(cell));
        let (middle, ends) = (at([x, y])?, [at([2.0 * x + 1.0, y])?, at([x, 2.0 * y + 1.0])?]);
        let steps = [(ends[0], x), (ends[1], y)]
            .map(|(end, half)| between(middle, end).map(|part| part / (half + 1.0)));
        let is_sane = steps.as_flattened().iter().all(|part| part.abs() < 2.0 * grid.bin as f64);
        is_sane.then(|| Self { origin: advance(advance(middle, steps[0], -x), steps[1], -y), steps })
    }

    pub fn at(&self, [x, y]: Vector) -> Vector {
        advance(advance(self.origin, self.steps[0], x), self.steps[1], y)
    }

    /// The places of all cells of this shape, row after row, with the `blur` of their binning.
    pub fn places(&self, shape: Shape, blur: f32) -> PixelPlaces {
        let [across, down] = self.steps.map(|step| step.map(|part| part as f32));
        let [x, y] = [0, 1].map(|axis| {
            let mut offsets = Vec::with_capacity(shape.pixels());
            for row in 0..shape.height as i32 {
                let start = row as f32 * down[axis];
                offsets.extend((0..shape.width as i32).map(|column| start + column as f32 * across[axis]));
            }
            offsets
        });
        PixelPlaces { origin: self.origin, x, y, blur }
    }
}

/// The mean of each cell of a grid, in calibrated input units. What the frame lacks is blank.
#[derive(Clone, Serialize, Deserialize)]
pub struct RawStamp {
    pub grid: Grid,
    #[serde(with = "crate::core::packed")]
    pub values: Vec<f32>,
    /// The cells that hold a saturated pixel, in order.
    #[serde(with = "crate::core::packed")]
    pub clipped: Vec<u32>,
}

/// A frame's raw pixels, with what it takes to clean them.
#[derive(Clone, Copy)]
pub struct StampCutter<'a> {
    pub image: &'a RawImage,
    pub masters: Option<&'a MasterFrames>,
    /// The part that the stages use.
    pub used: Grid,
    /// The noise of one pixel.
    pub noise: f32,
    /// The value from which a pixel is saturated.
    pub saturation: f32,
    /// The light one pixel from a star's peak as a share of the peak's, if hot pixels are to be taken out.
    pub falloff: Option<f32>,
}

impl StampCutter<'_> {
    pub fn cut(&self, grid: Grid) -> RawStamp {
        let (Shape { width, height }, bin) = (grid.shape, grid.bin);
        let shape = Shape { width: width * bin, height: height * bin };
        let pixels = self.clean_pixels(grid.corner, shape);
        let (saturation, mut clipped) = (self.saturation_among(&pixels), Vec::new());
        if pixels.iter().fold(false, |any, &value| any | (value >= saturation)) {
            let saturated = (0..pixels.len()).filter(|&pixel| pixels[pixel] >= saturation);
            clipped
                .extend(saturated.map(|at| (at / shape.width / bin * width + at % shape.width / bin) as u32));
            clipped.sort_unstable();
            clipped.dedup();
        }
        RawStamp { grid, values: binned(pixels, grid), clipped }
    }

    /// The frame's values at the cells of another frame's `grid`, which `map` places in this one.
    pub fn resample(&self, grid: &Grid, map: &CellMap) -> Vec<f32> {
        let (half, bin) = (grid.shape.centre(), grid.bin as f64);
        let extent = |steps: [Vector; 2]| -> Vector {
            from_fn(|axis| half[0] * steps[0][axis].abs() + half[1] * steps[1][axis].abs())
        };
        let reach = extent(map.steps).map(|part| part + (INTERPOLATION_REACH + 0.5) * bin);
        let source = Grid::binned_around(map.at(half), reach, grid.bin);
        let shape = Shape { width: source.shape.width * grid.bin, height: source.shape.height * grid.bin };
        let values = binned(self.clean_pixels(source.corner, shape), source);
        let warp = extent(from_fn(|axis| between(grid.map().steps[axis], map.steps[axis])));
        if warp[0].max(warp[1]) < NEGLIGIBLE_WARP * bin {
            return shifted(
                &values,
                source.shape.width,
                between(half, source.cell(map.at(half))),
                grid.shape,
            );
        }
        let cells =
            (0..grid.shape.height).flat_map(|y| (0..grid.shape.width).map(move |x| [x as f64, y as f64]));
        cells.map(|cell| interpolated(&values, source.shape.width, source.cell(map.at(cell)))).collect()
    }

    /// The calibrated pixels of a rectangle, without the hot ones.
    fn clean_pixels(&self, corner: [i32; 2], shape: Shape) -> Vec<f32> {
        let Some(falloff) = self.falloff else { return self.pixels(corner, shape) };
        let wider = Shape { width: shape.width + 2, height: shape.height + 2 };
        let pixels = self.pixels(corner.map(|part| part.saturating_sub(1)), wider);
        despiked(&pixels, shape, self.noise, SPIKE_SPREAD * falloff / (1.0 + falloff))
    }

    fn pixels(&self, corner: [i32; 2], shape: Shape) -> Vec<f32> {
        let (RawImage { shape: frame, encoding, bytes }, used) = (self.image, self.used);
        let overlap = |axis: usize, length: usize, used_cells: usize| {
            let (start, first) = (i64::from(corner[axis]), i64::from(used.corner[axis]));
            start.max(first)..(start + length as i64).min(first + (used_cells * used.bin) as i64)
        };
        let bytes = &bytes[..];
        let columns = overlap(0, shape.width, used.shape.width);
        let mut pixels = vec![f32::NAN; shape.pixels()];
        let rows = overlap(1, shape.height, used.shape.height).filter(|_| !columns.is_empty());
        // No row is in the cache, and waiting for each in turn would take most of the time.
        for (y, x) in rows.clone().flat_map(|y| [(y, columns.start), (y, columns.end - 1)]) {
            cpu::prefetch(bytes, (y as usize * frame.width + x as usize) * encoding.sample.bytes());
        }
        for y in rows {
            let [left, top] = [columns.start - i64::from(corner[0]), y - i64::from(corner[1])];
            let row = &mut pixels[top as usize * shape.width + left as usize..];
            let row = &mut row[..(columns.end - columns.start) as usize];
            let first = y as usize * frame.width + columns.start as usize;
            encoding.decode(&bytes[first * encoding.sample.bytes()..], row);
            self.masters.inspect(|masters| masters.correct_from(first, row));
        }
        pixels
    }

    /// A sensor may clip below its type's limit, which the stages know only if it has clipped a star.
    fn saturation_among(&self, pixels: &[f32]) -> f32 {
        /// So many pixels with the highest value are a plateau, if that is this many sigma above the lowest.
        const PLATEAU_PIXELS: usize = 6;
        const PLATEAU_SIGMAS: f32 = 40.0;
        let (bottom, top) =
            pixels.iter().fold((f32::MAX, f32::MIN), |(low, high), &value| (low.min(value), high.max(value)));
        let is_plateau = top - bottom > PLATEAU_SIGMAS * self.noise
            && pixels.iter().filter(|&&value| value == top).count() >= PLATEAU_PIXELS;
        if is_plateau { top.min(self.saturation) } else { self.saturation }
    }
}

/// The mean of the pixels of each cell that are not blank.
fn binned(pixels: Vec<f32>, Grid { bin, shape, .. }: Grid) -> Vec<f32> {
    if bin == 1 {
        return pixels;
    }
    let mut cells = vec![(0.0, 0.0); shape.pixels()];
    for (y, row) in pixels.chunks(shape.width * bin).enumerate() {
        for ((sum, count), run) in cells[y / bin * shape.width..].iter_mut().zip(row.chunks(bin)) {
            for value in run.iter().filter(|value| !value.is_nan()) {
                (*sum, *count) = (*sum + value, *count + 1.0);
            }
        }
    }
    cells.into_iter().map(|(sum, count)| sum / count).collect()
}

/// The pixels within a margin of one. Those that are sharper than the optics allow are interpolated.
#[multiversion(targets("x86_64+avx2"))]
fn despiked(pixels: &[f32], Shape { width, height }: Shape, noise: f32, max_spread: f32) -> Vec<f32> {
    #[inline(always)]
    fn sorted(one: f32, other: f32) -> (f32, f32) {
        (-at_least(-one, -other), at_least(one, other))
    }
    let (stride, mut cleaned) = (width + 2, vec![0.0; width * height]);
    for (y, row) in cleaned.chunks_exact_mut(width).enumerate() {
        let line = |down: usize, right: usize| &pixels[(y + down) * stride + right..][..width];
        let (nw, n, ne, w, middle) = (line(0, 0), line(0, 1), line(0, 2), line(1, 0), line(1, 1));
        let (e, sw, s, se) = (line(1, 2), line(2, 0), line(2, 1), line(2, 2));
        for x in 0..width {
            let ((low, high), (other_low, other_high)) = (sorted(n[x], s[x]), sorted(w[x], e[x]));
            let side = 0.5 * (sorted(low, other_low).1 + sorted(high, other_high).0);
            // The two darkest corners, since a star's peak or a thin trail may lie toward the others.
            let apart = sorted(nw[x], ne[x]).0 + sorted(sw[x], se[x]).0;
            let floor = 0.5 * sorted(apart, sorted(nw[x] + ne[x], sw[x] + se[x]).0).0;
            let is_spike = (middle[x] - side > SPIKE_SIGMAS * noise)
                & (side - floor + SPREAD_SIGMAS * noise < max_spread * (middle[x] - floor));
            row[x] = if is_spike { side } else { middle[x] };
        }
    }
    cleaned
}

/// The first of the four samples around a place, and their Catmull-Rom weights.
#[inline(always)]
fn cubic_taps(place: f64) -> (usize, [f32; 4]) {
    let (first, t) = (place as usize - 1, (place - (place as usize) as f64) as f32);
    let (near, u) = (|t: f32| 1.0 + t * t * (1.5 * t - 2.5), 1.0 - t);
    (first, [-0.5 * t * u * u, near(t), near(u), -0.5 * u * t * t])
}

#[inline(always)]
fn blend(taps: [f32; 4], sample: impl Fn(usize) -> f32) -> f32 {
    (taps[0] * sample(0) + taps[1] * sample(1)) + (taps[2] * sample(2) + taps[3] * sample(3))
}

fn interpolated(values: &[f32], stride: usize, [x, y]: Vector) -> f32 {
    let ((left, across), (top, down)) = (cubic_taps(x), cubic_taps(y));
    blend(down, |row| blend(across, |column| values[(top + row) * stride + left + column]))
}

/// The values at the cells of a rectangle whose first cell is at `start`.
#[multiversion(targets("x86_64+avx2"))]
fn shifted(values: &[f32], stride: usize, start: Vector, Shape { width, height }: Shape) -> Vec<f32> {
    let ((left, across), (top, down)) = (cubic_taps(start[0]), cubic_taps(start[1]));
    let (mut rows, mut result) = (vec![0.0; (height + 3) * width], vec![0.0; height * width]);
    for (y, row) in rows.chunks_exact_mut(width).enumerate() {
        let line = &values[(top + y) * stride + left..][..width + 3];
        (0..width).for_each(|x| row[x] = blend(across, |tap| line[x + tap]));
    }
    let lines: [&[f32]; 4] = from_fn(|tap| &rows[tap * width..][..result.len()]);
    result.iter_mut().enumerate().for_each(|(cell, value)| *value = blend(down, |tap| lines[tap][cell]));
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::buffer::BufferPool;
    use crate::core::frame::{SampleEncoding, SampleType};

    #[test]
    fn a_ramp_is_resampled_at_any_turn_and_binning_without_its_hot_pixel() {
        let shape = Shape { width: 90, height: 80 };
        let ramp = |[x, y]: Vector| (0.2 * x + 0.1 * y) as f32;
        let mut values =
            Vec::from_iter((0..shape.pixels()).map(|at| ramp([at % 90, at / 90].map(|n| n as f64))));
        values[40 * 90 + 45] = 1e4;
        let mut bytes = BufferPool::on_heap().take(4 * values.len()).unwrap();
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        let image = RawImage { shape, encoding: SampleEncoding::plain(SampleType::F32), bytes };
        let used = Grid { corner: [0; 2], bin: 1, shape };
        let cutter = StampCutter {
            image: &image,
            masters: None,
            used,
            noise: 1.0,
            saturation: 1e5,
            falloff: Some(0.7),
        };
        for (bin, angle) in [(1, 0.0), (2, 0.0), (1, 0.7), (3, 3.1_f64)] {
            let (grid, (sin, cos)) = (Grid::around([5.2, -3.7], [9.0, 6.0], 1.0, bin), angle.sin_cos());
            let turn = |[x, y]: Vector| [42.3 + cos * x - sin * y, 41.6 + sin * x + cos * y];
            let map = CellMap::through(&grid, |position| Some(turn(position))).unwrap();
            for (at, value) in cutter.resample(&grid, &map).into_iter().enumerate() {
                let cell = [at % grid.shape.width, at / grid.shape.width].map(|n| n as f64);
                assert!((value - ramp(turn(grid.position(cell)))).abs() < 1e-3, "{bin}, {angle}");
            }
        }
        let outside = cutter.cut(Grid::around([0.0, -40.0], [5.0; 2], 1.0, 1));
        assert!(outside.values.iter().all(|value| value.is_nan()));
    }
}
