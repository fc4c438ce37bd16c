//! The product of two factors on the CPU.
//!
//! Every pixel is one chain of fused multiply-adds, in the order of the terms. So neither the threads,
//! nor the blocks, nor the SIMD width change a bit of it.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::factor::{BlankMask, PANEL, PackedFactor, PanelTerm};
use crate::stages::common::image_view::finite_or_blank;

/// Panels along each side of a unit of parallel work, whose sums stay in the second-level cache.
const GROUP: usize = 4;
/// Words of terms that are added to those sums at a time; two panels' worth fit the first-level cache.
const STRETCH: usize = 2;

/// The product of two panels.
type PanelProduct = [PanelTerm; PANEL];

/// A unit of parallel work: its first panel of each factor, and its part of each row of the result.
struct ProductBlock<'a> {
    panels: [usize; 2],
    rows: Vec<&'a mut [f32]>,
}

/// `span` gives, for a panel of each factor, the words outside which their terms add nothing.
pub fn multiply(
    [left, right]: [&PackedFactor; 2],
    span: impl Fn([usize; 2]) -> Range<usize> + Sync,
    result: &mut [f32],
) {
    let arch = Arch::new();
    let scratch = || vec![[PanelTerm([0.0; PANEL]); PANEL]; GROUP * GROUP];
    blocks(result, right.extent.lines).into_par_iter().for_each_init(scratch, |sums, mut block| {
        let (down, across) = (block.rows.len().div_ceil(PANEL), block.rows[0].len().div_ceil(PANEL));
        let sums = &mut sums[..down * across];
        bytemuck::fill_zeroes(sums);
        for first in (0..left.extent.words()).step_by(STRETCH) {
            for (index, sums) in sums.iter_mut().enumerate() {
                let panels = [block.panels[0] + index / across, block.panels[1] + index % across];
                let span = span(panels);
                let words = first.max(span.start)..span.end.min(first + STRETCH);
                if !words.is_empty() {
                    let (left, right) = (left.piece(panels[0], words.clone()), right.piece(panels[1], words));
                    arch.dispatch(Accumulate { left, right, sums });
                }
            }
        }
        for (y, row) in block.rows.iter_mut().enumerate() {
            for (part, sums) in row.chunks_mut(PANEL).zip(&sums[y / PANEL * across..]) {
                for (pixel, sum) in part.iter_mut().zip(&sums[y % PANEL].0) {
                    *pixel = finite_or_blank(*sum);
                }
            }
        }
    });
}

fn blocks(result: &mut [f32], width: usize) -> Vec<ProductBlock<'_>> {
    const SIDE: usize = GROUP * PANEL;
    let (mut blocks, across) = (Vec::new(), width.div_ceil(SIDE));
    for (down, band) in result.chunks_mut(SIDE * width).enumerate() {
        let empty = |n| ProductBlock { panels: [down * GROUP, n * GROUP], rows: Vec::with_capacity(SIDE) };
        blocks.extend((0..across).map(empty));
        for row in band.chunks_mut(width) {
            let parts = blocks[down * across..].iter_mut().zip(row.chunks_mut(SIDE));
            parts.for_each(|(block, part)| block.rows.push(part));
        }
    }
    blocks
}

/// Adds the product of a piece of each factor to the sums.
struct Accumulate<'a> {
    left: (&'a [PanelTerm], &'a [BlankMask]),
    right: (&'a [PanelTerm], &'a [BlankMask]),
    sums: &'a mut PanelProduct,
}

impl WithSimd for Accumulate<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { left, right, sums } = self;
        if S::REGISTER_COUNT >= 32 {
            add_products::<S, 8, 3>(simd, left.0, right.0, sums);
        } else {
            add_products::<S, 6, 2>(simd, left.0, right.0, sums);
        }
        for (left, right) in left.1.iter().zip(right.1) {
            spread_blanks(left, right, sums);
        }
    }
}

/// Works on a patch of sums at a time, which takes three quarters of the registers.
#[inline(always)]
fn add_products<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: &[PanelTerm],
    right: &[PanelTerm],
    sums: &mut PanelProduct,
) {
    for (down, sums) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        for across in 0..PANEL / (VECTORS * S::F32_LANES) {
            let mut patch = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
            for j in 0..ROWS {
                patch[j] = vectors::<S, VECTORS>(&sums[j], across);
            }
            for (PanelTerm(left), right) in left.iter().zip(right) {
                let (left, right) = (left.as_chunks::<ROWS>().0[down], vectors::<S, VECTORS>(right, across));
                for j in 0..ROWS {
                    for i in 0..VECTORS {
                        patch[j][i] = simd.mul_add_e_f32s(simd.splat_f32s(left[j]), right[i], patch[j][i]);
                    }
                }
            }
            for j in 0..ROWS {
                S::as_mut_simd_f32s(&mut sums[j].0).0.as_chunks_mut().0[across] = patch[j];
            }
        }
    }
}

#[inline(always)]
fn vectors<S: Simd, const VECTORS: usize>(PanelTerm(values): &PanelTerm, index: usize) -> [S::f32s; VECTORS] {
    S::as_simd_f32s(values).0.as_chunks().0[index]
}

#[inline(always)]
fn spread_blanks(left: &BlankMask, right: &BlankMask, sums: &mut PanelProduct) {
    let any = |marks: &BlankMask| marks.iter().fold(0, |any, mark| any | mark);
    if any(left) & any(right) == 0 {
        return;
    }
    for (left, PanelTerm(sums)) in left.iter().zip(sums) {
        for (right, sum) in right.iter().zip(sums) {
            *sum = if left & right == 0 { *sum } else { f32::NAN };
        }
    }
}
