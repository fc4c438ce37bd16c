//! Tile-compressed images (section 10 of the FITS standard), restored to their plain data array.
//!
//! The decoders are our own: CFITSIO's for HCOMPRESS and PLIO trust the lengths in a damaged file.

mod bits;
mod codec;
mod decoder;
mod hcompress;
mod table;

use anyhow::{Context, Result, ensure};

use self::decoder::TileDecoder;
use self::table::BinaryTable;
use super::hdu::FitsStream;
use super::header::{BLOCK, FitsHeader};
use super::pixels::PixelStorage;
use crate::core::buffer::zeroed;
use crate::core::frame::MAX_PIXELS;

/// A flat tile of any size takes a few bytes, but no image with stars or noise comes near this.
const MAX_PIXELS_PER_BYTE: u64 = 4096;

/// A compressed image, decoded one slab at a time: the planes that one layer of tiles spans.
pub struct TiledImage {
    decoder: TileDecoder,
    /// Columns, rows and planes. Higher axes only repeat this.
    image: [usize; 3],
    tile: [usize; 3],
    sample_bytes: usize,
    /// How many more pixels the file's length could hold.
    pixel_budget: u64,
    next_tile: usize,
    next_plane: usize,
    slab: Vec<u8>,
    /// How much of `slab` has been handed out.
    delivered: usize,
}

impl TiledImage {
    /// Reads the table that follows `header`, for an image of at least two `axes`, none of them 0.
    pub fn open(
        header: &FitsHeader,
        axes: &[u64],
        storage: &PixelStorage,
        stream: &mut FitsStream,
    ) -> Result<Self> {
        let lengths = tile_lengths(header, axes)?;
        ensure!(lengths.iter().skip(3).all(|&length| length == 1), "tiles of four axes are not supported");
        let pixel_budget =
            stream.max_bytes_left().saturating_add(BLOCK as u64).saturating_mul(MAX_PIXELS_PER_BYTE);
        let table = BinaryTable::read(header, stream).context("bad table of tiles")?;
        let counts = axes.iter().zip(&lengths).map(|(axis, &length)| axis.div_ceil(length));
        let (needed, rows) = (counts.fold(1, u64::saturating_mul), table.row_count());
        ensure!(needed == rows as u64, "the image needs {needed} tiles, and the file has {rows}");
        let first_three =
            |all: &[u64]| [0, 1, 2].map(|axis| all.get(axis).map_or(1, |&length| length as usize));
        Ok(Self {
            decoder: TileDecoder::new(header, table, storage.bits, storage.blank)?,
            image: first_three(axes),
            tile: first_three(&lengths),
            sample_bytes: storage.sample_bytes(),
            pixel_budget,
            next_tile: 0,
            next_plane: 0,
            slab: Vec::new(),
            delivered: 0,
        })
    }

    /// The bytes of the next plane, as an uncompressed file would hold them.
    pub fn next_plane(&mut self, stream: &mut FitsStream) -> Result<&[u8]> {
        if self.delivered == self.slab.len() {
            self.decode_slab(stream)?;
        }
        let start = self.delivered;
        self.delivered += self.image[0] * self.image[1] * self.sample_bytes;
        Ok(&self.slab[start..self.delivered])
    }

    fn decode_slab(&mut self, stream: &mut FitsStream) -> Result<()> {
        let ([width, height, depth], [tile_width, tile_height, tile_depth]) = (self.image, self.tile);
        let planes = tile_depth.min(depth - self.next_plane);
        self.allocate_slab((width * height).saturating_mul(planes))?;
        let mut samples = zeroed(tile_width * tile_height * planes)?;
        for top in (0..height).step_by(tile_height) {
            for left in (0..width).step_by(tile_width) {
                let (columns, rows) = (tile_width.min(width - left), tile_height.min(height - top));
                let samples = &mut samples[..columns * rows * planes];
                let tile = self.next_tile;
                self.decoder
                    .decode(tile, stream, samples)
                    .with_context(|| format!("bad tile {}", tile + 1))?;
                for (index, line) in samples.chunks(columns).enumerate() {
                    self.store((index / rows * height + top + index % rows) * width + left, line);
                }
                self.next_tile += 1;
            }
        }
        self.next_plane = (self.next_plane + planes) % depth;
        Ok(())
    }

    fn allocate_slab(&mut self, pixels: usize) -> Result<()> {
        ensure!(pixels <= MAX_PIXELS, "a layer of tiles has {pixels} pixels, and the limit is {MAX_PIXELS}");
        self.pixel_budget = self.pixel_budget.checked_sub(pixels as u64).with_context(|| {
            format!("the header claims over {MAX_PIXELS_PER_BYTE} pixels for each byte of the file")
        })?;
        if self.slab.len() != pixels * self.sample_bytes {
            self.slab = zeroed(pixels * self.sample_bytes)?;
        }
        self.delivered = 0;
        Ok(())
    }

    /// Writes `samples` into the slab from the pixel `start` on.
    fn store(&mut self, start: usize, samples: &[i64]) {
        fn each<const N: usize>(targets: &mut [u8], samples: &[i64]) {
            for (target, sample) in targets.as_chunks_mut::<N>().0.iter_mut().zip(samples) {
                target.copy_from_slice(&sample.to_be_bytes()[8 - N..]);
            }
        }
        let targets = &mut self.slab[start * self.sample_bytes..];
        match self.sample_bytes {
            1 => each::<1>(targets, samples),
            2 => each::<2>(targets, samples),
            4 => each::<4>(targets, samples),
            _ => each::<8>(targets, samples),
        }
    }
}

/// A tile's length along each axis. By default a tile is one row.
fn tile_lengths(header: &FitsHeader, axes: &[u64]) -> Result<Vec<u64>> {
    let length = |(number, &axis): (usize, &u64)| {
        let keyword = format!("ZTILE{number}");
        let default = if number == 1 { axis } else { 1 };
        let length = if header.card(&keyword).is_some() { header.count(&keyword)? } else { default };
        ensure!(length > 0, "{keyword} is 0");
        Ok(length.min(axis))
    };
    (1..).zip(axes).map(length).collect()
}
