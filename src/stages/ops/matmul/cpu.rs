//! `matmul` on the CPU.
//!
//! Every pixel is one chain of fused multiply-adds, in the order of the terms. So neither the threads,
//! nor the blocks, nor the SIMD width change a bit of it.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::factor::{
    FactorSide, MatrixProduct, PANEL_LINES, PackedFactor, PanelTerm, PanelTermMask, intermediate_pixels,
};
use crate::stages::common::image_view::finite_or_blank;
use crate::stages::op::prelude::*;

/// Panels along each side of a unit of parallel work, whose sums stay in the second-level cache.
const BLOCK_PANELS: usize = 4;
/// Words of terms that are added to those sums at a time; two panels' worth fit the first-level cache.
const CACHED_WORDS: usize = 2;

/// The stage on the CPU.
pub struct Cpu {
    products: Vec<CpuProduct>,
    /// `left x frame`, when `right` is still to come.
    intermediate: Vec<f32>,
}

struct CpuProduct {
    weights: PackedFactor,
    /// For each panel of the weights, the words that hold any that are not 0.
    spans: Vec<Range<usize>>,
    pixels: PackedFactor,
}

impl Cpu {
    pub fn new(planned: &[MatrixProduct], arena: &mut CpuArena) -> Result<Self> {
        let intermediate = arena.zeros(intermediate_pixels(planned))?;
        let mut products = Vec::new();
        for product in planned {
            let (weights, pixels) = (product.packed_weights()?, PackedFactor::new(product.pixels(), arena)?);
            products.push(CpuProduct { spans: weights.spans(PANEL_LINES), weights, pixels });
        }
        Ok(Self { products, intermediate })
    }
}

impl CpuProduct {
    fn apply(&mut self, image: &[f32], result: &mut [f32]) {
        self.pixels.pack(image, f32::is_nan);
        let side = self.weights.size.side;
        let span = |[down, across]: [usize; 2]| {
            self.spans[if side == FactorSide::Left { down } else { across }].clone()
        };
        multiply(side.arrange(&self.weights, &self.pixels), span, result);
    }
}

impl CpuStage for Cpu {
    fn process(&mut self, _pass: Pass, frame: &mut CpuFrame) {
        if let [first, second] = &mut self.products[..] {
            first.apply(&frame.source_image, &mut self.intermediate);
            second.apply(&self.intermediate, &mut frame.image);
        } else if let [only] = &mut self.products[..] {
            only.apply(&frame.source_image, &mut frame.image);
        }
    }
}

/// The product of two panels.
type PanelProduct = [PanelTerm; PANEL_LINES];

/// A unit of parallel work: its first panel of each factor, and its part of each row of the result.
struct ProductBlock<'a> {
    panels: [usize; 2],
    rows: Vec<&'a mut [f32]>,
}

/// `span` gives, for a panel of each factor, the words outside which their terms add nothing.
fn multiply(
    [left, right]: [&PackedFactor; 2],
    span: impl Fn([usize; 2]) -> Range<usize> + Sync,
    result: &mut [f32],
) {
    let arch = Arch::new();
    let scratch = || vec![[PanelTerm([0.0; PANEL_LINES]); PANEL_LINES]; BLOCK_PANELS * BLOCK_PANELS];
    blocks(result, right.size.lines).into_par_iter().for_each_init(scratch, |sums, mut block| {
        let (down, across) =
            (block.rows.len().div_ceil(PANEL_LINES), block.rows[0].len().div_ceil(PANEL_LINES));
        let sums = &mut sums[..down * across];
        bytemuck::fill_zeroes(sums);
        for first in (0..left.size.words()).step_by(CACHED_WORDS) {
            for (index, sums) in sums.iter_mut().enumerate() {
                let panels = [block.panels[0] + index / across, block.panels[1] + index % across];
                let span = span(panels);
                let words = first.max(span.start)..span.end.min(first + CACHED_WORDS);
                if !words.is_empty() {
                    let (left, right) = (left.piece(panels[0], words.clone()), right.piece(panels[1], words));
                    arch.dispatch(PanelAccumulation { left, right, sums });
                }
            }
        }
        for (y, row) in block.rows.iter_mut().enumerate() {
            for (part, sums) in row.chunks_mut(PANEL_LINES).zip(&sums[y / PANEL_LINES * across..]) {
                for (pixel, sum) in part.iter_mut().zip(&sums[y % PANEL_LINES].0) {
                    *pixel = finite_or_blank(*sum);
                }
            }
        }
    });
}

fn blocks(result: &mut [f32], width: usize) -> Vec<ProductBlock<'_>> {
    const SIDE: usize = BLOCK_PANELS * PANEL_LINES;
    let (mut blocks, across) = (Vec::new(), width.div_ceil(SIDE));
    for (down, band) in result.chunks_mut(SIDE * width).enumerate() {
        let empty = |n| ProductBlock {
            panels: [down * BLOCK_PANELS, n * BLOCK_PANELS],
            rows: Vec::with_capacity(SIDE),
        };
        blocks.extend((0..across).map(empty));
        for row in band.chunks_mut(width) {
            let parts = blocks[down * across..].iter_mut().zip(row.chunks_mut(SIDE));
            parts.for_each(|(block, part)| block.rows.push(part));
        }
    }
    blocks
}

/// Adds the product of a piece of each factor to the sums.
struct PanelAccumulation<'a> {
    left: (&'a [PanelTerm], &'a [PanelTermMask]),
    right: (&'a [PanelTerm], &'a [PanelTermMask]),
    sums: &'a mut PanelProduct,
}

impl WithSimd for PanelAccumulation<'_> {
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
        for across in 0..PANEL_LINES / (VECTORS * S::F32_LANES) {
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
fn spread_blanks(left: &PanelTermMask, right: &PanelTermMask, sums: &mut PanelProduct) {
    let any = |masks: &PanelTermMask| masks.iter().fold(0, |any, mask| any | mask);
    if any(left) & any(right) == 0 {
        return;
    }
    for (left, PanelTerm(sums)) in left.iter().zip(sums) {
        for (right, sum) in right.iter().zip(sums) {
            *sum = if left & right == 0 { *sum } else { f32::NAN };
        }
    }
}
