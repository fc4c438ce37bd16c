//! The self-test and benchmark of `similar`, and its tests against a reference in `f64`.

use anyhow::Result;

use super::{ComparedItems, Config};
use crate::stages::harness::*;

const BENCH_SHAPE: Shape = Shape { width: 64, height: 100_000 };

fn stage(over: ComparedItems) -> Config {
    Config { over, ..Config::default() }
}

/// Rows that point every way.
fn vectors(shape: Shape, seed: u64) -> Result<Vec<f32>> {
    Ok(random_pixels(shape, seed)?.into_iter().map(|value| value - 0.5).collect())
}

/// The same, with a zero row, a row with a blank, and some that are there three times.
fn awkward_vectors(shape: Shape) -> Result<Vec<f32>> {
    let (mut pixels, width) = (vectors(shape, 1)?, shape.width);
    for row in (8..shape.height).step_by(50) {
        for copy in [row / 3, shape.height - 1 - row / 7] {
            pixels.copy_within(row * width..(row + 1) * width, copy * width);
        }
    }
    if shape.height > 5 {
        pixels[4 * width..5 * width].fill(0.0);
        pixels[5 * width] = f32::NAN;
    }
    Ok(pixels)
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    let shape = Shape { width: 37, height: 777 };
    let rows = TestCase::new(stage(ComparedItems::Rows), shape, awkward_vectors(shape)?);
    let frames = (0..5).map(|seed| random_with_blanks(ODD_SHAPE, seed)).collect::<Result<_>>()?;
    let frames = TestCase::with_frames(stage(ComparedItems::Frames), ODD_SHAPE, frames);
    let mut checks = rows.against_cpu("similar rows", device, 0.0)?;
    checks.extend(frames.against_cpu("similar frames", device, 1e-6)?);
    Ok(checks)
}

pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(BENCH_SHAPE);
    let value =
        1e3 * device.seconds(&TestCase::new(stage(ComparedItems::Rows), shape, vectors(shape, 1)?))?;
    Ok(vec![SpeedFigure { name: format!("similar.rows.{shape}"), value, unit: "ms" }])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::ops::Range;

    use super::*;

    on_both_back_ends!(
        rows_get_their_best_matches,
        ties_go_to_the_lower_row_at_any_scale,
        frames_are_compared_with_a_bounded_past,
        a_tie_among_frames_goes_to_the_older,
        detections_are_compared_with_those_of_earlier_frames,
    );

    const LIMIT: f64 = 2e-6;

    fn cosine(a: &[f64], b: &[f64]) -> f64 {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
    }

    fn rows(records: &[FrameRecord]) -> Vec<[f64; 4]> {
        cells(records).as_chunks().0.to_vec()
    }

    /// Compares a table with a full search of each item's `candidates`. Near ties may swap.
    #[track_caller]
    fn assert_best(
        records: &[FrameRecord],
        vectors: &[Vec<f64>],
        k: usize,
        candidates: impl Fn(usize) -> Range<usize>,
    ) {
        let mut rows = rows(records).into_iter();
        for (item, vector) in vectors.iter().enumerate() {
            let mut others: HashSet<usize> = candidates(item).filter(|&other| other != item).collect();
            let mut best: Vec<f64> = others.iter().map(|&other| cosine(vector, &vectors[other])).collect();
            best.retain(|cosine| !cosine.is_nan());
            best.sort_by(|a, b| b.total_cmp(a));
            for (rank, expected) in (1..=k).zip(best) {
                let row @ [.., other, found] = rows.next().expect("a row is missing");
                assert_eq!(row[..2], [item as f64, rank as f64]);
                assert!(others.remove(&(other as usize)), "{row:?} is no candidate, or is there twice");
                let truth = cosine(vector, &vectors[other as usize]);
                assert!(
                    (found - expected).abs().max((found - truth).abs()) < LIMIT,
                    "{row:?}, not {expected}"
                );
            }
        }
        assert_eq!(rows.next(), None);
    }

    fn rows_get_their_best_matches(device: &dyn TestDevice) {
        for (width, height, k) in
            [(1, 1, 3), (5, 2, 3), (1, 30, 2), (37, 777, 5), (300, 131, 1), (9, 500, 100)]
        {
            let shape = Shape { width, height };
            let frame = awkward_vectors(shape).unwrap();
            let expected: Vec<Vec<f64>> =
                frame.chunks(width).map(|row| row.iter().map(|&x| x.into()).collect()).collect();
            // The first frame's perfect matches must be forgotten.
            let frames = vec![vec![1.0; shape.pixels()], frame];
            let records = run_stage(device, &*format!("type = 'similar', k = {k}"), shape, frames);
            assert_best(&records[1..], &expected, k, |_| 0..height);
        }
    }

    fn ties_go_to_the_lower_row_at_any_scale(device: &dyn TestDevice) {
        // Seven directions in turn, each times a power of two whose square no f32 holds.
        let (shape, directions) =
            (Shape { width: 11, height: 700 }, vectors(Shape { width: 11, height: 7 }, 1).unwrap());
        let frame =
            (0..shape.pixels()).map(|n| directions[n % 77] * 2f32.powi([-100, 0, 100][n / 11 % 3])).collect();
        let case = TestCase::new("type = 'similar', k = 100, min_cosine = 0.999", shape, frame);
        let found: Vec<_> =
            rows(&device.run(&case).unwrap()).iter().map(|row| (row[0] as usize, row[2] as usize)).collect();
        let pairs = (0..700).flat_map(|item| (item % 7..700).step_by(7).map(move |other| (item, other)));
        assert!(pairs.filter(|(item, other)| item != other).eq(found));
    }

    /// The means of 32x32 cells, less those around them.
    fn thumbnail(Shape { width, height }: Shape, frame: &[f32]) -> Vec<f64> {
        let mean = |values: Vec<f64>| {
            let known: Vec<f64> = values.into_iter().filter(|value| !value.is_nan()).collect();
            known.iter().sum::<f64>() / known.len() as f64
        };
        let cell = |at: usize, length: usize| (0..32).rfind(|n| n * length.max(32) / 32 <= at).unwrap();
        let mut cells = vec![Vec::new(); 1024];
        for (n, &value) in frame.iter().enumerate() {
            cells[32 * cell(n / width, height) + cell(n % width, width)].push(f64::from(value));
        }
        let means: Vec<f64> = cells.into_iter().map(mean).collect();
        let near = |a: usize, b: usize| (a % 32).abs_diff(b % 32) <= 1 && (a / 32).abs_diff(b / 32) <= 1;
        let high_pass =
            |a: usize| means[a] - mean((0..1024).filter(|&b| near(a, b)).map(|b| means[b]).collect());
        (0..1024).map(high_pass).map(|value| if value.is_nan() { 0.0 } else { value }).collect()
    }

    fn frames_are_compared_with_a_bounded_past(device: &dyn TestDevice) {
        for shape in [ODD_SHAPE, Shape { width: 7, height: 45 }] {
            let mut frames: Vec<_> =
                (0..34).map(|seed| random_with_blanks(shape, seed % 26).unwrap()).collect();
            frames[3].fill(7.0);
            frames[4][..shape.pixels() / 2].fill(f32::NAN);
            let thumbnails: Vec<_> = frames.iter().map(|frame| thumbnail(shape, frame)).collect();
            let stage = "type = 'similar', over = 'frames', history = 25";
            let records = run_stage(device, stage, shape, frames);
            assert_best(&records, &thumbnails, 3, |frame| frame.saturating_sub(25)..frame);
        }
    }

    fn a_tie_among_frames_goes_to_the_older(device: &dyn TestDevice) {
        let stage = "type = 'similar', over = 'frames', history = 4";
        let records = run_stage(device, stage, ODD_SHAPE, vec![vectors(ODD_SHAPE, 1).unwrap(); 7]);
        assert_eq!(
            Vec::from_iter(rows(&records[6..]).iter().map(|row| [row[2], row[3]])),
            [[2.0, 1.0], [3.0, 1.0], [4.0, 1.0]]
        );
    }

    fn detections_are_compared_with_those_of_earlier_frames(device: &dyn TestDevice) {
        let stages = [
            "type = 'noise', sigma = 10",
            "type = 'shift', hold_still = true",
            "type = 'whiten'",
            "type = 'detect', threshold = 3",
            "type = 'similar', over = 'detections', k = 2, history = 50",
        ];
        let case = TestCase {
            stages: stages.map(TestStage::from).into(),
            shape: ODD_SHAPE,
            frames: vec![vec![500.0; ODD_SHAPE.pixels()]; 12],
        };
        let (records, mut cores, mut earlier) = (device.run(&case).unwrap(), Vec::new(), Vec::new());
        for record in &records {
            let cutouts = record.cutouts.as_ref().unwrap();
            assert_eq!(cutouts.len(), record.detections.as_ref().unwrap().len());
            earlier.extend(vec![cores.len(); cutouts.len()]);
            cores.extend(cutouts.iter().map(|pair| {
                let core = (0..64).map(|n| f64::from(pair.cutout().sigmas()[16 * (4 + n / 8) + 4 + n % 8]));
                core.map(|value| if value.is_nan() { 0.0 } else { value }).collect()
            }));
        }
        assert!(cores.len() > 100);
        assert_best(&records, &cores, 2, |item| earlier[item].saturating_sub(50)..earlier[item]);
    }
}
