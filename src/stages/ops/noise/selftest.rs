//! The self-test and benchmark of `noise`, and its tests against a reference in `f64`.

use anyhow::Result;

use super::{Config, NoiseDistribution};
use crate::stages::harness::*;

const DISTRIBUTIONS: [(&str, NoiseDistribution); 3] = [
    ("uniform", NoiseDistribution::Uniform),
    ("normal", NoiseDistribution::Normal),
    ("poisson", NoiseDistribution::Poisson),
];

fn stage(distribution: NoiseDistribution) -> Config {
    Config { distribution, sigma: 1.0, seed: 5 << 32 | 7 }
}

pub fn compare(device: &dyn TestDevice) -> Result<Vec<ToleranceCheck>> {
    // From a thousandth to a million.
    let means: Vec<f32> =
        random_with_blanks(ODD_SHAPE, 1)?.iter().map(|share| 1e-3 * 1e9f32.powf(*share)).collect();
    let mut checks = Vec::new();
    for (name, distribution) in DISTRIBUTIONS {
        let case = TestCase::with_frames(stage(distribution), ODD_SHAPE, vec![means.clone(); 2]);
        checks.extend(case.against_cpu(&format!("noise {name}"), device, 1e-5)?);
    }
    Ok(checks)
}

pub fn time(device: &dyn TestDevice, size: Option<Shape>) -> Result<Vec<SpeedFigure>> {
    let shape = size.unwrap_or(LARGE_SHAPE);
    let mut case = TestCase::new(stage(NoiseDistribution::Normal), shape, random_pixels(shape, 1)?);
    case.frames[0].iter_mut().for_each(|mean| *mean *= 1000.0);
    let figure = |(name, distribution)| {
        case.stages = vec![stage(distribution).into()];
        let value = shape.pixels() as f64 / device.seconds(&case)? / 1e9;
        Ok(SpeedFigure { name: format!("noise.{name}.{shape}"), value, unit: "G samples/s" })
    };
    DISTRIBUTIONS.into_iter().map(figure).collect()
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;
    use crate::stages::common::random::philox;

    on_both_back_ends!(
        follows_its_formula,
        has_its_distribution,
        is_independent_between_pixels_frames_and_seeds,
        counts_are_poisson_for_every_mean,
        counts_of_odd_means_are_blank_or_zero,
    );

    const SQUARE: Shape = Shape { width: 500, height: 500 };

    fn draws(device: &dyn TestDevice, options: &str, level: f32, frames: usize) -> Vec<f64> {
        let stage = format!("type = 'noise', {options}");
        let case = TestCase::with_frames(stage.as_str(), SQUARE, vec![vec![level; SQUARE.pixels()]; frames]);
        pixels(&device.run(&case).unwrap())
    }

    /// Pearson's test, at a level that chance fails about once in a million times.
    #[track_caller]
    fn assert_fits(bins: impl Iterator<Item = i64>, probabilities: &[f64]) {
        let mut counts = vec![0.0; probabilities.len()];
        bins.for_each(|bin| counts[usize::try_from(bin).unwrap()] += 1.0);
        let (total, mut pooled, mut terms) = (counts.iter().sum::<f64>(), (0.0, 0.0), Vec::new());
        for (count, probability) in counts.iter().zip(probabilities) {
            pooled = (pooled.0 + count, pooled.1 + total * probability);
            if pooled.1 >= 20.0 {
                terms.push((pooled.0 - pooled.1).powi(2) / pooled.1);
                pooled = (0.0, 0.0);
            }
        }
        let (sum, freedom) = (terms.iter().sum::<f64>(), terms.len() as f64);
        assert!(sum < freedom + 5.0 * (2.0 * freedom).sqrt() + 15.0, "chi squared is {sum} of {freedom}");
    }

    fn follows_its_formula(device: &dyn TestDevice) {
        let frames = vec![random_with_blanks(ODD_SHAPE, 1).unwrap(); 2];
        for (stream, name) in [(0, "uniform"), (1, "normal")] {
            let term = |frame: usize, pixel: usize| {
                let words = philox(9, [pixel as u32 / 4, stream, frame as u32, 0]);
                let unit = |word: usize| f64::from(words[word] >> 8) / 2f64.powi(24);
                let share = f64::from(((words[pixel & 2] >> 1) as f32 + 0.5) / 2f32.powi(31));
                let (sin, cos) = (TAU * (unit(pixel & 2 | 1) - 0.5)).sin_cos();
                let normal = 3.0 * (-2.0 * share.ln()).sqrt() * [cos, sin][pixel % 2];
                if stream == 0 { unit(pixel % 4) } else { normal }
            };
            let area = ODD_SHAPE.pixels();
            let expected = (0..2 * area).map(|n| f64::from(frames[0][n % area]) + term(n / area, n % area));
            let stage = format!("type = 'noise', distribution = '{name}', sigma = 3, seed = 9");
            let records = run_stage(device, stage.as_str(), ODD_SHAPE, frames.clone());
            assert_pixels(&records, expected, 2e-5);
        }
    }

    fn has_its_distribution(device: &dyn TestDevice) {
        let uniform = draws(device, "distribution = 'uniform'", 0.0, 1);
        assert_fits(uniform.iter().map(|draw| (200.0 * draw).floor() as i64), &[0.005; 200]);
        // Bins of a fiftieth of a sigma, out to seven.
        let density = |bin| (-0.5 * ((f64::from(bin) + 0.5) / 50.0).powi(2)).exp() / TAU.sqrt() / 50.0;
        let bins = draws(device, "sigma = 50", 350.0, 4).into_iter().map(|draw| draw.floor() as i64);
        assert_fits(bins, &Vec::from_iter((-350..350).map(density)));
    }

    fn is_independent_between_pixels_frames_and_seeds(device: &dyn TestDevice) {
        let all = [draws(device, "seed = 1", 0.0, 2), draws(device, "seed = 2", 0.0, 1)].concat();
        let pixels = SQUARE.pixels();
        for lag in [1, 2, 4, 256, SQUARE.width, 1 << 14, pixels, 2 * pixels] {
            let sum: f64 = all[..pixels].iter().zip(&all[lag..]).map(|(a, b)| a * b).sum();
            assert!(sum.abs() < 5.0 * (pixels as f64).sqrt(), "{lag}: {sum}");
        }
    }

    fn counts_are_poisson_for_every_mean(device: &dyn TestDevice) {
        for mean in [0.01, 0.7, 9.99, 10.0, 37.5, 1000.0, 2e6] {
            let counts = draws(device, "distribution = 'poisson'", mean, 1);
            let (mean, mut logarithm) = (f64::from(mean), f64::from(-mean));
            let probabilities = (0..(mean + 8.0 * mean.sqrt() + 8.0) as u32).map(|count| {
                logarithm += if count > 0 { (mean / f64::from(count)).ln() } else { 0.0 };
                logarithm.exp()
            });
            assert!(counts.iter().all(|count| count.fract() == 0.0));
            assert_fits(counts.iter().map(|&count| count as i64), &Vec::from_iter(probabilities));
        }
    }

    fn counts_of_odd_means_are_blank_or_zero(device: &dyn TestDevice) {
        let (shape, means) = (Shape { width: 5, height: 1 }, vec![f32::NAN, -3.0, 0.0, 1e-30, 3e38]);
        let case = TestCase::new("type = 'noise', distribution = 'poisson'", shape, means);
        assert_pixels(&device.run(&case).unwrap(), [f64::NAN, 0.0, 0.0, 0.0, 3e38], 1e-7);
    }
}
