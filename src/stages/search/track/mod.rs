//! `track`: links detections into tracks, on the host. `docs/tracking.md` gives the method.
//!
//! Every pair of detections close enough in space and time (`seed`) is grown into a chain (`search`) by a
//! filter that weighs each further detection against chance (`follower`). A chain with more evidence than all the
//! pairs tried could muster by luck, and that moves as an object does (`judge`), becomes a track (`open`) or
//! continues a lost one (`succession`).
//! A clear streak that is left over is a track of its own (`lone`). What `stack` finds joins them last (`merge`).
//!
//! Searches only read the history, so many run at once. What they find is then claimed in a fixed order, and a
//! search that has lost a detection to an earlier one is repeated. The number of threads changes no result.

mod config;
mod follower;
mod gallery;
mod grid;
mod history;
mod judge;
mod link;
mod lone;
mod merge;
mod open;
mod search;
mod seed;
mod segment;
mod sequence;
mod succession;
#[cfg(test)]
mod tests;

use std::mem;

use anyhow::Result;

pub use self::config::Config;
use self::config::SpeedRange;
use self::gallery::CutoutCache;
use self::merge::TrackMerger;
use self::sequence::SequenceLinker;
use serde::{Deserialize, Serialize};

use crate::core::frame::{FrameRecord, Track};
use crate::stages::common::trajectory::StackResult;

/// Turns a stream of records into a stream of tracks, in bounded memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Linker {
    config: Config,
    sequence: SequenceLinker,
    sequence_number: Option<u32>,
    /// Those of the last sequence that was searched, in pixels per frame.
    finished_speeds: Option<SpeedRange>,
    gallery: CutoutCache,
    /// With a `stack` stage.
    #[serde(default)]
    merger: Option<TrackMerger>,
}

impl Linker {
    /// A linker that has seen nothing.
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            sequence: SequenceLinker::default(),
            sequence_number: None,
            finished_speeds: None,
            gallery: CutoutCache::default(),
            merger: None,
        }
    }

    /// One that holds each track back until [`merge`](Self::merge) has been told of its frames.
    pub fn merging(config: &Config) -> Self {
        Self { merger: Some(TrackMerger::default()), ..Self::new(config) }
    }

    /// Takes every record, in frame order, and returns the tracks that have ended, not yet numbered.
    ///
    /// Fails if a speed is given per second and the frames have no times.
    pub fn push(&mut self, record: &FrameRecord) -> Result<Vec<Track>> {
        let same_sequence = self.sequence_number.replace(record.sequence) == Some(record.sequence);
        let mut tracks = if same_sequence { Vec::new() } else { self.finish()? };
        self.gallery.add(record);
        let mut closed = self.sequence.push(record, &self.config)?;
        self.gallery.illustrate(&mut closed);
        self.gallery.forget(|frame| self.sequence.open.points_in(frame));
        match &mut self.merger {
            Some(merger) => {
                merger.illustrates |= record.cutouts.is_some();
                merger.hold(closed);
            }
            None => tracks.append(&mut closed),
        }
        Ok(tracks)
    }

    /// Takes what `stack` found in the records so far, and returns the tracks that nothing more can join.
    pub fn merge(&mut self, stacked: StackResult) -> Vec<Track> {
        let Some(merger) = &mut self.merger else { return Vec::new() };
        merger
            .update(stacked, |trail| self.sequence.open.iter().any(|open| trail.runs_through(open.points())))
    }

    /// Ends the sequence, and returns its remaining tracks.
    pub fn finish(&mut self) -> Result<Vec<Track>> {
        let (mut sequence, gallery) = (mem::take(&mut self.sequence), mem::take(&mut self.gallery));
        let mut closed = sequence.finish(&self.config)?;
        gallery.illustrate(&mut closed);
        self.finished_speeds = sequence.speeds.or(self.finished_speeds);
        let Some(merger) = &mut self.merger else { return Ok(closed) };
        merger.hold(closed);
        Ok(merger.finish())
    }

    /// The earliest frame that a track which is not yet reported may hold.
    pub fn horizon(&self) -> u64 {
        self.merger.iter().map(TrackMerger::horizon).fold(self.sequence.horizon(), u64::min)
    }

    /// The slowest and fastest speed searched for of late, in pixels per frame; `None` before any search.
    pub fn searched_speeds(&self) -> Option<[f64; 2]> {
        self.speeds().map(|speeds| [speeds.slowest, speeds.fastest])
    }

    /// The fastest speed searched for among streaks, in the same terms.
    pub fn searched_streak_speed(&self) -> Option<f64> {
        self.speeds().map(|speeds| speeds.fastest_streak)
    }

    fn speeds(&self) -> Option<SpeedRange> {
        self.sequence.speeds.or(self.finished_speeds)
    }
}
