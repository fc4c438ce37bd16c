//! What it takes to carry on later.
//!
//! [`RunProgress`] is small, and holds for any pipeline, device and release. With the [`EngineState`] too, the
//! same pipeline on the same device carries on as if it had never stopped.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::boundaries::GapDetector;
use super::scribes::TableBuilders;
use super::sequence::SequenceState;
use crate::core::frame::{Shape, Track};
use crate::core::summary::RunSummary;
use crate::sky::Astrometry;
use crate::sources::Bookmark;
use crate::stages::search::track::Linker;

/// Rises with every change after which an earlier [`EngineState`] would be misread.
pub const STATE_VERSION: u32 = 2;

/// The engine between two frames.
pub struct Snapshot {
    /// How far it has come.
    pub progress: RunProgress,
    /// Absent once the sequence is closed, or when the driver does without.
    pub state: Option<EngineState>,
    /// Whether it follows [`Stop::Close`](super::Stop::Close), so that nothing comes after it.
    pub is_last: bool,
}

/// How far a run has come.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunProgress {
    /// That of the last frame with a record.
    pub bookmark: Bookmark,
    /// The counts of all results so far.
    pub summary: RunSummary,
    /// The tracks that would close if the sequence ended here.
    pub open_tracks: Vec<Track>,
}

/// The memory of every stage, as bytes that only the engine reads.
pub struct EngineState {
    /// What the host keeps.
    pub host: Vec<u8>,
    /// What the line keeps: chiefly the history of frames.
    pub line: Vec<u8>,
}

/// A place in the input, between two frames.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InputPosition {
    pub bookmark: Bookmark,
    pub rhythm: GapDetector,
    /// The number of the sequence that is under way, or else of the next.
    pub sequence: u32,
}

/// A sequence that is under way.
#[derive(Serialize, Deserialize)]
pub struct SavedSequence {
    /// Of the input's frames.
    pub shape: Shape,
    pub course: SequenceState,
    /// Too large to be copied once more.
    #[serde(skip)]
    pub line: Vec<u8>,
}

impl EngineState {
    pub(super) fn new(
        place: &InputPosition,
        linker: Option<&Linker>,
        astrometry: &Astrometry,
        table_builders: &TableBuilders,
        saved: Option<SavedSequence>,
    ) -> Result<Self> {
        let host = rmp_serde::to_vec_named(&(place, linker, astrometry, table_builders, &saved))
            .context("can't save the stages' state")?;
        Ok(Self { host, line: saved.map(|saved| saved.line).unwrap_or_default() })
    }
}

/// Where an engine starts; by default, at the beginning.
#[derive(Default)]
pub struct StartPoint {
    pub(super) progress: RunProgress,
    pub(super) place: InputPosition,
    pub(super) linker: Option<Linker>,
    pub(super) astrometry: Astrometry,
    pub(super) table_builders: Option<TableBuilders>,
    pub(super) saved: Option<SavedSequence>,
}

impl StartPoint {
    /// Ends the old sequence, with its open tracks, and goes on with a new one.
    pub fn after(progress: RunProgress) -> Self {
        let (bookmark, sequence) = (progress.bookmark.clone(), progress.summary.sequences);
        Self {
            progress,
            place: InputPosition { bookmark, sequence, ..InputPosition::default() },
            ..Self::default()
        }
    }

    /// Goes on within the sequence. `state` must come from the same pipeline, device and [`STATE_VERSION`].
    pub fn within(progress: RunProgress, state: EngineState) -> Result<Self> {
        let (place, linker, astrometry, table_builders, saved): (
            _,
            _,
            _,
            TableBuilders,
            Option<SavedSequence>,
        ) = rmp_serde::from_slice(&state.host).context("can't read the stages' state")?;
        let saved = saved.map(|saved| SavedSequence { line: state.line, ..saved });
        Ok(Self {
            progress: RunProgress { open_tracks: Vec::new(), ..progress },
            place,
            linker,
            astrometry,
            table_builders: Some(table_builders),
            saved,
        })
    }

    /// How far the run had come.
    pub fn progress(&self) -> &RunProgress {
        &self.progress
    }
}
