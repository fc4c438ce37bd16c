//! A detection as the linker weighs it: among the stars, in a brightness class, and with its errors.

use serde::{Deserialize, Serialize};

use super::geometry::LineSegment;
use crate::core::frame::{Detection, TrackPoint};
use crate::stages::common::motion::{Vector, distance_squared};

/// Brightness classes, each a factor of √2 in significance.
pub const CLASSES: usize = 32;
/// From this brightness class on (16 sigma), a detection may be an object that flares or fades at any rate.
pub const BRIGHT_CLASS: f64 = 8.0;
/// Gaussian noise hardly ever reaches this class (5.7 sigma).
pub const STANDOUT_CLASS: u8 = 5;
/// Two images within this many star sigmas overlap.
pub const OVERLAP: f64 = 1.5;

/// As much of a detection as it takes to pair it.
#[derive(Clone, Copy)]
pub struct RegisteredPeak {
    /// Its index among its frame's detections.
    pub slot: usize,
    /// Among the stars, in pixels.
    pub position: Vector,
    /// Its brightness class.
    pub class: u8,
}

/// A detection with all that is needed to weigh it as part of a tracklet, even after its frame is gone.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LinkedDetection {
    /// What is reported.
    pub point: TrackPoint,
    /// Among the stars, in pixels.
    #[serde(rename = "at")]
    pub position: Vector,
    /// Among the stars, from `position` to either end of a streak.
    pub reach: Vector,
    /// Half a streak's length in pixels; 0 for a point.
    #[serde(rename = "half")]
    pub half_length: f64,
    /// In ticks.
    pub time: f64,
    /// Its frame's number among the searched frames of the sequence.
    pub serial: u64,
    /// Its index among that frame's detections, as the history sorts them and as the frame's record lists them.
    pub slot: usize,
    pub listed: u32,
    /// The variance of `position`, in square pixels per axis. A streak has more along its length.
    pub variance: f64,
    /// The width of the frame's PSF, in pixels.
    pub star_sigma: f64,
    /// Its brightness class.
    pub class: f64,
    /// Detections of its kind and class per pixel, over its whole frame.
    pub density: f64,
    /// Further detections per pixel and frame around this place; 0 until measured.
    pub clutter: f64,
}

impl LinkedDetection {
    /// Itself in brief.
    pub fn peak(&self) -> RegisteredPeak {
        RegisteredPeak { slot: self.slot, position: self.position, class: self.class as u8 }
    }

    /// Whether it may be of an object that flares, fades or swerves.
    pub fn is_bright(&self) -> bool {
        self.class >= BRIGHT_CLASS
    }

    /// Whether it is extended, and no place in it stands out. A fireball swells only since it is far brighter.
    pub fn is_diffuse(&self) -> bool {
        /// In sigma, of a piece as wide as a star.
        const LEAST_CORE: f64 = 8.0;
        let Detection { snr, size, .. } = self.point.detection;
        f64::from(snr) * self.star_sigma < LEAST_CORE * f64::from(size)
    }

    /// Whether it has a length.
    pub fn is_streak(&self) -> bool {
        self.half_length > 0.0
    }

    /// Where it lies among the stars.
    pub fn segment(&self) -> LineSegment {
        LineSegment { middle: self.position, reach: self.reach }
    }

    /// The standard error of half a streak's length, and of its middle along it, in pixels.
    pub fn end_error(&self) -> f64 {
        let each_end = 1.0 + 2.0 * self.half_length / f64::from(self.point.detection.snr);
        if self.is_streak() { each_end * std::f64::consts::FRAC_1_SQRT_2 } else { 0.0 }
    }

    /// The further variance along the path of an object whose whole streak reaches `half_length` each way.
    ///
    /// What is shorter than that, a point included, may be any part of the streak.
    #[inline]
    pub fn along_track_variance(&self, half_length: f64) -> f64 {
        self.end_error().powi(2) + (half_length - self.half_length).max(0.0).powi(2) / 3.0
    }

    /// The width of its image, in pixels.
    pub fn width(&self) -> f64 {
        image_width(&self.point.detection, self.class, self.star_sigma)
    }

    /// Whether `other` is so near that the same flaw could have left both.
    pub fn overlaps(&self, other: &Self) -> bool {
        distance_squared(self.position, other.position) < (OVERLAP * self.star_sigma).powi(2)
    }
}

/// Whether most of them are bright.
pub fn are_bright(links: &[LinkedDetection]) -> bool {
    2 * links.iter().filter(|link| link.is_bright()).count() > links.len()
}

/// The Gaussian sigma of a detection's image, in pixels. Saturated objects swell before they are given a size.
#[inline]
pub fn image_width(detection: &Detection, class: f64, star_sigma: f64) -> f64 {
    /// 128 sigma.
    const FIRST_CLASS: f64 = 14.0;
    const PER_CLASS: f64 = 0.35;
    (star_sigma * (1.0 + PER_CLASS * (class - FIRST_CLASS).max(0.0))).max(detection.size.into())
}
