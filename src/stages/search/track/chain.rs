//! Grows a pair of detections into a chain through the history, and weighs the chain against chance.

use super::clutter::clutter;
use super::ends::without_stuck_end;
use super::frame_detections::FrameDetections;
use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::LinkedDetection;
use super::persistence::NoisePersistence;
use super::running_evidence::RunningEvidence;
use super::tracklet::{Tracklet, TrackletCuts};
use crate::stages::common::motion::{LinearMotion, distance_squared};

/// A chain is given up when its evidence falls below this.
const ABANDON_EVIDENCE: f64 = -6.0;
/// A chain without enough evidence yet may miss this many frames in a row for each step that it has made, beyond
/// those that its first pair missed.
const MISSES_PER_STEP: u64 = 2;

/// Whether detections are weighed against the clutter around them, which costs thirty times as much.
#[derive(Clone, Copy)]
pub enum ClutterMode<'a> {
    /// Against their frame's density only.
    Ignore,
    /// Against the local clutter too, but for these links.
    Measure(&'a [LinkedDetection]),
}

/// Scratch space for one chain at a time.
#[derive(Default)]
pub struct DetectionChain {
    /// In frame order, once a search has succeeded.
    pub links: Vec<LinkedDetection>,
    /// The evidence of the first pair.
    pair_evidence: f64,
    /// The frames between the two of that pair.
    pair_misses: u64,
    /// The serial of each link after the first pair, and the evidence that it brought.
    gains: Vec<(u64, f64)>,
}

impl DetectionChain {
    fn evidence(&self) -> f64 {
        self.pair_evidence + self.gains.iter().map(|(_, gain)| gain).sum::<f64>()
    }

    /// Drops the links after `best_length`, with their evidence, and turns the chain around.
    fn trim_and_reverse(&mut self, best_length: usize, threshold: f64) {
        let (kept, dropped) = self.links.split_at(best_length);
        let is_dropped = |serial| dropped.iter().any(|link| link.serial == serial);
        let lost: f64 =
            self.gains.iter().filter(|(serial, _)| is_dropped(*serial)).map(|(_, gain)| gain).sum();
        // A filter that runs backward may lose an object that braked hard, though it was followed forward.
        if lost < threshold || !self.links[0].is_bright() {
            self.links.truncate(kept.len());
        }
        if let [first, .., last] = self.links[..] {
            let kept = first.serial.min(last.serial)..=first.serial.max(last.serial);
            self.gains.retain(|(serial, _)| kept.contains(serial));
        }
        self.links.reverse();
    }
}

/// Follows an object through the history.
pub struct DetectionChainSearch<'a> {
    pub history: &'a DetectionHistory,
    pub cuts: &'a TrackletCuts,
    pub clutter: ClutterMode<'a>,
}

