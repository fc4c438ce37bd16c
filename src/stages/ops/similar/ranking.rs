//! The best few matches of each vector: among the others of its set, or in a history of earlier ones.

use std::array;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::vectors::{PANEL_VECTORS, PanelCosines, UnitVectors};
use crate::core::buffer::zeroed;

/// Panels that stay in the second-level cache while the others pass by, if vectors are short.
const CACHED_PANELS: usize = 8;
const SIGN_BIT: u32 = 1 << 31;

/// A match as one number that sorts best last: the cosine's bits, then the inverted index.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct MatchSortKey(u64);

impl MatchSortKey {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    fn new(cosine: f32, index: u32) -> Self {
        // Adding zero makes the two zeros one.
        let bits = (cosine + 0.0).to_bits();
        let ordered = if bits & SIGN_BIT == 0 { bits | SIGN_BIT } else { !bits };
        Self(u64::from(ordered) << 32 | u64::from(!index))
    }

    /// The index and the cosine, unless the rank is empty.
    fn decode(self) -> Option<(u32, f32)> {
        let ordered = (self.0 >> 32) as u32;
        let cosine = f32::from_bits(if ordered & SIGN_BIT == 0 { !ordered } else { ordered ^ SIGN_BIT });
        (self.0 != 0).then_some((!self.0 as u32, cosine))
    }
}

/// An item and one of its matches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CosineMatch {
    pub item: u64,
    pub other: u64,
    pub cosine: f64,
}

impl CosineMatch {
    /// Decodes `k` keys for each item, in their order.
    pub fn all(keys: impl Iterator<Item = MatchSortKey>, k: usize) -> impl Iterator<Item = Self> {
        keys.enumerate().filter_map(move |(slot, key)| {
            let (index, cosine) = key.decode()?;
            Some(Self { item: (slot / k) as u64, other: index.into(), cosine: cosine.into() })
        })
    }
}

/// `k` keys for each item, best first. Any number of threads may add to it, in any order.
pub struct TopMatches {
    k: usize,
    keys: Vec<AtomicU64>,
}

impl TopMatches {
    /// Starts with no matches, in memory from `zeros`.
    pub fn new(items: usize, k: usize, zeros: impl FnOnce(usize) -> Result<Vec<AtomicU64>>) -> Result<Self> {
        Ok(Self { k, keys: zeros(items.next_multiple_of(PANEL_VECTORS) * k)? })
    }

    /// The keys of item after item, and then some empty ones.
    pub fn keys(&self) -> impl Iterator<Item = MatchSortKey> {
        self.keys.iter().map(|key| MatchSortKey(key.load(Relaxed)))
    }

    /// Finds the best others for each of `items`. Each cosine is computed once, and serves both.
    pub fn rank_among(&mut self, items: &UnitVectors) {
        self.keys.fill_with(AtomicU64::default);
        (0..items.panels().div_ceil(CACHED_PANELS)).into_par_iter().with_max_len(1).for_each(|group| {
            for right in group * CACHED_PANELS..items.panels() {
                for left in (group * CACHED_PANELS..=right).take(CACHED_PANELS) {
                    let cosines = items.cosines(left, items, right);
                    let thresholds = [self.thresholds(left), self.thresholds(right)];
                    for_each_over(&cosines, &thresholds, |row, column| {
                        let pair = [left * PANEL_VECTORS + row, right * PANEL_VECTORS + column];
                        if pair[0] < pair[1] {
                            self.offer(pair[0], MatchSortKey::new(cosines[row][column], pair[1] as u32));
                            self.offer(pair[1], MatchSortKey::new(cosines[row][column], pair[0] as u32));
                        }
                    });
                }
            }
        });
    }

    /// Finds the best of `others` for each of `items`. `index` numbers the slots of `others`.
    pub fn rank_against(&mut self, items: &UnitVectors, others: &UnitVectors, index: impl Fn(usize) -> u32) {
        self.keys.fill_with(AtomicU64::default);
        for right in 0..others.panels() {
            for left in 0..items.panels() {
                let cosines = items.cosines(left, others, right);
                for_each_over(
                    &cosines,
                    &[self.thresholds(left), [f32::INFINITY; PANEL_VECTORS]],
                    |row, column| {
                        self.offer(
                            left * PANEL_VECTORS + row,
                            MatchSortKey::new(cosines[row][column], index(right * PANEL_VECTORS + column)),
                        );
                    },
                );
            }
        }
    }

    /// The cosine that a match must reach, for each item of a panel. A stale value only lets more through.
    fn thresholds(&self, panel: usize) -> [f32; PANEL_VECTORS] {
        array::from_fn(|lane| {
            let last = MatchSortKey(self.keys[(panel * PANEL_VECTORS + lane + 1) * self.k - 1].load(Relaxed));
            last.decode().map_or(f32::NEG_INFINITY, |(_, cosine)| cosine)
        })
    }

