//! The bytes of a FITS file, front to back, through gzip or not.

use std::fs::File;
use std::io::{self, Read, Seek};

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;

use crate::formats::MAX_DEFLATE_RATIO;

/// How far beyond the image a gzip stream is followed to reach its checksum.
const MAX_VERIFIED_TAIL: u64 = 1 << 30;

pub struct Stream {
    source: Source,
    most_bytes_left: u64,
}

enum Source {
    /// Not buffered, so that pixels go from the kernel straight to their frame.
    Plain(File),
    Gzip(Box<MultiGzDecoder<File>>),
}

impl Stream {
    pub fn plain(file: File, length: u64) -> Self {
        Self { source: Source::Plain(file), most_bytes_left: length }
    }

    pub fn gzipped(file: File, length: u64) -> Self {
        let source = Source::Gzip(Box::new(MultiGzDecoder::new(file)));
        Self { source, most_bytes_left: length.saturating_mul(MAX_DEFLATE_RATIO) }
    }

    /// Exact for a plain file, and an upper bound for a gzipped one.
    pub fn most_bytes_left(&self) -> u64 {
        self.most_bytes_left
    }

    /// Moves on by `count` bytes, or to the end if that comes first.
    pub fn skip(&mut self, count: u64) -> Result<()> {
        let count = count.min(self.most_bytes_left);
        match &mut self.source {
            Source::Plain(file) => file.seek_relative(count.try_into()?)?,
            Source::Gzip(gzip) => {
                _ = io::copy(&mut gzip.take(count), &mut io::sink()).context("bad gzip data")?
            }
        }
        self.most_bytes_left -= count;
        Ok(())
    }

    /// Fills `pixels`.
    pub fn read_pixels(&mut self, pixels: &mut [u8]) -> Result<()> {
        let result = self.read_exact(pixels);
        let ended = result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof);
        ensure!(!ended, "truncated: the file ends among the pixels");
        result.context("can't read the pixels")
    }

    /// Damaged gzip data often inflates to wrong pixels, and only the checksum at its end tells.
    pub fn verify(&mut self) -> Result<()> {
        match self.source {
            Source::Plain(_) => Ok(()),
            Source::Gzip(_) => self.skip(MAX_VERIFIED_TAIL),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match &mut self.source {
            Source::Plain(file) => file.read(buffer)?,
            Source::Gzip(gzip) => gzip.read(buffer)?,
        };
        self.most_bytes_left = self.most_bytes_left.saturating_sub(count as u64);
        Ok(count)
    }
}
