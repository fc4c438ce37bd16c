//! Makes one image of the history, in the frame's own pixel grid: the model.
//! It is blank where the history is.

use std::ops::Range;

use multiversion::multiversion;
use rayon::prelude::*;

use super::TemplateMethod;
use super::recipe::{RADIUS, TAPS, TemplateModel, lanczos};
use super::ring::HistoryBuffer;
use crate::backend::cpu;
use crate::core::frame::Shape;
use crate::stages::common::image_view::{at_least, repeat_edges};

/// Fills `model`, in input units.
pub fn combine(
    method: TemplateMethod,
    ring: &HistoryBuffer,
    recipe: &TemplateModel,
    quantum: f32,
    shape: Shape,
    model: &mut [f32],
) {
    let rows = cpu::rows(model, shape.width);
    match method {
        TemplateMethod::Matched => rows.for_each(|(y, row)| mean_row(ring, recipe, y, quantum, row)),
        TemplateMethod::Polynomial | TemplateMethod::Regression => rows.for_each_init(
            || vec![0.0; shape.width],
            |mean, (y, row)| {
                mean_row(ring, recipe, y, quantum, mean);
                weighted_row(ring, recipe, y, quantum, mean, row);
            },
        ),
        TemplateMethod::Median => rows.for_each_init(
            || vec![0.0; shape.width * recipe.frames as usize],
            |aligned, (y, row)| {
                for ((slot, entry), aligned) in recipe.filled().zip(aligned.chunks_exact_mut(shape.width)) {
                    resample_row(ring, recipe, slot, y, shape, recipe.lag(entry).map(lanczos), aligned);
                }
                median_row(aligned, quantum, row);
            },
        ),
    }
}

/// Row `y` of the history's mean.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn mean_row(ring: &HistoryBuffer, recipe: &TemplateModel, y: usize, quantum: f32, row: &mut [f32]) {
    for (columns, cells) in ring.runs(recipe, y) {
        if recipe.resting == [-1; 2] {
            divide(&ring.sum[cells.clone()], &ring.count[cells], quantum, &mut row[columns]);
        } else {
            mean_awake(ring, recipe, cells, quantum, &mut row[columns]);
        }
    }
}

/// The mean of a run of cells, without the resting slots.
#[inline(always)]
fn mean_awake(
    ring: &HistoryBuffer,
    recipe: &TemplateModel,
    cells: Range<usize>,
    quantum: f32,
    means: &mut [f32],
) {
    let (mut sums, mut counts) = (ring.sum[cells.clone()].to_vec(), ring.count[cells.clone()].to_vec());
    for slot in recipe.resting.into_iter().filter_map(|slot| usize::try_from(slot).ok()) {
        for ((sum, count), &value) in sums.iter_mut().zip(&mut counts).zip(&ring.slots[slot][cells.clone()]) {
            *sum -= value;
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

/// A slot that is blank at a pixel takes the others' mean there.
#[multiversion(targets("x86_64+avx2"))]
fn weighted_row(
    ring: &HistoryBuffer,
    recipe: &TemplateModel,
    y: usize,
    quantum: f32,
    mean: &[f32],
    row: &mut [f32],
) {
    row.iter_mut().zip(mean).for_each(|(sum, mean)| *sum = 0.0 * mean);
    for (slot, _) in recipe.filled() {
        let weight = recipe.weights[slot];
        for (columns, cells) in ring.runs(recipe, y) {
            for ((sum, &mean), &value) in
                row[columns.clone()].iter_mut().zip(&mean[columns]).zip(&ring.slots[slot][cells])
            {
                *sum += weight * if value == 0 { mean } else { quantum * value as f32 };
            }
        }
    }
}

/// One slot moved onto the frame, in quanta. Blank neighbours count as sky.
#[multiversion(targets("x86_64+avx2"))]
fn resample_row(
    ring: &HistoryBuffer,
    recipe: &TemplateModel,
    slot: usize,
    y: usize,
    shape: Shape,
    taps: [[f32; TAPS]; 2],
    row: &mut [f32],
) {
    let (plane, [across, down]) = (&ring.slots[slot], taps);
    let mut column_sums = vec![0.0; shape.width + 2 * RADIUS];
    for (tap, weight) in down.into_iter().enumerate() {
        for (columns, cells) in ring.runs(recipe, (y + tap).saturating_sub(RADIUS).min(shape.height - 1)) {
            for (sum, &value) in column_sums[RADIUS..][columns].iter_mut().zip(&plane[cells]) {
                *sum += weight * value as f32;
            }
        }
    }
    repeat_edges(&mut column_sums, RADIUS);
    for (columns, cells) in ring.runs(recipe, y) {
        let windows = column_sums[columns.start..].array_windows::<TAPS>();
        for ((value, window), &stored) in row[columns].iter_mut().zip(windows).zip(&plane[cells]) {
            let sum = (0..TAPS).fold(0.0, |sum, tap| sum + across[tap] * window[tap]);
            *value = if stored == 0 { f32::NAN } else { sum };
        }
    }
}

/// The median down each column of `aligned`, by counting ranks, which vectorises.
#[multiversion(targets("x86_64+avx2"))]
fn median_row(aligned: &[f32], quantum: f32, row: &mut [f32]) {
    const LANES: usize = 32;
    let width = row.len();
    let mut stack = Vec::new();
    for (start, medians) in (0..).step_by(LANES).zip(row.chunks_mut(LANES)) {
        stack.clear();
        stack.extend(aligned.chunks_exact(width).map(|frame| {
            let mut lanes = [f32::NAN; LANES];
            lanes[..medians.len()].copy_from_slice(&frame[start..][..medians.len()]);
            lanes
        }));
        let mut known = [0u32; LANES];
        for values in &stack {
            (0..LANES).for_each(|lane| known[lane] += u32::from(!values[lane].is_nan()));
        }
        let (mut lower, mut upper) = ([f32::NEG_INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
        for values in &stack {
            let mut below = [0u32; LANES];
            for others in &stack {
                (0..LANES).for_each(|lane| below[lane] += u32::from(others[lane] < values[lane]));
            }
            for lane in 0..LANES {
                lower[lane] = at_least(
                    if 2 * below[lane] < known[lane] { values[lane] } else { f32::NAN },
                    lower[lane],
                );
                upper[lane] = at_least(
                    if 2 * below[lane] <= known[lane] { values[lane] } else { f32::NAN },
                    upper[lane],
                );
            }
        }
        for (lane, median) in medians.iter_mut().enumerate() {
            *median = if known[lane] == 0 { f32::NAN } else { 0.5 * quantum * (lower[lane] + upper[lane]) };
        }
    }
}
