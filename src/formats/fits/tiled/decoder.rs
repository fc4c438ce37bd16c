//! From one row of the table to the samples that an uncompressed file would hold.
//!
//! Floats are usually quantised: scaled to integers, perhaps with a known random offset on each.

use std::iter;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};

use super::codec::TileCodec;
use super::table::{BinaryTable, BinaryTableColumn, float};
use crate::formats::fits::hdu::FitsStream;
use crate::formats::fits::header::FitsHeader;

/// No tile needs more than 16 bytes for a pixel and this many for itself.
const MAX_TILE_OVERHEAD: u64 = 1024;

/// A number that the table gives for each tile, or else the header for all.
struct TileParameter {
    column: Option<BinaryTableColumn>,
    card: Option<f64>,
}

impl TileParameter {
    fn named(name: &str, header: &FitsHeader, table: &BinaryTable) -> Self {
        Self { column: table.column(name), card: header.number(name) }
    }

    fn at(&self, tile: usize, table: &BinaryTable) -> Result<Option<f64>> {
        self.column.map_or(Ok(self.card), |column| table.number(tile, column).map(Some))
    }
}

/// Reads, decompresses and dequantises single tiles.
pub struct TileDecoder {
    table: BinaryTable,
    codec: TileCodec,
    dither: Dither,
    scale: TileParameter,
    zero: TileParameter,
    blank: TileParameter,
    /// The image's `BITPIX`.
    bits: i64,
    /// The image's `BLANK`.
    image_blank: Option<i64>,
    /// What the codec's integers exceed the image's by.
    bias: i64,
    compressed: Vec<u8>,
}

impl TileDecoder {
    /// For an image with samples of `bits` that marks missing ones with `image_blank`.
    pub fn new(header: &FitsHeader, table: BinaryTable, bits: i64, image_blank: Option<i64>) -> Result<Self> {
        let codec = TileCodec::of(header)?;
        // PLIO has no negative numbers, so unsigned counts are stored without their offset.
        let is_unsigned = bits == 16 && header.number("BZERO") == Some(32768.0);
        Ok(Self {
            codec,
            dither: Dither::of(header)?,
            scale: TileParameter::named("ZSCALE", header, &table),
            zero: TileParameter::named("ZZERO", header, &table),
            blank: TileParameter::named("ZBLANK", header, &table),
            table,
            bits,
            image_blank,
            bias: if codec == TileCodec::Plio && is_unsigned { 32768 } else { 0 },
            compressed: Vec::new(),
        })
    }

    /// Fills `samples` with the integers of a tile, or with the bits of its floats.
    pub fn decode(&mut self, tile: usize, stream: &mut FitsStream, samples: &mut [i64]) -> Result<()> {
        let (codec, is_lossless) = self.load(tile, stream, samples.len())?;
        let width = codec.decode(&self.compressed, samples)?;
        let scale = self.scale.at(tile, &self.table)?.filter(|&scale| scale != 0.0 && !is_lossless);
        let zero = self.zero.at(tile, &self.table)?.unwrap_or(0.0);
        let blank = self.blank.at(tile, &self.table)?.map(|blank| blank as i64).or(self.image_blank);
        match scale {
            _ if self.bits > 0 => {
                ensure!(scale.is_none_or(|scale| (scale, zero) == (1.0, 0.0)), "integers with a ZSCALE");
                self.finish_integers(samples, blank)?;
            }
            Some(scale) => {
                let mut dequantise = self.dither.dequantiser(tile, scale, zero);
                for sample in samples {
                    let value = dequantise(*sample);
                    *sample = self.float_bits(if Some(*sample) == blank { f64::NAN } else { value });
                }
            }
            None => {
                for sample in samples {
                    *sample = self.float_bits(float(*sample, width)?);
                }
            }
        }
        Ok(())
    }

    /// Reads a tile's bytes. One that could not be quantised is in a column of its own, and lossless.
    fn load(&mut self, tile: usize, stream: &mut FitsStream, pixels: usize) -> Result<(TileCodec, bool)> {
        for (name, codec, is_lossless) in [
            ("COMPRESSED_DATA", self.codec, false),
            ("GZIP_COMPRESSED_DATA", TileCodec::Gzip, true),
            ("UNCOMPRESSED_DATA", TileCodec::Verbatim, true),
        ] {
            let Some(column) = self.table.column(name) else { continue };
            let (position, length) = self.table.extent(tile, column)?;
            if length > 0 {
                ensure!(length <= 16 * pixels as u64 + MAX_TILE_OVERHEAD, "it claims {length} bytes");
                stream.go_to(position)?;
                stream.read_into(length, &mut self.compressed)?;
                return Ok((codec, is_lossless));
            }
        }
        bail!("it is empty")
    }

    fn finish_integers(&self, samples: &mut [i64], blank: Option<i64>) -> Result<()> {
        let high = if self.bits == 8 { 255 } else { i64::MAX >> (64 - self.bits) };
        let low = if self.bits == 8 { 0 } else { -high - 1 };
        for sample in samples {
            *sample = match *sample - self.bias {
                value if Some(value) == blank => self.image_blank.context("a ZBLANK column needs BLANK")?,
                // Lossy compression can overshoot.
                value => value.clamp(low, high),
            };
        }
        Ok(())
    }

    fn float_bits(&self, value: f64) -> i64 {
        if self.bits == -32 { (value as f32).to_bits().into() } else { value.to_bits() as i64 }
    }
}

const RANDOM_COUNT: usize = 10_000;
/// With `SUBTRACTIVE_DITHER_2`, this stands for exactly 0.
const EXACT_ZERO: i64 = -2_147_483_646;

/// The standard's table of random numbers, from Park and Miller's generator.
static RANDOM: LazyLock<Vec<f32>> = LazyLock::new(|| {
    const MODULUS: u64 = (1 << 31) - 1;
    let states = iter::successors(Some(1), |state| Some(state * 16_807 % MODULUS));
    states.skip(1).take(RANDOM_COUNT).map(|state| (state as f64 / MODULUS as f64) as f32).collect()
});

/// The offsets that were added before rounding.
#[derive(Clone, Copy)]
struct Dither {
    /// Where the first tile enters the table; `None` for no offsets.
    seed: Option<usize>,
    keeps_zeros: bool,
}

impl Dither {
    fn of(header: &FitsHeader) -> Result<Self> {
        let seed = header.integer("ZDITHER0").unwrap_or(1).saturating_sub(1).rem_euclid(RANDOM_COUNT as i64);
        let seed = Some(seed as usize);
        Ok(match header.text("ZQUANTIZ") {
            None | Some("NONE" | "NO_DITHER") => Self { seed: None, keeps_zeros: false },
            Some("SUBTRACTIVE_DITHER_1") => Self { seed, keeps_zeros: false },
            Some("SUBTRACTIVE_DITHER_2") => Self { seed, keeps_zeros: true },
            Some(other) => bail!("the quantisation {other} is not supported"),
        })
    }

    /// Gives the floats of a tile. It must be called for every integer, in order.
    fn dequantiser(self, tile: usize, scale: f64, zero: f64) -> impl FnMut(i64) -> f64 {
        let runs = self.seed.into_iter().flat_map(move |seed| seed + tile..);
        let mut offsets = runs.flat_map(|run| &RANDOM[(RANDOM[run % RANDOM_COUNT] * 500.0) as usize..]);
        move |integer| match offsets.next() {
            _ if self.keeps_zeros && integer == EXACT_ZERO => 0.0,
            Some(&offset) => (integer as f64 - f64::from(offset) + 0.5) * scale + zero,
            None => integer as f64 * scale + zero,
        }
    }
}
