//! `track`: links detections into tracklets, on the host. `docs/tracking.md` gives the method.
//!
//! Every pair of detections close enough in space and time is grown ([`seeding`]) into a [`chain`] by a Kalman filter
//! that weighs each further detection against chance ([`kalman`]) and against noise that lasts ([`persistence`]).
//! A chain that moves, with more evidence than luck could give any pair like its own ([`trials`]), is a [`tracklet`].
//! It is extended until its object is lost ([`open_tracklets`]), joined to other pieces of that object ([`stitching`],
//! [`interleaving`], [`crossings`]), and trimmed at its [`ends`]. A clear streak that is left over is a track of its own
//! ([`lone_streaks`]). What `stack` finds joins them last ([`merge`]). Each is reported as a [`Track`] if it passes
//! the [`vetting`].
//!
//! Searches only read the history, so many run at once. What they find is then claimed in a fixed order, and a
//! search that has lost a detection to an earlier one is repeated. The number of threads changes no result.

mod chain;
mod clutter;
mod config;
mod crossings;
mod ends;
mod extent;
mod frame_detections;
mod geometry;
mod history;
mod indexed_frame;
mod interleaving;
mod kalman;
mod linked_detection;
mod lone_streaks;
mod merge;
mod open_tracklets;
mod persistence;
mod recurrences;
mod running_evidence;
mod seeding;
mod short_chains;
mod stitching;
#[cfg(test)]
mod tests;
mod tracklet;
mod trials;
mod vetting;

use std::{iter, mem};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

pub use self::config::Config;
use self::config::SpeedRange;
use self::extent::SequenceExtent;
use self::history::{CLUTTER_FRAMES, DetectionHistory, HISTORY_FRAMES};
pub use self::indexed_frame::IndexedFrame;
use self::linked_detection::LinkedDetection;
use self::lone_streaks::{EXPLAINED_FRAMES, LoneStreakSearch};
use self::merge::TrackMerger;
use self::open_tracklets::OpenTracklets;
use self::seeding::{SeedTrials, TrackletSeeder};
use self::short_chains::take_short_chains;
use self::tracklet::{MAX_POINTS, Tracklet, TrackletCuts};
use self::vetting::{Course, TrackCandidate, Vetter};
use crate::core::frame::{FrameRecord, Track, TrackPoint};
use crate::core::rejection::RejectedCandidate;
use crate::stages::common::clock::{MonotonicTime, timestamp_of};
use crate::stages::common::trajectory::StackResult;

/// Tracklets start this many frames behind the newest, so that what follows a pair is known.
const LOOKAHEAD: u64 = CLUTTER_FRAMES;
/// However far apart frames are, their times are good to this many seconds.
const MAX_TIME_ERROR: f64 = 2.0;
/// A streak is lone once the pairs of this many later frames have not reached back for it.
const LONE_DELAY: u64 = 8;

/// Turns a stream of records into a stream of tracks, in bounded memory.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Linker {
    config: Config,
    sequence: SequenceLinker,
    sequence_number: Option<u32>,
    /// The speeds of the last sequence that was searched, in pixels per frame.
    finished_speeds: Option<SpeedRange>,
    /// That of the finished sequence with the most searched frames.
    longest: SequenceExtent,
    vetter: Vetter,
    /// Present with a `stack` stage.
    merger: Option<TrackMerger>,
}

impl Linker {
    /// A linker that has seen nothing.
    pub fn new(config: &Config) -> Self {
        Self { config: config.clone(), ..Self::default() }
    }

    /// A linker that holds each track back until [`merge`](Self::merge) has been told of its frames.
    pub fn merging(config: &Config) -> Self {
        Self { merger: Some(TrackMerger::default()), ..Self::new(config) }
    }

    /// Takes every record with its [`IndexedFrame`], in order, and returns the tracks that end, not yet numbered.
    ///
    /// Fails if a speed is given per second and the frames have no times.
    pub fn push(&mut self, record: &FrameRecord, indexed: Option<IndexedFrame>) -> Result<Vec<Track>> {
        let same_sequence = self.sequence_number.replace(record.sequence) == Some(record.sequence);
        let mut tracks = if same_sequence { Vec::new() } else { self.finish()? };
        let (origin, mut candidates) = (&record.origin, Vec::new());
        self.sequence.clock.observe(origin.index, timestamp_of(origin), origin.exposure);
        if let Some(IndexedFrame { detections, class_counts }) = indexed
            && self.sequence.history.push(detections, &class_counts)
        {
            self.vetter.observe(record);
            candidates = self.sequence.advance(&self.config, |lost| self.vetter.start_early(lost))?;
            let next_oldest = (self.sequence.history.searched() + 1).saturating_sub(HISTORY_FRAMES as u64);
            self.vetter.add_rejections(self.sequence.short_chains(next_oldest));
        }
        let mut closed = self.vetter.vet(candidates, &self.sequence.history, self.sequence.open_courses());
        self.vetter.prune(&self.sequence.history, &self.sequence.open);
        match &mut self.merger {
            Some(merger) => merger.add_linked(closed),
            None => tracks.append(&mut closed),
        }
        Ok(tracks)
    }

