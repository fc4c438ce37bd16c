//! Fits a source to a difference by weighted least squares, and tells how well that measures it.

use std::array::from_fn;

use multiversion::multiversion;
use serde::{Deserialize, Serialize};

use super::estimate::Estimate;
use super::profile::{LightProfile, LightSource, Rendering};
use super::template::Difference;
use crate::core::frame::PointErrors;
use crate::core::least_squares::{LeastSquares, LinearFit};
use crate::core::statistics::median;
use crate::stages::common::image_view::at_least;
use crate::stages::common::motion::{advance, between};

/// The unknowns: the first four as the slopes of a [`Rendering`], the angle, the flux, and the level of the sky.
const UNKNOWNS: usize = 7;
const ALONG: usize = 0;
const ACROSS: usize = 1;
const WIDTH: usize = 2;
const TRAIL: usize = 3;
const ANGLE: usize = 4;
const FLUX: usize = 5;
const LEVEL: usize = 6;
/// An error that leaves an unknown free.
const FREE: f64 = 1e15;

const MAX_STEPS: usize = 16;
/// The fit ends with a step that lowers its chi-square by less than this.
const CONVERGED: f64 = 0.1;
/// A step changes the width, and the variance along the trail, by at most this share.
const MAX_GROWTH: f64 = 0.4;
/// No model of a cell is better than this share.
const MODEL_ERROR: f32 = 0.01;
/// A cell has half its weight if it is this many sigma off, when the model may be off by this share; and by that one
/// at first.
const OUTLIER_SIGMAS: f32 = 4.0;
const TOLERANCE: f32 = 0.25;
const FIRST_TOLERANCE: f32 = 2.0;
/// Nor is a cell an outlier for an error of this share of the source's peak.
const PEAK_TOLERANCE: f32 = 0.02;
/// A star's total light is that within this many widths, over the sky that lies beyond. It is summed in so many rings.
const TOTAL_WIDTHS: f32 = 6.0;
const RINGS: usize = 12;
/// The aperture reaches this many widths from the trail.
const APERTURE_WIDTHS: f32 = 4.0;
/// The share by which the model's flux may be off although it fits, as the wings change.
const WING_ERROR: f64 = 0.015;
/// Residuals show a misfit once their chi-square is this many sigma too high.
const MISFIT_SIGMAS: f64 = 3.0;
/// A lopsided image has its centre in doubt by this share of the distance to its centroid.
const LOPSIDED_SHIFT: f64 = 0.5;
/// A stamp's own noise is taken to be at least this share of the variance that the stages measured.
const MIN_NOISE_SHARE: f64 = 0.8;
/// The light that saturation has cut off is known to this share, and is at most this many times what is left.
const CLIPPED_ERROR: f64 = 0.05;
const MAX_CLIPPED_RATIO: f64 = 3.0;
/// The end of a faint trail is as uncertain as this many times its length over the square of its significance.
const FAINT_END_ERROR: f64 = 3.0;

/// What is known of a source before it is fitted.
#[derive(Clone, Copy)]
pub struct Expectation {
    pub source: LightSource,
    /// The standard errors of its position along and across its trail, its width as a share, its trail and its angle.
    pub errors: [f64; 5],
}

/// A source as it is measured.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Measurement {
    pub source: LightSource,
    pub errors: PointErrors,
    /// Those of either end of its trail.
    pub end_errors: PointErrors,
}

/// A source that fits a difference.
pub struct SourceFit<'a> {
    pub source: LightSource,
    pub difference: &'a Difference,
    expected: Expectation,
    level: f64,
    rendering: Rendering,
    /// For each cell: the source's light, what the model leaves, and its weight.
    model: Vec<f32>,
    pub residuals: Vec<f32>,
    pub weights: Vec<f32>,
    /// The normal equations of the next step, without what was expected.
    sums: LeastSquares,
}

impl<'a> SourceFit<'a> {
    /// Fits by Gauss-Newton steps from `start`. `None` if the numbers overflow.
    pub fn new(
        difference: &'a Difference,
        profile: &LightProfile,
        start: LightSource,
        expected: Expectation,
    ) -> Option<Self> {
        let mut fit = Self::starting_at(difference, start, expected);
        let mut tolerance = FIRST_TOLERANCE;
        for step in 0..MAX_STEPS {
            fit.linearise(profile, tolerance);
            let solved = fit.solve(fit.expected.errors)?;
            fit.advance(&solved.parameters);
            if step > 0 && solved.improvement < CONVERGED {
                break;
            }
            tolerance = TOLERANCE;
        }
        fit.compare(profile, tolerance);
        Some(fit)
    }

