//! Tells a pause from a forward step of the clock: during a pause, the movers move on.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::frame::{Detection, FrameOrigin, Pause, Pose};
use crate::stages::common::motion::{LinearMotion, Vector, distance_squared, length};

/// A mover is in line in so many of the latest frames. A slow one needs many; in fewer, chance would line up noise.
const SPANS: [usize; 4] = [32, 16, 8, 4];
/// It may be missing from one frame in this many.
const FRAMES_PER_MISS: usize = 6;
/// Of each frame, this many of the brightest detections are kept.
const BRIGHTEST: usize = 32;
/// A mover is found within this many pixels of its line, and this share of its step.
const TOLERANCE: f64 = 1.5;
const TOLERANCE_PER_STEP: f64 = 0.02;
/// It travels at least this many pixels, which is further than the residual of a star wanders.
const MIN_TRAVEL: f64 = 3.0 * TOLERANCE;

/// The brightest detections of the last searched frames.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecentDetections(VecDeque<BrightDetections>);

#[derive(Clone, Serialize, Deserialize)]
struct BrightDetections {
    /// The frame's index, which serves as its time.
    frame: f64,
    steady_time: Option<Timestamp>,
    /// Each among the stars, and on the sensor.
    positions: Vec<[Vector; 2]>,
}

impl BrightDetections {
    fn of(origin: &FrameOrigin, detections: &[Detection], pose: Option<Pose>) -> Self {
        let mut brightest = Vec::from_iter(detections);
        if brightest.len() > BRIGHTEST {
            brightest.select_nth_unstable_by(BRIGHTEST, |a, b| b.snr.total_cmp(&a.snr));
        }
        let position = |found: &&Detection| {
            let [x, y] = [found.x, found.y].map(f64::from);
            [pose.map_or([x, y], |pose| pose.to_stars(x, y)), [x, y]]
        };
        let positions = brightest.iter().take(BRIGHTEST).map(position).collect();
        Self { frame: origin.index as f64, steady_time: origin.steady_time, positions }
    }

    /// Whether one of them is where `mover` gets to in so many `more` frames than its own.
    fn shows(&self, mover: &LinearMotion, more: f64) -> bool {
        let expected = mover.at_time(self.frame + more);
        let tolerance = TOLERANCE + TOLERANCE_PER_STEP * length(mover.velocity) * (1.0 + more);
        self.has_one_near(expected, tolerance)
    }

    fn has_one_near(&self, place: Vector, pixels: f64) -> bool {
        self.positions.iter().any(|&[position, _]| distance_squared(position, place) < pixels.powi(2))
    }
}

impl RecentDetections {
    pub fn add(&mut self, origin: &FrameOrigin, detections: &[Detection], pose: Option<Pose>) {
        if self.0.len() == SPANS[0] {
            self.0.pop_front();
        }
        self.0.push_back(BrightDetections::of(origin, detections, pose));
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn has_movers(&self) -> bool {
        !self.movers().is_empty()
    }

    /// Whether most movers are where they would be in this frame if there had been no pause before it.
    pub fn rule_out_pause(&self, origin: &FrameOrigin, detections: &[Detection], pose: Option<Pose>) -> bool {
        let Some(pause) = origin.pause else { return false };
        let (next, frames) = (BrightDetections::of(origin, detections, pose), self.frames_in(pause));
        let mut movers = self.movers();
        movers.retain(|mover| length(mover.velocity) * frames > 2.0 * TOLERANCE);
        let count = |more| movers.iter().filter(|mover| next.shows(mover, more)).count();
        count(0.0) > count(frames) && 2 * count(0.0) >= movers.len()
    }

    /// How many frames a `pause` lasts. The latest may be further apart than the cadence, which follows a change late.
    fn frames_in(&self, pause: Pause) -> f64 {
        let cadence = pause.seconds / pause.frames;
        let latest_step = || {
            let (first, last) = (self.0.iter().nth_back(SPANS[SPANS.len() - 1] - 1)?, self.0.back()?);
            Some(
                last.steady_time?.duration_since(first.steady_time?).as_secs_f64()
                    / (last.frame - first.frame),
            )
        };
        (pause.seconds + cadence) / latest_step().unwrap_or(cadence).max(cadence) - 1.0
    }

    /// What has moved in a line up to the last frame, in pixels per frame.
    fn movers(&self) -> Vec<LinearMotion> {
        let frames = self.0.len();
        let Some(last) = self.0.back().filter(|_| frames >= SPANS[SPANS.len() - 1]) else {
            return Vec::new();
        };
        let mover_to = |to| SPANS.iter().find_map(|&span| self.mover_since(frames.saturating_sub(span), to));
        last.positions.iter().filter_map(mover_to).collect()
    }

    /// What has moved from the frame at `start` `to` a position in the last, both among the stars and on the sensor.
    fn mover_since(&self, start: usize, to: &[Vector; 2]) -> Option<LinearMotion> {
        let (first, last, frames) = (&self.0[start], self.0.back()?, self.0.range(start..));
        // What was there already has not come there.
        if first.has_one_near(to[0], TOLERANCE) {
            return None;
        }
        let travels = |from: &&[Vector; 2]| {
            (0..2).all(|grid| distance_squared(from[grid], to[grid]) > MIN_TRAVEL.powi(2))
        };
        let is_followed = |mover: &LinearMotion| {
            let mut misses = frames.clone().filter(|frame| !frame.shows(mover, 0.0));
            misses.nth(frames.len() / FRAMES_PER_MISS).is_none()
        };
        let through = |from: &[Vector; 2]| LinearMotion::through((first.frame, from[0]), (last.frame, to[0]));
        first.positions.iter().filter(travels).map(through).find(is_followed)
    }
}
