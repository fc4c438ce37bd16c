//! The self-test and benchmark of `diffuse`, and its tests against a reference in `f64`.

use anyhow::Result;

use super::{BoundaryCondition, BoundaryValues, Config, DiffusedPixels, FloatPrecision};
use crate::stages::harness::*;

const FIXED: BoundaryCondition =
    BoundaryCondition::Fixed(BoundaryValues { top: 1.0, bottom: -2.0, left: 0.5, right: 3.0 });

/// Random pixels with lone blanks and a hole near the top. The rest has none, which a GPU takes faster.
fn frame_with_holes(shape: Shape) -> Result<Vec<f32>> {
    let mut pixels = random_pixels(shape, 1)?;
    for (index, pixel) in pixels.iter_mut().enumerate() {
        let (x, y) = (index % shape.width, index / shape.width);
        if y < 38 && (index % 97 == 5 || (x.abs_diff(50) < 25 && y > 2)) {
            *pixel = f32::NAN;
        }
    }
    Ok(pixels)
}

/// Every kernel, and each with both kinds of boundary.
fn variants(steps: u32) -> Vec<Config> {
    let mut configs = Vec::new();
    for only in [DiffusedPixels::Known, DiffusedPixels::Blank] {
        for precision in [FloatPrecision::F32, FloatPrecision::F64] {
            let reflecting = Config { steps, rate: 0.23, precision, only, ..Default::default() };
            configs.extend([Config { boundary: FIXED, ..reflecting }, reflecting]);
        }
    }
    configs
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let mut checks = Vec::new();
    for config in variants(13)
        .into_iter()
        .filter(|config| (config.boundary == FIXED) == (config.precision == FloatPrecision::F64))
    {
        let job = if config.only == DiffusedPixels::Blank { "fill" } else { "smooth" };
        let name = format!("diffuse {job} {:?}", config.precision).to_lowercase();
        checks.extend(
            TestCase::new(config, ODD_SHAPE, frame_with_holes(ODD_SHAPE)?)
                .against_cpu(&name, device, 2e-6)?,
        );
    }
    Ok(checks)
}

/// A plate with one hot edge.
pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let (sides, steps): (&[usize], _) = match device.device() {
        Device::Cpu => (&[512, 2048], 200),
        Device::Cuda(_) => (&[512, 1024, 2048, 4096], 5000),
    };
    let usual = || sides.iter().map(|&side| Shape { width: side, height: side }).collect();
    let (shapes, mut figures) = (size.map_or_else(usual, |shape| vec![shape]), Vec::new());
    let boundary = BoundaryCondition::Fixed(BoundaryValues { top: 1.0, ..BoundaryValues::default() });
    for (label, precision) in [("f64", FloatPrecision::F64), ("f32", FloatPrecision::F32)] {
        let config = Config { steps, rate: 0.1, precision, boundary, only: DiffusedPixels::Known };
        for &shape in &shapes {
            let seconds = device.seconds(&TestCase::new(config.clone(), shape, random_pixels(shape, 1)?))?;
            figures.push(SpeedFigure {
                name: format!("diffuse.{label}.{steps}_steps.{shape}"),
                value: 1e3 * seconds,
                unit: "ms",
            });
        }
    }
    Ok(figures)
}

#[cfg(test)]
mod tests {
    use super::*;

    on_both_back_ends!(follows_its_formula, spreads_a_point_and_keeps_its_flux, fills_a_hole_in_a_slope);

    fn reference(config: &Config, Shape { width, height }: Shape, frame: &[f32]) -> Vec<f64> {
        let edges = if let BoundaryCondition::Fixed(edges) = config.boundary { Some(edges) } else { None };
        let step = |field: &[f64], at: usize| {
            let (x, y) = (at % width, at / width);
            let around = [
                if y > 0 { Some(field[at - width]) } else { edges.map(|edges| edges.top) },
                if y + 1 < height { Some(field[at + width]) } else { edges.map(|edges| edges.bottom) },
                if x > 0 { Some(field[at - 1]) } else { edges.map(|edges| edges.left) },
                if x + 1 < width { Some(field[at + 1]) } else { edges.map(|edges| edges.right) },
            ];
            let known = around.into_iter().flatten().filter(|value| !value.is_nan());
            let (sum, count) = (known.clone().sum::<f64>(), known.count() as f64);
            match field[at] {
                here if frame[at].is_nan() != (config.only == DiffusedPixels::Blank) => here,
                here if here.is_nan() => sum / count,
                here => here + config.rate * (sum - count * here),
            }
        };
        let start: Vec<f64> = frame.iter().map(|&pixel| pixel.into()).collect();
        (0..config.steps).fold(start, |field, _| (0..field.len()).map(|at| step(&field, at)).collect())
    }

    fn follows_its_formula(device: &dyn TestDevice) {
        for (width, height, steps) in [(1, 1, 3), (7, 1, 0), (1, 130, 9), (96, 48, 8), (203, 157, 19)] {
            let shape = Shape { width, height };
            let frame = frame_with_holes(shape).unwrap();
            for config in variants(steps) {
                // With f64, the one rounding is that of the result.
                let limit = if config.precision == FloatPrecision::F64 { 6e-8 } else { 1e-6 };
                let once = reference(&config, shape, &frame);
                let case = TestCase::with_frames(config, shape, vec![frame.clone(); 2]);
                assert_pixels(&device.run(&case).unwrap(), once.repeat(2), limit);
            }
        }
    }

    fn spreads_a_point_and_keeps_its_flux(device: &dyn TestDevice) {
        let centre = 95 * ODD_SHAPE.width + 96;
        let mut frame = vec![0.0; ODD_SHAPE.pixels()];
        frame[centre] = 1.0;
        let case = TestCase::new("type = 'diffuse', steps = 45, rate = 0.1", ODD_SHAPE, frame);
        let spread = pixels(&device.run(&case).unwrap());
        let moment = |power| -> f64 {
            (0..)
                .zip(&spread)
                .map(|(at, value): (usize, _)| value * ((at % ODD_SHAPE.width) as f64 - 96.0).powi(power))
                .sum()
        };
        assert!((moment(0) - 1.0).abs() < 1e-5 && (moment(2) - 9.0).abs() < 1e-4);
    }

    fn fills_a_hole_in_a_slope(device: &dyn TestDevice) {
        let place = |at: usize| (at % ODD_SHAPE.width, at / ODD_SHAPE.width);
        let slope = (0..ODD_SHAPE.pixels()).map(place).map(|(x, y)| 1000.0 + 2.0 * x as f32 - 3.0 * y as f32);
        let mut frame: Vec<f32> = slope.clone().collect();
        let is_hidden = |(x, y): (usize, usize)| x.abs_diff(96) < 9 && y.abs_diff(48) < 6;
        (0..ODD_SHAPE.pixels()).filter(|&at| is_hidden(place(at))).for_each(|at| frame[at] = f32::NAN);
        let case = TestCase::new("type = 'diffuse', only = 'blank', steps = 500", ODD_SHAPE, frame);
        assert_pixels(&device.run(&case).unwrap(), slope.map(f64::from), 1e-5);
    }
}
