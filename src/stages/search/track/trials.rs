//! Counts the pairs that have been tried, which set the evidence that a tracklet needs.
//!
//! Chance brings a pair to the evidence e at most once in exp(e) tries. A pair pays only for those that are at least
//! as bright and as close as itself, so three bright detections in line are not lost among the pairs of noise.

use serde::{Deserialize, Serialize};

use super::linked_detection::RegisteredPeak;
use crate::stages::common::motion::distance_squared;

/// Brighter classes than this many count as one.
const CLASSES: usize = 16;
/// Each range of separations ends at twice the one before.
const SEPARATIONS: usize = 8;
/// Where the first range ends, in star sigmas.
const CLOSEST: f64 = 4.0;

/// How bright and how close a pair is.
#[derive(Clone, Copy)]
pub struct PairGrade {
    class: u8,
    separation: u8,
}

impl PairGrade {
    pub fn new([first, second]: [RegisteredPeak; 2], star_sigma: f64) -> Self {
        let areas =
            (distance_squared(first.position, second.position) / (CLOSEST * star_sigma).powi(2)) as u32;
        let separation = areas.checked_ilog(4).map_or(0, |doublings| doublings as usize + 1);
        let class = usize::from(first.class.min(second.class));
        Self { class: class.min(CLASSES - 1) as u8, separation: separation.min(SEPARATIONS - 1) as u8 }
    }
}

/// The pairs of one kind that a sequence has tried.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TrialCounts {
    /// By brightness class, those that are no further apart than each range of separations.
    within: [[u64; SEPARATIONS]; CLASSES],
}

impl TrialCounts {
    /// Counts one more.
    pub fn add(&mut self, grade: PairGrade) {
        self.within[usize::from(grade.class)][usize::from(grade.separation)..]
            .iter_mut()
            .for_each(|count| *count += 1);
    }

    /// Forgets half of them.
    pub fn halve(&mut self) {
        self.within.as_flattened_mut().iter_mut().for_each(|count| *count /= 2);
    }

    /// The evidence that a pair must reach, once it has been counted.
    pub fn threshold(&self, grade: PairGrade, false_tracks: f64) -> f64 {
        let as_bright = self.within[usize::from(grade.class)..].iter();
        let trials: u64 = as_bright.map(|within| within[usize::from(grade.separation)]).sum();
        (trials as f64 / false_tracks).ln()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_pays_only_for_those_as_bright_and_as_close() {
        let peak = |class, x| RegisteredPeak { slot: 0, position: [x, 0.0], class };
        let grade = |[first, second]: [u8; 2], x| PairGrade::new([peak(first, 0.0), peak(second, x)], 1.0);
        let tried = [
            (grade([4, 5], 30.0), 900),
            (grade([4, 9], 3.0), 90),
            (grade([9, 8], 17.0), 9),
            (grade([31, 31], 1e9), 1),
        ];
        let mut trials = TrialCounts::default();
        tried.iter().for_each(|&(grade, count)| (0..count).for_each(|_| trials.add(grade)));
        let paid = tried.map(|(grade, _)| trials.threshold(grade, 0.1).exp().round());
        assert_eq!(paid, [9990.0, 900.0, 90.0, 10.0]);
    }
}
