//! The FITS form of an [FF file](crate::formats::ff): an empty first unit with the cards, and then the images.

use anyhow::{Context, Result};

use super::FitsReader;
use super::header::{BLOCK, FitsHeader};
use crate::core::buffer::BufferPool;
use crate::formats::ff::{FfHeader, FfReader};
use crate::formats::reader::ReadOptions;
use crate::formats::time::{StatedTime, parse_timestamp};

impl FitsReader {
    /// Whether this image is the first of an FF file. One that `is_named_so` need not name its units.
    pub fn starts_ff(&self, is_named_so: bool) -> bool {
        let has_count = self.header.card("XTENSION").and(self.header.card("NFRAMES")).is_some();
        let is_maximum = self.header.text("EXTNAME") == Some("MAXPIXEL");
        self.positions.end == 1 && (is_maximum || is_named_so && has_count)
    }

    /// Reads the FF file that this image starts. Its cards outrank what is `named`.
    pub fn into_ff(mut self, named: FfHeader) -> Result<FfReader> {
        let early_start =
            || Some(StatedTime::start(parse_timestamp(self.header.text("EXPSTART")?)?, "EXPSTART"));
        let header = FfHeader {
            frames: self.header.integer("NFRAMES"),
            rate: self.header.number("FPS"),
            start: self.timing.stated.clone().or_else(early_start).or(named.start),
            camera: self.header.text("CAMNO").map(str::to_owned).or(named.camera),
        };
        FfReader::new(header, move || {
            let pool = BufferPool::on_heap();
            let maximum = self.read_plane(&pool)?;
            let mut unit = self.next_unit()?;
            let frame_of_maximum = unit.read_plane(&pool)?;
            let mut unit = unit.next_unit()?;
            let mean = unit.read_plane(&pool)?;
            // The last unit is not needed, but its header shows that the mean is all there.
            unit.next_unit()?.stream.verify()?;
            Ok([maximum, frame_of_maximum, mean])
        })
    }

    fn next_unit(mut self) -> Result<Self> {
        self.stream.go_to(self.data.end.checked_next_multiple_of(BLOCK as u64).unwrap_or(u64::MAX))?;
        let header = FitsHeader::read(&mut self.stream, "XTENSION")?;
        let header = header.context("truncated: the FF file lacks some of its images")?;
        Self::of_unit(self.stream, header, None, &ReadOptions::default())
    }
}
