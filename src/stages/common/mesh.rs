//! A smooth map of an image's background level and noise, from robust statistics of 32x32 cells.
//!
//! The cells are spread evenly from edge to edge, overlapping a little where the size is no multiple
//! of 32, and the map is bilinear between their centres. The GPU's version is `kernels/mesh.cuh`.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::image_view::{ImageView, median, or_zero};
use super::mesh_cells::{BLANK_CELL, CellEstimator};
pub use super::mesh_cells::{MESH_CELL_SIDE, MeshCell};
use super::workspace::CudaFrame;
use crate::backend::cpu;
use crate::backend::cuda::{self, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;
use crate::core::statistics::{from_sortable, sortable};

/// The most cells that the whole image's medians look at.
const SUMMARY_CELLS: usize = 256;
/// The least noise of a significance image, which should have 1.
const MIN_SCORE_NOISE: f32 = 0.7;
/// Every fourth row is plenty for a rough sky, and for significances, which are smooth.
const SPARSE_ROW_STEP: usize = 4;
/// Levels are extrapolated this many cells beyond the outermost cell's centre.
const LEVEL_EXTRAPOLATION: f32 = 0.5;
/// The cells that lie two away from one.
const RING_CELLS: usize = 16;
/// A cell under an object differs from those by this share of the noise, which is four times a level's error,
/// and by this many times their own median deviation.
const OBJECT_LEVEL: f32 = 0.125;
const OBJECT_CONTRAST: f32 = 6.0;
/// Rows with offsets leave errors of up to this share of the noise in the sky's levels, which are no objects.
const BANDED_OBJECT_LEVEL: f32 = 0.75;
/// It also differs by this share of the noise that it adds, unlike a swaying tree, which is as often dark as bright.
const OBJECT_NOISE_SHARE: f32 = 0.4;

/// What an image holds, which decides how its mesh is finished.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MeshKind {
    /// Stars and sky. Levels are medians of 3x3 cells, so that a bright star's halo is not sky.
    Sky,
    /// A difference image.
    Residual,
    /// A significance image.
    Score,
}

/// The cells along one side of an image.
#[repr(C)]
#[derive(Clone, Copy)]
struct MeshAxis {
    cells: i32,
    /// Pixels from one cell to the next.
    spacing: f32,
}

impl MeshAxis {
    fn new(length: usize) -> Self {
        let cells = length.div_ceil(MESH_CELL_SIDE);
        let spacing = if cells > 1 {
            (length - MESH_CELL_SIDE) as f32 / (cells - 1) as f32
        } else {
            MESH_CELL_SIDE as f32
        };
        Self { cells: cells as i32, spacing }
    }

    fn first_pixel(self, cell: usize) -> usize {
        (cell as f32 * self.spacing + 0.5) as usize
    }

    fn locate(self, pixel: usize) -> CellInterpolation {
        let position = (pixel as f32 - 0.5 * (MESH_CELL_SIDE - 1) as f32) / self.spacing;
        let before = (position as i32).clamp(0, (self.cells - 2).max(0));
        let after = (before + 1).min(self.cells - 1);
        CellInterpolation { cells: [before as usize, after as usize], share: position - before as f32 }
    }
}

/// A place between two cells' centres.
#[derive(Clone, Copy)]
struct CellInterpolation {
    cells: [usize; 2],
    share: f32,
}

impl CellInterpolation {
    /// Levels follow their slope out to the image's edge.
    #[inline(always)]
    fn level(self, before: f32, after: f32) -> f32 {
        before + self.share.clamp(-LEVEL_EXTRAPOLATION, 1.0 + LEVEL_EXTRAPOLATION) * (after - before)
    }

    /// Noise does not, so that it stays positive.
    #[inline(always)]
    fn noise(self, before: f32, after: f32) -> f32 {
        before + self.share.clamp(0.0, 1.0) * (after - before)
    }
}

/// A mesh in host memory.
pub struct CpuMesh {
    width: usize,
    across: MeshAxis,
    down: MeshAxis,
    /// The runs of columns that lie between the same two cells, with each column's share.
    spans: Vec<([usize; 2], Vec<f32>)>,
    /// As they were measured, row after row; blank where too little is known.
    pub cells: Vec<MeshCell>,
    /// Each row of cells, interpolated to the image's width.
    levels: Vec<f32>,
    noises: Vec<f32>,
    /// The medians over the image.
    pub typical: MeshCell,
    /// Whether the rows of the frame had offsets.
    pub is_banded: bool,
}

