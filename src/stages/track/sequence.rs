//! The tracks of one sequence: starting, extending, joining and closing them.

use std::cmp::Reverse;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::Config;
use super::config::Speeds;
use super::follower::Follower;
use super::history::{CLUTTER_FRAMES, History};
use super::judge::{Rules, is_sensor_defect, linked, trim_end};
use super::link::{BRIGHT_CLASS, Link};
use super::lone::{self, Bar, EXPLAINED_FRAMES};
use super::search::{Care, Chain, Search};
use crate::frame::{Detection, Point, Record, Track};
use crate::stages::common::clock::{Clock, stamp};
use crate::stages::common::vector::{distance_squared, length};

/// Tracks start this many frames behind the newest, so that what follows a pair is known.
const LOOKAHEAD: u64 = CLUTTER_FRAMES;
/// This many of a frame's brightest detections are also paired across a missed frame, at five times the cost.
const SKIPPING_SEEDS: usize = 48;
/// A pair's detections are at most this many brightness classes apart, unless the later one is bright.
const PAIR_CLASSES: f64 = 2.0;
/// The most pairs tried per frame. In a flood the brightest detections get them.
const MAX_PAIRS: u64 = 4096;
/// The first pairs of a sequence are charged as if this many had been tried.
const FEWEST_TRIALS: u64 = 1000;
/// Pairs of streaks are far fewer, and are charged apart.
const FEWEST_STREAK_TRIALS: u64 = 30;
/// A streak is lone once the pairs of this many later frames have not reached back for it.
const LONE_DELAY: u64 = 8;
/// An object that never leaves is reported in pieces of this many points.
const MAX_POINTS: usize = 10_000;

/// A proven track that may yet grow.
#[derive(Clone, Serialize, Deserialize)]
struct Open {
    links: Vec<Link>,
    follower: Follower,
}

/// The linker's state within one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sequence {
    clock: Clock,
    history: History,
    /// How many frames have been given a time and offered to the open tracks.
    placed: u64,
    /// How many frames have had their pairs tried.
    seeded: u64,
    /// How many frames have had their lone streaks reported.
    swept: u64,
    /// Pairs tried.
    trials: u64,
    streak_trials: u64,
    open: Vec<Open>,
    chain: Chain,
    /// The latest range of speeds, in pixels per frame.
    pub speeds: Option<Speeds>,
}

impl Sequence {
    /// Takes the next frame, and returns the tracks that it closes, not yet numbered.
    pub fn push(&mut self, record: &Record, config: &Config) -> Result<Vec<Track>> {
        self.clock.observe(record.origin.index, stamp(&record.origin), record.origin.exposure);
        let Some(detections) = &record.detections else { return Ok(Vec::new()) };
        self.history.push(record, detections);
        let searched = self.history.searched();
        if searched <= LOOKAHEAD {
            return Ok(Vec::new());
        }
        let rules = self.link(searched - LOOKAHEAD, config)?;
        let mut tracks = self.sweep(self.seeded.saturating_sub(LONE_DELAY), &rules, config);
        // A lost track waits until no new one could be its continuation, and no lone streak a piece of it.
        let patience = LOOKAHEAD + rules.max_gap.max(LONE_DELAY + EXPLAINED_FRAMES);
        let lost = |open: &Open| open.follower.misses_before(searched) > patience;
        tracks.extend(self.close(&rules, |open| lost(open) || open.links.len() >= MAX_POINTS));
        Ok(tracks)
    }

    /// Links the frames that were waiting for later ones, and returns all remaining tracks.
    pub fn finish(&mut self, config: &Config) -> Result<Vec<Track>> {
        if self.history.searched() < 2 {
            return Ok(Vec::new());
        }
        let rules = self.link(self.history.searched(), config)?;
        let mut tracks = self.sweep(self.seeded, &rules, config);
        tracks.extend(self.close(&rules, |_| true));
        Ok(tracks)
    }

    /// The index of the earliest frame that is kept, or that an open track holds.
    pub fn horizon(&self) -> u64 {
        let held = self.open.iter().map(|open| open.links[0].point.frame);
        held.chain(self.history.oldest().map(|frame| frame.origin.index)).min().unwrap_or(u64::MAX)
    }

    /// The points of each open track.
    pub fn open_tracks(&self) -> impl Iterator<Item = impl Iterator<Item = &Point> + Clone> {
        self.open.iter().map(|open| open.links.iter().map(|link| &link.point))
    }

