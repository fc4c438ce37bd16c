//! Finds the lost tracklet that a new one continues, after cloud or a star has hidden their object.

use std::cmp::Reverse;

use super::ends::{END_LINKS, first_links, last_links, links_before, links_from, without_stuck_end};
use super::frame_detections::STREAK_RADIUS;
use super::geometry::{SpatialIndex, along_and_across, heading};
use super::kalman::KalmanFilter;
use super::linked_detection::{BRIGHT_CLASS, LinkedDetection};
use super::tracklet::{Tracklet, TrackletCuts, mean, velocity_of};
use crate::stages::common::motion::{Vector, between, distance_squared, length};

/// Two tracklets of one object may diverge by this share of the distance that it goes unseen.
const MAX_DIVERGENCE: f64 = 0.25;

/// Where the open tracklets expect their objects at one time, so that a new one is compared only with those nearby.
pub struct PredictionIndex {
    time: f64,
    /// The earliest of their last detections.
    earliest_loss: f64,
    /// The highest speed of a bright one, in pixels per tick.
    fastest_bright: f64,
    grid: SpatialIndex,
    /// Each position with its tracklet's index.
    predictions: Vec<(Vector, usize)>,
}

impl PredictionIndex {
    pub fn new(tracklets: &[Tracklet], time: f64) -> Self {
        let predictions: Vec<_> =
            tracklets.iter().map(|open| open.filter.predict(time).position).zip(0..).collect();
        let (grid, predictions) = SpatialIndex::sort(&predictions, |&(position, _)| position);
        let earliest_loss = tracklets.iter().map(|open| open.filter.time).fold(time, f64::min);
        let bright = tracklets.iter().filter(|open| open.filter.is_bright());
        let fastest_bright = bright.map(|open| length(open.filter.velocity)).fold(0.0, f64::max);
        Self { time, earliest_loss, fastest_bright, grid, predictions }
    }

    /// The index of the tracklet that agrees best with where `new` came from.
    pub fn predecessor(&self, tracklets: &[Tracklet], new: &Tracklet, cuts: &TrackletCuts) -> Option<usize> {
        let head: Vec<LinkedDetection> = new.links.iter().take(2 * END_LINKS).rev().copied().collect();
        let backward = KalmanFilter::through(&head, cuts.timing)?;
        let expected = new.filter.predict(self.time);
        let unseen = self.time.max(new.filter.time) - self.earliest_loss.min(new.filter.time);
        let radius =
            2.0 * expected.max_gate(head[0].star_sigma) + MAX_DIVERGENCE * length(expected.velocity) * unseen;
        // One that has changed its speed may be far from where it was expected.
        let radius = if backward.is_bright() {
            radius
                + self.fastest_bright.max(length(expected.velocity))
                    * (self.time - head[head.len() - 1].time).abs()
        } else {
            radius
        };
        let mut ranked = Vec::new();
        self.grid.visit(expected.position, radius, |slot| {
            let (position, index) = self.predictions[slot];
            if distance_squared(position, expected.position) <= radius * radius {
                let old = &tracklets[index].links;
                let agreeing = agreement(old, &new.links, &backward, cuts).or_else(|| {
                    let moving =
                        Some(without_stuck_end(old, &new.links)).filter(|moving| moving.len() < old.len())?;
                    agreement(moving, &new.links, &backward, cuts)
                });
                ranked.extend(agreeing.map(|count| (Reverse(count), index)));
            }
        });
        ranked.into_iter().min().map(|(_, index)| index)
    }
}

/// How many of the last `old` links lie where the `new` ones came from: `None` if too few do, if the velocities
/// differ, or if the old have gone on beside the new. `backward` has followed the new to their start.
fn agreement(
    old: &[LinkedDetection],
    new: &[LinkedDetection],
    backward: &KalmanFilter,
    cuts: &TrackletCuts,
) -> Option<usize> {
    let (before, beside) = (links_before(old, new[0].serial), links_from(old, new[0].serial));
    if 4 * beside.len() > new.len() || backward.misses_before(before.last()?.serial) > cuts.max_gap {
        return None;
    }
    let tail = last_links(before, END_LINKS);
    if goes_on_in_line(tail, first_links(new, END_LINKS), cuts) {
        return Some(tail.len());
    }
    let is_on_course = |filter: &KalmanFilter, link: &LinkedDetection| {
        let (expected, margin) = filter.expect(link.time);
        distance_squared(expected, link.position) < margin * margin
    };
    let agreeing = tail.iter().filter(|link| is_on_course(backward, link)).count();
    if 4 * agreeing < 3 * tail.len() {
        return None;
    }
    // Each must lead to the other, since long streaks could have come from anywhere.
    let forward =
        KalmanFilter::through(tail, cuts.timing).filter(|forward| is_on_course(forward, &new[0]))?;
    let margin = forward.velocity_margin() + backward.predict(tail[0].time).velocity_margin();
    (distance_squared(forward.velocity, backward.velocity) < margin.powi(2)).then_some(agreeing)
}

/// Whether `head` takes up the path of `tail` at another speed, as a bright or a slow object may. A fireball brakes
/// hard, a time-lapse changes its pace, and a slow object's trace in the first templates pushes it along.
fn goes_on_in_line(tail: &[LinkedDetection], head: &[LinkedDetection], cuts: &TrackletCuts) -> bool {
    let ([_, .., last], [first, ..]) = (tail, head) else { return false };
    let [before, after] = [tail, head].map(velocity_of);
    let faster = if length(before) > length(after) { before } else { after };
    let is_slow = length(faster) * cuts.timing.interval < last.star_sigma;
    if !is_slow && [tail, head].iter().all(|part| mean(part, |link| link.class) < BRIGHT_CLASS) {
        return false;
    }
    let [along, across] = along_and_across(between(last.position, first.position), heading(faster));
    let margin = STREAK_RADIUS * last.width().max(first.width());
    have_same_heading(before, after)
        && (-margin..margin + 2.0 * length(faster) * (first.time - last.time)).contains(&along)
        && across.abs() < margin
}

/// Whether two velocities have about the same direction.
pub fn have_same_heading(one: Vector, other: Vector) -> bool {
    let [ahead, aside] = along_and_across(heading(other), heading(one));
    aside.abs() < MAX_DIVERGENCE * ahead
}
