//! A smooth map of an image's level and noise, from robust statistics of 32x32 cells.
//!
//! The cells are spread evenly from edge to edge, overlapping a little where the size is no multiple
//! of 32, and the map is bilinear between their centres. Mirrors `kernels/mesh.cu`.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::cell::{CELL, CellEstimator, MeshCell, median_of};
use super::image_view::{ImageView, median};
use super::workspace::CudaFrame;
use crate::backend::cpu;
use crate::backend::cuda::{self, DevicePointer, LaunchGrid, Launcher};
use crate::core::frame::Shape;

/// The most cells that the whole image's medians look at.
const SUMMARY_CELLS: usize = 256;
/// The least noise of a significance image, which should have 1.
const MIN_SCORE_NOISE: f32 = 0.7;

/// What an image holds, which decides how its mesh is finished.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MeshKind {
    /// Stars and sky. Levels are medians of 3x3 cells, so that a bright star's halo is not sky.
    Sky,
    /// What is left after whitening.
    Residual,
    /// Significances.
    Score,
}

impl MeshKind {
    /// Every fourth row is plenty for a rough sky, and for significances, which are smooth.
    fn row_step(self) -> usize {
        if self == Self::Residual { 1 } else { 4 }
    }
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
        let cells = length.div_ceil(CELL);
        let spacing = if cells > 1 { (length - CELL) as f32 / (cells - 1) as f32 } else { CELL as f32 };
        Self { cells: cells as i32, spacing }
    }

    fn first_pixel(self, cell: usize) -> usize {
        (cell as f32 * self.spacing + 0.5) as usize
    }

    fn locate(self, pixel: usize) -> CellInterpolation {
        let position = (pixel as f32 - 0.5 * (CELL - 1) as f32) / self.spacing;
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
        before + self.share.clamp(-0.5, 1.5) * (after - before)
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
        })
    }

    /// Measures an image. No cell's noise is taken to be below `noise_floor`.
    pub fn measure(&mut self, image: ImageView, kind: MeshKind, noise_floor: f32) {
        let floor = if kind == MeshKind::Score { MIN_SCORE_NOISE } else { noise_floor };
        let (across, down) = (self.across, self.down);
        let gauge = CellEstimator::new(image, kind.row_step(), floor);
        self.cells.par_chunks_mut(across.cells as usize).enumerate().for_each(|(row, cells)| {
            gauge.fetch(down.first_pixel(row));
            for (column, cell) in cells.iter_mut().enumerate() {
                *cell = gauge.measure([across.first_pixel(column), down.first_pixel(row)]);
            }
        });

        let count = self.cells.len().min(SUMMARY_CELLS);
        let sample = || (0..count).map(|index| self.cells[sampled_cell(index, count, self.cells.len())]);
        let typical = MeshCell {
            level: median(sample().map(|cell| cell.level)),
            noise: median(sample().map(|cell| cell.noise)),
        };
        self.typical = if typical.level.is_nan() { MeshCell { level: 0.0, noise: floor } } else { typical };
        self.interpolate_rows(kind);
    }

    fn interpolate_rows(&mut self, kind: MeshKind) {
        let (across, down) = (self.across.cells, self.down.cells);
        let measured = |column: i32, row: i32| {
            self.cells
                [row.clamp(0, down - 1) as usize * across as usize + column.clamp(0, across - 1) as usize]
        };
        let finished = |column: i32, row: i32| {
            let MeshCell { mut level, noise } = measured(column, row);
            if kind == MeshKind::Sky || level.is_nan() {
                level = median_of::<9>(from_fn(|n| {
                    measured(column + n as i32 % 3 - 1, row + n as i32 / 3 - 1).level
                }));
            }
            let known = |value: f32, otherwise| if value.is_nan() { otherwise } else { value };
            MeshCell { level: known(level, self.typical.level), noise: known(noise, self.typical.noise) }
        };
        let rows = self.levels.par_chunks_mut(self.width).zip(self.noises.par_chunks_mut(self.width));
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
    }

    /// The map along row `y`.
    #[inline(always)]
    pub fn row(&self, y: usize) -> MeshRow<'_> {
        let place = self.down.locate(y);
        let rows = |plane| place.cells.map(|row| &<[f32]>::split_at(plane, row * self.width).1[..self.width]);
        MeshRow { place, levels: rows(&self.levels), noises: rows(&self.noises) }
    }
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

crate::core::share_with_cuda!("mesh");
