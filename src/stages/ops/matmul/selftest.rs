//! The self-test and benchmark of `matmul`, and its tests against a reference in `f64`.

use anyhow::{Result, ensure};

use super::Config;
use crate::core::frame::MAX_PIXELS;
use crate::stages::common::operand::ImageOperand;
use crate::stages::harness::*;

const BENCH_SHAPE: Shape = Shape { width: 4096, height: 4096 };

/// Weights from -1 to 1 within `reach` of the diagonal, and 0 beyond it.
fn banded(height: usize, width: usize, reach: usize) -> Result<ImageOperand> {
    let shape = Shape { width, height };
    let mut weights = random_pixels(shape, 3)?;
    for (index, weight) in weights.iter_mut().enumerate() {
        let is_near = (index % width).abs_diff(index / width * width / height) <= reach;
        *weight = if is_near { 2.0 * *weight - 1.0 } else { 0.0 };
    }
    Ok(ImageOperand::new(shape, weights))
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let both = |reach| {
        let left = Some(banded(141, ODD_SHAPE.height, reach)?);
        anyhow::Ok(Config { left, right: Some(banded(ODD_SHAPE.width, 263, reach)?) })
    };
    let dense = TestCase::new(both(usize::MAX)?, ODD_SHAPE, random_pixels(ODD_SHAPE, 1)?);
    let banded = TestCase::new(both(5)?, ODD_SHAPE, random_with_blanks(ODD_SHAPE, 1)?);
    let mut checks = dense.against_cpu("matmul dense", device, 2e-4)?;
    checks.extend(banded.against_cpu("matmul banded", device, 1e-5)?);
    Ok(checks)
}

/// A square matrix with no zeros, on each side in turn.
pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(BENCH_SHAPE);
    let square = |side: usize| {
        ensure!(
            side.saturating_mul(side) <= MAX_PIXELS,
            "a matrix of {side}x{side} is too large; lower --size"
        );
        banded(side, side, usize::MAX).map(Some)
    };
    let figure = |key, stage, terms: usize| {
        let seconds = device.seconds(&TestCase::new(stage, shape, random_pixels(shape, 1)?))?;
        let value = 2.0 * terms as f64 * shape.pixels() as f64 / seconds / 1e12;
        anyhow::Ok(SpeedFigure { name: format!("matmul.{key}.{shape}"), value, unit: "TFLOP/s" })
    };
    Ok(vec![
        figure("left", Config { left: square(shape.height)?, right: None }, shape.height)?,
        figure("right", Config { left: None, right: square(shape.width)? }, shape.width)?,
    ])
}

#[cfg(test)]
mod tests {
    use super::super::factor::FactorSide::{self, Left, Right};
    use super::*;
    use crate::core::layout::ImageLayout;
    use crate::stages::op::Op;

    on_both_back_ends!(
        follows_its_formula,
        adds_its_terms_in_order,
        keeps_every_bit_and_blanks_what_overflows
    );

    type TestMatrix = (Shape, Vec<f64>);

    fn widened(shape: Shape, values: &[f32]) -> TestMatrix {
        (shape, values.iter().map(|&value| value.into()).collect())
    }

    /// Terms for which `counts` is false are left out, blank or not.
    fn product(
        (first, left): &TestMatrix,
        (second, right): &TestMatrix,
        counts: fn(&(f64, f64)) -> bool,
    ) -> TestMatrix {
        let shape = Shape { width: second.width, height: first.height };
        let pixel = |at: usize| {
            let (x, y) = (at % shape.width, at / shape.width);
            let terms = (0..first.width).map(|k| (left[y * first.width + k], right[k * second.width + x]));
            terms.filter(counts).map(|(left, right)| left * right).sum()
        };
        (shape, (0..shape.pixels()).map(pixel).collect())
    }

    fn reference(
        left: Option<&ImageOperand>,
        mut frame: TestMatrix,
        right: Option<&ImageOperand>,
    ) -> Vec<f64> {
        if let Some(left) = left.map(ImageOperand::view) {
            frame = product(&widened(left.shape, left.pixels), &frame, |&(weight, _)| weight != 0.0);
        }
        if let Some(right) = right.map(ImageOperand::view) {
            frame = product(&frame, &widened(right.shape, right.pixels), |&(_, weight)| weight != 0.0);
        }
        frame.1
    }

