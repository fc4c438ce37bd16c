//! The options of `whiten`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Predicts stars and sky from earlier frames and subtracts them, leaving noise and what moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How many earlier frames make the prediction.
    #[schemars(range(min = 2, max = 64))]
    pub history: u32,
    /// How they are combined.
    pub method: TemplateMethod,
    /// For `polynomial`: the highest power of the shift.
    #[schemars(range(min = 0, max = 4))]
    pub degree: u32,
    /// For `polynomial` and `regression`: how strongly the weights are held back.
    #[schemars(range(min = 1e-9, max = 1e3))]
    pub ridge: f64,
    /// For how many frames in a row a detected object is kept out of a pixel's history.
    #[schemars(range(min = 0, max = 250))]
    pub hold: u32,
}

/// How the history becomes a prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[repr(i32)]
pub enum TemplateMethod {
    /// The mean, fitted to this frame's seeing, transparency and shift.
    Matched,
    /// A weighted sum, with weights from the frames' shifts alone.
    Polynomial,
    /// A weighted sum, with weights fitted to this frame's stars.
    Regression,
    /// The median of each pixel over the aligned frames.
    Median,
}

impl Default for Config {
    fn default() -> Self {
        Self { history: 24, method: TemplateMethod::Matched, degree: 2, ridge: 1e-3, hold: 60 }
    }
}

crate::core::share_with_cuda!("whiten_config");
