//! Where frames come from.

mod files;
mod names;
mod readers;

#[cfg(test)]
mod tests;

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::files::Files;

/// Reads FITS, TIFF and PNG files in natural order: frame2 before frame10.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A folder, a glob or one file, relative to the pipeline file. `--input` overrides it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
}
