//! Two objects that pass each other are measured as one for a moment, which their points' errors must say.

use std::array::from_fn;
use std::f64::consts::FRAC_1_SQRT_2;

use serde::{Deserialize, Serialize};

use super::facts::FrameFacts;
use super::path::{ObjectPath, fitted_line};
use crate::core::frame::{Detection, PointErrors};
use crate::core::statistics::median;
use crate::stages::common::motion::{Vector, distance_squared};

/// A blend gives one detection, so an object may have none for this many frames at either end of its track.
pub const UNSEEN_FRAMES: u64 = 8;
/// Its place is taken from so many points to either side.
const FITTED_POINTS: usize = 4;
/// A fit takes up most of the light within this many widths, and next to none beyond twice that.
const BLEND_WIDTHS: f64 = 4.0;

/// Where an object went, and what light it had.
#[derive(Serialize, Deserialize)]
pub struct LightPath {
    /// The first and the last frame in which it may have been.
    pub frames: [u64; 2],
    /// Each point's time in frames, and its position among the stars.
    points: Vec<(f64, Vector)>,
    /// The least and the greatest of those positions, with room for its light and for where it went unseen.
    bounds: [Vector; 2],
    flux: f64,
    width: f64,
    half_length: f64,
}

impl LightPath {
    pub fn of(ObjectPath(points): &ObjectPath) -> Self {
        let usual = |of: fn(&Detection) -> f32| {
            f64::from(median(points.iter().map(|point| of(&point.detection))).unwrap_or(0.0))
        };
        let (first, last) = (points[0], points[points.len() - 1]);
        let (width, half_length) =
            (first.frame.star_sigma.max(usual(|seen| seen.size)), 0.5 * usual(Detection::length));
        let step = distance_squared(first.position, last.position).sqrt() / points.len() as f64;
        let margin = BLEND_WIDTHS * width + half_length + UNSEEN_FRAMES as f64 * step;
        let bound = |pick: fn(f64, f64) -> f64, margin: f64| {
            from_fn(|axis| points.iter().map(|point| point.position[axis]).fold(f64::NAN, pick) + margin)
        };
        Self {
            frames: [first.frame.index.saturating_sub(UNSEEN_FRAMES), last.frame.index + UNSEEN_FRAMES],
            points: points.iter().map(|point| (point.frame.moment, point.position)).collect(),
            bounds: [bound(f64::min, -margin), bound(f64::max, margin)],
            flux: usual(|seen| seen.flux).max(0.0),
            width,
            half_length,
        }
    }

    pub fn may_meet(&self, other: &Self) -> bool {
        let precedes = |one: &Self, other: &Self| {
            one.frames[1] < other.frames[0] || (0..2).any(|axis| one.bounds[1][axis] < other.bounds[0][axis])
        };
        !precedes(self, other) && !precedes(other, self)
    }

    /// The errors of its point at this position on the sensor, with what the light of `other` may have done to it.
    pub fn blended(
        &self,
        other: &Self,
        frame: &FrameFacts,
        position: Vector,
        errors: PointErrors,
    ) -> PointErrors {
        if !(other.frames[0]..=other.frames[1]).contains(&frame.index) {
            return errors;
        }
        let later = other.points.partition_point(|(moment, _)| *moment < frame.moment);
        let nearby = &other.points[later.saturating_sub(FITTED_POINTS)..];
        let place = fitted_line(&nearby[..nearby.len().min(2 * FITTED_POINTS)]).at_time(frame.moment);
        let (apart, width) =
            (distance_squared(place, frame.to_stars(position)).sqrt(), self.width.max(other.width));
        // Trails lie at any angle to the line between them.
        let gap = (apart - 0.7 * (self.half_length + other.half_length)).max(0.0);
        let light = other.flux * (-(gap / (BLEND_WIDTHS * width)).powi(3)).exp();
        let shift = light / (light + self.flux).max(f64::MIN_POSITIVE) * apart.max(width);
        PointErrors {
            flux: errors.flux.hypot(light as f32),
            ..errors.widened((FRAC_1_SQRT_2 * shift) as f32)
        }
    }
}
