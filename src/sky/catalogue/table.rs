//! The rows of a table of stars: FITS, or text with any of the usual separators, gzipped or not.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use csv::{ByteRecord, Reader, ReaderBuilder};

use crate::core::input_file::{as_utf8, gunzipped, open_regular};
use crate::formats::fits::{ColumnTitle, FitsTable, TableValue};

/// In order of preference. Without any of them, spaces part the cells.
const SEPARATORS: [u8; 4] = [b'\t', b';', b'|', b','];
/// No line of titles is longer.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// No heading above them has more lines.
const MAX_HEADING_LINES: usize = 16;

/// A table that is read row by row.
pub enum StarTable {
    Fits(FitsTable),
    Text(Box<TextTable>),
}

impl StarTable {
    /// In text, the titles are the first line that `are_titles` accepts, if a heading stands above them.
    pub fn open(path: &Path, are_titles: fn(&[ColumnTitle]) -> bool) -> Result<Self> {
        let mut bytes = gunzipped(BufReader::new(open_regular(path)?))?;
        if bytes.fill_buf()?.starts_with(b"SIMPLE  =") {
            return Ok(Self::Fits(FitsTable::open(bytes)?));
        }
        Ok(Self::Text(Box::new(TextTable::open(Box::new(BufReader::new(as_utf8(bytes))), are_titles)?)))
    }

    pub fn columns(&self) -> &[ColumnTitle] {
        match self {
            Self::Fits(table) => table.columns(),
            Self::Text(table) => &table.columns,
        }
    }

    /// Moves to the next row, or the first. False at the end.
    pub fn advance(&mut self) -> Result<bool> {
        match self {
            Self::Fits(table) => table.advance(),
            Self::Text(table) => table.advance(),
        }
    }

    pub fn cell(&self, column: usize) -> TableValue<'_> {
        match self {
            Self::Fits(table) => table.cell(column),
            Self::Text(table) => TableValue::Text(&table.row[column]),
        }
    }
}

/// Comments that start with `#`, a line of titles, and the rows. VizieR puts units and dashes before those.
pub struct TextTable {
    columns: Vec<ColumnTitle>,
    reader: Reader<Box<dyn Read>>,
    is_spaced: bool,
    row: ByteRecord,
    /// Whether `row` is the first, and has not been moved to yet.
    is_ahead: bool,
}

impl TextTable {
    fn open(mut bytes: Box<dyn BufRead>, are_titles: fn(&[ColumnTitle]) -> bool) -> Result<Self> {
        let (mut comment, mut lines) = (String::new(), Vec::new());
        while lines.len() <= MAX_HEADING_LINES {
            let mut raw = Vec::new();
            if bytes.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut raw)? == 0 {
                break;
            }
            let line = String::from_utf8_lossy(&raw).into_owned();
            match line.strip_prefix('#') {
                Some(text) if lines.is_empty() => comment = text.to_owned(),
                None if !line.trim().is_empty() => lines.push(line),
                _ => {}
            }
        }
        let first = lines.first().context("it holds no table")?.trim_start();
        ensure!(!first.starts_with('<'), "it is XML, such as a VOTable; export it as CSV or FITS");
        // NumPy writes its titles as a comment.
        if first.starts_with(starts_number) {
            lines.insert(0, comment);
        }
        let is_titles = |line: &String| {
            Self::starting_with(line.clone(), Box::new(io::empty()))
                .is_ok_and(|table| are_titles(&table.columns))
        };
        Self::starting_with(lines[lines.iter().position(is_titles).unwrap_or(0)..].concat(), bytes)
    }

    /// Reads the table whose titles and first rows are `start`, and whose other rows are in `bytes`.
    fn starting_with(start: String, bytes: Box<dyn BufRead>) -> Result<Self> {
        let titles = start.lines().next().unwrap_or_default();
        let separator = SEPARATORS.into_iter().find(|separator| titles.as_bytes().contains(separator));
        let reader = ReaderBuilder::new()
            .delimiter(separator.unwrap_or(b' '))
            .comment(Some(b'#'))
            .has_headers(false)
            .flexible(true)
            .from_reader(Box::new(Cursor::new(start).chain(bytes)) as Box<dyn Read>);
        let mut table = Self {
            columns: Vec::new(),
            reader,
            is_spaced: separator.is_none(),
            row: ByteRecord::new(),
            is_ahead: false,
        };
        table.read_row()?;
        table.columns = table.texts().map(|name| ColumnTitle { name, unit: String::new() }).collect();
        while !table.is_ahead && table.read_row()? {
            let texts = Vec::from_iter(table.texts());
            if !texts.iter().all(|text| text.chars().all(|letter| letter == '-')) {
                table.is_ahead = texts.iter().any(|text| {
                    text.parse::<f64>().is_ok()
                        || text.starts_with(starts_number) && !text.contains(char::is_alphabetic)
                });
                let units = table.columns.iter_mut().zip(texts).filter(|_| !table.is_ahead);
                units.for_each(|(column, unit)| column.unit = unit);
            }
        }
        Ok(table)
    }

    fn texts(&self) -> impl Iterator<Item = String> {
        self.row.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned())
    }

    fn advance(&mut self) -> Result<bool> {
        let has_row = std::mem::take(&mut self.is_ahead) || self.read_row()?;
        let (cells, titles) = (self.row.len(), self.columns.len());
        ensure!(!has_row || cells == titles, "it has {cells} cells, and there are {titles} titles");
        Ok(has_row)
    }

    /// Passes over rows that are blank.
    fn read_row(&mut self) -> Result<bool> {
        while self.reader.read_byte_record(&mut self.row).context("can't read it")? {
            if self.is_spaced && self.row.len() != self.columns.len() {
                self.row = self.row.iter().filter(|cell| !cell.is_empty()).collect();
            }
            if !self.row.as_slice().trim_ascii().is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn starts_number(letter: char) -> bool {
    letter.is_ascii_digit() || matches!(letter, '+' | '-' | '.')
}
