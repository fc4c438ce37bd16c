//! The Kalman filter that predicts an object from its detections, and weighs a new one against chance.
//!
//! Evidence is the natural logarithm of a likelihood ratio: the object, against unrelated detections.

use std::array::from_fn;
use std::f64::consts::{PI, TAU};

use serde::{Deserialize, Serialize};

use super::geometry::{along_and_across, heading};
use super::linked_detection::{BRIGHT_CLASS, LinkedDetection, RegisteredPeak, STANDOUT_CLASS};
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::motion::{Vector, advance, between, distance_squared, length};

/// The share of its velocity by which an object may wander in a frame, which lets tracklets curve.
const PROCESS_NOISE: f64 = 0.007;
/// The shares of its speed by which a bright object may swerve in one frame, along its path and across it. A
/// fireball brakes, a fisheye bends its path, and a time-lapse drops frames. Among the many faint detections, one
/// would always fit such a swerve.
const SWERVE: [f64; 2] = [0.25, 0.04];
/// Even a slow one may swerve by this share of its width per frame.
const LEAST_SWERVE: f64 = 0.05;
/// The least chance of a swerve in a frame. An object that has swerved is expected to do so again.
const SWERVE_CHANCE: f64 = 0.03;
/// The share of detections that are misplaced by about their own width, as when passing a star.
const OUTLIERS: f64 = 0.06;
/// The radius of the gate in which detections are sought, in standard deviations of an outlier.
const GATE_SIGMAS: f64 = 3.0;
/// The gate is at most this many widths, plus the length of a streak.
const MAX_GATE: f64 = 24.0;
/// The chance of a detection 0, 1, 2, 3 or more brightness classes to one side of the object's own.
const CLASS_CHANCES: [f64; 5] = [0.48, 0.2, 0.035, 0.01, 0.002];
/// No bright class has less chance than this: meteors and glints change by any factor.
const FLARE_CHANCE: f64 = 0.03;
/// The weight of the latest detection in the object's brightness and steadiness, and of a shorter one in its length.
const SMOOTHING: f64 = 0.3;
/// The chance that an object seen as a streak is next seen as a point, or the reverse.
const CHANGE_OF_KIND: f64 = 0.3;
/// More misses in a row than this are an absence: the object is hidden, or between two flashes.
const SHORT_GAP: u64 = 2;
/// The chance that an absence is as long as the one before, give or take a frame.
const REGULAR_FLASHES: f64 = 0.5;
/// The share of its misses that an object is spared when it is far above the threshold.
const SELDOM_MISSED: f64 = 0.6;
/// No single detection can discredit more than this of the others.
const MIN_EVIDENCE: f64 = -10.0;

/// The uncertainty of position and velocity along one axis.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct AxisCovariance {
    position: f64,
    covariance: f64,
    velocity: f64,
}

impl AxisCovariance {
    /// The covariance after `step` ticks, in which the velocity's variance grows by `process_noise`.
    #[inline]
    fn predict(self, step: f64, process_noise: f64) -> Self {
        Self {
            position: self.position
                + step * (2.0 * self.covariance + step * (self.velocity + process_noise / 3.0)),
            covariance: self.covariance + step * (self.velocity + process_noise / 2.0),
            velocity: self.velocity + process_noise,
        }
    }

    /// The covariance if the velocity changed, with this variance, `step` ticks ago.
    #[inline]
    fn swerved(self, step: f64, variance: f64) -> Self {
        Self {
            position: self.position + step * step * variance,
            covariance: self.covariance + step * variance,
            velocity: self.velocity + variance,
        }
    }

    /// Takes in a position of this variance, and returns the gains for position and velocity.
    fn update(&mut self, variance: f64) -> [f64; 2] {
        let gains = [self.position, self.covariance].map(|part| part / (self.position + variance));
        self.velocity -= gains[1] * self.covariance;
        self.covariance *= 1.0 - gains[0];
        self.position *= 1.0 - gains[0];
        gains
    }
}

/// A constant-velocity Kalman filter that runs forward or backward in time.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KalmanFilter {
    /// Among the stars, in pixels.
    #[serde(rename = "at")]
    pub position: Vector,
    /// Pixels per tick.
    pub velocity: Vector,
    /// The direction of `velocity`.
    heading: Vector,
    /// Along the heading and across it: a streak tells much less of the first.
    #[serde(rename = "spreads")]
    covariances: [AxisCovariance; 2],
    /// Half the length of the object's whole streak, in pixels.
    #[serde(rename = "half")]
    half_length: f64,
    /// In ticks.
    pub time: f64,
    /// The serial of the latest detection's frame.
    serial: u64,
    /// The object's smoothed brightness class.
    class: f64,
    /// The width of its latest image, in pixels.
    width: f64,
    /// The smoothed share of its detections that were not where expected.
    unsteadiness: f64,
    /// The misses of its latest absence; 0 if it has had none.
    absence: u64,
    timing: CadenceEstimate,
}

