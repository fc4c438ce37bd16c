//! Reads the bytes of a FITS file, through gzip or not, and finds an image among its header-and-data units.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;

use super::header::FitsHeader;
use crate::formats::reader::{Hdu, MAX_DEFLATE_RATIO};

/// How far beyond the image a gzip stream is followed to reach its checksum.
const MAX_VERIFIED_TAIL: u64 = 1 << 30;

/// The bytes of a FITS file, inflated if it is gzipped.
pub struct FitsStream {
    source: ByteSource,
    position: u64,
    /// Exact for a plain file, and an upper bound for a gzipped one.
    length: u64,
}

enum ByteSource {
    /// Not buffered, so that pixels go from the kernel straight to their frame.
    Plain(File),
    Gzip(Box<MultiGzDecoder<File>>),
}

impl FitsStream {
    /// Starts at the beginning of a file of `length` bytes.
    pub fn new(file: File, length: u64, is_gzipped: bool) -> Self {
        if !is_gzipped {
            return Self { source: ByteSource::Plain(file), position: 0, length };
        }
        let source = ByteSource::Gzip(Box::new(MultiGzDecoder::new(file)));
        Self { source, position: 0, length: length.saturating_mul(MAX_DEFLATE_RATIO) }
    }

    /// Exact for a plain file, and an upper bound for a gzipped one.
    pub fn max_bytes_left(&self) -> u64 {
        self.length.saturating_sub(self.position)
    }

    /// The length of the file, unless it is gzipped.
    pub fn plain_length(&self) -> Option<u64> {
        matches!(self.source, ByteSource::Plain(_)).then_some(self.length)
    }

    /// Counted in bytes from the start, after inflating.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Moves to `position`, or to the end if that comes first.
    pub fn go_to(&mut self, position: u64) -> Result<()> {
        match &mut self.source {
            _ if position == self.position => {}
            _ if position > self.position => self.skip(position - self.position)?,
            ByteSource::Plain(file) => self.position = file.seek(SeekFrom::Start(position))?,
            ByteSource::Gzip(_) => {
                bail!("gzipped tiles that are out of order are not supported; gunzip the file")
            }
        }
        Ok(())
    }

    /// Moves on by `count` bytes, or to the end if that comes first.
    pub fn skip(&mut self, count: u64) -> Result<()> {
        let count = count.min(self.max_bytes_left());
        match &mut self.source {
            ByteSource::Plain(file) => file.seek_relative(count.try_into()?)?,
            ByteSource::Gzip(gzip) => {
                _ = io::copy(&mut gzip.take(count), &mut io::sink()).context("bad gzip data")?
            }
        }
        self.position += count;
        Ok(())
    }

    /// Replaces `bytes` with the next `count`. It grows only as they arrive, whatever was claimed.
    pub fn read_into(&mut self, count: u64, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.clear();
        let read = self.take(count).read_to_end(bytes)?;
        ensure!(read as u64 == count, "truncated: the file ends among the tiles");
        Ok(())
    }

    /// Damaged gzip data often inflates to wrong pixels, and only the checksum at its end tells.
    pub fn verify(&mut self) -> Result<()> {
        match self.source {
            ByteSource::Plain(_) => Ok(()),
            ByteSource::Gzip(_) => self.skip(MAX_VERIFIED_TAIL),
        }
    }
}

impl Read for FitsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match &mut self.source {
            ByteSource::Plain(file) => file.read(buffer)?,
            ByteSource::Gzip(gzip) => gzip.read(buffer)?,
        };
        self.position += count as u64;
        Ok(count)
    }
}

/// Reads to the end of the header of the `wanted` image, or else of the first.
/// Gives that header and, for an extension, the primary one.
pub fn find_image(stream: &mut FitsStream, wanted: Option<&Hdu>) -> Result<(FitsHeader, Option<FitsHeader>)> {
    let mut primary = None;
    let mut position = 0;
    while let Some(header) = FitsHeader::read(stream, if position == 0 { "SIMPLE" } else { "XTENSION" })? {
        let is_image = holds_image(&header)?;
        if wanted.map_or(is_image, |wanted| is_wanted(wanted, position, &header)) {
            ensure!(is_image, "HDU {position} holds no image; choose another with `source.hdu`");
            return Ok((header, primary));
        }
        stream.skip(header.padded_data_bytes()?)?;
        primary.get_or_insert(header);
        position += 1;
    }
    match wanted {
        Some(wanted) if position > 0 => bail!("the file has no HDU {wanted}, only 0 to {}", position - 1),
        _ => bail!("the file holds no image"),
    }
}

fn holds_image(header: &FitsHeader) -> Result<bool> {
    let axes = header.image_axes()?;
    let is_array = header.is_tiled() || matches!(header.text("XTENSION"), None | Some("IMAGE" | "IUEIMAGE"));
    Ok(is_array && axes.len() >= 2 && !axes.contains(&0))
}

fn is_wanted(wanted: &Hdu, position: u32, header: &FitsHeader) -> bool {
    let wanted = match wanted {
        Hdu::Number(number) => return *number == position,
        Hdu::Name(wanted) => wanted,
    };
    let name = header.text("EXTNAME").unwrap_or(if position == 0 { "PRIMARY" } else { "" });
    let versioned = format!("{name},{}", header.integer("EXTVER").unwrap_or(1));
    [name, &versioned, &position.to_string()].iter().any(|known| known.eq_ignore_ascii_case(wanted))
}
