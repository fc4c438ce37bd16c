//! Starts tracklets: chooses the pairs of detections that are worth growing into chains.

use std::sync::OnceLock;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::chain::{ClutterMode, DetectionChain, DetectionChainSearch};
use super::history::{BRIGHT_CLASS, DetectionHistory, FrameDetections, LinkedDetection};
use super::kalman::KalmanFilter;
use super::persistence::{NoisePersistence, OVERLAP};
use super::tracklet::{Tracklet, TrackletCuts};
use super::trials::{PairGrade, TrialCounts};
use crate::stages::common::motion::{LinearMotion, Vector, distance_squared};

/// This many of a frame's brightest detections are also paired across a missed frame, at five times the cost.
const SKIPPING_SEEDS: usize = 48;
/// A pair's detections are at most this many brightness classes apart, unless the later one is bright.
const PAIR_CLASSES: u8 = 2;
/// The most pairs tried per frame. In a flood the brightest detections get them.
const MAX_PAIRS: usize = 4096;
/// Fewer pairs do not repay waking a thread.
const PAIRS_PER_TASK: usize = 64;
/// Detections that recur at one place give much the same chain in every frame, so it is grown only this often.
const RETRY_FRAMES: u32 = 8;
/// This many of a frame's standouts look back over `max_gap` frames, the next as many over half of that, and so on.
const FARTHEST_LOOKING: u64 = 3;
/// The earliest of three standouts may be off the line of the others by this share of their step, and a few widths.
const STEP_TOLERANCE: f64 = 0.15;
/// The counts of pairs are halved after every so many frames, so that a night's end is searched as deeply as its start.
const TRIAL_FRAMES: u64 = 4096;

/// The pairs that a sequence has tried. Each kind is far rarer than the one before, and is counted apart.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SeedTrials {
    neighbours: TrialCounts,
    standouts: TrialCounts,
    streaks: TrialCounts,
}

/// Two detections that may be of one object.
#[derive(Clone, Copy)]
struct SeedPair {
    /// The serial and the slot of each, in frame order.
    members: [(u64, usize); 2],
    grade: PairGrade,
}

/// Starts tracklets in one frame, from its free detections and those of the frames around it.
pub struct TrackletSeeder<'a> {
    history: &'a mut DetectionHistory,
    serial: u64,
    cuts: &'a TrackletCuts,
    persistence: OnceLock<NoisePersistence>,
    started: Vec<Tracklet>,
}

impl<'a> TrackletSeeder<'a> {
    /// For the frame with this serial.
    pub fn new(history: &'a mut DetectionHistory, serial: u64, cuts: &'a TrackletCuts) -> Self {
        Self { history, serial, cuts, persistence: OnceLock::new(), started: Vec::new() }
    }

    /// Tries each kind of pair in turn, and returns the tracklets that they start.
    pub fn seed(mut self, trials: &mut SeedTrials) -> Vec<Tracklet> {
        self.try_pairs(self.streak_pairs(&mut trials.streaks), &trials.streaks);
        self.try_pairs(self.neighbour_pairs(&mut trials.neighbours), &trials.neighbours);
        self.try_pairs(self.standout_pairs(&mut trials.standouts), &trials.standouts);
        if (self.serial + 1).is_multiple_of(TRIAL_FRAMES) {
            [&mut trials.streaks, &mut trials.neighbours, &mut trials.standouts]
                .into_iter()
                .for_each(TrialCounts::halve);
        }
        self.started
    }

    /// Each streak with those of the next two frames that it points at.
    fn streak_pairs(&self, trials: &mut TrialCounts) -> Vec<SeedPair> {
        let (cuts, mut pairs) = (self.cuts, Vec::new());
        for first in self.history.frame(self.serial).into_iter().flat_map(FrameDetections::free_streaks) {
            let later = self.history.frames(self.serial + 1..=self.serial + 1 + cuts.max_gap.min(1));
            for second in later.flat_map(FrameDetections::free_streaks) {
                if cuts.is_within_reach(&first, &second) {
                    let both = [first, second];
                    let grade = grade(both.map(|link| (link.position, link.class as u8)), first.star_sigma);
                    trials.add(grade);
                    if KalmanFilter::pair_evidence(&first, &second, cuts.timing) > 0.0 {
                        pairs.push(SeedPair { members: both.map(|link| (link.serial, link.slot)), grade });
                    }
                }
            }
        }
        pairs
    }

