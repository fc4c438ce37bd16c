//! Which files and frames have been taken: the ingest log, with what is rebuilt from it at a start.

use std::collections::HashSet;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use jiff::SignedDuration;

use super::counters::FileCounters;
use super::index::IngestIndex;
use super::ingest::{IngestEntry, IngestLine, IngestLog, IngestProgress, IngestStep};
use super::reading::WatchedFrame;
use super::version::{FileVersion, path_text};
use crate::sources::bookmark::{Bookmark, WatchCursor};
use crate::sources::copies::{is_other_format, series_pattern, split_counter};

/// Version 0.1.0 may have taken a numbered file's time from another card, which is at most this far off.
const CARD_DIFFERENCE: SignedDuration = SignedDuration::from_mins(1);

pub struct IngestHistory {
    pub log: IngestLog,
    /// In bytes.
    pub log_length: u64,
    pub index: IngestIndex,
    pub counters: FileCounters,
}

impl IngestHistory {
    /// Cuts the log in `folder` back to `cursor`, and carries it on for the files of `input`.
    ///
    /// One log serves every path that is watched, since another path may lead to the same frames.
    pub fn open(folder: &Path, input: &str, bookmark: &Bookmark, cursor: &WatchCursor) -> Result<Self> {
        let (mut index, mut counters) = Default::default();
        let mut inputs = vec![cursor.input.clone()];
        let path = IngestLog::path(folder, &cursor.input);
        let log = IngestLog::open(&path, cursor.log_length, |line, bytes| {
            apply(&line, bytes, &mut index, &mut counters);
            if let IngestLine::Input { input } = line {
                inputs.push(input);
            }
        })?;
        let mut history = Self { log, log_length: cursor.log_length, index, counters };
        if let Some(unfinished) = &cursor.unfinished
            && let Some(entry) = history.entry_of_path(unfinished.file.as_ref())?
        {
            let (step, first, next) = (IngestStep::Advanced, entry.fingerprint(), unfinished.next);
            let progress = IngestProgress { step, first, next, last: None, is_finished: false };
            history.record(IngestEntry { progress: Some(progress), ..entry })?;
        }
        if inputs.last().is_some_and(|last| last != input) {
            history.add(&IngestLine::Input { input: input.into() })?;
        }
        if let Some(length) =
            bookmark.log_length_of(input).filter(|_| inputs.iter().all(|seen| seen != input))
        {
            history.import(&IngestLog::path(folder, input), length)?;
        }
        Ok(history)
    }

    /// Adds the first `length` bytes of another log, since version 0.1.0 kept one for each path.
    fn import(&mut self, path: &Path, length: u64) -> Result<()> {
        let lines = IngestLog::read(path, 0)?.map_while(Result::ok);
        for (line, _) in lines.take_while(|(_, bytes)| bytes.end <= length) {
            if let IngestLine::File(entry) = line {
                self.record(IngestEntry { progress: Some(IngestProgress::skipped(None)), ..entry })?;
            }
        }
        Ok(())
    }

    pub fn record(&mut self, entry: IngestEntry) -> Result<()> {
        self.add(&IngestLine::File(entry))
    }

    /// Forgets the old files, except for those whose paths' hashes are `present`.
    pub fn forget_all_but(&mut self, present: &HashSet<u64>) -> Result<()> {
        self.add(&self.index.line_to_forget(present))
    }

    fn add(&mut self, line: &IngestLine) -> Result<()> {
        let bytes = self.log.add(line)?;
        self.log_length = bytes.end;
        apply(line, bytes, &mut self.index, &mut self.counters);
        Ok(())
    }

    /// The latest entry for a path.
    pub fn entry_of_path(&self, file: &Path) -> Result<Option<IngestEntry>> {
        self.index.entry_of_path(&path_text(file)).map(|start| self.log.entry_at(start)).transpose()
    }

    /// The entry of the file that `file`, which starts with `first`, repeats or extends.
    pub fn original(
        &self,
        root: &Path,
        file: &Path,
        version: FileVersion,
        first: &WatchedFrame,
    ) -> Result<Option<IngestEntry>> {
        let text = path_text(file);
        let entry_of = |key| self.index.entry_of_frame(key).map(|start| self.log.entry_at(start)).transpose();
        let is_moved = |other: &IngestEntry| {
            other.version == version
                && (other.file == text || FileVersion::at(&root.join(&other.file)) != version)
        };
        let own = self.entry_of_path(file)?.filter(|own| is_same_file(own, version, first));
        let same_frame = first.fingerprint.map(|first| entry_of(first.identity)).transpose()?.flatten();
        // Links to one file look like its new names, once the earlier links are deleted.
        let is_link =
            || root.join(file).symlink_metadata().is_ok_and(|file| file.is_symlink() || file.nlink() > 1);
        let is_renamed = |other: &IngestEntry| is_moved(other) && (other.file == text || !is_link());
        let same_frame = same_frame.filter(|other| {
            series_pattern(&other.file) != series_pattern(&text)
                || is_other_format(&other.file, &text)
                || is_renamed(other)
        });
        let same_name = entry_of(version.file_key(file))?.filter(is_moved);
        let taken = |entry: &IngestEntry| entry.progress.map(|progress| progress.next);
        Ok([same_name, same_frame, own].into_iter().flatten().max_by_key(taken))
    }
}

/// Whether a file that starts with `first` is the one that its path's entry, `own`, is about.
fn is_same_file(own: &IngestEntry, version: FileVersion, first: &WatchedFrame) -> bool {
    let has_several = first.position.is_some();
    if let Some(fingerprint) = first.fingerprint.filter(|_| own.fingerprint().is_some()) {
        return own.starts_with(fingerprint, has_several) || has_several && own.version == version;
    }
    let tolerance = if split_counter(&own.file).is_some() { CARD_DIFFERENCE } else { SignedDuration::ZERO };
    let has_same_time = own.time.is_some_and(|time| {
        let stated = first.frame.metadata.timing.stated.as_ref();
        stated.is_none_or(|stated| stated.utc.duration_since(time).abs() <= tolerance)
    });
    own.version == version || own.progress.is_none() && (own.has_several || has_same_time)
}

/// Applies a line to what is held in memory, both when it is written and when it is replayed.
fn apply(line: &IngestLine, bytes: Range<u64>, index: &mut IngestIndex, counters: &mut FileCounters) {
    index.apply(line, bytes);
    if let IngestLine::File(entry) = line
        && entry.has_row()
        && entry.is_processed
    {
        counters.advance(&entry.file, entry.time);
    }
}