    /// Compares a source with a difference, and leaves it as it is.
    pub fn unmoved(difference: &'a Difference, profile: &LightProfile, source: LightSource) -> Self {
        let mut fit = Self::starting_at(difference, source, Expectation { source, errors: [FREE; 5] });
        fit.compare(profile, TOLERANCE);
        fit
    }

    fn starting_at(difference: &'a Difference, source: LightSource, expected: Expectation) -> Self {
        let zeros = vec![0.0; difference.values.len()];
        Self {
            source,
            difference,
            expected,
            level: 0.0,
            rendering: Rendering::default(),
            model: zeros.clone(),
            residuals: zeros.clone(),
            weights: zeros,
            sums: LeastSquares::new(UNKNOWNS),
        }
    }

    /// Takes the weighted mean off a value for each cell, which leaves what the sky's level can't stand in for.
    pub fn take_level_off(&self, values: &mut [f32]) {
        let sum: f32 = values.iter().zip(&self.weights).map(|(value, weight)| value * weight).sum();
        let mean = sum / self.weights.iter().sum::<f32>().max(f32::MIN_POSITIVE);
        values.iter_mut().for_each(|value| *value -= mean);
    }

    /// Draws the source, and weighs each cell.
    fn compare(&mut self, profile: &LightProfile, tolerance: f32) {
        let Self { source, difference, level, rendering, model, residuals, weights, .. } = self;
        profile.render(source, &difference.places, rendering);
        let flux = (source.flux / difference.unit) as f32;
        model.iter_mut().zip(&rendering.light).for_each(|(model, light)| *model = flux * light);
        let peak = model.iter().fold(0.0, |peak, &light| at_least(light, peak));
        weigh(difference, model, *level as f32, [tolerance, PEAK_TOLERANCE * peak], residuals, weights);
    }

    fn linearise(&mut self, profile: &LightProfile, tolerance: f32) {
        self.compare(profile, tolerance);
        let Rendering { along, across, light, slopes } = &self.rendering;
        let turn = |cell: usize| along[cell] * slopes[ACROSS][cell] - across[cell] * slopes[ALONG][cell];
        let (turns, ones) = (Vec::from_iter((0..light.len()).map(turn)), vec![1.0; light.len()]);
        let columns = [&slopes[0], &slopes[1], &slopes[2], &slopes[3], &turns, light, &ones];
        let flux = self.source.flux / self.difference.unit;
        let scales: [f64; UNKNOWNS] = from_fn(|unknown| if unknown < FLUX { flux } else { 1.0 });
        self.sums = normal_equations(columns.map(Vec::as_slice), scales, &self.residuals, &self.weights);
    }

    /// The next step, when the source is expected within these errors.
    fn solve(&self, errors: [f64; 5]) -> Option<LinearFit> {
        let (now, expected) = (&self.source, &self.expected.source);
        let ([x, y], [cos, sin]) = (between(now.centre, expected.centre), now.heading());
        let offsets = [
            x * cos + y * sin,
            y * cos - x * sin,
            (expected.width / now.width).ln(),
            expected.trail - now.trail,
            expected.angle - now.angle,
        ];
        let mut sums = self.sums.clone();
        for (unknown, (offset, error)) in offsets.into_iter().zip(errors).enumerate() {
            sums.add(&unit_row::<UNKNOWNS>(unknown), offset, error.powi(-2));
        }
        sums.add(&unit_row::<UNKNOWNS>(LEVEL), -self.level, self.difference.level_error.powi(-2));
        sums.solve(&[FREE; UNKNOWNS])
    }

