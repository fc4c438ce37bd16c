//! Makes the template from the history.

use std::ops::Range;

use multiversion::multiversion;
use rayon::prelude::*;

use super::history::{HistoryBuffer, quanta_of};
use super::model::{KERNEL_RADIUS, KERNEL_SIDE, TemplateMethod, TemplateModel, lanczos};
use crate::backend::cpu;
use crate::stages::common::distortion::{Distortion, WarpDirection, resample_row};
use crate::stages::common::image_view::{ImageView, at_least, repeat_edges};

/// The history as the current frame sees it.
#[derive(Clone, Copy)]
pub struct TemplateSource<'a> {
    pub history: &'a HistoryBuffer,
    pub model: &'a TemplateModel,
    /// The history's unit, in input units.
    pub quantum: f32,
}

/// Where the template's rows are read: on the frame's pixel grid and in input units, and blank where the history is.
#[derive(Clone, Copy)]
pub enum TemplateRows<'a> {
    /// Straight from the history's sum, as for most frames.
    Mean(TemplateSource<'a>),
    Plane(ImageView<'a>),
}

impl<'a> TemplateRows<'a> {
    /// Builds the template in `plane`, if it needs one. That of a distorted frame passes through `scratch`.
    pub fn new(
        method: TemplateMethod,
        source: TemplateSource<'a>,
        distortion: &Distortion,
        plane: &'a mut [f32],
        scratch: &mut [f32],
    ) -> Self {
        let shape = source.history.frame;
        if distortion.degree > 0 {
            build_template(method, source, scratch);
            let undistorted = ImageView::new(scratch, shape);
            cpu::rows(plane, shape.width).for_each(|(y, row)| {
                resample_row(undistorted, distortion, WarpDirection::Distort, [0.0; 2], y, row)
            });
        } else if method == TemplateMethod::Matched {
            return Self::Mean(source);
        } else {
            build_template(method, source, plane);
        }
        Self::Plane(ImageView::new(plane, shape))
    }

    /// Fills `run` from this pixel on.
    pub fn read(self, [x, y]: [usize; 2], run: &mut [f32]) {
        match self {
            Self::Mean(source) => mean_run(source, [x, y], run),
            Self::Plane(plane) => run.copy_from_slice(&plane.row(y as i32)[x..][..run.len()]),
        }
    }

    /// The memory that holds most of the rows from `y` on.
    pub fn memory_from(self, y: usize) -> &'a [f32] {
        match self {
            Self::Mean(TemplateSource { history, model, .. }) => {
                bytemuck::cast_slice(&history.sum[history.row_runs(model, y)[1].1.start..])
            }
            Self::Plane(plane) => plane.pixels.get(y * plane.shape.width..).unwrap_or_default(),
        }
    }
}

fn build_template(method: TemplateMethod, source: TemplateSource, template: &mut [f32]) {
    let TemplateSource { history, model, quantum } = source;
    let width = history.frame.width;
    let rows = cpu::rows(template, width);
    match method {
        TemplateMethod::Matched => rows.for_each(|(y, row)| mean_run(source, [0, y], row)),
        TemplateMethod::Polynomial | TemplateMethod::Regression => rows.for_each_init(
            || vec![0.0; width],
            |mean, (y, row)| {
                mean_run(source, [0, y], mean);
                weighted_row(source, y, mean, row);
            },
        ),
        TemplateMethod::Median => rows.for_each_init(
            || vec![0.0; width * model.frames as usize],
            |aligned, (y, row)| {
                for ((slot, _), aligned) in model.used_slots().zip(aligned.chunks_exact_mut(width)) {
                    align_row(source, slot, y, aligned);
                }
                median_row(aligned, quantum, row);
            },
        ),
    }
}

/// The history's mean from this pixel on.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn mean_run(source: TemplateSource, first: [usize; 2], row: &mut [f32]) {
    let TemplateSource { history, model, quantum } = source;
    for (columns, cells) in history.runs_from(model, first, row.len()) {
        if model.left_out == [-1; 2] {
            divide(&history.sum[cells.clone()], &history.count[cells], quantum, &mut row[columns]);
        } else {
            partial_mean(source, cells, &mut row[columns]);
        }
    }
}

/// The mean of a run of cells, without the slots that are left out.
#[inline(always)]
fn partial_mean(source: TemplateSource, cells: Range<usize>, means: &mut [f32]) {
    let TemplateSource { history, model, quantum } = source;
    let (mut sums, mut counts) = (history.sum[cells.clone()].to_vec(), history.count[cells.clone()].to_vec());
    for slot in model.left_out.into_iter().filter_map(|slot| usize::try_from(slot).ok()) {
        let stored = &history.slots[slot][cells.clone()];
        for ((sum, count), &value) in sums.iter_mut().zip(&mut counts).zip(stored) {
            *sum -= quanta_of(value);
            *count -= u8::from(value != 0);
        }
    }
    divide(&sums, &counts, quantum, means);
}