impl CpuMesh {
    /// Allocates a mesh for images of this shape.
    pub fn new(shape: Shape, arena: &mut cpu::CpuArena) -> Result<Self> {
        let (across, down) = (MeshAxis::new(shape.width), MeshAxis::new(shape.height));
        let columns: Vec<CellInterpolation> = (0..shape.width).map(|x| across.locate(x)).collect();
        let span = |run: &[CellInterpolation]| (run[0].cells, run.iter().map(|place| place.share).collect());
        Ok(Self {
            width: shape.width,
            across,
            down,
            spans: columns.chunk_by(|a, b| a.cells == b.cells).map(span).collect(),
            cells: arena.zeros(across.cells as usize * down.cells as usize)?,
            levels: arena.zeros(shape.width * down.cells as usize)?,
            noises: arena.zeros(shape.width * down.cells as usize)?,
            typical: MeshCell::default(),
            is_banded: false,
        })
    }

    /// Measures an image. No cell's noise is taken to be below `noise_floor`.
    pub fn measure(&mut self, image: ImageView, kind: MeshKind, noise_floor: f32) {
        let (across, down) = (self.across, self.down);
        let row_step = if kind == MeshKind::Residual { 1 } else { SPARSE_ROW_STEP };
        let estimator = CellEstimator::new(image, row_step, noise_floor);
        self.cells.par_chunks_mut(across.cells as usize).enumerate().for_each(|(row, cells)| {
            estimator.measure_row(down.first_pixel(row), |column| across.first_pixel(column), cells);
        });
        self.finish(kind, noise_floor);
    }

    /// Measures a significance image. Under a wide filter a cell holds too few independent values, so it is
    /// measured on pixels that are `spacing` apart, around its own.
    pub fn measure_score(&mut self, image: ImageView, spacing: usize) {
        if spacing == 1 {
            return self.measure(image, MeshKind::Score, MIN_SCORE_NOISE);
        }
        let (across, down, side) = (self.across, self.down, MESH_CELL_SIDE);
        let start = |first: usize, length: usize| {
            first.saturating_sub((spacing - 1) * side / 2).min(length - spacing * side)
        };
        let shape = Shape { width: side * across.cells as usize, height: side };
        self.cells.par_chunks_mut(across.cells as usize).enumerate().for_each(|(row, cells)| {
            let (top, mut spread) =
                (start(down.first_pixel(row), image.shape.height), vec![0.0; shape.pixels()]);
            for (j, values) in spread.chunks_exact_mut(shape.width).enumerate().step_by(SPARSE_ROW_STEP) {
                let pixels = image.row((top + j * spacing) as i32);
                for (column, values) in values.as_chunks_mut::<MESH_CELL_SIDE>().0.iter_mut().enumerate() {
                    let left = start(across.first_pixel(column), image.shape.width);
                    *values = from_fn(|i| pixels[left + i * spacing]);
                }
            }
            let estimator =
                CellEstimator::new(ImageView::new(&spread, shape), SPARSE_ROW_STEP, MIN_SCORE_NOISE);
            estimator.measure_row(0, |column| column * side, cells);
        });
        self.finish(MeshKind::Score, MIN_SCORE_NOISE);
    }

    /// Takes the medians of the measured cells, and interpolates between them.
    fn finish(&mut self, kind: MeshKind, floor: f32) {
        let count = self.cells.len().min(SUMMARY_CELLS);
        let sample = || (0..count).map(|index| self.cells[sampled_cell(index, count, self.cells.len())]);
        let typical = MeshCell {
            level: median(sample().map(|cell| cell.level)),
            noise: median(sample().map(|cell| cell.noise)),
        };
        self.typical = if typical.level.is_nan() { MeshCell { level: 0.0, noise: floor } } else { typical };
        self.interpolate_rows(kind);
    }

