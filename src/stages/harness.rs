//! What a stage's self-test is written with. The engine that runs it is handed in, as a [`TestDevice`].
//! Self-tests import all of this module.

use std::fmt;
use std::rc::Rc;

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use super::common::random::{philox, unit};
use super::op::Op;
pub use crate::backend::Device;
use crate::core::buffer::zeroed;
pub use crate::core::frame::{FrameRecord, Shape};
#[cfg(test)]
pub(crate) use testing::*;

/// The size at which a stage that visits each pixel once is timed: far more than any cache holds.
pub const LARGE_SHAPE: Shape = Shape { width: 10_000, height: 10_000 };
/// A size that is no multiple of any tile or group.
pub const ODD_SHAPE: Shape = Shape { width: 203, height: 157 };

/// What `doctor` and `bench` run for one stage.
#[derive(Clone, Copy)]
pub struct SelfTest {
    /// The stage's type.
    pub name: &'static str,
    /// Compares a GPU with the CPU, in a second or less.
    pub compare: fn(&dyn TestDevice) -> Result<Vec<ToleranceCheck>>,
    /// Times the stage alone: at the size that is asked for, or else at its usual ones.
    pub time: fn(&dyn TestDevice, Option<Shape>) -> Result<Vec<SpeedFigure>>,
}

/// A device, with an engine to run stages on it. `selftest` implements it for [`Device`].
pub trait TestDevice {
    fn device(&self) -> &Device;

    /// The record of each frame, with its image and rows.
    fn run(&self, case: &TestCase) -> Result<Vec<FrameRecord>>;

    /// The same on the CPU, whatever the device is.
    fn run_on_cpu(&self, case: &TestCase) -> Result<Vec<FrameRecord>>;

    /// The median time of the stages alone on the first frame, which is already on the device.
    fn seconds(&self, case: &TestCase) -> Result<f64>;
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

/// A line of `doctor`'s report: a measured error, and the most that is allowed.
pub struct ToleranceCheck {
    stage: String,
    what: &'static str,
    error: f64,
    limit: f64,
}

impl ToleranceCheck {
    /// `what` names the error and its unit, in at most 43 characters.
    pub fn new(stage: &str, what: &'static str, error: f64, limit: f64) -> Self {
        Self { stage: stage.to_owned(), what, error, limit }
    }

    /// Whether it is within its limit. NaN never is.
    pub fn passed(&self) -> bool {
        self.error <= self.limit
    }
}

impl fmt::Display for ToleranceCheck {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stage, what, error, limit } = self;
        let verdict = if self.passed() { "ok" } else { "FAILED" };
        write!(out, "{verdict:<7}{stage:<19}{what:<44}{error:>9.6} (at most {limit})")
    }
}

/// A stage of a [`TestCase`]. Any op's `Config` converts into it, and in unit tests so does any stage's TOML,
/// such as `type = 'noise', sigma = 2`.
#[derive(Clone)]
pub enum TestStage {
    Op(Rc<dyn Op>),
    #[cfg(test)]
    Toml(String),
}

impl<T: Op> From<T> for TestStage {
    fn from(config: T) -> Self {
        Self::Op(Rc::new(config))
    }
}

/// Frames in memory, and the stages to put them through.
#[derive(Clone)]
pub struct TestCase {
    pub stages: Vec<TestStage>,
    pub shape: Shape,
    pub frames: Vec<Vec<f32>>,
}

impl TestCase {
    /// One stage and one frame.
    pub fn new(stage: impl Into<TestStage>, shape: Shape, frame: Vec<f32>) -> Self {
        Self::with_frames(stage, shape, vec![frame])
    }

    pub fn with_frames(stage: impl Into<TestStage>, shape: Shape, frames: Vec<Vec<f32>>) -> Self {
        Self { stages: vec![stage.into()], shape, frames }
    }

