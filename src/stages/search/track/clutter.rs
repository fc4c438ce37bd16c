//! Measures where chance detections gather: on bright stars, and along edges, spikes and trails.

use std::f64::consts::PI;

use super::geometry::{along_and_across, heading};
use super::history::DetectionHistory;
use super::linked_detection::{LinkedDetection, OVERLAP, STANDOUT_CLASS};
use crate::stages::common::motion::{Vector, advance, between, distance_squared};

/// Clutter is counted within this many star sigmas of a place.
const RADIUS: f64 = 4.5;
/// It is taken to fill only this share of that circle, since it gathers on stars.
const FILLED_SHARE: f64 = 0.2;
/// What is more than this many brightness classes fainter than a detection is no clutter to it.
const FAINTER_CLASSES: usize = 4;

/// How often other detections recur around `link`, per pixel and frame, beyond those that chance puts anywhere.
///
/// Its object moves at `velocity`, and came `step` pixels from its last detection.
pub fn clutter(history: &DetectionHistory, link: &LinkedDetection, velocity: Vector, step: f64) -> f64 {
    let radius = RADIUS * link.star_sigma;
    let around = excess(history, link, velocity, radius, PI * radius * radius, |_| true) / FILLED_SHARE;
    if step < 2.0 * radius || link.class < STANDOUT_CLASS.into() {
        return around;
    }
    // Any three flaws on one straight edge are in line, however far apart.
    let (half_width, direction) = (OVERLAP * link.star_sigma, heading(velocity));
    let is_in_line = |offset| along_and_across(offset, direction)[1].abs() < half_width;
    around.max(excess(history, link, velocity, 0.5 * step, 2.0 * half_width * step, is_in_line))
}

/// The same within `radius` of it, at the offsets that are `inside`, which cover `area`.
#[inline]
fn excess(
    history: &DetectionHistory,
    link: &LinkedDetection,
    velocity: Vector,
    radius: f64,
    area: f64,
    inside: impl Fn(Vector) -> bool,
) -> f64 {
    let own_radius_squared =
        9.0 * (link.variance + link.along_track_variance(0.0)) + (0.5 * link.width()).powi(2);
    let faintest = (link.class as usize).saturating_sub(FAINTER_CLASSES);
    // A single other detection is no pattern.
    let (mut excess, mut frames) = (-1.0, 0.0);
    for frame in history.frames_around(link.serial) {
        frame.visit_near(link.position, radius, |slot| {
            let (other, object) =
                (frame.peak(slot), advance(link.position, velocity, frame.time - link.time));
            let is_apart = distance_squared(other.position, object) > own_radius_squared;
            let counts = is_apart
                && usize::from(other.class) >= faintest
                && inside(between(link.position, other.position));
            excess += f64::from(counts);
        });
        excess -= area * f64::from(frame.as_bright[faintest]);
        frames += 1.0;
    }
    f64::max(excess, 0.0) / (frames * area)
}
