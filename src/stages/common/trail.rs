//! What `stack` finds, in the form in which `track` merges it with its own tracks.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::frame::{Point, Track};

/// Points of two tracks are compared up to this many frames apart.
const NEARBY_FRAMES: u64 = 1;

/// A track that was found by stacking, with its whole path.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trail {
    /// Its few points.
    pub track: Track,
    /// Its place on the sensor in each frame, by index: from some time before it was seen to some time after.
    pub path: Vec<(u64, [f32; 2])>,
    /// A detection within this many pixels of the path may be the same object.
    pub radius: f32,
}

impl Trail {
    /// Whether these points of another track lie on the path as far as it reaches, or most of its own on them.
    ///
    /// The latter is a bright object's: what is left of it on the shelf gives a poor line.
    pub fn runs_through<'a>(&self, points: impl IntoIterator<Item = &'a Point>) -> bool {
        let (own, mut on, mut off) = (&self.track.points, 0, 0);
        let mut met = BTreeSet::new();
        for point in points {
            let nearby = own.partition_point(|own| own.frame + NEARBY_FRAMES < point.frame);
            let is_met = own.get(nearby).is_some_and(|Point { frame, detection, .. }| {
                frame.abs_diff(point.frame) <= NEARBY_FRAMES
                    && point.detection.distance_to([detection.x, detection.y]) <= self.radius
            });
            met.extend(is_met.then_some(nearby));
            let Ok(slot) = self.path.binary_search_by_key(&point.frame, |(frame, _)| *frame) else {
                continue;
            };
            let is_near = point.detection.distance_to(self.path[slot].1) <= self.radius;
            *(if is_near { &mut on } else { &mut off }) += 1;
        }
        (on >= 3 && on >= 2 * off) || 3 * met.len() >= 2 * own.len()
    }
}

/// The outcome of one search.
pub struct Stacked {
    /// The trails that have ended since the last one.
    pub closed: Vec<Trail>,
    /// Those that may go on, as they are now.
    pub open: Vec<Trail>,
    /// No trail that is yet to be found will reach back before the frame with this index.
    pub since: u64,
    /// The fastest speed searched, in pixels per frame.
    pub speed: f64,
}
