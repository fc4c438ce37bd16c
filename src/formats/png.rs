//! PNG: grey or colour in, 8-bit grey out.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::codecs::png::{CompressionType, FilterType, PngDecoder, PngEncoder};
use image::{ExtendedColorType, ImageEncoder, Limits};

use super::still::StillReader;
use super::{FrameReader, MAX_DEFLATE_RATIO};
use crate::core::frame::Shape;

/// What the decoder may allocate for itself: rows, text and colour profiles.
const MAX_DECODER_BYTES: u64 = 64 << 20;

pub(super) fn open(file: File, length: u64) -> Result<impl FrameReader> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODER_BYTES);
    let decoder = PngDecoder::with_limits(BufReader::new(file), limits).context("bad PNG header")?;
    ensure!(!decoder.is_apng()?, "animated PNG is not supported; export its frames");
    // The narrowest pixels are one bit each.
    StillReader::new("PNG", decoder, length.saturating_mul(8 * MAX_DEFLATE_RATIO))
}

/// Writes one grey per pixel, with row 0 at the top.
pub fn write_grey(path: &Path, shape: Shape, greys: &[u8]) -> Result<()> {
    encode_grey(BufWriter::new(File::create(path)?), shape, greys)
}

/// The same, to any writer.
pub fn encode_grey(mut file: impl Write, shape: Shape, greys: &[u8]) -> Result<()> {
    ensure!(greys.len() == shape.pixels(), "{} pixels don't make a {shape} image", greys.len());
    // Noise hardly compresses, whatever the effort.
    let encoder = PngEncoder::new_with_quality(&mut file, CompressionType::Fast, FilterType::Sub);
    encoder.write_image(greys, shape.width.try_into()?, shape.height.try_into()?, ExtendedColorType::L8)?;
    Ok(file.flush()?)
}