    fn advance(&mut self, step: &[f64]) {
        let LightSource { centre, flux, width, trail, angle } = self.source;
        let (length, [cos, sin]) = (width * width + trail.max(0.0), self.source.heading());
        let limits = [length.sqrt(), width, MAX_GROWTH, MAX_GROWTH * length, 0.5 * width / length.sqrt()];
        // The whole step shrinks, since its parts make up for each other.
        let share = limits.iter().zip(step).map(|(limit, step)| limit / step.abs()).fold(1.0, f64::min);
        let step: [f64; UNKNOWNS] = from_fn(|unknown| share * step[unknown]);
        self.level += step[LEVEL];
        self.source = LightSource {
            centre: advance(advance(centre, [cos, sin], step[ALONG]), [-sin, cos], step[ACROSS]),
            flux: flux + step[FLUX] * self.difference.unit,
            width: width * step[WIDTH].exp(),
            trail: (trail + step[TRAIL]).max(-MAX_GROWTH * width * width),
            angle: angle + step[ANGLE],
        };
    }

    /// The standard error of its flux, from the noise alone.
    pub fn flux_error(&self) -> f64 {
        let variance =
            self.solve(self.expected.errors).map(|solved| solved.variance(&unit_row::<UNKNOWNS>(FLUX)));
        variance.unwrap_or(f64::INFINITY).sqrt() * self.difference.unit
    }

    /// The width and the trail that these cells alone would give, to first order, each with its variance. That of the
    /// width is of its logarithm.
    pub fn free_shape(&self) -> Option<[(f64, f64); 2]> {
        let [along, across, _, _, angle] = self.expected.errors;
        let solved = self.solve([along, across, FREE, FREE, angle])?;
        let at = |unknown, now: f64| {
            (now + solved.parameters[unknown], solved.variance(&unit_row::<UNKNOWNS>(unknown)))
        };
        Some([at(WIDTH, self.source.width.ln()), at(TRAIL, self.source.trail)])
    }

    /// The source's light as a sum, with what its neighbours add left out of each ring around it.
    pub fn total_light(&self) -> Estimate {
        let (mut rings, step) =
            (vec![Vec::new(); RINGS + 1], TOTAL_WIDTHS * self.source.width as f32 / RINGS as f32);
        for (cell, squared) in self.squared_distances().enumerate() {
            rings[((squared.sqrt() / step) as usize).min(RINGS)].push(cell);
        }
        let mean_light = |cells: &[usize]| {
            let residuals = || cells.iter().map(|&cell| self.residuals[cell]);
            let middle = median(residuals()).unwrap_or(0.0);
            // Beyond the core, the misfit is the same all round a ring.
            let deviation = median(residuals().map(|residual| (residual - middle).abs())).unwrap_or(0.0);
            let limit = OUTLIER_SIGMAS * deviation.max(1.0);
            let light = |&cell: &usize| {
                self.model[cell] + middle + (self.residuals[cell] - middle).max(-limit).min(limit)
            };
            f64::from(cells.iter().map(light).sum::<f32>()) / cells.len().max(1) as f64
        };
        let (inside, sky) = (&rings[..RINGS], mean_light(&rings[RINGS]));
        let sum: f64 = inside.iter().map(|ring| ring.len() as f64 * (mean_light(ring) - sky)).sum();
        let (cells, unit) =
            (inside.iter().map(Vec::len).sum::<usize>() as f64, self.difference.unit * self.difference.area);
        Estimate {
            value: sum * unit,
            error: (cells + cells * cells / rings[RINGS].len() as f64).sqrt() * unit,
        }
    }

    /// The light that the model leaves in the aperture.
    pub fn leftover(&self) -> Estimate {
        let (aperture, unit) = (self.aperture(), self.difference.unit);
        Estimate { value: aperture.residual * unit, error: aperture.variance.sqrt() * unit }
    }

    /// The square of each cell's distance from the source's trail.
    fn squared_distances(&self) -> impl Iterator<Item = f32> {
        let (Rendering { along, across, .. }, half_length) =
            (&self.rendering, self.source.half_length() as f32);
        along
            .iter()
            .zip(across)
            .map(move |(along, across)| at_least(along.abs() - half_length, 0.0).powi(2) + across * across)
    }

