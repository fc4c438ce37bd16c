//! `track`: links detections into tracks, on the host. `docs/tracking.md` gives the method.
//!
//! Every pair of detections close enough in space and time is grown into a chain (`search`) by a filter that
//! weighs each further detection against chance (`follower`). A chain with more evidence than all the pairs
//! tried could muster by luck, and that moves as an object does (`judge`), becomes a track (`sequence`).
//! A clear streak that is left over is a track of its own (`lone`).

mod clock;
mod config;
mod follower;
mod grid;
mod history;
mod judge;
mod link;
mod lone;
mod search;
mod segment;
mod sequence;
#[cfg(test)]
mod tests;

use std::mem;

use anyhow::Result;

pub use self::config::Config;
use self::config::Speeds;
use self::sequence::Sequence;
use crate::frame::{Record, Track};

/// Turns a stream of records into a stream of tracks, in bounded memory.
pub struct Linker {
    config: Config,
    sequence: Sequence,
    sequence_number: Option<u32>,
    /// Those of the last sequence that was searched, in pixels per frame.
    finished_speeds: Option<Speeds>,
    reported: u64,
}

impl Linker {
    /// A linker that has seen nothing.
    pub fn new(config: &Config) -> Self {
        Self {
            config: config.clone(),
            sequence: Sequence::default(),
            sequence_number: None,
            finished_speeds: None,
            reported: 0,
        }
    }

    /// Takes every record, in frame order, and returns the tracks that have ended.
    ///
    /// Fails if a speed is given per second and the frames have no times.
    pub fn push(&mut self, record: &Record) -> Result<Vec<Track>> {
        let same_sequence = self.sequence_number.replace(record.sequence) == Some(record.sequence);
        let mut tracks = if same_sequence { Vec::new() } else { self.finish()? };
        let closed = self.sequence.push(record, &self.config)?;
        tracks.extend(self.number(closed));
        Ok(tracks)
    }

    /// Ends the sequence, and returns its remaining tracks.
    pub fn finish(&mut self) -> Result<Vec<Track>> {
        let mut sequence = mem::take(&mut self.sequence);
        let closed = sequence.finish(&self.config)?;
        self.finished_speeds = sequence.speeds.or(self.finished_speeds);
        Ok(self.number(closed))
    }

    /// The slowest and fastest speed searched for of late, in pixels per frame; `None` before any search.
    pub fn searched_speeds(&self) -> Option<[f64; 2]> {
        self.speeds().map(|speeds| [speeds.slowest, speeds.fastest])
    }

    /// The fastest speed searched for among streaks, in the same terms.
    pub fn searched_streak_speed(&self) -> Option<f64> {
        self.speeds().map(|speeds| speeds.fastest_streak)
    }

    fn speeds(&self) -> Option<Speeds> {
        self.sequence.speeds.or(self.finished_speeds)
    }

    fn number(&mut self, mut tracks: Vec<Track>) -> Vec<Track> {
        for track in &mut tracks {
            self.reported += 1;
            track.id = self.reported;
        }
        tracks
    }
}
