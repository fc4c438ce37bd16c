//! A file that only grows, and that a resumed run cuts back to its length at the checkpoint.
//!
//! There are two ways to add to it. Bytes that are queued or written through [`Write`] wait in memory while
//! the disk refuses them. Bytes that are appended reach the file at once, or not at all.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The size of a buffer in front of a log.
pub const BUFFER_BYTES: usize = 1 << 16;
/// The most that `write` holds while the disk is full: about an hour of a busy camera's rows.
pub const BACKLOG_BYTES: usize = 32 << 20;

pub struct AppendLog {
    path: PathBuf,
    file: File,
    length: u64,
    backlog: Vec<u8>,
}

impl AppendLog {
    /// Creates the file if need be, and cuts it to `length` bytes.
    pub fn open(path: &Path, length: u64) -> io::Result<Self> {
        let mut log = Self::new(path.to_owned(), File::options().append(true).create(true).open(path)?, 0);
        log.truncate(length).map(|()| log)
    }

    /// Wraps a file that is open for appending, and holds `length` bytes.
    pub fn new(path: PathBuf, file: File, length: u64) -> Self {
        Self { path, file, length, backlog: Vec::new() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The bytes that the system has taken.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// The bytes that wait for a flush.
    pub fn queued(&self) -> &[u8] {
        &self.backlog
    }

    /// Holds the bytes until the next flush.
    pub fn queue(&mut self, bytes: &[u8]) {
        self.backlog.extend_from_slice(bytes);
    }

    /// Writes a whole record now. After a failure, the next record takes its place.
    pub fn append(&mut self, record: &[u8]) -> io::Result<()> {
        self.flush()?;
        self.file.write_all(record).inspect_err(|_| drop(self.file.set_len(self.length)))?;
        self.length += record.len() as u64;
        Ok(())
    }

    /// Lets a test make the disk refuse bytes, and then take them again.
    #[cfg(test)]
    pub fn replace_file(&mut self, file: File) {
        self.file = file;
    }

    /// Cuts the file to `length` bytes.
    pub fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.file.set_len(length).map(|()| self.length = length)
    }
}

impl Write for AppendLog {
    /// Fails only once the backlog is full. Until then, a failure is for `flush` to report.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.backlog.len() > BACKLOG_BYTES {
            self.flush()?;
        }
        self.queue(bytes);
        let _ = self.flush();
        Ok(bytes.len())
    }

    /// After a failure the rest of the backlog still waits, so it may be tried again.
    fn flush(&mut self) -> io::Result<()> {
        while !self.backlog.is_empty() {
            match self.file.write(&self.backlog) {
                Ok(0) => return Err(io::ErrorKind::StorageFull.into()),
                Ok(written) => {
                    self.backlog.drain(..written);
                    self.length += written as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.backlog.shrink_to(2 * BUFFER_BYTES);
        Ok(())
    }
}
