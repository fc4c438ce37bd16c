//! Gives frames that differ by a few rows or columns the size of their sequence.
//!
//! Some cameras and archives trim each frame by itself. Pixels keep their positions, so nothing is mapped back.

use anyhow::Result;

use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, SampleEncoding, SampleType, Shape};

/// Sides that differ by no more than this many pixels, and this share of their length, count as the same.
const MAX_DIFFERENCE: usize = 32;
const MAX_DIFFERENCE_SHARE: f64 = 0.08;

/// Whether frames of these shapes can share a sequence.
pub fn are_alike(one: Shape, other: Shape) -> bool {
    let is_near = |a: usize, b: usize| {
        a.abs_diff(b) <= MAX_DIFFERENCE.min((MAX_DIFFERENCE_SHARE * a.max(b) as f64) as usize)
    };
    is_near(one.width, other.width) && is_near(one.height, other.height)
}

/// The frame with its last rows and columns cut off, or with blank ones added.
pub fn resized(image: &RawImage, shape: Shape, pool: &BufferPool) -> Result<RawImage> {
    let stored_rows = image.bytes.chunks(image.shape.width * image.encoding.sample.bytes());
    if shape.width <= image.shape.width && shape.height <= image.shape.height {
        let row_bytes = shape.width * image.encoding.sample.bytes();
        let mut bytes = pool.take(row_bytes * shape.height)?;
        bytes
            .chunks_mut(row_bytes)
            .zip(stored_rows)
            .for_each(|(row, stored)| row.copy_from_slice(&stored[..row_bytes]));
        return Ok(RawImage { shape, encoding: image.encoding, bytes });
    }
    // Only floats are sure to have a value for a blank.
    let mut bytes = pool.take(shape.pixels() * size_of::<f32>())?;
    let pixels: &mut [f32] = bytemuck::cast_slice_mut(&mut bytes);
    pixels.fill(f32::NAN);
    pixels
        .chunks_mut(shape.width)
        .zip(stored_rows)
        .for_each(|(row, stored)| image.encoding.decode(stored, row));
    Ok(RawImage { shape, encoding: SampleEncoding::plain(SampleType::F32), bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pixels_keep_their_positions_and_added_ones_are_blank() {
        let pool = BufferPool::on_heap();
        let mut bytes = pool.take(6).unwrap();
        bytes.copy_from_slice(&[1, 2, 3, 4, 5, 6]);
        let image = RawImage {
            shape: Shape { width: 3, height: 2 },
            encoding: SampleEncoding::plain(SampleType::U8),
            bytes,
        };
        let values = |width, height| {
            format!("{:?}", resized(&image, Shape { width, height }, &pool).unwrap().values().unwrap())
        };
        assert_eq!(values(2, 2), "[1.0, 2.0, 4.0, 5.0]");
        assert_eq!(values(2, 3), "[1.0, 2.0, 4.0, 5.0, NaN, NaN]");
        assert_eq!(values(4, 1), "[1.0, 2.0, 3.0, NaN]");
    }
}
