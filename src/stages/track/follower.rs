//! Predicts an object from its recent detections, and weighs a new one against chance.
//!
//! Evidence is the natural logarithm of a likelihood ratio: the object, against unrelated detections.

use std::f64::consts::TAU;

use super::clock::Timing;
use super::grid::{Vector, advance, distance_squared, length};
use super::history::Link;

/// The share of its velocity by which an object may wander in a frame, which lets tracks curve.
const WANDER: f64 = 0.007;
/// The share of detections that are misplaced by about a star's sigma, as when passing a star.
const OUTLIERS: f64 = 0.06;
/// The search radius, in standard deviations of an outlier,
const GATE_SIGMAS: f64 = 3.0;
/// up to this many star sigmas.
const WIDEST_GATE: f64 = 24.0;
/// The chance of a detection 0, 1, 2, 3 or more brightness classes to one side of the object's own.
const CLASS_CHANCES: [f64; 5] = [0.48, 0.2, 0.035, 0.01, 0.002];
/// The weight of the latest detection in the object's brightness.
const CLASS_RESPONSE: f64 = 0.3;

/// A constant-velocity Kalman filter that runs forward or backward in time. Both axes share one covariance.
#[derive(Clone, Copy)]
pub struct Follower {
    /// Among the stars, in pixels.
    pub at: Vector,
    /// Pixels per tick.
    pub velocity: Vector,
    position_variance: f64,
    covariance: f64,
    velocity_variance: f64,
    time: f64,
    /// The frame of the latest detection.
    serial: u64,
    class: f64,
    timing: Timing,
}

impl Follower {
    /// Starts at `second`, coming from `first`.
    #[inline]
    pub fn new(first: &Link, second: &Link, timing: Timing) -> Self {
        let rate = 1.0 / (second.time - first.time);
        let velocity = [0, 1].map(|axis| (second.at[axis] - first.at[axis]) * rate);
        let smear = distance_squared(velocity, [0.0; 2]) * timing.error.powi(2);
        Self {
            at: second.at,
            velocity,
            position_variance: second.variance + smear,
            covariance: (second.variance + smear) * rate,
            velocity_variance: (first.variance + second.variance + 2.0 * smear) * rate * rate,
            time: second.time,
            serial: second.serial,
            class: (first.class + second.class) / 2.0,
            timing,
        }
    }

    /// The state after all of `links`, if there are two or more.
    pub fn through(links: &[Link], timing: Timing) -> Option<Self> {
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
            position_variance: self.position_variance
                + step * (2.0 * self.covariance + step * (self.velocity_variance + wander / 3.0)),
            covariance: self.covariance + step * (self.velocity_variance + wander / 2.0),
            velocity_variance: self.velocity_variance + wander,
            time,
            ..*self
        }
    }

    /// How far from `at` the object's detection may lie, in pixels.
    pub fn gate(&self, star_sigma: f64) -> f64 {
        let variance = self.position_variance + self.smear() + star_sigma.powi(2);
        (GATE_SIGMAS * variance.sqrt()).min(WIDEST_GATE * star_sigma)
    }

    /// How far the true velocity may be from `velocity`, in pixels per tick.
    pub fn velocity_margin(&self) -> f64 {
        GATE_SIGMAS * self.velocity_variance.sqrt()
    }

    /// The most that the object's speed may be, in pixels per tick.
    pub fn top_speed(&self) -> f64 {
        length(self.velocity) + self.velocity_margin()
    }

    /// The frames without a detection between the latest one and frame `serial`.
    pub fn misses_before(&self, serial: u64) -> u64 {
        self.serial.abs_diff(serial).saturating_sub(1)
    }

    /// How much likelier `link`'s place and brightness are for the object than for a chance detection.
    pub fn odds(&self, link: &Link) -> f64 {
        let [usual, outlying] = self.at_time(link.time).position_densities(link);
        let classes_off = (link.class - self.class).abs().round() as usize;
        let class_chance = CLASS_CHANCES[classes_off.min(CLASS_CHANCES.len() - 1)];
        // Clutter comes in any brightness, so there the class tells nothing.
        (usual + outlying) / (link.density / class_chance + link.clutter)
    }

    /// The evidence that `link` is the object's next detection, the misses before it included.
    ///
    /// A run of k misses has the chance 1 / ((k + 1)(k + 2)): one miss is common, and since cloud
    /// and stars hide an object for long, twenty are not much rarer than ten.
    pub fn evidence(&self, link: &Link) -> f64 {
        let misses = self.misses_before(link.serial) as f64;
        (self.odds(link) / ((misses + 1.0) * (misses + 2.0))).ln()
    }

    /// Moves on to `link`.
    pub fn absorb(&mut self, link: &Link) {
        *self = self.at_time(link.time);
        let [usual, outlying] = self.position_densities(link);
        let misplacement = if usual > outlying { 0.0 } else { link.star_sigma.powi(2) };
        let total = self.position_variance + link.variance + self.smear() + misplacement;
        let (position_gain, velocity_gain) = (self.position_variance / total, self.covariance / total);
        let surprise = advance(link.at, self.at, -1.0);
        self.at = advance(self.at, surprise, position_gain);
        self.velocity = advance(self.velocity, surprise, velocity_gain);
        self.velocity_variance -= velocity_gain * self.covariance;
        self.covariance *= 1.0 - position_gain;
        self.position_variance *= 1.0 - position_gain;
        self.class += CLASS_RESPONSE * (link.class - self.class);
        self.serial = link.serial;
    }

    /// The chance per pixel of the object being detected at `link`: as usual, and as an outlier.
    fn position_densities(&self, link: &Link) -> [f64; 2] {
        let offset = distance_squared(link.at, self.at);
        let gaussian = |variance: f64| (-0.5 * offset / variance).exp() / (TAU * variance);
        let variance = self.position_variance + link.variance + self.smear();
        [(1.0 - OUTLIERS) * gaussian(variance), OUTLIERS * gaussian(variance + link.star_sigma.powi(2))]
    }

    /// The position variance that comes of uncertain time.
    fn smear(&self) -> f64 {
        self.speed_squared() * self.timing.error.powi(2)
    }

    fn speed_squared(&self) -> f64 {
        distance_squared(self.velocity, [0.0; 2])
    }
}
