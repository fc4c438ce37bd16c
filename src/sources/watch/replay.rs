//! Whether the files that were taken after a bookmark can be read again.

use std::path::Path;

use super::ingest::{IngestEntry, IngestLine, IngestLog, IngestStep};
use super::tree::WatchScope;
use super::version::FileVersion;
use crate::core::buffer::BufferPool;
use crate::core::files::size_or_zero;
use crate::sources::bookmark::{Bookmark, WatchCursor};
use crate::sources::config::Config;
use crate::sources::copies::FrameFingerprint;
use crate::sources::readers::InputDecoder;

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
    let Ok(WatchScope { root, identity, .. }) = WatchScope::new(input, state_folder) else {
        return InputSince::Gone;
    };
    let Some(taken) = taken_since(state_folder, &bookmark.watch_cursor(&identity)) else {
        return InputSince::Unlogged;
    };
    // With other settings, a file that was touched may seem changed, which errs on the safe side.
    let decoder = InputDecoder::new(&Config::default(), &BufferPool::on_heap());
    let is_intact = taken.iter().all(|entry| is_intact(&root, entry, &decoder))
        && also.iter().all(|file| root.join(file).exists());
    if is_intact { InputSince::Intact } else { InputSince::Gone }
}

/// The entries of the files that gave frames after `cursor`, unless the log does not reach it.
pub fn taken_since(state_folder: &Path, cursor: &WatchCursor) -> Option<Vec<IngestEntry>> {
    let path = IngestLog::path(state_folder, &cursor.input);
    if size_or_zero(&path) < cursor.log_length {
        return None;
    }
    let start = if cursor.unfinished.is_some() { 0 } else { cursor.log_length };
    let (mut unfinished, mut taken) = (None, Vec::new());
    // A line that a kill has cut ends the log.
    for (line, bytes) in IngestLog::read(&path, start).into_iter().flatten().map_while(Result::ok) {
        let IngestLine::File(entry) = line else { continue };
        if bytes.end <= cursor.log_length {
            unfinished = Some(entry);
        } else if entry.has_row() {
            taken.push(entry);
        } else if let Some((progress, partly_read)) = entry.progress.zip(cursor.unfinished.as_ref())
            && taken.is_empty()
            && progress.is_finished
            && progress.next == partly_read.next
            && Path::new(&entry.file) == partly_read.file
        {
            // The bookmark lies after the file's last frame.
            unfinished = None;
        }
    }
    Some(unfinished.into_iter().chain(taken).collect())
}

/// Whether a file is as it was when it was logged, or has only been touched or extended.
pub fn is_intact(root: &Path, entry: &IngestEntry, decoder: &InputDecoder) -> bool {
    let path = root.join(&entry.file);
    let version = FileVersion::at(&path);
    let starts_alike = || {
        let (frame, position) = decoder.frames(decoder.open(&path).ok()??, 0).next()?;
        Some(entry.starts_with(FrameFingerprint::of(&frame, version.file_key(&path))?, position.is_some()))
    };
    entry.progress.is_none_or(|progress| progress.step != IngestStep::Lost)
        && (version == entry.version || starts_alike() == Some(true))
}
