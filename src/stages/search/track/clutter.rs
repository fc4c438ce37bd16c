//! Measures where chance detections gather: on bright stars, and along edges, spikes, trails and captions.

use std::f64::consts::PI;
use std::ops::RangeInclusive;
use std::slice;

use super::frame_detections::{FrameDetections, GLARE_RADIUS, STREAK_RADIUS};
use super::geometry::{along_and_across, heading};
use super::history::DetectionHistory;
use super::linked_detection::{LinkedDetection, OVERLAP, RegisteredPeak, STANDOUT_CLASS, are_bright};
use crate::core::statistics::{evenly_spaced, median};
use crate::stages::common::motion::{Vector, advance, between, distance_squared, length};

/// Clutter is counted within this many star sigmas of a place.
const RADIUS: f64 = 4.5;
/// It is taken to fill only this share of that circle, since it gathers on stars.
const FILLED_SHARE: f64 = 0.2;
/// What is more than this many brightness classes fainter than a detection is no clutter to it.
const FAINTER_CLASSES: usize = 4;
/// Others are on a mover's path in less than this share of the frames, even in a crowded field.
const MAX_OCCUPANCY: f64 = 0.25;

/// Those of a chain's `links` that are no clutter to each other: all of a bright one that has left its first place
/// behind. Its path may curve, or its images be misplaced, too much for a velocity to show which they are.
pub fn own_links(links: &[LinkedDetection]) -> Vec<LinkedDetection> {
    let (first, last) = (&links[0], &links[links.len() - 1]);
    let has_left =
        distance_squared(first.position, last.position) > (2.0 * RADIUS * first.star_sigma).powi(2);
    if has_left && are_bright(links) { links.to_vec() } else { Vec::new() }
}

/// How often other detections recur around `link`, per pixel and frame, beyond those that chance puts anywhere.
///
/// Its object moves at `velocity`, and came `step` pixels from its last detection. The links that are its `own`,
/// in frame order, do not count, wherever they lie.
pub fn clutter(
    history: &DetectionHistory,
    link: &LinkedDetection,
    own: &[LinkedDetection],
    velocity: Vector,
    step: f64,
) -> f64 {
    let radius = RADIUS * link.star_sigma;
    let around = excess(history, link, own, velocity, radius, PI * radius * radius, |_| true) / FILLED_SHARE;
    if step < 2.0 * radius || link.class < STANDOUT_CLASS.into() {
        return around;
    }
    // Any three flaws on one straight edge are in line, however far apart.
    let (half_width, direction) = (OVERLAP * link.star_sigma, heading(velocity));
    let is_in_line = |offset| along_and_across(offset, direction)[1].abs() < half_width;
    around.max(excess(history, link, own, velocity, 0.5 * step, 2.0 * half_width * step, is_in_line))
}

