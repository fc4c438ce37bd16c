//! `detect`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Finds star-shaped peaks in the whitened frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The least significance of a detection, in sigma.
    #[schemars(range(min = 2.5, max = 1e6))]
    pub threshold: f64,
    /// The most detections kept per frame.
    #[schemars(range(min = 1, max = 1_000_000))]
    pub limit: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self { threshold: 3.8, limit: 16384 }
    }
}