    /// Runs on `device` and on the CPU, and compares the images, and the rows if there is a table.
    /// `limit` is for [`max_error`].
    pub fn against_cpu(
        &self,
        name: &str,
        device: &dyn TestDevice,
        limit: f64,
    ) -> Result<Vec<ToleranceCheck>> {
        let (found, expected) = (device.run(self)?, device.run_on_cpu(self)?);
        let check = |what, values: fn(&[FrameRecord]) -> Vec<f64>| {
            ToleranceCheck::new(name, what, max_error(&values(&found), &values(&expected)), limit)
        };
        let mut checks = vec![check("pixels from the CPU's, at most", pixels)];
        if expected.iter().any(|record| !record.rows.is_empty()) {
            checks.push(check("table from the CPU's, at most", cells));
        }
        Ok(checks)
    }
}

/// Pixels that are uniform from 0 to 1.
pub fn random_pixels(shape: Shape, seed: u64) -> Result<Vec<f32>> {
    let mut pixels = zeroed(shape.pixels())?;
    pixels.par_chunks_mut(4).enumerate().for_each(|(group, pixels)| {
        pixels.copy_from_slice(&philox(seed, [group as u32, !0, 0, 0]).map(unit)[..pixels.len()]);
    });
    Ok(pixels)
}

/// The same, with a blank in every 997, starting with the first.
pub fn random_with_blanks(shape: Shape, seed: u64) -> Result<Vec<f32>> {
    let mut pixels = random_pixels(shape, seed)?;
    pixels.iter_mut().step_by(997).for_each(|pixel| *pixel = f32::NAN);
    Ok(pixels)
}

/// The pixels of all the records' images, one after the other.
pub fn pixels(records: &[FrameRecord]) -> Vec<f64> {
    let images = records.iter().flat_map(|record| &record.image);
    images.flat_map(|image| image.pixels()).map(|&pixel| pixel.into()).collect()
}

/// The same for the cells of their rows.
pub fn cells(records: &[FrameRecord]) -> Vec<f64> {
    records.iter().flat_map(|record| &record.rows).flat_map(|rows| &rows.cells).copied().collect()
}

/// The largest difference, as a share of the expected value where that is above 1. It is infinite if
/// the two differ in length or in their blanks, or are empty.
pub fn max_error(found: &[f64], expected: &[f64]) -> f64 {
    let error = |(&found, &expected): (&f64, &f64)| match (found - expected).abs() / expected.abs().max(1.0) {
        _ if found == expected || (found.is_nan() && expected.is_nan()) => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    };
    let errors = found.iter().zip(expected).map(error).reduce(f64::max);
    errors.filter(|_| found.len() == expected.len()).unwrap_or(f64::INFINITY)
}

/// What only the unit tests use.
#[cfg(test)]
pub mod testing {
    use super::*;

    /// Makes a test for each back end from each `fn(&Device)` or `fn(&dyn TestDevice)`.
    macro_rules! on_both_back_ends {
        ($($test:ident),* $(,)?) => {$(
            mod $test {
                use crate::backend::{Device, DeviceRequest};

                #[test]
                fn cpu() {
                    super::$test(&Device::Cpu);
                }

                #[test]
                #[ignore = "needs a GPU"]
                fn cuda() {
                    super::$test(&Device::open(DeviceRequest::Cuda(0)).unwrap());
                }
            }
        )*};
    }
    pub(crate) use on_both_back_ends;

    impl From<&str> for TestStage {
        fn from(options: &str) -> Self {
            Self::Toml(format!("{{ {options} }}"))
        }
    }

    /// Puts frames through one stage, which must accept them.
    #[track_caller]
    pub fn run_stage(
        device: &dyn TestDevice,
        stage: impl Into<TestStage>,
        shape: Shape,
        frames: Vec<Vec<f32>>,
    ) -> Vec<FrameRecord> {
        device.run(&TestCase::with_frames(stage, shape, frames)).unwrap()
    }

    /// Compares the records' images with a reference, as [`max_error`] measures it.
    #[track_caller]
    pub fn assert_pixels(records: &[FrameRecord], expected: impl IntoIterator<Item = f64>, limit: f64) {
        let error = max_error(&pixels(records), &Vec::from_iter(expected));
        assert!(error <= limit, "the worst pixel is off by {error}");
    }
}
