//! Measures where chance detections gather: on bright stars, and along edges, spikes, trails and captions.

use std::f64::consts::PI;

use super::frame_detections::GLARE_RADIUS;
use super::geometry::{along_and_across, heading};
use super::history::DetectionHistory;
use super::linked_detection::{LinkedDetection, OVERLAP, STANDOUT_CLASS};
use crate::core::statistics::evenly_spaced;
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
            // A bright object's velocity may be off by half. What stays at its place is still twice as far.
            let stray_squared =
                if link.is_bright() { 0.25 * distance_squared(link.position, object) } else { 0.0 };
            let is_apart = distance_squared(other.position, object) > own_radius_squared + stray_squared;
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

/// Whether many of these `links` have other detections both just ahead and just behind, beyond their own glare and
/// beyond chance, as the letters of a caption do. A comet's tail and a meteor's wake lie to one side only.
pub fn is_in_a_row(history: &DetectionHistory, links: &[LinkedDetection], velocity: Vector) -> bool {
    /// How far they are sought along the path and across it, in pixels.
    const REACH: [f64; 2] = [70.0, 11.0];
    const PLACES: usize = 16;
    const MANY: f64 = 1.0 / 3.0;
    let excess = |link: &LinkedDetection| {
        let frame = history.frame(link.serial)?;
        let [length, half_width] = REACH;
        let mut sides = [false; 2];
        frame.visit_all_near(link.position, length, |other| {
            let [along, across] = along_and_across(between(link.position, other.position), heading(velocity));
            sides[usize::from(along > 0.0)] |= other.class >= STANDOUT_CLASS
                && along.abs() > GLARE_RADIUS * link.width()
                && across.abs() < half_width;
        });
        let expected = 2.0 * length * half_width * f64::from(frame.as_bright[usize::from(STANDOUT_CLASS)]);
        Some(f64::from(sides == [true; 2]) - (-expected).exp_m1().powi(2))
    };
    let kept = &links[links.partition_point(|link| history.frame(link.serial).is_none())..];
    evenly_spaced(kept, PLACES).filter_map(excess).sum::<f64>() > MANY * kept.len().min(PLACES) as f64
}
