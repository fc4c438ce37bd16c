//! Takes off what the mesh can't follow: the offsets of rows and columns, and lit cloud.
//!
//! Each costs a pass over the frame and a little of every object's light, so it is done only when the cells
//! of the difference image's mesh, or the reference frame's pixels, show it.

use std::array::from_fn;

use rayon::prelude::*;

use crate::backend::cpu;
use crate::core::frame::Shape;
use crate::stages::common::image_view::{median, or_zero};
use crate::stages::common::mesh::{CpuMesh, MeshCell, median_of};
use crate::stages::common::state::FrameState;

/// The most cells that are looked at, and the fewest that say anything.
const SURVEYED_CELLS: usize = 256;
const MIN_SURVEYED_CELLS: usize = 16;
/// Lines have offsets if a cell's level is closer to the next along them than to the next diagonally, this
/// many sigma more often than by chance.
const BANDING_SIGMAS: f32 = 4.5;
/// There is cloud if most cells' levels exceed this share of their noise, which is six times their error.
const CLOUD_LEVEL: f32 = 0.2;
/// Cloud is measured on squares of this side, in pixels.
pub const CLOUD_NODE_SIDE: usize = 8;
/// Squares so small would take a point source for cloud, if its PSF's sigma exceeded this many pixels.
const MAX_CLOUD_STAR_SIGMA: f32 = 3.0;
/// Cloud is within this many times the cells' median level of the sky. What is brighter is an object.
const MAX_CLOUD_CONTRAST: f32 = 20.0;
/// A mean leaves out what lies this many median deviations, or 3 sigma, from the median of this many samples.
const CLIP_DEVIATIONS: f32 = 4.5;
const CLIP_SAMPLES: usize = 32;

/// What a difference image has left in its background.
pub struct UnevenBackground {
    /// Whether the rows have offsets, and whether the columns have.
    has_offsets: [bool; 2],
    /// How far cloud may lie from the sky, in input units, if there is any.
    cloud_limit: Option<f32>,
}

impl UnevenBackground {
    /// What the image's mesh or the reference frame shows, if anything.
    pub fn of(mesh: &CpuMesh, state: &FrameState) -> Option<Self> {
        let Shape { width, height } = mesh.shape();
        let squares = (width - 1) * (height - 1);
        let count = squares.min(SURVEYED_CELLS);
        let square = |n: usize| {
            let first = n * squares / count;
            [0, 1, width, width + 1]
                .map(|step| mesh.cells[first / (width - 1) * width + first % (width - 1) + step])
        };
        let is_known = |cells: &[MeshCell; 4]| cells.iter().all(|cell| !cell.level.is_nan());
        let squares: Vec<_> = (0..count).map(square).filter(is_known).collect();
        let known = squares.len() as f32;
        let shows_offsets = |next: usize| {
            let step = |cells: &[MeshCell; 4], to: usize| (cells[to].level - cells[0].level).abs();
            let closer = squares.iter().filter(|cells| step(cells, next) < step(cells, 3)).count();
            2.0 * closer as f32 > known + BANDING_SIGMAS * known.sqrt()
        };
        let clouded = squares.iter().filter(|[cell, ..]| cell.level.abs() > CLOUD_LEVEL * cell.noise).count();
        let limit = || MAX_CLOUD_CONTRAST * median(squares.iter().map(|[cell, ..]| cell.level.abs()));
        let cloud_limit =
            (2 * clouded > squares.len() && state.star_sigma <= MAX_CLOUD_STAR_SIGMA).then(limit);
        // The stronger offsets hide the weaker from the mesh, so both are taken off.
        let is_banded = shows_offsets(1) || shows_offsets(2);
        let has_offsets = state.params.reference.has_offsets.map(|known| is_banded || known != 0);
        let is_uneven = has_offsets.contains(&true) || cloud_limit.is_some();
        (is_uneven && squares.len() >= MIN_SURVEYED_CELLS).then_some(Self { has_offsets, cloud_limit })
    }

