//! The options of `stack`.

use std::iter::successors;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::frame_store::{FrameStoreLayout, MAX_STORED_FRAMES, MAX_WINDOW_FRAMES};
use crate::core::frame::Shape;
use crate::stages::common::motion::{PixelSpeed, Speed};

/// In a window of more than this many of the shortest, an object at the threshold is too faint to give a seed.
const MAX_STORED_WINDOWS: usize = 16;

/// Sums overlapping windows of frames along every velocity, to find objects that no single frame shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Frames in the shortest window, in which every velocity is searched. Twice as many take four times the work.
    #[schemars(range(min = 8, max = MAX_WINDOW_FRAMES))]
    pub frames: u32,
    /// The most that the stored frames may take, as in "4 GB". It bounds the longest window, which is 1.5 to 16 of the shortest.
    #[schemars(with = "String")]
    pub memory: ByteSize,
    /// The fastest object, in pixels per frame at the median cadence, or with a unit: "3 px/s", "2 arcsec/min".
    pub max_speed: Speed,
    /// Arcseconds per pixel. Needed only for a speed given as an angle.
    #[schemars(range(min = 1e-6, max = 1e6))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixel_scale: Option<f64>,
    /// The most tracks that noise may form in 1,000 frames, on average. The threshold follows from it.
    #[schemars(range(min = 1e-30, max = 1000.0))]
    pub false_tracks: f64,
    /// A motion to search more deeply, at any speed: columns and rows per frame against the stars, as in [0.4, -3].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub velocity: Option<[f64; 2]>,
    /// The same on the sky: arcseconds per minute, and degrees from north through east. Needs a plate solution.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sky_motion: Option<[f64; 2]>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            frames: 32,
            memory: ByteSize::gib(1),
            max_speed: Speed::Number(2.0),
            pixel_scale: None,
            false_tracks: 0.1,
            velocity: None,
            sky_motion: None,
        }
    }
}

impl Config {
    /// Checks the speeds and their units.
    pub fn validate(&self) -> Result<(), String> {
        if self.sky_motion.is_some_and(|[rate, _]| rate <= 0.0) {
            return Err("sky_motion is [rate, angle], and its rate must be above 0".to_owned());
        }
        if self.speed_limit()?.pixels == 0.0 { Err("max_speed must be above 0".to_owned()) } else { Ok(()) }
    }

    pub(super) fn speed_limit(&self) -> Result<PixelSpeed, String> {
        PixelSpeed::new("max_speed", &self.max_speed, self.pixel_scale)
    }

    /// Frames in the shortest window.
    pub(super) fn window(&self) -> usize {
        self.frames as usize
    }

    /// Frames from one search to the next.
    pub(super) fn hop(&self) -> usize {
        self.window() / 2
    }

    /// How many frames of this shape are stored.
    pub(super) fn slots(&self, shape: Shape) -> usize {
        let frame_bytes = 2 * FrameStoreLayout::new(shape, 1).length() as u64;
        let most = (MAX_STORED_WINDOWS * self.window()).min(MAX_STORED_FRAMES) as u64;
        ((self.memory.as_u64() / frame_bytes).min(most) as usize).max(self.window() + self.hop())
    }

    /// The frames in each length of window, the shortest first. Each has twice as many as the last, up to all that are stored.
    pub(super) fn window_sizes(&self, shape: Shape) -> Vec<usize> {
        let slots = self.slots(shape);
        successors(Some(self.window()), |&size| (size < slots).then(|| slots.min(2 * size))).collect()
    }
}
