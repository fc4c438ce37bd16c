//! The detections of the latest searched frames, registered to the stars.

use std::collections::VecDeque;
use std::f64::consts::{PI, SQRT_2};
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::geometry::{LineSegment, SpatialIndex};
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, Pose, Shape, TrackPoint};
use crate::stages::common::clock::{timestamp_of, timing_only};
use crate::stages::common::motion::{Vector, advance, between, distance_squared, length};

/// How many frames are kept. A new tracklet reaches back this far, and a slow one must show its motion in them.
pub const HISTORY_FRAMES: usize = 128;
/// Of a flooded frame, only this many of the most significant detections are kept.
const MAX_DETECTIONS: usize = 16384;
/// Only this many of a frame's most significant streaks are paired as streaks.
const MAX_STREAKS: usize = 64;
/// Brightness classes, each a factor of √2 in significance.
const CLASSES: usize = 32;
/// From this brightness class on (16 sigma), a detection may be an object that flares or fades at any rate.
pub const BRIGHT_CLASS: f64 = 8.0;
/// In pixels, for frames whose PSF was not measured.
const USUAL_STAR_SIGMA: f64 = 1.5;
/// The position error of even the brightest detection, in pixels per axis.
const ERROR_FLOOR: f64 = 0.15;
/// A peak within this many star sigmas of one `GLARE_CONTRAST` times as significant is part of it.
const GLARE_RADIUS: f64 = 5.0;
const GLARE_CONTRAST: f32 = 8.0;
/// So is any lesser peak within this many star sigmas of a streak.
const STREAK_RADIUS: f64 = 2.5;

/// Clutter at a place is measured over this many frames before and after.
pub const CLUTTER_FRAMES: u64 = 16;
/// Clutter is counted within this many star sigmas.
const CLUTTER_RADIUS: f64 = 4.5;
/// It is taken to fill only this share of that circle, since it gathers on stars.
const CLUTTER_SHARE: f64 = 0.2;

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
    /// Its index among that frame's detections.
    pub slot: usize,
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
        self.star_sigma * saturation_growth(self.class)
    }
}

/// How many times wider than a star a detection of this class may be: saturated objects swell.
#[inline]
pub fn saturation_growth(class: f64) -> f64 {
    /// 128 sigma.
    const FIRST_CLASS: f64 = 14.0;
    const PER_CLASS: f64 = 0.35;
    1.0 + PER_CLASS * (class - FIRST_CLASS).max(0.0)
}

/// A detection, with its position and its reach among the stars.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct RegisteredDetection {
    #[serde(rename = "at")]
    position: Vector,
    reach: [f32; 2],
    detection: Detection,
    class: u8,
    /// Whether it belongs to a tracklet, or to a brighter detection.
    claimed: bool,
}

impl RegisteredDetection {
    /// `None` for a detection with absurd numbers.
    fn new(detection: Detection, pose: &Pose) -> Option<Self> {
        let LineSegment { middle, reach } = LineSegment::on_sensor(&detection);
        let position = pose.to_stars(middle[0], middle[1]);
        let reach = if reach == [0.0; 2] {
            [0.0; 2]
        } else {
            let [from, to] =
                [-1.0, 1.0].map(|sign| advance(middle, reach, sign)).map(|[x, y]| pose.to_stars(x, y));
            between(from, to).map(|span| (0.5 * span) as f32)
        };
        let class = ((2.0 * detection.snr.log2()) as u8).min(CLASSES as u8 - 1);
        let sum = position[0] + position[1] + f64::from(detection.snr + reach[0] + reach[1]);
        let registered = Self { position, reach, detection, class, claimed: false };
        (sum.is_finite() && detection.snr > 0.0).then_some(registered)
    }

    fn is_streak(&self) -> bool {
        self.reach != [0.0; 2]
    }

    fn segment(&self) -> LineSegment {
        LineSegment { middle: self.position, reach: self.reach.map(f64::from) }
    }
}

/// The detections of one searched frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct FrameDetections {
    /// Only its index and its times are filled in.
    pub origin: FrameOrigin,
    /// The time that the clock is given.
    #[serde(rename = "stamp")]
    pub timestamp: Option<Timestamp>,
    /// In ticks. It is set once the clock has placed the frame.
    pub time: f64,
    /// The width of the PSF, in pixels.
    pub star_sigma: f64,
    /// The size of the part that was searched.
    pub shape: Shape,
    /// The size of the input frame.
    pub sensor: Shape,
    /// Its number among the searched frames of the sequence.
    pub serial: u64,
    pixels: f64,
    /// How many points, and how many streaks, each brightness class has.
    class_counts: [[u32; CLASSES]; 2],
    grid: SpatialIndex,
    #[serde(rename = "spots")]
    entries: Vec<RegisteredDetection>,
    /// The slots of the streaks, the most significant first.
    streaks: Vec<usize>,
}

