//! Writes one image as a standard FITS file.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::header::{BLOCK, FitsCard, FitsHeader};
use super::timing::{calendar_form, exposure_timing, is_exposure_card, is_time_card};
use crate::core::frame::{FrameOrigin, Shape};
use crate::formats::reader::ReadOptions;
use crate::formats::time::add_seconds;

/// Pixels are byte-swapped this many at a time, so that they are written from the cache.
const BATCH: usize = 1 << 16;

/// Writes 32-bit floats under the cards of `origin`, such that they read back with its time and exposure.
pub fn write_f32(path: &Path, shape: Shape, pixels: &[f32], origin: &FrameOrigin) -> Result<()> {
    let start = origin.time.and_then(|middle| add_seconds(middle, -origin.exposure.unwrap_or(0.0) / 2.0));
    let header_with = |carried: &[[u8; 80]]| {
        let is_missing = |card: &FitsCard| !carried.iter().any(|line| keyword_of(line) == card.keyword);
        let mut cards = structure_cards(-32, shape);
        cards.extend(timing_cards(start, origin.exposure).filter(is_missing));
        header(&cards, carried)
    };
    let mut bytes = header_with(&origin.cards);
    let read_back = exposure_timing(&FitsHeader::of_lines(bytes.chunks(80)), &ReadOptions::default(), 1);
    // The settings, or the frames around it, may have overruled the frame's own cards.
    if (read_back.middle(), read_back.exposure) != (origin.time, origin.exposure) {
        let mut carried = origin.cards.clone();
        carried.retain(|line| !is_time_card(keyword_of(line)) && !is_exposure_card(keyword_of(line)));
        bytes = header_with(&carried);
    }
    write(path, &bytes, shape, pixels, f32::to_be_bytes)
}

fn keyword_of(line: &[u8; 80]) -> &str {
    str::from_utf8(line[..8].trim_ascii_end()).unwrap_or_default()
}

/// Writes unsigned 16-bit counts as a camera would, for an `exposure` in seconds from `start`.
pub fn write_u16(path: &Path, shape: Shape, pixels: &[u16], start: Timestamp, exposure: f64) -> Result<()> {
    const ZERO: u16 = 1 << 15;
    let mut cards = structure_cards(16, shape);
    cards.extend([
        FitsCard::unquoted("BSCALE", 1, ""),
        FitsCard::unquoted("BZERO", ZERO, "the samples are unsigned"),
    ]);
    cards.extend(timing_cards(Some(start), Some(exposure)));
    write(path, &header(&cards, &[]), shape, pixels, |count| count.wrapping_sub(ZERO).to_be_bytes())
}

fn structure_cards(bits: i32, shape: Shape) -> Vec<FitsCard> {
    vec![
        FitsCard::unquoted("SIMPLE", "T", ""),
        FitsCard::unquoted("BITPIX", bits, ""),
        FitsCard::unquoted("NAXIS", 2, ""),
        FitsCard::unquoted("NAXIS1", shape.width, ""),
        FitsCard::unquoted("NAXIS2", shape.height, ""),
    ]
}

fn timing_cards(start: Option<Timestamp>, exposure: Option<f64>) -> impl Iterator<Item = FitsCard> {
    let start =
        start.map(|time| FitsCard::string("DATE-OBS", calendar_form(time), "start of the exposure, UTC"));
    let exposure =
        exposure.map(|seconds| FitsCard::unquoted("EXPTIME", format!("{seconds:?}"), "[s] exposure"));
    start.into_iter().chain(exposure)
}

pub(super) fn header(cards: &[FitsCard], carried: &[[u8; 80]]) -> Vec<u8> {
    let mut bytes: Vec<u8> = cards.iter().filter_map(FitsCard::to_line).flatten().collect();
    bytes.extend(carried.as_flattened());
    bytes.extend(b"END");
    bytes.resize(bytes.len().next_multiple_of(BLOCK), b' ');
    bytes
}

fn write<T: Copy, const N: usize>(
    path: &Path,
    header: &[u8],
    shape: Shape,
    pixels: &[T],
    store: impl Fn(T) -> [u8; N],
) -> Result<()> {
    ensure!(pixels.len() == shape.pixels(), "{} pixels don't make a {shape} image", pixels.len());
    let mut file = File::create(path)?;
    file.write_all(header)?;
    let mut stored = Vec::with_capacity(BATCH);
    for batch in pixels.chunks(BATCH) {
        stored.clear();
        stored.extend(batch.iter().map(|&pixel| store(pixel)));
        file.write_all(stored.as_flattened())?;
    }
    let length = pixels.len() * N;
    Ok(file.write_all(&[0; BLOCK][..length.next_multiple_of(BLOCK) - length])?)
}
