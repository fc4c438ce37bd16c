//! Takes off what the mesh can't follow: the offsets of rows and columns, and lit cloud.
//!
//! Each costs a pass over the frame and a little of every object's light, so it is done only when the cells
//! of the difference image's mesh, or the reference frame's pixels, show it.

use std::array::from_fn;

use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu::{self, LANES};
use crate::core::frame::Shape;
use crate::stages::common::image_view::{median, or_zero};
use crate::stages::common::lane_samples::LaneSamples;
use crate::stages::common::mesh::{CpuMesh, MeshCell};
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
            difference.par_chunks_mut(LANES * width).for_each(|rows| {
                let starts = from_fn(|lane| (lane * width).min(rows.len() - width));
                let offsets = clipped_means(rows, &starts, &Vec::from_iter(0..width));
                for (row, offset) in rows.chunks_exact_mut(width).zip(offsets) {
                    row.iter_mut().for_each(|value| *value -= or_zero(offset));
                }
            });
        }
        if self.has_offsets[1] {
            let column = Vec::from_iter((0..height).map(|y| y * width));
            let of_columns = |first: usize| {
                clipped_means(difference, &from_fn(|lane| (first + lane).min(width - 1)), &column)
                    .map(or_zero)
            };
            let offsets: Vec<f32> =
                (0..width).into_par_iter().step_by(LANES).flat_map_iter(of_columns).collect();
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

    fn locate(self, pixel: usize) -> CloudSpline {
        let place = (pixel as f32 - 0.5 * (CLOUD_NODE_SIDE - 1) as f32) / self.spacing;
        let node = (place as usize).min(self.nodes - 2);
        let nodes = [node.saturating_sub(1), node, node + 1, (node + 2).min(self.nodes - 1)];
        CloudSpline { nodes, share: place - node as f32 }
    }
}

/// A place on a Catmull-Rom spline, which runs straight at its ends.
#[derive(Clone, Copy)]
struct CloudSpline {
    /// Two to either side. At an end, the outer repeats the inner.
    nodes: [usize; 4],
    share: f32,
}

impl CloudSpline {
    /// Its value, given those at its nodes.
    #[inline(always)]
    fn interpolate(self, [before, from, to, after]: [f32; 4]) -> f32 {
        let Self { nodes, share } = self;
        let from_bend = if nodes[0] < nodes[1] { before - 2.0 * from + to } else { 0.0 };
        let to_bend = if nodes[2] < nodes[3] { from - 2.0 * to + after } else { 0.0 };
        from + share * (to - from - 0.5 * (1.0 - share) * (from_bend + share * (to_bend - from_bend)))
    }
}

/// Replaces `sky` by a finer background. The sky is added back first, since no smooth curve follows its kinks.
fn subtract_cloud(difference: &mut [f32], shape: Shape, sky: &CpuMesh, limit: f32) {
    let (width, across, down) = (shape.width, CloudAxis::new(shape.width), CloudAxis::new(shape.height));
    cpu::rows(difference, width).for_each(|(y, row)| {
        row.iter_mut().zip(sky.row(y).levels()).for_each(|(value, level)| *value += level)
    });
    let (side, splines) = (CLOUD_NODE_SIDE, Vec::from_iter((0..width).map(|x| across.locate(x))));
    let square = Vec::from_iter((0..side * side).map(|n| n / side * width + n % side));
    let interpolated = |row: usize| -> Vec<f32> {
        let (top, mut nodes) = (down.first_pixel(row), Vec::with_capacity(across.nodes + LANES));
        let sky = sky.row(top + side / 2);
        for first in (0..across.nodes).step_by(LANES) {
            let lefts = from_fn(|lane| across.first_pixel((first + lane).min(across.nodes - 1)));
            for (mean, left) in
                clipped_means(&difference[top * width..], &lefts, &square).into_iter().zip(lefts)
            {
                let level = sky.level(left + side / 2);
                nodes.push(level + or_zero(mean - level).clamp(-limit, limit));
            }
        }
        splines.iter().map(|spline| spline.interpolate(spline.nodes.map(|node| nodes[node]))).collect()
    };
    let rows: Vec<_> = (0..down.nodes).into_par_iter().map(interpolated).collect();
    cpu::rows(difference, width).for_each(|(y, row)| subtract_spline(down.locate(y), &rows, row));
}

/// Takes off `row` what lies at a place between the `rows` of nodes.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_spline(spline: CloudSpline, rows: &[Vec<f32>], row: &mut [f32]) {
    let [before, from, to, after] = spline.nodes.map(|node| &rows[node]);
    for (value, (((&before, &from), &to), &after)) in
        row.iter_mut().zip(before.iter().zip(from).zip(to).zip(after))
    {
        *value -= spline.interpolate([before, from, to, after]);
    }
}

/// For each of the `starts`, the mean of the pixels at these `offsets` from it, without their outliers. It is blank if
/// the samples of them all are.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn clipped_means(pixels: &[f32], starts: &[usize; LANES], offsets: &[usize]) -> [f32; LANES] {
    let read = |offset: usize, lanes: &mut [f32; LANES]| {
        lanes.iter_mut().zip(starts).for_each(|(value, start)| *value = pixels[start + offset]);
    };
    let mut samples = LaneSamples([[0.0; LANES]; CLIP_SAMPLES]);
    (0..)
        .zip(&mut samples.0)
        .for_each(|(n, lanes): (usize, _)| read(offsets[n * offsets.len() / CLIP_SAMPLES], lanes));
    let middle = samples.known().map(|known| known / 2);
    let [centres, deviations] = samples.medians_and_deviations(middle);
    let [mut values, mut sums, mut kept] = [[0.0; LANES]; 3];
    for &offset in offsets {
        read(offset, &mut values);
        for lane in 0..LANES {
            let deviation = values[lane] - centres[lane];
            let is_kept = deviation.abs() <= CLIP_DEVIATIONS * deviations[lane];
            sums[lane] += if is_kept { deviation } else { 0.0 };
            kept[lane] += if is_kept { 1.0 } else { 0.0 };
        }
    }
    from_fn(|lane| centres[lane] + sums[lane] / kept[lane])
}

crate::core::share_with_cuda!("whiten_background");
