//! Predicts an object from its recent detections, and weighs a new one against chance.
//!
//! Evidence is the natural logarithm of a likelihood ratio: the object, against unrelated detections.

use std::array::from_fn;
use std::f64::consts::{PI, TAU};

use serde::{Deserialize, Serialize};

use super::link::{BRIGHT_CLASS, LinkedDetection, bloom};
use super::segment::{heading, resolve};
use crate::stages::common::clock::CadenceEstimate;
use crate::stages::common::vector::{Vector, advance, distance_squared, length};

/// The share of its velocity by which an object may wander in a frame, which lets tracks curve.
const WANDER: f64 = 0.007;
/// The share of detections that are misplaced by about their own width, as when passing a star.
const OUTLIERS: f64 = 0.06;
/// The search radius, in standard deviations of an outlier,
const GATE_SIGMAS: f64 = 3.0;
/// up to this many star sigmas, and the length of a streak.
const WIDEST_GATE: f64 = 24.0;
/// The chance of a detection 0, 1, 2, 3 or more brightness classes to one side of the object's own.
const CLASS_CHANCES: [f64; 5] = [0.48, 0.2, 0.035, 0.01, 0.002];
/// No bright class has less chance than this: meteors and glints change by any factor.
const FLARE_CHANCE: f64 = 0.03;
/// The weight of the latest detection in the object's brightness, and of a shorter one in its length.
const RESPONSE: f64 = 0.3;
/// The chance that an object seen as a streak is next seen as a point, or the reverse.
const CHANGE_OF_KIND: f64 = 0.3;

/// The uncertainty of position and velocity along one axis.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct AxisCovariance {
    position: f64,
    covariance: f64,
    velocity: f64,
}

impl AxisCovariance {
    /// After `step` ticks, in which the velocity's variance grows by `wander`.
    #[inline]
    fn after(self, step: f64, wander: f64) -> Self {
        Self {
            position: self.position + step * (2.0 * self.covariance + step * (self.velocity + wander / 3.0)),
            covariance: self.covariance + step * (self.velocity + wander / 2.0),
            velocity: self.velocity + wander,
        }
    }

    /// Takes in a position of this variance, and returns the gains for position and velocity.
    fn measure(&mut self, variance: f64) -> [f64; 2] {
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
    pub at: Vector,
    /// Pixels per tick.
    pub velocity: Vector,
    /// The direction of `velocity`.
    heading: Vector,
    /// Along the heading and across it: a streak tells much less of the first.
    spreads: [AxisCovariance; 2],
    /// Half the length of the object's whole streak, in pixels.
    half: f64,
    /// Ticks.
    pub time: f64,
    /// The frame of the latest detection.
    serial: u64,
    class: f64,
    timing: CadenceEstimate,
}

impl KalmanFilter {
    /// Starts at `second`, coming from `first`.
    #[inline]
    pub fn new(first: &LinkedDetection, second: &LinkedDetection, timing: CadenceEstimate) -> Self {
        let rate = 1.0 / (second.time - first.time);
        let velocity = [0, 1].map(|axis| (second.at[axis] - first.at[axis]) * rate);
        let half = first.half.max(second.half);
        let smear = distance_squared(velocity, [0.0; 2]) * timing.error.powi(2);
        let [before, now] = [first, second].map(|link| errors(link, half, smear));
        Self {
            at: second.at,
            velocity,
            heading: heading(velocity),
            spreads: from_fn(|axis| AxisCovariance {
                position: now[axis],
                covariance: now[axis] * rate,
                velocity: (before[axis] + now[axis]) * rate * rate,
            }),
            half,
            time: second.time,
            serial: second.serial,
            class: (first.class + second.class) / 2.0,
            timing,
        }
    }

