//! The sink's options.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::journal::PICTURE_INTERVAL;
use crate::sinks::sink::{SinkNeeds, SinkOptions};

/// Writes `report.html`: one page that opens offline, with the field, every track's cut-outs and light
/// curve, and the night's conditions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Heads the page, as the name of a station or a target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// The most tracks on the page, at 5 to 8 kB each. Of more, the most significant are shown.
    #[schemars(range(min = 1, max = 100_000))]
    pub max_tracks: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self { title: None, max_tracks: 10_000 }
    }
}

impl SinkOptions for Config {
    fn needs(&self) -> SinkNeeds {
        SinkNeeds { images: false, raw_frame_interval: Some(PICTURE_INTERVAL) }
    }
}
