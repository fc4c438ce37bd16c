//! The ways in which one tile can be compressed.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::{GzDecoder, ZlibDecoder};

use super::bits::BitReader;
use super::hcompress;
use super::table::integer;
use crate::formats::fits::header::FitsHeader;

/// The compression that `ZCMPTYPE` names, with its parameters.
#[derive(Clone, Copy, PartialEq)]
pub enum TileCodec {
    Verbatim,
    Gzip,
    /// The first bytes of all samples, then the second bytes, and so on, gzipped.
    ShuffledGzip,
    Rice {
        block: usize,
        width: usize,
    },
    Hcompress {
        smooth: bool,
    },
    Plio,
}

impl TileCodec {
    pub fn of(header: &FitsHeader) -> Result<Self> {
        let count = |name, default| parameter(header, name).map_or(default, |number| number as usize);
        Ok(match header.text("ZCMPTYPE").context("the FITS header has no ZCMPTYPE")? {
            "NOCOMPRESS" => Self::Verbatim,
            "GZIP_1" => Self::Gzip,
            "GZIP_2" => Self::ShuffledGzip,
            "RICE_1" | "RICE_ONE" => Self::Rice { block: count("BLOCKSIZE", 32), width: count("BYTEPIX", 4) },
            "HCOMPRESS_1" => Self::Hcompress { smooth: count("SMOOTH", 0) != 0 },
            "PLIO_1" => Self::Plio,
            other => bail!("the tile compression {other} is not supported"),
        })
    }

    /// Fills `values` with integers. If the tile merely packs samples, they may be the bits of floats,
    /// and their width in bytes is returned; otherwise 0.
    pub fn decode(self, bytes: &[u8], values: &mut [i64]) -> Result<usize> {
        match self {
            Self::Verbatim => unpack(bytes, false, values),
            Self::Gzip | Self::ShuffledGzip => {
                unpack(&inflate(bytes, size_of_val(values))?, self == Self::ShuffledGzip, values)
            }
            Self::Rice { block, width } => decode_rice(bytes, block, width, values).map(|()| 0),
            Self::Hcompress { smooth } => hcompress::decode(bytes, smooth, values).map(|()| 0),
            Self::Plio => decode_plio(bytes, values).map(|()| 0),
        }
    }
}

/// The `ZVALn` whose `ZNAMEn` is `name`.
fn parameter(header: &FitsHeader, name: &str) -> Option<f64> {
    let mut names = (1..).map_while(|number| header.text(&format!("ZNAME{number}")));
    let index = names.position(|found| found.eq_ignore_ascii_case(name))?;
    let card = header.card(&format!("ZVAL{}", index + 1))?;
    card.number().or((card.value == "T").then_some(1.0))
}

/// Inflates gzip or zlib data, and stops just beyond `limit` bytes.
fn inflate(bytes: &[u8], limit: usize) -> Result<Vec<u8>> {
    let mut inflated = Vec::new();
    let limit = limit as u64 + 1;
    match bytes {
        [0x1f, 0x8b, ..] => GzDecoder::new(bytes).take(limit).read_to_end(&mut inflated)?,
        _ => ZlibDecoder::new(bytes).take(limit).read_to_end(&mut inflated)?,
    };
    Ok(inflated)
}

/// Writers differ in how wide they make the samples, so only the length tells.
fn unpack(bytes: &[u8], shuffled: bool, values: &mut [i64]) -> Result<usize> {
    let count = values.len();
    let width = bytes.len() / count;
    ensure!(matches!(width, 1 | 2 | 4 | 8) && width * count == bytes.len(), "its size is not the tile's");
    let (sample_step, byte_step) = if shuffled { (1, count) } else { (width, 1) };
    let mut sample = [0; 8];
    for (index, value) in values.iter_mut().enumerate() {
        for (place, byte) in sample[..width].iter_mut().enumerate() {
            *byte = bytes[index * sample_step + place * byte_step];
        }
        *value = integer(&sample[..width]);
    }
    Ok(width)
}

/// Rice coding: differences between neighbours, in blocks that each choose how many low bits are noise.
/// The integers are `width` bytes wide, and were coded `block` at a time.
fn decode_rice(bytes: &[u8], block: usize, width: usize, values: &mut [i64]) -> Result<()> {
    // A block opens with a code: 0 for no change, `verbatim`, or else one more than its noise bits.
    let (code_bits, verbatim, widen): (u32, u32, fn(u32) -> i64) = match width {
        1 => (3, 7, |value| (value as u8).into()),
        2 => (4, 15, |value| (value as i16).into()),
        4 => (5, 26, |value| (value as i32).into()),
        _ => bail!("Rice coding of {width}-byte integers is not supported"),
    };
    ensure!(block > 0, "the Rice block size is 0");
    let value_bits = 8 * width as u32;
    let mut bits = BitReader::new(bytes);
    let mut last = bits.take(value_bits)?;
    for block in values.chunks_mut(block) {
        let code = bits.take(code_bits)?;
        ensure!(code <= verbatim, "bad Rice code");
        for value in block {
            let folded = match code {
                0 => 0,
                _ if code == verbatim => bits.take(value_bits)?,
                _ => bits.unary()? << (code - 1) | bits.take(code - 1)?,
            };
            // Even numbers are rises and odd ones are falls.
            last = last.wrapping_add((folded >> 1) ^ (folded & 1).wrapping_neg());
            *value = widen(last);
        }
    }
    Ok(())
}

/// IRAF's pixel lists: 16-bit instructions that write runs of zero or of a current level. The rest is 0.
fn decode_plio(bytes: &[u8], values: &mut [i64]) -> Result<()> {
    const ZEROS: u16 = 0;
    const SET_LEVEL: u16 = 1;
    const RAISE: u16 = 2;
    const LOWER: u16 = 3;
    const RUN: u16 = 4;
    const ZEROS_THEN_ONE: u16 = 5;
    const RAISE_AND_WRITE: u16 = 6;
    const LOWER_AND_WRITE: u16 = 7;

    let list = plio_instructions(bytes.as_chunks().0).context("bad PLIO header")?;
    let mut words = list.iter().map(|&word| u16::from_be_bytes(word));
    let (mut level, mut written) = (1, 0);
    values.fill(0);
    while let Some(word) = words.next() {
        let (operation, operand) = (word >> 12, word & 0xfff);
        ensure!(operation <= LOWER_AND_WRITE, "bad PLIO instruction");
        let (amount, count) = (i64::from(operand), usize::from(operand));
        match operation {
            SET_LEVEL => level = i64::from(words.next().context("it ends too soon")?) << 12 | amount,
            RAISE | RAISE_AND_WRITE => level += amount,
            LOWER | LOWER_AND_WRITE => level -= amount,
            _ => {}
        }
        let (zeros, run) = match operation {
            ZEROS => (count, 0),
            RUN => (0, count),
            ZEROS_THEN_ONE if count > 0 => (count - 1, 1),
            RAISE_AND_WRITE | LOWER_AND_WRITE => (0, 1),
            _ => (0, 0),
        };
        let start = written + zeros;
        written = start + run;
        values.get_mut(start..written).context("it holds too many pixels")?.fill(level);
    }
    Ok(())
}

/// The words after the PLIO header, which has an old and a new form.
fn plio_instructions(words: &[[u8; 2]]) -> Option<&[[u8; 2]]> {
    let field = |index: usize| usize::try_from(i16::from_be_bytes(*words.get(index)?)).ok();
    match field(2) {
        Some(length @ 1..) => words.get(3..length),
        _ => words.get(field(1)?..field(4)? << 15 | field(3)?),
    }
}
