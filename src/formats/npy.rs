//! NumPy's `.npy`: a Python dictionary that describes an array, and then its numbers.
//!
//! One axis is a row, two are rows and columns, and three are frames, rows and columns.
//! `npyz` parses the header. The numbers are read here, a frame at a time, straight into its buffer.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::raster::{NumberType, RasterLayout};
use super::reader::{DecodedFrame, FrameMetadata, FrameReader, checked_shape, ensure_file_holds};
use crate::core::buffer::{BufferPool, zeroed};
use crate::core::frame::{RawImage, Shape};

const REMEDY: &str = "save it with .astype('float32')";
const NATIVE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };
const SIGNATURE: &[u8] = b"\x93NUMPY";
/// The numbers start at a multiple of this.
const ALIGNMENT: usize = 64;
/// Only arrays of records have a longer header.
const MAX_HEADER_BYTES: u32 = 1 << 16;
/// Only arrays of records have more brackets. The parser takes exponential time on nested ones.
const MAX_BRACKETS: usize = 4;
/// In Fortran order every frame is spread over the whole file, so this much is gathered in one reading.
const GATHERED_BYTES: usize = 128 << 20;

pub(super) struct NpyReader {
    file: BufReader<File>,
    /// Where the numbers are in the file.
    data: Range<u64>,
    raster: RasterLayout,
    /// Whether the byte order is not the host's.
    swapped: bool,
    fortran_order: bool,
    /// The positions of the frames still to be read. Damage ends them early.
    positions: Range<u64>,
    /// In Fortran order: some frames, and their samples in C order.
    gathered: (Range<u64>, Vec<u8>),
}

impl NpyReader {
    pub fn open(file: File, length: u64) -> Result<Self> {
        let mut file = BufReader::new(file);
        let header = read_header(&mut file)?;
        let (number, swapped) = number_type(header.dtype())?;
        let (frames, height, width) = match *header.shape() {
            [width] => (1, 1, width),
            [height, width] => (1, height, width),
            [frames, height, width] => (frames, height, width),
            ref axes => bail!("the array has {} axes; save it with 1, 2 or 3", axes.len()),
        };
        ensure!(frames > 0, "the array has no frames");
        let raster =
            RasterLayout { shape: checked_shape(width, height)?, number, channels: 1, planar: false };
        let (data, fortran_order) = (file.stream_position()?..length, header.order() == Order::Fortran);
        Ok(Self {
            file,
            data,
            raster,
            swapped,
            fortran_order,
            positions: 0..frames,
            gathered: (0..0, Vec::new()),
        })
    }

    fn read_frame(&mut self, position: u64, pool: &BufferPool) -> Result<RawImage> {
        let raster = self.raster;
        let spanned = if self.fortran_order { self.positions.end } else { position + 1 };
        let available = self.data.end.saturating_sub(self.data.start);
        ensure_file_holds(raster.shape, spanned.saturating_mul(raster.bytes() as u64), available)?;
        if self.fortran_order && !self.gathered.0.contains(&position) {
            self.gather(position)?;
        }
        raster.load(pool, |bytes| {
            if self.fortran_order {
                let (frames, samples) = &self.gathered;
                bytes.copy_from_slice(
                    &samples[(position - frames.start) as usize * bytes.len()..][..bytes.len()],
                );
            } else {
                self.file.read_exact(bytes)?;
            }
            if self.swapped {
                bytes.chunks_exact_mut(raster.number.bytes()).for_each(<[u8]>::reverse);
            }
            Ok(())
        })
    }

    /// Reads frames from `first` on, where the frame varies fastest and the column slowest.
    fn gather(&mut self, first: u64) -> Result<()> {
        let (Shape { width, height }, size) = (self.raster.shape, self.raster.number.bytes());
        let count = (self.positions.end - first).min((GATHERED_BYTES / self.raster.bytes()).max(1) as u64);
        let mut samples = zeroed(count as usize * self.raster.bytes())?;
        let mut of_one_pixel = zeroed(count as usize * size)?;
        self.file.seek(SeekFrom::Start(self.data.start + first * size as u64))?;
        for pixel in (0..width).flat_map(|x| (0..height).map(move |y| y * width + x)) {
            self.file.read_exact(&mut of_one_pixel)?;
            self.file.seek_relative((self.positions.end - count) as i64 * size as i64)?;
            for (frame, sample) in of_one_pixel.chunks_exact(size).enumerate() {
                samples[(frame * width * height + pixel) * size..][..size].copy_from_slice(sample);
            }
        }
        self.gathered = (first..first + count, samples);
        Ok(())
    }
}

