//! The self-test and benchmark of `add`, and its tests against a reference in `f64`.

use anyhow::Result;

use super::Config;
use crate::stages::common::operand::ImageOperand;
use crate::stages::harness::*;

const SCALE: f64 = -2.5;
/// Two floats read and one written.
const BYTES_PER_PIXEL: f64 = 12.0;

fn stage(shape: Shape, with: Vec<f32>) -> Config {
    Config { with: Some(ImageOperand::new(shape, with)), scale: SCALE }
}

fn case(shape: Shape) -> Result<TestCase> {
    Ok(TestCase::new(stage(shape, random_pixels(shape, 1)?), shape, random_with_blanks(shape, 2)?))
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    case(ODD_SHAPE)?.against_cpu("add", device, 0.0)
}

pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(LARGE_SHAPE);
    let value = BYTES_PER_PIXEL * shape.pixels() as f64 / device.seconds(&case(shape)?)? / 1e9;
    Ok(vec![SpeedFigure { name: format!("add.{shape}"), value, unit: "GB/s" }])
}

#[cfg(test)]
mod tests {
    use super::*;

    on_both_back_ends!(follows_its_formula, blanks_what_overflows);

    fn follows_its_formula(device: &dyn TestDevice) {
        for (width, height) in [(1, 1), (3, 2), (1, 777), (523, 271)] {
            let shape = Shape { width, height };
            let [mut with, frame] = [1, 2].map(|seed| random_with_blanks(shape, seed).unwrap());
            with.reverse();
            let expected = frame.iter().zip(&with).map(|(&a, &b)| f64::from(a) + SCALE * f64::from(b));
            let records = run_stage(device, stage(shape, with.clone()), shape, vec![frame.clone()]);
            assert_pixels(&records, expected, 3e-7);
        }
    }

    fn blanks_what_overflows(device: &dyn TestDevice) {
        let shape = Shape { width: 2, height: 1 };
        let records = run_stage(device, stage(shape, vec![3e38, 2.0]), shape, vec![vec![1.0; 2]]);
        assert_pixels(&records, [f64::NAN, -4.0], 0.0);
    }
}
