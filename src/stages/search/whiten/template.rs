//! Makes the template from the history, convolves it with the PSF-matching kernel and subtracts it.

use std::ops::Range;

use multiversion::multiversion;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::history::{HistoryBuffer, quanta_of};
use super::model::{KERNEL_RADIUS, KERNEL_SIDE, MatchingKernel, TemplateMethod, TemplateModel, lanczos};
use crate::backend::cpu::{self, BAND};
use crate::stages::common::image_view::{ImageView, at_least, or_zero, repeat_edges};
use crate::stages::common::workspace::CpuFrame;

/// Rows that are convolved together, so that each load of the template feeds several sums.
const STRIP_ROWS: usize = 8;
/// Pixels of the widest vector, and of a cache line.
const LANES: usize = 16;
const _: () = assert!(2 * KERNEL_RADIUS <= LANES, "a row's spare vector must hold its padding");

/// The history as the current frame sees it.
#[derive(Clone, Copy)]
pub struct TemplateSource<'a> {
    pub history: &'a HistoryBuffer,
    pub model: &'a TemplateModel,
    /// The history's unit, in input units.
    pub quantum: f32,
}

/// Fills `template`, on the frame's pixel grid and in input units. It is blank where the history is.
pub fn build_template(method: TemplateMethod, source: TemplateSource, template: &mut [f32]) {
    let TemplateSource { history, model, quantum } = source;
    let width = history.frame.width;
    let rows = cpu::rows(template, width);
    match method {
        TemplateMethod::Matched => rows.for_each(|(y, row)| mean_row(source, y, row)),
        TemplateMethod::Polynomial | TemplateMethod::Regression => rows.for_each_init(
            || vec![0.0; width],
            |mean, (y, row)| {
                mean_row(source, y, mean);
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

/// Row `y` of the history's mean.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn mean_row(source: TemplateSource, y: usize, row: &mut [f32]) {
    let TemplateSource { history, model, quantum } = source;
    for (columns, cells) in history.row_runs(model, y) {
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

/// Sets `difference = frame - sky - kernel * template`. It is blank where the frame or the template is, and
/// blank neighbours count as sky.
pub fn subtract(frame: &CpuFrame, template: ImageView, kernel: &MatchingKernel, difference: &mut [f32]) {
    let width = frame.shape.width;
    if is_identity(kernel) {
        return cpu::rows(difference, width)
            .for_each(|(y, row)| subtract_unmatched_row(frame, y, template.row(y as i32), row));
    }
    let (arch, stride) = (Arch::new(), width.next_multiple_of(LANES) + LANES);
    let scratch = || [BAND + 2 * KERNEL_RADIUS, STRIP_ROWS].map(|rows| vec![0.0; rows * stride]);
    cpu::bands(difference, width).for_each_init(scratch, |[padded, matched], (top, band)| {
        for (y, row) in (top as i32 - KERNEL_RADIUS as i32..).zip(padded.chunks_exact_mut(stride)) {
            pad_row(template.row(y), &mut row[..width + 2 * KERNEL_RADIUS]);
        }
        for (first, strip) in (top..).step_by(STRIP_ROWS).zip(band.chunks_mut(STRIP_ROWS * width)) {
            let next_band = template.pixels.get((first + BAND + KERNEL_RADIUS) * width..).unwrap_or_default();
            let upcoming = [&frame.image[first * width..], strip, next_band];
            let padded = &padded[(first - top) * stride..];
            arch.dispatch(StripConvolution { padded, stride, kernel, matched, upcoming });
            let rows = strip.chunks_exact_mut(width).zip(matched.chunks(stride));
            for (y, (difference, matched)) in (first..).zip(rows) {
                subtract_row(frame, y, template.row(y as i32), matched, difference);
            }
        }
    });
}

/// Whether the kernel changes nothing. That is so unless the method `matched` has stars to fit.
pub fn is_identity(kernel: &MatchingKernel) -> bool {
    let taps = kernel.as_flattened();
    taps.iter().enumerate().all(|(index, &tap)| tap == f32::from(index == taps.len() / 2))
}

/// Row `y` of the difference, when the kernel is the identity.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn subtract_unmatched_row(frame: &CpuFrame, y: usize, template: &[f32], difference: &mut [f32]) {
    let (pixels, sky) = (frame.plane().row(y as i32), frame.sky.row(y));
    let terms = difference.iter_mut().zip(pixels).zip(sky.levels()).zip(template);
    for (((value, pixel), level), template) in terms {
        *value = pixel - level - template;
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn pad_row(source: &[f32], padded: &mut [f32]) {
    padded[KERNEL_RADIUS..].iter_mut().zip(source).for_each(|(padded, &value)| *padded = or_zero(value));
    repeat_edges(padded, KERNEL_RADIUS);
}

/// Convolves a strip of the template with the kernel. It is written in SIMD vectors, since the optimiser
/// won't keep a column of sums in registers.
struct StripConvolution<'a> {
    /// The template, from `KERNEL_RADIUS` above and to the left of the strip. Rows end in a spare vector.
    padded: &'a [f32],
    stride: usize,
    kernel: &'a MatchingKernel,
    /// The result, with the same stride.
    matched: &'a mut [f32],
    /// A strip of each is prefetched meanwhile, so that memory works while the core does.
    upcoming: [&'a [f32]; 3],
}

impl WithSimd for StripConvolution<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { padded, stride, kernel, matched, upcoming } = self;
        assert!(padded.len() >= (STRIP_ROWS + 2 * KERNEL_RADIUS) * stride);
        assert!(stride % LANES == 0 && S::F32_LANES <= LANES);
        for x in (0..stride - LANES).step_by(S::F32_LANES) {
            let mut sums = [simd.splat_f32s(0.0); STRIP_ROWS];
            for line in (0..STRIP_ROWS * S::F32_LANES).step_by(LANES) {
                upcoming.iter().for_each(|plane| cpu::prefetch(plane, STRIP_ROWS * x + line));
            }
            for across in 0..KERNEL_SIDE {
                let mut column = [simd.splat_f32s(0.0); STRIP_ROWS + 2 * KERNEL_RADIUS];
                for (row, values) in column.iter_mut().enumerate() {
                    // SAFETY: it ends within its row, and the rows were counted above.
                    // Checks would double the time.
                    *values = unsafe {
                        padded.as_ptr().add(row * stride + x + across).cast::<S::f32s>().read_unaligned()
                    };
                }
                for (down, taps) in kernel.iter().enumerate() {
                    let tap = simd.splat_f32s(taps[across]);
                    for row in 0..STRIP_ROWS {
                        sums[row] = simd.add_f32s(sums[row], simd.mul_f32s(tap, column[row + down]));
                    }
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                S::as_mut_simd_f32s(&mut matched[row * stride + x..][..S::F32_LANES]).0[0] = sum;
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_row(frame: &CpuFrame, y: usize, template: &[f32], matched: &[f32], difference: &mut [f32]) {
    let (pixels, sky) = (frame.plane().row(y as i32), frame.sky.row(y));
    let terms = pixels.iter().zip(sky.levels()).zip(template.iter().zip(matched));
    for (value, ((pixel, level), (template, matched))) in difference.iter_mut().zip(terms) {
        *value = if template.is_nan() { f32::NAN } else { pixel - level - matched };
    }
}
