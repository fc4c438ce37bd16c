//! Reads the first table of a FITS file, binary or ASCII, row by row.

use std::io::{self, Read};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::header::FitsHeader;

/// No catalogue's rows are longer.
const MAX_ROW_BYTES: u64 = 1 << 20;

/// What a column is called, and its unit, which may be empty.
pub struct ColumnTitle {
    pub name: String,
    pub unit: String,
}

/// What a cell holds. A blank number is NaN.
#[derive(Clone, Copy)]
pub enum TableValue<'a> {
    Number(f64),
    Text(&'a [u8]),
}

/// How a column is stored.
struct ColumnLayout {
    bytes: Range<usize>,
    /// The letter of its type in a binary table.
    kind: char,
    scale: f64,
    zero: f64,
    blank: Option<i64>,
}

/// A table in a stream.
pub struct FitsTable {
    stream: Box<dyn Read>,
    titles: Vec<ColumnTitle>,
    layouts: Vec<ColumnLayout>,
    row: Vec<u8>,
    rows_left: u64,
}

impl FitsTable {
    /// Reads up to the first row.
    pub fn open(mut stream: Box<dyn Read>) -> Result<Self> {
        let mut header = FitsHeader::read(&mut stream, "SIMPLE")?.context("it is empty")?;
        while !matches!(header.text("XTENSION"), Some("BINTABLE" | "TABLE")) {
            io::copy(&mut stream.by_ref().take(header.padded_data_bytes()?), &mut io::sink())?;
            header = FitsHeader::read(&mut stream, "XTENSION")?.context("it holds no table")?;
        }
        let [row_bytes, rows] = header.axes("NAXIS")?[..] else { bail!("its table is not flat") };
        ensure!((1..=MAX_ROW_BYTES).contains(&row_bytes), "its table claims rows of {row_bytes} bytes");
        let (mut titles, mut layouts) = (Vec::new(), Vec::<ColumnLayout>::new());
        for number in 1..=header.count("TFIELDS")? {
            let text = |stem: &str| header.text(&format!("{stem}{number}")).unwrap_or_default().to_owned();
            let layout = ColumnLayout::of(&header, number, layouts.last().map_or(0, |last| last.bytes.end));
            let layout = layout.filter(|layout| layout.bytes.end as u64 <= row_bytes);
            layouts.push(layout.with_context(|| format!("its column {number} has no valid TFORM"))?);
            titles.push(ColumnTitle { name: text("TTYPE"), unit: text("TUNIT") });
        }
        Ok(Self { stream, titles, layouts, row: vec![0; row_bytes as usize], rows_left: rows })
    }

    pub fn columns(&self) -> &[ColumnTitle] {
        &self.titles
    }

    /// Moves to the next row, or the first. False at the end.
    pub fn advance(&mut self) -> Result<bool> {
        let Some(left) = self.rows_left.checked_sub(1) else { return Ok(false) };
        self.rows_left = left;
        self.stream
            .read_exact(&mut self.row)
            .context("truncated: the file ends within its table")
            .map(|()| true)
    }

    /// An array gives no number.
    pub fn cell(&self, column: usize) -> TableValue<'_> {
        let ColumnLayout { bytes, kind, scale, zero, blank } = &self.layouts[column];
        let integer = |stored: i64| if Some(stored) == *blank { f64::NAN } else { stored as f64 };
        let stored = match (kind, &self.row[bytes.clone()]) {
            ('A', text) => return TableValue::Text(text.split(|&byte| byte == 0).next().unwrap_or(text)),
            ('B', &[a]) => integer(a.into()),
            ('I', &[a, b]) => integer(i16::from_be_bytes([a, b]).into()),
            ('J', &[a, b, c, d]) => integer(i32::from_be_bytes([a, b, c, d]).into()),
            ('E', &[a, b, c, d]) => f32::from_be_bytes([a, b, c, d]).into(),
            ('K', field) => field.try_into().map_or(f64::NAN, |field| integer(i64::from_be_bytes(field))),
            ('D', field) => field.try_into().map_or(f64::NAN, f64::from_be_bytes),
            _ => f64::NAN,
        };
        TableValue::Number(zero + scale * stored)
    }
}

impl ColumnLayout {
    /// In a binary table the column starts at `offset`. An ASCII table says where, and holds only text.
    fn of(header: &FitsHeader, number: u64, offset: usize) -> Option<Self> {
        let keyword = |stem: &str| format!("{stem}{number}");
        let form = header.text(&keyword("TFORM"))?;
        let (repeats, rest) = form.split_at(form.find(|letter: char| !letter.is_ascii_digit())?);
        let (start, length, kind) = if header.text("XTENSION") == Some("TABLE") {
            let start = usize::try_from(header.integer(&keyword("TBCOL"))?).ok()?.checked_sub(1)?;
            (start, rest[1..].split('.').next()?.parse().ok()?, 'A')
        } else {
            let (kind, repeats) = (rest.chars().next()?, repeats.parse::<u32>().unwrap_or(1) as usize);
            let length = match kind {
                'X' => repeats.div_ceil(8),
                'L' | 'B' | 'A' => repeats,
                'I' => 2 * repeats,
                'J' | 'E' => 4 * repeats,
                'K' | 'D' | 'C' | 'P' => 8 * repeats,
                'M' | 'Q' => 16 * repeats,
                _ => return None,
            };
            (offset, length, kind)
        };
        Some(Self {
            bytes: start..start.checked_add(length)?,
            kind,
            scale: header.number(&keyword("TSCAL")).unwrap_or(1.0),
            zero: header.number(&keyword("TZERO")).unwrap_or(0.0),
            blank: header.integer(&keyword("TNULL")),
        })
    }
}
