//! What `stack` finds, in the form in which `track` merges it with its own tracks.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::core::frame::{Track, TrackMethod, TrackPoint};
use crate::core::rejection::RejectedCandidate;

/// Points of two tracks are compared up to this many frames apart.
const NEARBY_FRAMES: u64 = 1;

/// A track that the engine has yet to number, without cutouts.
pub fn unnumbered_track(method: TrackMethod, points: Vec<TrackPoint>, velocity: [f64; 2], snr: f64) -> Track {
    Track { id: 0, points, velocity, snr, method, cutouts: Vec::new(), identity: Default::default() }
}

/// A track that was found by stacking, with its whole path.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trajectory {
    /// Its few points.
    pub track: Track,
    /// Its position on the sensor in each frame, by index: from some time before it was seen to some time after.
    pub path: Vec<(u64, [f32; 2])>,
    /// A detection within this many pixels of the path may be the same object.
    pub radius: f32,
}

impl Trajectory {
    /// Whether these points of another track are of the same object.
    pub fn runs_through<'a>(&self, points: impl IntoIterator<Item = &'a TrackPoint> + Clone) -> bool {
        let (on, off) = self.count_on_and_off(points.clone().into_iter().map(position));
        // What the mask leaves of a bright object gives a poor path, but good points.
        (on >= 3 && on >= 2 * off) || 3 * self.points_off(points) <= self.track.points.len()
    }

    /// How many of its own points lie on none of these.
    pub fn points_off<'a>(&self, points: impl IntoIterator<Item = &'a TrackPoint>) -> usize {
        let own = &self.track.points;
        let matched = |point: &TrackPoint| {
            let nearby = own.partition_point(|own| own.frame + NEARBY_FRAMES < point.frame);
            let (frame, own_position) = position(own.get(nearby)?);
            let is_near = point.detection.distance_to(own_position) <= self.radius;
            (is_near && frame.abs_diff(point.frame) <= NEARBY_FRAMES).then_some(nearby)
        };
        own.len() - BTreeSet::from_iter(points.into_iter().filter_map(matched)).len()
    }

    /// Whether both are seen at once in different places, as two objects that cross are.
    pub fn diverges_from(&self, other: &Self) -> bool {
        let (on, off) = self.count_on_and_off(other.path.iter().copied());
        off >= 3 && 4 * off > on
    }

    /// Of the positions in the frames that the path covers, how many are on it and how many off.
    fn count_on_and_off(&self, positions: impl Iterator<Item = (u64, [f32; 2])>) -> (usize, usize) {
        let (mut on, mut off) = (0, 0);
        for (frame, [x, y]) in positions {
            if let Ok(index) = self.path.binary_search_by_key(&frame, |(frame, _)| *frame) {
                let [own_x, own_y] = self.path[index].1;
                *(if (x - own_x).hypot(y - own_y) <= self.radius { &mut on } else { &mut off }) += 1;
            }
        }
        (on, off)
    }
}

fn position(point: &TrackPoint) -> (u64, [f32; 2]) {
    (point.frame, [point.detection.x, point.detection.y])
}

/// The outcome of one search.
pub struct StackResult {
    /// The trajectories that have ended since the last search.
    pub closed: Vec<Trajectory>,
    /// Those that may go on, as they are now.
    pub open: Vec<Trajectory>,
    /// What passed the threshold, and is no mover.
    pub rejected: Vec<RejectedCandidate>,
    /// No trajectory that is yet to be found will reach back before the frame with this index.
    pub since: u64,
    /// What is bright enough to be linked has been found in the frames before the one with this index.
    pub settled: u64,
    /// The fastest speed searched, in pixels per frame.
    pub speed: f64,
}
