//! TIFF: each page of grey or colour is a frame; 32-bit float out.

mod chunks;
mod stack;

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tiff::ColorType;
use tiff::decoder::{ChunkType, Decoder, Limits};
use tiff::encoder::{TiffEncoder, colortype};
use tiff::tags::{SampleFormat, Tag};

use self::chunks::TiffChunks;
use self::stack::StackDescription;
use super::raster::{NumberType, RasterLayout};
use super::time::ExposureTiming;
use super::{DecodedFrame, FrameCursor, FrameMetadata, FrameReader, checked_shape, ensure_room};
use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, Shape};

/// Above what compression reaches on any image of the sky, so a file's length bounds what it can hold.
const MAX_COMPRESSION_RATIO: u64 = 4096;

type FileDecoder = Decoder<BufReader<File>>;

/// How one page is laid out.
#[derive(Clone, Copy)]
struct TiffPage {
    /// Once decoded.
    raster: RasterLayout,
    /// In a stored sample.
    bits: u8,
}

impl TiffPage {
    fn is_packed(self) -> bool {
        !self.bits.is_multiple_of(8)
    }

    /// Its size before compression. Each row starts a new byte.
    fn stored_bytes(self) -> u64 {
        let RasterLayout { shape, channels, planar, .. } = self.raster;
        let (planes, interleaved) = if planar { (channels, 1) } else { (1, channels) };
        ((shape.width * interleaved * usize::from(self.bits)).div_ceil(8) * shape.height * planes) as u64
    }
}

/// Where the frames are.
enum TiffLayout {
    /// In these directories, which are still to be read.
    Pages(std::vec::IntoIter<Result<usize>>),
    /// One after another from the first directory's pixels on.
    Contiguous,
}

pub(super) struct TiffReader {
    decoder: FileDecoder,
    /// Of the file, in bytes.
    length: u64,
    layout: TiffLayout,
    /// Seconds from each frame to the next.
    interval: Option<f64>,
    frames: u64,
    playhead: FrameCursor,
}

impl TiffReader {
    pub fn open(file: File, length: u64) -> Result<Self> {
        let mut limits = Limits::default();
        // A whole frame may be one strip, but no strip is longer than the file.
        limits.intermediate_buffer_size = usize::try_from(length)?;
        let mut decoder = Decoder::new(BufReader::new(file)).context("bad TIFF header")?.with_limits(limits);
        let stack = match (decoder.get_tag_ascii_string(Tag::ImageDescription), describe_page(&mut decoder)) {
            (Ok(description), Ok(page)) => StackDescription::described(&description, page.raster)?,
            _ => StackDescription::default(),
        };
        let has_one_directory = !decoder.more_images();
        let (frames, layout) = match stack.frames {
            Some(frames @ 2..) if has_one_directory => {
                ensure!(!is_compressed(&mut decoder)?, "truncated: the stack has only its first page");
                (frames, TiffLayout::Contiguous)
            }
            _ => {
                let pages = list_pages(&mut decoder);
                ensure!(!pages.is_empty(), "the TIFF file holds only a preview");
                (pages.len() as u64, TiffLayout::Pages(pages.into_iter()))
            }
        };
        let interval = stack.interval.filter(|_| frames > 1);
        Ok(Self { decoder, length, layout, interval, frames, playhead: FrameCursor::default() })
    }

    /// Reads the page in `directory`, or the one like it that lies `later` pages further on.
    fn read_page(&mut self, directory: usize, later: u64, pool: &BufferPool) -> Result<RawImage> {
        const WHITE_IS_ZERO: u32 = 0;
        let decoder = &mut self.decoder;
        decoder.seek_to_image(directory)?;
        let page = describe_page(decoder)?;
        let raster = page.raster;
        let displacement = later.saturating_mul(page.stored_bytes());
        let ratio = if is_compressed(decoder)? { MAX_COMPRESSION_RATIO } else { 1 };
        let capacity = self.length.saturating_sub(displacement).saturating_mul(ratio);
        ensure_room(raster.shape, page.stored_bytes(), capacity)?;
        let is_plain = decoder.get_chunk_type() == ChunkType::Strip
            && !page.is_packed()
            && setting(decoder, Tag::PhotometricInterpretation)? != WHITE_IS_ZERO;
        if is_plain && later == 0 {
            return raster.load(pool, |bytes| decoder.read_image_bytes(bytes).context("bad TIFF strip"));
        }
        let chunks = TiffChunks::of(decoder, page, displacement)?;
        ensure_room(raster.shape, chunks.stored_bytes(), capacity)?;
        raster.load(pool, |bytes| chunks.read(decoder, bytes).context("bad TIFF strip or tile"))
    }
}

