//! PNG: grey or colour in, 8-bit grey out.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::codecs::png::{CompressionType, FilterType, PngDecoder, PngEncoder};
use image::{ExtendedColorType, ImageDecoder, ImageEncoder, Limits};

use super::raster::{Number, Raster};
use super::{Frame, MAX_DEFLATE_RATIO, Metadata, Reader, checked_shape, ensure_room};
use crate::buffer::Pool;
use crate::frame::Shape;

/// What the decoder may allocate for itself: rows, text and colour profiles.
const MAX_DECODER_BYTES: u64 = 64 << 20;

pub(super) struct PngReader {
    raster: Raster,
    /// Decoding uses it up.
    decoder: Option<PngDecoder<BufReader<File>>>,
}

impl PngReader {
    pub fn open(file: File, length: u64) -> Result<Self> {
        let mut limits = Limits::default();
        limits.max_alloc = Some(MAX_DECODER_BYTES);
        let decoder = PngDecoder::with_limits(BufReader::new(file), limits).context("bad PNG header")?;
        ensure!(!decoder.is_apng()?, "animated PNG is not supported; export its frames");
        let (width, height) = decoder.dimensions();
        let shape = checked_shape(width.into(), height.into())?;
        // The narrowest pixels are one bit each.
        ensure_room(shape, shape.pixels() as u64 / 8, length.saturating_mul(MAX_DEFLATE_RATIO))?;
        let colour = decoder.color_type();
        let number =
            if colour.bytes_per_pixel() == colour.channel_count() { Number::U8 } else { Number::U16 };
        let raster = Raster { shape, number, channels: colour.channel_count().into(), planar: false };
        Ok(Self { raster, decoder: Some(decoder) })
    }
}

impl Reader for PngReader {
    fn format(&self) -> &'static str {
        "PNG"
    }

    fn frames(&self) -> u64 {
        1
    }

    fn next_frame(&mut self, pool: &Pool) -> Option<Frame> {
        let decoder = self.decoder.take()?;
        let image = self.raster.load(pool, |bytes| decoder.read_image(bytes).context("bad PNG pixels"));
        Some(Frame { metadata: Metadata::default(), image })
    }
}

/// Writes one grey per pixel, with row 0 at the top.
pub fn write_grey(path: &Path, shape: Shape, greys: &[u8]) -> Result<()> {
    ensure!(greys.len() == shape.pixels(), "{} pixels don't make a {shape} image", greys.len());
    let mut file = BufWriter::new(File::create(path)?);
    // Noise hardly compresses, whatever the effort.
    let encoder = PngEncoder::new_with_quality(&mut file, CompressionType::Fast, FilterType::Sub);
    encoder.write_image(greys, shape.width.try_into()?, shape.height.try_into()?, ExtendedColorType::L8)?;
    Ok(file.flush()?)
}
