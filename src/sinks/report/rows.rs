//! Reads the tables back for the report, and picks the rows that rank highest.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use crate::sinks::columns::CsvRow;

/// Visits a table's rows up to its length in bytes. A row that can't be parsed is skipped.
pub fn read<T: CsvRow>(
    folder: &Path,
    lengths: &BTreeMap<String, u64>,
    mut visit: impl FnMut(T),
) -> Result<()> {
    let Some(&length) = lengths.get(T::TABLE) else { return Ok(()) };
    let path = folder.join(T::TABLE);
    let failure = || format!("can't read {}", path.display());
    let file = File::open(&path).with_context(failure)?.take(length);
    for row in csv::ReaderBuilder::new().flexible(true).from_reader(file).into_deserialize() {
        match row {
            Ok(row) => visit(row),
            Err(error) if error.is_io_error() => return Err(error).with_context(failure),
            Err(_) => {}
        }
    }
    Ok(())
}

/// The few of many that rank highest, in bounded memory. Of equals, the earlier wins.
pub struct TopRanked<T> {
    limit: usize,
    rank: fn(&T) -> f64,
    items: Vec<T>,
    offered: u64,
}

impl<T> TopRanked<T> {
    pub fn new(limit: usize, rank: fn(&T) -> f64) -> Self {
        Self { limit, rank, items: Vec::new(), offered: 0 }
    }

    pub fn offer(&mut self, item: T) {
        self.items.push(item);
        self.offered += 1;
        if self.items.len() > 2 * self.limit {
            self.keep_highest();
        }
    }

    /// Those that are kept, the highest first, and how many were offered.
    pub fn finish(mut self) -> (Vec<T>, u64) {
        self.keep_highest();
        (self.items, self.offered)
    }

    fn keep_highest(&mut self) {
        let rank = self.rank;
        self.items.sort_by(|one, other| rank(other).total_cmp(&rank(one)));
        self.items.truncate(self.limit);
    }
}
