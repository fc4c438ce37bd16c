//! Maps physical values to 8-bit greys in which the sky's noise and faint objects show.

use crate::core::statistics::{median, sampled};

/// Enough pixels to place the sky to a hundredth of its noise.
const SAMPLES: usize = 1 << 15;
/// Where black and white lie, in sigmas from the sky.
const BLACK_SIGMAS: f32 = -3.0;
const WHITE_SIGMAS: f32 = 12.0;
/// A Gaussian's sigma over its median absolute deviation.
const SIGMA_PER_DEVIATION: f32 = 1.4826;

/// A linear map from physical values to greys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DisplayStretch {
    /// The value shown as 0.
    pub black: f32,
    /// The value shown as 255.
    pub white: f32,
}

impl DisplayStretch {
    /// Fits the sky of an image, or the whole range of one that has no noise.
    pub fn fit(pixels: &[f32]) -> Self {
        if let Some((sky, sigma)) = sky_and_sigma(pixels).filter(|&(_, sigma)| sigma > 0.0) {
            return Self { black: sky + BLACK_SIGMAS * sigma, white: sky + WHITE_SIGMAS * sigma };
        }
        let values = pixels.iter().copied().filter(|value| value.is_finite());
        Self {
            black: values.clone().reduce(f32::min).unwrap_or(0.0),
            white: values.reduce(f32::max).unwrap_or(0.0),
        }
    }

    /// One grey per pixel. Blank pixels are black.
    pub fn apply(self, pixels: &[f32]) -> Vec<u8> {
        let gain = 255.0 / (self.white - self.black);
        // The cast saturates, and takes NaN to 0.
        pixels.iter().map(|value| ((value - self.black) * gain + 0.5) as u8).collect()
    }
}

fn sky_and_sigma(pixels: &[f32]) -> Option<(f32, f32)> {
    let values = || sampled(pixels.iter().copied(), SAMPLES).filter(|value| value.is_finite());
    let sky = median(values())?;
    Some((sky, SIGMA_PER_DEVIATION * median(values().map(|value| (value - sky).abs()))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stretched(pixels: &[f32]) -> Vec<u8> {
        DisplayStretch::fit(pixels).apply(pixels)
    }

    #[test]
    fn a_bright_star_and_blanks_do_not_flatten_the_sky() {
        let greys = stretched(&[100.0, 99.0, 101.0, 98.0, 100.0, 1e9, f32::NAN, 99.0, 101.0]);
        assert_eq!([greys[0], greys[5], greys[6]], [51, 255, 0]);
        assert!(greys[2] - greys[0] > 10);
    }

    #[test]
    fn images_without_noise_use_their_range() {
        assert_eq!(stretched(&[0.0, 0.0, 0.0, 1.0, 5.0]), [0, 0, 0, 51, 255]);
        assert_eq!(stretched(&[7.0; 2]), [0, 0]);
        assert_eq!(stretched(&[f32::NAN; 2]), [0, 0]);
    }
}