    /// The evidence that a pair holds by itself: that of streaks which point at each other.
    pub fn pair_evidence(first: &LinkedDetection, second: &LinkedDetection, timing: CadenceEstimate) -> f64 {
        if !(first.is_streak() && second.is_streak()) {
            return 0.0;
        }
        let follower = Self::new(first, second, timing);
        let shorter = if first.half < second.half { first } else { second };
        (follower.course_odds(first) * follower.course_odds(second) * follower.length_odds(shorter)).ln()
    }

    /// The state after all of `links`, if there are two or more.
    pub fn through(links: &[LinkedDetection], timing: CadenceEstimate) -> Option<Self> {
        let [first, second, rest @ ..] = links else { return None };
        let mut follower = Self::new(first, second, timing);
        rest.iter().for_each(|link| follower.absorb(link));
        Some(follower)
    }

    /// The prediction for another time.
    #[inline]
    pub fn at_time(&self, time: f64) -> Self {
        let step = time - self.time;
        let wander = self.speed_squared() * WANDER.powi(2) * step.abs() / self.timing.pace;
        Self {
            at: advance(self.at, self.velocity, step),
            spreads: self.spreads.map(|spread| spread.after(step, wander)),
            time,
            ..*self
        }
    }

    /// How far from `at` the object's detection may lie, in pixels.
    pub fn gate(&self, star_sigma: f64) -> f64 {
        let width = star_sigma * bloom(self.class);
        let variance = self.spreads[0].position + self.smear() + width.powi(2) + self.half.powi(2) / 3.0;
        (GATE_SIGMAS * variance.sqrt()).min(self.widest_gate(star_sigma))
    }

    /// The most that [`gate`](Self::gate) becomes, however long the object goes unseen.
    pub fn widest_gate(&self, star_sigma: f64) -> f64 {
        WIDEST_GATE * star_sigma + 2.0 * self.half
    }

    /// From the middle of the object's whole streak to either end.
    pub fn reach(&self) -> Vector {
        self.heading.map(|part| part * self.half)
    }

    /// How far the true velocity may be from `velocity`, in pixels per tick.
    pub fn velocity_margin(&self) -> f64 {
        GATE_SIGMAS * self.spreads[0].velocity.sqrt()
    }

    /// The most that the object's speed may be, in pixels per tick.
    pub fn top_speed(&self) -> f64 {
        length(self.velocity) + self.velocity_margin()
    }

    /// The frames without a detection between the latest one and frame `serial`.
    pub fn misses_before(&self, serial: u64) -> u64 {
        self.serial.abs_diff(serial).saturating_sub(1)
    }

    /// How much likelier `link`'s place, shape and brightness are for the object than for a chance detection.
    pub fn odds(&self, link: &LinkedDetection) -> f64 {
        let [usual, outlying] = self.at_time(link.time).position_densities(link);
        let classes_off = (link.class - self.class).abs().round() as usize;
        let class_chance = CLASS_CHANCES[classes_off.min(CLASS_CHANCES.len() - 1)];
        let class_chance =
            if link.class < BRIGHT_CLASS { class_chance } else { class_chance.max(FLARE_CHANCE) };
        // Clutter comes in any brightness, so there the class tells nothing.
        (usual + outlying) * self.shape_odds(link) / (link.density / class_chance + link.clutter)
    }

    /// The evidence that `link` is the object's next detection, the misses before it included.
    ///
    /// A run of k misses has the chance 1 / ((k + 1)(k + 2)): one miss is common, and since cloud
    /// and stars hide an object for long, twenty are not much rarer than ten.
    pub fn evidence(&self, link: &LinkedDetection) -> f64 {
        let misses = self.misses_before(link.serial) as f64;
        (self.odds(link) / ((misses + 1.0) * (misses + 2.0))).ln()
    }