impl KalmanFilter {
    /// Starts at `second`, coming from `first`.
    #[inline]
    pub fn new(first: &LinkedDetection, second: &LinkedDetection, timing: CadenceEstimate) -> Self {
        let rate = 1.0 / (second.time - first.time);
        let velocity = [0, 1].map(|axis| (second.position[axis] - first.position[axis]) * rate);
        let half_length = first.half_length.max(second.half_length);
        let timing_variance = distance_squared(velocity, [0.0; 2]) * timing.error.powi(2);
        let [before, now] =
            [first, second].map(|link| measurement_variances(link, half_length, timing_variance));
        Self {
            position: second.position,
            velocity,
            heading: heading(velocity),
            covariances: from_fn(|axis| AxisCovariance {
                position: now[axis],
                covariance: now[axis] * rate,
                velocity: (before[axis] + now[axis]) * rate * rate,
            }),
            half_length,
            time: second.time,
            serial: second.serial,
            class: (first.class + second.class) / 2.0,
            width: second.width(),
            unsteadiness: 0.0,
            absence: Some(first.serial.abs_diff(second.serial).saturating_sub(1))
                .filter(|&misses| misses > SHORT_GAP)
                .unwrap_or(0),
            timing,
        }
    }

    /// The evidence that a pair holds by itself: that of streaks which point at each other.
    pub fn pair_evidence(first: &LinkedDetection, second: &LinkedDetection, timing: CadenceEstimate) -> f64 {
        if !(first.is_streak() && second.is_streak()) {
            return 0.0;
        }
        let filter = Self::new(first, second, timing);
        (filter.direction_ratio(first) * filter.direction_ratio(second)).ln()
    }

    /// The state after all of `links`, if there are two or more.
    pub fn through(links: &[LinkedDetection], timing: CadenceEstimate) -> Option<Self> {
        let [first, second, rest @ ..] = links else { return None };
        let mut filter = Self::new(first, second, timing);
        rest.iter().for_each(|link| filter.update(link));
        Some(filter)
    }

    /// The prediction for another time.
    #[inline(always)]
    pub fn predict(&self, time: f64) -> Self {
        let step = time - self.time;
        let frames = step.abs() / self.timing.interval;
        let wander = self.speed_squared() * PROCESS_NOISE.powi(2) * frames;
        let process_noises = self.swerve_variances().map(|swerve| wander + self.unsteadiness * swerve);
        Self {
            position: advance(self.position, self.velocity, step),
            covariances: from_fn(|axis| self.covariances[axis].predict(step, process_noises[axis])),
            time,
            ..*self
        }
    }

    /// Where the object's detection is expected at another time, and how many pixels from there it may lie.
    #[inline]
    pub fn expect(&self, time: f64) -> (Vector, f64) {
        let Self { position, covariances: [along, _], .. } = self.predict(time);
        let predicted =
            along.swerved(time - self.time, self.swerve_variances()[0]).position + self.timing_variance();
        (position, GATE_SIGMAS * (predicted + self.width.powi(2) + self.half_length.powi(2) / 3.0).sqrt())
    }

    /// A quick test of a peak within `margin` of the `expected` position. A bright object may be far along its path
    /// from there, but not far to one side.
    #[inline]
    pub fn could_be(&self, expected: Vector, peak: RegisteredPeak, margin: f64) -> bool {
        let [_, across] = along_and_across(between(expected, peak.position), self.heading);
        !self.is_bright() || across.abs() <= GATE_SIGMAS * self.width + margin * SWERVE[1] / SWERVE[0]
    }

    /// The furthest from there that it is sought, however long the object goes unseen.
    pub fn max_gate(&self, star_sigma: f64) -> f64 {
        MAX_GATE * star_sigma.max(self.width) + 2.0 * self.half_length
    }

    /// From the middle of the object's whole streak to either end.
    pub fn half_streak(&self) -> Vector {
        self.heading.map(|part| part * self.half_length)
    }

    /// How far the true velocity may be from `velocity`, in pixels per tick.
    pub fn velocity_margin(&self) -> f64 {
        GATE_SIGMAS * self.covariances[0].velocity.sqrt()
    }