    /// Takes it off a difference image, from which `sky` has been subtracted. The lines go last, since cloud
    /// would hide their offsets.
    pub fn subtract(&self, difference: &mut [f32], shape: Shape, sky: &CpuMesh) {
        let Shape { width, height } = shape;
        if let Some(limit) = self.cloud_limit {
            subtract_cloud(difference, shape, sky, limit);
        }
        if self.has_offsets[0] {
            cpu::rows(difference, width).for_each(|(_, row)| {
                let offset = or_zero(clipped_mean(width, |x| row[x]));
                row.iter_mut().for_each(|value| *value -= offset);
            });
        }
        if self.has_offsets[1] {
            let offset = |x: usize| or_zero(clipped_mean(height, |y| difference[y * width + x]));
            let offsets: Vec<f32> = (0..width).into_par_iter().with_min_len(cpu::BAND).map(offset).collect();
            cpu::rows(difference, width).for_each(|(_, row)| {
                row.iter_mut().zip(&offsets).for_each(|(value, offset)| *value -= offset)
            });
        }
    }
}

/// The squares on which cloud is measured, along one side of an image. They reach from edge to edge.
#[derive(Clone, Copy)]
struct CloudAxis {
    nodes: usize,
    spacing: f32,
}

impl CloudAxis {
    fn new(length: usize) -> Self {
        let nodes = length.div_ceil(CLOUD_NODE_SIDE);
        Self { nodes, spacing: (length - CLOUD_NODE_SIDE) as f32 / (nodes - 1) as f32 }
    }

    fn first_pixel(self, node: usize) -> usize {
        (node as f32 * self.spacing + 0.5) as usize
    }

    /// The Catmull-Rom spline through the values that `read` gives for the nodes, which runs straight at its ends.
    #[inline(always)]
    fn interpolate(self, pixel: usize, read: impl Fn(usize) -> f32) -> f32 {
        let place = (pixel as f32 - 0.5 * (CLOUD_NODE_SIDE - 1) as f32) / self.spacing;
        let node = (place as usize).min(self.nodes - 2);
        let (share, from, to) = (place - node as f32, read(node), read(node + 1));
        let from_bend = if node > 0 { read(node - 1) - 2.0 * from + to } else { 0.0 };
        let to_bend = if node + 2 < self.nodes { from - 2.0 * to + read(node + 2) } else { 0.0 };
        from + share * (to - from - 0.5 * (1.0 - share) * (from_bend + share * (to_bend - from_bend)))
    }
}

/// Replaces `sky` by a finer background. The sky is added back first, since no smooth curve follows its kinks.
fn subtract_cloud(difference: &mut [f32], shape: Shape, sky: &CpuMesh, limit: f32) {
    let (width, across, down) = (shape.width, CloudAxis::new(shape.width), CloudAxis::new(shape.height));
    cpu::rows(difference, width).for_each(|(y, row)| {
        row.iter_mut().zip(sky.row(y).levels()).for_each(|(value, level)| *value += level)
    });
    let node = |column: usize, row: usize| {
        let (left, top, side) = (across.first_pixel(column), down.first_pixel(row), CLOUD_NODE_SIDE);
        let mean = clipped_mean(side * side, |n| difference[(top + n / side) * width + left + n % side]);
        let level = sky.row(top + side / 2).level(left + side / 2);
        level + or_zero(mean - level).clamp(-limit, limit)
    };
    let interpolated = |row: usize| -> Vec<f32> {
        let nodes: Vec<f32> = (0..across.nodes).map(|column| node(column, row)).collect();
        (0..width).map(|x| across.interpolate(x, |column| nodes[column])).collect()
    };
    let rows: Vec<_> = (0..down.nodes).into_par_iter().map(interpolated).collect();
    cpu::rows(difference, width).for_each(|(y, row)| {
        (0..).zip(row).for_each(|(x, value): (usize, _)| *value -= down.interpolate(y, |row| rows[row][x]));
    });
}

/// The mean of `count` values without their outliers; blank if the samples of them all are.
#[inline(always)]
fn clipped_mean(count: usize, read: impl Fn(usize) -> f32) -> f32 {
    let samples: [f32; CLIP_SAMPLES] = from_fn(|n| read(n * count / CLIP_SAMPLES));
    let centre = median_of(samples);
    let limit = CLIP_DEVIATIONS * median_of(samples.map(|sample| (sample - centre).abs()));
    let deviations = (0..count).map(|n| read(n) - centre).filter(|deviation| deviation.abs() <= limit);
    let (sum, kept) = deviations.fold((0.0, 0.0), |(sum, kept), deviation| (sum + deviation, kept + 1.0));
    centre + sum / kept
}

crate::core::share_with_cuda!("whiten_background");
