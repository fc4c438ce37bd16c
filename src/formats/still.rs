//! PNG and JPEG: single pictures, grey or colour, that the `image` crate decodes.

use std::fs::File;
use std::io::{BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use image::codecs::jpeg::JpegDecoder;
use image::codecs::png::PngDecoder;
use image::{ImageDecoder, Limits};

use super::raster::{NumberType, RasterLayout};
use super::reader::{
    DecodedFrame, FrameMetadata, FrameReader, MAX_DEFLATE_RATIO, checked_shape, ensure_file_holds,
};
use crate::core::buffer::BufferPool;

/// What the PNG decoder may allocate for itself: rows, text and colour profiles.
const MAX_PNG_DECODER_BYTES: u64 = 64 << 20;
/// The JPEG decoder holds the whole file in memory.
const MAX_JPEG_BYTES: u64 = 1 << 30;
/// In a JPEG file, every block of 8x8 pixels takes at least one bit.
const MAX_JPEG_PIXELS_PER_BYTE: u64 = 512;
/// The last chunk of every PNG file, with its checksum.
const PNG_END: [u8; 8] = *b"IEND\xae\x42\x60\x82";

pub(super) fn open_png(file: File, length: u64) -> Result<impl FrameReader> {
    let mut end = [0; PNG_END.len()];
    let has_end = file.read_exact_at(&mut end, length.saturating_sub(8)).is_ok() && end == PNG_END;
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_PNG_DECODER_BYTES);
    let decoder = PngDecoder::with_limits(BufReader::new(file), limits).context("bad PNG header")?;
    ensure!(!decoder.is_apng()?, "animated PNG is not supported; export its frames");
    // The narrowest pixels are one bit each.
    StillReader::new("PNG", decoder, length.saturating_mul(8 * MAX_DEFLATE_RATIO), has_end)
}

pub(super) fn open_jpeg(mut file: File, length: u64) -> Result<impl FrameReader> {
    ensure!(length <= MAX_JPEG_BYTES, "a JPEG file may have at most {MAX_JPEG_BYTES} bytes");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    // The decoder would fill in what is missing with grey.
    ensure!(is_complete_jpeg(&bytes), "truncated: the JPEG file has no end mark");
    let decoder = JpegDecoder::new(Cursor::new(bytes)).context("bad JPEG header")?;
    StillReader::new("JPEG", decoder, length * MAX_JPEG_PIXELS_PER_BYTE, true)
}

/// Whether the markers lead to the picture's end. A thumbnail's end lies within a segment, and is skipped.
fn is_complete_jpeg(mut bytes: &[u8]) -> bool {
    loop {
        bytes = match bytes {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            // Every marker but the restarts and the picture's start opens a segment with its length.
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                bytes.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
        };
    }
}

struct StillReader<D> {
    format: &'static str,
    raster: RasterLayout,
    /// Whether the file is known to have its end mark.
    has_end: bool,
    /// Decoding uses it up.
    decoder: Option<D>,
}

impl<D: ImageDecoder> StillReader<D> {
    /// For a file whose length allows at most `max_pixels`.
    fn new(format: &'static str, decoder: D, max_pixels: u64, has_end: bool) -> Result<Self> {
        let (width, height) = decoder.dimensions();
        let shape = checked_shape(width.into(), height.into())?;
        ensure_file_holds(shape, shape.pixels() as u64, max_pixels)?;
        let colour = decoder.color_type();
        let number =
            if colour.bytes_per_pixel() == colour.channel_count() { NumberType::U8 } else { NumberType::U16 };
        let raster = RasterLayout { shape, number, channels: colour.channel_count().into(), planar: false };
        Ok(Self { format, raster, has_end, decoder: Some(decoder) })
    }
}

impl<D: ImageDecoder> FrameReader for StillReader<D> {
    fn format(&self) -> &'static str {
        self.format
    }

    fn frames(&self) -> Option<u64> {
        Some(1)
    }

    fn whole_frames(&mut self) -> Option<u64> {
        self.has_end.then_some(1)
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let decoder = self.decoder.take()?;
        let decode = |bytes: &mut [u8]| {
            decoder.read_image(bytes).with_context(|| format!("bad {} pixels", self.format))
        };
        Some(DecodedFrame { metadata: FrameMetadata::default(), image: self.raster.load(pool, decode) })
    }
}
