//! The cells of a table: how values become cells, and cells become text or JSON.
//!
//! Numbers are written as scaled integers, several times faster than `format!`: a GPU can make over a
//! million detections a second.

use std::borrow::Cow;
use std::io::{self, Write};

use jiff::{Timestamp, Unit};
use serde_json::Value;

use crate::core::frame::{FloatImage, FrameStatus, SkyPosition, TrackMethod};
use crate::core::identity::ObjectKind;
use crate::core::rejection::RejectionReason;
use crate::core::table::NumberFormat;

/// Of fluxes and levels, whose scale is the input's.
const SIGNIFICANT_DIGITS: usize = 6;
const POWERS_OF_TEN: [f64; 10] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9];
/// Below this, an `f64` holds every integer.
const EXACT_INTEGERS: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// A value in a table. A number that is not finite is unknown, and its cell is empty.
#[derive(Clone, Copy)]
pub enum TableCell<'a> {
    Empty,
    Text(&'a str),
    /// A file's name, which is written as [`file_name`] gives it.
    Path(&'a str),
    /// Words that may quote a file, which are written as [`free_text`] gives them.
    FreeText(&'a str),
    Time(Timestamp),
    Count(u64),
    /// A number and its decimal places, at most 9.
    Fixed(f64, usize),
    /// A number of any scale.
    Measure(f32),
    /// Numbers between spaces, and their decimal places.
    Numbers(&'a [f64], usize),
}

impl TableCell<'_> {
    #[inline]
    pub fn number(value: f64, format: NumberFormat) -> Self {
        match format {
            NumberFormat::Whole => Self::Fixed(value, 0),
            NumberFormat::Fixed(decimals) => Self::Fixed(value, decimals),
            NumberFormat::Measure => Self::Measure(value as f32),
        }
    }

    /// The value for the monitor. Unlike the text, it has names as they are, and times cut to the microsecond.
    pub fn to_json(self) -> Value {
        match self {
            Self::Empty => Value::Null,
            Self::Text(text) | Self::Path(text) | Self::FreeText(text) => text.into(),
            Self::Time(time) => format!("{time:.6}").into(),
            Self::Count(count) => count.into(),
            Self::Fixed(value, decimals) => rounded(value, decimals),
            Self::Measure(value) => six_digits(value.into()),
            Self::Numbers(values, decimals) => values.iter().map(|&value| rounded(value, decimals)).collect(),
        }
    }

    /// Appends the text, unquoted.
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) -> io::Result<()> {
        match *self {
            Self::Empty => Ok(()),
            Self::Text(text) => out.write_all(text.as_bytes()),
            Self::Path(name) => out.write_all(file_name(name).as_bytes()),
            Self::FreeText(text) => out.write_all(free_text(text).as_bytes()),
            Self::Time(moment) => out.write_all(time(Some(moment)).as_bytes()),
            Self::Count(count) => write_scaled(out, count, 0),
            Self::Fixed(value, decimals) => write_fixed(out, value, decimals),
            Self::Measure(value) => match decimals_for(value.into()) {
                Some(decimals) => write_fixed(out, value.into(), decimals),
                None => write!(out, "{value:.*e}", SIGNIFICANT_DIGITS - 1),
            },
            // The space in front keeps a spreadsheet from taking a minus sign for a formula.
            Self::Numbers(values, decimals) => values.iter().try_for_each(|&value| {
                out.push(b' ');
                write_fixed(out, value, decimals)
            }),
        }
    }
}

/// What a column holds, for those who take a table as arrays.
pub enum ColumnType {
    Integer,
    Number,
    Time,
    Text,
}

/// A type that a column is read back as.
pub trait ColumnValue {
    const TYPE: ColumnType;
}

macro_rules! column_values {
    ($($variant:ident: $($value:ty),*;)*) => {
        $($(impl ColumnValue for $value {
            const TYPE: ColumnType = ColumnType::$variant;
        })*)*
    };
}

column_values! {
    Integer: u32, u64, usize;
    Number: f32, f64;
    Time: Timestamp;
    Text: String, bool, ObjectKind;
}

impl<T: ColumnValue> ColumnValue for Option<T> {
    /// An integer has no value that stands for an empty cell.
    const TYPE: ColumnType =
        if matches!(T::TYPE, ColumnType::Integer) { ColumnType::Number } else { T::TYPE };
}

/// A value that fills `N` columns. Only floats heed the format.
pub trait IntoCells<'a, const N: usize> {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; N];
}

impl<'a> IntoCells<'a, 1> for TableCell<'a> {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [self]
    }
}

impl<'a> IntoCells<'a, 1> for &'a str {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::FreeText(self)]
    }
}

impl<'a> IntoCells<'a, 1> for u64 {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Count(self)]
    }
}

impl<'a> IntoCells<'a, 1> for u32 {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Count(self.into())]
    }
}

impl<'a> IntoCells<'a, 1> for f64 {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::number(self, format)]
    }
}

impl<'a> IntoCells<'a, 1> for f32 {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::number(self.into(), format)]
    }
}

impl<'a> IntoCells<'a, 1> for Timestamp {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Time(self)]
    }
}

impl<'a> IntoCells<'a, 1> for FrameStatus {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Text(self.as_str())]
    }
}

impl<'a> IntoCells<'a, 1> for TrackMethod {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Text(self.as_str())]
    }
}

impl<'a> IntoCells<'a, 1> for RejectionReason {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Text(self.as_str())]
    }
}

impl<'a> IntoCells<'a, 1> for ObjectKind {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Text(self.as_str())]
    }
}

impl<'a> IntoCells<'a, 1> for bool {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Text(if self { "true" } else { "false" })]
    }
}

