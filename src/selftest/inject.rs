//! The trials of `inject`.

use anyhow::Result;

use super::{ODD, SelfTest, SpeedFigure, TestCase, ToleranceCheck};
use crate::backend::Device;
use crate::core::frame::Shape;
use crate::stages::Config;
use crate::stages::ops::inject;

pub const ENTRY: SelfTest = SelfTest { name: "inject", compare, time };

/// So many that some overlap, and so fast that some leave.
fn crowded() -> Result<TestCase> {
    let config = inject::Config { count: 90, life: 4, max_speed: 70.0, ..Default::default() };
    let frames = (0..10).map(|seed| TestCase::random_with_blanks(ODD, seed)).collect::<Result<_>>()?;
    Ok(TestCase { stages: vec![Config::Inject(config)], shape: ODD, frames })
}

fn compare(device: &Device) -> Result<Vec<ToleranceCheck>> {
    crowded()?.against_cpu("inject", device, 1e-3)
}

fn time(device: &Device, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(Shape { width: 2048, height: 2048 });
    let case = TestCase::new(Config::Inject(inject::Config::default()), shape, TestCase::random(shape, 1)?);
    Ok(vec![SpeedFigure { name: format!("inject.{shape}"), value: 1e3 * case.seconds(device)?, unit: "ms" }])
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;
    use std::slice::from_ref;

    use super::*;
    use crate::selftest::case::{cells, pixels};
    use crate::selftest::testing::{assert_pixels, on_both_back_ends, stage};

    on_both_back_ends!(draws_what_its_table_says, gives_a_matched_filter_the_snr);

    fn draws_what_its_table_says(device: &Device) {
        // Slow enough to stay in view, so that the table has them all.
        let stages = vec![stage("type = 'inject', count = 90, life = 4, star_sigma = 2")];
        let case = TestCase { stages, ..crowded().unwrap() };
        let records = case.run(device).unwrap();
        for (record, frame) in records.iter().zip(&case.frames) {
            let (cells, index) = (cells(from_ref(record)), record.origin.index);
            let rows = cells.as_chunks::<6>().0;
            assert!(rows.iter().map(|row| row[0] as u64).eq((1..=90).map(|number| index / 4 * 90 + number)));
            let expected = frame.iter().enumerate().map(|(pixel, &sky)| {
                let (column, row) = ((pixel % ODD.width) as f64, (pixel / ODD.width) as f64);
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

    fn gives_a_matched_filter_the_snr(device: &Device) {
        let mut case = TestCase::new(stage("type = 'noise', sigma = 7"), ODD, vec![100.0; ODD.pixels()]);
        let sky = pixels(&case.run(device).unwrap());
        case.stages.push(stage("type = 'inject', count = 1, snr = 12"));
        let with_mover = pixels(&case.run(device).unwrap());
        let snr = with_mover.iter().zip(sky).map(|(a, b)| ((a - b) / 7.0).powi(2)).sum::<f64>().sqrt();
        assert!((snr - 12.0).abs() < 0.4, "{snr}");
    }
}
