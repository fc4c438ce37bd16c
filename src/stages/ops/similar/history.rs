//! The latest vectors, which new ones are compared with.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::ranking::{CosineMatch, TopMatches};
use super::units::UnitVectors;
use crate::core::buffer::zeroed;

/// A ring that grows until it holds `capacity` vectors.
#[derive(Clone, Serialize, Deserialize)]
pub struct VectorHistory {
    capacity: usize,
    units: UnitVectors,
    /// What the vector in each place is called.
    #[serde(with = "crate::core::packed")]
    numbers: Vec<u64>,
    /// The place of the oldest.
    oldest: usize,
}

impl VectorHistory {
    pub fn new(capacity: usize, length: usize) -> Self {
        Self { capacity, units: UnitVectors::none(length), numbers: Vec::new(), oldest: 0 }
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
        ranking.against(&items, &self.units, |place| ((place + held - self.oldest) % held) as u32);
        // Scored again in f64, so that only a true repeat has a cosine of 1.
        let rescored = CosineMatch::all(ranking.keys(), k).map(|CosineMatch { item, other, .. }| {
            let place = (self.oldest + other as usize) % held;
            let cosine = items.precise_cosine(item as usize, &self.units, place);
            CosineMatch { item: first + item, other: self.numbers[place], cosine }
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
