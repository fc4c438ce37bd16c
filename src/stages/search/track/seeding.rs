//! Starts tracklets: pairs detections of neighbouring frames, and grows each pair through the history.

use rayon::prelude::*;

use super::history::{BRIGHT_CLASS, DetectionHistory, FrameDetections, LinkedDetection};
use super::kalman::KalmanFilter;
use super::tracklet::{Tracklet, TrackletCuts, trim_end};

/// This many of a frame's brightest detections are also paired across a missed frame, at five times the cost.
const SKIPPING_SEEDS: usize = 48;
/// A pair's detections are at most this many brightness classes apart, unless the later one is bright.
const PAIR_CLASSES: u8 = 2;
/// The most pairs tried per frame. In a flood the brightest detections get them.
const MAX_PAIRS: usize = 4096;
/// Fewer pairs do not repay waking a thread.
const PAIRS_PER_TASK: usize = 64;
/// A chain is given up when its evidence falls below this.
const ABANDON_EVIDENCE: f64 = -6.0;
/// A chain without enough evidence yet may miss this many frames in a row for each step that it has made.
const MISSES_PER_STEP: u64 = 2;

/// Whether detections are weighed against the clutter around them, which costs thirty times as much.
#[derive(Clone, Copy, PartialEq)]
pub enum ClutterMode {
    /// Against their frame's density only.
    Ignore,
    /// Against the local clutter too.
    Measure,
}

/// Follows an object through the history.
pub struct DetectionChainSearch<'a> {
    pub history: &'a DetectionHistory,
    pub cuts: &'a TrackletCuts,
    pub clutter: ClutterMode,
}

/// Scratch space for one chain at a time.
#[derive(Default)]
struct DetectionChain {
    /// In frame order, once a search has succeeded.
    links: Vec<LinkedDetection>,
    /// The evidence of the first pair.
    pair_evidence: f64,
    /// The serial of each link after the first pair, and the evidence that it brought.
    gains: Vec<(u64, f64)>,
}

impl DetectionChain {
    fn evidence(&self) -> f64 {
        self.pair_evidence + self.gains.iter().map(|(_, gain)| gain).sum::<f64>()
    }

    /// Drops chance detections from the end, with their evidence, and turns the chain around.
    fn trim_and_reverse(&mut self, cuts: &TrackletCuts) {
        trim_end(&mut self.links, cuts.timing);
        if let [first, .., last] = self.links[..] {
            let kept = first.serial.min(last.serial)..=first.serial.max(last.serial);
            self.gains.retain(|(serial, _)| kept.contains(serial));
        }
        self.links.reverse();
    }
}

impl DetectionChainSearch<'_> {
    /// Grows `chain` from a pair, forward and then backward. Returns whether it is a tracklet at this `threshold`.
    fn grow_pair(&self, pair: [&LinkedDetection; 2], threshold: f64, chain: &mut DetectionChain) -> bool {
        let [first, second] = pair;
        chain.links.clear();
        chain.gains.clear();
        chain.links.extend([*first, *second]);
        // A saturated blob may pass for a streak of any direction, so a mismatch is not held against a pair.
        chain.pair_evidence = KalmanFilter::pair_evidence(first, second, self.cuts.timing).max(0.0);
        for direction in [1, -1] {
            if !self.grow(chain, direction, threshold) || chain.gains.is_empty() {
                return false;
            }
            chain.trim_and_reverse(self.cuts);
        }
        // The evidence is counted from the pair, so it is void if the pair itself was chance.
        chain.links[0].serial <= first.serial
            && chain.evidence() >= threshold
            && self.cuts.accepts(&chain.links)
    }

    /// The detection in `frame` that continues the object, if one is likelier than a miss.
    #[inline]
    fn next_link(&self, filter: &KalmanFilter, frame: &FrameDetections) -> Option<LinkedDetection> {
        let expected = filter.predict(frame.time);
        let mut best: Option<(f64, usize)> = None;
        frame.visit_near(expected.position, expected.gate(frame.star_sigma), |slot| {
            let ratio = filter.likelihood_ratio(&frame.link(slot));
            if best.is_none_or(|(best_ratio, _)| ratio > best_ratio) {
                best = Some((ratio, slot));
            }
        });
        let (mut ratio, slot) = best?;
        let mut link = frame.link(slot);
        if self.clutter == ClutterMode::Measure {
            let mut after = *filter;
            after.update(&link);
            link.clutter = self.history.clutter(&link, after.velocity);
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

    /// Adds links frame by frame in `direction`. Returns false if the chain proves too slow to be a tracklet.
    fn grow(&self, chain: &mut DetectionChain, direction: i64, threshold: f64) -> bool {
        let Some(mut filter) = KalmanFilter::through(&chain.links, self.cuts.timing) else { return false };
        let mut serial = chain.links[chain.links.len() - 1].serial;
        let mut evidence = chain.evidence();
        while let Some(frame) = serial.checked_add_signed(direction).and_then(|next| self.history.frame(next))
        {
            serial = serial.wrapping_add_signed(direction);
            let earned = MISSES_PER_STEP * (chain.links.len() as u64 - 1);
            let max_gap =
                if evidence >= threshold { self.cuts.max_gap } else { earned.min(self.cuts.max_gap) };
            if evidence < ABANDON_EVIDENCE || filter.misses_before(serial) > max_gap {
                break;
            }
            let Some(link) = self.next_link(&filter, frame) else { continue };
            let gain = filter.evidence(&link);
            evidence += gain;
            filter.update(&link);
            chain.links.push(link);
            chain.gains.push((serial, gain));
            if filter.max_speed() < self.cuts.speeds.slowest {
                return false;
            }
        }
        true
    }
}

/// The evidence that a tracklet needs. Chance brings a pair to evidence e at most once in exp(e) tries.
pub fn evidence_threshold(trials: u64, false_tracks: f64) -> f64 {
    (trials as f64 / false_tracks).ln()
}

/// Two detections that may be of one object.
#[derive(Clone, Copy)]
struct SeedPair {
    /// Its turn to claim detections.
    rank: usize,
    /// The slot of the first.
    first: usize,
    /// The serial and the slot of the second.
    second: (u64, usize),
}

/// Starts tracklets in one frame, from its free detections and those of the next frames.
pub struct TrackletSeeder<'a> {
    history: &'a mut DetectionHistory,
    serial: u64,
    cuts: &'a TrackletCuts,
    pub started: Vec<Tracklet>,
}