#[inline(always)]
fn divide(sums: &[i32], counts: &[u8], quantum: f32, means: &mut [f32]) {
    for ((mean, &sum), &count) in means.iter_mut().zip(sums).zip(counts) {
        // An empty cell gives 0 / 0, which is blank.
        *mean = quantum * sum as f32 / f32::from(count);
    }
}

/// Row `y` of the slots' weighted sum. A slot that is blank at a pixel takes the others' mean there.
#[multiversion(targets("x86_64+avx2"))]
fn weighted_row(source: TemplateSource, y: usize, mean: &[f32], row: &mut [f32]) {
    let TemplateSource { history, model, quantum } = source;
    row.iter_mut().zip(mean).for_each(|(sum, mean)| *sum = 0.0 * mean);
    for (slot, _) in model.used_slots() {
        let weight = model.weights[slot];
        for (columns, cells) in history.row_runs(model, y) {
            let stored = &history.slots[slot][cells];
            for ((sum, &mean), &value) in row[columns.clone()].iter_mut().zip(&mean[columns]).zip(stored) {
                *sum += weight * if value == 0 { mean } else { quantum * quanta_of(value) as f32 };
            }
        }
    }
}

/// Row `y` of one slot, resampled onto the frame, in quanta. Blank neighbours count as sky.
#[multiversion(targets("x86_64+avx2"))]
fn align_row(source: TemplateSource, slot: usize, y: usize, row: &mut [f32]) {
    let TemplateSource { history, model, .. } = source;
    let (plane, [across, down]) = (&history.slots[slot], model.offset_of(&model.entries[slot]).map(lanczos));
    let mut column_sums = vec![0.0; history.frame.width + 2 * KERNEL_RADIUS];
    for (tap, weight) in down.into_iter().enumerate() {
        let source_row = (y + tap).saturating_sub(KERNEL_RADIUS).min(history.frame.height - 1);
        for (columns, cells) in history.row_runs(model, source_row) {
            for (sum, &value) in column_sums[KERNEL_RADIUS..][columns].iter_mut().zip(&plane[cells]) {
                *sum += weight * quanta_of(value) as f32;
            }
        }
    }
    repeat_edges(&mut column_sums, KERNEL_RADIUS);
    for (columns, cells) in history.row_runs(model, y) {
        let windows = column_sums[columns.start..].array_windows::<KERNEL_SIDE>();
        for ((value, window), &stored) in row[columns].iter_mut().zip(windows).zip(&plane[cells]) {
            let sum = (0..KERNEL_SIDE).fold(0.0, |sum, tap| sum + across[tap] * window[tap]);
            *value = if stored == 0 { f32::NAN } else { sum };
        }
    }
}

/// The median down each column of `aligned`, by counting ranks, which vectorises.
#[multiversion(targets("x86_64+avx2"))]
fn median_row(aligned: &[f32], quantum: f32, row: &mut [f32]) {
    const COLUMNS: usize = 32;
    let width = row.len();
    let mut stack = Vec::new();
    for (start, medians) in (0..).step_by(COLUMNS).zip(row.chunks_mut(COLUMNS)) {
        stack.clear();
        stack.extend(aligned.chunks_exact(width).map(|frame| {
            let mut lanes = [f32::NAN; COLUMNS];
            lanes[..medians.len()].copy_from_slice(&frame[start..][..medians.len()]);
            lanes
        }));
        let mut known = [0u32; COLUMNS];
        for values in &stack {
            (0..COLUMNS).for_each(|lane| known[lane] += u32::from(!values[lane].is_nan()));
        }
        let (mut lower, mut upper) = ([f32::NEG_INFINITY; COLUMNS], [f32::NEG_INFINITY; COLUMNS]);
        for values in &stack {
            let mut below = [0u32; COLUMNS];
            for others in &stack {
                (0..COLUMNS).for_each(|lane| below[lane] += u32::from(others[lane] < values[lane]));
            }
            for lane in 0..COLUMNS {
                let (rank, known, value) = (2 * below[lane], known[lane], values[lane]);
                lower[lane] = at_least(if rank < known { value } else { f32::NAN }, lower[lane]);
                upper[lane] = at_least(if rank <= known { value } else { f32::NAN }, upper[lane]);
            }
        }
        for (lane, median) in medians.iter_mut().enumerate() {
            *median = if known[lane] == 0 { f32::NAN } else { 0.5 * quantum * (lower[lane] + upper[lane]) };
        }
    }
}
