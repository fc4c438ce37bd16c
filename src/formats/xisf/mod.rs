//! XISF, as PixInsight and N.I.N.A. write it: an XML header, and blocks of data that may be compressed.
//!
//! A file gives one frame. Its further images are masks and rejection maps.

mod block;
mod header;
mod properties;
mod solution;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use self::block::DataBlock;
use self::header::XmlElement;
use super::fits::{FitsKeywords, SolutionFile, SolvedImage};
use super::kind::FrameKind;
use super::raster::{NumberType, RasterLayout};
use super::reader::{
    DecodedFrame, FrameMetadata, FrameReader, Hdu, Pointing, ReadOptions, checked_shape, ensure_file_holds,
};
use super::time::ExposureTiming;
use crate::core::buffer::BufferPool;
use crate::core::frame::RawImage;
use crate::core::input_file::open_regular;

pub const SIGNATURE: &[u8] = b"XISF0100";

pub(super) struct XisfReader {
    file: File,
    length: u64,
    image: XmlElement,
    raster: RasterLayout,
    pixels: DataBlock,
    /// The image's own, and then its properties under the same names.
    keywords: FitsKeywords,
    timing: ExposureTiming,
    is_read: bool,
}

impl XisfReader {
    pub fn open(file: File, length: u64, options: &ReadOptions) -> Result<Self> {
        let image = chosen_image(header::read(&file, length)?, options.hdu.as_ref())?;
        let (raster, pixels) = (raster_of(&image)?, DataBlock::of(&image)?);
        ensure!(
            pixels.bytes() == raster.bytes() as u64,
            "the XISF image has {} bytes, and its geometry needs {}",
            pixels.bytes(),
            raster.bytes()
        );
        let mut keywords = properties::keywords_of(&image);
        let timing = properties::timing(&image, &mut keywords, options);
        Ok(Self { file, length, image, raster, pixels, keywords, timing, is_read: false })
    }

    fn metadata(&mut self) -> FrameMetadata {
        let solved = solution::add_keywords(&self.image, &self.file, self.raster.shape, &mut self.keywords);
        let metadata = self.keywords.metadata(self.timing.clone());
        match solved {
            Ok(()) => metadata,
            Err(cause) => FrameMetadata { has_wcs: true, wcs: Some(Err(format!("{cause:#}"))), ..metadata },
        }
    }

    fn read_pixels(&self, pool: &BufferPool) -> Result<RawImage> {
        ensure_file_holds(self.raster.shape, self.pixels.end(), self.length)?;
        self.raster.load(pool, |bytes| self.pixels.read(&self.file, bytes, self.raster.number.bytes()))
    }
}

impl FrameReader for XisfReader {
    fn format(&self) -> &'static str {
        "XISF"
    }

    fn frames(&self) -> Option<u64> {
        Some(1)
    }

    fn kind(&self) -> Option<FrameKind> {
        self.keywords.kind()
    }

    fn is_master(&self) -> bool {
        self.keywords.is_master()
    }

    fn is_mosaic(&self) -> bool {
        let has_pattern = self.image.children("ColorFilterArray").next().is_some();
        self.raster.channels == 1 && (has_pattern || self.keywords.is_mosaic())
    }

    fn pointing(&self) -> Pointing {
        self.keywords.pointing(self.raster.shape)
    }

    fn first_timing(&self) -> ExposureTiming {
        self.timing.clone()
    }

    fn whole_frames(&mut self) -> Option<u64> {
        Some(u64::from(self.pixels.end() <= self.length))
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let is_first = !std::mem::replace(&mut self.is_read, true);
        is_first.then(|| DecodedFrame { metadata: self.metadata(), image: self.read_pixels(pool) })
    }
}

/// The plate solution of a file, if that is XISF.
pub(super) fn read_solution(path: &Path, options: &ReadOptions) -> Result<Option<SolutionFile>> {
    let (file, mut start) = (open_regular(path)?, Vec::new());
    (&file).take(SIGNATURE.len() as u64).read_to_end(&mut start)?;
    if start != SIGNATURE {
        return Ok(None);
    }
    let length = file.metadata()?.len();
    let mut reader = XisfReader::open(file, length, options)?;
    let FrameMetadata { wcs, timing, .. } = reader.metadata();
    let wcs = wcs.context("it holds no WCS")?.map_err(|cause| anyhow!("its WCS can't be used: {cause}"))?;
    let (wcs, shape) = ((*wcs).clone(), Some(reader.raster.shape));
    Ok(Some(SolutionFile { wcs, shape, timing, image: SolvedImage::Stored, is_own: false }))
}

/// The first, or the one with the position or the `id` that is `wanted`.
fn chosen_image(header: XmlElement, wanted: Option<&Hdu>) -> Result<XmlElement> {
    let mut images = header.into_children("Image");
    let Some(wanted) = wanted else { return images.next().context("the XISF file holds no image") };
    let found = match wanted {
        Hdu::Number(position) => images.nth(*position as usize),
        Hdu::Name(name) => {
            images.find(|it| it.attribute("id").is_some_and(|id| id.eq_ignore_ascii_case(name)))
        }
    };
    found.with_context(|| format!("the XISF file has no image {wanted}"))
}

fn raster_of(image: &XmlElement) -> Result<RasterLayout> {
    let [width, height, channels] = header::numbers(image.required("geometry")?)?[..] else {
        bail!("the XISF image does not have two axes");
    };
    let number = match image.required("sampleFormat")? {
        "UInt8" => NumberType::U8,
        "UInt16" => NumberType::U16,
        "UInt32" => NumberType::U32,
        "UInt64" => NumberType::U64,
        "Float32" => NumberType::F32,
        "Float64" => NumberType::F64,
        other => bail!("XISF samples of the type {other:.20} are not supported"),
    };
    // A channel beyond the colours is alpha.
    let colours = image.attribute("colorSpace").unwrap_or(if channels < 3 { "Gray" } else { "RGB" });
    ensure!(
        matches!((colours, channels), ("Gray", 1 | 2) | ("RGB", 3 | 4)),
        "an XISF image of {channels} channels in {colours:.20} is not supported; save it as grey or RGB"
    );
    let planar = !image.attribute("pixelStorage").is_some_and(|it| it.eq_ignore_ascii_case("Normal"));
    Ok(RasterLayout { shape: checked_shape(width, height)?, number, channels: channels as usize, planar })
}
