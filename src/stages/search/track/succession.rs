//! Finds the open track that a new one continues, after cloud or a star has hidden their object.

use std::cmp::Reverse;

use super::follower::KalmanFilter;
use super::grid::SpatialIndex;
use super::judge::TrackCuts;
use super::link::LinkedDetection;
use super::open::OpenTrack;
use crate::stages::common::vector::{Vector, distance_squared, length};

/// This many links at the ends of the two tracks are compared.
const COMPARED: usize = 12;
/// Two tracks of one object may part by this share of the way that it goes unseen.
const MOST_PARTING: f64 = 0.25;

/// Where the open tracks expect their objects at one time, so that a new one is held only against its neighbours.
pub struct PredictionIndex {
    time: f64,
    /// The earliest of their last detections.
    longest_lost: f64,
    grid: SpatialIndex,
    /// Each with its track's index.
    places: Vec<(Vector, usize)>,
}

impl PredictionIndex {
    /// Those of `tracks`.
    pub fn new(tracks: &[OpenTrack], time: f64) -> Self {
        let places: Vec<_> = tracks.iter().map(|open| open.follower.at_time(time).at).zip(0..).collect();
        let (grid, places) = SpatialIndex::sort(&places, |&(at, _)| at);
        let longest_lost = tracks.iter().map(|open| open.follower.time).fold(time, f64::min);
        Self { time, longest_lost, grid, places }
    }

    /// The index of the one of `tracks` that agrees best with where `new` came from.
    pub fn predecessor(&self, tracks: &[OpenTrack], new: &OpenTrack, rules: &TrackCuts) -> Option<usize> {
        let head: Vec<LinkedDetection> = new.links.iter().take(2 * COMPARED).rev().copied().collect();
        let backward = KalmanFilter::through(&head, rules.timing)?;
        let expected = new.follower.at_time(self.time);
        let unseen = self.time.max(new.follower.time) - self.longest_lost.min(new.follower.time);
        let radius = 2.0 * expected.widest_gate(head[0].star_sigma)
            + MOST_PARTING * length(expected.velocity) * unseen;
        let mut ranked = Vec::new();
        self.grid.visit(expected.at, radius, |slot| {
            let (at, index) = self.places[slot];
            if distance_squared(at, expected.at) <= radius * radius {
                let agreeing = agreement(&tracks[index].links, &new.links, &backward, rules);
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
    rules: &TrackCuts,
) -> Option<usize> {
    let (before, beside) = old.split_at(old.partition_point(|link| link.serial < new[0].serial));
    if 4 * beside.len() > new.len() || backward.misses_before(before.last()?.serial) > rules.max_gap {
        return None;
    }
    let tail = &before[before.len().saturating_sub(COMPARED)..];
    let on_course = |link: &&LinkedDetection| {
        let expected = backward.at_time(link.time);
        distance_squared(expected.at, link.at) < expected.gate(link.star_sigma).powi(2)
    };
    let agreeing = tail.iter().filter(on_course).count();
    if 4 * agreeing < 3 * tail.len() {
        return None;
    }
    let forward = KalmanFilter::through(tail, rules.timing)?;
    let margin = forward.velocity_margin() + backward.at_time(tail[0].time).velocity_margin();
    (distance_squared(forward.velocity, backward.velocity) < margin.powi(2)).then_some(agreeing)
}
