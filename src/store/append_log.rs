//! A file that only grows, and holds on to its bytes while the disk refuses them.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};

use super::folder::cannot_write;

pub const BUFFER_BYTES: usize = 1 << 16;
/// Rows that may wait for room on the disk: about an hour of a busy camera's.
pub const BACKLOG_BYTES: usize = 32 << 20;

/// Takes whatever it is given, up to a limit, and reports a failure only when it is flushed.
pub struct Appender {
    file: File,
    length: u64,
    backlog: Vec<u8>,
}

impl Appender {
    /// Opens the file, and cuts it to `length` bytes.
    pub fn open(path: &Path, length: u64) -> Result<Self> {
        let opened = File::options().append(true).create(true).open(path);
        let file = opened.and_then(|file| file.set_len(length).map(|()| file));
        Ok(Self::new(file.with_context(|| cannot_write(path))?, length))
    }

    pub fn new(file: File, length: u64) -> Self {
        Self { file, length, backlog: Vec::new() }
    }

    /// The bytes that the system has taken.
    pub fn length(&self) -> u64 {
        self.length
    }
}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.backlog.len() > BACKLOG_BYTES {
            self.flush()?;
        }
        self.backlog.extend_from_slice(bytes);
        let _ = self.flush();
        Ok(bytes.len())
    }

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
