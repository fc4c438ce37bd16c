//! Plate solutions that come apart from a frame: a solver's files, and a header given as text.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sofars::consts::DR2AS;
use sofars::vm::sepp;

use super::hdu::{FitsStream, find_image};
use super::header::FitsHeader;
use super::wcs_cards::OWN_ORIGIN;
use super::{astap, copied_cards, timing, wcs};
use crate::core::frame::Shape;
use crate::core::input_file::{GZIP_SIGNATURE, as_utf8, open_regular};
use crate::core::wcs::{Wcs, toward};
use crate::formats::reader::{FrameMetadata, ReadOptions, checked_shape};
use crate::formats::time::ExposureTiming;

/// Far more than a bare header takes.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The columns that each row of astrometry.net's .corr file starts with, all of them doubles.
const MATCH_COLUMNS: [&str; 8] =
    ["field_x", "field_y", "field_ra", "field_dec", "index_x", "index_y", "index_ra", "index_dec"];

/// A plate solution from a file of its own: a solved frame, or the bare header that a solver leaves.
pub struct SolutionFile {
    /// The solution.
    pub wcs: Wcs,
    /// The frame's size, if it is stated.
    pub shape: Option<Shape>,
    /// When it was taken.
    pub timing: ExposureTiming,
    /// What the solver was given.
    pub image: SolvedImage,
    /// Whether skysift wrote it, so that the source's settings have been applied to its time.
    pub is_own: bool,
}

/// What a solution was made of, which decides the way that its rows run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SolvedImage {
    /// A frame with its rows as they are stored.
    Stored,
    /// An image that ASTAP turned over, and may have saved in that way as FITS.
    Converted,
    /// A PNG, JPEG or TIFF file that ASTAP turned over only to solve it.
    Picture,
}

impl SolutionFile {
    /// Reads a FITS file with an image or without, or text with a card on each line.
    pub fn read(path: &Path, options: &ReadOptions) -> Result<Self> {
        let (mut header, has_pixels) = header_of(path, options)?;
        astap::drop_stale_cards(&mut header);
        let wcs = wcs::read(&header).context("it holds no WCS")?.context("its WCS can't be used")?;
        let solved = header.count("IMAGEW").and_then(|width| Ok(vec![width, header.count("IMAGEH")?]));
        let axes = header.image_axes().ok().filter(|axes| axes.len() >= 2).or(solved.ok());
        let axes = axes.or_else(|| astap::solved_axes(&header));
        let shape = axes.and_then(|axes| checked_shape(axes[0], axes[1]).ok());
        let image = match astap::has_made(&header) {
            true if astap::is_of_a_picture(&header) && !has_pixels => SolvedImage::Picture,
            true => SolvedImage::Converted,
            false => SolvedImage::Stored,
        };
        let is_own = !has_pixels && header.text("ORIGIN") == Some(OWN_ORIGIN);
        let options = if is_own { &ReadOptions::default() } else { options };
        Ok(Self { wcs, shape, timing: timing::exposure_timing(&header, options, 1), image, is_own })
    }
}

/// The header, and whether an image follows it.
fn header_of(path: &Path, options: &ReadOptions) -> Result<(FitsHeader, bool)> {
    let mut text = Vec::new();
    as_utf8(open_regular(path)?).take(MAX_HEADER_BYTES).read_to_end(&mut text)?;
    let is_gzipped = text.starts_with(GZIP_SIGNATURE);
    let is_line_end = |byte: &u8| b"\r\n".contains(byte);
    if !is_gzipped && text.iter().take(82).any(is_line_end) {
        return Ok((FitsHeader::of_lines(text.split(is_line_end).filter(|line| !line.is_empty())), false));
    }
    let mut stream = FitsStream::new(File::open(path)?, fs::metadata(path)?.len(), is_gzipped);
    match find_image(&mut stream, options.hdu.as_ref()) {
        Ok((mut header, primary)) => {
            header.inherit(primary.unwrap_or_default());
            Ok((header, stream.max_bytes_left() > 0))
        }
        Err(cause) if is_gzipped => Err(cause),
        Err(_) => Ok((FitsHeader::of_lines(text.chunks(80)), false)),
    }
}

/// The RMS residual per axis, in arcseconds, of the stars that astrometry.net matched in a .corr file.
pub fn match_residual_rms(path: &Path) -> Result<f64> {
    let file = fs::read(path)?;
    let mut rest = &file[..];
    FitsHeader::read(&mut rest, "SIMPLE")?;
    let table = FitsHeader::read(&mut rest, "XTENSION")?.context("it holds no table")?;
    let has_column = |(number, name): (u8, &str)| {
        table.text(&format!("TTYPE{number}")) == Some(name)
            && matches!(table.text(&format!("TFORM{number}")), Some("D" | "1D"))
    };
    let (width, rows) = (table.count("NAXIS1")? as usize, table.count("NAXIS2")? as usize);
    ensure!(
        (1..).zip(MATCH_COLUMNS).all(has_column) && width >= 8 * MATCH_COLUMNS.len(),
        "its columns are unknown"
    );
    let square = |row: &[u8]| {
        let angle = |column: usize| f64::from_be_bytes(row.as_chunks().0[column]);
        sepp(&toward([2, 3].map(angle)), &toward([6, 7].map(angle))).powi(2)
    };
    let squares: f64 = rest.chunks_exact(width).take(rows).map(square).sum();
    let scatter = DR2AS * (squares / (2.0 * rows as f64)).sqrt();
    ensure!(scatter.is_finite() && rest.len() / width >= rows, "it is empty or damaged");
    Ok(scatter)
}

/// What a header with a WCS says, its times aside. Its cards are lines, or else 80 characters each.
pub fn wcs_in_text(text: &str) -> Result<FrameMetadata> {
    let mut header =
        FitsHeader::of_lines(text.lines().flat_map(|line| line.trim_start().as_bytes().chunks(80)));
    astap::drop_stale_cards(&mut header);
    ensure!(wcs::has_wcs(&header), "the header has no WCS: it needs CTYPE, CRVAL, and CD, PC or CDELT cards");
    let (wcs, cards) = (wcs::of_frame(&header), copied_cards::for_copy(&header, false));
    Ok(FrameMetadata { has_wcs: true, wcs, cards, ..FrameMetadata::default() })
}
