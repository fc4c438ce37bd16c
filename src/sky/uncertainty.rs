//! The uncertainty of a position: what its significance allows, and what the track's own scatter adds.

use std::array::from_fn;
use std::f64::consts::SQRT_2;

use sofars::consts::DR2AS;
use sofars::vm::{pdp, pmp};

use crate::core::frame::{SkyPosition, TrackPoint};
use crate::core::statistics::quantile;
use crate::core::wcs::{SkyDirection, east_and_north, ra_dec};

/// So many points in a row leave one residual about a parabola, which follows a track that curves or speeds up.
const WINDOW: usize = 4;
/// Until a track has shown its scatter, this many pixels are assumed, and this many once it is measured again.
const USUAL_SCATTER: f64 = 0.15;
const MEASURED_SCATTER: f64 = 0.05;
/// That assumption's share of the standard error is as if it were so many windows.
const USUAL_WINDOWS: f64 = 2.0;

/// A point on the sky. Pairs are east and north, and angles are arcseconds.
pub struct SkyMeasurement {
    /// Its index among the track's points.
    pub point_index: usize,
    pub direction: SkyDirection,
    /// East and north, per column and per row.
    pub scale: [[f64; 2]; 2],
    /// What noise alone would give.
    pub variances: [f64; 2],
    /// An error that its neighbours share, so that no scatter shows it.
    pub bias: f64,
}

/// The length of a track's streaks where nothing cuts them short, in pixels.
pub fn streak_length(points: &[TrackPoint]) -> f64 {
    quantile(points.iter().map(|point| point.detection.length()), 0.75).unwrap_or(0.0).into()
}

/// The variances that noise gives a point, if the object's streaks are `streak_length` long.
pub fn noise_variances(
    TrackPoint { detection, errors, .. }: &TrackPoint,
    star_sigma: f64,
    streak_length: f64,
    scale: [[f64; 2]; 2],
) -> [f64; 2] {
    if let Some([xx, xy, yy]) = errors.map(|errors| errors.covariance.map(f64::from)) {
        return scale.map(|[x, y]| x * x * xx + 2.0 * x * y * xy + y * y * yy);
    }
    let (snr, length) = (f64::from(detection.snr).max(1.0), f64::from(detection.length()));
    let centroid = SQRT_2 * star_sigma / snr;
    // Each end of a streak is found apart, and one that is cut short has its middle elsewhere.
    let (ends, cut) = (length / snr / SQRT_2, 0.5 * (streak_length - length).max(0.0));
    scale.map(|[x, y]| {
        let [along_x, along_y] = detection.reach.map(|reach| 2.0 * f64::from(reach) / length);
        let along = if length > 0.0 { x * along_x + y * along_y } else { x.hypot(y) };
        (centroid * x.hypot(y)).powi(2) + (along * ends.hypot(cut)).powi(2)
    })
}

/// Gives each of the `points` that has a measurement its position and its errors.
pub fn set_positions(measurements: &[SkyMeasurement], points: &mut [TrackPoint]) {
    let excess = [0, 1].map(|axis| excess_variance(measurements, points, axis));
    for measurement in measurements {
        let [ra, dec] = ra_dec(&measurement.direction);
        let errors = from_fn(|axis| {
            (measurement.variances[axis] + excess[axis] + measurement.bias.powi(2)).sqrt() as f32
        });
        points[measurement.point_index].sky = Some(SkyPosition { ra, dec, errors, ..SkyPosition::default() });
    }
}

/// The variance beyond what noise explains: seeing, registration, blends with stars and unsteady timestamps.
fn excess_variance(measurements: &[SkyMeasurement], points: &[TrackPoint], axis: usize) -> f64 {
    let Some(first) = measurements.first() else { return 0.0 };
    let scatter =
        if points.iter().any(|point| point.errors.is_some()) { MEASURED_SCATTER } else { USUAL_SCATTER };
    let usual = (scatter * first.scale[axis][0].hypot(first.scale[axis][1])).powi(2);
    let (mut sum, mut weights, mut count) = (0.0, 0.0, 0.0);
    for (residual, expected) in
        measurements.array_windows().filter_map(|window| residual(window, points, axis))
    {
        let weight = (expected + usual).powi(-2);
        sum += weight * (residual.powi(2) - expected);
        weights += weight;
        count += 1.0;
    }
    let measured = if count > 0.0 { (sum / weights).max(0.0) } else { 0.0 };
    let assumed = (USUAL_WINDOWS / (count + USUAL_WINDOWS)).powi(2);
    (1.0 - assumed) * measured + assumed * usual
}

/// The third divided difference, scaled to the error of one point, and the variance that noise would give it.
fn residual(window: &[SkyMeasurement; WINDOW], points: &[TrackPoint], axis: usize) -> Option<(f64, f64)> {
    let points = window.each_ref().map(|measurement| &points[measurement.point_index]);
    let apart = |one: &TrackPoint, other: &TrackPoint| match one.time.zip(other.time) {
        Some((one, other)) => one.duration_since(other).as_secs_f64(),
        None => one.frame as f64 - other.frame as f64,
    };
    let (mut sum, mut variance, mut norm) = (0.0, 0.0, 0.0);
    let unit = east_and_north(ra_dec(&window[1].direction))[axis];
    for (index, measurement) in window.iter().enumerate() {
        let others = (0..WINDOW).filter(|&other| other != index);
        let weight = others.map(|other| apart(points[index], points[other])).product::<f64>().recip();
        sum += weight * DR2AS * pdp(&unit, &pmp(&measurement.direction, &window[1].direction));
        variance += weight * weight * measurement.variances[axis];
        norm += weight * weight;
    }
    norm.is_normal().then(|| (sum / norm.sqrt(), variance / norm))
}
