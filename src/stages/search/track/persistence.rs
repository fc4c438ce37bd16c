//! Measures how the night's own noise persists from frame to frame, and what that leaves of a chain's evidence.
//!
//! The Kalman filter weighs each detection as if chance drew it afresh. But a codec's flaws last for many frames and
//! creep. The recurrences that came and went without joining a tracklet show how far such noise travels.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::OnceLock;

use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::{CLASSES, LinkedDetection, OVERLAP};
use super::recurrences::Recurrence;
use super::tracklet::mean;
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::motion::distance_squared;

/// The furthest travels may be of real objects that were not linked, so the tail is fitted between these ranks.
const TAIL_RANKS: [usize; 2] = [16, 64];
/// A detection is compared with the noise that is at most this many brightness classes fainter.
const FAINTER_CLASSES: usize = 2;

/// How far the noise of each brightness class travels. Few chains need that, so the first that does measures it.
#[derive(Default)]
pub struct NoisePersistence {
    /// The pixels over which the share that travels further falls by a factor of e. It is 0 where noise is fresh
    /// in every frame.
    creep: OnceLock<[f64; CLASSES]>,
}

impl NoisePersistence {
    /// Measures it on the recurrences that have ended, and that no tracklet has claimed.
    fn measure(history: &DetectionHistory) -> [f64; CLASSES] {
        let mut creep = [0.0; CLASSES];
        let is_noise = |ended: &Recurrence| {
            history.frame(ended.serial).is_some_and(|frame| frame.free_peak(ended.slot).is_some())
        };
        // Only the furthest of each class can reach the ranks. Positive floats sort as their bits do.
        let mut furthest = [const { BinaryHeap::new() }; CLASSES];
        for ended in &history.recurrences().ended {
            let heap = &mut furthest[usize::from(ended.class)];
            let (entry, is_full) =
                ((Reverse(ended.travel_squared.to_bits()), ended.class), heap.len() == TAIL_RANKS[1]);
            if (!is_full || heap.peek() > Some(&entry)) && is_noise(ended) {
                if is_full {
                    heap.pop();
                }
                heap.push(entry);
            }
        }
        let mut noise = Vec::from_iter(furthest.into_iter().flatten());
        for (class, creep) in creep.iter_mut().enumerate() {
            noise.retain(|&(_, other)| usize::from(other) + FAINTER_CLASSES >= class);
            if noise.len() < TAIL_RANKS[1] {
                break;
            }
            let [far, near] =
                TAIL_RANKS.map(|rank| f64::from_bits(noise.select_nth_unstable(rank - 1).1.0.0).sqrt());
            let rarity = (TAIL_RANKS[1] as f64 / TAIL_RANKS[0] as f64).ln();
            *creep = ((far - near) / rarity).max(f64::MIN_POSITIVE);
        }
        creep
    }

    /// Whether such noise leaves `links` with less evidence than their `threshold`.
    ///
    /// Links that overlap the ones before them tell no more than how rarely noise travels as far as they do.
    pub fn explains(
        &self,
        history: &DetectionHistory,
        links: &[LinkedDetection],
        threshold: f64,
        timing: CadenceEstimate,
    ) -> bool {
        if !links.array_windows().any(|[link, next]| link.overlaps(next)) {
            return false;
        }
        let creeps = self.creep.get_or_init(|| Self::measure(history));
        if creeps[0] == 0.0 {
            return false;
        }
        let mut filter = KalmanFilter::new(&links[0], &links[1], timing);
        let weigh = |link| filter.weigh_and_update(link);
        let pair_evidence = KalmanFilter::pair_evidence(&links[0], &links[1], timing).max(0.0);
        let mut gains = [pair_evidence, 0.0].into_iter().chain(links[2..].iter().map(weigh));
        let (mut evidence, mut void) = (0.0, 0.0);
        for group in links.chunk_by(LinkedDetection::overlaps) {
            let arrival = gains.next().unwrap_or(0.0);
            let stay: f64 = gains.by_ref().take(group.len() - 1).sum();
            evidence += arrival + stay;
            // Whatever seems to creep further than this is a crowd of objects that are yet to be linked.
            let creep =
                creeps[mean(group, |link| link.class).round() as usize].min(OVERLAP * group[0].star_sigma);
            if creep > 0.0 {
                let travel = distance_squared(group[0].position, group[group.len() - 1].position).sqrt();
                void += (stay - travel / creep).max(0.0);
            }
        }
        void > 0.0 && evidence - void < threshold
    }
}
