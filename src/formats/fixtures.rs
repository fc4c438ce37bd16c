//! Files for tests, built byte by byte, and short ways to read them.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use super::{DecodedFrame, ImageFile, ReadOptions};
use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;

/// A FITS header-and-data unit that opens with `first_card`.
pub fn fits_unit(first_card: &str, bits: i32, axes: &[u64], cards: &[&str], data: &[u8]) -> Vec<u8> {
    let mut lines = vec![first_card.into(), format!("BITPIX  = {bits}"), format!("NAXIS   = {}", axes.len())];
    lines.extend(axes.iter().zip(1..).map(|(length, axis)| format!("NAXIS{axis}  = {length}")));
    lines.extend(cards.iter().chain(&["END"]).map(|card| card.to_string()));
    let mut bytes = Vec::new();
    for line in lines {
        bytes.extend(line.bytes());
        bytes.resize(bytes.len().next_multiple_of(80), b' ');
    }
    bytes.resize(bytes.len().next_multiple_of(2880), b' ');
    bytes.extend(data);
    bytes.resize(bytes.len().next_multiple_of(2880), 0);
    bytes
}

/// A FITS file with only a primary unit.
pub fn fits_image(bits: i32, axes: &[u64], cards: &[&str], data: &[u8]) -> Vec<u8> {
    fits_unit("SIMPLE  = T", bits, axes, cards, data)
}

/// An FF file in FITS, whose `images` have rows of `width` pixels.
pub fn ff_file(width: u64, cards: &[&str], images: [&[u8]; 4]) -> Vec<u8> {
    let mut bytes = fits_image(8, &[], cards, &[]);
    for (name, image) in ["MAXPIXEL", "MAXFRAME", "AVEPIXEL", "STDPIXEL"].into_iter().zip(images) {
        let axes = [width, image.len() as u64 / width];
        bytes.extend(fits_unit("XTENSION= 'IMAGE'", 8, &axes, &[&format!("EXTNAME = '{name}'")], image));
    }
    bytes
}

/// A SER file whose header has the colour id, endian flag, width, height, depth and count in `fields`.
/// Its frames' times are in seconds from 2026-03-01T18:00:00Z.
pub fn ser_file(fields: [u32; 6], data: &[u8], times: &[f64]) -> Vec<u8> {
    let mut bytes = [&b"LUCAM-RECORDER\0\0\0\0"[..], fields.map(u32::to_le_bytes).as_flattened()].concat();
    bytes.resize(178, 0);
    bytes.extend(data);
    bytes.extend(times.iter().flat_map(|time| (639_079_848_000_000_000 + (time * 1e7) as u64).to_le_bytes()));
    bytes
}

pub fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn saved(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Everything that a file with this content delivers.
pub fn frames_with(bytes: &[u8], pool: &BufferPool) -> Vec<DecodedFrame> {
    match ImageFile::open(saved(bytes).path(), &ReadOptions::default()) {
        Ok(mut file) => std::iter::from_fn(|| file.next_frame(pool)).collect(),
        Err(cause) => vec![DecodedFrame::unreadable(cause)],
    }
}

pub fn frames(bytes: &[u8]) -> Vec<DecodedFrame> {
    frames_with(bytes, &BufferPool::on_heap())
}

pub fn first_frame(bytes: &[u8], options: &ReadOptions) -> anyhow::Result<RawImage> {
    ImageFile::open(saved(bytes).path(), options)?.next_frame(&BufferPool::on_heap()).unwrap().image
}

pub fn values(image: &RawImage) -> Vec<f32> {
    assert_eq!(image.bytes.len(), image.shape.pixels() * image.encoding.sample.bytes());
    image.values().unwrap()
}

/// The values of each frame, or `None` for one that is unreadable.
pub fn all_values(bytes: &[u8]) -> Vec<Option<Vec<f32>>> {
    frames(bytes).iter().map(|frame| frame.image.as_ref().ok().map(values)).collect()
}

#[track_caller]
pub fn only_frame(bytes: &[u8]) -> Vec<f32> {
    let mut frames = frames(bytes);
    assert_eq!(frames.len(), 1);
    values(&frames.remove(0).image.unwrap())
}

/// Checks that a file is refused for `cause`, before a buffer is taken for it.
#[track_caller]
pub fn assert_refused(bytes: &[u8], cause: &str) {
    let mut frames = frames_with(bytes, &BufferPool::new(|_| anyhow::bail!("a buffer was taken")));
    assert_eq!(frames.len(), 1);
    let message = format!("{:#}", frames.remove(0).image.err().unwrap());
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

/// Equality under which blanks are equal.
#[track_caller]
pub fn assert_same(actual: &[f32], expected: &[f32]) {
    assert_eq!(format!("{actual:?}"), format!("{expected:?}"));
}
