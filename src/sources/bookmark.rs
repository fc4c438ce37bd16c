//! How far a feed has come.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{clock, watch};

/// A place between two frames of an input. The default is the start.
///
/// For another input, or another kind of feed, it only carries the numbering on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    frames: u64,
    place: Option<Place>,
}

/// What one kind of feed needs to carry on. `input` tells inputs apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Place {
    Files {
        input: String,
        /// The file's place in the list, which only holds while no file is added or removed.
        number: usize,
        /// Relative to the input.
        file: String,
        progress: Progress,
    },
    Watch(watch::Mark),
    /// With the time of the last frame that had one.
    Stream(Option<Timestamp>),
}

/// How far the reading of a file has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The position of its next frame, if it may have more.
    pub next: Option<u64>,
    pub clock: clock::State,
}

impl Bookmark {
    pub(super) fn new(frames: u64, place: Place) -> Self {
        Self { frames, place: Some(place) }
    }

    /// How many frames lie before it, which is the index of the next.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    pub(super) fn place(&self) -> Option<&Place> {
        self.place.as_ref()
    }
}

/// The same path for every spelling of one, of which only the start need exist.
pub(super) fn resolve(path: &Path) -> PathBuf {
    let path = Path::new(".").join(path);
    let resolved = path
        .ancestors()
        .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
    resolved.as_ref().unwrap_or(&path).components().collect()
}
