//! `shift`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Measures how far the field has moved, to a fraction of a pixel, and blanks hot pixels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The most patches of stars or texture that are followed from frame to frame.
    #[schemars(range(min = 4, max = 256))]
    pub anchors: u32,
    /// Learn which pixels are hot, and blank them.
    pub mask_hot_pixels: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { anchors: 64, mask_hot_pixels: true }
    }
}
