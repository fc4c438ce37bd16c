//! Measures how the night's own noise persists from frame to frame, and what that leaves of a chain's evidence.
//!
//! The Kalman filter weighs each detection as if chance drew it afresh. But a codec's flaws last for many frames and
//! creep. So every detection is followed for as long as another
//! recurs on it. Those that came and went without joining a tracklet show how far noise travels.

use std::cmp::Reverse;
use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::history::{
    CLASSES, DetectionHistory, FrameDetections, HISTORY_FRAMES, LinkedDetection, RegisteredPeak,
};
use super::kalman::KalmanFilter;
use super::tracklet::mean;
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::motion::{Vector, distance_squared};

/// Two images within this many star sigmas overlap.
pub const OVERLAP: f64 = 1.5;
/// What has recurred may go unseen for this many frames, so that a faint slow object is not taken to have ended.
const MAX_MISSES: u64 = 6;
/// The length of a step by which it advances, in star sigmas.
const ADVANCE: f64 = 0.7;
/// The furthest travels may be of real objects that were not linked, so the tail is fitted between these ranks.
const TAIL_RANKS: [usize; 2] = [16, 64];
/// A detection is compared with the noise that is at most this many brightness classes fainter.
const FAINTER_CLASSES: usize = 2;

/// What a detection adds to the earlier ones at its place.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Novelty {
    /// There were none.
    Appeared,
    /// It is a step further from the first of them than any other.
    Advanced,
    /// Nothing. A slow chain from it would be one that was grown before.
    Stayed,
}

/// Detections that follow each other at one place, each overlapping the one before.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Recurrence {
    /// The positions of the first and the latest, among the stars.
    ends: [Vector; 2],
    /// The serial and the slot of the latest.
    serial: u64,
    slot: usize,
    /// How many there are.
    count: u32,
    /// The square of the furthest distance from the first.
    travel_squared: f64,
    /// The highest brightness class.
    class: u8,
}

/// The recurrences of the frames in the history.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recurrences {
    ongoing: Vec<Recurrence>,
    /// Those of two or more detections, the oldest first.
    ended: VecDeque<Recurrence>,
}

impl Recurrences {
    /// Follows them into the next frame, and gives its detections their novelty.
    pub fn follow(&mut self, frame: &mut FrameDetections) {
        let serial = frame.serial;
        let begun = |RegisteredPeak { slot, position, class }| {
            let ends = [position; 2];
            Recurrence { ends, serial, slot, count: 1, travel_squared: 0.0, class }
        };
        let mut ongoing: Vec<Recurrence> = frame.peaks().map(begun).collect();
        for earlier in &self.ongoing {
            match frame.nearest(earlier.ends[1], OVERLAP * frame.star_sigma) {
                // Where two meet, the longer goes on.
                Some(slot) if ongoing[slot].count > earlier.count => {}
                Some(slot) => {
                    let next = &mut ongoing[slot];
                    (next.ends[0], next.count) = (earlier.ends[0], earlier.count.saturating_add(1));
                    next.travel_squared =
                        distance_squared(next.ends[0], next.ends[1]).max(earlier.travel_squared);
                    next.class = next.class.max(earlier.class);
                    let steps =
                        |travel_squared: f64| (travel_squared.sqrt() / (ADVANCE * frame.star_sigma)) as u32;
                    let has_advanced = steps(next.travel_squared) > steps(earlier.travel_squared);
                    frame.set_novelty(slot, if has_advanced { Novelty::Advanced } else { Novelty::Stayed });
                }
                None if earlier.count == 1 => {}
                None if serial - earlier.serial <= MAX_MISSES => ongoing.push(*earlier),
                None => self.ended.push_back(*earlier),
            }
        }
        self.ongoing = ongoing;
        let forgotten = self.ended.partition_point(|ended| serial - ended.serial >= HISTORY_FRAMES as u64);
        self.ended.drain(..forgotten);
    }
}

/// How far the noise of each brightness class travels.
pub struct NoisePersistence {
    /// The pixels over which the share that travels further falls by a factor of e. It is 0 where noise is fresh
    /// in every frame.
    creep: [f64; CLASSES],
}

impl NoisePersistence {
    /// Measures it on the recurrences that have ended, and that no tracklet has claimed.
    pub fn measure(history: &DetectionHistory) -> Self {
        let mut creep = [0.0; CLASSES];
        let is_noise = |ended: &&Recurrence| {
            history.frame(ended.serial).is_some_and(|frame| frame.free_peak(ended.slot).is_some())
        };
        let ended = history.recurrences().ended.iter().filter(is_noise);
        // Positive floats sort as their bits do.
        let mut noise: Vec<_> =
            ended.map(|ended| (Reverse(ended.travel_squared.to_bits()), ended.class)).collect();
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
        Self { creep }
    }

    /// Whether such noise leaves `links` with less evidence than their `threshold`.
    ///
    /// Links that overlap the ones before them tell no more than how rarely noise travels as far as they do.
    pub fn explains(&self, links: &[LinkedDetection], threshold: f64, timing: CadenceEstimate) -> bool {
        if self.creep[0] == 0.0 {
            return false;
        }
        let mut filter = KalmanFilter::new(&links[0], &links[1], timing);
        let weigh = |link| {
            let gain = filter.evidence(link);
            filter.update(link);
            gain
        };
        let pair_evidence = KalmanFilter::pair_evidence(&links[0], &links[1], timing).max(0.0);
        let mut gains = [pair_evidence, 0.0].into_iter().chain(links[2..].iter().map(weigh));
        let (mut evidence, mut void) = (0.0, 0.0);
        for group in links.chunk_by(LinkedDetection::overlaps) {
            let arrival = gains.next().unwrap_or(0.0);
            let stay: f64 = gains.by_ref().take(group.len() - 1).sum();
            evidence += arrival + stay;
            let creep = self.creep[mean(group, |link| link.class).round() as usize];
            if creep > 0.0 {
                let travel = distance_squared(group[0].position, group[group.len() - 1].position).sqrt();
                void += (stay - travel / creep).max(0.0);
            }
        }
        void > 0.0 && evidence - void < threshold
    }
}
