//! Starts tracklets: chooses the pairs of detections that are worth growing into chains.

use std::f64::consts::GOLDEN_RATIO;
use std::iter;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::chain::{ClutterMode, DetectionChain, DetectionChainSearch};
use super::clutter::own_links;
use super::frame_detections::{FrameDetections, Novelty};
use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::{BRIGHT_CLASS, LinkedDetection, OVERLAP, RegisteredPeak, STANDOUT_CLASS};
use super::persistence::NoisePersistence;
use super::tracklet::{Tracklet, TrackletCuts};
use super::trials::{PairGrade, TrialCounts};
use crate::stages::common::motion::{LinearMotion, distance_squared};

/// A pair's detections are at most this many brightness classes apart, unless the later one is bright.
const PAIR_CLASSES: u8 = 2;
/// The most pairs tried per frame. In a flood the brightest detections get them.
const MAX_PAIRS: usize = 4096;
/// Fewer pairs do not repay waking a thread.
const PAIRS_PER_TASK: usize = 192;
/// About the most pairs of standouts examined per frame. Where many stand out, each frame tries a share of the
/// periods, and a flashing object has many flashes at which to be found.
const MAX_STANDOUT_PAIRS: usize = 256;
/// The earliest of three standouts may be this many star sigmas off the line of the others.
const STANDOUT_TOLERANCE: f64 = 4.0;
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
    persistence: NoisePersistence,
    started: Vec<Tracklet>,
}

