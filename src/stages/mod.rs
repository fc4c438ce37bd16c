//! The stages, one folder each. Stages never import each other.

pub mod detect;
pub mod shift;
pub mod track;
pub mod whiten;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A `[[stage]]` of a pipeline file. `needs` names a stage that must come earlier.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
#[allow(missing_docs, reason = "a comment on a variant would replace its Config's in the reference")]
pub enum Config {
    Shift(shift::Config),
    #[schemars(extend("needs" = "shift"))]
    Whiten(whiten::Config),
    #[schemars(extend("needs" = "whiten"))]
    Detect(detect::Config),
    #[schemars(extend("needs" = "detect"))]
    Track(track::Config),
}

impl Config {
    /// Checks what the range of a single option can't say.
    pub fn validate(&self) -> Result<(), String> {
        match self {
            Self::Track(config) => config.validate(),
            _ => Ok(()),
        }
    }
}