impl FrameDetections {
    fn new(record: &FrameRecord, detections: &[Detection], serial: u64) -> Self {
        let pose = record.pose.unwrap_or_default();
        let mut entries = Vec::with_capacity(detections.len());
        entries.extend(detections.iter().filter_map(|&detection| RegisteredDetection::new(detection, &pose)));
        let mut class_counts = [[0; CLASSES]; 2];
        for entry in &entries {
            class_counts[usize::from(entry.is_streak())][usize::from(entry.class)] += 1;
        }
        if entries.len() > MAX_DETECTIONS {
            entries.sort_by(|a, b| b.detection.snr.total_cmp(&a.detection.snr));
            entries.truncate(MAX_DETECTIONS);
        }
        let (grid, entries) = SpatialIndex::sort(&entries, |entry| entry.position);
        let mut streaks: Vec<usize> = (0..entries.len()).filter(|&slot| entries[slot].is_streak()).collect();
        streaks.sort_by(|&a, &b| entries[b].detection.snr.total_cmp(&entries[a].detection.snr));
        streaks.truncate(MAX_STREAKS);
        let shape = record.layout.map_or(Shape { width: 1, height: 1 }, |layout| layout.covered());
        let measured = record.conditions.map(|conditions| f64::from(conditions.star_sigma));
        Self {
            origin: timing_only(&record.origin),
            timestamp: timestamp_of(&record.origin),
            time: 0.0,
            star_sigma: measured.filter(|sigma| (0.1..100.0).contains(sigma)).unwrap_or(USUAL_STAR_SIGMA),
            shape,
            sensor: record.layout.map_or(shape, |layout| layout.input),
            serial,
            pixels: shape.pixels().max(1) as f64,
            class_counts,
            grid,
            entries,
            streaks,
        }
    }

    /// Claims the lesser peaks beside bright detections and along streaks, which would follow them as ghosts.
    fn claim_ghosts(&mut self) {
        let faintest = self.entries.iter().map(|entry| entry.detection.snr).fold(f32::MAX, f32::min);
        for slot in 0..self.entries.len() {
            let entry = self.entries[slot];
            let (snr, growth) = (entry.detection.snr, saturation_growth(entry.class.into()));
            if snr / GLARE_CONTRAST > faintest {
                self.claim_along(entry.segment(), GLARE_RADIUS * growth, snr / GLARE_CONTRAST);
            }
            // A saturated image has several peaks of much the same height.
            let body = if entry.is_streak() { growth } else { growth - 1.0 };
            if body > 0.0 {
                self.claim_along(entry.segment(), STREAK_RADIUS * body, snr);
            }
        }
    }

    /// Claims what lies within so many star sigmas of `segment`, and is no longer, if it is below `snr`.
    fn claim_along(&mut self, segment: LineSegment, sigmas: f64, snr: f32) {
        let radius = sigmas * self.star_sigma;
        let extent = segment.half_length() + radius;
        self.grid.visit(segment.middle, extent, |slot| {
            let entry = &mut self.entries[slot];
            entry.claimed |= entry.detection.snr < snr
                && segment.distance(entry.position) <= radius
                && entry.segment().half_length() <= extent;
        });
    }

    /// The streaks, the most significant first.
    pub fn streaks(&self) -> impl Iterator<Item = LinkedDetection> {
        self.streaks.iter().map(|&slot| self.link(slot))
    }

    /// The streaks that are not claimed.
    pub fn free_streaks(&self) -> impl Iterator<Item = LinkedDetection> {
        self.streaks.iter().filter_map(|&slot| self.free_link(slot))
    }

    /// The slots of all detections, the most significant first.
    pub fn brightest_first(&self) -> Vec<usize> {
        // Positive floats sort as their bits do.
        let key = |(slot, entry): (usize, &RegisteredDetection)| {
            u64::from(!entry.detection.snr.to_bits()) << 32 | slot as u64
        };
        let mut keys: Vec<u64> = self.entries.iter().enumerate().map(key).collect();
        keys.sort_unstable();
        keys.into_iter().map(|key| key as u32 as usize).collect()
    }

    /// The position and the brightness class of the detection in `slot`, unless it is claimed.
    pub fn free_position(&self, slot: usize) -> Option<(Vector, u8)> {
        let RegisteredDetection { position, class, claimed, .. } = self.entries[slot];
        (!claimed).then_some((position, class))
    }

    /// The brightness class of the detection in `slot`.
    pub fn brightness_class(&self, slot: usize) -> u8 {
        self.entries[slot].class
    }

    /// The detection in `slot`, unless it is claimed.
    pub fn free_link(&self, slot: usize) -> Option<LinkedDetection> {
        (!self.entries[slot].claimed).then(|| self.link(slot))
    }

    /// Visits the slots of the unclaimed detections within `radius` of `centre`.
    #[inline(always)]
    pub fn visit_near(&self, centre: Vector, radius: f64, mut visit: impl FnMut(usize)) {
        self.grid.visit(centre, radius, |slot| {
            let entry = &self.entries[slot];
            if distance_squared(entry.position, centre) <= radius * radius && !entry.claimed {
                visit(slot);
            }
        });
    }

