//! The binary table that holds the tiles: a row for each, which points into a heap of bytes.

use anyhow::{Context, Result, bail, ensure};

use crate::formats::fits::hdu::FitsStream;
use crate::formats::fits::header::FitsHeader;

/// The rows are held in memory. This is enough for 30 million tiles.
const MAX_ROWS_BYTES: u64 = 1 << 30;

/// Where each row has a field, and of what type.
#[derive(Clone, Copy)]
pub struct BinaryTableColumn {
    offset: usize,
    /// The letter of its type in `TFORM`.
    kind: u8,
    /// For an array in the heap, the bytes in one element.
    element_bytes: usize,
}

pub struct BinaryTable {
    rows: Vec<u8>,
    row_bytes: usize,
    columns: Vec<(String, BinaryTableColumn)>,
    /// The heap's start in the stream.
    heap: u64,
}

impl BinaryTable {
    /// Reads the rows, which follow `header` in the stream.
    pub fn read(header: &FitsHeader, stream: &mut FitsStream) -> Result<Self> {
        let [row_bytes, row_count] = header.axes("NAXIS")?[..] else { bail!("the table is not flat") };
        let length = row_bytes.saturating_mul(row_count);
        ensure!(
            (1..=MAX_ROWS_BYTES).contains(&length),
            "the table claims {row_count} rows of {row_bytes} bytes"
        );
        let heap = stream.position().saturating_add(header.count("THEAP").unwrap_or(length));
        let row_bytes = row_bytes as usize;
        let mut rows = Vec::new();
        stream.read_into(length, &mut rows)?;
        Ok(Self { rows, row_bytes, columns: columns(header, row_bytes)?, heap })
    }

    pub fn row_count(&self) -> usize {
        self.rows.len() / self.row_bytes
    }

    pub fn column(&self, name: &str) -> Option<BinaryTableColumn> {
        self.columns.iter().find(|(title, _)| title.eq_ignore_ascii_case(name)).map(|&(_, column)| column)
    }

    pub fn number(&self, row: usize, column: BinaryTableColumn) -> Result<f64> {
        let field = self.field(row, column);
        match column.kind {
            b'I' | b'J' | b'K' => Ok(integer(field) as f64),
            b'E' | b'D' => float(integer(field), field.len()),
            _ => bail!("a column of numbers has the type {}", column.kind as char),
        }
    }

    /// Where in the stream a row's array lies, and its length in bytes.
    pub fn extent(&self, row: usize, column: BinaryTableColumn) -> Result<(u64, u64)> {
        ensure!(column.element_bytes > 0, "a column of tiles holds no arrays");
        let field = self.field(row, column);
        let (count, offset) = field.split_at(field.len() / 2);
        let unsigned = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let length = unsigned(count).saturating_mul(column.element_bytes as u64);
        Ok((self.heap.saturating_add(unsigned(offset)), length))
    }

    fn field(&self, row: usize, column: BinaryTableColumn) -> &[u8] {
        &self.rows[row * self.row_bytes + column.offset..][..type_bytes(column.kind).unwrap_or(0)]
    }
}

/// A big-endian integer. As everywhere in FITS, it is signed unless it is a single byte.
pub fn integer(bytes: &[u8]) -> i64 {
    let sign = if matches!(bytes, [0x80..=0xff, _, ..]) { -1 } else { 0 };
    bytes.iter().fold(sign, |word, &byte| word << 8 | i64::from(byte))
}

/// The float of `width` bytes that has the given bits.
pub fn float(bits: i64, width: usize) -> Result<f64> {
    match width {
        4 => Ok(f32::from_bits(bits as u32).into()),
        8 => Ok(f64::from_bits(bits as u64)),
        _ => bail!("it holds neither floats nor a scale for its integers"),
    }
}

fn columns(header: &FitsHeader, row_bytes: usize) -> Result<Vec<(String, BinaryTableColumn)>> {
    let mut columns = Vec::new();
    let mut offset = 0;
    for number in 1..=header.count("TFIELDS")? {
        let form = header.text(&format!("TFORM{number}")).unwrap_or_default();
        let (column, bytes) = parse_form(form, offset).with_context(|| format!("bad TFORM{number}"))?;
        offset += bytes;
        ensure!(offset <= row_bytes, "the table's columns are wider than its rows");
        if bytes > 0 {
            columns.push((header.text(&format!("TTYPE{number}")).unwrap_or_default().into(), column));
        }
    }
    Ok(columns)
}

/// Reads a form such as `1PB(257)` as a column at `offset`, and its width.
fn parse_form(form: &str, offset: usize) -> Option<(BinaryTableColumn, usize)> {
    let (repeat, letters) = form.split_at(form.find(|letter: char| !letter.is_ascii_digit())?);
    let repeat: u16 = if repeat.is_empty() { 1 } else { repeat.parse().ok()? };
    let (kind, element_bytes) = match *letters.as_bytes() {
        [kind @ (b'P' | b'Q'), element, ..] => (kind, type_bytes(element)?),
        [kind, ..] => (kind, 0),
        [] => return None,
    };
    Some((BinaryTableColumn { offset, kind, element_bytes }, usize::from(repeat) * type_bytes(kind)?))
}

fn type_bytes(kind: u8) -> Option<usize> {
    match kind {
        b'L' | b'A' | b'B' => Some(1),
        b'I' => Some(2),
        b'J' | b'E' => Some(4),
        b'K' | b'D' | b'P' => Some(8),
        b'Q' => Some(16),
        _ => None,
    }
}
