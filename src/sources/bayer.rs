//! Turns a Bayer mosaic into brightness, pixel for pixel.
//!
//! Weights of 1, 2, 1 along rows and along columns give every pixel the same mix of colours, a quarter
//! from each cell of the pattern, whatever the colour of the sky or a star, and shift no centroid.
//! They would also make a hot pixel look like a star, so such spikes are set aside and put back.

use anyhow::Result;

use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, SampleEncoding, SampleType, Shape};
use crate::core::statistics::{median, sampled};

/// A spike stands this many times higher than the typical excess: about 6 sigma.
const MIN_SPIKE_EXCESS: f32 = 9.0;
/// The excesses of a spike's four neighbours add up to less than this share of its own. Those of
/// the sharpest star, under the strongest filter, add up to more.
const MAX_NEIGHBOUR_EXCESS: f32 = 0.4;
/// The typical excess is estimated from about this many pixels.
const SAMPLES: usize = 4096;
/// The test for a spike reads pixels up to this far away.
const MARGIN: usize = 3;

/// The blended frame, in a buffer from `pool`.
pub fn blend(mosaic: &RawImage, pool: &BufferPool) -> Result<RawImage> {
    let shape = mosaic.shape;
    let mut values = mosaic.values()?;
    let spikes = find_spikes(&values, shape);
    spikes.iter().for_each(|&(pixel, excess)| values[pixel] -= excess);
    let mut bytes = pool.take(size_of_val(&values[..]))?;
    let blended: &mut [f32] = bytemuck::cast_slice_mut(&mut bytes);
    smooth(&values, shape, blended);
    spikes.iter().for_each(|&(pixel, excess)| blended[pixel] += excess);
    Ok(RawImage { shape, encoding: SampleEncoding::plain(SampleType::F32), bytes })
}

/// Each spike's index, and its excess over the nearest pixels of its own colour.
fn find_spikes(values: &[f32], Shape { width, height }: Shape) -> Vec<(usize, f32)> {
    let around =
        |pixel: usize, step: usize| [pixel - step, pixel + step, pixel - step * width, pixel + step * width];
    let excess =
        |pixel: usize| values[pixel] - around(pixel, 2).map(|other| values[other]).iter().sum::<f32>() / 4.0;
    let inner = |length: usize| MARGIN..length.saturating_sub(MARGIN);
    let pixels = || inner(height).flat_map(|row| inner(width).map(move |column| row * width + column));
    let is_inner =
        |pixel: &usize| inner(height).contains(&(pixel / width)) && inner(width).contains(&(pixel % width));
    let sample = sampled(0..values.len(), SAMPLES).filter(is_inner).map(|pixel| excess(pixel).abs());
    let threshold =
        MIN_SPIKE_EXCESS * median(sample.filter(|excess| excess.is_finite())).unwrap_or(f32::INFINITY);
    let mut spikes = Vec::new();
    pixels().for_each(|pixel| {
        let own = excess(pixel);
        if own > threshold && around(pixel, 1).map(excess).iter().sum::<f32>() < MAX_NEIGHBOUR_EXCESS * own {
            spikes.push((pixel, own));
        }
    });
    spikes
}

fn smooth(values: &[f32], Shape { width, height }: Shape, smoothed: &mut [f32]) {
    let row = |index: usize| &values[index * width..][..width];
    let mut sums = vec![0.0; width];
    for (y, out) in smoothed.chunks_mut(width).enumerate() {
        let [above, below] = neighbours(y, height).map(row);
        for (((sum, above), own), below) in sums.iter_mut().zip(above).zip(row(y)).zip(below) {
            *sum = above + 2.0 * own + below;
        }
        for (x, out) in out.iter_mut().enumerate() {
            let [left, right] = neighbours(x, width);
            *out = (sums[left] + 2.0 * sums[x] + sums[right]) / 16.0;
        }
    }
}

/// The indices on either side, mirrored at the ends, which keeps their colour.
fn neighbours(index: usize, length: usize) -> [usize; 2] {
    let last = length - 1;
    [index.abs_diff(1).min(last), if index < last { index + 1 } else { last.saturating_sub(1) }]
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIDE: usize = 21;

    fn blended(value: impl Fn(usize, usize) -> f32) -> Vec<f32> {
        let pool = BufferPool::on_heap();
        let values: Vec<f32> = (0..SIDE * SIDE).map(|pixel| value(pixel % SIDE, pixel / SIDE)).collect();
        let mut bytes = pool.take(size_of_val(&values[..])).unwrap();
        bytes.copy_from_slice(bytemuck::cast_slice(&values));
        let shape = Shape { width: SIDE, height: SIDE };
        blend(&RawImage { shape, encoding: SampleEncoding::plain(SampleType::F32), bytes }, &pool)
            .unwrap()
            .values()
            .unwrap()
    }

    fn response(x: usize, y: usize) -> f32 {
        [[0.5, 1.0], [1.0, 0.25]][y % 2][x % 2]
    }

    #[test]
    fn the_pattern_goes_and_a_hot_pixel_stays_sharp() {
        let mut expected = vec![1100.0; SIDE * SIDE];
        expected[9 * SIDE + 8] += 500.0;
        assert_eq!(
            blended(|x, y| 1600.0 * response(x, y) + if (x, y) == (8, 9) { 500.0 } else { 0.0 }),
            expected
        );
    }

    #[test]
    fn a_star_looks_the_same_under_every_colour() {
        let peak = |(at_x, at_y): (usize, usize)| {
            let squared = |x: usize, y: usize| (x.abs_diff(at_x).pow(2) + y.abs_diff(at_y).pow(2)) as f32;
            let star = blended(|x, y| 1000.0 * response(x, y) * (-squared(x, y) / (2.0 * 1.5 * 1.5)).exp());
            let peak = star[at_y * SIDE + at_x];
            assert!(star.iter().all(|&value| value <= peak));
            peak
        };
        // In the mosaic, these differ by a factor of 4.
        let peaks = [(10, 10), (11, 10), (11, 11)].map(peak);
        assert!(peaks.iter().all(|peak| (peak / peaks[0] - 1.0).abs() < 0.1), "{peaks:?}");
    }
}
