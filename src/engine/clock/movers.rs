//! Tells a pause from a forward step of the clock: during a pause, the movers move on.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::core::frame::{Detection, Pause, Pose};
use crate::stages::common::motion::{LinearMotion, Vector, distance_squared, length};

/// A mover is in line in this many frames. With fewer, chance would line up noise.
const FRAMES: usize = 4;
/// Of each frame, this many of the brightest detections are kept.
const BRIGHTEST: usize = 32;
/// A mover is found within this many pixels of its line, and this share of its step.
const TOLERANCE: f64 = 1.5;
const TOLERANCE_PER_STEP: f64 = 0.02;

/// The brightest detections of the last searched frames.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecentDetections(VecDeque<BrightDetections>);

#[derive(Clone, Serialize, Deserialize)]
struct BrightDetections {
    /// The frame's index, which serves as its time.
    frame: f64,
    /// Each among the stars, and on the sensor.
    positions: Vec<[Vector; 2]>,
}

impl BrightDetections {
    fn of(frame: u64, detections: &[Detection], pose: Option<Pose>) -> Self {
        let mut brightest = Vec::from_iter(detections);
        if brightest.len() > BRIGHTEST {
            brightest.select_nth_unstable_by(BRIGHTEST, |a, b| b.snr.total_cmp(&a.snr));
        }
        let position = |found: &&Detection| {
            let [x, y] = [found.x, found.y].map(f64::from);
            [pose.map_or([x, y], |pose| pose.to_stars(x, y)), [x, y]]
        };
        Self { frame: frame as f64, positions: brightest.iter().take(BRIGHTEST).map(position).collect() }
    }

    /// Whether one of them is where `mover` gets to in so many `more` frames than its own.
    fn shows(&self, mover: &LinearMotion, more: f64) -> bool {
        let expected = mover.at_time(self.frame + more);
        let tolerance = TOLERANCE + TOLERANCE_PER_STEP * length(mover.velocity) * (1.0 + more);
        self.positions.iter().any(|&[position, _]| distance_squared(position, expected) < tolerance.powi(2))
    }
}

impl RecentDetections {
    pub fn add(&mut self, frame: u64, detections: &[Detection], pose: Option<Pose>) {
        if self.0.len() == FRAMES {
            self.0.pop_front();
        }
        self.0.push_back(BrightDetections::of(frame, detections, pose));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn has_movers(&self) -> bool {
        !self.movers().is_empty()
    }

    /// Whether most movers are where they would be in this `frame` if there had been no `pause` before it.
    pub fn rule_out(&self, pause: Pause, frame: u64, detections: &[Detection], pose: Option<Pose>) -> bool {
        let next = BrightDetections::of(frame, detections, pose);
        let mut movers = self.movers();
        movers.retain(|mover| length(mover.velocity) * pause.frames > 2.0 * TOLERANCE);
        let count = |more| movers.iter().filter(|mover| next.shows(mover, more)).count();
        count(0.0) > count(pause.frames) && 2 * count(0.0) >= movers.len()
    }

    /// What moves in a line through all the frames, both among the stars and on the sensor, in pixels per frame.
    fn movers(&self) -> Vec<LinearMotion> {
        let Some((first, last)) = self.0.front().zip(self.0.get(FRAMES - 1)) else { return Vec::new() };
        let mover_through = |from: &[Vector; 2], to: &[Vector; 2]| {
            let moves = (0..2).all(|grid| distance_squared(from[grid], to[grid]) > TOLERANCE.powi(2));
            let mover = LinearMotion::through((first.frame, from[0]), (last.frame, to[0]));
            (moves && self.0.range(1..FRAMES - 1).all(|between| between.shows(&mover, 0.0))).then_some(mover)
        };
        let mover_to = |to| first.positions.iter().find_map(|from| mover_through(from, to));
        last.positions.iter().filter_map(mover_to).collect()
    }
}
