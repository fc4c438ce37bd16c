//! One side of a product, laid out for the inner loops of both back ends.
//!
//! A *line* is a row of the left factor or a column of the right one. A pixel of the product is the
//! sum over the *terms* of two lines.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use rayon::prelude::*;

use crate::backend::cpu::CpuArena;
use crate::core::frame::Shape;
use crate::stages::common::image_view::or_zero;

/// Lines that are stored side by side: three AVX-512 vectors, or six of AVX2.
pub const PANEL: usize = 48;
/// Terms whose marks share a word.
pub const WORD: usize = 32;
/// Lines are padded to a multiple of this, which is what a block of the kernel takes.
pub const BLOCK_LINES: usize = 128;

/// One term of a panel's lines.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PanelTerm(pub [f32; PANEL]);

/// For each of a panel's lines, a bit for each of `WORD` terms.
pub type BlankMask = [u32; PANEL];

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
    /// That of an image of this shape.
    pub fn new(side: FactorSide, shape: Shape) -> Self {
        let [lines, terms] = side.arrange(shape.height, shape.width);
        Self { side, lines, terms }
    }

    /// Where a term of a line is in the image.
    pub fn index(self, line: usize, term: usize) -> usize {
        if self.side == FactorSide::Left { line * self.terms + term } else { term * self.lines + line }
    }

    /// Blocks of the kernel that cover the lines.
    pub fn blocks(self) -> usize {
        self.lines.div_ceil(BLOCK_LINES)
    }

    /// Words of marks in each line.
    pub fn words(self) -> usize {
        self.terms.div_ceil(WORD)
    }

    /// How many `BlankMask` it is stored with.
    pub fn stored_marks(self) -> usize {
        (self.blocks() * BLOCK_LINES).div_ceil(PANEL) * self.words()
    }

    /// How many `PanelTerm`s: those of the marks, and some for the kernel, which fetches ahead.
    pub fn stored_terms(self) -> usize {
        (self.stored_marks() + 1) * WORD
    }
}

/// Panel after panel, padded with zeros. A product's pixel is blank where the marks of its two lines meet.
pub struct PackedFactor {
    pub extent: FactorSize,
    pub values: Vec<PanelTerm>,
    pub marks: Vec<BlankMask>,
}

impl PackedFactor {
    /// All zeros.
    pub fn new(extent: FactorSize, arena: &mut CpuArena) -> Result<Self> {
        Ok(Self {
            extent,
            values: arena.zeros(extent.stored_terms())?,
            marks: arena.zeros(extent.stored_marks())?,
        })
    }

    /// Takes the values of an image, with zeros for blanks, and marks those that are `marked`.
    pub fn pack(&mut self, image: &[f32], marked: impl Fn(f32) -> bool + Sync) {
        let (extent, words) = (self.extent, self.extent.words());
        let pieces = self.values.par_chunks_mut(WORD).zip(&mut self.marks).enumerate();
        pieces.take(extent.lines.div_ceil(PANEL) * words).for_each(|(piece, (terms, marks))| {
            gather(image, extent, piece / words * PANEL, piece % words * WORD, terms);
            *marks = mark_and_clean(terms, &marked);
        });
    }

    /// The terms and marks of a panel, for these words.
    #[inline(always)]
    pub fn piece(&self, panel: usize, words: Range<usize>) -> (&[PanelTerm], &[BlankMask]) {
        let first = panel * self.extent.words() + words.start;
        (&self.values[first * WORD..][..words.len() * WORD], &self.marks[first..][..words.len()])
    }

    /// For each group of this many lines, the words from its first mark to its last.
    pub fn spans(&self, group: usize) -> Vec<Range<usize>> {
        let (lines, words) = (self.extent.lines, self.extent.words());
        let span = |first: usize| {
            let marked = |word: &usize| {
                (first..lines.min(first + group))
                    .any(|line| self.marks[line / PANEL * words + word][line % PANEL] != 0)
            };
            (0..words).find(marked).unwrap_or(0)..(0..words).rfind(marked).map_or(0, |last| last + 1)
        };
        (0..lines).step_by(group).map(span).collect()
    }
}

/// Copies the part of an image that starts at this line and term.
fn gather(image: &[f32], extent: FactorSize, line: usize, term: usize, terms: &mut [PanelTerm]) {
    let (lines, length) = (PANEL.min(extent.lines - line), WORD.min(extent.terms - term));
    match extent.side {
        FactorSide::Left => {
            for lane in 0..lines {
                let row = &image[extent.index(line + lane, term)..][..length];
                terms.iter_mut().zip(row).for_each(|(PanelTerm(values), value)| values[lane] = *value);
            }
        }
        FactorSide::Right => {
            for (row, PanelTerm(values)) in (term..).zip(&mut terms[..length]) {
                values[..lines].copy_from_slice(&image[extent.index(line, row)..][..lines]);
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn mark_and_clean<F: Fn(f32) -> bool>(terms: &mut [PanelTerm], marked: &F) -> BlankMask {
    let mut marks = [0; PANEL];
    for (bit, PanelTerm(values)) in terms.iter_mut().enumerate() {
        for (mark, value) in marks.iter_mut().zip(values) {
            *mark |= u32::from(marked(*value)) << bit;
            *value = or_zero(*value);
        }
    }
    marks
}
