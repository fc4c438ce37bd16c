//! Vectors of unit length, laid out for SIMD, and their cosines.

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Vectors in a panel: three AVX2 registers.
pub const PANEL_VECTORS: usize = 24;
/// Vectors of one panel that meet the other at a time, so that the sums stay in registers.
const REGISTER_ROWS: usize = 3;
/// Elements of both panels that fit the first-level cache.
const CACHED_ELEMENTS: usize = 128;
/// Partial sums of a vector's squares, as in a warp.
const PARTIAL_SUMS: usize = 32;

/// Element by element, the values of [`PANEL_VECTORS`] vectors.
type VectorPanel = [[f32; PANEL_VECTORS]];
/// The cosine of each vector of one panel with each of another.
pub type PanelCosines = [[f32; PANEL_VECTORS]; PANEL_VECTORS];

/// Numbered slots for vectors of one length. An empty slot holds NaN, which matches nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnitVectors {
    #[serde(rename = "places")]
    slots: usize,
    length: usize,
    /// Panel after panel.
    #[serde(with = "crate::core::packed")]
    elements: Vec<[f32; PANEL_VECTORS]>,
}

impl UnitVectors {
    /// Has no slots yet.
    pub fn empty(length: usize) -> Self {
        Self { slots: 0, length, elements: Vec::new() }
    }

    /// Empty slots, in memory from `zeros`.
    pub fn new(
        slots: usize,
        length: usize,
        zeros: impl FnOnce(usize) -> Result<Vec<[f32; PANEL_VECTORS]>>,
    ) -> Result<Self> {
        let mut elements = zeros(slots.div_ceil(PANEL_VECTORS) * length)?;
        elements.fill([f32::NAN; PANEL_VECTORS]);
        Ok(Self { slots, length, elements })
    }

    /// Elements of each vector.
    pub fn length(&self) -> usize {
        self.length
    }

    pub fn panels(&self) -> usize {
        self.slots.div_ceil(PANEL_VECTORS)
    }

    /// Scales `vector` to unit length, and puts it in a slot, which may be a new one. A vector that
    /// is zero or holds a blank leaves the slot empty.
    pub fn set(&mut self, slot: usize, vector: &[f32]) {
        self.slots = self.slots.max(slot + 1);
        self.elements.resize(self.panels() * self.length, [f32::NAN; PANEL_VECTORS]);
        store_normalised(
            &mut self.elements[slot / PANEL_VECTORS * self.length..][..self.length],
            slot % PANEL_VECTORS,
            vector,
        );
    }

    /// Sets every slot, from vectors that lie end to end.
    pub fn set_all(&mut self, vectors: &[f32]) {
        let panels =
            self.elements.par_chunks_mut(self.length).zip(vectors.par_chunks(PANEL_VECTORS * self.length));
        panels.for_each(|(panel, vectors)| {
            vectors
                .chunks(self.length)
                .enumerate()
                .for_each(|(lane, vector)| store_normalised(panel, lane, vector));
        });
    }

    /// The cosines of one of its panels, row by row, with a panel of `others`.
    pub fn cosines(&self, panel: usize, others: &Self, other_panel: usize) -> PanelCosines {
        let mut cosines = [[0.0; PANEL_VECTORS]; PANEL_VECTORS];
        let in_use = (self.slots - panel * PANEL_VECTORS).next_multiple_of(REGISTER_ROWS).min(PANEL_VECTORS);
        add_products(self.panel(panel), others.panel(other_panel), &mut cosines[..in_use]);
        cosines[in_use..].fill([f32::NAN; PANEL_VECTORS]);
        cosines
    }

    /// The cosine of one of its slots with one of `others`, without the rounding of a long sum in `f32`.
    pub fn precise_cosine(&self, slot: usize, others: &Self, other_slot: usize) -> f64 {
        let pairs = self.vector(slot).zip(others.vector(other_slot));
        let [ab, aa, bb] = pairs.fold([0.0; 3], |[ab, aa, bb], (a, b)| [ab + a * b, aa + a * a, bb + b * b]);
        ab / (aa * bb).sqrt()
    }

    fn vector(&self, slot: usize) -> impl Iterator<Item = f64> {
        self.panel(slot / PANEL_VECTORS).iter().map(move |element| element[slot % PANEL_VECTORS].into())
    }

    fn panel(&self, number: usize) -> &VectorPanel {
        &self.elements[number * self.length..][..self.length]
    }
}

fn store_normalised(panel: &mut VectorPanel, lane: usize, vector: &[f32]) {
    let scale = 1.0 / sum_of_squares(vector).sqrt();
    for (element, &value) in panel.iter_mut().zip(vector) {
        element[lane] = (f64::from(value) * scale) as f32;
    }
}

/// Adds in the same order as the kernel. No square of an `f32` overflows or vanishes in an `f64`.
fn sum_of_squares(vector: &[f32]) -> f64 {
    let mut sums = [0.0; PARTIAL_SUMS];
    for run in vector.chunks(PARTIAL_SUMS) {
        sums.iter_mut().zip(run).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
    }
    for half in (0..PARTIAL_SUMS.ilog2()).rev().map(|level| 1 << level) {
        (0..half).for_each(|part| sums[part] += sums[part + half]);
    }
    sums[0]
}

/// Each cosine is one chain of fused multiply-adds in the order of the elements, on every processor.
#[multiversion(targets("x86_64+avx2+fma"))]
fn add_products(left: &VectorPanel, right: &VectorPanel, cosines: &mut [[f32; PANEL_VECTORS]]) {
    for (left, right) in left.chunks(CACHED_ELEMENTS).zip(right.chunks(CACHED_ELEMENTS)) {
        for (group, rows) in cosines.as_chunks_mut::<REGISTER_ROWS>().0.iter_mut().enumerate() {
            let mut sums = *rows;
            for (left, right) in left.iter().zip(right) {
                for (sums, factor) in sums.iter_mut().zip(left.as_chunks::<REGISTER_ROWS>().0[group]) {
                    for lane in 0..PANEL_VECTORS {
                        sums[lane] = factor.mul_add(right[lane], sums[lane]);
                    }
                }
            }
            *rows = sums;
        }
    }
}