    /// Moves on to `link`.
    pub fn absorb(&mut self, link: &LinkedDetection) {
        *self = self.at_time(link.time);
        let [usual, outlying] = self.position_densities(link);
        let misplacement = if usual > outlying { 0.0 } else { link.width().powi(2) };
        let errors = errors(link, self.half, self.smear());
        let surprise = resolve(advance(link.at, self.at, -1.0), self.heading);
        let [x, y] = self.heading;
        for (axis, direction) in [[x, y], [-y, x]].into_iter().enumerate() {
            let [position_gain, velocity_gain] = self.spreads[axis].measure(errors[axis] + misplacement);
            self.at = advance(self.at, direction, position_gain * surprise[axis]);
            self.velocity = advance(self.velocity, direction, velocity_gain * surprise[axis]);
        }
        self.heading = heading(self.velocity);
        // Streaks are often cut short, and seldom too long.
        self.half = link.half.max(self.half + RESPONSE * (link.half - self.half));
        self.class += RESPONSE * (link.class - self.class);
        self.serial = link.serial;
    }

    /// The chance per pixel of the object being detected at `link`: as usual, and as an outlier.
    fn position_densities(&self, link: &LinkedDetection) -> [f64; 2] {
        let offset = resolve(advance(link.at, self.at, -1.0), self.heading);
        let errors = errors(link, self.half, self.smear());
        let gaussian = |misplacement: f64| {
            let [along, across] = from_fn(|axis| self.spreads[axis].position + errors[axis] + misplacement);
            let misfit = offset[0].powi(2) / along + offset[1].powi(2) / across;
            (-0.5 * misfit).exp() / (TAU * f64::sqrt(along * across))
        };
        [(1.0 - OUTLIERS) * gaussian(0.0), OUTLIERS * gaussian(link.width().powi(2))]
    }

    /// How much likelier `link`'s length and direction, or its lack of them, are for the object than by chance.
    fn shape_odds(&self, link: &LinkedDetection) -> f64 {
        match (self.half > link.star_sigma, link.is_streak()) {
            (false, false) => 1.0,
            (true, false) => CHANGE_OF_KIND,
            (false, true) => CHANGE_OF_KIND * self.course_odds(link),
            (true, true) => self.course_odds(link) * self.length_odds(link),
        }
    }

    /// A streak lies along its object's path, and is no longer than the step from frame to frame.
    fn course_odds(&self, streak: &LinkedDetection) -> f64 {
        /// Radians by which lenses and a drifting field turn a streak.
        const BEND: f64 = 0.02;
        let [along, across] = resolve(streak.reach, self.heading).map(f64::abs);
        let spare = 0.5 * self.top_speed() * self.timing.pace - along;
        if spare < -GATE_SIGMAS * streak.end_error() || self.speed_squared() == 0.0 {
            return OUTLIERS;
        }
        let variance = 3.0 * streak.variance / streak.half.powi(2)
            + self.spreads[1].velocity / self.speed_squared()
            + BEND * BEND;
        // By chance, every direction of a half turn is as likely.
        let aligned = PI * (-0.5 * across.atan2(along).powi(2) / variance).exp() / (TAU * variance).sqrt();
        OUTLIERS + (1.0 - OUTLIERS) * aligned
    }

    /// An object's streaks are mostly of one length. Chance streaks vary little too, so this tells little.
    fn length_odds(&self, streak: &LinkedDetection) -> f64 {
        if (streak.half - self.half).abs() <= GATE_SIGMAS * streak.end_error() { 1.5 } else { 0.5 }
    }

    /// The position variance that comes of uncertain time.
    fn smear(&self) -> f64 {
        self.speed_squared() * self.timing.error.powi(2)
    }

    fn speed_squared(&self) -> f64 {
        distance_squared(self.velocity, [0.0; 2])
    }
}

/// The variance of `link`'s place along and across the path of an object whose streak reaches `half` each way.
#[inline]
fn errors(link: &LinkedDetection, half: f64, smear: f64) -> [f64; 2] {
    // The peak of a saturated image may be anywhere in its flat top.
    let variance = link.variance + (0.5 * (link.width() - link.star_sigma)).powi(2);
    [variance + smear + link.slack(half), variance + smear.min(link.star_sigma.powi(2))]
}
