//! The self-test and benchmark of `kernel`, which run the example against a reference in `f64`.

use std::sync::Arc;

use anyhow::Result;

use super::Config;
use super::program::KernelProgram;
use crate::stages::harness::*;
use crate::stages::op::Op;

const CROSSTALK: &str = include_str!("../../../../pipelines/examples/crosstalk.ptx");
/// The third is left to be 0.
const SHARES: [f64; 2] = [0.25, -0.5];

fn case(shape: Shape) -> Result<(Config, TestCase)> {
    let program = Some(Arc::new(KernelProgram::from_ptx(CROSSTALK.to_owned(), None)?));
    let stage = Config { program, numbers: SHARES.into(), ..Config::default() };
    Ok((stage.clone(), TestCase::new(stage, shape, random_with_blanks(shape, 1)?)))
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let (Shape { width, height }, (_, case)) = (ODD_SHAPE, case(ODD_SHAPE)?);
    let at = |x: usize, y: usize| f64::from(case.frames[0][y * width + x]);
    let expected = Vec::from_iter((0..ODD_SHAPE.pixels()).map(|pixel| {
        let (x, y) = (pixel % width, pixel / width);
        // `max` makes 0 of a blank.
        at(x, y) - SHARES[0] * at(width - 1 - x, y).max(0.0) - SHARES[1] * at(x, height - 1 - y).max(0.0)
    }));
    let error = max_error(&pixels(&device.run(&case)?), &expected);
    Ok(vec![ToleranceCheck::new("kernel", "pixels from the formula's, at most", error, 1e-6)])
}

pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(Shape { width: 2048, height: 2048 });
    let (stage, case) = case(shape)?;
    stage.ensure_runs_on(device.device())?;
    Ok(vec![SpeedFigure { name: format!("kernel.{shape}"), value: 1e3 * device.seconds(&case)?, unit: "ms" }])
}