    /// The most that the object's speed may be, in pixels per tick.
    pub fn max_speed(&self) -> f64 {
        length(self.velocity) + self.velocity_margin()
    }

    /// Whether the object stands so far above the noise that it may swerve.
    pub fn is_bright(&self) -> bool {
        self.class >= BRIGHT_CLASS
    }

    /// Whether a detection in frame `serial` would end an absence unlike the object's last.
    pub fn is_unexpected(&self, serial: u64) -> bool {
        self.misses_before(serial) > SHORT_GAP.max(self.absence) + 1
    }

    /// The frames without a detection between the latest one and frame `serial`.
    pub fn misses_before(&self, serial: u64) -> u64 {
        self.serial.abs_diff(serial).saturating_sub(1)
    }

    /// How much likelier `link`'s position, shape and brightness are for the object than for a chance detection.
    pub fn likelihood_ratio(&self, link: &LinkedDetection) -> f64 {
        self.ratio_given(link, self.predict(link.time).position_densities(link, link.time - self.time))
    }

    /// The same, given the [`position_densities`](Self::position_densities) of the prediction.
    fn ratio_given(&self, link: &LinkedDetection, position_densities: [f64; 3]) -> f64 {
        let position_density: f64 = position_densities.iter().sum();
        let classes_off = (link.class - self.class).abs().round() as usize;
        let class_chance = CLASS_CHANCES[classes_off.min(CLASS_CHANCES.len() - 1)];
        let class_chance =
            if link.class < BRIGHT_CLASS { class_chance } else { class_chance.max(FLARE_CHANCE) };
        // Clutter comes in any brightness, and an edge leaves streaks along itself, so there neither tells anything.
        let shape_ratio = self.shape_ratio(link);
        position_density * shape_ratio / (link.density / class_chance + link.clutter * shape_ratio.max(1.0))
    }

    /// Takes in `link`, and returns the evidence that it is the object's next detection, the misses before it included.
    pub fn weigh_and_update(&mut self, link: &LinkedDetection) -> f64 {
        let (step, predicted) = (link.time - self.time, self.predict(link.time));
        let densities = predicted.position_densities(link, step);
        let evidence = (self.ratio_given(link, densities) * self.gap_chance(link)).ln().max(MIN_EVIDENCE);
        *self = predicted;
        self.correct(link, step, densities);
        evidence
    }

    /// A run of k misses has the chance 1 / ((k + 1)(k + 2)): one miss is common, and since cloud
    /// and stars hide an object for long, twenty are not much rarer than ten.
    fn gap_chance(&self, link: &LinkedDetection) -> f64 {
        let misses = self.misses_before(link.serial);
        let mut gap_chance = 1.0 / ((misses + 1) * (misses + 2)) as f64;
        if self.absence > 0 && misses > 0 {
            // Half of all steps miss nothing, and three lengths of absence share the rest.
            let regular = f64::from(misses.abs_diff(self.absence) <= 1) / 6.0;
            gap_chance += REGULAR_FLASHES * (regular - gap_chance);
        } else if self.absence == 0 && self.class >= STANDOUT_CLASS.into() {
            gap_chance += SELDOM_MISSED * (f64::from(misses == 0) - gap_chance);
        }
        gap_chance
    }

    /// Predicts the state at `link`, and corrects it by that measurement.
    pub fn update(&mut self, link: &LinkedDetection) {
        let step = link.time - self.time;
        *self = self.predict(link.time);
        self.correct(link, step, self.position_densities(link, step));
    }

    /// Corrects a prediction that is `step` ticks ahead of the last detection.
    fn correct(&mut self, link: &LinkedDetection, step: f64, [usual, outlying, swerving]: [f64; 3]) {
        let has_swerved = swerving > usual + outlying;
        if has_swerved {
            let variances = self.swerve_variances();
            self.covariances = from_fn(|axis| self.covariances[axis].swerved(step, variances[axis]));
        }
        self.unsteadiness += SMOOTHING * (f64::from(usual < outlying + swerving) - self.unsteadiness);
        let misplacement = if has_swerved || usual > outlying { 0.0 } else { link.width().powi(2) };
        let errors = measurement_variances(link, self.half_length, self.timing_variance());
        let innovation = along_and_across(between(self.position, link.position), self.heading);
        let [x, y] = self.heading;
        for (axis, direction) in [[x, y], [-y, x]].into_iter().enumerate() {
            let [position_gain, velocity_gain] = self.covariances[axis].update(errors[axis] + misplacement);
            self.position = advance(self.position, direction, position_gain * innovation[axis]);
            self.velocity = advance(self.velocity, direction, velocity_gain * innovation[axis]);
        }
        self.heading = heading(self.velocity);
        // Streaks are often cut short, and seldom too long.
        self.half_length =
            link.half_length.max(self.half_length + SMOOTHING * (link.half_length - self.half_length));
        self.class += SMOOTHING * (link.class - self.class);
        self.width = link.width();
        if self.misses_before(link.serial) > SHORT_GAP {
            self.absence = self.misses_before(link.serial);
        }
        self.serial = link.serial;
    }