    /// The source with its total light and its errors. The noise is `scatter` times that of independent cells, and
    /// the total is known no better than the share `total_error`.
    pub fn measurement(&self, profile: &LightProfile, scatter: f64, total_error: f64) -> Option<Measurement> {
        let (source, unit, solved) = (self.source, self.difference.unit, self.solve(self.expected.errors)?);
        let aperture = self.aperture();
        let noise = scatter * scatter * aperture.noise_share;
        let variance = |unknown| noise * solved.variance(&unit_row::<UNKNOWNS>(unknown));
        let (fitted, misfit) = (source.flux / unit, aperture.misfit);

        // The sum in an aperture needs no model, but is noisier. Each counts as far as it can be trusted.
        let doubt = (WING_ERROR.hypot(misfit) * fitted).powi(2);
        let sum_variance = noise * aperture.variance + aperture.cells.powi(2) * variance(LEVEL);
        let added_variance = (sum_variance - variance(FLUX)).max(0.0);
        let trust = doubt / (doubt + added_variance);
        let seen = fitted + trust * (aperture.residual - profile.leftover * fitted) - aperture.clipped;
        let clipped = aperture.clipped.min(MAX_CLIPPED_RATIO * seen);
        let flux_variance = variance(FLUX)
            + trust * trust * added_variance
            + (total_error * seen).powi(2)
            + ((1.0 - trust) * misfit * fitted).powi(2)
            + (CLIPPED_ERROR.hypot(misfit) * clipped).powi(2);

        let (half_length, [cos, sin]) = (source.half_length(), source.heading());
        let faint_ends = FAINT_END_ERROR * 2.0 * half_length * variance(FLUX) / fitted.powi(2);
        let [along, across] = [ALONG, ACROSS].map(|axis| {
            let (moment, noise) = (aperture.moments[axis], noise * aperture.moment_variances[axis]);
            let lopsided = (moment * moment - MISFIT_SIGMAS.powi(2) * noise).max(0.0) / (fitted * fitted);
            aperture.slope_noise * variance(axis) + LOPSIDED_SHIFT.powi(2) * lopsided
        });
        let along = along + faint_ends.powi(2);
        let errors = |along: f64, across: f64| PointErrors {
            flux: (flux_variance.sqrt() * unit) as f32,
            covariance: [
                along * cos * cos + across * sin * sin,
                (along - across) * cos * sin,
                along * sin * sin + across * cos * cos,
            ]
            .map(|part| part as f32),
        };
        let length_variance = variance(TRAIL) * (1.5 / half_length.max(source.width)).powi(2);
        (seen > 0.0 && fitted > 0.0 && (flux_variance + along + across).is_finite()).then(|| Measurement {
            source: LightSource { flux: (seen + clipped) * unit, ..source },
            errors: errors(along, across),
            end_errors: errors(along + length_variance, across + variance(ANGLE) * half_length.powi(2)),
        })
    }

    fn aperture(&self) -> ApertureSums {
        /// A few cells of sky say little, so the stages' noise counts as this many.
        const USUAL_CELLS: f32 = 20.0;
        let Difference { variances, is_linear, photon, area, .. } = self.difference;
        let Rendering { along, across, slopes, .. } = &self.rendering;
        let radius = APERTURE_WIDTHS * self.source.width as f32;
        let usual = variances.iter().copied().fold(f32::MAX, f32::min);
        let (mut sums, mut sky, mut object) = (ApertureSums::default(), [USUAL_CELLS; 2], [0.0; 5]);
        for (cell, squared) in self.squared_distances().enumerate() {
            let (model, residual) = (self.model[cell], self.residuals[cell]);
            let (variance, weight) = (variances[cell] + photon * at_least(model, 0.0), self.weights[cell]);
            if is_linear[cell] == 0.0 {
                sums.clipped += area * f64::from(at_least(-residual, 0.0));
            } else if squared > radius * radius {
                sky = [sky[0] + weight * residual * residual, sky[1] + weight * variance];
            } else {
                // On a star, the model knows more than the cell does.
                let pixels = area * f64::from((2.0 * usual / variances[cell]).min(1.0));
                sums.add(
                    pixels,
                    residual.into(),
                    variance.into(),
                    [along[cell], across[cell]].map(f64::from),
                );
                let steepness = weight * (slopes[ALONG][cell].powi(2) + slopes[ACROSS][cell].powi(2));
                let noisy = steepness * variance / (variance + (MODEL_ERROR * model).powi(2));
                let parts = [residual * residual / variance, 1.0, model * model / variance, steepness, noisy];
                object = from_fn(|part| object[part] + f64::from(parts[part]));
            }
        }
        let [chi_square, cells, signal, steepness, noisy] = object;
        let noise_share = f64::from(sky[0] / sky[1]).max(MIN_NOISE_SHARE);
        let excess = chi_square - noise_share * (cells + MISFIT_SIGMAS * (2.0 * cells).sqrt());
        let (misfit, slope_noise) =
            ((excess.max(0.0) / signal).sqrt().min(1.0), (noisy / steepness).min(1.0));
        ApertureSums { noise_share, misfit, slope_noise, ..sums }
    }
}

