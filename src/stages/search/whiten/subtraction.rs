//! Convolves the template with the PSF-matching kernel and subtracts it, a few rows at a time.

use multiversion::multiversion;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::model::{KERNEL_RADIUS, KERNEL_SIDE, MatchingKernel};
use super::template::TemplateRows;
use crate::backend::cpu::{self, BAND, LANES, STRIP_ROWS};
use crate::core::frame::Shape;
use crate::stages::common::image_view::{or_zero, repeat_edges};
use crate::stages::common::workspace::CpuFrame;

const _: () = assert!(2 * KERNEL_RADIUS <= LANES, "a row's spare vector must hold its padding");

/// Copies `rows` into `template`, and sets `difference = frame - sky - kernel * template`. That is blank where the
/// frame or the template is, and blank neighbours count as sky.
pub fn subtract(
    frame: &CpuFrame,
    rows: TemplateRows,
    kernel: &MatchingKernel,
    template: &mut [f32],
    difference: &mut [f32],
) {
    let Shape { width, height } = frame.shape;
    if is_identity(kernel) {
        return cpu::rows(template, width).zip(difference.par_chunks_mut(width)).for_each(
            |((y, template), difference)| {
                rows.read([0, y], template);
                subtract_unmatched_row(frame, y, template, difference);
            },
        );
    }
    let (arch, stride) = (Arch::new(), width.next_multiple_of(LANES) + LANES);
    let scratch = || [BAND + 2 * KERNEL_RADIUS, STRIP_ROWS].map(|rows| vec![0.0; rows * stride]);
    let bands = cpu::bands(template, width).zip(difference.par_chunks_mut(BAND * width));
    bands.for_each_init(scratch, |[padded, matched], ((top, template), difference)| {
        let mut unread = 0;
        for (first, strip) in (0..).step_by(STRIP_ROWS).zip(difference.chunks_mut(STRIP_ROWS * width)) {
            for row in std::mem::replace(&mut unread, first + STRIP_ROWS + 2 * KERNEL_RADIUS)..unread {
                // The rows above and below are other bands' to keep.
                let kept = template.chunks_exact_mut(width).nth(row.wrapping_sub(KERNEL_RADIUS));
                let values = kept.unwrap_or(&mut matched[..width]);
                rows.read([0, (top + row).saturating_sub(KERNEL_RADIUS).min(height - 1)], values);
                pad_row(values, &mut padded[row * stride..][..width + 2 * KERNEL_RADIUS]);
            }
            let next = unread - KERNEL_RADIUS;
            let next_template = template.get(next * width..).unwrap_or(strip);
            let upcoming =
                [&frame.image[(top + first) * width..], strip, rows.memory_from(top + next), next_template];
            arch.dispatch(StripConvolution {
                padded: &padded[first * stride..],
                stride,
                kernel,
                matched,
                upcoming,
            });
            let convolved = template[first * width..].chunks_exact(width).zip(matched.chunks(stride));
            for ((y, difference), (template, matched)) in
                (top + first..).zip(strip.chunks_exact_mut(width)).zip(convolved)
            {
                subtract_row(frame, y, template, matched, difference);
            }
        }
    });
}

/// Whether the kernel changes nothing. That is so unless the method `matched` has stars to fit.
fn is_identity(kernel: &MatchingKernel) -> bool {
    let taps = kernel.as_flattened();
    taps.iter().enumerate().all(|(index, &tap)| tap == f32::from(index == taps.len() / 2))
}

/// Row `y` of the difference, when the kernel is the identity.
#[multiversion(targets("x86_64+avx512bw+avx512vl", "x86_64+avx2"))]
fn subtract_unmatched_row(frame: &CpuFrame, y: usize, template: &[f32], difference: &mut [f32]) {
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
    /// A strip of each is prefetched meanwhile.
    upcoming: [&'a [f32]; 4],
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
            cpu::prefetch_strips(&upcoming, x..x + S::F32_LANES);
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
