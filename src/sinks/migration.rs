//! Brings a stored table into today's form, whether an earlier release or a spreadsheet wrote it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use csv::{ByteRecord, ErrorKind, Reader, Writer};

use crate::core::files::write_whole;

/// Where each column of a header lies in a stored table.
pub struct ColumnPlaces(Vec<Option<usize>>);

impl ColumnPlaces {
    /// `None` if the table lacks the first column, which says what its rows are about.
    pub fn new(header: &[&str], stored: &ByteRecord) -> Option<Self> {
        let place = |name: &&str| stored.iter().position(|column| column == name.as_bytes());
        Some(Self(header.iter().map(place).collect())).filter(|places| matches!(places.0[..], [Some(_), ..]))
    }

    /// A row's cells in the header's order. Those of a column that the table lacks are empty.
    pub fn cells<'a>(&'a self, row: &'a ByteRecord) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().map(|place| place.and_then(|place| row.get(place)).unwrap_or_default())
    }
}

/// Whether the table starts with just this header.
pub fn has_header(path: &Path, header: &[&str]) -> Result<bool> {
    let (line, mut start) = (header.join(",") + "\n", Vec::new());
    let read = File::open(path).and_then(|file| file.take(line.len() as u64).read_to_end(&mut start));
    read.map(|_| start == line.as_bytes()).with_context(|| format!("can't read {}", path.display()))
}

/// Replaces a table by one with this header, the same cells, and skysift's quotes and line ends. If that would
/// lose a cell, it changes nothing and says so.
pub fn rewrite(path: &Path, header: &[&str]) -> Result<bool> {
    let mut table = Reader::from_path(path).with_context(|| format!("can't read {}", path.display()))?;
    let stored = table.byte_headers()?;
    let covers_all = |places: &ColumnPlaces| places.0.iter().flatten().count() == stored.len();
    let Some(places) = ColumnPlaces::new(header, stored).filter(covers_all) else { return Ok(false) };
    let written = write_whole(path, |file| {
        let (mut rewritten, mut row) = (Writer::from_writer(file), ByteRecord::new());
        rewritten.write_record(header)?;
        while table.read_byte_record(&mut row)? {
            rewritten.write_record(places.cells(&row))?;
        }
        Ok(rewritten.flush()?)
    });
    let is_ragged = |error: &csv::Error| matches!(error.kind(), ErrorKind::UnequalLengths { .. });
    match written {
        Err(cause) if cause.downcast_ref().is_some_and(is_ragged) => Ok(false),
        written => written.map(|()| true),
    }
}