impl FrameReader for TiffReader {
    fn format(&self) -> &'static str {
        "TIFF"
    }

    fn frames(&self) -> Option<u64> {
        Some(self.frames)
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let position = self.playhead.advance(self.frames)?;
        let image = match &mut self.layout {
            TiffLayout::Pages(pages) => {
                pages.next()?.and_then(|directory| self.read_page(directory, 0, pool))
            }
            TiffLayout::Contiguous => {
                self.read_page(0, position, pool).inspect_err(|_| self.playhead.break_off())
            }
        };
        // The DateTime tag has no zone and tells when the file was saved, so it is no frame's time.
        let timing = ExposureTiming {
            elapsed: self.interval.map(|step| step * position as f64),
            ..ExposureTiming::default()
        };
        Some(DecodedFrame { metadata: FrameMetadata { timing, ..FrameMetadata::default() }, image })
    }
}

/// A tag that is 1 by default, and the same for every channel.
fn setting(decoder: &mut FileDecoder, tag: Tag) -> Result<u32> {
    Ok(decoder.find_tag_unsigned_vec(tag)?.and_then(|values| values.first().copied()).unwrap_or(1))
}

fn is_compressed(decoder: &mut FileDecoder) -> Result<bool> {
    Ok(setting(decoder, Tag::Compression)? != 1)
}

/// The directories that hold frames. A broken chain ends the list with its error.
fn list_pages(decoder: &mut FileDecoder) -> Vec<Result<usize>> {
    const PREVIEW_OR_MASK: u32 = 0b101;
    let mut pages = Vec::new();
    for directory in 0.. {
        let kind = decoder.get_tag_u32(Tag::NewSubfileType).unwrap_or(0);
        if kind & PREVIEW_OR_MASK == 0 {
            pages.push(Ok(directory));
        }
        if !decoder.more_images() {
            break;
        }
        if let Err(cause) = decoder.next_image().context("bad TIFF directory") {
            pages.push(Err(cause));
            break;
        }
    }
    pages
}

fn describe_page(decoder: &mut FileDecoder) -> Result<TiffPage> {
    let (width, height) = decoder.dimensions()?;
    let shape = checked_shape(width.into(), height.into())?;
    let colour = decoder.colortype()?;
    let channels = count_channels(decoder, colour)?;
    ensure!(setting(decoder, Tag::FillOrder)? == 1, "TIFF with its bits in reverse order is not supported");
    let format = SampleFormat::from_u16_exhaustive(setting(decoder, Tag::SampleFormat)?.try_into()?);
    let bits = colour.bit_depth();
    let planar = channels > 1 && setting(decoder, Tag::PlanarConfiguration)? == 2;
    let page = TiffPage {
        raster: RasterLayout { shape, number: number_type(format, bits)?, channels, planar },
        bits,
    };
    // Given too small a buffer, the decoder leaves out planes in silence.
    ensure!(
        page.is_packed() || page.raster.bytes() == decoder.image_buffer_layout()?.complete_len,
        "the TIFF header contradicts itself"
    );
    Ok(page)
}

fn count_channels(decoder: &mut FileDecoder, colour: ColorType) -> Result<usize> {
    let stored = decoder.find_tag_unsigned::<usize>(Tag::SamplesPerPixel)?.unwrap_or(1);
    let has_alpha = matches!(decoder.get_tag_u16_vec(Tag::ExtraSamples).as_deref(), Ok([1 | 2]));
    match (colour, stored) {
        (ColorType::Gray(_), 1) | (ColorType::RGB(_), 3) | (ColorType::RGBA(_), 4) => Ok(stored),
        (ColorType::Multiband { .. }, 2) if has_alpha => Ok(stored),
        _ => bail!("TIFF pixels of {stored} samples as {colour:?} are not supported; use grey or RGB"),
    }
}

fn number_type(format: SampleFormat, bits: u8) -> Result<NumberType> {
    Ok(match (format, bits) {
        (SampleFormat::Uint, 1..=8) => NumberType::U8,
        (SampleFormat::Uint, 9..=16) => NumberType::U16,
        (SampleFormat::Uint, 32) => NumberType::U32,
        (SampleFormat::Uint, 64) => NumberType::U64,
        (SampleFormat::Int, 8) => NumberType::I8,
        (SampleFormat::Int, 16) => NumberType::I16,
        (SampleFormat::Int, 32) => NumberType::I32,
        (SampleFormat::Int, 64) => NumberType::I64,
        (SampleFormat::IEEEFP, 16) => NumberType::F16,
        (SampleFormat::IEEEFP, 32) => NumberType::F32,
        (SampleFormat::IEEEFP, 64) => NumberType::F64,
        _ => bail!("{bits}-bit TIFF samples ({format:?}) are not supported"),
    })
}

/// Writes uncompressed 32-bit floats.
pub fn write_f32(path: &Path, shape: Shape, pixels: &[f32]) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    let (width, height) = (shape.width.try_into()?, shape.height.try_into()?);
    TiffEncoder::new(&mut file)?.write_image::<colortype::Gray32Float>(width, height, pixels)?;
    Ok(file.flush()?)
}