    /// Takes what `stack` found in the records so far, and returns the tracks that nothing more can join.
    pub fn merge(&mut self, mut stacked: StackResult) -> Vec<Track> {
        let Some(merger) = &mut self.merger else { return Vec::new() };
        let open = &self.sequence.open;
        self.vetter.add_rejections(mem::take(&mut stacked.rejected));
        let courses = Vec::from_iter(stacked.open.iter().map(|open| Course::of_track(&open.track)));
        let merged = merger
            .update(stacked, |trajectory| open.iter().any(|open| trajectory.runs_through(open.points())));
        self.vetter.vet_stacked(merged, courses.into_iter())
    }

    /// Ends the sequence, and returns its remaining tracks.
    pub fn finish(&mut self) -> Result<Vec<Track>> {
        let mut sequence = mem::take(&mut self.sequence);
        let mut tracks = self.vetter.vet(sequence.finish(&self.config)?, &sequence.history, iter::empty());
        self.vetter.add_rejections(sequence.short_chains(sequence.history.searched()));
        self.longest = self.longest.or_longer(sequence.extent());
        self.finished_speeds = sequence.speeds.or(self.finished_speeds);
        if let Some(merger) = &mut self.merger {
            merger.add_linked(tracks);
            tracks = self.vetter.vet_stacked(merger.finish(), iter::empty());
        }
        self.vetter.end_sequence();
        Ok(tracks)
    }

    /// The candidates that have been turned down since the last call.
    pub fn take_rejections(&mut self) -> Vec<RejectedCandidate> {
        self.vetter.take_rejections()
    }

    /// The earliest frame that a track which is not yet reported may hold.
    pub fn horizon(&self) -> u64 {
        self.merger.iter().map(TrackMerger::horizon).fold(self.sequence.horizon(), u64::min)
    }

    /// The earliest frame whose detections a new tracklet may claim.
    pub fn earliest_claimable(&self) -> u64 {
        self.sequence.history.oldest().map_or(0, |frame| frame.origin.index)
    }

    /// The points from the frame `since` on of each linked track that is not yet reported.
    pub fn unreported(&self, since: u64) -> Vec<Vec<TrackPoint>> {
        let open = self.sequence.open.iter().map(|Tracklet { links, .. }| {
            let recent = &links[links.partition_point(|link| link.point.frame < since)..];
            recent.iter().map(|link| link.point).collect()
        });
        let is_recent = |point: &&TrackPoint| point.frame >= since;
        let held = self.merger.iter().flat_map(TrackMerger::linked);
        open.chain(held.map(|track| track.points.iter().filter(is_recent).copied().collect())).collect()
    }

    /// The slowest and fastest speed of the latest search, in pixels per frame; `None` before any search.
    pub fn searched_speeds(&self) -> Option<[f64; 2]> {
        self.speeds().map(|speeds| [speeds.slowest, speeds.fastest_faint])
    }

    /// The fastest speed searched for among streaks, in the same terms.
    pub fn searched_streak_speed(&self) -> Option<f64> {
        self.speeds().map(|speeds| speeds.fastest_streak)
    }

    /// Why the frames so far could have given no track of points, whatever they showed.
    pub fn why_no_track_was_possible(&self) -> Option<String> {
        self.longest.or_longer(self.sequence.extent()).why_no_track(&self.config, self.speeds())
    }

    fn speeds(&self) -> Option<SpeedRange> {
        self.sequence.speeds.or(self.finished_speeds)
    }
}

/// The linker's state in one sequence. A frame extends tracklets, later starts them, and last gives lone streaks.
#[derive(Clone, Default, Serialize, Deserialize)]
struct SequenceLinker {
    clock: MonotonicTime,
    history: DetectionHistory,
    /// How many frames have been given a time and offered to the open tracklets.
    placed: u64,
    /// How many frames have had their pairs tried.
    seeded: u64,
    /// How many frames have had their lone streaks reported.
    #[serde(rename = "swept")]
    streaks_reported: u64,
    trials: SeedTrials,
    open: OpenTracklets,
    /// Ticks per frame.
    interval: f64,
    /// The latest range of speeds, in pixels per frame.
    speeds: Option<SpeedRange>,
}

