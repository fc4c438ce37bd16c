//! NumPy's `.npy`: a Python dictionary that describes an array, and then its numbers.
//!
//! One axis is a row, two are rows and columns, and three are frames, rows and columns.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::raster::{NumberType, RasterLayout};
use super::{DecodedFrame, FrameCursor, FrameMetadata, FrameReader, checked_shape, ensure_room};
use crate::core::buffer::{BufferPool, zeroed};
use crate::core::frame::{RawImage, Shape};

const SIGNATURE: &[u8] = b"\x93NUMPY";
/// The numbers start at a multiple of this.
const ALIGNMENT: usize = 64;
/// Only arrays of records have a longer header.
const MOST_HEADER_BYTES: u32 = 1 << 16;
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
    frames: u64,
    playhead: FrameCursor,
    /// In Fortran order: some frames, and their samples in C order.
    gathered: (Range<u64>, Vec<u8>),
}

impl NpyReader {
    pub fn open(file: File, length: u64) -> Result<Self> {
        let mut file = BufReader::new(file);
        let header = read_header(&mut file)?;
        let (number, swapped) = number_type(&header)?;
        let (frames, height, width) = match axes(&header).context("the .npy header has no valid shape")?[..] {
            [width] => (1, 1, width),
            [height, width] => (1, height, width),
            [frames, height, width] => (frames, height, width),
            ref axes => bail!("the array has {} axes; save it with 1, 2 or 3", axes.len()),
        };
        ensure!(frames > 0, "the array has no frames");
        let fortran_order = match entry(&header, "fortran_order") {
            Some(rest) if rest.starts_with("True") => true,
            Some(rest) if rest.starts_with("False") => false,
            _ => bail!("the .npy header has no valid fortran_order"),
        };
        let raster =
            RasterLayout { shape: checked_shape(width, height)?, number, channels: 1, planar: false };
        let data = file.stream_position()?..length;
        Ok(Self {
            file,
            data,
            raster,
            swapped,
            fortran_order,
            frames,
            playhead: FrameCursor::default(),
            gathered: (0..0, vec![]),
        })
    }

    fn sample_bytes(&self) -> usize {
        self.raster.bytes() / self.raster.shape.pixels()
    }

    fn read_frame(&mut self, position: u64, pool: &BufferPool) -> Result<RawImage> {
        let raster = self.raster;
        let spanned = if self.fortran_order { self.frames } else { position + 1 };
        let room = self.data.end.saturating_sub(self.data.start);
        ensure_room(raster.shape, spanned.saturating_mul(raster.bytes() as u64), room)?;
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
                bytes.chunks_exact_mut(self.sample_bytes()).for_each(<[u8]>::reverse);
            }
            Ok(())
        })
    }

    /// Reads frames from `first` on, where the frame varies fastest and the column slowest.
    fn gather(&mut self, first: u64) -> Result<()> {
        let (Shape { width, height }, size) = (self.raster.shape, self.sample_bytes());
        let count = (self.frames - first).min((GATHERED_BYTES / self.raster.bytes()).max(1) as u64);
        let mut samples = zeroed(count as usize * self.raster.bytes())?;
        let mut of_one_pixel = zeroed(count as usize * size)?;
        self.file.seek(SeekFrom::Start(self.data.start + first * size as u64))?;
        for pixel in (0..width).flat_map(|x| (0..height).map(move |y| y * width + x)) {
            self.file.read_exact(&mut of_one_pixel)?;
            self.file.seek_relative((self.frames - count) as i64 * size as i64)?;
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
        Some(self.frames)
    }

    fn next_frame(&mut self, pool: &BufferPool) -> Option<DecodedFrame> {
        let position = self.playhead.advance(self.frames)?;
        let image = self.read_frame(position, pool).inspect_err(|_| self.playhead.break_off());
        Some(DecodedFrame { metadata: FrameMetadata::default(), image })
    }
}

/// The dictionary, without spaces and with one kind of quote.
fn read_header(file: &mut impl Read) -> Result<String> {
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
    ensure!(length <= MOST_HEADER_BYTES, "the .npy header claims to be {length} bytes long");
    let mut text = vec![0; length as usize];
    read(&mut text)?;
    Ok(String::from_utf8_lossy(&text).replace(char::is_whitespace, "").replace('"', "'"))
}

/// The header from the value of `key` on.
fn entry<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    Some(header.split_once(&format!("'{key}':"))?.1)
}

fn axes(header: &str) -> Option<Vec<u64>> {
    let (tuple, _) = entry(header, "shape")?.strip_prefix('(')?.split_once(')')?;
    // Python 2 marked its long integers.
    tuple.split_terminator(',').map(|length| length.trim_end_matches('L').parse().ok()).collect()
}

/// The type of the samples, and whether their bytes must be swapped.
fn number_type(header: &str) -> Result<(NumberType, bool)> {
    const REMEDY: &str = "save it with .astype('float32')";
    let quoted = entry(header, "descr").and_then(|rest| rest.strip_prefix('\'')?.split_once('\''));
    let (dtype, _) = quoted.with_context(|| format!("the array does not hold plain numbers; {REMEDY}"))?;
    let number = match dtype.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "u1" => NumberType::U8,
        "i1" => NumberType::I8,
        "u2" => NumberType::U16,
        "i2" => NumberType::I16,
        "u4" => NumberType::U32,
        "i4" => NumberType::I32,
        "u8" => NumberType::U64,
        "i8" => NumberType::I64,
        "f2" => NumberType::F16,
        "f4" => NumberType::F32,
        "f8" => NumberType::F64,
        _ => bail!("the dtype {dtype:?} is not supported; {REMEDY}"),
    };
    Ok((number, dtype.starts_with(if cfg!(target_endian = "little") { '>' } else { '<' })))
}

/// All that comes before the numbers.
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
    let dtype = if cfg!(target_endian = "little") { "<f4" } else { ">f4" };
    let mut file = File::create(path)?;
    file.write_all(&header(dtype, false, &[shape.height, shape.width]))?;
    Ok(file.write_all(bytemuck::cast_slice(pixels))?)
}
