//! How far a feed has come.

use std::collections::BTreeMap;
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
    place: Option<FeedPosition>,
    /// How long the ledgers of other watched folders were, when the input last left them.
    #[serde(default)]
    ledgers: BTreeMap<String, u64>,
}

/// What one kind of feed needs to carry on. `input` tells inputs apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FeedPosition {
    Files {
        input: String,
        /// The file's place in the list, which only holds while no file is added or removed.
        number: usize,
        /// Relative to the input.
        file: String,
        progress: FileProgress,
    },
    Watch(watch::WatchCursor),
    /// With the time of the last frame that had one.
    Stream(Option<Timestamp>),
}

/// How far the reading of a file has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct FileProgress {
    /// The position of its next frame, if it may have more.
    pub next: Option<u64>,
    pub clock: clock::TimestamperState,
}

impl Bookmark {
    pub(super) fn new(frames: u64, place: FeedPosition) -> Self {
        Self { frames, place: Some(place), ledgers: BTreeMap::new() }
    }

    /// How many frames lie before it, which is the index of the next.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// The same, remembering the folders that were followed up to `earlier`, so that none is read twice.
    pub fn after(mut self, earlier: &Self) -> Self {
        self.ledgers.clone_from(&earlier.ledgers);
        if let Some(FeedPosition::Watch(mark)) = &earlier.place
            && !matches!(&self.place, Some(FeedPosition::Watch(own)) if own.input == mark.input)
        {
            self.ledgers.insert(mark.input.clone(), mark.ledger);
        }
        self
    }

    /// The length of the ledger of a folder that was followed before the current input.
    pub(super) fn ledger_of(&self, input: &str) -> u64 {
        self.ledgers.get(input).copied().unwrap_or(0)
    }

    pub(super) fn place(&self) -> Option<&FeedPosition> {
        self.place.as_ref()
    }
}

/// The same path for every spelling of one, of which only the start need exist.
pub fn resolve(path: &Path) -> PathBuf {
    let path = Path::new(".").join(path);
    let resolved = path
        .ancestors()
        .find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)));
    resolved.as_ref().unwrap_or(&path).components().collect()
}