/// What a fit leaves around its source, in the units of the difference.
#[derive(Default)]
struct ApertureSums {
    /// The sum of the residuals in the aperture, its variance, and how many pixels it has.
    residual: f64,
    variance: f64,
    cells: f64,
    /// The sums of the residuals times their offsets along the trail and across it, and the variances of those.
    moments: [f64; 2],
    moment_variances: [f64; 2],
    /// The model's light that saturation has cut off.
    clipped: f64,
    /// The variance of the sky around it, as a share of what was expected.
    noise_share: f64,
    /// The residuals beyond the noise, as a share of the model.
    misfit: f64,
    /// The share of the position's variance that is noise. The rest is [`MODEL_ERROR`], which is even and moves nothing.
    slope_noise: f64,
}

impl ApertureSums {
    /// Adds a cell that counts as so many pixels.
    fn add(&mut self, pixels: f64, residual: f64, variance: f64, offsets: [f64; 2]) {
        let (residual, variance) = (pixels * residual, pixels * pixels * variance);
        self.residual += residual;
        self.variance += variance;
        self.cells += pixels;
        self.moments = from_fn(|axis| self.moments[axis] + offsets[axis] * residual);
        self.moment_variances =
            from_fn(|axis| self.moment_variances[axis] + offsets[axis].powi(2) * variance);
    }
}

/// The row of a fit that observes one unknown alone.
pub fn unit_row<const N: usize>(unknown: usize) -> [f64; N] {
    from_fn(|other| f64::from(other == unknown))
}

#[multiversion(targets("x86_64+avx2"))]
fn weigh(
    difference: &Difference,
    model: &[f32],
    level: f32,
    [share, least]: [f32; 2],
    residuals: &mut [f32],
    weights: &mut [f32],
) {
    let known = difference.values.iter().zip(&difference.variances).zip(&difference.is_linear);
    for ((((value, variance), is_linear), &model), (residual, weight)) in
        known.zip(model).zip(residuals.iter_mut().zip(weights))
    {
        let variance = variance + difference.photon * at_least(model, 0.0) + (MODEL_ERROR * model).powi(2);
        *residual = value - level - model;
        let outlying = residual.powi(2)
            / (OUTLIER_SIGMAS.powi(2) * (variance + (share * model).powi(2) + least * least));
        *weight = is_linear / (variance * (1.0 + outlying * outlying));
    }
}

/// Those that fit the `columns`, each times its scale, to the `values`.
#[multiversion(targets("x86_64+avx2"))]
pub fn normal_equations<const N: usize>(
    columns: [&[f32]; N],
    scales: [f64; N],
    values: &[f32],
    weights: &[f32],
) -> LeastSquares {
    #[inline(always)]
    fn dot(one: &[f32], other: &[f32]) -> f64 {
        let ((ones, one_rest), (others, other_rest)) = (one.as_chunks::<8>(), other.as_chunks::<8>());
        let mut lanes = [0.0; 8];
        for (one, other) in ones.iter().zip(others) {
            (0..8).for_each(|lane| lanes[lane] += one[lane] * other[lane]);
        }
        let rest: f32 = one_rest.iter().zip(other_rest).map(|(one, other)| one * other).sum();
        f64::from(rest + crate::backend::cpu::total(lanes))
    }
    let (mut matrix, mut vector, mut weighted) = (vec![0.0; N * N], vec![0.0; N], vec![0.0; weights.len()]);
    for row in 0..N {
        weighted.iter_mut().zip(columns[row].iter().zip(weights)).for_each(|(into, (a, b))| *into = a * b);
        vector[row] = scales[row] * dot(&weighted, values);
        for column in 0..=row {
            matrix[row * N + column] = scales[row] * scales[column] * dot(&weighted, columns[column]);
        }
    }
    LeastSquares::of_sums(matrix, vector)
}