impl FrameReader for NpyReader {
    fn format(&self) -> &'static str {
        "NumPy"
    }

    fn frames(&self) -> Option<u64> {
        Some(self.positions.end)
    }

    fn whole_frames(&mut self) -> Option<u64> {
        let present = self.data.end.saturating_sub(self.data.start) / self.raster.bytes() as u64;
        let is_cut_across = self.fortran_order && present < self.positions.end;
        Some(if is_cut_across { 0 } else { present.min(self.positions.end) })
    }

    fn seek(&mut self, position: u64) -> bool {
        let offset = self.data.start + position * self.raster.bytes() as u64;
        self.file.seek(SeekFrom::Start(offset)).inspect(|_| self.positions.start = position).is_ok()
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let position = self.positions.next()?;
        let image = self.read_frame(position, pool).inspect_err(|_| self.positions.start = u64::MAX);
        Some(DecodedFrame { metadata: FrameMetadata::default(), image })
    }
}

/// Reads the header. `npyz` would allocate whatever length it claims, so that is checked first.
fn read_header(file: &mut impl Read) -> Result<NpyHeader> {
    let mut read =
        |bytes: &mut [u8]| file.read_exact(bytes).context("truncated: the file ends in the .npy header");
    let (mut start, mut length) = ([0; SIGNATURE.len() + 2], [0; 4]);
    read(&mut start)?;
    match start[SIGNATURE.len()] {
        1 => read(&mut length[..2])?,
        2 | 3 => read(&mut length)?,
        version => bail!("version {version} of the .npy format is not supported"),
    }
    let length = u32::from_le_bytes(length);
    ensure!(length <= MAX_HEADER_BYTES, "the .npy header claims to be {length} bytes long");
    let mut text = vec![0; length as usize];
    read(&mut text)?;
    let text = normalise_header(&String::from_utf8_lossy(&text));
    let brackets = text.matches(['(', '[', '{']).count();
    ensure!(brackets <= MAX_BRACKETS, "the array does not hold plain numbers; {REMEDY}");
    let header = [SIGNATURE, &[3, 0], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    NpyHeader::from_reader(&header[..]).map_err(|error| {
        // What follows the cause is the parser's own detail, and quotes the whole header.
        let message = error.to_string();
        anyhow!("bad .npy header: {}; {REMEDY}", message.split([':', '\n']).next().unwrap_or_default())
    })
}

/// Respells what other writers put in a header and `npyz` refuses: line breaks, padding with zeros,
/// Python 2's `L` after an integer, and a number type with no explicit byte order.
fn normalise_header(text: &str) -> String {
    let text = text.replace(|letter: char| letter.is_whitespace() || letter == '\0', "");
    let text = text.replace('"', "'").replace("L,", ",").replace("L)", ")");
    match text.split_once("'descr':'").map(|(before, rest)| (before, rest.trim_start_matches(['|', '=']))) {
        Some((before, rest)) if rest.starts_with(['b', 'i', 'u', 'f']) => {
            format!("{before}'descr':'{NATIVE_ORDER}{rest}")
        }
        _ => text,
    }
}

/// The type of the samples, and whether their bytes must be swapped.
fn number_type(dtype: DType) -> Result<(NumberType, bool)> {
    let DType::Plain(dtype) = dtype else { bail!("the array does not hold plain numbers; {REMEDY}") };
    let number = match (dtype.type_char(), dtype.size_field()) {
        (TypeChar::Bool | TypeChar::Uint, 1) => NumberType::U8,
        (TypeChar::Uint, 2) => NumberType::U16,
        (TypeChar::Uint, 4) => NumberType::U32,
        (TypeChar::Uint, 8) => NumberType::U64,
        (TypeChar::Int, 1) => NumberType::I8,
        (TypeChar::Int, 2) => NumberType::I16,
        (TypeChar::Int, 4) => NumberType::I32,
        (TypeChar::Int, 8) => NumberType::I64,
        (TypeChar::Float, 2) => NumberType::F16,
        (TypeChar::Float, 4) => NumberType::F32,
        (TypeChar::Float, 8) => NumberType::F64,
        _ => bail!("the dtype \"{dtype}\" is not supported; {REMEDY}"),
    };
    Ok((number, dtype.endianness() != Endianness::of_machine()))
}

/// All that comes before the numbers. `npyz` would space and pad it differently, which changes the files.
pub(super) fn header(dtype: &str, fortran_order: bool, axes: &[usize]) -> Vec<u8> {
    let order = if fortran_order { "True" } else { "False" };
    let axes: String = axes.iter().map(|length| format!("{length}, ")).collect();
    let text = format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': ({axes})}}");
    let before = SIGNATURE.len() + 4;
    let length = (before + text.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let padded = format!("{text:<0$}\n", length - 1);
    [SIGNATURE, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
}

/// Writes an array of 32-bit floats, with a row of the image for each of its rows.
pub fn write_f32(path: &Path, shape: Shape, pixels: &[f32]) -> Result<()> {
    let mut file = File::create(path)?;
    file.write_all(&header(&format!("{NATIVE_ORDER}f4"), false, &[shape.height, shape.width]))?;
    Ok(file.write_all(bytemuck::cast_slice(pixels))?)
}
