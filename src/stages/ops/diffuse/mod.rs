//! `diffuse`: the heat equation by the explicit scheme, `u += rate * (left + right + up + down - 4 u)`.
//!
//! No heat flows to or from a blank. So a reflecting boundary is a ring of blanks around the frame, and
//! a fixed one is a ring of values that never change.

mod cpu;
mod cuda;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backend::cpu::CpuArena;
use crate::core::frame::Shape;
use crate::stages::common::CpuStage;
use cpu::Cpu;
pub use cuda::Cuda;

/// Beyond this rate a chequered pattern grows with every step.
const STABLE_RATE: f64 = 0.25;
/// Sums of boundary values this large still fit an `f32`.
const LARGEST_EDGE: f64 = 1e30;

/// Smooths the frame by the heat equation, or fills its blank pixels from their surroundings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Steps per frame. They smooth as a Gaussian of sqrt(2 x rate x steps) pixels does.
    #[schemars(range(min = 0, max = 100_000))]
    pub steps: u32,
    /// The share of a difference between neighbours that flows in one step; at most 0.25.
    #[schemars(range(min = 0.0))]
    pub rate: f64,
    /// Of the steps. The result is stored in 32 bits.
    pub precision: Precision,
    /// "reflect", or the values held just outside the frame, as in { top = 1, bottom = 0, left = 0,
    /// right = 0 }. A side that is left out is held at 0.
    pub boundary: Boundary,
    /// The pixels that change.
    pub only: PixelSelection,
}

/// The type that the steps are taken in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Precision {
    /// The faster.
    F32,
    /// For thousands of steps.
    F64,
}

/// The pixels that change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum PixelSelection {
    /// Smooths the pixels that have a value. Blanks stay blank, and no heat crosses them.
    Known,
    /// Fills blanks up to `steps` pixels from a known one, and leaves the rest alone.
    Blank,
}

/// What lies outside the frame.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "boundary is \"reflect\", or a table of numbers for top, bottom, left and right"
)]
#[schemars(inline)]
pub enum Boundary {
    Named(NamedBoundary),
    Fixed(EdgeValues),
}

/// A boundary that needs no values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum NamedBoundary {
    /// No heat leaves the frame.
    Reflect,
}

/// The values just outside the frame; `top` is above row 0. Mirrors `EdgeValues` in `kernels/diffuse.cu`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(inline)]
pub struct EdgeValues {
    pub top: f64,
    pub bottom: f64,
    pub left: f64,
    pub right: f64,
}

impl Boundary {
    fn edges(self) -> EdgeValues {
        match self {
            Self::Named(NamedBoundary::Reflect) => {
                EdgeValues { top: f64::NAN, bottom: f64::NAN, left: f64::NAN, right: f64::NAN }
            }
            Self::Fixed(edges) => edges,
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        let boundary = Boundary::Named(NamedBoundary::Reflect);
        Self { steps: 10, rate: 0.2, precision: Precision::F32, boundary, only: PixelSelection::Known }
    }
}

impl Config {
    /// Checks what the range of a single option can't say.
    pub fn validate(&self) -> Result<(), String> {
        if self.rate > STABLE_RATE {
            return Err(format!(
                "rate = {} is unstable; keep it to {STABLE_RATE} or less, and take more steps",
                self.rate
            ));
        }
        match self.boundary {
            Boundary::Fixed(EdgeValues { top, bottom, left, right })
                if ![top, bottom, left, right].iter().all(|edge| edge.abs() <= LARGEST_EDGE) =>
            {
                Err(format!("boundary takes numbers from -{LARGEST_EDGE:e} to {LARGEST_EDGE:e}"))
            }
            _ => Ok(()),
        }
    }

    /// Builds the stage for the CPU.
    pub fn on_cpu(&self, shape: Shape, arena: &mut CpuArena) -> Result<Box<dyn CpuStage>> {
        Ok(match self.precision {
            Precision::F32 => Box::new(Cpu::<f32>::new(self, shape, arena)?),
            Precision::F64 => Box::new(Cpu::<f64>::new(self, shape, arena)?),
        })
    }
}
