//! TIFF: each page of grey or colour is a frame; 32-bit float out.

mod tiles;

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tiff::ColorType;
use tiff::decoder::{ChunkType, Decoder, Limits};
use tiff::encoder::{TiffEncoder, colortype};
use tiff::tags::{SampleFormat, Tag};

use self::tiles::Tiles;
use super::raster::{Number, Raster};
use super::{Frame, Metadata, Reader, checked_shape, ensure_room};
use crate::buffer::Pool;
use crate::frame::{RawImage, Shape};

/// Above what any of TIFF's compressions can reach, so a file's length bounds what it can hold.
const MAX_COMPRESSION_RATIO: u64 = 4096;

type FileDecoder = Decoder<BufReader<File>>;

pub(super) struct TiffReader {
    decoder: FileDecoder,
    /// Of the file, in bytes.
    length: u64,
    frames: u64,
    /// The directories that are still to be read.
    pages: std::vec::IntoIter<Result<usize>>,
}

impl TiffReader {
    pub fn open(file: File, length: u64) -> Result<Self> {
        let mut limits = Limits::default();
        // A whole frame may be one strip, but no strip is longer than the file.
        limits.intermediate_buffer_size = usize::try_from(length)?;
        let mut decoder = Decoder::new(BufReader::new(file)).context("bad TIFF header")?.with_limits(limits);
        ensure!(
            !is_stack_in_one_directory(&mut decoder),
            "a TIFF stack with a single directory is not supported; save it with a page for each frame"
        );
        let pages = list_pages(&mut decoder);
        ensure!(!pages.is_empty(), "the TIFF file holds only a preview");
        Ok(Self { decoder, length, frames: pages.len() as u64, pages: pages.into_iter() })
    }

    fn read_page(&mut self, directory: usize, pool: &Pool) -> Result<RawImage> {
        let decoder = &mut self.decoder;
        decoder.seek_to_image(directory)?;
        let raster = describe_page(decoder)?;
        let compressed = decoder.find_tag_unsigned::<u16>(Tag::Compression)?.is_some_and(|code| code != 1);
        let capacity = self.length.saturating_mul(if compressed { MAX_COMPRESSION_RATIO } else { 1 });
        ensure_room(raster.shape, raster.bytes() as u64, capacity)?;
        if decoder.get_chunk_type() == ChunkType::Strip {
            return raster.load(pool, |bytes| decoder.read_image_bytes(bytes).context("bad TIFF strip"));
        }
        let tiles = Tiles::of(decoder, raster)?;
        ensure_room(raster.shape, tiles.bytes(), capacity)?;
        raster.load(pool, |bytes| tiles.read(decoder, bytes).context("bad TIFF tile"))
    }
}

impl Reader for TiffReader {
    fn format(&self) -> &'static str {
        "TIFF"
    }

    fn frames(&self) -> u64 {
        self.frames
    }

    fn next_frame(&mut self, pool: &Pool) -> Option<Frame> {
        let image = self.pages.next()?.and_then(|directory| self.read_page(directory, pool));
        // The DateTime tag has no zone and tells when the file was saved, so it is no frame's time.
        Some(Frame { metadata: Metadata::default(), image })
    }
}

/// ImageJ and tifffile can describe only the first image of a stack, and it is all the decoder sees.
fn is_stack_in_one_directory(decoder: &mut FileDecoder) -> bool {
    let description = decoder.get_tag_ascii_string(Tag::ImageDescription).unwrap_or_default();
    let imagej_stack = description.starts_with("ImageJ=")
        && description.lines().filter_map(|line| line.strip_prefix("images=")).any(|count| count != "1");
    !decoder.more_images() && imagej_stack || description.contains(r#""truncated": true"#)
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

fn describe_page(decoder: &mut FileDecoder) -> Result<Raster> {
    let (width, height) = decoder.dimensions()?;
    let shape = checked_shape(width.into(), height.into())?;
    let colour = decoder.colortype()?;
    let channels = count_channels(decoder, colour)?;
    let layout = decoder.image_buffer_layout()?;
    let number = number_type(layout.sample_format, colour.bit_depth())?;
    let raster = Raster { shape, number, channels, planar: layout.planes > 1 };
    // Given too small a buffer, the decoder leaves out planes in silence.
    ensure!(raster.bytes() == layout.complete_len, "the TIFF header contradicts itself");
    Ok(raster)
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

fn number_type(format: SampleFormat, bits: u8) -> Result<Number> {
    Ok(match (format, bits) {
        (SampleFormat::Uint, 8) => Number::U8,
        (SampleFormat::Uint, 16) => Number::U16,
        (SampleFormat::Uint, 32) => Number::U32,
        (SampleFormat::Uint, 64) => Number::U64,
        (SampleFormat::Int, 8) => Number::I8,
        (SampleFormat::Int, 16) => Number::I16,
        (SampleFormat::Int, 32) => Number::I32,
        (SampleFormat::Int, 64) => Number::I64,
        (SampleFormat::IEEEFP, 32) => Number::F32,
        (SampleFormat::IEEEFP, 64) => Number::F64,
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
