//! A solution in a file of its own: a solved frame, or the bare header that a solver leaves.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::core::frame::Shape;
use crate::core::wcs::Wcs;
use crate::formats::fits::header::FitsHeader;
use crate::formats::fits::stream::FitsStream;
use crate::formats::fits::{hdu, timing};
use crate::formats::time::ExposureTiming;
use crate::formats::{ReadOptions, checked_shape};

/// Far more than a bare header takes.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// What a file says of the frame that was solved.
pub struct SolutionFile {
    /// The solution.
    pub wcs: Wcs,
    /// The frame's size, if it is stated.
    pub shape: Option<Shape>,
    /// When it was taken.
    pub timing: ExposureTiming,
}

impl SolutionFile {
    /// Reads a FITS file with an image or without, or text with a card on each line.
    pub fn read(path: &Path, options: &ReadOptions) -> Result<Self> {
        let header = header_of(path, options)?;
        let wcs = super::read(&header).context("it holds no WCS")?.context("its WCS can't be used")?;
        let solved = header.count("IMAGEW").and_then(|width| Ok(vec![width, header.count("IMAGEH")?]));
        let axes = header.image_axes().ok().filter(|axes| axes.len() >= 2).or(solved.ok());
        let shape = axes.and_then(|axes| checked_shape(axes[0], axes[1]).ok());
        Ok(Self { wcs, shape, timing: timing::of(&header, options) })
    }
}

fn header_of(path: &Path, options: &ReadOptions) -> Result<FitsHeader> {
    let status = fs::metadata(path)?;
    ensure!(status.is_file(), "not a regular file");
    let mut start = Vec::new();
    File::open(path)?.take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    let is_gzipped = start.starts_with(&[0x1f, 0x8b]);
    if !is_gzipped && start.iter().take(82).any(|&byte| byte == b'\n') {
        return Ok(FitsHeader::of_lines(start.split(|&byte| byte == b'\n')));
    }
    let open = if is_gzipped { FitsStream::gzipped } else { FitsStream::plain };
    match hdu::find_image(&mut open(File::open(path)?, status.len()), options.hdu.as_ref()) {
        Ok((mut header, primary)) => {
            header.inherit(primary.unwrap_or_default());
            Ok(header)
        }
        Err(cause) if is_gzipped => Err(cause),
        Err(_) => Ok(FitsHeader::of_lines(start.chunks(80))),
    }
}