/// A list is written as its length.
impl<'a, T> IntoCells<'a, 1> for &[T] {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 1] {
        [TableCell::Count(self.len() as u64)]
    }
}

/// An image has no column.
impl<'a> IntoCells<'a, 0> for &FloatImage {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 0] {
        []
    }
}

impl<'a> IntoCells<'a, 2> for SkyPosition {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; 2] {
        self.rounded().into_cells(format)
    }
}

impl<'a, T: IntoCells<'a, 1>> IntoCells<'a, 2> for [T; 2] {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; 2] {
        self.map(|part| part.into_cells(format)[0])
    }
}

impl<'a> IntoCells<'a, 4> for [[f32; 2]; 2] {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; 4] {
        let [[x1, y1], [x2, y2]] = self.map(|end| end.into_cells(format));
        [x1, y1, x2, y2]
    }
}

impl<'a, const N: usize, T: IntoCells<'a, N>> IntoCells<'a, N> for Option<T> {
    fn into_cells(self, format: NumberFormat) -> [TableCell<'a>; N] {
        self.map_or([TableCell::Empty; N], |value| value.into_cells(format))
    }
}

/// ISO 8601 in UTC, to the microsecond; empty when unknown.
pub fn time(time: Option<Timestamp>) -> String {
    time.map(|time| format!("{:.6}", time.round(Unit::Microsecond).unwrap_or(time))).unwrap_or_default()
}

/// A relative path that a spreadsheet won't take for a formula. It still names the same file.
pub fn file_name(name: &str) -> Cow<'_, str> {
    if is_formula(name) { format!("./{name}").into() } else { name.into() }
}

/// Text that a spreadsheet won't take for a formula.
pub fn free_text(text: &str) -> Cow<'_, str> {
    if is_formula(text) { format!("'{text}").into() } else { text.into() }
}

/// The text that [`free_text`] made this cell of.
pub fn unescaped(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| is_formula(text)).unwrap_or(cell)
}

fn is_formula(text: &str) -> bool {
    text.starts_with(|first: char| "=+-@".contains(first) || first.is_whitespace())
}

/// A JSON number with at most 9 decimal places; `null` if it is not finite.
pub fn rounded(value: f64, decimals: usize) -> Value {
    ((value * POWERS_OF_TEN[decimals]).round() / POWERS_OF_TEN[decimals]).into()
}

/// A JSON number of any scale; `null` if it is not finite.
pub fn six_digits(value: f64) -> Value {
    format!("{value:.*e}", SIGNIFICANT_DIGITS - 1).parse::<f64>().ok().into()
}

/// The decimal places that keep the significant digits, or `None` if that takes an exponent.
fn decimals_for(value: f64) -> Option<usize> {
    if value == 0.0 || !value.is_finite() {
        return Some(0);
    }
    POWERS_OF_TEN.iter().position(|scale| value.abs() * scale >= POWERS_OF_TEN[SIGNIFICANT_DIGITS - 1])
}

fn write_fixed(out: &mut Vec<u8>, value: f64, decimals: usize) -> io::Result<()> {
    if !value.is_finite() {
        return Ok(());
    }
    let scaled = value.abs() * POWERS_OF_TEN[decimals] + 0.5;
    if scaled >= EXACT_INTEGERS {
        return write!(out, "{value:.*e}", SIGNIFICANT_DIGITS - 1);
    }
    if value < 0.0 && scaled >= 1.0 {
        out.push(b'-');
    }
    write_scaled(out, scaled as u64, decimals)
}

/// Writes `units / 10^decimals`.
fn write_scaled(out: &mut Vec<u8>, mut units: u64, decimals: usize) -> io::Result<()> {
    // Filled from the end, with room for the 20 digits of a `u64` and the point.
    let mut text = [b'.'; 21];
    let mut start = text.len();
    for _ in 0..decimals {
        start -= 1;
        text[start] = b'0' + (units % 10) as u8;
        units /= 10;
    }
    start -= usize::from(decimals > 0);
    loop {
        start -= 1;
        text[start] = b'0' + (units % 10) as u8;
        units /= 10;
        if units == 0 {
            return out.write_all(&text[start..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn text(cell: TableCell) -> String {
        let mut out = Vec::new();
        cell.write(&mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn numbers_at_the_edges() {
        for (cell, expected) in [
            (TableCell::Count(0), "0"),
            (TableCell::Count(u64::MAX), "18446744073709551615"),
            (TableCell::Fixed(9.9996, 3), "10.000"),
            (TableCell::Fixed(-0.0004, 3), "0.000"),
            (TableCell::Fixed(-0.0006, 3), "-0.001"),
            (TableCell::Fixed(1e30, 2), "1.00000e30"),
            (TableCell::Fixed(f64::NAN, 2), ""),
            (TableCell::Measure(f32::INFINITY), ""),
            (TableCell::Measure(0.0), "0"),
            (TableCell::Measure(1234.5678), "1234.57"),
            (TableCell::Measure(-3e-17), "-3.00000e-17"),
        ] {
            assert_eq!(text(cell), expected);
        }
    }

    #[test]
    fn measures_of_any_scale_keep_their_digits() {
        let mut random = rand_pcg::Pcg64::seed_from_u64(1);
        for _ in 0..10_000 {
            let value = random.random_range(-10.0..10.0) * 10f32.powi(random.random_range(-25..25));
            let read: f64 = text(TableCell::Measure(value)).parse().unwrap();
            assert!((read / f64::from(value) - 1.0).abs() <= 5.1e-6, "{value} became {read}");
        }
    }

    #[test]
    fn times_are_rounded_not_cut() {
        assert_eq!(time("2026-03-01T23:59:59.9999999Z".parse().ok()), "2026-03-02T00:00:00.000000Z");
    }
}
