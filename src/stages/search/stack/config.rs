//! The options of `stack`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::frame_store::MAX_WINDOW_FRAMES;
use crate::stages::common::motion::{PixelSpeed, Speed};

/// Sums overlapping windows of frames along every velocity, to find objects that no single frame shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Frames in a window. Four times as many reach half the brightness, at sixteen times the work.
    #[schemars(range(min = 8, max = MAX_WINDOW_FRAMES))]
    pub frames: u32,
    /// The fastest object, in pixels per frame at the median cadence, or with a unit: "3 px/s", "2 arcsec/min".
    pub max_speed: Speed,
    /// Arcseconds per pixel. Needed only for a speed given as an angle.
    #[schemars(range(min = 1e-6, max = 1e6))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixel_scale: Option<f64>,
    /// The most tracks that noise may form in 1,000 frames, on average. The threshold follows from it.
    #[schemars(range(min = 1e-30, max = 1000.0))]
    pub false_tracks: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self { frames: 32, max_speed: Speed::Number(2.0), pixel_scale: None, false_tracks: 0.1 }
    }
}

impl Config {
    /// Checks the speed and its unit.
    pub fn validate(&self) -> Result<(), String> {
        if self.speed_limit()?.pixels == 0.0 { Err("max_speed must be above 0".to_owned()) } else { Ok(()) }
    }

    pub(super) fn speed_limit(&self) -> Result<PixelSpeed, String> {
        PixelSpeed::new("max_speed", &self.max_speed, self.pixel_scale)
    }

    /// Frames in a window.
    pub(super) fn window(&self) -> usize {
        self.frames as usize
    }

    /// Frames from one search to the next.
    pub(super) fn hop(&self) -> usize {
        self.window() / 2
    }

    /// How many frames are stored. A candidate is also fitted on the window before its own.
    pub(super) fn slots(&self) -> usize {
        2 * self.window()
    }
}