/// The same within `radius` of it, at the offsets that are `inside`, which cover `area`.
#[inline]
fn excess(
    history: &DetectionHistory,
    link: &LinkedDetection,
    own: &[LinkedDetection],
    velocity: Vector,
    radius: f64,
    area: f64,
    inside: impl Fn(Vector) -> bool,
) -> f64 {
    let own_radius_squared =
        9.0 * (link.variance + link.along_track_variance(0.0)) + (0.5 * link.width()).powi(2);
    let faintest = (link.class as usize).saturating_sub(FAINTER_CLASSES);
    let is_own =
        |serial, slot| own.binary_search_by_key(&(serial, slot), |link| (link.serial, link.slot)).is_ok();
    // A single other detection is no pattern.
    let (mut excess, mut frames) = (-1.0, 0.0);
    for frame in history.frames_around(link.serial) {
        frame.visit_near(link.position, radius, |slot| {
            let (other, object) =
                (frame.peak(slot), advance(link.position, velocity, frame.time - link.time));
            let is_apart =
                distance_squared(other.position, object) > own_radius_squared && !is_own(frame.serial, slot);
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

/// Whether many of these `links` have other detections both just ahead and just behind, beyond their own trail and
/// glare and beyond chance, as the letters of a caption do. A comet's tail and a meteor's wake lie to one side only.
pub fn is_in_a_row(history: &DetectionHistory, links: &[LinkedDetection], velocity: Vector) -> bool {
    /// How far they are sought along the path and across it, in pixels.
    const REACH: [f64; 2] = [70.0, 11.0];
    const PLACES: usize = 16;
    const MANY: f64 = 1.0 / 3.0;
    let excess = |link: &LinkedDetection| {
        let frame = history.frame(link.serial)?;
        let [reach, half_width] = REACH;
        // A trail may break into pieces, anywhere along one frame's step.
        let own = link.half_length.max(length(velocity)) + GLARE_RADIUS * link.width();
        let mut sides = [false; 2];
        frame.visit_all_near(link.position, reach, |other| {
            let [along, across] = along_and_across(between(link.position, other.position), heading(velocity));
            sides[usize::from(along > 0.0)] |=
                other.class >= STANDOUT_CLASS && along.abs() > own && across.abs() < half_width;
        });
        let expected = 2.0 * reach * half_width * f64::from(frame.as_bright[usize::from(STANDOUT_CLASS)]);
        Some(f64::from(sides == [true; 2]) - (-expected).exp_m1().powi(2))
    };
    let kept = still_kept(history, links);
    evenly_spaced(kept, PLACES).filter_map(excess).sum::<f64>() > MANY * kept.len().min(PLACES) as f64
}

/// Whether others keep the path of these `links` occupied, as the letters of a caption do.
pub fn is_path_occupied(history: &DetectionHistory, links: &[LinkedDetection], velocity: Vector) -> bool {
    const PLACES: usize = 9;
    is_usually_occupied(evenly_spaced(still_kept(history, links), PLACES).filter_map(|link| {
        let object_at = |time: f64| Some(advance(link.position, velocity, time - link.time));
        occupancy(history, link, link.position, links, object_at)
    }))
}

/// The same along a lone streak.
pub fn is_streak_occupied(history: &DetectionHistory, streak: &LinkedDetection) -> bool {
    let places = [-0.5, 0.0, 0.5].map(|share| advance(streak.position, streak.reach, share));
    let own = slice::from_ref(streak);
    is_usually_occupied(
        places.into_iter().filter_map(|place| occupancy(history, streak, place, own, |_| None)),
    )
}

fn is_usually_occupied(occupancies: impl Iterator<Item = f64>) -> bool {
    median(occupancies).is_some_and(|usual| usual > MAX_OCCUPANCY)
}

/// The share of frames in which something about as bright as `link` is at `place`, both before and after it. A mover
/// crosses an empty sky, and its wake or its fragments only come after it.
///
/// The links that are its `own` do not count, nor does what lies on its object, whose position `object_at` gives.
fn occupancy(
    history: &DetectionHistory,
    link: &LinkedDetection,
    place: Vector,
    own: &[LinkedDetection],
    object_at: impl Fn(f64) -> Option<Vector>,
) -> Option<f64> {
    /// The frames on either side that are looked at. A side counts if more than half of them exist.
    const SPAN: u64 = 32;
    let radius = RADIUS * link.star_sigma;
    let is_occupied = |frame: &&FrameDetections| {
        let own = own.binary_search_by_key(&frame.serial, |link| link.serial).ok().map(|n| own[n].slot);
        let is_apart =
            |other, object| distance_squared(other, object) > (STREAK_RADIUS * link.width()).powi(2);
        let is_other = |other: RegisteredPeak| {
            other.class >= STANDOUT_CLASS
                && usize::from(other.class) + FAINTER_CLASSES >= link.class as usize
                && Some(other.slot) != own
                && object_at(frame.time).is_none_or(|object| is_apart(other.position, object))
        };
        let mut found = false;
        frame.visit_all_near(place, radius, |other| found |= is_other(other));
        found
            || frame
                .streaks()
                .any(|other| other.segment().distance(place) <= radius && is_other(other.peak()))
    };
    let share = |serials: RangeInclusive<u64>| {
        let frames = history.frames(serials.clone()).count();
        let occupied = history.frames(serials).filter(is_occupied).count();
        (frames as u64 > SPAN / 2).then(|| occupied as f64 / frames as f64)
    };
    let sides = [link.serial.saturating_sub(SPAN)..=link.serial, link.serial..=link.serial + SPAN];
    sides.into_iter().filter_map(share).reduce(f64::min)
}

/// Those of the `links` whose frames are in the history.
fn still_kept<'a>(history: &DetectionHistory, links: &'a [LinkedDetection]) -> &'a [LinkedDetection] {
    &links[links.partition_point(|link| history.frame(link.serial).is_none())..]
}
