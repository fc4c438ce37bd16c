//! JPEG: grey or colour, baseline or progressive.

use std::fs::File;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, ensure};
use image::codecs::jpeg::JpegDecoder;

use super::FrameReader;
use super::still::StillReader;

/// The decoder holds the whole file in memory.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// Every block of 8x8 pixels takes at least one bit.
const MAX_PIXELS_PER_BYTE: u64 = 512;

pub(super) fn open(mut file: File, length: u64) -> Result<impl FrameReader> {
    ensure!(length <= MAX_FILE_BYTES, "a JPEG file may have at most {MAX_FILE_BYTES} bytes");
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    // The decoder would fill in what is missing with grey.
    ensure!(is_complete(&bytes), "truncated: the JPEG file has no end mark");
    let decoder = JpegDecoder::new(Cursor::new(bytes)).context("bad JPEG header")?;
    StillReader::new("JPEG", decoder, length * MAX_PIXELS_PER_BYTE)
}

/// Whether the markers lead to the picture's end. A thumbnail's end lies within a segment, and is passed.
fn is_complete(mut bytes: &[u8]) -> bool {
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
