//! From a FITS data array to a frame's samples.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, ensure};

use super::header::FitsHeader;
use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, SampleEncoding, SampleType, Shape};

/// Wide samples are converted this many at a time, while they are still in the cache.
const BATCH: usize = 1 << 14;
/// The `BZERO` that marks unsigned 64-bit integers.
const UNSIGNED_64_ZERO: f64 = (1u64 << 63) as f64;

/// How an image's values are stored.
#[derive(Clone, Copy, Debug)]
pub struct PixelStorage {
    scale: f64,
    zero: f64,
    /// `BITPIX`: the bits in a sample, negated for floats.
    pub bits: i64,
    /// The stored integer that means "no value".
    pub blank: Option<i64>,
}

impl PixelStorage {
    pub fn of(header: &FitsHeader) -> Result<Self> {
        let keyword = if header.is_tiled() { "ZBITPIX" } else { "BITPIX" };
        let bits =
            header.integer(keyword).with_context(|| format!("the FITS header has no valid {keyword}"))?;
        ensure!(matches!(bits, 8 | 16 | 32 | 64 | -32 | -64), "{keyword} = {bits} is not a FITS sample type");
        let factor = |keyword, default| match header.card(keyword) {
            None => Ok(default),
            Some(card) => card
                .number()
                .filter(|&number| (number as f32).is_finite())
                .with_context(|| format!("{keyword} = {} is not a usable number", card.value)),
        };
        let (scale, zero) = (factor("BSCALE", 1.0)?, factor("BZERO", 0.0)?);
        ensure!(scale != 0.0, "BSCALE is 0, which would erase the image");
        let blank = header.integer("BLANK").or_else(|| header.integer("ZBLANK")).filter(|_| bits > 0);
        Ok(Self { scale, zero, bits, blank })
    }

    pub fn sample_bytes(&self) -> usize {
        self.bits.unsigned_abs() as usize / 8
    }

    /// Reads one plane.
    pub fn read(&self, stream: &mut impl Read, shape: Shape, pool: &BufferPool) -> Result<RawImage> {
        let Self { scale, zero, bits, blank } = *self;
        let encoding = self.encoding();
        let mut bytes = pool.take(shape.pixels() * encoding.sample.bytes())?;
        let integer = |stored: i64| match stored {
            _ if Some(stored) == blank => f64::NAN,
            // An f64 near 2^63 has no room for the low bits, which are all that a small value has.
            _ if zero == UNSIGNED_64_ZERO && scale == 1.0 => (stored ^ i64::MIN) as u64 as f64,
            _ => zero + scale * stored as f64,
        };
        match bits {
            32 => convert(stream, &mut bytes, |word| integer(i32::from_be_bytes(word).into())),
            64 => convert(stream, &mut bytes, |word| integer(i64::from_be_bytes(word))),
            -64 => convert(stream, &mut bytes, |word| zero + scale * f64::from_be_bytes(word)),
            _ => read_pixels(stream, &mut bytes),
        }?;
        Ok(RawImage { shape, encoding, bytes })
    }

    /// Narrow samples are left as they are, for a back end to convert. Wide ones become floats.
    fn encoding(&self) -> SampleEncoding {
        let sample = match self.bits {
            8 => SampleType::U8,
            16 => SampleType::I16BigEndian,
            -32 => SampleType::F32BigEndian,
            _ => return SampleEncoding::plain(SampleType::F32),
        };
        let blank = self.blank.and_then(|blank| blank.try_into().ok());
        SampleEncoding {
            scale: self.scale as f32,
            zero: self.zero as f32,
            blank,
            ..SampleEncoding::plain(sample)
        }
    }
}

fn read_pixels(stream: &mut impl Read, pixels: &mut [u8]) -> Result<()> {
    let result = stream.read_exact(pixels);
    let ended = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof);
    ensure!(!ended, "truncated: the file ends among the pixels");
    result.context("can't read the pixels")
}

/// Fills `floats` with the physical values of `N`-byte samples.
fn convert<const N: usize>(
    stream: &mut impl Read,
    floats: &mut [u8],
    physical: impl Fn([u8; N]) -> f64,
) -> Result<()> {
    let mut batch = vec![[0; N]; BATCH];
    for values in bytemuck::cast_slice_mut::<u8, f32>(floats).chunks_mut(BATCH) {
        read_pixels(stream, batch[..values.len()].as_flattened_mut())?;
        for (value, &sample) in values.iter_mut().zip(&batch) {
            *value = physical(sample) as f32;
        }
    }
    Ok(())
}
