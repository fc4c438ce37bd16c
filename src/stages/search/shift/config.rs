//! The options of `shift`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::stages::common::state::MAX_REFERENCE_STARS;

/// Follows the field through shifts, rotation and lens distortion, and blanks hot pixels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The most patches of stars or texture that are followed from frame to frame.
    #[schemars(range(min = 8, max = MAX_REFERENCE_STARS))]
    pub anchors: u32,
    /// Learn which pixels are hot, and blank them.
    pub mask_hot_pixels: bool,
    /// The camera is fixed to the ground: hold the field still, but follow stars that shake or drift quickly,
    /// and search frames that show none.
    pub fixed_camera: bool,
    /// Take the field to hold still, whatever its stars do and whether or not there are any.
    pub hold_still: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { anchors: 64, mask_hot_pixels: true, fixed_camera: false, hold_still: false }
    }
}

impl Config {
    /// Whether the camera does not follow the sky.
    pub fn is_fixed(&self) -> bool {
        self.fixed_camera || self.hold_still
    }
}
