//! Fits the magnitude of a unit of light across the frame: vignetting is even about the centre, and extinction
//! and thin cloud add a slope.

use super::stars::ImageStar;
use crate::core::frame::Shape;
use crate::core::least_squares::{LeastSquares, dot};
use crate::core::photometry::{Band, MAGNITUDES_PER_SHARE, ZeroPoint, magnitudes_of};
use crate::core::statistics::{MEDIAN_CHI_SQUARED, median};

const MIN_STARS: usize = 5;
/// The brightest so many show how much of a star's light is in its wings.
const CORE_STARS: usize = 30;
/// A star's light is at least this many times its error. A fainter one is more often found if noise adds to it.
const MIN_SIGNIFICANCE: f64 = 10.0;
/// The priors of the slopes and of the vignetting at the corners, in magnitudes, of which the stars choose one.
const PRIORS: [f64; 4] = [0.003, 0.03, 0.2, 1.0];
/// The least scatter that stars are given beyond their noise, in magnitudes.
const MIN_SCATTER: f64 = 0.003;
/// At least so many stars show it.
const MIN_SCATTER_STARS: usize = 20;
/// A star that is this many sigma off has half the weight: it is variable, double or behind a branch.
const OUTLIER_SIGMAS: f64 = 2.5;
const STEPS: usize = 6;

/// Takes each matched star with its magnitude in the catalogue, the brightest first. `None` if too few are fit for it.
pub fn fit_zero_point(
    stars: impl Iterator<Item = (ImageStar, f32)>,
    shape: Shape,
    band: Band,
) -> Option<ZeroPoint> {
    let usable =
        Vec::from_iter(stars.filter(|(star, _)| !star.is_saturated && star.significance > MIN_SIGNIFICANCE));
    let core_share = median(usable.iter().take(CORE_STARS).map(|(star, _)| star.core_flux / star.flux))?;
    // The cores are measured as `detect` measures a point, and with less noise and fewer blends than the totals.
    let samples = Vec::from_iter(usable.iter().map(|&(star, magnitude)| {
        let zero_point = f64::from(magnitude) + magnitudes_of(star.core_flux / core_share);
        (
            ZeroPoint::terms_at(shape, star.position),
            zero_point,
            (MAGNITUDES_PER_SHARE / star.significance).powi(2),
        )
    }));
    // A Gaussian finds too much light in a ring, but `detect` fits those with their own shape.
    let core_share = core_share.min(1.0);
    let level = median(samples.iter().map(|sample| sample.1)).filter(|_| samples.len() >= MIN_STARS)?;
    let mut fitted =
        ZeroPoint { band, shape, coefficients: [level, 0.0, 0.0, 0.0, 0.0], core_share, error: 0.0 };
    let deviations = samples.iter().map(|sample| (sample.1 - level).powi(2) / MEDIAN_CHI_SQUARED);
    let mut excess = median(deviations)?;
    for _ in 0..STEPS {
        let squared =
            |(terms, value, _): &([f64; 5], f64, f64)| (value - dot(terms, &fitted.coefficients)).powi(2);
        excess = excess_variance(samples.iter().map(|sample| (squared(sample), sample.2)), excess);
        let mut equations = LeastSquares::new(fitted.coefficients.len());
        for sample @ (terms, value, variance) in &samples {
            let outlying = squared(sample) / (OUTLIER_SIGMAS.powi(2) * (variance + excess));
            equations.add(terms, value - level, 1.0 / ((variance + excess) * (1.0 + outlying * outlying)));
        }
        let fits = PRIORS
            .iter()
            .filter_map(|&prior| equations.solve(&[10.0, prior / 3.0, prior / 3.0, prior, prior / 2.0]));
        let fit = fits.max_by(|a, b| a.log_evidence.total_cmp(&b.log_evidence))?;
        fitted.coefficients.copy_from_slice(&fit.parameters);
        fitted.coefficients[0] += level;
        // An object's unknown colour puts it as far off as the stars' colours put them.
        fitted.error = (excess + median(samples.iter().map(|sample| fit.variance(&sample.0)))?).sqrt();
    }
    Some(fitted)
}

/// The variance that stars have beyond their noise, from each one's squared residual and noise. It shows best in those
/// whose noise is below the `last` estimate.
fn excess_variance(stars: impl Iterator<Item = (f64, f64)>, last: f64) -> f64 {
    let mut stars = Vec::from_iter(stars);
    stars.sort_by(|a, b| a.1.total_cmp(&b.1));
    stars.truncate(stars.partition_point(|(_, noise)| *noise < last).max(MIN_SCATTER_STARS));
    let excess = median(stars.iter().map(|(squared, noise)| squared / MEDIAN_CHI_SQUARED - noise));
    excess.unwrap_or(0.0).max(MIN_SCATTER.powi(2))
}