impl SequenceLinker {
    /// Links the frame that has just entered the history, and returns the candidates that it closes.
    ///
    /// `on_lost` is shown the links of each tracklet that is sought no longer.
    fn advance(
        &mut self,
        config: &Config,
        on_lost: impl FnMut(&[LinkedDetection]),
    ) -> Result<Vec<TrackCandidate>> {
        let searched = self.history.searched();
        if searched <= LOOKAHEAD {
            return Ok(Vec::new());
        }
        let cuts = self.link(searched - LOOKAHEAD, config)?;
        let mut candidates = self.lone_streaks(self.seeded.saturating_sub(LONE_DELAY), &cuts, config);
        let just_lost =
            self.open.iter().filter(|open| open.filter.misses_before(searched) == cuts.max_gap + 1);
        just_lost.filter_map(|open| open.trimmed_links(&cuts)).for_each(on_lost);
        // A lost tracklet waits until no new one could be its continuation, and no lone streak a piece of it.
        let max_misses = LOOKAHEAD + cuts.max_gap.max(LONE_DELAY + EXPLAINED_FRAMES);
        let lost = |open: &Tracklet| open.filter.misses_before(searched) > max_misses;
        let closed =
            self.open.close(&self.history, &cuts, |open| lost(open) || open.links.len() >= MAX_POINTS);
        candidates.extend(
            closed.into_iter().map(|done| TrackCandidate::linked(done, &self.history, &cuts, config)),
        );
        Ok(candidates)
    }

    /// Links the frames that were waiting for later ones, and returns all remaining candidates.
    fn finish(&mut self, config: &Config) -> Result<Vec<TrackCandidate>> {
        if self.history.searched() < 2 {
            return Ok(Vec::new());
        }
        let cuts = self.link(self.history.searched(), config)?;
        let mut candidates = self.lone_streaks(self.seeded, &cuts, config);
        let closed = self.open.close(&self.history, &cuts, |_| true);
        candidates.extend(
            closed.into_iter().map(|done| TrackCandidate::linked(done, &self.history, &cuts, config)),
        );
        Ok(candidates)
    }

    fn extent(&self) -> SequenceExtent {
        let frames = self.history.searched();
        let Some(last) = self.history.frame(self.placed.wrapping_sub(1)) else {
            return SequenceExtent { frames, ..SequenceExtent::default() };
        };
        SequenceExtent { frames, duration: last.time, diagonal: last.diagonal(), star_sigma: last.star_sigma }
    }

    /// The index of the earliest frame that is kept, or that an open tracklet holds.
    fn horizon(&self) -> u64 {
        let held = self.open.iter().map(|open| open.links[0].point.frame);
        held.chain(self.history.oldest().map(|frame| frame.origin.index)).min().unwrap_or(u64::MAX)
    }

    /// Extends the open tracklets to the newest frame, and starts new ones in the frames before `seed_end`.
    fn link(&mut self, seed_end: u64, config: &Config) -> Result<TrackletCuts> {
        let mut timing = self.clock.estimate_cadence();
        if let Some(cadence) = self.clock.cadence() {
            timing.error = timing.error.min(MAX_TIME_ERROR / cadence * timing.interval);
        }
        let mut speeds = config.speeds(self.clock.cadence()).map_err(|why| anyhow!("track: {why}"))?;
        if let Some(frame) = self.history.frame(self.seeded) {
            speeds = speeds.at_most(frame.diagonal().ceil());
        }
        self.speeds = Some(speeds);
        self.interval = timing.interval;
        let cuts = TrackletCuts {
            speeds: speeds.per_tick(timing.interval),
            min_points: config.min_points(self.history.searched()) as usize,
            min_fill: config.min_fill,
            max_gap: config.max_gap.into(),
            false_tracks: config.false_tracks,
            timing,
        };
        while let Some(frame) = self.history.frame_mut(self.placed) {
            frame.time = self.clock.place(frame.origin.index, frame.timestamp, timing);
            self.open.extend(&mut self.history, self.placed, &cuts);
            self.placed += 1;
        }
        while self.seeded < seed_end {
            let started = TrackletSeeder::new(&mut self.history, self.seeded, &cuts).seed(&mut self.trials);
            self.open.stitch_or_add(started, &cuts);
            self.seeded += 1;
        }
        Ok(cuts)
    }

    fn open_courses(&self) -> impl Iterator<Item = Course> {
        self.open.iter().map(|open| Course::of_tracklet(open, self.interval))
    }

    /// The short chains that begin in the frames of the history before `end`.
    fn short_chains(&mut self, end: u64) -> Vec<RejectedCandidate> {
        let oldest = self.history.searched().saturating_sub(HISTORY_FRAMES as u64);
        (oldest..end).flat_map(|serial| take_short_chains(&mut self.history, serial, self.interval)).collect()
    }

    /// The lone streaks of the frames before `end`.
    fn lone_streaks(&mut self, end: u64, cuts: &TrackletCuts, config: &Config) -> Vec<TrackCandidate> {
        let serials = mem::replace(&mut self.streaks_reported, end)..end;
        if !config.lone_streaks {
            return Vec::new();
        }
        let search = LoneStreakSearch { tracklets: &self.open, config, cuts };
        serials.flat_map(|serial| search.candidates(&mut self.history, serial)).collect()
    }
}
