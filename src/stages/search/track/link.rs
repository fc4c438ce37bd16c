//! A detection as the linker sees it, and how far its place can be trusted.

use serde::{Deserialize, Serialize};

use super::segment::LineSegment;
use crate::core::frame::TrackPoint;
use crate::stages::common::vector::Vector;

/// From this brightness class on (16 sigma), a detection may be an object that flares or fades at any rate.
pub const BRIGHT_CLASS: f64 = 8.0;

/// A detection with all that is needed to weigh it as part of a track, even after its frame is gone.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LinkedDetection {
    /// What is reported.
    pub point: TrackPoint,
    /// Among the stars, in pixels.
    pub at: Vector,
    /// Among the stars, from `at` to either end of a streak.
    pub reach: Vector,
    /// Half a streak's length in pixels; 0 for a point.
    pub half: f64,
    /// Ticks.
    pub time: f64,
    /// Its frame's number among the searched frames of the sequence.
    pub serial: u64,
    /// Its place in that frame.
    pub slot: usize,
    /// Of `at`, in square pixels per axis. Along a streak, `slack` is added.
    pub variance: f64,
    /// Pixels.
    pub star_sigma: f64,
    /// Its brightness class.
    pub class: f64,
    /// Detections of its kind and class per pixel, over its whole frame.
    pub density: f64,
    /// Further detections per pixel and frame around this place; 0 until measured.
    pub clutter: f64,
}

impl LinkedDetection {
    /// Whether it has a length.
    pub fn is_streak(&self) -> bool {
        self.half > 0.0
    }

    /// Where it lies among the stars.
    pub fn segment(&self) -> LineSegment {
        LineSegment { middle: self.at, reach: self.reach }
    }

    /// The standard error of half a streak's length, and of its middle along it, in pixels.
    pub fn end_error(&self) -> f64 {
        let each_end = 1.0 + 2.0 * self.half / f64::from(self.point.detection.snr);
        if self.is_streak() { each_end * std::f64::consts::FRAC_1_SQRT_2 } else { 0.0 }
    }

    /// The further variance of `at` along the path of an object whose whole streak reaches `half` each way.
    ///
    /// What is shorter than that, a point included, may be any part of the streak.
    #[inline]
    pub fn slack(&self, half: f64) -> f64 {
        self.end_error().powi(2) + (half - self.half).max(0.0).powi(2) / 3.0
    }

    /// The width of its image, in pixels.
    pub fn width(&self) -> f64 {
        self.star_sigma * bloom(self.class)
    }
}

/// How many times wider than a star a detection of this class may be: saturated objects swell.
#[inline]
pub fn bloom(class: f64) -> f64 {
    /// 128 sigma.
    const FIRST_CLASS: f64 = 14.0;
    const PER_CLASS: f64 = 0.35;
    1.0 + PER_CLASS * (class - FIRST_CLASS).max(0.0)
}
