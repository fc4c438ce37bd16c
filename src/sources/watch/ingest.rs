//! The log on disk of the files that have been taken.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::version::FileVersion;
use crate::core::append_log::AppendLog;
use crate::core::files::{size_or_zero, sync_folder};
use crate::sources::copies::FrameFingerprint;

/// One line of the ingest log.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum IngestLine {
    File(IngestEntry),
    /// The files from here on were found under another path, which may lead to the same folder.
    Input {
        input: String,
    },
    /// Files that are gone, by the hashes of their paths. They were all logged in the first `before` bytes.
    Forgotten {
        forgotten: Vec<u64>,
        before: u64,
    },
}

/// A file that has been taken. The latest entry for a path counts.
#[derive(Clone, Serialize, Deserialize)]
pub struct IngestEntry {
    /// Relative to the input, as [`super::version::path_text`] gives it.
    pub file: String,
    #[serde(rename = "stamp")]
    pub version: FileVersion,
    /// What images made from it are called.
    pub stem: String,
    /// Whether it has several frames.
    pub has_several: bool,
    /// Whether its frames went on to be processed.
    pub is_processed: bool,
    /// The time that it gives its first frame.
    pub time: Option<Timestamp>,
    /// Version 0.1.0 did not record this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<IngestProgress>,
}

/// What a file held, and how much of that has been taken.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct IngestProgress {
    pub step: IngestStep,
    /// That of its first frame, if that is readable.
    pub first: Option<FrameFingerprint>,
    /// The position of the first frame that has not been taken.
    pub next: u64,
    /// The hash of the pixels of the frame before that, if it is known.
    pub last: Option<u64>,
    /// Whether this version has no more frames.
    pub is_finished: bool,
}

/// Why an entry was written.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IngestStep {
    /// The first of the file's new frames is delivered.
    Started,
    /// The frames that followed that one have been delivered.
    Advanced,
    /// It has no frame to deliver: it is a copy, is unchanged, or is a dark, a flat or a bias.
    Skipped,
    /// It was overwritten or deleted, and a dropped frame stands for it.
    Lost,
}

impl IngestProgress {
    /// For a file that starts with the frame `first`, and of which no frame is wanted.
    pub fn skipped(first: Option<FrameFingerprint>) -> Self {
        Self { step: IngestStep::Skipped, first, next: u64::MAX, last: None, is_finished: true }
    }
}

impl IngestEntry {
    /// Whether a row of the results stems from this entry.
    pub fn has_row(&self) -> bool {
        let has_row =
            |progress: IngestProgress| matches!(progress.step, IngestStep::Started | IngestStep::Lost);
        self.progress.map_or(self.is_processed, has_row)
    }

    /// That of its first frame.
    pub fn fingerprint(&self) -> Option<FrameFingerprint> {
        self.progress?.first
    }

    /// Whether a file of the same name that starts with the frame `first` is this one, perhaps touched or
    /// extended. A recording may get its times only when it ends.
    pub fn starts_with(&self, first: FrameFingerprint, has_several: bool) -> bool {
        self.fingerprint().is_some_and(|own| own == first || has_several && own.pixels == first.pixels)
    }
}

/// The log of the files taken from a watched folder, as lines of JSON. A bookmark holds its length.
#[derive(Clone)]
pub struct IngestLog {
    /// Lines stay queued in it for as long as the disk is full. `None` once the feed is dropped.
    log: Arc<Mutex<Option<AppendLog>>>,
    /// The same file, so that a slow sync does not hold the lock.
    file: Arc<File>,
    path: PathBuf,
}

impl IngestLog {
    /// Where `folder` has the log that was begun for `input`.
    pub(super) fn path(folder: &Path, input: &str) -> PathBuf {
        folder.join(format!(".skysift-taken-{:08x}", crc32fast::hash(input.as_bytes())))
    }

    /// Opens a log, cuts it to `length` bytes, and passes what is left to `replay`, with each line's bytes.
    pub(super) fn open(
        path: &Path,
        length: u64,
        mut replay: impl FnMut(IngestLine, Range<u64>),
    ) -> Result<Self> {
        let mut open = || -> Result<Self> {
            ensure!(size_or_zero(path) >= length, "it is shorter than at the last checkpoint");
            let log = AppendLog::open(path, length)?;
            for line in Self::read(path, 0)? {
                let (line, bytes) = line?;
                replay(line, bytes);
            }
            let file = Arc::new(log.file().try_clone()?);
            Ok(Self { file, log: Arc::new(Mutex::new(Some(log))), path: path.into() })
        };
        let log = open().with_context(|| {
            format!("can't use {}, the list of the files taken; choose a new output folder", path.display())
        })?;
        path.parent().into_iter().for_each(sync_folder);
        Ok(log)
    }

