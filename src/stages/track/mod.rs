//! `track`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Links detections that move steadily against the stars into tracks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}