    /// What the open tracks hold of the frame with this index.
    pub fn open_points_in(&self, frame: u64) -> Vec<Detection> {
        let point_of = |open: &Open| {
            let slot = open.links.binary_search_by_key(&frame, |link| link.point.frame).ok()?;
            Some(open.links[slot].point.detection)
        };
        self.open.iter().filter_map(point_of).collect()
    }

    /// Extends the open tracks to the newest frame, and starts new ones in the frames before `seed_end`.
    fn link(&mut self, seed_end: u64, config: &Config) -> Result<Rules> {
        let timing = self.clock.calibrate();
        let mut speeds = config.speeds(self.clock.cadence()).map_err(|why| anyhow!("track: {why}"))?;
        if let Some(frame) = self.history.frame(self.seeded) {
            let diagonal = length([frame.shape.width as f64, frame.shape.height as f64]);
            speeds.fastest_streak = speeds.fastest_streak.min(diagonal.ceil().max(speeds.fastest));
        }
        self.speeds = Some(speeds);
        let rules = Rules {
            speeds: speeds.per_tick(timing.pace),
            min_points: config.min_points as usize,
            min_fill: config.min_fill,
            min_travel: config.min_travel,
            sensor: self.history.frame(self.seeded).map(|frame| frame.sensor),
            max_gap: config.max_gap.into(),
            timing,
        };
        while let Some(frame) = self.history.frame_mut(self.placed) {
            frame.time = self.clock.place(frame.origin.index, frame.stamp, timing);
            self.extend(self.placed, &rules);
            self.placed += 1;
        }
        while self.seeded < seed_end {
            self.seed_streaks(self.seeded, &rules, config.false_tracks);
            self.seed(self.seeded, &rules, config.false_tracks);
            self.seeded += 1;
        }
        Ok(rules)
    }

    /// Offers a frame's detections to the open tracks, those seen most lately first.
    fn extend(&mut self, serial: u64, rules: &Rules) {
        self.open.sort_by_key(|open| open.follower.misses_before(serial));
        for open in
            self.open.iter_mut().take_while(|open| open.follower.misses_before(serial) <= rules.max_gap)
        {
            let search = Search { history: &self.history, rules, care: Care::Full };
            let frame = self.history.frame(serial);
            if let Some(link) = frame.and_then(|frame| search.next_link(&open.follower, frame)) {
                open.follower.absorb(&link);
                self.history.claim(&link, open.follower.reach());
                open.links.push(link);
            }
        }
    }

    /// Tries to start a track from each free streak of a frame, with a later one that it points at.
    fn seed_streaks(&mut self, serial: u64, rules: &Rules, false_tracks: f64) {
        let slots: Vec<usize> = self
            .history
            .frame(serial)
            .iter()
            .flat_map(|frame| frame.streaks())
            .map(|link| link.slot)
            .collect();
        let proof = (self.streak_trials.max(FEWEST_STREAK_TRIALS) as f64 / false_tracks).ln();
        for slot in slots {
            let first = self.history.frame(serial).and_then(|frame| frame.free_link(slot));
            if first.is_some_and(|first| self.trace_from_streak(&first, rules, proof)) {
                self.open_chain(rules);
            }
        }
    }

    /// Pairs a streak with those of the next two frames, until a pair grows into a track in `chain`.
    fn trace_from_streak(&mut self, first: &Link, rules: &Rules, proof: f64) -> bool {
        let Self { history, chain, streak_trials, .. } = self;
        let later = history.frames(first.serial + 1..=first.serial + 1 + rules.max_gap.min(1));
        later.flat_map(|frame| frame.free_streaks()).any(|second| {
            if !rules.is_within_reach(first, &second) {
                return false;
            }
            *streak_trials += 1;
            Follower::pair_evidence(first, &second, rules.timing) > 0.0
                && Search { history, rules, care: Care::Full }.trace(first, &second, proof, chain)
        })
    }

    /// Tries to start a track from each free detection of a frame.
    fn seed(&mut self, serial: u64, rules: &Rules, false_tracks: f64) {
        let Some(slots) = self.history.frame(serial).map(|frame| frame.brightest_first()) else { return };
        // Chance brings a pair to evidence e at most once in exp(e) tries.
        let proof = (self.trials.max(FEWEST_TRIALS) as f64 / false_tracks).ln();
        let last_trial = self.trials + MAX_PAIRS;
        for (rank, slot) in slots.into_iter().enumerate() {
            if self.trials >= last_trial {
                break;
            }
            let Some(first) = self.history.frame(serial).and_then(|frame| frame.free_link(slot)) else {
                continue;
            };
            let frames = if rank < SKIPPING_SEEDS { 2 } else { 1 };
            if self.trace_from(&first, frames, rules, proof) {
                self.open_chain(rules);
            }
        }
    }

