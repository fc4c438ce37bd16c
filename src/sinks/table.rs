//! One CSV file that only grows.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::cell::TableCell;
use crate::store::append_log::{Appender, BUFFER_BYTES};
use crate::store::folder::cannot_write;

pub struct CsvFile {
    path: PathBuf,
    writer: csv::Writer<Appender>,
    /// One that an earlier release began lacks the columns that have been added at the end since.
    columns: usize,
    scratch: Vec<u8>,
}

impl CsvFile {
    /// Opens the file and cuts it to `length` bytes. If that leaves nothing, it starts with the `header`.
    pub fn open(path: PathBuf, header: &str, length: u64) -> Result<Self> {
        let mut table = Self::new(Appender::open(&path, length)?, path);
        if length == 0 {
            table.row(&header.split(',').map(TableCell::Text).collect::<Vec<_>>())?;
        } else {
            let mut header = Vec::new();
            File::open(&table.path)
                .and_then(|file| BufReader::new(file).read_until(b'\n', &mut header))
                .with_context(|| format!("can't read {}", table.path.display()))?;
            table.columns = header.split(|&byte| byte == b',').count();
        }
        Ok(table)
    }

    fn new(appender: Appender, path: PathBuf) -> Self {
        let writer = csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(appender);
        Self { path, writer, columns: usize::MAX, scratch: Vec::new() }
    }

    pub fn row(&mut self, cells: &[TableCell]) -> Result<()> {
        let mut write = || {
            for cell in cells.iter().take(self.columns) {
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
        Ok(self.writer.get_ref().length())
    }
}

/// Unwraps the system's error, by which a full disk is recognised.
fn as_it_came(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::store::append_log::BACKLOG_BYTES;

    fn on_a_full_disk(name: &str) -> CsvFile {
        CsvFile::new(Appender::new(File::options().write(true).open("/dev/full").unwrap(), 0), name.into())
    }

    #[test]
    fn a_table_that_is_carried_on_keeps_its_columns() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "a,b\n1,2\n").unwrap();
        let mut table = CsvFile::open(file.path().into(), "a,b,c", 8).unwrap();
        table.row(&[3, 4, 5].map(TableCell::Count)).unwrap();
        table.flush().unwrap();
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "a,b\n1,2\n3,4\n");
    }

    #[test]
    fn a_full_disk_is_reported_with_the_files_name() {
        let mut table = on_a_full_disk("frames.csv");
        table.row(&[TableCell::Count(1)]).unwrap();
        let message = format!("{:#}", table.flush().unwrap_err());
        assert!(message.starts_with("can't write frames.csv: No space left"), "{message}");
    }

    #[test]
    fn rows_wait_for_a_full_disk_only_up_to_a_limit() {
        let mut table = on_a_full_disk("a.csv");
        let mebibyte = "x".repeat(1 << 20);
        let mut results = (0..64).map(|_| table.row(&[TableCell::Text(&mebibyte)])).enumerate();
        let (rows, error) = results.find_map(|(rows, result)| Some((rows, result.err()?))).unwrap();
        assert_eq!(rows, BACKLOG_BYTES >> 20);
        assert_eq!(error.downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::StorageFull);
    }
}
