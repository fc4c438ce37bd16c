//! Vectors of unit length, laid out for SIMD, and their cosines.

use anyhow::Result;
use multiversion::multiversion;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Vectors in a panel: three AVX2 registers.
pub const PANEL: usize = 24;
/// Vectors of one panel that meet the other at a time, so that the sums stay in registers.
const AT_ONCE: usize = 3;
/// Elements of both panels that fit the first-level cache.
const STRETCH: usize = 128;
/// Partial sums of a vector's squares, as in a warp.
const PARTS: usize = 32;

/// Element by element, the values of [`PANEL`] vectors.
type VectorPanel = [[f32; PANEL]];
/// The cosine of each vector of one panel with each of another.
pub type PanelCosines = [[f32; PANEL]; PANEL];

/// Numbered places for vectors of one length. An empty place holds NaN, which matches nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnitVectors {
    places: usize,
    length: usize,
    /// Panel after panel.
    #[serde(with = "crate::core::packed")]
    elements: Vec<[f32; PANEL]>,
}

impl UnitVectors {
    /// No places yet.
    pub fn none(length: usize) -> Self {
        Self { places: 0, length, elements: Vec::new() }
    }

    /// Empty places, in memory from `zeros`.
    pub fn new(
        places: usize,
        length: usize,
        zeros: impl FnOnce(usize) -> Result<Vec<[f32; PANEL]>>,
    ) -> Result<Self> {
        let mut elements = zeros(places.div_ceil(PANEL) * length)?;
        elements.fill([f32::NAN; PANEL]);
        Ok(Self { places, length, elements })
    }

    /// Elements of each vector.
    pub fn length(&self) -> usize {
        self.length
    }

    pub fn panels(&self) -> usize {
        self.places.div_ceil(PANEL)
    }

    /// Scales `vector` to unit length, and puts it in a place, which may be a new one. A vector that
    /// is zero or holds a blank leaves the place empty.
    pub fn set(&mut self, place: usize, vector: &[f32]) {
        self.places = self.places.max(place + 1);
        self.elements.resize(self.panels() * self.length, [f32::NAN; PANEL]);
        put(&mut self.elements[place / PANEL * self.length..][..self.length], place % PANEL, vector);
    }

    /// The same for every place, from vectors that lie end to end.
    pub fn set_all(&mut self, vectors: &[f32]) {
        let panels = self.elements.par_chunks_mut(self.length).zip(vectors.par_chunks(PANEL * self.length));
        panels.for_each(|(panel, vectors)| {
            vectors.chunks(self.length).enumerate().for_each(|(lane, vector)| put(panel, lane, vector));
        });
    }

    /// Those of one of its panels, row by row, with one of `others`.
    pub fn cosines(&self, panel: usize, others: &Self, other_panel: usize) -> PanelCosines {
        let mut cosines = [[0.0; PANEL]; PANEL];
        let in_use = (self.places - panel * PANEL).next_multiple_of(AT_ONCE).min(PANEL);
        add_products(self.panel(panel), others.panel(other_panel), &mut cosines[..in_use]);
        cosines[in_use..].fill([f32::NAN; PANEL]);
        cosines
    }

    /// That of one of its places with one of `others`, without the rounding of a long sum in `f32`.
    pub fn precise_cosine(&self, place: usize, others: &Self, other_place: usize) -> f64 {
        let pairs = self.vector(place).zip(others.vector(other_place));
        let [ab, aa, bb] = pairs.fold([0.0; 3], |[ab, aa, bb], (a, b)| [ab + a * b, aa + a * a, bb + b * b]);
        ab / (aa * bb).sqrt()
    }

    fn vector(&self, place: usize) -> impl Iterator<Item = f64> {
        self.panel(place / PANEL).iter().map(move |element| element[place % PANEL].into())
    }

    fn panel(&self, number: usize) -> &VectorPanel {
        &self.elements[number * self.length..][..self.length]
    }
}

fn put(panel: &mut VectorPanel, lane: usize, vector: &[f32]) {
    let scale = 1.0 / sum_of_squares(vector).sqrt();
    for (element, &value) in panel.iter_mut().zip(vector) {
        element[lane] = (f64::from(value) * scale) as f32;
    }
}

/// In the order of the kernel. No square of an `f32` overflows or vanishes in an `f64`.
fn sum_of_squares(vector: &[f32]) -> f64 {
    let mut sums = [0.0; PARTS];
    for run in vector.chunks(PARTS) {
        sums.iter_mut().zip(run).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
    }
    for half in (0..PARTS.ilog2()).rev().map(|level| 1 << level) {
        (0..half).for_each(|part| sums[part] += sums[part + half]);
    }
    sums[0]
}

/// Each cosine is one chain of fused multiply-adds in the order of the elements, on every processor.
#[multiversion(targets("x86_64+avx2+fma"))]
fn add_products(left: &VectorPanel, right: &VectorPanel, cosines: &mut [[f32; PANEL]]) {
    for (left, right) in left.chunks(STRETCH).zip(right.chunks(STRETCH)) {
        for (group, rows) in cosines.as_chunks_mut::<AT_ONCE>().0.iter_mut().enumerate() {
            let mut sums = *rows;
            for (left, right) in left.iter().zip(right) {
                for (sums, factor) in sums.iter_mut().zip(left.as_chunks::<AT_ONCE>().0[group]) {
                    for lane in 0..PANEL {
                        sums[lane] = factor.mul_add(right[lane], sums[lane]);
                    }
                }
            }
            *rows = sums;
        }
    }
}