    /// A cell that stands out from an even ring of cells around it lies under a comet or a fireball, and
    /// takes the ring's level and noise. Cloud makes the ring uneven too.
    fn without_object(&self, cell: MeshCell, column: i32, row: i32) -> MeshCell {
        let least = if self.is_banded { BANDED_OBJECT_LEVEL } else { OBJECT_LEVEL } * self.typical.noise;
        if or_zero(cell.level - self.typical.level).abs() <= least {
            return cell;
        }
        let (across, down) = (self.across.cells, self.down.cells);
        let ring: [MeshCell; RING_CELLS] = from_fn(|n| {
            let (side, along) = (n / 4, n as i32 % 4 - 2);
            let [dx, dy] = [[along, -2], [2, along], [-along, 2], [-2, -along]][side];
            let (column, row) = (column + dx, row + dy);
            let is_inside = (0..across).contains(&column) && (0..down).contains(&row);
            if is_inside { self.cells[(row * across + column) as usize] } else { BLANK_CELL }
        });
        let level = median_of(ring.map(|cell| cell.level));
        let spread = median_of(ring.map(|cell| (cell.level - level).abs()));
        let noise = cell.noise.min(median_of(ring.map(|cell| cell.noise)));
        let excess_noise = (cell.noise * cell.noise - noise * noise).sqrt();
        let least = least.max(OBJECT_CONTRAST * spread).max(OBJECT_NOISE_SHARE * excess_noise);
        if (cell.level - level).abs() > least { MeshCell { level, noise } } else { cell }
    }

    fn interpolate_rows(&mut self, kind: MeshKind) {
        let mut planes = [&mut self.levels, &mut self.noises].map(std::mem::take);
        let (across, down) = (self.across.cells, self.down.cells);
        let measured = |column: i32, row: i32| {
            self.cells
                [row.clamp(0, down - 1) as usize * across as usize + column.clamp(0, across - 1) as usize]
        };
        let finished = |column: i32, row: i32| {
            let MeshCell { mut level, noise } = match kind {
                MeshKind::Residual => self.without_object(measured(column, row), column, row),
                _ => measured(column, row),
            };
            if kind == MeshKind::Sky || level.is_nan() {
                level = median_level_around(
                    |column, row| measured(column, row).level,
                    [column, row],
                    [across, down],
                );
            }
            let known = |value: f32, otherwise| if value.is_nan() { otherwise } else { value };
            MeshCell { level: known(level, self.typical.level), noise: known(noise, self.typical.noise) }
        };
        let [levels, noises] = planes.each_mut().map(|plane| plane.par_chunks_mut(self.width));
        let rows = levels.zip(noises);
        rows.enumerate().with_min_len(2).for_each(|(row, (levels, noises))| {
            let cells: Vec<MeshCell> = (0..across).map(|column| finished(column, row as i32)).collect();
            let mut start = 0;
            for (pair, shares) in &self.spans {
                let ([before, after], columns) = (pair.map(|cell| cells[cell]), start..start + shares.len());
                start = columns.end;
                for ((level, noise), &share) in
                    levels[columns.clone()].iter_mut().zip(&mut noises[columns]).zip(shares)
                {
                    let place = CellInterpolation { cells: *pair, share };
                    *level = place.level(before.level, after.level);
                    *noise = place.noise(before.noise, after.noise);
                }
            }
        });
        [self.levels, self.noises] = planes;
    }

    /// How many cells it has across and down.
    pub fn shape(&self) -> Shape {
        Shape { width: self.across.cells as usize, height: self.down.cells as usize }
    }

    /// The map along row `y`.
    #[inline(always)]
    pub fn row(&self, y: usize) -> MeshRow<'_> {
        let place = self.down.locate(y);
        let rows = |plane| place.cells.map(|row| &<[f32]>::split_at(plane, row * self.width).1[..self.width]);
        MeshRow { place, levels: rows(&self.levels), noises: rows(&self.noises) }
    }
}