    /// Each rank keeps the better key and hands the other down, so any order of arrival ends the same.
    fn offer(&self, item: usize, MatchSortKey(mut key): MatchSortKey) {
        let ranks = &self.keys[item * self.k..][..self.k];
        if key < ranks[self.k - 1].load(Relaxed) {
            return;
        }
        for rank in ranks {
            if key > rank.load(Relaxed) {
                key = key.min(rank.fetch_max(key, Relaxed));
            }
        }
    }
}

/// Visits the rare cosines that reach the threshold of their row or that of their column.
#[multiversion(targets("x86_64+avx2"))]
fn for_each_over(
    cosines: &PanelCosines,
    thresholds: &[[f32; PANEL_VECTORS]; 2],
    mut visit: impl FnMut(usize, usize),
) {
    for (row, (cosines, &threshold)) in cosines.iter().zip(&thresholds[0]).enumerate() {
        let reaches =
            |column: usize| (cosines[column] >= threshold) | (cosines[column] >= thresholds[1][column]);
        if (0..PANEL_VECTORS).fold(false, |any, column| any | reaches(column)) {
            (0..PANEL_VECTORS).filter(|&column| reaches(column)).for_each(|column| visit(row, column));
        }
    }
}

/// The latest vectors, which new ones are compared with: a ring buffer that grows to `capacity`.
#[derive(Clone, Serialize, Deserialize)]
pub struct VectorHistory {
    capacity: usize,
    units: UnitVectors,
    /// The number of the frame or detection in each slot.
    #[serde(with = "crate::core::packed")]
    numbers: Vec<u64>,
    /// The slot of the oldest.
    oldest: usize,
}

impl VectorHistory {
    pub fn new(capacity: usize, length: usize) -> Self {
        Self { capacity, units: UnitVectors::empty(length), numbers: Vec::new(), oldest: 0 }
    }

    /// Finds the `k` best matches of `vectors`, which lie end to end and are numbered from `first`,
    /// and then keeps them.
    pub fn compare_and_keep(&mut self, first: u64, vectors: &[f32], k: usize) -> Result<Vec<CosineMatch>> {
        let (length, held) = (self.units.length(), self.numbers.len());
        let count = vectors.len() / length;
        let (mut items, mut ranking) =
            (UnitVectors::new(count, length, zeroed)?, TopMatches::new(count, k, zeroed)?);
        items.set_all(vectors);
        // Indices go by age, so that a tie goes to the lower number.
        ranking.rank_against(&items, &self.units, |slot| ((slot + held - self.oldest) % held) as u32);
        // Scored again in f64, so that only a true repeat has a cosine of 1.
        let rescored = CosineMatch::all(ranking.keys(), k).map(|CosineMatch { item, other, .. }| {
            let slot = (self.oldest + other as usize) % held;
            let cosine = items.precise_cosine(item as usize, &self.units, slot);
            CosineMatch { item: first + item, other: self.numbers[slot], cosine }
        });
        let mut matches: Vec<CosineMatch> = rescored.collect();
        matches.sort_by(|a, b| {
            a.item.cmp(&b.item).then(b.cosine.total_cmp(&a.cosine)).then(a.other.cmp(&b.other))
        });
        (first..).zip(vectors.chunks(length)).for_each(|(number, vector)| self.keep(number, vector));
        Ok(matches)
    }

    fn keep(&mut self, number: u64, vector: &[f32]) {
        if self.numbers.len() < self.capacity {
            self.units.set(self.numbers.len(), vector);
            self.numbers.push(number);
        } else {
            self.units.set(self.oldest, vector);
            self.numbers[self.oldest] = number;
            self.oldest = (self.oldest + 1) % self.capacity;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restored_history_carries_on_alike() {
        let feed = |history: &mut VectorHistory, first: u64| {
            let vectors: Vec<f32> = (5 * first..5 * (first + 40)).map(|n| ((n * n) as f32).sin()).collect();
            history.compare_and_keep(first, &vectors, 3).unwrap()
        };
        let mut history = VectorHistory::new(30, 5);
        feed(&mut history, 0);
        let mut restored = rmp_serde::from_slice(&rmp_serde::to_vec(&history).unwrap()).unwrap();
        for first in [40, 80] {
            let expected = feed(&mut history, first);
            assert!(
                expected.len() == 120
                    && expected.iter().all(|found| (first - 30..first).contains(&found.other))
            );
            assert_eq!(feed(&mut restored, first), expected);
        }
    }
}
