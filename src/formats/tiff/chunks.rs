//! Reads a page one strip or tile at a time, where the `tiff` crate (0.11) can't read it whole.
//!
//! The crate fails on sound tiles (at the last codes of LZW, and at the bottom of planar colour), refuses
//! packed samples, and inverts pages in which 0 is white. It reads plain strips well, and every chunk is
//! stored exactly as a strip is. So each is handed to it as a small TIFF file of one strip.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, ensure};
use tiff::decoder::{ChunkType, Decoder, Limits};
use tiff::tags::{ByteOrder, Tag};

use super::{FileDecoder, TiffPage, setting};
use crate::core::buffer::zeroed;
use crate::formats::checked_shape;
use crate::formats::raster::RasterLayout;

/// The compressions that take bytes as they come: none, LZW, Deflate twice, PackBits and Zstandard.
const BYTE_COMPRESSIONS: [u32; 6] = [1, 5, 8, 32946, 32773, 50000];

/// The strips or tiles of one page.
pub struct TiffChunks {
    page: TiffPage,
    /// One whole chunk, of one plane if the page is planar. Those at the edges overhang the page.
    chunk: RasterLayout,
    /// Each chunk's offset and length in the file: plane by plane, then row by row.
    extents: Vec<(u64, u64)>,
    compression: u32,
    predictor: u32,
    sample_format: u32,
}

impl TiffChunks {
    /// The chunks of the current directory, taken to lie `displacement` bytes further on.
    pub fn of(decoder: &mut FileDecoder, page: TiffPage, displacement: u64) -> Result<Self> {
        let (width, height) = decoder.chunk_dimensions();
        let (offsets, lengths, height) = match decoder.get_chunk_type() {
            ChunkType::Tile => (Tag::TileOffsets, Tag::TileByteCounts, height),
            ChunkType::Strip => {
                (Tag::StripOffsets, Tag::StripByteCounts, height.min(page.raster.shape.height as u32))
            }
        };
        let shape = checked_shape(width.into(), height.into()).context("bad TIFF tiles")?;
        let channels = if page.raster.planar { 1 } else { page.raster.channels };
        let offsets =
            decoder.get_tag_u64_vec(offsets)?.into_iter().map(|offset| offset.saturating_add(displacement));
        let extents = offsets.zip(decoder.get_tag_u64_vec(lengths)?).collect();
        let (compression, predictor) =
            (setting(decoder, Tag::Compression)?, setting(decoder, Tag::Predictor)?);
        ensure!(
            BYTE_COMPRESSIONS.contains(&compression),
            "TIFF compression {compression} is not supported for tiles or packed samples"
        );
        ensure!(
            predictor == 1 || !page.is_packed(),
            "packed TIFF samples with a predictor are not supported"
        );
        let sample_format = setting(decoder, Tag::SampleFormat)?;
        Ok(Self {
            page,
            chunk: RasterLayout { shape, channels, ..page.raster },
            extents,
            compression,
            predictor,
            sample_format,
        })
    }

    /// The size of one chunk before compression.
    pub fn stored_bytes(&self) -> u64 {
        TiffPage { raster: self.chunk, ..self.page }.stored_bytes()
    }

    /// Fills `pixels` with the page.
    pub fn read(&self, decoder: &mut FileDecoder, pixels: &mut [u8]) -> Result<()> {
        let (page, chunk) = (self.page.raster.shape, self.chunk.shape);
        let pixel_bytes = self.chunk.bytes() / chunk.pixels();
        let (page_row, chunk_row) = (page.width * pixel_bytes, chunk.width * pixel_bytes);
        let stored_row = self.stored_bytes() as usize / chunk.height;
        let planes = pixels.chunks_mut(page_row * page.height);
        let mut extents = self.extents.iter();
        let mut stored = zeroed(stored_row * chunk.height)?;
        for band in planes.flat_map(|plane| plane.chunks_mut(page_row * chunk.height)) {
            // The last strip is short, and the rows of a tile below the page are of no use.
            let rows = band.len() / page_row;
            let stored = &mut stored[..stored_row * rows];
            for left in (0..page_row).step_by(chunk_row) {
                self.decode(decoder, *extents.next().context("a chunk is missing")?, rows, stored)?;
                let width = chunk_row.min(page_row - left);
                for (row, stored) in band.chunks_mut(page_row).zip(stored.chunks(stored_row)) {
                    match self.page.is_packed() {
                        true => unpack(stored, self.page.bits.into(), &mut row[left..][..width]),
                        false => row[left..][..width].copy_from_slice(&stored[..width]),
                    }
                }
            }
        }
        Ok(())
    }

