//! One CSV file that only grows, and holds on to its rows while the disk refuses them.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::cell::Cell;
use super::folder::cannot_write;

const BUFFER_BYTES: usize = 1 << 16;
/// Rows that may wait for room on the disk: about an hour of a busy camera's.
const BACKLOG_BYTES: usize = 32 << 20;

pub struct Table {
    path: PathBuf,
    writer: csv::Writer<Appender>,
    scratch: Vec<u8>,
}

impl Table {
    /// Opens the file and cuts it to `length` bytes. If that leaves nothing, it starts with the `header`.
    pub fn open(path: PathBuf, header: &str, length: u64) -> Result<Self> {
        let opened = File::options().append(true).create(true).open(&path);
        let file = opened.and_then(|file| file.set_len(length).map(|()| file));
        let mut table = Self::new(file.with_context(|| cannot_write(&path))?, path, length);
        if length == 0 {
            table.row(&header.split(',').map(Cell::Text).collect::<Vec<_>>())?;
        }
        Ok(table)
    }

    fn new(file: File, path: PathBuf, length: u64) -> Self {
        let appender = Appender { file, length, backlog: Vec::new() };
        let writer = csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(appender);
        Self { path, writer, scratch: Vec::new() }
    }

    pub fn row(&mut self, cells: &[Cell]) -> Result<()> {
        let mut write = || {
            for cell in cells {
                self.scratch.clear();
                cell.write(&mut self.scratch)?;
                self.writer.write_field(&self.scratch).map_err(as_it_came)?;
            }
            self.writer.write_record(None::<&[u8]>).map_err(as_it_came)
        };
        write().with_context(|| cannot_write(&self.path))
    }

    /// Hands every row to the system, and returns the file's length. After a failure it may be tried again.
    pub fn flush(&mut self) -> Result<u64> {
        self.writer.flush().with_context(|| cannot_write(&self.path))?;
        Ok(self.writer.get_ref().length)
    }
}

/// Unwraps the system's error, by which a full disk is recognised.
fn as_it_came(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}

/// Takes whatever it is given, up to a limit, and reports a failure only when it is flushed.
struct Appender {
    file: File,
    length: u64,
    backlog: Vec<u8>,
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_reported_with_the_files_name() {
        let always_full = File::options().write(true).open("/dev/full").unwrap();
        let mut table = Table::new(always_full, "frames.csv".into(), 0);
        table.row(&[Cell::Count(1)]).unwrap();
        let message = format!("{:#}", table.flush().unwrap_err());
        assert!(message.starts_with("can't write frames.csv: No space left"), "{message}");
    }

    #[test]
    fn rows_wait_for_a_full_disk_only_up_to_a_limit() {
        let mut table = Table::new(File::options().write(true).open("/dev/full").unwrap(), "a.csv".into(), 0);
        let mebibyte = "x".repeat(1 << 20);
        let mut results = (0..64).map(|_| table.row(&[Cell::Text(&mebibyte)])).enumerate();
        let (rows, error) = results.find_map(|(rows, result)| Some((rows, result.err()?))).unwrap();
        assert_eq!(rows, BACKLOG_BYTES >> 20);
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::StorageFull);
    }
}
