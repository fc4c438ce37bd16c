//! Whether the files that were taken after a bookmark can be read again.

use std::path::Path;

use super::ingest::{FileVersion, IngestLog};
use super::tree::WatchScope;
use crate::sources::bookmark::Bookmark;

/// What has become of the files that a watched folder gave after a bookmark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputSince {
    /// The ingest log does not reach the bookmark, as after a power cut.
    Unlogged,
    /// They would give the same frames again.
    Intact,
    /// Some are deleted, moved or overwritten.
    Gone,
}

/// Checks the files after `bookmark`, and that those in `also` exist. It changes nothing.
pub fn input_since(input: &Path, state_folder: &Path, bookmark: &Bookmark, also: &[String]) -> InputSince {
    let Ok(scope) = WatchScope::new(input, state_folder) else { return InputSince::Gone };
    let cursor = bookmark.watch_cursor(&scope.identity);
    let Some(entries) = IngestLog::entries_after(state_folder, &cursor.input, cursor.log_length) else {
        return InputSince::Unlogged;
    };
    let mut taken = entries.iter().filter(|entry| entry.is_processed);
    let is_intact = taken.all(|entry| FileVersion::at(&scope.root.join(&entry.file)) == entry.version)
        && also.iter().all(|file| scope.root.join(file).exists());
    if is_intact { InputSince::Intact } else { InputSince::Gone }
}
