//! How far a feed has come. It is stored in checkpoints.

use std::collections::BTreeMap;
use std::ffi::OsString;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::digest::InputDigest;
use super::timestamps::{FileNameTimes, TimestamperState};

/// A position between two frames of an input. The default is the start.
///
/// Given to the feed of another watched folder, or of another kind, it only continues the numbering of the frames.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    frames: u64,
    #[serde(rename = "place")]
    position: Option<FeedPosition>,
    /// For each folder that was watched before the current input, the length of its ingest log in bytes.
    #[serde(rename = "ledgers")]
    log_lengths: BTreeMap<String, u64>,
}

/// What one kind of feed needs to resume. `input` tells inputs apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FeedPosition {
    Files {
        input: String,
        /// The file's index in the list.
        number: usize,
        /// Of the files up to and with that one.
        #[serde(default)]
        digest: InputDigest,
        progress: FileProgress,
    },
    Watch(WatchCursor),
    /// With the time of the last frame.
    Stream(Option<Timestamp>),
}

/// How far the reading of a file has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct FileProgress {
    /// The position of its next frame, if it may have more.
    pub next: Option<u64>,
    #[serde(rename = "clock")]
    pub timestamper: TimestamperState,
}

/// How far the feed of a watched folder has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct WatchCursor {
    /// The path for which the ingest log was begun, which names its file.
    pub input: String,
    /// The length of the ingest log in bytes.
    #[serde(rename = "ledger")]
    pub log_length: u64,
    #[serde(rename = "clock")]
    pub timestamper: TimestamperState,
    pub name_times: FileNameTimes,
    pub unfinished: Option<PartlyReadFile>,
}

/// A file that is in the ingest log, and may have more frames.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct PartlyReadFile {
    pub file: OsString,
    /// The position of its next frame.
    pub next: u64,
}

impl Bookmark {
    pub(super) fn new(frames: u64, position: FeedPosition) -> Self {
        Self { frames, position: Some(position), log_lengths: BTreeMap::new() }
    }

    /// How many frames lie before it, which is the index of the next.
    pub fn frames(&self) -> u64 {
        self.frames
    }

    /// Adds how far other folders were read up to `earlier`, so that returning to one reads no file twice.
    pub fn with_earlier_folders(mut self, earlier: &Self) -> Self {
        self.log_lengths.clone_from(&earlier.log_lengths);
        if let Some(FeedPosition::Watch(cursor)) = &earlier.position
            && !matches!(&self.position, Some(FeedPosition::Watch(own)) if own.input == cursor.input)
        {
            self.log_lengths.insert(cursor.input.clone(), cursor.log_length);
        }
        self
    }

    /// Where to resume a watched folder. If none has been read, the ingest log is begun for `input`.
    pub(super) fn watch_cursor(&self, input: &str) -> WatchCursor {
        if let Some(FeedPosition::Watch(cursor)) = &self.position {
            return cursor.clone();
        }
        let longest = self.log_lengths.iter().max_by_key(|&(_, length)| length);
        let (input, log_length) = longest.map_or((input, 0), |(input, &length)| (input, length));
        WatchCursor { input: input.into(), log_length, ..WatchCursor::default() }
    }

    /// The length of the ingest log that was begun for `input`, if another input has been read since.
    pub(super) fn log_length_of(&self, input: &str) -> Option<u64> {
        self.log_lengths.get(input).copied()
    }

    pub(super) fn position(&self) -> Option<&FeedPosition> {
        self.position.as_ref()
    }
}
