//! Where results go: the output folder, its tables, and the sinks that a pipeline asks for.

mod booking;
pub mod cell;
pub mod columns;
pub mod frames;
mod image_writers;
mod marks;
mod output;
mod quota;
pub mod report;
mod room;
mod submission;
mod tables;
mod upkeep;
mod video;

use std::mem::discriminant;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::booking::LockedOutput;
pub use self::marks::FileOffsets;
pub use self::output::RunOutput;
pub use self::report::left_out_of as without_summaries;
pub use self::room::shortage;
use self::submission::{SubmissionFormat, ades, iod, tdm};
pub use self::upkeep::DiskStatus;
use crate::core::table::TableSource;
use crate::formats;
use crate::sky::AstrometryProvenance;
pub use crate::store::folder::FRAMES as FRAMES_FOLDER;

/// A `[[sink]]` of a pipeline file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Config {
    Frames(frames::Config),
    Video(video::Config),
    Report(report::Config),
    Iod(iod::Config),
    Tdm(tdm::Config),
    Ades(ades::Config),
}

impl Config {
    /// Fails if this build can't write it, or its options won't do.
    pub fn validate(&self) -> Result<()> {
        self.as_submission().map_or(Ok(()), SubmissionFormat::validate)?;
        self.as_video().map_or(Ok(()), |_| formats::video::ensure_available())
    }

    /// Its options, as the output takes them.
    pub fn options(&self) -> Self {
        self.clone()
    }

    /// What it needs of the engine.
    pub fn needs(&self) -> SinkNeeds {
        SinkNeeds::of(std::slice::from_ref(self))
    }

    /// Whether both would write the same files.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self == other || self.as_frames().is_none() && discriminant(self) == discriminant(other)
    }

    /// Whether it writes positions for others to use.
    pub fn is_submission(&self) -> bool {
        self.as_submission().is_some()
    }

    fn as_submission(&self) -> Option<&dyn SubmissionFormat> {
        match self {
            Self::Iod(config) => Some(config),
            Self::Tdm(config) => Some(config),
            Self::Ades(config) => Some(config),
            _ => None,
        }
    }

    /// Whether it needs every frame's image.
    pub fn takes_images(&self) -> bool {
        matches!(self, Self::Frames(_) | Self::Video(_))
    }

    /// Its options, if it is a report.
    pub fn as_report(&self) -> Option<&report::Config> {
        if let Self::Report(config) = self { Some(config) } else { None }
    }

    fn as_frames(&self) -> Option<&frames::Config> {
        if let Self::Frames(config) = self { Some(config) } else { None }
    }

    fn as_video(&self) -> Option<&video::Config> {
        if let Self::Video(config) = self { Some(config) } else { None }
    }
}

/// What sinks need of the engine, besides detections and tracks.
#[derive(Clone, Copy, Default)]
pub struct SinkNeeds {
    /// Whether every record must carry its processed image.
    pub images: bool,
    /// Whether tracks must carry cutouts.
    pub cutouts: bool,
    /// One searched frame in this many must carry its raw pixels, besides the first of each sequence.
    pub raw_frame_interval: Option<u64>,
}

impl SinkNeeds {
    /// What these sinks need together.
    pub fn of(sinks: &[Config]) -> Self {
        let cutouts = sinks.iter().any(|sink| sink.as_report().is_some());
        let raw_frame_interval = cutouts.then_some(report::CANDIDATE_EVERY);
        Self { images: sinks.iter().any(Config::takes_images), cutouts, raw_frame_interval }
    }
}

/// What a run puts in its output folder.
#[derive(Clone, Debug, Default)]
pub struct OutputSpec {
    /// The pipeline's name.
    pub name: String,
    /// The resolved pipeline. An unfinished run is taken up again only if this is the same.
    pub pipeline: serde_json::Value,
    /// What does the work.
    pub device: String,
    /// Whether there is a `detections.csv`.
    pub detections: bool,
    /// Whether there are `tracks.csv` and `points.csv`.
    pub tracks: bool,
    /// The stages that have tables of their own.
    pub authors: Vec<TableSource>,
    /// What is written besides the tables.
    pub sinks: Vec<Config>,
    /// What submissions say of their positions.
    pub provenance: Option<AstrometryProvenance>,
}

#[cfg(test)]
mod tests;