impl<'a> TrackletSeeder<'a> {
    /// For the frame with this serial.
    pub fn new(history: &'a mut DetectionHistory, serial: u64, cuts: &'a TrackletCuts) -> Self {
        Self { history, serial, cuts, started: Vec::new() }
    }

    /// Pairs each streak with those of the next two frames that it points at. Returns how many pairs were tried.
    pub fn pair_streaks(&mut self, threshold: f64) -> u64 {
        let (cuts, mut chain, mut trials) = (self.cuts, DetectionChain::default(), 0);
        let streaks = self.history.frame(self.serial).into_iter().flat_map(|frame| frame.streaks());
        for first in Vec::from_iter(streaks) {
            let succeeds = |second: LinkedDetection| {
                trials += 1;
                KalmanFilter::pair_evidence(&first, &second, cuts.timing) > 0.0
                    && self.search(ClutterMode::Measure).grow_pair([&first, &second], threshold, &mut chain)
            };
            if self.history.is_free(&first) && self.streaks_after(&first).any(succeeds) {
                self.start(chain.links.clone());
            }
        }
        trials
    }

    /// The same for detections of any shape, within `max_speed` of each other.
    pub fn pair_points(&mut self, threshold: f64) -> u64 {
        let mut pairs = self.pairs();
        // Slots are in spatial order, so each search finds in the cache what the last one read.
        pairs.sort_unstable_by_key(|pair| pair.first);
        let grown = pairs.par_iter().with_min_len(PAIRS_PER_TASK);
        let grown = grown.map_init(DetectionChain::default, |chain, &pair| {
            Some((pair, self.try_pair(pair, threshold, chain)?))
        });
        let mut accepted: Vec<_> = grown.flatten_iter().collect();
        accepted.sort_by_key(|(pair, _)| pair.rank);
        let mut chain = DetectionChain::default();
        for (pair, links) in accepted {
            let is_intact = links.iter().all(|link| self.history.is_free(link));
            let links = if is_intact { Some(links) } else { self.try_pair(pair, threshold, &mut chain) };
            links.into_iter().for_each(|links| self.start(links));
        }
        pairs.len() as u64
    }

    /// The free streaks of the next frames that `first` could have become.
    fn streaks_after(&self, first: &LinkedDetection) -> impl Iterator<Item = LinkedDetection> {
        let later = self.history.frames(self.serial + 1..=self.serial + 1 + self.cuts.max_gap.min(1));
        later.flat_map(|frame| frame.free_streaks()).filter(|second| self.cuts.is_within_reach(first, second))
    }

    /// The pairs to try, those of the brightest detections first.
    fn pairs(&self) -> Vec<SeedPair> {
        let (cuts, mut pairs) = (self.cuts, Vec::new());
        let Some(frame) = self.history.frame(self.serial) else { return pairs };
        for (rank, first) in frame.brightest_first().into_iter().enumerate() {
            if pairs.len() >= MAX_PAIRS {
                break;
            }
            let Some((position, class)) = frame.free_position(first) else { continue };
            let frames = if rank < SKIPPING_SEEDS { 2 } else { 1 };
            for later in self.history.frames(self.serial + 1..=self.serial + frames.min(cuts.max_gap + 1)) {
                let reach =
                    cuts.speeds.fastest * (later.time - frame.time + cuts.timing.error) + frame.star_sigma;
                later.visit_near(position, reach, |slot| {
                    let next_class = later.brightness_class(slot);
                    let flares = f64::from(next_class) >= BRIGHT_CLASS && next_class >= class;
                    if flares || next_class.abs_diff(class) <= PAIR_CLASSES {
                        pairs.push(SeedPair { rank: pairs.len(), first, second: (later.serial, slot) });
                    }
                });
            }
        }
        pairs
    }

    /// The links of the tracklet that a pair grows into, if both are free and it does.
    fn try_pair(
        &self,
        pair: SeedPair,
        threshold: f64,
        chain: &mut DetectionChain,
    ) -> Option<Vec<LinkedDetection>> {
        let link = |(serial, slot)| self.history.frame(serial)?.free_link(slot);
        let (first, second) = (link((self.serial, pair.first))?, link(pair.second)?);
        let mut succeeds = |clutter| self.search(clutter).grow_pair([&first, &second], threshold, chain);
        (succeeds(ClutterMode::Ignore) && succeeds(ClutterMode::Measure)).then(|| chain.links.clone())
    }

    fn search(&self, clutter: ClutterMode) -> DetectionChainSearch<'_> {
        DetectionChainSearch { history: self.history, cuts: self.cuts, clutter }
    }

    fn start(&mut self, links: Vec<LinkedDetection>) {
        let mut filter = KalmanFilter::new(&links[0], &links[1], self.cuts.timing);
        for (count, link) in links.iter().enumerate() {
            if count >= 2 {
                filter.update(link);
            }
            self.history.claim(link, filter.half_streak());
        }
        self.started.push(Tracklet { links, filter });
    }
}