    /// The lines of a log from the byte `start` on, each with its bytes.
    pub(super) fn read(
        path: &Path,
        mut start: u64,
    ) -> io::Result<impl Iterator<Item = Result<(IngestLine, Range<u64>)>> + use<>> {
        Ok(BufReader::new(open_at(path, start)?).split(b'\n').map(move |text| {
            let text = text?;
            let bytes = start..start + text.len() as u64 + 1;
            start = bytes.end;
            Ok((serde_json::from_slice(&text)?, bytes))
        }))
    }

    /// The entry whose line starts at the byte `start`.
    pub(super) fn entry_at(&self, start: u64) -> Result<IngestEntry> {
        let log = self.log.lock();
        let (written, queued) = log.as_ref().map_or((u64::MAX, &[][..]), |log| (log.length(), log.queued()));
        let read = || -> Result<IngestEntry> {
            let on_disk = open_at(&self.path, start)?.take(written.saturating_sub(start));
            // A disk that has filled may have taken a part of the line.
            let queued = queued.get(usize::try_from(start.saturating_sub(written))?..).unwrap_or_default();
            let mut text = Vec::new();
            BufReader::new(on_disk.chain(queued)).read_until(b'\n', &mut text)?;
            Ok(serde_json::from_slice(&text)?)
        };
        read().with_context(|| format!("can't read {}", self.path.display()))
    }

    /// Adds a line, and gives its bytes. The system has it at once, so that a kill leaves no row without its line.
    pub(super) fn add(&self, line: &IngestLine) -> Result<Range<u64>> {
        let mut text = serde_json::to_vec(line)?;
        text.push(b'\n');
        let mut log = self.log.lock();
        let log = log.as_mut().context("the feed is closed")?;
        let start = log.length() + log.queued().len() as u64;
        log.queue(&text);
        // A failure is for `sync` to report.
        let _ = log.flush();
        Ok(start..start + text.len() as u64)
    }

    /// Makes every bookmark so far safe to save. If this fails they are not, and it may be tried again.
    pub fn sync(&self) -> Result<()> {
        let written = self.log.lock().as_mut().map_or(Ok(()), AppendLog::flush);
        let synced = written.and_then(|()| self.file.sync_data());
        synced.with_context(|| format!("can't write {}", self.path.display()))
    }

    /// Takes no more lines, so that the next feed has the file to itself.
    pub(super) fn close(&self) {
        let _ = self.log.lock().take().map(|mut log| log.flush());
    }
}

fn open_at(path: &Path, start: u64) -> io::Result<File> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(start))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED_LINE: &str =
        r#"{"file":"n/1.fits","stamp":7,"stem":"n_1","has_several":false,"is_processed":true,"time":null}"#;

    #[test]
    fn lines_stay_queued_while_the_disk_takes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = IngestLog::path(folder.path(), "in");
        let log = IngestLog::open(&path, 0, |_, _| ()).unwrap();
        let redirect = |to: &File| log.log.lock().as_mut().unwrap().replace_file(to.try_clone().unwrap());
        redirect(&File::open(&path).unwrap());
        let entry: IngestEntry = serde_json::from_str(RELEASED_LINE).unwrap();
        let line = |number: u32| IngestLine::File(IngestEntry { file: number.to_string(), ..entry.clone() });
        let lines = Vec::from_iter((0..500).map(|number| log.add(&line(number)).unwrap()));
        assert!(log.sync().is_err());
        assert_eq!(log.entry_at(lines[7].start).unwrap().file, "7");
        redirect(&log.file);
        log.sync().unwrap();
        assert_eq!(log.entry_at(lines[499].start).unwrap().file, "499");

        let mut replayed = Vec::new();
        IngestLog::open(&path, lines[299].end, |_, bytes| replayed.push(bytes)).unwrap();
        assert_eq!(replayed, lines[..300]);
        assert!(IngestLog::open(&path, lines[300].end, |_, _| ()).is_err());
    }

    #[test]
    fn a_stored_line_keeps_its_form() {
        let line: IngestLine = serde_json::from_str(RELEASED_LINE).unwrap();
        assert_eq!(serde_json::to_string(&line).unwrap(), RELEASED_LINE);
    }
}
