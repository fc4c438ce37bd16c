//! Turns what a picture decoder gives, of any number type and channels, into one value per pixel.

use anyhow::Result;
use bytemuck::Pod;
use half::f16;

use crate::core::buffer::{BufferPool, zeroed};
use crate::core::frame::{RawImage, SampleEncoding, SampleType, Shape};

/// The type of a decoded sample, in the host's byte order.
#[derive(Clone, Copy, Debug)]
pub enum NumberType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    F32,
    F64,
}

impl NumberType {
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

/// How a decoder lays out a picture.
#[derive(Clone, Copy, Debug)]
pub struct RasterLayout {
    pub shape: Shape,
    pub number: NumberType,
    /// Grey, grey and alpha, RGB, or RGB and alpha: 1 to 4.
    pub channels: usize,
    /// Whether each channel is a whole plane, and not interleaved with the others.
    pub planar: bool,
}

impl RasterLayout {
    /// The size of the decoded picture in bytes.
    pub fn bytes(&self) -> usize {
        self.shape.pixels() * self.channels * self.number.bytes()
    }

    /// Has `decode` fill [`Self::bytes`] bytes: the frame's own buffer, if a back end can convert the samples.
    pub fn load(&self, pool: &BufferPool, decode: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<RawImage> {
        let sample = match (self.channels, self.number) {
            (1, NumberType::U8) => SampleType::U8,
            (1, NumberType::U16) => SampleType::U16,
            (1, NumberType::F32) => SampleType::F32,
            _ => return self.load_as_floats(pool, decode),
        };
        let mut bytes = pool.take(self.bytes())?;
        decode(&mut bytes)?;
        Ok(RawImage { shape: self.shape, encoding: SampleEncoding::plain(sample), bytes })
    }

    fn load_as_floats(
        &self,
        pool: &BufferPool,
        decode: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<RawImage> {
        // Allocated as words, to be aligned for every number type.
        let mut scratch = zeroed::<u64>(self.bytes().div_ceil(8))?;
        let decoded = &mut bytemuck::cast_slice_mut(&mut scratch)[..self.bytes()];
        decode(decoded)?;
        let mut bytes = pool.take(self.shape.pixels() * size_of::<f32>())?;
        let grey = bytemuck::cast_slice_mut(&mut bytes);
        match self.number {
            NumberType::U8 => self.average::<u8>(decoded, grey, f64::from),
            NumberType::I8 => self.average::<i8>(decoded, grey, f64::from),
            NumberType::U16 => self.average::<u16>(decoded, grey, f64::from),
            NumberType::I16 => self.average::<i16>(decoded, grey, f64::from),
            NumberType::U32 => self.average::<u32>(decoded, grey, f64::from),
            NumberType::I32 => self.average::<i32>(decoded, grey, f64::from),
            NumberType::U64 => self.average::<u64>(decoded, grey, |sample| sample as f64),
            NumberType::I64 => self.average::<i64>(decoded, grey, |sample| sample as f64),
            NumberType::F16 => self.average(decoded, grey, |bits| f16::from_bits(bits).to_f64()),
            NumberType::F32 => self.average::<f32>(decoded, grey, f64::from),
            NumberType::F64 => self.average::<f64>(decoded, grey, f64::from),
        }
        Ok(RawImage { shape: self.shape, encoding: SampleEncoding::plain(SampleType::F32), bytes })
    }

    /// The mean of each pixel's channels, alpha aside.
    fn average<T: Pod>(&self, decoded: &[u8], grey: &mut [f32], widen: impl Fn(T) -> f64) {
        let samples: &[T] = bytemuck::cast_slice(decoded);
        let colours = if self.channels < 3 { 1 } else { 3 };
        let (pixel_step, channel_step) = if self.planar { (1, grey.len()) } else { (self.channels, 1) };
        for (pixel, value) in grey.iter_mut().enumerate() {
            let channel = |index| widen(samples[pixel * pixel_step + index * channel_step]);
            *value = ((0..colours).map(channel).sum::<f64>() / colours as f64) as f32;
        }
    }
}