    /// The detection in `slot`.
    #[inline]
    pub fn link(&self, slot: usize) -> LinkedDetection {
        let entry = &self.entries[slot];
        let RegisteredDetection { position, detection, class, .. } = *entry;
        let reach = entry.reach.map(f64::from);
        let count = self.class_counts[usize::from(entry.is_streak())][usize::from(class)];
        LinkedDetection {
            point: self.point(detection),
            position,
            reach,
            half_length: length(reach),
            time: self.time,
            serial: self.serial,
            slot,
            variance: (SQRT_2 * self.star_sigma / f64::from(detection.snr)).powi(2) + ERROR_FLOOR.powi(2),
            star_sigma: self.star_sigma,
            class: class.into(),
            density: f64::from(count) / self.pixels,
            clutter: 0.0,
        }
    }

    /// A detection of this frame, as it is reported.
    #[inline]
    pub fn point(&self, detection: Detection) -> TrackPoint {
        let time = self.origin.time_at_row(detection.y.into());
        TrackPoint { frame: self.origin.index, time, detection, sky: None }
    }
}

/// The latest searched frames of a sequence, found by their serial numbers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DetectionHistory {
    frames: VecDeque<FrameDetections>,
    oldest: u64,
}

impl DetectionHistory {
    /// Adds a searched frame, and forgets the oldest if there are too many.
    pub fn push(&mut self, record: &FrameRecord, detections: &[Detection]) {
        if self.frames.len() == HISTORY_FRAMES {
            self.frames.pop_front();
            self.oldest += 1;
        }
        let mut frame = FrameDetections::new(record, detections, self.searched());
        frame.claim_ghosts();
        self.frames.push_back(frame);
    }

    /// How many frames were ever added.
    pub fn searched(&self) -> u64 {
        self.oldest + self.frames.len() as u64
    }

    /// The first frame that is still kept.
    pub fn oldest(&self) -> Option<&FrameDetections> {
        self.frames.front()
    }

    /// A frame, if it is still kept.
    pub fn frame(&self, serial: u64) -> Option<&FrameDetections> {
        self.frames.get(serial.checked_sub(self.oldest)? as usize)
    }

    /// A frame, if it is still kept.
    pub fn frame_mut(&mut self, serial: u64) -> Option<&mut FrameDetections> {
        self.frames.get_mut(serial.checked_sub(self.oldest)? as usize)
    }

    /// Those of `serials` that are kept.
    pub fn frames(&self, serials: RangeInclusive<u64>) -> impl Iterator<Item = &FrameDetections> {
        serials.filter_map(|serial| self.frame(serial))
    }

    /// The frames over which the clutter of the frame `serial` is measured, with that frame itself.
    pub fn frames_around(&self, serial: u64) -> impl Iterator<Item = &FrameDetections> {
        self.frames(serial.saturating_sub(CLUTTER_FRAMES)..=serial + CLUTTER_FRAMES)
    }

    /// Whether a detection is still kept, and belongs to no tracklet.
    pub fn is_free(&self, link: &LinkedDetection) -> bool {
        self.frame(link.serial).is_some_and(|frame| !frame.entries[link.slot].claimed)
    }

    /// Claims a detection, and any other piece of an object whose whole streak has this `reach`.
    pub fn claim(&mut self, link: &LinkedDetection, reach: Vector) {
        let Some(frame) = self.frame_mut(link.serial) else { return };
        frame.entries[link.slot].claimed = true;
        let half_length = length(reach);
        if half_length > link.star_sigma {
            // A piece may be either end of the whole.
            let stretch = (2.0 - link.half_length / half_length).max(1.0);
            let streak = LineSegment { middle: link.position, reach: reach.map(|part| part * stretch) };
            frame.claim_along(streak, STREAK_RADIUS, f32::INFINITY);
        }
    }

    /// How often detections recur around `link`, per pixel and frame, beyond those of an object that
    /// passes through it at `velocity` and beyond those that chance puts there.
    pub fn clutter(&self, link: &LinkedDetection, velocity: Vector) -> f64 {
        let radius = CLUTTER_RADIUS * link.star_sigma;
        let area = PI * radius * radius;
        let own_radius_squared =
            9.0 * (link.variance + link.along_track_variance(0.0)) + (0.5 * link.width()).powi(2);
        // A single other detection is no pattern.
        let (mut excess, mut frames) = (-1.0, 0.0);
        for frame in self.frames_around(link.serial) {
            let object = advance(link.position, velocity, frame.time - link.time);
            frame.visit_near(link.position, radius, |slot| {
                excess +=
                    f64::from(distance_squared(frame.entries[slot].position, object) > own_radius_squared);
            });
            excess -= area * frame.entries.len() as f64 / frame.pixels;
            frames += 1.0;
        }
        f64::max(excess, 0.0) / (frames * area * CLUTTER_SHARE)
    }
}
