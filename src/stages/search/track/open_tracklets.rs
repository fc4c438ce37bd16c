//! Extends tracklets frame by frame, stitches them where cloud or a star hid their object, and closes them.

use std::cmp::Reverse;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::chain::{ClutterMode, DetectionChainSearch};
use super::frame_detections::STREAK_RADIUS;
use super::geometry::{SpatialIndex, along_and_across, heading};
use super::history::DetectionHistory;
use super::kalman::KalmanFilter;
use super::linked_detection::{BRIGHT_CLASS, LinkedDetection};
use super::persistence::NoisePersistence;
use super::tracklet::{END_LINKS, MotionFit, Tracklet, TrackletCuts, mean};
use crate::stages::common::motion::{Vector, between, distance_squared, length};

/// Work on fewer whole tracklets than this does not repay waking a thread.
const TRACKS_PER_TASK: usize = 8;
/// The same for single steps of tracklets.
const STEPS_PER_TASK: usize = 128;
/// Two tracklets of one object may diverge by this share of the distance that it goes unseen.
const MAX_DIVERGENCE: f64 = 0.25;

/// A tracklet that has ended.
pub struct ClosedTracklet {
    pub links: Vec<LinkedDetection>,
    /// Whether noise that lasts explains it, of which more is known than when it started.
    pub is_noise: bool,
}

/// The tracklets of a sequence that may yet grow.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpenTracklets(Vec<Tracklet>);

impl OpenTracklets {
    /// In no useful order.
    pub fn iter(&self) -> impl Iterator<Item = &Tracklet> {
        self.0.iter()
    }

    /// Their links in the frame with this index.
    pub fn links_in(&self, frame: u64) -> impl Iterator<Item = &LinkedDetection> {
        self.iter().filter(move |open| open.links[0].point.frame <= frame).filter_map(move |open| {
            Some(&open.links[open.links.binary_search_by_key(&frame, |link| link.point.frame).ok()?])
        })
    }

    /// Stitches each new tracklet to one that lost its object, or else adds it.
    pub fn stitch_or_add(&mut self, new: Vec<Tracklet>, cuts: &TrackletCuts) {
        let Some(time) = new.first().and_then(|open| open.links.last()).map(|link| link.time) else { return };
        let index = PredictionIndex::new(&self.0, time);
        let predecessor = |old: &[Tracklet], new: &Tracklet| index.predecessor(old, new, cuts);
        let new = new.into_par_iter().with_min_len(TRACKS_PER_TASK);
        let new: Vec<_> = new.map(|new| (predecessor(&self.0, &new).is_some(), new)).collect();
        for (continues, new) in new {
            // Another new one may have continued that tracklet by now.
            let Some(earlier) = continues.then(|| predecessor(&self.0, &new)).flatten() else {
                self.0.push(new);
                continue;
            };
            self.0[earlier].stitch(new);
        }
    }

    /// Offers them a frame's detections, those seen most recently first.
    pub fn extend(&mut self, history: &mut DetectionHistory, serial: u64, cuts: &TrackletCuts) {
        self.0.sort_by_key(|open| open.filter.misses_before(serial));
        let looking = self.0.partition_point(|open| open.filter.misses_before(serial) <= cuts.max_gap);
        let next_step = |open: &Tracklet, history: &DetectionHistory| {
            DetectionChainSearch { history, cuts, clutter: ClutterMode::Ignore }.next_step(open, serial)
        };
        let tracklets = self.0[..looking].par_iter().with_min_len(STEPS_PER_TASK);
        let steps: Vec<_> = tracklets.map(|open| next_step(open, history)).collect();
        for (open, mut step) in self.0.iter_mut().zip(steps) {
            if step.as_ref().is_some_and(|(link, _)| !history.is_free(link)) {
                step = next_step(open, history);
            }
            if let Some((link, filter)) = step {
                history.claim(&link, filter.half_streak());
                open.push(link, filter);
            }
        }
        // Only now, so that an object which is already followed can cross a wake.
        self.0.iter().for_each(|open| open.claim_wake(history, serial));
    }

    /// Closes those that are `done`, and returns those that still hold, in the order of their first frames.
    pub fn close(
        &mut self,
        history: &DetectionHistory,
        cuts: &TrackletCuts,
        done: impl Fn(&Tracklet) -> bool,
    ) -> Vec<ClosedTracklet> {
        let closed: Vec<Tracklet> = self.0.extract_if(.., |open| done(open)).collect();
        let closed = closed.into_par_iter().with_min_len(TRACKS_PER_TASK);
        let mut closed: Vec<Tracklet> = closed.filter_map(|open| open.trimmed(cuts)).collect();
        closed.sort_by_key(|tracklet| tracklet.links[0].serial);
        let persistence = NoisePersistence::default();
        let judge = |Tracklet { links, threshold, .. }| ClosedTracklet {
            is_noise: persistence.explains(history, &links, threshold, cuts.timing),
            links,
        };
        closed.into_iter().map(judge).collect()
    }
}

/// Where the open tracklets expect their objects at one time, so that a new one is compared only with those nearby.
struct PredictionIndex {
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
    fn new(tracklets: &[Tracklet], time: f64) -> Self {
        let predictions: Vec<_> =
            tracklets.iter().map(|open| open.filter.predict(time).position).zip(0..).collect();
        let (grid, predictions) = SpatialIndex::sort(&predictions, |&(position, _)| position);
        let earliest_loss = tracklets.iter().map(|open| open.filter.time).fold(time, f64::min);
        let bright = tracklets.iter().filter(|open| open.filter.is_bright());
        let fastest_bright = bright.map(|open| length(open.filter.velocity)).fold(0.0, f64::max);
        Self { time, earliest_loss, fastest_bright, grid, predictions }
    }

    /// The index of the tracklet that agrees best with where `new` came from.
    fn predecessor(&self, tracklets: &[Tracklet], new: &Tracklet, cuts: &TrackletCuts) -> Option<usize> {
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
                let old = tracklets[index].links_until_stuck(new);
                let agreeing = agreement(old, &new.links, &backward, cuts);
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
    let (before, beside) = old.split_at(old.partition_point(|link| link.serial < new[0].serial));
    if 4 * beside.len() > new.len() || backward.misses_before(before.last()?.serial) > cuts.max_gap {
        return None;
    }
    let tail = &before[before.len().saturating_sub(END_LINKS)..];
    if goes_on_in_line(tail, &new[..new.len().min(END_LINKS)], cuts) {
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
    let [before, after] = [tail, head].map(|part| MotionFit::fit(part).motion.velocity);
    let faster = if length(before) > length(after) { before } else { after };
    let is_slow = length(faster) * cuts.timing.interval < last.star_sigma;
    if !is_slow && [tail, head].iter().all(|part| mean(part, |link| link.class) < BRIGHT_CLASS) {
        return false;
    }
    let [along, across] = along_and_across(between(last.position, first.position), heading(faster));
    let [ahead, aside] = along_and_across(heading(after), heading(before));
    let margin = STREAK_RADIUS * last.width().max(first.width());
    aside.abs() < MAX_DIVERGENCE * ahead
        && (-margin..margin + 2.0 * length(faster) * (first.time - last.time)).contains(&along)
        && across.abs() < margin
}