impl DetectionChainSearch<'_> {
    /// Grows `chain` from a pair, forward and then backward. Returns whether it is a tracklet at this `threshold`.
    pub fn grow_pair(
        &self,
        [first, second]: [&LinkedDetection; 2],
        threshold: f64,
        persistence: &NoisePersistence,
        chain: &mut DetectionChain,
    ) -> bool {
        chain.links.clear();
        chain.gains.clear();
        chain.links.extend([*first, *second]);
        // A saturated blob may pass for a streak of any direction, so a mismatch is not held against a pair.
        chain.pair_evidence = KalmanFilter::pair_evidence(first, second, self.cuts.timing).max(0.0);
        if chain.pair_evidence > 0.0
            && let ClutterMode::Measure(own) = self.clutter
        {
            // Streaks on an edge point at each other anyway.
            let velocity =
                LinearMotion::through((first.time, first.position), (second.time, second.position)).velocity;
            let step = distance_squared(first.position, second.position).sqrt();
            let odds = second.density / clutter(self.history, second, own, velocity, step);
            chain.pair_evidence = chain.pair_evidence.min(odds.ln_1p());
        }
        chain.pair_misses = second.serial - first.serial - 1;
        for direction in [1, -1] {
            match self.grow(chain, direction, threshold) {
                Some(best_length) if !chain.gains.is_empty() => {
                    chain.trim_and_reverse(best_length, threshold)
                }
                _ => return false,
            }
        }
        // The evidence is counted from the pair, so it is void if the pair itself was chance.
        chain.links[0].serial <= first.serial
            && chain.evidence() >= threshold
            && self.cuts.accepts(&chain.links)
            && !persistence.explains(self.history, &chain.links, threshold, self.cuts.timing)
    }

    /// The detection in `frame` that continues the object, if one is likelier than a miss.
    #[inline]
    fn next_link(&self, filter: &KalmanFilter, frame: &FrameDetections) -> Option<LinkedDetection> {
        let (expected, margin) = filter.expect(frame.time);
        let mut best: Option<(f64, usize)> = None;
        frame.visit_near(expected, margin.min(filter.max_gate(frame.star_sigma)), |slot| {
            if !filter.could_be(expected, frame.peak(slot), margin) {
                return;
            }
            let ratio = filter.likelihood_ratio(&frame.link(slot));
            if best.is_none_or(|(best_ratio, _)| ratio > best_ratio) {
                best = Some((ratio, slot));
            }
        });
        let (mut ratio, slot) = best?;
        let mut link = frame.link(slot);
        if let ClutterMode::Measure(own) = self.clutter {
            let mut after = *filter;
            after.update(&link);
            let step = distance_squared(filter.position, link.position).sqrt();
            link.clutter = clutter(self.history, &link, own, after.velocity, step);
            ratio = filter.likelihood_ratio(&link);
        }
        // After k misses, another is k + 1 times as likely as a detection.
        (ratio > (filter.misses_before(link.serial) + 1) as f64).then_some(link)
    }

    /// A tracklet's detection in a later frame, and its filter after that.
    pub fn next_step(&self, tracklet: &Tracklet, serial: u64) -> Option<(LinkedDetection, KalmanFilter)> {
        let mut filter = tracklet.filter;
        let link = self.next_link(&filter, self.history.frame(serial)?)?;
        filter.update(&link);
        Some((link, filter))
    }

    /// Adds links frame by frame in `direction`. Returns after how many the evidence peaks, unless the chain proves too
    /// slow to be a tracklet. One that has moved and then stuck ends there.
    fn grow(&self, chain: &mut DetectionChain, direction: i64, threshold: f64) -> Option<usize> {
        let mut running = RunningEvidence::of(&chain.links, self.cuts.timing)?;
        let mut serial = chain.links[chain.links.len() - 1].serial;
        let mut evidence = chain.evidence();
        let mut was_bright = chain.links.iter().any(LinkedDetection::is_bright);
        while let Some(frame) = serial.checked_add_signed(direction).and_then(|next| self.history.frame(next))
        {
            serial = serial.wrapping_add_signed(direction);
            let earned = chain.pair_misses + MISSES_PER_STEP * (chain.links.len() as u64 - 1);
            let max_gap =
                if evidence >= threshold { self.cuts.max_gap } else { earned.min(self.cuts.max_gap) };
            if evidence < ABANDON_EVIDENCE || running.filter.misses_before(serial) > max_gap {
                break;
            }
            let Some(link) = self.next_link(&running.filter, frame) else { continue };
            let gain = running.push(&link);
            evidence += gain;
            chain.links.push(link);
            chain.gains.push((serial, gain));
            was_bright |= link.is_bright();
            if running.filter.max_speed() < self.cuts.slowest_linked(running.filter.is_bright(), was_bright) {
                let (all, moving) = (chain.links.len(), without_stuck_end(&chain.links, &[]).len());
                chain.links.truncate(moving);
                return (moving < all).then(|| moving.min(running.best_length));
            }
        }
        Some(running.best_length)
    }
}