    /// Pairs one detection with those of up to `frames` later frames, until a pair grows into a track in `chain`.
    fn trace_from(&mut self, first: &Link, frames: u64, rules: &Rules, proof: f64) -> bool {
        let Self { history, chain, trials, .. } = self;
        let mut found = false;
        for later in history.frames(first.serial + 1..=first.serial + frames.min(rules.max_gap + 1)) {
            let reach =
                rules.speeds.fastest * (later.time - first.time + rules.timing.error) + first.star_sigma;
            later.visit_near(first.at, reach, |slot| {
                let second = later.link(slot);
                let flares = second.class >= BRIGHT_CLASS.max(first.class);
                if !found && (flares || (second.class - first.class).abs() <= PAIR_CLASSES) {
                    *trials += 1;
                    let mut trace =
                        |care| Search { history, rules, care }.trace(first, &second, proof, chain);
                    found = trace(Care::Quick) && trace(Care::Full);
                }
            });
        }
        found
    }

    /// Makes the chain an open track, or the continuation of one that lost its object.
    fn open_chain(&mut self, rules: &Rules) {
        let mut links = self.chain.links.clone();
        let mut follower = Follower::new(&links[0], &links[1], rules.timing);
        for (count, link) in links.iter().enumerate() {
            if count >= 2 {
                follower.absorb(link);
            }
            self.history.claim(link, follower.reach());
        }
        if let Some(earlier) = self.predecessor(&links, rules) {
            let mut joined = self.open.remove(earlier).links;
            joined.retain(|link| link.serial < links[0].serial);
            links.splice(0..0, joined);
        }
        if let Some(follower) = Follower::through(&links, rules.timing) {
            self.open.push(Open { links, follower });
        }
    }

    /// The open track whose last detections lie where `links` came from, and that has not gone on beside them.
    fn predecessor(&self, links: &[Link], rules: &Rules) -> Option<usize> {
        /// This many links at the ends of the two tracks are compared.
        const COMPARED: usize = 12;
        let head: Vec<Link> = links.iter().take(2 * COMPARED).rev().copied().collect();
        let backward = Follower::through(&head, rules.timing)?;
        let start = links[0].serial;
        let agreement = |open: &Open| {
            let (before, beside) =
                open.links.split_at(open.links.partition_point(|link| link.serial < start));
            if 4 * beside.len() > links.len() || backward.misses_before(before.last()?.serial) > rules.max_gap
            {
                return None;
            }
            let tail = &before[before.len().saturating_sub(COMPARED)..];
            let on_course = |link: &&Link| {
                let expected = backward.at_time(link.time);
                distance_squared(expected.at, link.at) < expected.gate(link.star_sigma).powi(2)
            };
            let forward = Follower::through(tail, rules.timing)?;
            let margin = forward.velocity_margin() + backward.at_time(tail[0].time).velocity_margin();
            let agreeing = tail.iter().filter(on_course).count();
            (4 * agreeing >= 3 * tail.len()
                && distance_squared(forward.velocity, backward.velocity) < margin.powi(2))
            .then_some(agreeing)
        };
        let candidates = self.open.iter().enumerate();
        candidates
            .filter_map(|(index, open)| Some((Reverse(agreement(open)?), index)))
            .min()
            .map(|(_, index)| index)
    }

    /// The lone streaks of the frames before `end`.
    fn sweep(&mut self, end: u64, rules: &Rules, config: &Config) -> Vec<Track> {
        let serials = std::mem::replace(&mut self.swept, end)..end;
        if !config.lone_streaks {
            return Vec::new();
        }
        let bar = Bar {
            min_snr: config.lone_streak_snr,
            min_length: config.lone_streak_length,
            max_length: rules.speeds.fastest_streak * rules.timing.pace,
        };
        let tracks: Vec<&[Link]> = self.open.iter().map(|open| &open.links[..]).collect();
        serials.flat_map(|serial| lone::report(&mut self.history, serial, &tracks, &bar, rules)).collect()
    }

    /// Closes the open tracks that are `done`, and returns those that still hold as a whole.
    fn close(&mut self, rules: &Rules, done: impl Fn(&Open) -> bool) -> Vec<Track> {
        let closed = self.open.extract_if(.., |open| done(open));
        let mut tracks: Vec<Track> = closed.filter_map(|open| report(open.links, rules)).collect();
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }
}

fn report(mut links: Vec<Link>, rules: &Rules) -> Option<Track> {
    trim_end(&mut links, rules.timing);
    (rules.admit(&links) && !is_sensor_defect(&links)).then(|| linked(&links, rules.timing))
}
