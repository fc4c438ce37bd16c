//! Which files have been taken: a log on disk, and the index in memory that is rebuilt from it at a start.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufReader, Write};
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::core::append_log::AppendLog;
use crate::core::files::{size_or_zero, sync_folder};
use crate::sources::labeller::{frame_name, stem_of_frame_name, unused_name};

/// A file's length and the time of its last change, in one number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileVersion(NonZeroU64);

impl FileVersion {
    /// A broken link has no `metadata`.
    pub fn of(metadata: Option<&Metadata>) -> Self {
        let nanoseconds = metadata.and_then(modified).map_or(0, |time| time.as_nanosecond() as u64);
        let number = nanoseconds ^ metadata.map_or(0, Metadata::len).reverse_bits();
        Self(NonZeroU64::new(number).unwrap_or(NonZeroU64::MIN))
    }

    pub fn at(path: &Path) -> Self {
        Self::of(fs::metadata(path).ok().as_ref())
    }
}

pub fn modified(metadata: &Metadata) -> Option<Timestamp> {
    metadata.modified().ok()?.try_into().ok()
}

/// A path as text, which tells apart even those that are not UTF-8.
pub fn path_text(file: &Path) -> Cow<'_, str> {
    let escaped = || file.as_os_str().as_encoded_bytes().escape_ascii().to_string().into();
    file.to_str().map_or_else(escaped, Cow::from)
}

/// One line of the ingest log: a file that has been taken.
#[derive(Serialize, Deserialize)]
pub struct IngestEntry {
    /// Relative to the input, as [`path_text`] gives it.
    pub file: String,
    #[serde(rename = "stamp")]
    pub version: FileVersion,
    /// What images made from it are called; empty if it only repeats an earlier file.
    pub stem: String,
    /// Whether it has several frames.
    pub has_several: bool,
    /// Whether its frames went on to be processed.
    pub is_processed: bool,
    /// The time that it gives its first frame.
    pub time: Option<Timestamp>,
}

/// The log of the files taken from a watched folder, as lines of JSON. A bookmark holds its length.
#[derive(Clone)]
pub struct IngestLog {
    /// Lines stay queued in it for as long as the disk is full.
    log: Arc<Mutex<AppendLog>>,
    /// The same file, so that a slow sync does not hold the lock.
    file: Arc<File>,
}

impl IngestLog {
    /// Opens the log for `input` in `folder`, cuts it to `length` bytes, and passes what is left to `replay`.
    pub(super) fn open(
        folder: &Path,
        input: &str,
        length: u64,
        mut replay: impl FnMut(IngestEntry),
    ) -> Result<Self> {
        // Each input has its own log, so that a start on the wrong folder destroys nothing.
        let path = log_path(folder, input);
        let mut open = || -> Result<Self> {
            ensure!(size_or_zero(&path) >= length, "it is shorter than at the last checkpoint");
            let log = AppendLog::open(&path, length)?;
            for entry in serde_json::Deserializer::from_reader(BufReader::new(File::open(&path)?)).into_iter()
            {
                replay(entry?);
            }
            Ok(Self { file: Arc::new(log.file().try_clone()?), log: Arc::new(Mutex::new(log)) })
        };
        let log = open().with_context(|| {
            format!("can't use {}, the list of the files taken; choose a new output folder", path.display())
        })?;
        sync_folder(folder);
        Ok(log)
    }

    /// The entries after the first `length` bytes, unless the log is shorter.
    pub(super) fn entries_after(folder: &Path, input: &str, length: u64) -> Option<Vec<IngestEntry>> {
        let bytes = fs::read(log_path(folder, input)).unwrap_or_default();
        let lines = serde_json::Deserializer::from_slice(bytes.get(length as usize..)?);
        Some(lines.into_iter().map_while(Result::ok).collect())
    }

    /// Adds a line, and gives the log's new length.
    pub(super) fn add(&self, entry: &IngestEntry) -> Result<u64> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        let mut log = self.log.lock();
        log.queue(&line);
        // A failure is for `sync` to report.
        let _ = log.flush();
        Ok(log.length() + log.queued() as u64)
    }

    /// Makes every bookmark so far safe to save. If this fails they are not, and it may be tried again.
    pub fn sync(&self) -> Result<()> {
        let written = self.log.lock().flush();
        let synced = written.and_then(|()| self.file.sync_data());
        synced.with_context(|| format!("can't write {}", self.log.lock().path().display()))
    }

    /// Writes the queued lines, for a feed that is opened next with a bookmark that was never saved.
    pub(super) fn close(&self) {
        let _ = self.log.lock().flush();
    }
}

