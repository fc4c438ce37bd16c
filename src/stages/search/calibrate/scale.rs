//! Brings a dark to the scale of the frame that it is subtracted from.
//!
//! PixInsight and Siril save floats from 0 to 1, where a camera writes counts. No header says so reliably.

use crate::core::frame::RawImage;
use crate::core::statistics::{median, sampled};

/// The count that 1 stands for, in 8-bit and in 16-bit frames.
const FULL_SCALES: [f32; 2] = [255.0, 65535.0];
/// A frame's level includes its dark's. This much more is allowed for a sensor that has cooled since.
const MAX_DARK_SHARE: f32 = 2.0;
/// How many pixels are sampled.
const SAMPLES: usize = 1000;

/// What an image's values show of their unit.
#[derive(Clone, Copy, Debug)]
pub struct ValueScale {
    /// The median.
    level: f32,
    /// The largest count that its camera gives, or `None` if its values run from 0 to 1.
    full_scale: Option<f32>,
}

impl ValueScale {
    pub fn of_master(pixels: &[f32]) -> Self {
        let largest = pixels.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        // A median of counts may end in a half.
        let is_normalised = largest <= 1.0 && pixels.iter().any(|value| (2.0 * value).fract().abs() > 0.0);
        Self {
            level: median(sampled(pixels.iter().copied(), SAMPLES)).unwrap_or(0.0),
            full_scale: (!is_normalised).then_some(FULL_SCALES[usize::from(largest > FULL_SCALES[0])]),
        }
    }

    pub fn of_light(image: &RawImage) -> Self {
        let bytes = image.encoding.sample.bytes();
        let value = |stored| {
            let mut value = [0.0];
            image.encoding.decode(stored, &mut value);
            value[0]
        };
        let seen =
            Self::of_master(&Vec::from_iter(sampled(image.bytes.chunks_exact(bytes), SAMPLES).map(value)));
        // A sample misses the stars, so only the type tells the depth.
        Self { full_scale: seen.full_scale.map(|_| FULL_SCALES[usize::from(bytes > 1)]), ..seen }
    }

    /// What a dark of this scale is multiplied by, to be subtracted from `frame`.
    pub fn factor_for(self, frame: Self) -> f32 {
        let fits = |factor: &f32| factor * self.level <= MAX_DARK_SHARE * frame.level;
        let factor = match (self.full_scale, frame.full_scale) {
            // Small values in the frame's own unit would not fit under it.
            (None, Some(full_scale)) => Some(full_scale).filter(fits),
            (Some(full_scale), None) if !fits(&1.0) => {
                [full_scale, FULL_SCALES[1]].map(f32::recip).into_iter().find(fits)
            }
            _ => None,
        };
        factor.unwrap_or(1.0)
    }
}
