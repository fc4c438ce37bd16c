//! The shelved frames as the host knows them, and lines of motion through them.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::core::frame::{FrameOrigin, Pose};
use crate::stages::common::vector::{Vector, advance, between};

/// Where a path is put in a frame that it misses by far.
pub const NOWHERE: Vector = [-1e6; 2];

/// One shelved frame. Places are in the working image's pixels.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredFrame {
    /// Its place in the input and its time; the rest is left out.
    pub origin: FrameOrigin,
    /// What the clock goes by.
    pub stamp: Option<Timestamp>,
    /// Ticks; set once the clock has placed the frame.
    pub time: f64,
    pub slot: u32,
    pub pose: Pose,
    pub star_sigma: f64,
    /// The flux of a source that has one sigma in it, where the weight is 1.
    pub flux_unit: f64,
}

impl StoredFrame {
    /// Where a place among the stars lies on the sensor.
    pub fn locate(&self, star: Vector) -> Vector {
        self.pose.to_frame(star).unwrap_or(NOWHERE)
    }

    /// The way back.
    pub fn among_stars(&self, [x, y]: Vector) -> Vector {
        self.pose.to_stars(x, y)
    }
}

/// Steady motion, among the stars or within a stamp.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LinearMotion {
    pub time: f64,
    /// Its place at that time.
    pub at: Vector,
    /// Pixels per tick.
    pub velocity: Vector,
}

impl LinearMotion {
    /// The one that is at two places at two different times.
    pub fn through((time, at): (f64, Vector), (later, then): (f64, Vector)) -> Self {
        Self { time, at, velocity: between(at, then).map(|way| way / (later - time)) }
    }

    pub fn at_time(&self, time: f64) -> Vector {
        advance(self.at, self.velocity, time - self.time)
    }

    /// Where a line among the stars is on the sensor.
    pub fn on(&self, exposure: &StoredFrame) -> Vector {
        exposure.locate(self.at_time(exposure.time))
    }
}

/// The mean time of some frames.
pub fn mean_time(exposures: &[StoredFrame]) -> f64 {
    exposures.iter().map(|exposure| exposure.time).sum::<f64>() / exposures.len() as f64
}

/// Cuts `frames` into runs of `size`, from the last one back. A pause ends a run early, and the first
/// may begin before `frames` do.
pub fn runs(exposures: &[StoredFrame], frames: Range<usize>, size: usize, pace: f64) -> Vec<Range<usize>> {
    let (mut runs, mut end) = (Vec::new(), frames.end);
    while end > frames.start {
        let earliest = exposures[end - 1].time - 2.0 * size as f64 * pace;
        let in_time = exposures.partition_point(|exposure| exposure.time < earliest);
        let start = end.saturating_sub(size).max(in_time).min(end - 1);
        runs.push(start..end);
        end = start;
    }
    runs.reverse();
    runs
}

/// Cuts `frames` into `count` runs that are as alike in length as can be.
pub fn split(frames: Range<usize>, count: usize) -> impl Iterator<Item = Range<usize>> {
    let edge = move |run| frames.start + run * frames.len() / count;
    (0..count).map(move |run| edge(run)..edge(run + 1))
}
