//! What a stage that works on its own is put through, in one file each: its comparison for `doctor`,
//! its timing for `bench`, and its tests against f64.

mod add;
mod case;
mod check;
mod diffuse;
pub mod doctor;
mod inject;
#[cfg(test)]
mod line;
mod matmul;
mod noise;
mod paths;
mod similar;
mod stack;
#[cfg(test)]
pub mod testing;

use anyhow::Result;
use serde::Serialize;

pub use self::case::TestCase;
pub use self::check::ToleranceCheck;
use crate::backend::Device;
use crate::core::frame::Shape;

/// In the order that `doctor` runs them.
pub const ALL: &[SelfTest] = &[
    add::ENTRY,
    noise::ENTRY,
    inject::ENTRY,
    diffuse::ENTRY,
    matmul::ENTRY,
    similar::ENTRY,
    paths::ENTRY,
    stack::ENTRY,
];

/// The trials of one stage.
pub struct SelfTest {
    /// The stage's type.
    pub name: &'static str,
    /// Holds a GPU to the CPU, in a second or less.
    pub compare: fn(&Device) -> Result<Vec<ToleranceCheck>>,
    /// Times the stage alone: at the size that is asked for, or else at its usual ones.
    pub time: fn(&Device, Option<Shape>) -> Result<Vec<SpeedFigure>>,
}

/// One measured speed.
#[derive(Serialize)]
pub struct SpeedFigure {
    /// What was timed, with no spaces: `noise.normal.10000x10000`.
    pub name: String,
    /// The median of several runs.
    pub value: f64,
    /// Such as `ms` or `GB/s`.
    pub unit: &'static str,
}

/// The size at which a stage that visits each pixel once is timed: far more than any cache holds.
const LARGE: Shape = Shape { width: 10_000, height: 10_000 };
/// A size that is no multiple of any tile or group.
const ODD: Shape = Shape { width: 203, height: 157 };
