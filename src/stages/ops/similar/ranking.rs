//! The best few matches of each item, which any number of threads may add to in any order.

use std::array;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use rayon::prelude::*;

use super::units::{PANEL, PanelCosines, UnitVectors};

/// Panels that stay in the second-level cache while the others pass by, if vectors are short.
const GROUP: usize = 8;
const SIGN: u32 = 1 << 31;

/// A match as one number that sorts best last: the cosine's bits, then the inverted index.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct MatchKey(u64);

impl MatchKey {
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    fn new(cosine: f32, index: u32) -> Self {
        // Adding zero makes the two zeros one.
        let bits = (cosine + 0.0).to_bits();
        let ordered = if bits & SIGN == 0 { bits | SIGN } else { !bits };
        Self(u64::from(ordered) << 32 | u64::from(!index))
    }

    /// The index and the cosine, unless the rank is empty.
    fn found(self) -> Option<(u32, f32)> {
        let ordered = (self.0 >> 32) as u32;
        let cosine = f32::from_bits(if ordered & SIGN == 0 { !ordered } else { ordered ^ SIGN });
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
    /// Those of `k` keys for each item, in their order.
    pub fn all(keys: impl Iterator<Item = MatchKey>, k: usize) -> impl Iterator<Item = Self> {
        keys.enumerate().filter_map(move |(place, key)| {
            let (index, cosine) = key.found()?;
            Some(Self { item: (place / k) as u64, other: index.into(), cosine: cosine.into() })
        })
    }
}

/// `k` keys for each item, best first.
pub struct TopMatches {
    k: usize,
    keys: Vec<AtomicU64>,
}

impl TopMatches {
    /// With nothing found yet, in memory from `zeros`.
    pub fn new(items: usize, k: usize, zeros: impl FnOnce(usize) -> Result<Vec<AtomicU64>>) -> Result<Self> {
        Ok(Self { k, keys: zeros(items.next_multiple_of(PANEL) * k)? })
    }

    /// Item after item, and then some empty ones.
    pub fn keys(&self) -> impl Iterator<Item = MatchKey> {
        self.keys.iter().map(|key| MatchKey(key.load(Relaxed)))
    }

    /// Finds the best others for each of `items`. Each cosine is computed once, and serves both.
    pub fn among(&mut self, items: &UnitVectors) {
        self.keys.fill_with(AtomicU64::default);
        (0..items.panels().div_ceil(GROUP)).into_par_iter().with_max_len(1).for_each(|group| {
            for right in group * GROUP..items.panels() {
                for left in (group * GROUP..=right).take(GROUP) {
                    let cosines = items.cosines(left, items, right);
                    let bars = [self.bars(left), self.bars(right)];
                    for_each_over(&cosines, &bars, |row, column| {
                        let pair = [left * PANEL + row, right * PANEL + column];
                        if pair[0] < pair[1] {
                            self.offer(pair[0], MatchKey::new(cosines[row][column], pair[1] as u32));
                            self.offer(pair[1], MatchKey::new(cosines[row][column], pair[0] as u32));
                        }
                    });
                }
            }
        });
    }

    /// Finds the best of `others` for each of `items`. `index` numbers the places of the others.
    pub fn against(&mut self, items: &UnitVectors, others: &UnitVectors, index: impl Fn(usize) -> u32) {
        self.keys.fill_with(AtomicU64::default);
        for right in 0..others.panels() {
            for left in 0..items.panels() {
                let cosines = items.cosines(left, others, right);
                for_each_over(&cosines, &[self.bars(left), [f32::INFINITY; PANEL]], |row, column| {
                    self.offer(
                        left * PANEL + row,
                        MatchKey::new(cosines[row][column], index(right * PANEL + column)),
                    );
                });
            }
        }
    }

    /// What a match must reach to count for each item of a panel. An old value only lets more through.
    fn bars(&self, panel: usize) -> [f32; PANEL] {
        array::from_fn(|lane| {
            let last = MatchKey(self.keys[(panel * PANEL + lane + 1) * self.k - 1].load(Relaxed));
            last.found().map_or(f32::NEG_INFINITY, |(_, cosine)| cosine)
        })
    }

    /// Each rank keeps the better key and hands the other down, so any order of arrival ends the same.
    fn offer(&self, item: usize, MatchKey(mut key): MatchKey) {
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

/// Visits the rare cosines that reach the bar of their row or that of their column.
#[multiversion(targets("x86_64+avx2"))]
fn for_each_over(cosines: &PanelCosines, bars: &[[f32; PANEL]; 2], mut visit: impl FnMut(usize, usize)) {
    for (row, (cosines, &bar)) in cosines.iter().zip(&bars[0]).enumerate() {
        let reaches = |column: usize| (cosines[column] >= bar) | (cosines[column] >= bars[1][column]);
        if (0..PANEL).fold(false, |any, column| any | reaches(column)) {
            (0..PANEL).filter(|&column| reaches(column)).for_each(|column| visit(row, column));
        }
    }
}
