//! The ways in which one tile can be compressed.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::{GzDecoder, ZlibDecoder};

use super::table::integer;
use super::{hcompress, plio, rice};
use crate::formats::fits::header::FitsHeader;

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
            Self::Rice { block, width } => rice::decode(bytes, block, width, values).map(|()| 0),
            Self::Hcompress { smooth } => hcompress::decode(bytes, smooth, values).map(|()| 0),
            Self::Plio => plio::decode(bytes, values).map(|()| 0),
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

/// Stops just beyond `limit` bytes.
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
