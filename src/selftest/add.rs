//! The trials of `add`.

use anyhow::Result;

use super::{LARGE, ODD, SelfTest, SpeedFigure, TestCase, ToleranceCheck};
use crate::backend::Device;
use crate::core::frame::Shape;
use crate::stages::Config;
use crate::stages::common::operand::ImageOperand;
use crate::stages::ops::add;

pub const ENTRY: SelfTest = SelfTest { name: "add", compare, time };

const SCALE: f64 = -2.5;
/// Two floats read and one written.
const BYTES_PER_PIXEL: f64 = 12.0;

pub(super) fn stage(shape: Shape, with: Vec<f32>) -> Config {
    Config::Add(add::Config { with: Some(ImageOperand::new(shape, with)), scale: SCALE })
}

fn case(shape: Shape) -> Result<TestCase> {
    Ok(TestCase::new(
        stage(shape, TestCase::random(shape, 1)?),
        shape,
        TestCase::random_with_blanks(shape, 2)?,
    ))
}

fn compare(device: &Device) -> Result<Vec<ToleranceCheck>> {
    case(ODD)?.against_cpu("add", device, 0.0)
}

fn time(device: &Device, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(LARGE);
    let value = BYTES_PER_PIXEL * shape.pixels() as f64 / case(shape)?.seconds(device)? / 1e9;
    Ok(vec![SpeedFigure { name: format!("add.{shape}"), value, unit: "GB/s" }])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::testing::{assert_pixels, on_both_back_ends};

    on_both_back_ends!(follows_its_formula, blanks_what_overflows);

    fn follows_its_formula(device: &Device) {
        for (width, height) in [(1, 1), (3, 2), (1, 777), (523, 271)] {
            let shape = Shape { width, height };
            let [mut with, frame] = [1, 2].map(|seed| TestCase::random_with_blanks(shape, seed).unwrap());
            with.reverse();
            let expected = frame.iter().zip(&with).map(|(&a, &b)| f64::from(a) + SCALE * f64::from(b));
            let records =
                TestCase::new(stage(shape, with.clone()), shape, frame.clone()).run(device).unwrap();
            assert_pixels(&records, expected, 3e-7);
        }
    }

    fn blanks_what_overflows(device: &Device) {
        let shape = Shape { width: 2, height: 1 };
        let records = TestCase::new(stage(shape, vec![3e38, 2.0]), shape, vec![1.0; 2]).run(device).unwrap();
        assert_pixels(&records, [f64::NAN, -4.0], 0.0);
    }
}