    fn decode(
        &self,
        decoder: &mut FileDecoder,
        (offset, length): (u64, u64),
        rows: usize,
        stored: &mut [u8],
    ) -> Result<()> {
        let mut file = self.one_strip_header(decoder.byte_order(), rows, stored.len() / rows);
        decoder.goto_offset_u64(offset)?;
        // No compression doubles a chunk, so a length beyond that is not worth reading.
        decoder.inner().take(length.min(2 * self.stored_bytes() + 1024)).read_to_end(&mut file)?;
        Ok(Decoder::new(Cursor::new(file))?.with_limits(Limits::unlimited()).read_image_bytes(stored)?)
    }

    /// The start of a TIFF file whose only strip fills the rest of it. Packed samples pass as bytes.
    fn one_strip_header(&self, order: ByteOrder, rows: usize, row_bytes: usize) -> Vec<u8> {
        const TAGS: usize = 10;
        const LENGTH: u32 = 8 + 2 + 12 * TAGS as u32 + 4;
        const BLACK_IS_ZERO: u32 = 1;
        let (width, bits, channels) = match self.page.is_packed() {
            true => (row_bytes, 8, 1),
            false => (self.chunk.shape.width, self.page.bits, self.chunk.channels),
        };
        let tags: [(Tag, u32); TAGS] = [
            (Tag::ImageWidth, width as u32),
            (Tag::ImageLength, rows as u32),
            (Tag::BitsPerSample, bits.into()),
            (Tag::Compression, self.compression),
            (Tag::PhotometricInterpretation, BLACK_IS_ZERO),
            (Tag::StripOffsets, LENGTH),
            (Tag::SamplesPerPixel, channels as u32),
            (Tag::StripByteCounts, u32::MAX),
            (Tag::Predictor, self.predictor),
            (Tag::SampleFormat, self.sample_format),
        ];
        directory(order, &tags)
    }
}

/// Widens a row of samples of under 16 `bits`, packed from the highest bit on, to one or two bytes each.
fn unpack(packed: &[u8], bits: usize, row: &mut [u8]) {
    let samples = (0..).step_by(bits).map(|start: usize| {
        let byte = |index| packed.get(start / 8 + index).copied().unwrap_or(0);
        (u32::from_be_bytes([byte(0), byte(1), byte(2), 0]) << (start % 8) >> (32 - bits)) as u16
    });
    if bits < 8 {
        row.iter_mut().zip(samples).for_each(|(place, sample)| *place = sample as u8);
    } else {
        row.as_chunks_mut()
            .0
            .iter_mut()
            .zip(samples)
            .for_each(|(place, sample)| *place = sample.to_ne_bytes());
    }
}

/// A TIFF signature and one directory.
fn directory(order: ByteOrder, tags: &[(Tag, u32)]) -> Vec<u8> {
    const LONG: u16 = 4;
    let big = order == ByteOrder::BigEndian;
    let short = if big { u16::to_be_bytes } else { u16::to_le_bytes };
    let long = if big { u32::to_be_bytes } else { u32::to_le_bytes };
    let mut bytes = if big { b"MM\0*\0\0\0\x08" } else { b"II*\0\x08\0\0\0" }.to_vec();
    bytes.extend(short(tags.len() as u16));
    for &(tag, value) in tags {
        bytes.extend([short(tag.to_u16()), short(LONG)].as_flattened());
        bytes.extend([long(1), long(value)].as_flattened());
    }
    bytes.extend(long(0));
    bytes
}