impl<'a> TrackletSeeder<'a> {
    /// For the frame with this serial.
    pub fn new(history: &'a mut DetectionHistory, serial: u64, cuts: &'a TrackletCuts) -> Self {
        Self { history, serial, cuts, persistence: NoisePersistence::default(), started: Vec::new() }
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
                    let grade = PairGrade::new(both.map(|link| link.peak()), first.star_sigma);
                    trials.add(grade);
                    if KalmanFilter::pair_evidence(&first, &second, cuts.timing) > 0.0 {
                        pairs.push(SeedPair { members: both.map(|link| (link.serial, link.slot)), grade });
                    }
                }
            }
        }
        pairs
    }

    /// Each detection with those within reach in the next frame, the brightest first. One that is far above the
    /// noise is also paired across a missed frame.
    fn neighbour_pairs(&self, trials: &mut TrialCounts) -> Vec<SeedPair> {
        let (cuts, mut pairs) = (self.cuts, Vec::new());
        let Some(frame) = self.history.frame(self.serial) else { return pairs };
        for first in frame.brightest_first().filter_map(|slot| frame.free_peak(slot)) {
            if pairs.len() >= MAX_PAIRS {
                break;
            }
            let novelty = frame.novelty(first.slot);
            let is_faint = first.class < STANDOUT_CLASS;
            let may_skip = first.class >= STANDOUT_CLASS && novelty == Novelty::Appeared && cuts.max_gap > 0;
            for later in self.history.frames(self.serial + 1..=self.serial + 1 + u64::from(may_skip)) {
                let reach = cuts.speeds.fastest_faint * (later.time - frame.time + cuts.timing.error)
                    + frame.star_sigma;
                later.visit_near(first.position, reach, |slot| {
                    let second = later.peak(slot);
                    let flares = f64::from(second.class) >= BRIGHT_CLASS && second.class >= first.class;
                    let overlaps = distance_squared(first.position, second.position)
                        < (OVERLAP * frame.star_sigma).powi(2);
                    // What may be standing still is tried each time that it has advanced.
                    let has_stayed = match novelty {
                        Novelty::Appeared => {
                            is_faint && frame.serial > 0 && later.novelty(slot) == Novelty::Stayed
                        }
                        Novelty::Advanced => false,
                        Novelty::Stayed => true,
                    };
                    if !(overlaps && has_stayed)
                        && (flares || second.class.abs_diff(first.class) <= PAIR_CLASSES)
                    {
                        let grade = PairGrade::new([first, second], frame.star_sigma);
                        trials.add(grade);
                        pairs.push(SeedPair {
                            members: [(frame.serial, first.slot), (later.serial, slot)],
                            grade,
                        });
                    }
                });
            }
        }
        pairs
    }

    /// The first two of three standouts that are in line and evenly spaced in time, give or take a frame, and of
    /// which the last is in this frame. They are of objects that flash, or that are too fast for the other pairs.
    fn standout_pairs(&self, trials: &mut TrialCounts) -> Vec<SeedPair> {
        let mut pairs = Vec::new();
        let Some(frame) = self.history.frame(self.serial) else { return pairs };
        let thirds: Vec<RegisteredPeak> = frame.free_standouts().collect();
        let longest_period = (self.cuts.max_gap + 1).min(self.serial.div_ceil(2));
        let stride = (thirds.len().pow(2) * longest_period as usize).div_ceil(MAX_STANDOUT_PAIRS);
        if stride == 0 {
            return pairs;
        }
        // The golden ratio's multiples keep step with no period.
        let phase = ((self.serial as f64 * GOLDEN_RATIO).fract() * stride as f64) as u64;
        let are_alike =
            |one: RegisteredPeak, other: RegisteredPeak| one.class.abs_diff(other.class) <= 2 * PAIR_CLASSES;
        let periods = iter::once(1).chain((2 + phase..=longest_period).step_by(stride));
        for middle in periods.filter_map(|period| self.history.frame(self.serial - period)) {
            let start = (2 * middle.serial).saturating_sub(self.serial);
            let starts = start.saturating_sub(1)..=(start + 1).min(middle.serial.saturating_sub(1));
            for second in middle.free_standouts() {
                for &third in thirds.iter().filter(|third| are_alike(second, **third)) {
                    // A star that flickers is in line with itself.
                    if distance_squared(second.position, third.position)
                        < (STANDOUT_TOLERANCE * frame.star_sigma).powi(2)
                    {
                        continue;
                    }
                    let grade = PairGrade::new([second, third], frame.star_sigma);
                    trials.add(grade);
                    let motion =
                        LinearMotion::through((middle.time, second.position), (frame.time, third.position));
                    for start in
                        self.history.frames(starts.clone()).filter(|start| start.serial < middle.serial)
                    {
                        start.visit_near(
                            motion.at_time(start.time),
                            STANDOUT_TOLERANCE * frame.star_sigma,
                            |slot| {
                                let first = start.peak(slot);
                                if first.class >= STANDOUT_CLASS && are_alike(first, second) {
                                    let members = [(start.serial, slot), (middle.serial, second.slot)];
                                    pairs.push(SeedPair { members, grade });
                                }
                            },
                        );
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
            links.into_iter().for_each(|links| self.start(links, threshold));
        }
    }

    /// Starts a tracklet, and extends it to the newest frame. Its chain may have been trimmed short of that, since
    /// on a curve a faint object's own detections pass for clutter until they are claimed.
    fn start(&mut self, links: Vec<LinkedDetection>, threshold: f64) {
        let unclaimed = links[links.len() - 1].serial + 1..self.history.searched();
        let mut tracklet = Tracklet::start(links, threshold, self.history, self.cuts.timing);
        for serial in unclaimed {
            let search =
                DetectionChainSearch { history: self.history, cuts: self.cuts, clutter: ClutterMode::Ignore };
            let is_sought = tracklet.filter.misses_before(serial) <= self.cuts.max_gap;
            if let Some((link, filter)) = search.next_step(&tracklet, serial).filter(|_| is_sought) {
                self.history.claim(&link, filter.half_streak());
                tracklet.push(link, filter);
            }
        }
        (tracklet.links[0].serial..self.history.searched())
            .for_each(|serial| tracklet.claim_wake(self.history, serial));
        self.started.push(tracklet);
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
        let succeeds = |clutter: ClutterMode<'_>, chain: &mut DetectionChain| {
            let search = DetectionChainSearch { history: self.history, cuts: self.cuts, clutter };
            search.grow_pair([&first, &second], threshold, &self.persistence, chain)
        };
        let own = succeeds(ClutterMode::Ignore, chain).then(|| own_links(&chain.links))?;
        succeeds(ClutterMode::Measure(&own), chain).then(|| chain.links.clone())
    }
}
