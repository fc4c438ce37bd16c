//! The self-test and benchmark of `inject`, and its tests against a reference in `f64`.

use anyhow::Result;

use super::Config;
use crate::stages::harness::*;

/// So many that some overlap, and so fast that some leave.
fn crowded() -> Result<TestCase> {
    let config = Config { count: 90, life: 4, max_speed: 70.0, ..Default::default() };
    let frames = (0..10).map(|seed| random_with_blanks(ODD_SHAPE, seed)).collect::<Result<_>>()?;
    Ok(TestCase::with_frames(config, ODD_SHAPE, frames))
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    crowded()?.against_cpu("inject", device, 1e-3)
}

pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(Shape { width: 2048, height: 2048 });
    let case = TestCase::new(Config::default(), shape, random_pixels(shape, 1)?);
    Ok(vec![SpeedFigure { name: format!("inject.{shape}"), value: 1e3 * device.seconds(&case)?, unit: "ms" }])
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;
    use std::slice::from_ref;

    use super::*;

    on_both_back_ends!(draws_what_its_table_says, gives_a_matched_filter_the_snr);

    fn draws_what_its_table_says(device: &dyn TestDevice) {
        // Slow enough to stay in view, so that the table has them all.
        let stages = vec!["type = 'inject', count = 90, life = 4, star_sigma = 2".into()];
        let case = TestCase { stages, ..crowded().unwrap() };
        let records = device.run(&case).unwrap();
        for (record, frame) in records.iter().zip(&case.frames) {
            let (cells, index) = (cells(from_ref(record)), record.origin.index);
            let rows = cells.as_chunks::<6>().0;
            assert!(rows.iter().map(|row| row[0] as u64).eq((1..=90).map(|number| index / 4 * 90 + number)));
            let expected = frame.iter().enumerate().map(|(pixel, &sky)| {
                let (column, row) = ((pixel % ODD_SHAPE.width) as f64, (pixel / ODD_SHAPE.width) as f64);
                let light = |[_, x, y, _, _, flux]: &[f64; 6]| {
                    flux / (4.0 * TAU) * (((column - x).powi(2) + (row - y).powi(2)) / -8.0).exp()
                };
                f64::from(sky) + rows.iter().map(light).sum::<f64>()
            });
            assert_pixels(from_ref(record), expected, 2e-5);
        }
        let (first, fourth) = (cells(&records[..1]), cells(&records[3..4]));
        for ([_, x, y, vx, vy, _], later) in first.as_chunks().0.iter().zip(fourth.chunks(6)) {
            assert!((x + 3.0 * vx - later[1]).hypot(y + 3.0 * vy - later[2]) < 1e-3);
            assert!((1.0..=4.0).contains(&vx.hypot(*vy)));
        }
    }

    fn gives_a_matched_filter_the_snr(device: &dyn TestDevice) {
        let mut case = TestCase::new("type = 'noise', sigma = 7", ODD_SHAPE, vec![100.0; ODD_SHAPE.pixels()]);
        let sky = pixels(&device.run(&case).unwrap());
        case.stages.push("type = 'inject', count = 1, snr = 12".into());
        let with_mover = pixels(&device.run(&case).unwrap());
        let snr = with_mover.iter().zip(sky).map(|(a, b)| ((a - b) / 7.0).powi(2)).sum::<f64>().sqrt();
        assert!((snr - 12.0).abs() < 0.4, "{snr}");
    }
}
