//! FITS: the first image of a file, plain or gzipped, with each plane of a cube as a frame.

mod card;
mod carry;
mod header;
mod pixels;
mod stream;
mod timing;
mod write;

#[cfg(test)]
mod tests;

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};

use self::header::Header;
use self::pixels::Storage;
use self::stream::Stream;
pub use self::write::{write_f32, write_u16};
use super::time::Timing;
use super::{Frame, Metadata, Reader, checked_shape, ensure_room};
use crate::buffer::Pool;
use crate::frame::{RawImage, Shape};

/// Headers and data are padded to a multiple of this many bytes.
const BLOCK: usize = 2880;

pub(super) struct FitsReader {
    stream: Stream,
    /// The image's own cards, then those of the primary header.
    header: Header,
    storage: Storage,
    shape: Shape,
    planes: u64,
    next_plane: u64,
}

impl FitsReader {
    pub fn plain(file: File, length: u64) -> Result<Self> {
        Self::open(Stream::plain(file, length))
    }

    pub fn gzipped(file: File, length: u64) -> Result<Self> {
        Self::open(Stream::gzipped(file, length))
    }

    fn open(mut stream: Stream) -> Result<Self> {
        let primary = Header::read(&mut stream, "SIMPLE")?.context("the file is empty")?;
        let (mut header, inherited) = match holds_image(&primary)? {
            true => (primary, Header::default()),
            false => (find_image_extension(&mut stream, &primary)?, primary),
        };
        let [width, height, ref higher @ ..] = header.axes()?[..] else { bail!("the file holds no image") };
        let shape = checked_shape(width, height)?;
        let planes = higher.iter().fold(1, |product: u64, &axis| product.saturating_mul(axis));
        ensure!(
            planes != 3 || !is_colour(&header),
            "FITS with RGB planes is not supported; save one channel, or a colour TIFF"
        );
        // Before inheriting: the primary header's BZERO and BSCALE don't apply to an extension.
        let storage = Storage::of(&header)?;
        header.inherit(inherited);
        Ok(Self { stream, header, storage, shape, planes, next_plane: 0 })
    }

    fn metadata(&self, plane: u64) -> Metadata {
        // A cube's header dates its first plane; the cadence of the rest is unknown.
        let start = if plane == 0 { timing::start(&self.header) } else { None };
        let keep_times = plane == 0 && timing::is_utc(&self.header);
        Metadata {
            timing: Timing { start, exposure: timing::exposure(&self.header) },
            has_wcs: has_wcs(&self.header),
            cards: carry::lasting_cards(&self.header, keep_times),
        }
    }

    fn read_plane(&mut self, is_last: bool, pool: &Pool) -> Result<RawImage> {
        let needed = self.shape.pixels() as u64 * self.storage.sample_bytes() as u64;
        ensure_room(self.shape, needed, self.stream.most_bytes_left())?;
        let image = self.storage.read(&mut self.stream, self.shape, pool)?;
        if is_last {
            self.stream.verify()?;
        }
        Ok(image)
    }
}

impl Reader for FitsReader {
    fn format(&self) -> &'static str {
        "FITS"
    }

    fn frames(&self) -> u64 {
        self.planes
    }

    fn next_frame(&mut self, pool: &Pool) -> Option<Frame> {
        let plane = self.next_plane;
        if plane == self.planes {
            return None;
        }
        let image = self.read_plane(plane + 1 == self.planes, pool);
        // Nothing follows the place where a file breaks off.
        self.next_plane = if image.is_ok() { plane + 1 } else { self.planes };
        Some(Frame { metadata: self.metadata(plane), image })
    }
}

/// Reads on from the end of the `primary` header to the end of the first image's header.
fn find_image_extension(stream: &mut Stream, primary: &Header) -> Result<Header> {
    stream.skip(primary.padded_data_bytes()?)?;
    loop {
        let header = Header::read(stream, "XTENSION")?.context("the file holds no image")?;
        if header.text("ZIMAGE") == Some("T") {
            let method = header.text("ZCMPTYPE").unwrap_or("unknown method");
            bail!("tile-compressed FITS ({method}) is not supported; unpack it with funpack");
        }
        if holds_image(&header)? {
            return Ok(header);
        }
        stream.skip(header.padded_data_bytes()?)?;
    }
}

fn holds_image(header: &Header) -> Result<bool> {
    let axes = header.axes()?;
    let is_array = matches!(header.text("XTENSION"), None | Some("IMAGE" | "IUEIMAGE"));
    Ok(is_array && axes.len() >= 2 && !axes.contains(&0))
}

fn is_colour(header: &Header) -> bool {
    ["CTYPE3", "COLORSPC", "CSPACE"]
        .iter()
        .filter_map(|key| header.text(key))
        .any(|text| text.contains("RGB"))
}

fn has_wcs(header: &Header) -> bool {
    let has_axis = |name| {
        ["CTYPE1", "CTYPE2"].iter().filter_map(|key| header.text(key)).any(|text| text.starts_with(name))
    };
    let has_number = |key: &&str| header.number(key).is_some();
    has_axis("RA--")
        && has_axis("DEC-")
        && ["CRVAL1", "CRVAL2"].iter().all(has_number)
        && ["CD1_1", "CD1_2", "CDELT1", "PC1_1"].iter().any(has_number)
}
