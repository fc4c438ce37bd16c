//! The stages, one folder each. Stages never import each other.

pub mod calibrate;
pub mod common;
pub mod detect;
pub mod shift;
#[cfg(test)]
mod tests;
pub mod track;
pub mod whiten;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::{cpu, cuda};
use crate::layout::Layout;
use common::{CpuStage, CudaStage};

/// A `[[stage]]` of a pipeline file. `needs` names a stage that must come earlier.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Config {
    Calibrate(calibrate::Config),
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
            Self::Calibrate(config) => config.validate(),
            Self::Track(config) => config.validate(),
            _ => Ok(()),
        }
    }

    /// Builds the stage for the CPU; `None` if it works on records and not on pixels.
    pub fn on_cpu(&self, layout: &Layout, arena: &mut cpu::Arena) -> Result<Option<Box<dyn CpuStage>>> {
        Ok(Some(match self {
            Self::Calibrate(config) => Box::new(calibrate::Cpu::new(config, layout)),
            Self::Shift(config) => Box::new(shift::Cpu::new(config, layout.shape, arena)?),
            Self::Whiten(config) => Box::new(whiten::Cpu::new(config, layout.shape, arena)?),
            Self::Detect(config) => Box::new(detect::Cpu::new(config, layout.shape, arena)?),
            Self::Track(_) => return Ok(None),
        }))
    }

    /// The same for a GPU.
    pub fn on_cuda(&self, layout: &Layout, arena: &mut cuda::Arena) -> Result<Option<Box<dyn CudaStage>>> {
        Ok(Some(match self {
            Self::Calibrate(config) => Box::new(calibrate::Cuda::new(config, layout, arena)?),
            Self::Shift(config) => Box::new(shift::Cuda::new(config, layout.shape, arena)?),
            Self::Whiten(config) => Box::new(whiten::Cuda::new(config, layout.shape, arena)?),
            Self::Detect(config) => Box::new(detect::Cuda::new(config, layout.shape, arena)?),
            Self::Track(_) => return Ok(None),
        }))
    }
}
