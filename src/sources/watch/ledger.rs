//! The list of the files that have been taken, one line each, which a bookmark cuts to its length.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::known::FileVersion;

/// Lines are written once so many bytes have gathered.
const BUFFER_BYTES: usize = 1 << 13;

/// A file that has been dealt with.
#[derive(Serialize, Deserialize)]
pub struct IngestEntry {
    /// As [`super::known::spelling`] has it.
    pub file: String,
    pub stamp: FileVersion,
    /// What images made from it are called, unless it only repeats a file.
    pub stem: String,
    pub has_several: bool,
    /// Whether its frames went on to be processed.
    pub is_processed: bool,
    /// The time that it gives its first frame.
    pub time: Option<Timestamp>,
}

/// A handle on what a watched folder's feed keeps on disk.
#[derive(Clone)]
pub struct IngestLog(Arc<IngestLogFile>);

struct IngestLogFile {
    path: PathBuf,
    file: File,
    tail: Mutex<UnwrittenBytes>,
}

/// The bytes that are not in the file yet. They wait here for as long as the disk is full.
struct UnwrittenBytes {
    start: u64,
    bytes: Vec<u8>,
}

impl IngestLog {
    /// Opens the list for `input` in `folder`, cuts it to `length` bytes, and shows `replay` what is left.
    pub(super) fn open(
        folder: &Path,
        input: &str,
        length: u64,
        mut replay: impl FnMut(IngestEntry) -> io::Result<()>,
    ) -> Result<Self> {
        // A list for each input, so that a start on the wrong folder destroys nothing.
        let path = folder.join(format!(".skysift-taken-{:08x}", crc32fast::hash(input.as_bytes())));
        let mut open = || -> Result<File> {
            let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            ensure!(file.metadata()?.len() >= length, "it is shorter than at the last checkpoint");
            file.set_len(length)?;
            for line in serde_json::Deserializer::from_reader(BufReader::new(&file)).into_iter() {
                replay(line?)?;
            }
            Ok(file)
        };
        let file = open().with_context(|| {
            format!("can't use {}, the list of the files taken; choose a new output folder", path.display())
        })?;
        // Not every system can sync a folder.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(Self(Arc::new(IngestLogFile {
            path,
            file,
            tail: Mutex::new(UnwrittenBytes { start: length, bytes: Vec::new() }),
        })))
    }

    /// Adds a line, and gives the list's new length.
    pub(super) fn add(&self, line: &IngestEntry) -> Result<u64> {
        let mut tail = self.0.tail.lock();
        serde_json::to_writer(&mut tail.bytes, line)?;
        tail.bytes.push(b'\n');
        if tail.bytes.len() >= BUFFER_BYTES {
            // A failure is for `sync` to report.
            let _ = tail.write_to(&self.0.file);
        }
        Ok(tail.start + tail.bytes.len() as u64)
    }

    /// Makes every bookmark so far safe to save. If this fails they are not, and it may be tried again.
    pub fn sync(&self) -> Result<()> {
        let IngestLogFile { path, file, tail } = &*self.0;
        let written = tail.lock().write_to(file);
        written.and_then(|()| file.sync_data()).with_context(|| format!("can't write {}", path.display()))
    }

    /// Writes what is waiting, for a feed that is opened next with a bookmark that was never saved.
    pub(super) fn close(&self) {
        let _ = self.0.tail.lock().write_to(&self.0.file);
    }
}

impl UnwrittenBytes {
    fn write_to(&mut self, mut file: &File) -> io::Result<()> {
        file.seek(SeekFrom::Start(self.start))?;
        file.write_all(&self.bytes)?;
        self.start += self.bytes.len() as u64;
        self.bytes.clear();
        self.bytes.shrink_to(2 * BUFFER_BYTES);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_wait_while_the_disk_takes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let mut ledger = IngestLog::open(folder.path(), "in", 0, |_| Ok(())).unwrap();
        let journal = Arc::get_mut(&mut ledger.0).unwrap();
        let writable = std::mem::replace(&mut journal.file, File::open(&journal.path).unwrap());
        let line = |number: u32| {
            let (file, stem, stamp) = (number.to_string(), String::new(), FileVersion::of(None));
            IngestEntry { file, stamp, stem, has_several: false, is_processed: true, time: None }
        };
        let lengths: Vec<u64> = (0..500).map(|number| ledger.add(&line(number)).unwrap()).collect();
        assert!(ledger.sync().is_err());
        Arc::get_mut(&mut ledger.0).unwrap().file = writable;
        ledger.sync().unwrap();

        let mut files = Vec::new();
        let replay = |line: IngestEntry| {
            files.push(line.file);
            Ok(())
        };
        IngestLog::open(folder.path(), "in", lengths[299], replay).unwrap();
        assert!(files.into_iter().eq((0..300).map(|number| number.to_string())));
        assert!(IngestLog::open(folder.path(), "in", lengths[300], |_| Ok(())).is_err());
    }
}
