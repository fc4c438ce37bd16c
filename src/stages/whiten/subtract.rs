//! `residual = frame - sky - kernel * model`. Mirrors `whiten_subtract` in the kernels.

use multiversion::multiversion;
use rayon::prelude::*;

use super::recipe::{RADIUS, TAPS};
use crate::backend::cpu::{self, BAND};
use crate::stages::common::mesh::MeshRow;
use crate::stages::common::plane::{Plane, or_zero, repeat_edges};
use crate::stages::common::workspace::CpuFrame;

/// Pixels whose sums stay in registers through all the taps.
const LANES: usize = 64;

/// Fills `residual`, which is blank where the frame or the model is. Blank neighbours count as sky.
pub fn subtract(frame: &CpuFrame, model: Plane, kernel: &[[f32; TAPS]; TAPS], residual: &mut [f32]) {
    let width = frame.shape.width;
    if is_identity(kernel) {
        return cpu::rows(residual, width)
            .for_each(|(y, row)| subtract_model(frame, y, model.row(y as i32), row));
    }
    let stride = width.next_multiple_of(LANES) + 2 * RADIUS;
    cpu::bands(residual, width).for_each_init(
        || vec![0.0; (BAND + 2 * RADIUS) * stride],
        |padded, (top, band)| {
            for (y, row) in (top as i32 - RADIUS as i32..).zip(padded.chunks_exact_mut(stride)) {
                pad_row(model.row(y), &mut row[..width + 2 * RADIUS]);
            }
            for (y, residual) in (top..).zip(band.chunks_exact_mut(width)) {
                convolve_row(&padded[(y - top) * stride..], stride, kernel, residual);
                subtract_row(frame.plane().row(y as i32), frame.sky.row(y), model.row(y as i32), residual);
            }
        },
    );
}

/// Whether the model is the prediction. So it is unless `matched` has stars to fit.
pub fn is_identity(kernel: &[[f32; TAPS]; TAPS]) -> bool {
    (0..TAPS * TAPS).all(|tap| kernel[tap / TAPS][tap % TAPS] == f32::from(tap == TAPS * TAPS / 2))
}

/// Row `y` of the residual, when the model is the prediction.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn subtract_model(frame: &CpuFrame, y: usize, model: &[f32], residual: &mut [f32]) {
    let (pixels, sky) = (frame.plane().row(y as i32), frame.sky.row(y));
    for (((value, pixel), level), model) in residual.iter_mut().zip(pixels).zip(sky.levels()).zip(model) {
        *value = pixel - level - model;
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn pad_row(source: &[f32], padded: &mut [f32]) {
    padded[RADIUS..].iter_mut().zip(source).for_each(|(padded, &value)| *padded = or_zero(value));
    repeat_edges(padded, RADIUS);
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn convolve_row(padded: &[f32], stride: usize, kernel: &[[f32; TAPS]; TAPS], prediction: &mut [f32]) {
    for (run, prediction) in prediction.chunks_mut(LANES).enumerate() {
        let mut sums = [0.0; LANES];
        for (down, taps) in kernel.iter().enumerate() {
            let source = &padded[down * stride + run * LANES..][..LANES + 2 * RADIUS];
            for (tap, window) in taps.iter().zip(source.array_windows::<LANES>()) {
                (0..LANES).for_each(|lane| sums[lane] += tap * window[lane]);
            }
        }
        match prediction.as_mut_array() {
            Some(whole) => *whole = sums,
            None => prediction.copy_from_slice(&{ sums }[..prediction.len()]),
        }
    }
}

/// Turns `prediction` into the residual.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_row(pixels: &[f32], sky: MeshRow, model: &[f32], prediction: &mut [f32]) {
    for (((value, pixel), level), model) in prediction.iter_mut().zip(pixels).zip(sky.levels()).zip(model) {
        *value = if model.is_nan() { f32::NAN } else { pixel - level - *value };
    }
}
