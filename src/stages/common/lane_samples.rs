//! Medians of many small samples at once, by a sorting network with one sample in each SIMD lane.

use std::array::from_fn;
use std::sync::LazyLock;

use super::image_view::{at_least, at_most};
use crate::backend::cpu::LANES;

/// The values in each lane.
const COUNT: usize = 32;

/// The pairs that Batcher's odd-even merge sort puts in order, one after the other.
static SORTING_NETWORK: LazyLock<Vec<[usize; 2]>> = LazyLock::new(|| {
    let mut pairs = Vec::new();
    for merged in (1..=COUNT.ilog2()).map(|power| 1usize << power) {
        for gap in (0..merged.ilog2()).rev().map(|power| 1 << power) {
            let lows = (gap % (merged / 2)..COUNT).step_by(2 * gap).flat_map(|first| first..first + gap);
            pairs
                .extend(lows.map(|low| [low, low + gap]).filter(|[low, high]| low / merged == high / merged));
        }
    }
    pairs
});

/// Values, of which any may be blank.
pub struct LaneSamples(pub [[f32; LANES]; COUNT]);

impl LaneSamples {
    /// How many of each lane are not blank.
    #[inline(always)]
    pub fn known(&self) -> [u32; LANES] {
        let mut known = [0; LANES];
        for lanes in &self.0 {
            (0..LANES).for_each(|lane| known[lane] += u32::from(!lanes[lane].is_nan()));
        }
        known
    }

    /// Each lane's median, and the distance from that which has so many smaller ones. Without a value, both are infinite.
    #[inline(always)]
    pub fn medians_and_deviations(mut self, ranks: [u32; LANES]) -> [[f32; LANES]; 2] {
        let medians = self.ranked(self.known().map(|known| known / 2));
        for lanes in &mut self.0 {
            (0..LANES).for_each(|lane| lanes[lane] = (lanes[lane] - medians[lane]).abs());
        }
        [medians, self.ranked(ranks)]
    }

    /// Sorts each lane, with blanks as infinities, and returns its value of this rank.
    #[inline(always)]
    fn ranked(&mut self, ranks: [u32; LANES]) -> [f32; LANES] {
        self.0.as_flattened_mut().iter_mut().for_each(|value| *value = at_most(*value, f32::INFINITY));
        for &[low, high] in SORTING_NETWORK.iter() {
            let (mut lows, mut highs) = (self.0[low], self.0[high]);
            for (low, high) in lows.iter_mut().zip(&mut highs) {
                (*low, *high) = (at_most(*low, *high), at_least(*high, *low));
            }
            (self.0[low], self.0[high]) = (lows, highs);
        }
        from_fn(|lane| self.0[ranks[lane] as usize][lane])
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64Mcg;

    use super::*;
    use crate::stages::common::image_view::median;

    #[test]
    fn every_lane_gives_the_medians_of_its_own_values_without_the_blanks() {
        let mut random = Pcg64Mcg::seed_from_u64(1);
        for _ in 0..200 {
            let samples = LaneSamples(from_fn(|_| from_fn(|_| random.random_range(-1.0f32..9.0).sqrt())));
            let lane = |lane: usize| samples.0.map(|lanes| lanes[lane]);
            let medians: [f32; LANES] = from_fn(|n| median(lane(n)));
            let deviations = from_fn(|n| median(lane(n).map(|value| (value - medians[n]).abs())));
            let ranks = samples.known().map(|known| known / 2);
            assert_eq!(samples.medians_and_deviations(ranks), [medians, deviations]);
        }
    }
}
