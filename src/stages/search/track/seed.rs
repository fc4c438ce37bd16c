//! Starts tracks in one frame, from its free detections and those of the next frames.

use rayon::prelude::*;

use super::follower::KalmanFilter;
use super::history::DetectionHistory;
use super::judge::TrackCuts;
use super::link::{BRIGHT_CLASS, LinkedDetection};
use super::open::OpenTrack;
use super::search::{ChainSearch, ClutterMode, DetectionChain};

/// This many of a frame's brightest detections are also paired across a missed frame, at five times the cost.
const SKIPPING_SEEDS: usize = 48;
/// A pair's detections are at most this many brightness classes apart, unless the later one is bright.
const PAIR_CLASSES: u8 = 2;
/// The most pairs tried per frame. In a flood the brightest detections get them.
const MAX_PAIRS: usize = 4096;
/// Fewer do not repay waking a thread.
const PAIRS_PER_TASK: usize = 64;

/// The evidence that a track needs. Chance brings a pair to evidence e at most once in exp(e) tries.
pub fn proof(trials: u64, false_tracks: f64) -> f64 {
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

/// The work on one frame.
pub struct TrackSeeder<'a> {
    history: &'a mut DetectionHistory,
    serial: u64,
    rules: &'a TrackCuts,
    started: Vec<OpenTrack>,
}

impl<'a> TrackSeeder<'a> {
    /// For the frame with this serial.
    pub fn new(history: &'a mut DetectionHistory, serial: u64, rules: &'a TrackCuts) -> Self {
        Self { history, serial, rules, started: Vec::new() }
    }

    /// Pairs each streak with those of the next two frames that it points at. Returns how many pairs were tried.
    pub fn pair_streaks(&mut self, proof: f64) -> u64 {
        let (rules, mut chain, mut trials) = (self.rules, DetectionChain::default(), 0);
        let streaks = self.history.frame(self.serial).into_iter().flat_map(|frame| frame.streaks());
        for first in Vec::from_iter(streaks) {
            let holds = |second: LinkedDetection| {
                trials += 1;
                KalmanFilter::pair_evidence(&first, &second, rules.timing) > 0.0
                    && self.search(ClutterMode::Full).trace(&first, &second, proof, &mut chain)
            };
            if self.history.is_free(&first) && self.streaks_after(&first).any(holds) {
                self.start(chain.links.clone());
            }
        }
        trials
    }

    /// The same for detections of any shape, within `max_speed` of each other.
    pub fn pair_points(&mut self, proof: f64) -> u64 {
        let mut pairs = self.pairs();
        // Slots go by place, so each search finds in the cache what the last one read.
        pairs.sort_unstable_by_key(|pair| pair.first);
        let traced = pairs.par_iter().with_min_len(PAIRS_PER_TASK);
        let traced = traced
            .map_init(DetectionChain::default, |chain, &pair| Some((pair, self.trace(pair, proof, chain)?)));
        let mut proven: Vec<_> = traced.flatten_iter().collect();
        proven.sort_by_key(|(pair, _)| pair.rank);
        for (pair, links) in proven {
            let is_intact = links.iter().all(|link| self.history.is_free(link));
            if let Some(links) =
                if is_intact { Some(links) } else { self.trace(pair, proof, &mut DetectionChain::default()) }
            {
                self.start(links);
            }
        }
        pairs.len() as u64
    }

    /// The tracks that were started.
    pub fn into_tracks(self) -> Vec<OpenTrack> {
        self.started
    }

    /// The free streaks of the next frames that `first` could have become.
    fn streaks_after(&self, first: &LinkedDetection) -> impl Iterator<Item = LinkedDetection> {
        let later = self.history.frames(self.serial + 1..=self.serial + 1 + self.rules.max_gap.min(1));
        later
            .flat_map(|frame| frame.free_streaks())
            .filter(|second| self.rules.is_within_reach(first, second))
    }

    /// Those of the brightest detections first.
    fn pairs(&self) -> Vec<SeedPair> {
        let (rules, mut pairs) = (self.rules, Vec::new());
        let Some(frame) = self.history.frame(self.serial) else { return pairs };
        for (rank, first) in frame.brightest_first().into_iter().enumerate() {
            if pairs.len() >= MAX_PAIRS {
                break;
            }
            let Some((at, class)) = frame.free_spot(first) else { continue };
            let frames = if rank < SKIPPING_SEEDS { 2 } else { 1 };
            for later in self.history.frames(self.serial + 1..=self.serial + frames.min(rules.max_gap + 1)) {
                let reach =
                    rules.speeds.fastest * (later.time - frame.time + rules.timing.error) + frame.star_sigma;
                later.visit_near(at, reach, |slot| {
                    let next_class = later.class(slot);
                    let flares = f64::from(next_class) >= BRIGHT_CLASS && next_class >= class;
                    if flares || next_class.abs_diff(class) <= PAIR_CLASSES {
                        pairs.push(SeedPair { rank: pairs.len(), first, second: (later.serial, slot) });
                    }
                });
            }
        }
        pairs
    }

    /// The links of the track that a pair grows into, if both are free and it does.
    fn trace(&self, pair: SeedPair, proof: f64, chain: &mut DetectionChain) -> Option<Vec<LinkedDetection>> {
        let link = |(serial, slot)| self.history.frame(serial)?.free_link(slot);
        let (first, second) = (link((self.serial, pair.first))?, link(pair.second)?);
        let mut holds = |care| self.search(care).trace(&first, &second, proof, chain);
        (holds(ClutterMode::Quick) && holds(ClutterMode::Full)).then(|| chain.links.clone())
    }

    fn search(&self, care: ClutterMode) -> ChainSearch<'_> {
        ChainSearch { history: self.history, rules: self.rules, care }
    }

    fn start(&mut self, links: Vec<LinkedDetection>) {
        let mut follower = KalmanFilter::new(&links[0], &links[1], self.rules.timing);
        for (count, link) in links.iter().enumerate() {
            if count >= 2 {
                follower.absorb(link);
            }
            self.history.claim(link, follower.reach());
        }
        self.started.push(OpenTrack { links, follower });
    }
}