    /// The chance per pixel of the object being detected at `link`, `step` ticks after its last detection: as usual,
    /// as an outlier, and after a swerve.
    fn position_densities(&self, link: &LinkedDetection, step: f64) -> [f64; 3] {
        let offset = along_and_across(between(self.position, link.position), self.heading);
        let errors = measurement_variances(link, self.half_length, self.timing_variance());
        let gaussian = |further: [f64; 2]| {
            let [along, across] =
                from_fn(|axis| self.covariances[axis].position + errors[axis] + further[axis]);
            let chi_square = offset[0].powi(2) / along + offset[1].powi(2) / across;
            (-0.5 * chi_square).exp() / (TAU * f64::sqrt(along * across))
        };
        let [usual, outlying] =
            [(1.0 - OUTLIERS) * gaussian([0.0; 2]), OUTLIERS * gaussian([link.width().powi(2); 2])];
        if !self.is_bright() {
            return [usual, outlying, 0.0];
        }
        let chance = SWERVE_CHANCE + 0.5 * self.unsteadiness;
        let swerving = gaussian(self.swerve_variances().map(|variance| step * step * variance));
        [(1.0 - chance) * usual, (1.0 - chance) * outlying, chance * swerving]
    }

    /// The variances of a swerve's change of velocity, along the path and across it.
    fn swerve_variances(&self) -> [f64; 2] {
        if !self.is_bright() {
            return [0.0; 2];
        }
        let least = (LEAST_SWERVE * self.width / self.timing.interval).powi(2);
        SWERVE.map(|share| share * share * self.speed_squared() + least)
    }

    /// How much likelier `link`'s direction, or its lack of one, is for the object than by chance.
    fn shape_ratio(&self, link: &LinkedDetection) -> f64 {
        match (self.half_length > link.star_sigma, link.is_streak()) {
            (false, false) => 1.0,
            (true, false) => CHANGE_OF_KIND,
            (false, true) => CHANGE_OF_KIND * self.direction_ratio(link),
            (true, true) => self.direction_ratio(link),
        }
    }

    /// A streak lies along its object's path, and is no longer than the step from frame to frame.
    fn direction_ratio(&self, streak: &LinkedDetection) -> f64 {
        /// Radians by which lenses and a drifting field turn a streak.
        const DIRECTION_ERROR: f64 = 0.02;
        let [along, across] = along_and_across(streak.reach, self.heading).map(f64::abs);
        let spare = 0.5 * self.max_speed() * self.timing.interval - along;
        if spare < -GATE_SIGMAS * streak.end_error() || self.speed_squared() == 0.0 {
            return OUTLIERS;
        }
        let variance = 3.0 * streak.variance / streak.half_length.powi(2)
            + self.covariances[1].velocity / self.speed_squared()
            + DIRECTION_ERROR * DIRECTION_ERROR;
        // By chance, every direction of a half turn is as likely.
        let aligned = PI * (-0.5 * across.atan2(along).powi(2) / variance).exp() / (TAU * variance).sqrt();
        OUTLIERS + (1.0 - OUTLIERS) * aligned
    }

    /// The position variance that comes of uncertain time.
    fn timing_variance(&self) -> f64 {
        self.speed_squared() * self.timing.error.powi(2)
    }

    fn speed_squared(&self) -> f64 {
        distance_squared(self.velocity, [0.0; 2])
    }
}

/// The variance of `link` along and across the path of an object whose streak reaches `half_length` each way.
#[inline]
fn measurement_variances(link: &LinkedDetection, half_length: f64, timing_variance: f64) -> [f64; 2] {
    // The peak of a saturated image may be anywhere in its flat top.
    let variance = link.variance
        + (0.5 * (link.width() - link.star_sigma.max(link.point.detection.size.into()))).powi(2);
    [variance + timing_variance + link.along_track_variance(half_length), variance]
}
