//! Bins a frame into a thumbnail. The output is the mean of each cell, blank where a cell has no pixel.

use std::array;
use std::ops::Range;

use multiversion::multiversion;
use rayon::prelude::*;

use crate::stages::common::image_view::or_zero;
use crate::stages::op::prelude::*;

/// Cells along each axis.
const THUMBNAIL_SIDE: usize = 32;
pub const THUMBNAIL_CELLS: usize = THUMBNAIL_SIDE * THUMBNAIL_SIDE;

/// Each cell less the mean of the nine around it, or 0. This removes the sky and the vignetting,
/// which all frames share, and leaves the stars.
pub fn high_pass(means: &[f32]) -> [f32; THUMBNAIL_CELLS] {
    let near = |at: usize| at.saturating_sub(1)..(at + 2).min(THUMBNAIL_SIDE);
    array::from_fn(|cell| {
        let (x, y) = (cell % THUMBNAIL_SIDE, cell / THUMBNAIL_SIDE);
        let around = near(y).flat_map(|y| &means[y * THUMBNAIL_SIDE..][near(x)]);
        let excesses = around.map(|other| means[cell] - other).filter(|excess| excess.is_finite());
        let (sum, count) = excesses.fold((0.0, 0.0f32), |(sum, count), excess| (sum + excess, count + 1.0));
        sum / count.max(1.0)
    })
}

/// The pixels of a cell along an axis. On a short axis, the first cells have one each.
fn span(cell: usize, length: usize) -> Range<usize> {
    let start = |cell: usize| (cell * length.max(THUMBNAIL_SIDE) / THUMBNAIL_SIDE).min(length);
    start(cell)..start(cell + 1)
}

pub struct Cpu {
    means: Vec<f32>,
    /// For each row of cells, column by column: the sum of the known pixels, and their number.
    sums: Vec<f64>,
    counts: Vec<u32>,
}

impl Cpu {
    pub fn new(shape: Shape, arena: &mut CpuArena) -> Result<Self> {
        let columns = THUMBNAIL_SIDE * shape.width;
        Ok(Self {
            means: arena.zeros(THUMBNAIL_CELLS)?,
            sums: arena.zeros(columns)?,
            counts: arena.zeros(columns)?,
        })
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, pass: Pass, frame: &mut CpuFrame) {
        if pass != Pass::Search {
            return;
        }
        let Shape { width, height } = frame.shape;
        let columns = self.sums.par_chunks_mut(width).zip(self.counts.par_chunks_mut(width));
        self.means.par_chunks_mut(THUMBNAIL_SIDE).zip(columns).enumerate().for_each(
            |(y, (means, (sums, counts)))| {
                let rows = span(y, height);
                add_columns(&frame.image[rows.start * width..rows.end * width], sums, counts);
                for (x, mean) in means.iter_mut().enumerate() {
                    let known: u32 = counts[span(x, width)].iter().sum();
                    *mean = (sums[span(x, width)].iter().sum::<f64>() / f64::from(known)) as f32;
                }
            },
        );
    }

    fn stage_output(&self) -> Option<&[u32]> {
        Some(bytemuck::cast_slice(&self.means))
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_columns(rows: &[f32], sums: &mut [f64], counts: &mut [u32]) {
    sums.fill(0.0);
    counts.fill(0);
    for row in rows.chunks(sums.len()) {
        for ((sum, count), &value) in sums.iter_mut().zip(&mut *counts).zip(row) {
            *sum += f64::from(or_zero(value));
            *count += u32::from(!value.is_nan());
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ThumbnailKernelArgs {
    means: DevicePointer<f32>,
}

impl ThumbnailKernelArgs {
    pub fn new(arena: &mut CudaArena) -> Result<Self> {
        Ok(Self { means: arena.zeros(THUMBNAIL_CELLS)? })
    }
}

impl CudaStage for ThumbnailKernelArgs {
    fn process(&self, pass: Pass, frame: &mut CudaFrame, gpu: &Launcher) -> Result<()> {
        if pass != Pass::Search {
            return Ok(());
        }
        // SAFETY: `means` has room for every cell.
        unsafe { gpu.queue(kernel::similar_thumbnail, LaunchGrid::warps(THUMBNAIL_CELLS), *frame, *self) }
    }

    fn stage_output(&self) -> Option<(DevicePointer<u32>, usize)> {
        Some((self.means.cast(), THUMBNAIL_CELLS))
    }
}

kernels! { similar_thumbnail: fn(CudaFrame, ThumbnailKernelArgs) }
share_with_cuda!("similar_thumbnail");
