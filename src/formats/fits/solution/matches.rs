//! The stars that astrometry.net matched with its catalogue: the table in its .corr file.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sofars::consts::DR2AS;
use sofars::vm::{s2c, sepp};

use crate::formats::fits::header::FitsHeader;

/// The columns that each row starts with, all of them doubles.
const COLUMNS: [&str; 8] =
    ["field_x", "field_y", "field_ra", "field_dec", "index_x", "index_y", "index_ra", "index_dec"];

/// How far the solution puts those stars from their catalogue places: RMS per axis, in arcseconds.
pub fn scatter_of_matches(path: &Path) -> Result<f64> {
    let file = fs::read(path)?;
    let mut rest = &file[..];
    FitsHeader::read(&mut rest, "SIMPLE")?;
    let table = FitsHeader::read(&mut rest, "XTENSION")?.context("it holds no table")?;
    let has_column = |(number, name): (u8, &str)| {
        table.text(&format!("TTYPE{number}")) == Some(name)
            && matches!(table.text(&format!("TFORM{number}")), Some("D" | "1D"))
    };
    let (width, rows) = (table.count("NAXIS1")? as usize, table.count("NAXIS2")? as usize);
    ensure!((1..).zip(COLUMNS).all(has_column) && width >= 8 * COLUMNS.len(), "its columns are unknown");
    let square = |row: &[u8]| {
        let angle = |column: usize| f64::from_be_bytes(row.as_chunks().0[column]).to_radians();
        sepp(&s2c(angle(2), angle(3)), &s2c(angle(6), angle(7))).powi(2)
    };
    let squares: f64 = rest.chunks_exact(width).take(rows).map(square).sum();
    let scatter = DR2AS * (squares / (2.0 * rows as f64)).sqrt();
    ensure!(scatter.is_finite() && rest.len() / width >= rows, "it is empty or damaged");
    Ok(scatter)
}
