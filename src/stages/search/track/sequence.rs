//! The order of the work in one sequence: each frame extends tracks, later starts them, and last gives lone streaks.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::Config;
use super::config::SpeedRange;
use super::history::{CLUTTER_FRAMES, DetectionHistory};
use super::judge::TrackCuts;
use super::link::LinkedDetection;
use super::lone::{self, EXPLAINED_FRAMES, StreakCuts};
use super::open::{OpenTrack, OpenTracks};
use super::seed::{TrackSeeder, proof};
use crate::core::frame::{FrameRecord, Track};
use crate::stages::common::clock::{MonotonicTime, stamp};
use crate::stages::common::vector::length;

/// Tracks start this many frames behind the newest, so that what follows a pair is known.
const LOOKAHEAD: u64 = CLUTTER_FRAMES;
/// The first pairs of a sequence are charged as if this many had been tried.
const FEWEST_TRIALS: u64 = 1000;
/// Pairs of streaks are far fewer, and are charged apart.
const FEWEST_STREAK_TRIALS: u64 = 30;
/// A streak is lone once the pairs of this many later frames have not reached back for it.
const LONE_DELAY: u64 = 8;
/// An object that never leaves is reported in pieces of this many points.
const MAX_POINTS: usize = 10_000;

/// The linker's state within one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SequenceLinker {
    clock: MonotonicTime,
    history: DetectionHistory,
    /// How many frames have been given a time and offered to the open tracks.
    placed: u64,
    /// How many frames have had their pairs tried.
    seeded: u64,
    /// How many frames have had their lone streaks reported.
    swept: u64,
    /// Pairs tried.
    trials: u64,
    streak_trials: u64,
    /// The tracks that may yet grow.
    pub open: OpenTracks,
    /// The latest range of speeds, in pixels per frame.
    pub speeds: Option<SpeedRange>,
}

impl SequenceLinker {
    /// Takes the next frame, and returns the tracks that it closes, not yet numbered.
    pub fn push(&mut self, record: &FrameRecord, config: &Config) -> Result<Vec<Track>> {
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
        let lost = |open: &OpenTrack| open.follower.misses_before(searched) > patience;
        tracks.extend(self.open.close(&rules, |open| lost(open) || open.links.len() >= MAX_POINTS));
        Ok(tracks)
    }

    /// Links the frames that were waiting for later ones, and returns all remaining tracks.
    pub fn finish(&mut self, config: &Config) -> Result<Vec<Track>> {
        if self.history.searched() < 2 {
            return Ok(Vec::new());
        }
        let rules = self.link(self.history.searched(), config)?;
        let mut tracks = self.sweep(self.seeded, &rules, config);
        tracks.extend(self.open.close(&rules, |_| true));
        Ok(tracks)
    }

    /// The index of the earliest frame that is kept, or that an open track holds.
    pub fn horizon(&self) -> u64 {
        let held = self.open.iter().map(|open| open.links[0].point.frame);
        held.chain(self.history.oldest().map(|frame| frame.origin.index)).min().unwrap_or(u64::MAX)
    }

    /// Extends the open tracks to the newest frame, and starts new ones in the frames before `seed_end`.
    fn link(&mut self, seed_end: u64, config: &Config) -> Result<TrackCuts> {
        let timing = self.clock.calibrate();
        let mut speeds = config.speeds(self.clock.cadence()).map_err(|why| anyhow!("track: {why}"))?;
        if let Some(frame) = self.history.frame(self.seeded) {
            let diagonal = length([frame.shape.width as f64, frame.shape.height as f64]);
            speeds.fastest_streak = speeds.fastest_streak.min(diagonal.ceil().max(speeds.fastest));
        }
        self.speeds = Some(speeds);
        let rules = TrackCuts {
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
            self.open.extend(&mut self.history, self.placed, &rules);
            self.placed += 1;
        }
        while self.seeded < seed_end {
            let bar = |trials: u64, fewest| proof(trials.max(fewest), config.false_tracks);
            let mut seeder = TrackSeeder::new(&mut self.history, self.seeded, &rules);
            self.streak_trials += seeder.pair_streaks(bar(self.streak_trials, FEWEST_STREAK_TRIALS));
            self.trials += seeder.pair_points(bar(self.trials, FEWEST_TRIALS));
            self.open.admit(seeder.into_tracks(), &rules);
            self.seeded += 1;
        }
        Ok(rules)
    }

    /// The lone streaks of the frames before `end`.
    fn sweep(&mut self, end: u64, rules: &TrackCuts, config: &Config) -> Vec<Track> {
        let serials = std::mem::replace(&mut self.swept, end)..end;
        if !config.lone_streaks {
            return Vec::new();
        }
        let bar = StreakCuts {
            min_snr: config.lone_streak_snr,
            min_length: config.lone_streak_length,
            max_length: rules.speeds.fastest_streak * rules.timing.pace,
        };
        let tracks: Vec<&[LinkedDetection]> = self.open.iter().map(|open| &open.links[..]).collect();
        serials.flat_map(|serial| lone::report(&mut self.history, serial, &tracks, &bar, rules)).collect()
    }
}