    fn follows_its_formula(device: &dyn TestDevice) {
        let sizes = [[1, 1, 1, 1], [1, 301, 7, 1], [50, 1, 1, 33], [128, 96, 192, 384], [397, 271, 203, 211]];
        for ([rows, height, width, columns], reach) in
            sizes.into_iter().flat_map(|size| [(size, 4), (size, 999)])
        {
            let shape = Shape { width, height };
            let (left, right) =
                (banded(rows, height, reach).unwrap(), banded(width, columns, reach).unwrap());
            // The second frame shows that the first one's blanks are forgotten.
            let frames = vec![random_with_blanks(shape, 1).unwrap(), random_pixels(shape, 2).unwrap()];
            for (left, right) in [(Some(&left), None), (None, Some(&right)), (Some(&left), Some(&right))] {
                let expected = frames.iter().flat_map(|frame| reference(left, widened(shape, frame), right));
                let records = run_stage(
                    device,
                    Config { left: left.cloned(), right: right.cloned() },
                    shape,
                    frames.clone(),
                );
                assert_pixels(&records, expected, 2e-4);
            }
        }
    }

    fn keeps_every_bit_and_blanks_what_overflows(device: &dyn TestDevice) {
        let (shape, exact) = (Shape { width: 2, height: 2 }, 1.0 + f32::EPSILON);
        let left = ImageOperand::new(shape, vec![0.0, 2.0, 0.0, 0.0]);
        let records = run_stage(
            device,
            Config { left: Some(left), right: None },
            shape,
            vec![vec![f32::NAN, 5.0, exact, 3e38]],
        );
        assert_pixels(&records, [2.0 * f64::from(exact), f64::NAN, 0.0, 0.0], 0.0);
    }

    /// So the result does not depend on how the work is divided.
    fn adds_its_terms_in_order(device: &dyn TestDevice) {
        let shape = Shape { width: 411, height: 397 };
        let (left, frame) = (banded(401, 397, 999).unwrap(), random_pixels(shape, 1).unwrap());
        let weights = left.view().pixels;
        let in_order = |at: usize| {
            let term = |sum, k: usize| weights[at / 411 * 397 + k].mul_add(frame[k * 411 + at % 411], sum);
            f64::from((0..397).fold(0.0, term))
        };
        let expected: Vec<f64> = (0..401 * 411).map(in_order).collect();
        assert_pixels(
            &run_stage(device, Config { left: Some(left), right: None }, shape, vec![frame]),
            expected,
            0.0,
        );
    }

    /// Means of `bin` pixels from `start` on, for the left side or the right.
    fn binning(
        lines: usize,
        terms: usize,
        start: usize,
        bin: usize,
        side: FactorSide,
    ) -> Option<ImageOperand> {
        let [height, width] = side.arrange(lines, terms);
        let shape = Shape { width, height };
        let weight = |at: usize| {
            let [line, term] = side.arrange(at / width, at % width);
            f32::from(term >= start && (term - start) / bin == line) / bin as f32
        };
        Some(ImageOperand::new(shape, (0..shape.pixels()).map(weight).collect()))
    }

    #[test]
    fn only_cropping_and_square_bins_keep_positions_in_the_input() {
        let whole = ImageLayout::whole(ODD_SHAPE);
        let layout = |left, right| Config { left, right }.layout(whole).unwrap();
        let (down, across) =
            (binning(50, ODD_SHAPE.height, 4, 3, Left), binning(60, ODD_SHAPE.width, 7, 3, Right));
        assert_eq!(layout(down.clone(), across), whole.binned([7, 4], 3, Shape { width: 60, height: 50 }));
        let cropped = whole.binned([0, 9], 1, Shape { height: 20, ..ODD_SHAPE });
        assert_eq!(layout(binning(20, ODD_SHAPE.height, 9, 1, Left), None), cropped);
        assert!(!layout(down, None).traceable);
        assert!(!layout(banded(ODD_SHAPE.height, ODD_SHAPE.height, 1).ok(), None).traceable);
    }
}