    /// Each detection with those within reach in the next frame, the brightest first.
    fn neighbour_pairs(&self, trials: &mut TrialCounts) -> Vec<SeedPair> {
        let (cuts, mut pairs) = (self.cuts, Vec::new());
        let Some(frame) = self.history.frame(self.serial) else { return pairs };
        for (rank, slot) in frame.brightest_first().into_iter().enumerate() {
            if pairs.len() >= MAX_PAIRS {
                break;
            }
            let Some(first @ (position, class)) = frame.free_position(slot) else { continue };
            let frames = if rank < SKIPPING_SEEDS { 2 } else { 1 };
            for later in self.history.frames(self.serial + 1..=self.serial + frames.min(cuts.max_gap + 1)) {
                let reach = cuts.speeds.fastest_faint * (later.time - frame.time + cuts.timing.error)
                    + frame.star_sigma;
                later.visit_near(position, reach, |next_slot| {
                    let Some(second @ (next_position, next_class)) = later.free_position(next_slot) else {
                        return;
                    };
                    let flares = f64::from(next_class) >= BRIGHT_CLASS && next_class >= class;
                    let recurs =
                        distance_squared(position, next_position) < (OVERLAP * frame.star_sigma).powi(2);
                    let was_tried = recurs && frame.predecessors(slot) % RETRY_FRAMES > 1;
                    if !was_tried && (flares || next_class.abs_diff(class) <= PAIR_CLASSES) {
                        let grade = grade([first, second], frame.star_sigma);
                        trials.add(grade);
                        pairs.push(SeedPair {
                            members: [(self.serial, slot), (later.serial, next_slot)],
                            grade,
                        });
                    }
                });
            }
        }
        pairs
    }

    /// The first two of three standouts that are in line and evenly spaced in time, at any speed, and of which
    /// the last is in this frame. They are of objects that flash, or that are too fast for the other pairs.
    fn standout_pairs(&self, trials: &mut TrialCounts) -> Vec<SeedPair> {
        let mut pairs = Vec::new();
        let Some(frame) = self.history.frame(self.serial) else { return pairs };
        for (rank, (_, third)) in (1..).zip(frame.free_standouts()) {
            let longest_period = ((self.cuts.max_gap + 1) / u64::div_ceil(rank, FARTHEST_LOOKING))
                .max(1)
                .min(self.serial.div_ceil(2));
            for middle in self.history.frames(self.serial - longest_period..=self.serial).rev().skip(1) {
                let period = self.serial - middle.serial;
                let earliest = middle.serial.saturating_sub(period + 1);
                for (second_slot, second) in middle.free_standouts() {
                    if second.1.abs_diff(third.1) > 2 * PAIR_CLASSES {
                        continue;
                    }
                    let grade = grade([second, third], frame.star_sigma);
                    trials.add(grade);
                    let motion = LinearMotion::through((middle.time, second.0), (frame.time, third.0));
                    let step = distance_squared(second.0, third.0).sqrt();
                    let tolerance = 2.0 * OVERLAP * frame.star_sigma + STEP_TOLERANCE * step;
                    for start in self
                        .history
                        .frames(earliest..=earliest + 2)
                        .filter(|start| start.serial < middle.serial)
                    {
                        let expected = motion.at_time(start.time);
                        let in_line = start
                            .free_standouts()
                            .filter(|(_, first)| distance_squared(first.0, expected) < tolerance * tolerance);
                        let members = |slot| [(start.serial, slot), (middle.serial, second_slot)];
                        pairs.extend(in_line.map(|(slot, _)| SeedPair { members: members(slot), grade }));
                    }
                }
            }
        }
        pairs
    }

    /// Grows `pairs`, and starts the tracklets that they give. Earlier pairs claim their detections first.
    fn try_pairs(&mut self, pairs: Vec<SeedPair>, trials: &TrialCounts) {
        let mut ranked: Vec<(usize, SeedPair)> = pairs.into_iter().enumerate().collect();
        // Slots are in spatial order, so each search finds in the cache what the last one read.
        ranked.sort_unstable_by_key(|(_, pair)| pair.members[0].1);
        let grown = ranked.par_iter().with_min_len(PAIRS_PER_TASK);
        let grown = grown.map_init(DetectionChain::default, |chain, &(rank, pair)| {
            Some((rank, pair, self.try_pair(pair, trials, chain)?))
        });
        let mut accepted: Vec<_> = grown.flatten_iter().collect();
        accepted.sort_by_key(|&(rank, ..)| rank);
        let mut chain = DetectionChain::default();
        for (_, pair, links) in accepted {
            let is_intact = links.iter().all(|link| self.history.is_free(link));
            let links = if is_intact { Some(links) } else { self.try_pair(pair, trials, &mut chain) };
            let threshold = trials.threshold(pair.grade, self.cuts.false_tracks);
            self.started
                .extend(links.map(|links| Tracklet::start(links, threshold, self.history, self.cuts.timing)));
        }
    }

    /// The links of the tracklet that a pair grows into, if both are free and it does.
    fn try_pair(
        &self,
        pair: SeedPair,
        trials: &TrialCounts,
        chain: &mut DetectionChain,
    ) -> Option<Vec<LinkedDetection>> {
        let link = |(serial, slot)| self.history.frame(serial)?.free_link(slot);
        let (first, second) = (link(pair.members[0])?, link(pair.members[1])?);
        let threshold = trials.threshold(pair.grade, self.cuts.false_tracks);
        let mut succeeds = |clutter| {
            let search = DetectionChainSearch { history: self.history, cuts: self.cuts, clutter };
            search.grow_pair([&first, &second], threshold, &self.persistence, chain)
        };
        (succeeds(ClutterMode::Ignore) && succeeds(ClutterMode::Measure)).then(|| chain.links.clone())
    }
}

/// The grade of two positions with their brightness classes.
fn grade([first, second]: [(Vector, u8); 2], star_sigma: f64) -> PairGrade {
    PairGrade::new([first.1, second.1], distance_squared(first.0, second.0) / (star_sigma * star_sigma))
}
