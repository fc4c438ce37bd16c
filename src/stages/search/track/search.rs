//! Grows a pair of detections into a chain, forward and then backward through the history.

use super::follower::KalmanFilter;
use super::history::{DetectionHistory, FrameDetections};
use super::judge::{TrackCuts, trim_end};
use super::link::LinkedDetection;

/// A chain is given up when its evidence falls below this.
const HOPELESS: f64 = -6.0;
/// An unproven chain may miss this many frames in a row for each step that it has made.
const MISSES_PER_STEP: u64 = 2;

/// Whether detections are weighed against the clutter around them, which costs thirty times as much.
#[derive(Clone, Copy, PartialEq)]
pub enum ClutterMode {
    /// Against their frame's density only.
    Quick,
    /// Against the local clutter too.
    Full,
}

/// A search through the history.
pub struct ChainSearch<'a> {
    /// Where to look.
    pub history: &'a DetectionHistory,
    /// What a track must meet.
    pub rules: &'a TrackCuts,
    /// How to weigh detections.
    pub care: ClutterMode,
}

/// Scratch space for one chain at a time.
#[derive(Default)]
pub struct DetectionChain {
    /// In frame order, once a search has succeeded.
    pub links: Vec<LinkedDetection>,
    /// The evidence of the first pair.
    seed: f64,
    /// The serial of each link after the first pair, and the evidence that it brought.
    gains: Vec<(u64, f64)>,
}

impl DetectionChain {
    fn evidence(&self) -> f64 {
        self.seed + self.gains.iter().map(|(_, gain)| gain).sum::<f64>()
    }

    /// Drops chance detections from the end, with their evidence, and turns the chain around.
    fn trim_and_turn(&mut self, rules: &TrackCuts) {
        trim_end(&mut self.links, rules.timing);
        if let [first, .., last] = self.links[..] {
            let kept = first.serial.min(last.serial)..=first.serial.max(last.serial);
            self.gains.retain(|(serial, _)| kept.contains(serial));
        }
        self.links.reverse();
    }
}

impl ChainSearch<'_> {
    /// Grows `chain` from a pair, and tells whether it is a track with at least the `proof` asked for.
    pub fn trace(
        &self,
        first: &LinkedDetection,
        second: &LinkedDetection,
        proof: f64,
        chain: &mut DetectionChain,
    ) -> bool {
        chain.links.clear();
        chain.gains.clear();
        chain.links.extend([*first, *second]);
        // A saturated blob may pass for a streak of any direction, so a mismatch is not held against a pair.
        chain.seed = KalmanFilter::pair_evidence(first, second, self.rules.timing).max(0.0);
        for direction in [1, -1] {
            if !self.grow(chain, direction, proof) || chain.gains.is_empty() {
                return false;
            }
            chain.trim_and_turn(self.rules);
        }
        // The evidence is counted from the pair, so it is void if the pair itself was chance.
        chain.links[0].serial <= first.serial && chain.evidence() >= proof && self.rules.admit(&chain.links)
    }

    /// The detection in `frame` that continues the object, if one is likelier than a miss.
    #[inline]
    pub fn next_link(&self, follower: &KalmanFilter, frame: &FrameDetections) -> Option<LinkedDetection> {
        let expected = follower.at_time(frame.time);
        let mut best: Option<(f64, usize)> = None;
        frame.visit_near(expected.at, expected.gate(frame.star_sigma), |slot| {
            let odds = follower.odds(&frame.link(slot));
            if best.is_none_or(|(best_odds, _)| odds > best_odds) {
                best = Some((odds, slot));
            }
        });
        let (mut odds, slot) = best?;
        let mut link = frame.link(slot);
        if self.care == ClutterMode::Full {
            let mut after = *follower;
            after.absorb(&link);
            link.clutter = self.history.clutter(&link, after.velocity);
            odds = follower.odds(&link);
        }
        // After k misses, another is k + 1 times as likely as a detection.
        (odds > (follower.misses_before(link.serial) + 1) as f64).then_some(link)
    }

    /// Adds links frame by frame in `direction`. Returns false if the chain proves too slow to be a track.
    fn grow(&self, chain: &mut DetectionChain, direction: i64, proof: f64) -> bool {
        let Some(mut follower) = KalmanFilter::through(&chain.links, self.rules.timing) else { return false };
        let mut serial = chain.links[chain.links.len() - 1].serial;
        let mut evidence = chain.evidence();
        while let Some(frame) = serial.checked_add_signed(direction).and_then(|next| self.history.frame(next))
        {
            serial = serial.wrapping_add_signed(direction);
            let earned =
                if evidence >= proof { u64::MAX } else { MISSES_PER_STEP * (chain.links.len() as u64 - 1) };
            if evidence < HOPELESS || follower.misses_before(serial) > earned.min(self.rules.max_gap) {
                break;
            }
            let Some(link) = self.next_link(&follower, frame) else { continue };
            let gain = follower.evidence(&link);
            evidence += gain;
            follower.absorb(&link);
            chain.links.push(link);
            chain.gains.push((serial, gain));
            if follower.top_speed() < self.rules.speeds.slowest {
                return false;
            }
        }
        true
    }
}
