//! Finds out whether a camera gives its rows or its columns offsets, which `whiten` then takes off every frame.
//!
//! Noise makes a line brighter than the next as often as darker, and an offset does not.

use crate::core::statistics::sampled;
use crate::stages::common::image_view::{ImageView, median};

/// So many lines are compared with the next, each at so many places.
const LINES: usize = 64;
const PLACES: usize = 64;
/// The typical line's imbalance, in sigma, from which they have offsets. Noise gives 0.7, and offsets of a third
/// of it 1.5.
const MIN_IMBALANCE: f32 = 1.4;

/// Whether the rows have offsets, and whether the columns have.
pub fn has_offsets(image: ImageView) -> [bool; 2] {
    let (width, height) = (image.shape.width, image.shape.height);
    [is_banded(height, width, |y, x| image.at(x, y)), is_banded(width, height, |x, y| image.at(x, y))]
}

/// `read(line, place)` gives a pixel.
fn is_banded(lines: usize, length: usize, read: impl Fn(i32, i32) -> f32) -> bool {
    // The step from one line to the next, less what a wide star's slope adds to it.
    let step = |line: i32, place: i32| {
        3.0 * (read(line, place) - read(line - 1, place)) - (read(line + 1, place) - read(line - 2, place))
    };
    let imbalance = |line: usize| {
        let steps = sampled(0..length, PLACES).map(|place| step(line as i32, place as i32));
        let signs: Vec<f32> = steps.filter(|step| step.abs() > 0.0).map(f32::signum).collect();
        signs.iter().sum::<f32>().abs() / (signs.len() as f32).sqrt()
    };
    median(sampled(2..lines.saturating_sub(1), LINES).map(imbalance)) > MIN_IMBALANCE
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_distr::StandardNormal;
    use rand_pcg::Pcg64;

    use super::*;
    use crate::core::frame::Shape;

    #[test]
    fn offsets_of_half_the_noise_are_seen_and_a_gradient_or_a_horizon_is_none() {
        let (shape, mut random) = (Shape { width: 200, height: 150 }, Pcg64::seed_from_u64(1));
        let mut draws =
            |count: usize| Vec::from_iter((0..count).map(|_| random.sample::<f32, _>(StandardNormal)));
        let (noise, offsets) = (draws(shape.pixels()), draws(shape.width));
        let found = |added: &dyn Fn(usize, usize) -> f32| {
            let pixel =
                |(index, noise): (usize, &f32)| noise + added(index % shape.width, index / shape.width);
            has_offsets(ImageView::new(&Vec::from_iter(noise.iter().enumerate().map(pixel)), shape))
        };
        assert_eq!(found(&|_, y| 0.5 * offsets[y]), [true, false]);
        assert_eq!(found(&|x, _| 0.5 * offsets[x]), [false, true]);
        assert_eq!(found(&|x, y| 0.5 * (x + y) as f32 + if y > 100 { 50.0 } else { 0.0 }), [false; 2]);
    }
}