/// The median level of the 3x3 cells around one, of so many `cells`. At the border the outermost stand in for those
/// beyond. That square is lopsided, so the sky's slope is taken off it, or a vignetted corner would be a step too high.
fn median_level_around(level_at: impl Fn(i32, i32) -> f32, own: [i32; 2], cells: [i32; 2]) -> f32 {
    let place = |middle: [i32; 2], n: usize| -> [i32; 2] {
        from_fn(|axis| (middle[axis] + [n % 3, n / 3][axis] as i32 - 1).clamp(0, cells[axis] - 1))
    };
    let square =
        |middle: [i32; 2]| -> [f32; 9] { from_fn(|n| place(middle, n)).map(|[x, y]| level_at(x, y)) };
    let (levels, inner): (_, [i32; 2]) = (square(own), from_fn(|axis| own[axis].min(cells[axis] - 2).max(1)));
    if inner == own {
        return median_of(levels);
    }
    let within = square(inner);
    let across = or_zero(median_of::<6>(from_fn(|n| within[n + n / 2 + 1] - within[n + n / 2])));
    let down = or_zero(median_of::<6>(from_fn(|n| within[n + 3] - within[n])));
    median_of::<9>(from_fn(|n| {
        let [x, y] = place(own, n);
        levels[n] + (across * (own[0] - x) as f32 + down * (own[1] - y) as f32)
    }))
}

/// A mesh along one row of pixels.
#[derive(Clone, Copy)]
pub struct MeshRow<'a> {
    place: CellInterpolation,
    levels: [&'a [f32]; 2],
    noises: [&'a [f32]; 2],
}

impl MeshRow<'_> {
    /// The same along some of the columns, which count from 0 again.
    #[inline(always)]
    pub fn part(self, columns: Range<usize>) -> Self {
        let (start, length) = (columns.start, columns.len());
        let ([level_0, level_1], [noise_0, noise_1]) = (self.levels, self.noises);
        let levels = [&level_0[start..][..length], &level_1[start..][..length]];
        Self { levels, noises: [&noise_0[start..][..length], &noise_1[start..][..length]], ..self }
    }

    /// The level at column `x`.
    #[inline(always)]
    pub fn level(&self, x: usize) -> f32 {
        self.place.level(self.levels[0][x], self.levels[1][x])
    }

    /// The noise at column `x`.
    #[inline(always)]
    pub fn noise(&self, x: usize) -> f32 {
        self.place.noise(self.noises[0][x], self.noises[1][x])
    }

    /// The level at every column.
    #[inline(always)]
    pub fn levels(&self) -> impl Iterator<Item = f32> {
        let place = self.place;
        self.levels[0].iter().zip(self.levels[1]).map(move |(&before, &after)| place.level(before, after))
    }

    /// The noise at every column.
    #[inline(always)]
    pub fn noises(&self) -> impl Iterator<Item = f32> {
        let place = self.place;
        self.noises[0].iter().zip(self.noises[1]).map(move |(&before, &after)| place.noise(before, after))
    }
}

/// One cell from each of `count` equal runs, at a varying place so that no column is favoured.
fn sampled_cell(index: usize, count: usize, cells: usize) -> usize {
    index * cells / count + index * 7 % (cells / count)
}

/// A mesh in device memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CudaMesh {
    across: MeshAxis,
    down: MeshAxis,
    measured: DevicePointer<MeshCell>,
    cells: DevicePointer<MeshCell>,
    typical: DevicePointer<MeshCell>,
}

cuda::kernels! { mesh_measure_sky, mesh_finish_sky: fn(CudaFrame, CudaMesh) }

impl CudaMesh {
    /// Allocates a mesh for images of this shape.
    pub fn new(shape: Shape, arena: &mut cuda::CudaArena) -> Result<Self> {
        let (across, down) = (MeshAxis::new(shape.width), MeshAxis::new(shape.height));
        let cells = across.cells as usize * down.cells as usize;
        Ok(Self {
            across,
            down,
            measured: arena.zeros(cells)?,
            cells: arena.zeros(cells)?,
            typical: arena.zeros(1)?,
        })
    }

    /// Measures the frame's sky, and sets the state's sky and noise. Other images are measured as they are made.
    pub fn measure_sky(self, frame: &CudaFrame, gpu: &Launcher) -> Result<()> {
        let cells = self.across.cells as usize * self.down.cells as usize;
        // SAFETY: the mesh was made for the frame's shape.
        unsafe {
            gpu.queue(kernel::mesh_measure_sky, LaunchGrid::warps(cells), *frame, self)?;
            gpu.queue(kernel::mesh_finish_sky, LaunchGrid::threads(cells), *frame, self)
        }
    }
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
        best = best.max(if is_low_enough { sortable(values[lane]) } else { i32::MIN });
    }
    from_sortable(best)
}

crate::core::share_with_cuda!("mesh");
