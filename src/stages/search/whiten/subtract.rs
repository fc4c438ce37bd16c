//! `residual = frame - sky - kernel * model`. Mirrors `whiten_subtract` in the kernels.

use multiversion::multiversion;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::recipe::{RADIUS, TAPS};
use crate::backend::cpu::{self, BAND};
use crate::stages::common::image_view::{ImageView, or_zero, repeat_edges};
use crate::stages::common::workspace::CpuFrame;

/// Rows that are predicted together, so that each load of the model feeds several sums.
const STRIP: usize = 8;
/// Pixels of the widest vector, and of a cache line.
const LANES: usize = 16;
const _: () = assert!(2 * RADIUS <= LANES, "a row's spare vector must hold its padding");

/// Fills `residual`, which is blank where the frame or the model is. Blank neighbours count as sky.
pub fn subtract(frame: &CpuFrame, model: ImageView, kernel: &[[f32; TAPS]; TAPS], residual: &mut [f32]) {
    let width = frame.shape.width;
    if is_identity(kernel) {
        return cpu::rows(residual, width)
            .for_each(|(y, row)| subtract_model(frame, y, model.row(y as i32), row));
    }
    let (arch, stride) = (Arch::new(), width.next_multiple_of(LANES) + LANES);
    let scratch = || [BAND + 2 * RADIUS, STRIP].map(|rows| vec![0.0; rows * stride]);
    cpu::bands(residual, width).for_each_init(scratch, |[padded, predicted], (top, band)| {
        for (y, row) in (top as i32 - RADIUS as i32..).zip(padded.chunks_exact_mut(stride)) {
            pad_row(model.row(y), &mut row[..width + 2 * RADIUS]);
        }
        for (first, strip) in (top..).step_by(STRIP).zip(band.chunks_mut(STRIP * width)) {
            let next_band = model.pixels.get((first + BAND + RADIUS) * width..).unwrap_or_default();
            let upcoming = [&frame.image[first * width..], strip, next_band];
            let padded = &padded[(first - top) * stride..];
            arch.dispatch(Convolution { padded, stride, kernel, predicted, upcoming });
            for ((y, residual), predicted) in
                (first..).zip(strip.chunks_exact_mut(width)).zip(predicted.chunks(stride))
            {
                subtract_row(frame, y, model.row(y as i32), predicted, residual);
            }
        }
    });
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

/// Predicts a strip. It is written in vectors, since the optimiser won't keep a column of sums in registers.
struct Convolution<'a> {
    /// The model, from `RADIUS` above and to the left of the strip. Its rows end in a spare vector.
    padded: &'a [f32],
    stride: usize,
    kernel: &'a [[f32; TAPS]; TAPS],
    /// With the same stride.
    predicted: &'a mut [f32],
    /// A strip's worth of each is fetched meanwhile, so that memory works while the core does.
    upcoming: [&'a [f32]; 3],
}

impl WithSimd for Convolution<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { padded, stride, kernel, predicted, upcoming } = self;
        assert!(
            padded.len() >= (STRIP + 2 * RADIUS) * stride && stride % LANES == 0 && S::F32_LANES <= LANES
        );
        for x in (0..stride - LANES).step_by(S::F32_LANES) {
            let mut sums = [simd.splat_f32s(0.0); STRIP];
            for line in (0..STRIP * S::F32_LANES).step_by(LANES) {
                upcoming.iter().for_each(|plane| cpu::prefetch(plane, STRIP * x + line));
            }
            for across in 0..TAPS {
                let mut column = [simd.splat_f32s(0.0); STRIP + 2 * RADIUS];
                for (row, values) in column.iter_mut().enumerate() {
                    // SAFETY: it ends within its row, and the rows were counted above.
                    // Checks would double the time.
                    *values = unsafe {
                        padded.as_ptr().add(row * stride + x + across).cast::<S::f32s>().read_unaligned()
                    };
                }
                for (down, taps) in kernel.iter().enumerate() {
                    let tap = simd.splat_f32s(taps[across]);
                    for row in 0..STRIP {
                        sums[row] = simd.add_f32s(sums[row], simd.mul_f32s(tap, column[row + down]));
                    }
                }
            }
            for (row, sum) in sums.into_iter().enumerate() {
                S::as_mut_simd_f32s(&mut predicted[row * stride + x..][..S::F32_LANES]).0[0] = sum;
            }
        }
    }
}

#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_row(frame: &CpuFrame, y: usize, model: &[f32], predicted: &[f32], residual: &mut [f32]) {
    let (pixels, sky) = (frame.plane().row(y as i32), frame.sky.row(y));
    let terms = pixels.iter().zip(sky.levels()).zip(model.iter().zip(predicted));
    for (value, ((pixel, level), (model, predicted))) in residual.iter_mut().zip(terms) {
        *value = if model.is_nan() { f32::NAN } else { pixel - level - predicted };
    }
}
