//! What it takes to carry on later.
//!
//! [`Progress`] is small, and holds for any pipeline, device and release. With the [`State`] too, the
//! same pipeline on the same device carries on as if it had never stopped.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::boundaries::Rhythm;
use super::scribes::Scribes;
use super::sequence::Course;
use crate::frame::{Shape, Track};
use crate::sinks::Summary;
use crate::sky::Astrometer;
use crate::sources::Bookmark;
use crate::stages::track::Linker;

/// Rises with every change after which an earlier [`State`] would be misread.
pub const STATE_VERSION: u32 = 2;

/// The engine between two frames.
pub struct Snapshot {
    /// How far it has come.
    pub progress: Progress,
    /// Absent once the sequence is closed, or when the driver does without.
    pub state: Option<State>,
    /// Whether it follows [`Stop::Close`](super::Stop::Close), so that nothing comes after it.
    pub is_last: bool,
}

/// How far a run has come.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// That of the last frame with a record.
    pub bookmark: Bookmark,
    /// The counts of all results so far.
    pub summary: Summary,
    /// The tracks that would close if the sequence ended here.
    pub open_tracks: Vec<Track>,
}

/// The memory of every stage, as bytes that only the engine reads.
pub struct State {
    /// What the host keeps.
    pub host: Vec<u8>,
    /// What the line keeps: chiefly the history of frames.
    pub line: Vec<u8>,
}

/// A place in the input, between two frames.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Place {
    pub bookmark: Bookmark,
    pub rhythm: Rhythm,
    /// The number of the sequence that is under way, or else of the next.
    pub sequence: u32,
}

/// A sequence that is under way.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    /// Of the input's frames.
    pub shape: Shape,
    pub course: Course,
    /// Too large to be copied once more.
    #[serde(skip)]
    pub line: Vec<u8>,
}

impl State {
    pub(super) fn new(
        place: &Place,
        linker: Option<&Linker>,
        astrometer: &Astrometer,
        scribes: &Scribes,
        saved: Option<Saved>,
    ) -> Result<Self> {
        let host = rmp_serde::to_vec_named(&(place, linker, astrometer, scribes, &saved))
            .context("can't save the stages' state")?;
        Ok(Self { host, line: saved.map(|saved| saved.line).unwrap_or_default() })
    }
}

/// Where an engine starts; by default, at the beginning.
#[derive(Default)]
pub struct Start {
    pub(super) progress: Progress,
    pub(super) place: Place,
    pub(super) linker: Option<Linker>,
    pub(super) astrometer: Astrometer,
    pub(super) scribes: Option<Scribes>,
    pub(super) saved: Option<Saved>,
}

impl Start {
    /// Ends the old sequence, with its open tracks, and goes on with a new one.
    pub fn after(progress: Progress) -> Self {
        let (bookmark, sequence) = (progress.bookmark.clone(), progress.summary.sequences);
        Self { progress, place: Place { bookmark, sequence, ..Place::default() }, ..Self::default() }
    }

    /// Goes on within the sequence. `state` must come from the same pipeline, device and [`STATE_VERSION`].
    pub fn within(progress: Progress, state: State) -> Result<Self> {
        let (place, linker, astrometer, scribes, saved): (_, _, _, Scribes, Option<Saved>) =
            rmp_serde::from_slice(&state.host).context("can't read the stages' state")?;
        let saved = saved.map(|saved| Saved { line: state.line, ..saved });
        Ok(Self {
            progress: Progress { open_tracks: Vec::new(), ..progress },
            place,
            linker,
            astrometer,
            scribes: Some(scribes),
            saved,
        })
    }

    /// How far the run had come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }
}
