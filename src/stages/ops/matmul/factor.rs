//! One side of a product, laid out for the inner loops of both back ends.
//!
//! A *line* is a row of the left factor or a column of the right one. A pixel of the product is the
//! sum over the *terms* of two lines.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu::CpuArena;
use crate::core::frame::{MAX_PIXELS, Shape};
use crate::stages::common::image_view::{ImageView, or_zero};

/// Lines that are stored side by side: three AVX-512 vectors, or six of AVX2.
pub const PANEL_LINES: usize = 48;
/// Terms whose mask bits share a word.
pub const WORD_TERMS: usize = 32;
/// Lines are padded to a multiple of this, which is what a block of the kernel takes.
pub const BLOCK_LINES: usize = 128;

/// One term of a panel's lines.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PanelTerm(pub [f32; PANEL_LINES]);

/// For each of a panel's lines, a bit for each of `WORD_TERMS` terms: a blank pixel, or a weight that is not 0.
pub type PanelTermMask = [u32; PANEL_LINES];

/// Which side of a product a factor is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FactorSide {
    Left,
    Right,
}

impl FactorSide {
    pub fn opposite(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }

    /// Puts `own` on this side of a pair.
    pub fn arrange<T>(self, own: T, other: T) -> [T; 2] {
        if self == Self::Left { [own, other] } else { [other, own] }
    }
}

/// The size of a factor, without its padding.
#[derive(Clone, Copy)]
pub struct FactorSize {
    pub side: FactorSide,
    pub lines: usize,
    pub terms: usize,
}

impl FactorSize {
    /// The size of an image of this shape.
    pub fn new(side: FactorSide, shape: Shape) -> Self {
        let [lines, terms] = side.arrange(shape.height, shape.width);
        Self { side, lines, terms }
    }

    /// Where a term of a line is in the image.
    pub fn index(self, line: usize, term: usize) -> usize {
        if self.side == FactorSide::Left { line * self.terms + term } else { term * self.lines + line }
    }

    /// Mask words in each line.
    pub fn words(self) -> usize {
        self.terms.div_ceil(WORD_TERMS)
    }

    /// How many `PanelTermMask`s it is stored with.
    pub fn stored_masks(self) -> usize {
        self.lines.next_multiple_of(BLOCK_LINES).div_ceil(PANEL_LINES) * self.words()
    }

    /// How many `PanelTerm`s it is stored with: one more word's worth, since the kernel fetches ahead.
    pub fn stored_terms(self) -> usize {
        (self.stored_masks() + 1) * WORD_TERMS
    }
}

/// Panel after panel, padded with zeros. A product's pixel is blank if the masks of its two lines share a bit.
pub struct PackedFactor {
    pub size: FactorSize,
    pub values: Vec<PanelTerm>,
    pub masks: Vec<PanelTermMask>,
}

impl PackedFactor {
    /// All zeros.
    pub fn new(size: FactorSize, arena: &mut CpuArena) -> Result<Self> {
        Ok(Self { size, values: arena.zeros(size.stored_terms())?, masks: arena.zeros(size.stored_masks())? })
    }

    /// Takes the values of an image, with zeros for blanks, and sets the mask bits of those that are `marked`.
    pub fn pack(&mut self, image: &[f32], marked: impl Fn(f32) -> bool + Sync) {
        let (size, words) = (self.size, self.size.words());
        let pieces = self.values.par_chunks_mut(WORD_TERMS).zip(&mut self.masks).enumerate();
        pieces.take(size.lines.div_ceil(PANEL_LINES) * words).for_each(|(piece, (terms, masks))| {
            gather(image, size, piece / words * PANEL_LINES, piece % words * WORD_TERMS, terms);
            *masks = mask_and_zero_blanks(terms, &marked);
        });
    }

    /// The terms and masks of a panel, for these words.
    #[inline(always)]
    pub fn piece(&self, panel: usize, words: Range<usize>) -> (&[PanelTerm], &[PanelTermMask]) {
        let first = panel * self.size.words() + words.start;
        (&self.values[first * WORD_TERMS..][..words.len() * WORD_TERMS], &self.masks[first..][..words.len()])
    }