fn log_path(folder: &Path, input: &str) -> std::path::PathBuf {
    folder.join(format!(".skysift-taken-{:08x}", crc32fast::hash(input.as_bytes())))
}

/// What is known of a file.
#[derive(Clone, Copy, PartialEq)]
pub enum IngestStatus {
    New,
    /// It has been found and counted, but not taken.
    Seen,
    Taken(FileVersion),
}

/// The files that have been seen or taken, and the output names in use.
///
/// It holds 64-bit hashes in place of names, so that a file costs about 40 bytes whatever its path. They are
/// keyed anew at each start, and among ten million files the chance that two collide is 3 in a million.
/// Trees grow evenly, where a hash table would need three times its memory whenever it doubled.
#[derive(Default)]
pub struct IngestIndex {
    hasher: RandomState,
    /// With the version that was taken, if one was.
    files: BTreeMap<u64, Option<FileVersion>>,
    /// In lower case, since some file systems don't tell the cases apart.
    stems: BTreeSet<u64>,
    /// Those stems whose files have several frames.
    multi_frame_stems: BTreeSet<u64>,
}

impl IngestIndex {
    pub fn status(&self, file: &str) -> IngestStatus {
        match self.files.get(&self.hasher.hash_one(file)) {
            None => IngestStatus::New,
            Some(None) => IngestStatus::Seen,
            Some(&Some(version)) => IngestStatus::Taken(version),
        }
    }

    /// Marks a new file as seen, and gives the status that it had before.
    pub fn mark_seen(&mut self, file: &str) -> IngestStatus {
        let status = self.status(file);
        self.files.entry(self.hasher.hash_one(file)).or_default();
        status
    }

    /// Marks a version of a file as taken, and gives the status that the file had before.
    pub fn mark_taken(&mut self, file: &str, version: FileVersion) -> IngestStatus {
        let status = self.status(file);
        self.files.insert(self.hasher.hash_one(file), Some(version));
        status
    }

    pub fn reserve_stem(&mut self, stem: &str, has_several: bool) {
        let hash = self.hasher.hash_one(stem.to_lowercase());
        self.stems.insert(hash);
        if has_several {
            self.multi_frame_stems.insert(hash);
        } else {
            self.multi_frame_stems.remove(&hash);
        }
    }

    /// The first name like `wanted` that neither a file has, nor a frame of one.
    pub fn unused_stem(&self, wanted: &str) -> String {
        let has_frames = |stem: &str| self.multi_frame_stems.contains(&self.hasher.hash_one(stem));
        unused_name(wanted, |name| self.has_stem(name) || stem_of_frame_name(name).is_some_and(has_frames))
    }

    /// The name of a file's only frame, or of the frame at `position` among several.
    pub fn frame_name(&self, stem: &str, position: Option<u64>) -> String {
        frame_name(stem, position, |name| self.has_stem(name))
    }

    fn has_stem(&self, name: &str) -> bool {
        self.stems.contains(&self.hasher.hash_one(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_queued_while_the_disk_takes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let log = IngestLog::open(folder.path(), "in", 0, drop).unwrap();
        let path = log.log.lock().path().to_owned();
        let read_only = File::open(&path).unwrap();
        let redirect = |to: &File| log.log.lock().replace_file(to.try_clone().unwrap());
        redirect(&read_only);
        let entry = |number: u32| {
            let (file, stem, version) = (number.to_string(), String::new(), FileVersion::of(None));
            IngestEntry { file, version, stem, has_several: false, is_processed: true, time: None }
        };
        let lengths: Vec<u64> = (0..500).map(|number| log.add(&entry(number)).unwrap()).collect();
        assert!(log.sync().is_err());
        redirect(&log.file);
        log.sync().unwrap();

        let mut files = Vec::new();
        IngestLog::open(folder.path(), "in", lengths[299], |entry| files.push(entry.file)).unwrap();
        assert!(files.into_iter().eq((0..300).map(|number| number.to_string())));
        assert!(IngestLog::open(folder.path(), "in", lengths[300], drop).is_err());
    }

    #[test]
    fn a_stored_line_keeps_its_form() {
        let line = r#"{"file":"n/1.fits","stamp":7,"stem":"n_1","has_several":false,"is_processed":true,"time":null}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<IngestEntry>(line).unwrap()).unwrap(), line);
    }

    #[test]
    fn a_stem_avoids_other_stems_and_the_names_of_their_frames() {
        let mut index = IngestIndex::default();
        index.reserve_stem("Cube", true);
        index.reserve_stem("still", false);
        let stems = ["cube", "cube_000001", "still_000001"].map(|wanted| index.unused_stem(wanted));
        assert_eq!(stems, ["cube-2", "cube_000001-2", "still_000001"]);
    }
}
