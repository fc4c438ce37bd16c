//! Gives decoded frames their numbers, names and times.

use std::path::PathBuf;

use jiff::Timestamp;

use super::bookmark::FileProgress;
use super::{Config, Timestamper, clock};
use crate::core::frame::FrameOrigin;
use crate::formats::FrameMetadata;

/// A file that has its place in the input.
#[derive(Clone, Debug)]
pub struct InputFile {
    /// Relative to the input.
    pub file: PathBuf,
    /// The time in its name, if names are to be believed.
    pub name_time: Option<Timestamp>,
}

/// Labels the frames of one input, which it must be shown in order.
pub struct FrameLabeller {
    clock: Timestamper,
    row_time: f64,
    has_skipped: bool,
    frames: u64,
}

impl FrameLabeller {
    /// Carries on after so many `frames`.
    pub fn new(config: &Config, frames: u64, clock: clock::TimestamperState) -> Self {
        Self {
            clock: Timestamper::resume(config, clock),
            row_time: config.row_time,
            has_skipped: false,
            frames,
        }
    }

    /// The frames so far.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// Labels the next frame, which is at `position` if its file has several.
    pub fn label(
        &mut self,
        entry: &InputFile,
        name: String,
        metadata: FrameMetadata,
        position: Option<u64>,
    ) -> (FrameOrigin, FileProgress) {
        let reading = self.clock.time(&metadata.timing, entry.name_time, position);
        let origin = FrameOrigin {
            index: self.frames,
            source: entry.file.to_string_lossy().into_owned(),
            name,
            time: reading.time,
            exposure: metadata.timing.exposure,
            elapsed: reading.elapsed,
            row_time: self.row_time,
            cards: metadata.cards,
            wcs: metadata.wcs,
        };
        self.frames += 1;
        (
            origin,
            FileProgress { next: position.map(|position| position + 1), clock: self.clock.state().clone() },
        )
    }

    /// Passes over a dark, a flat or a bias.
    pub fn skip(&mut self, entry: &InputFile) {
        if !std::mem::replace(&mut self.has_skipped, true) {
            let first = entry.file.display();
            tracing::info!("skipping darks, flats and biases, of which {first} is the first");
        }
    }
}
