//! Pages that are stored in tiles.
//!
//! The `tiff` crate (0.11) reads tiles row by row, and fails on sound files: at the last codes of an LZW
//! tile, and at the bottom of planar colour. It reads strips well, and a tile is stored exactly as a
//! strip is. So each tile is handed to it as a small TIFF file of one strip.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, ensure};
use tiff::decoder::{Decoder, Limits};
use tiff::tags::{ByteOrder, Tag};

use super::FileDecoder;
use crate::buffer::zeroed;
use crate::formats::checked_shape;
use crate::formats::raster::Raster;

const JPEG: u32 = 7;

/// The tiles of one page.
pub struct Tiles {
    page: Raster,
    /// One whole tile, of one plane if the page is planar. Those at the edges overhang the page.
    tile: Raster,
    /// Each tile's offset and length in the file: plane by plane, then row by row.
    extents: Vec<(u64, u64)>,
    /// What precedes a tile's bytes in a file of its own.
    header: Vec<u8>,
}

impl Tiles {
    pub fn of(decoder: &mut FileDecoder, page: Raster) -> Result<Self> {
        let (width, height) = decoder.chunk_dimensions();
        let shape = checked_shape(width.into(), height.into()).context("bad TIFF tiles")?;
        let tile = Raster { shape, channels: if page.planar { 1 } else { page.channels }, ..page };
        let offsets = decoder.get_tag_u64_vec(Tag::TileOffsets)?;
        let extents = offsets.into_iter().zip(decoder.get_tag_u64_vec(Tag::TileByteCounts)?).collect();
        Ok(Self { page, tile, extents, header: one_strip_header(decoder, tile)? })
    }

    /// The size of all the tiles once decoded, overhang included.
    pub fn bytes(&self) -> u64 {
        (self.tile.bytes() as u64).saturating_mul(self.extents.len() as u64)
    }

    /// Fills `pixels` with the page.
    pub fn read(&self, decoder: &mut FileDecoder, pixels: &mut [u8]) -> Result<()> {
        let pixel_bytes = self.tile.bytes() / self.tile.shape.pixels();
        let (page_row, tile_row) = (self.page.shape.width * pixel_bytes, self.tile.shape.width * pixel_bytes);
        let planes = pixels.chunks_mut(page_row * self.page.shape.height);
        let mut extents = self.extents.iter();
        let mut tile = zeroed(self.tile.bytes())?;
        for band in planes.flat_map(|plane| plane.chunks_mut(page_row * self.tile.shape.height)) {
            for left in (0..page_row).step_by(tile_row) {
                self.decode(decoder, *extents.next().context("a tile is missing")?, &mut tile)?;
                let width = tile_row.min(page_row - left);
                for (row, stored) in band.chunks_mut(page_row).zip(tile.chunks(tile_row)) {
                    row[left..][..width].copy_from_slice(&stored[..width]);
                }
            }
        }
        Ok(())
    }

    fn decode(&self, decoder: &mut FileDecoder, (offset, length): (u64, u64), tile: &mut [u8]) -> Result<()> {
        let mut file = self.header.clone();
        decoder.goto_offset_u64(offset)?;
        decoder.inner().take(length).read_to_end(&mut file)?;
        Ok(Decoder::new(Cursor::new(file))?.with_limits(Limits::unlimited()).read_image_bytes(tile)?)
    }
}

/// The start of a TIFF file whose only strip is `tile`, and fills the rest of the file.
fn one_strip_header(decoder: &mut FileDecoder, tile: Raster) -> Result<Vec<u8>> {
    const TAGS: usize = 10;
    const LENGTH: u32 = 8 + 2 + 12 * TAGS as u32 + 4;
    // Each of these is 1 by default, and the same for every channel.
    let mut of_page = |tag| -> Result<(Tag, u32)> {
        Ok((tag, decoder.find_tag_unsigned_vec(tag)?.and_then(|values| values.first().copied()).unwrap_or(1)))
    };
    let compression = of_page(Tag::Compression)?;
    ensure!(compression.1 != JPEG, "TIFF with JPEG tiles is not supported");
    // The channels are taken as they are, so all that matters is whether 0 is white (0) or black (1).
    let polarity = of_page(Tag::PhotometricInterpretation)?.1.min(1);
    let tags: [(Tag, u32); TAGS] = [
        (Tag::ImageWidth, tile.shape.width as u32),
        (Tag::ImageLength, tile.shape.height as u32),
        of_page(Tag::BitsPerSample)?,
        compression,
        (Tag::PhotometricInterpretation, polarity),
        (Tag::StripOffsets, LENGTH),
        (Tag::SamplesPerPixel, tile.channels as u32),
        (Tag::StripByteCounts, u32::MAX),
        of_page(Tag::Predictor)?,
        of_page(Tag::SampleFormat)?,
    ];
    Ok(directory(decoder.byte_order(), &tags))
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