    /// For each group of this many lines, the words from its first mask bit to its last.
    pub fn spans(&self, group: usize) -> Vec<Range<usize>> {
        let (lines, words) = (self.size.lines, self.size.words());
        let span = |first: usize| {
            let marked = |word: &usize| {
                (first..lines.min(first + group))
                    .any(|line| self.masks[line / PANEL_LINES * words + word][line % PANEL_LINES] != 0)
            };
            (0..words).find(marked).unwrap_or(0)..(0..words).rfind(marked).map_or(0, |last| last + 1)
        };
        (0..lines).step_by(group).map(span).collect()
    }
}

/// Copies the part of an image that starts at this line and term.
fn gather(image: &[f32], size: FactorSize, line: usize, term: usize, terms: &mut [PanelTerm]) {
    let (lines, length) = (PANEL_LINES.min(size.lines - line), WORD_TERMS.min(size.terms - term));
    match size.side {
        FactorSide::Left => {
            for lane in 0..lines {
                let row = &image[size.index(line + lane, term)..][..length];
                terms.iter_mut().zip(row).for_each(|(PanelTerm(values), value)| values[lane] = *value);
            }
        }
        FactorSide::Right => {
            for (row, PanelTerm(values)) in (term..).zip(&mut terms[..length]) {
                values[..lines].copy_from_slice(&image[size.index(line, row)..][..lines]);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn mask_and_zero_blanks<F: Fn(f32) -> bool>(terms: &mut [PanelTerm], marked: &F) -> PanelTermMask {
    let mut masks = [0; PANEL_LINES];
    for (bit, PanelTerm(values)) in terms.iter_mut().enumerate() {
        for (mask, value) in masks.iter_mut().zip(values) {
            *mask |= u32::from(marked(*value)) << bit;
            *value = or_zero(*value);
        }
    }
    masks
}

/// The size of `left x frame` when `right` is still to come; else 0.
pub fn intermediate_pixels(products: &[MatrixProduct]) -> usize {
    if let [first, _] = products { first.result().pixels() } else { 0 }
}

/// The multiplication of an image by one matrix, on one side.
pub struct MatrixProduct<'a> {
    pub side: FactorSide,
    pub matrix: ImageView<'a>,
    pub given: Shape,
}

impl MatrixProduct<'_> {
    pub fn weights(&self) -> FactorSize {
        FactorSize::new(self.side, self.matrix.shape)
    }

    pub fn pixels(&self) -> FactorSize {
        FactorSize::new(self.side.opposite(), self.given)
    }

    pub fn result(&self) -> Shape {
        let [height, width] = self.side.arrange(self.weights().lines, self.pixels().lines);
        Shape { width, height }
    }

    pub fn check(&self) -> Result<()> {
        let (key, [own, other]) = match self.side {
            FactorSide::Left => ("left", ["columns", "rows"]),
            FactorSide::Right => ("right", ["rows", "columns"]),
        };
        let (found, needed, result) = (self.weights().terms, self.pixels().terms, self.result());
        ensure!(
            found == needed,
            "`{key}` has {found} {own}, but the frames that reach it have {needed} {other}; the two must be equal"
        );
        ensure!(
            result.width.saturating_mul(result.height) <= MAX_PIXELS,
            "`{key}` would make an image of {result}, and the limit is {MAX_PIXELS} pixels"
        );
        Ok(())
    }

    /// The matrix as a factor, whose masks have a bit for each weight that is not 0.
    pub fn packed_weights(&self) -> Result<PackedFactor> {
        let mut weights = CpuArena::build(|arena| PackedFactor::new(self.weights(), arena))?;
        weights.pack(self.matrix.pixels, |weight| weight != 0.0);
        Ok(weights)
    }
}

crate::core::share_with_cuda!("matmul_factor");
