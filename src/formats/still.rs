//! A single picture that the `image` crate decodes.

use anyhow::{Context, Result};
use image::ImageDecoder;

use super::raster::{NumberType, RasterLayout};
use super::{DecodedFrame, FrameMetadata, FrameReader, checked_shape, ensure_room};
use crate::core::buffer::BufferPool;

pub(super) struct StillReader<D> {
    format: &'static str,
    raster: RasterLayout,
    /// Decoding uses it up.
    decoder: Option<D>,
}

impl<D: ImageDecoder> StillReader<D> {
    /// For a file whose length allows at most `most_pixels`.
    pub fn new(format: &'static str, decoder: D, most_pixels: u64) -> Result<Self> {
        let (width, height) = decoder.dimensions();
        let shape = checked_shape(width.into(), height.into())?;
        ensure_room(shape, shape.pixels() as u64, most_pixels)?;
        let colour = decoder.color_type();
        let number =
            if colour.bytes_per_pixel() == colour.channel_count() { NumberType::U8 } else { NumberType::U16 };
        let raster = RasterLayout { shape, number, channels: colour.channel_count().into(), planar: false };
        Ok(Self { format, raster, decoder: Some(decoder) })
    }
}

impl<D: ImageDecoder> FrameReader for StillReader<D> {
    fn format(&self) -> &'static str {
        self.format
    }

    fn frames(&self) -> Option<u64> {
        Some(1)
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let decoder = self.decoder.take()?;
        let decode = |bytes: &mut [u8]| {
            decoder.read_image(bytes).with_context(|| format!("bad {} pixels", self.format))
        };
        Some(DecodedFrame { metadata: FrameMetadata::default(), image: self.raster.load(pool, decode) })
    }
}
