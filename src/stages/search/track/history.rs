//! The detections of the latest searched frames, fixed to the stars.

use std::collections::VecDeque;
use std::f64::consts::{PI, SQRT_2};
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::grid::SpatialIndex;
use super::link::{LinkedDetection, bloom};
use super::segment::LineSegment;
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, Pose, Shape, TrackPoint};
use crate::stages::common::clock::stamp;
use crate::stages::common::vector::{Vector, advance, distance_squared, length};

/// Frames kept. A new track reaches back this far, and a slow one must show its motion within them.
pub const FRAMES: usize = 128;
/// Of a flooded frame, only this many of the most significant detections are kept.
const MAX_SPOTS: usize = 16384;
/// Only this many of a frame's most significant streaks are paired as streaks.
const MAX_STREAKS: usize = 64;
/// Brightness classes, each a factor of √2 in significance.
const CLASSES: usize = 32;
/// Pixels, for frames whose stars were not measured.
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
/// Clutter is counted within this many star sigmas,
const CLUTTER_RADIUS: f64 = 4.5;
/// and taken to fill only this share of that circle, since it gathers on stars.
const CLUTTER_SHARE: f64 = 0.2;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct RegisteredDetection {
    at: Vector,
    /// Among the stars.
    reach: [f32; 2],
    detection: Detection,
    class: u8,
    /// It belongs to a track, or to a brighter detection.
    claimed: bool,
}

impl RegisteredDetection {
    /// `None` for a detection with absurd numbers.
    fn new(detection: Detection, pose: &Pose) -> Option<Self> {
        let LineSegment { middle, reach } = LineSegment::on_sensor(&detection);
        let at = pose.to_stars(middle[0], middle[1]);
        let reach = if reach == [0.0; 2] {
            [0.0; 2]
        } else {
            let [from, to] =
                [-1.0, 1.0].map(|way| advance(middle, reach, way)).map(|[x, y]| pose.to_stars(x, y));
            advance(to, from, -1.0).map(|span| (0.5 * span) as f32)
        };
        let class = ((2.0 * detection.snr.log2()) as u8).min(CLASSES as u8 - 1);
        let sum = at[0] + at[1] + f64::from(detection.snr + reach[0] + reach[1]);
        (sum.is_finite() && detection.snr > 0.0).then_some(Self {
            at,
            reach,
            detection,
            class,
            claimed: false,
        })
    }

    fn is_streak(&self) -> bool {
        self.reach != [0.0; 2]
    }

    fn segment(&self) -> LineSegment {
        LineSegment { middle: self.at, reach: self.reach.map(f64::from) }
    }
}

/// One searched frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct FrameDetections {
    /// Its place in the input and its time; the rest is left out.
    pub origin: FrameOrigin,
    /// What the clock goes by.
    pub stamp: Option<Timestamp>,
    /// Ticks; set once the clock has placed the frame.
    pub time: f64,
    /// Pixels.
    pub star_sigma: f64,
    /// The size of the part that was searched.
    pub shape: Shape,
    /// The size of the input frame.
    pub sensor: Shape,
    /// Its number among the searched frames of the sequence.
    pub serial: u64,
    pixels: f64,
    /// Of points, and of streaks.
    class_counts: [[u32; CLASSES]; 2],
    grid: SpatialIndex,
    spots: Vec<RegisteredDetection>,
    /// The slots of the streaks, the most significant first.
    streaks: Vec<usize>,
}

impl FrameDetections {
    fn new(record: &FrameRecord, detections: &[Detection], serial: u64) -> Self {
        let pose = record.pose.unwrap_or_default();
        let mut spots = Vec::with_capacity(detections.len());
        spots.extend(detections.iter().filter_map(|&detection| RegisteredDetection::new(detection, &pose)));
        let mut class_counts = [[0; CLASSES]; 2];
        for spot in &spots {
            class_counts[usize::from(spot.is_streak())][usize::from(spot.class)] += 1;
        }
        if spots.len() > MAX_SPOTS {
            spots.sort_by(|a, b| b.detection.snr.total_cmp(&a.detection.snr));
            spots.truncate(MAX_SPOTS);
        }
        let (grid, spots) = SpatialIndex::sort(&spots, |spot| spot.at);
        let mut streaks: Vec<usize> = (0..spots.len()).filter(|&slot| spots[slot].is_streak()).collect();
        streaks.sort_by(|&a, &b| spots[b].detection.snr.total_cmp(&spots[a].detection.snr));
        streaks.truncate(MAX_STREAKS);
        let FrameOrigin { index, time, row_time, .. } = record.origin;
        let shape = record.layout.map_or(Shape { width: 1, height: 1 }, |layout| layout.covered());
        let measured = record.conditions.map(|conditions| f64::from(conditions.star_sigma));
        Self {
            origin: FrameOrigin { index, time, row_time, ..FrameOrigin::default() },
            stamp: stamp(&record.origin),
            time: 0.0,
            star_sigma: measured.filter(|sigma| (0.1..100.0).contains(sigma)).unwrap_or(USUAL_STAR_SIGMA),
            shape,
            sensor: record.layout.map_or(shape, |layout| layout.input),
            serial,
            pixels: shape.pixels().max(1) as f64,
            class_counts,
            grid,
            spots,
            streaks,
        }
    }

    /// Claims the lesser peaks beside bright detections and along streaks, which would follow them as ghosts.
    fn claim_ghosts(&mut self) {
        let faintest = self.spots.iter().map(|spot| spot.detection.snr).fold(f32::MAX, f32::min);
        for slot in 0..self.spots.len() {
            let spot = self.spots[slot];
            let (snr, bloom) = (spot.detection.snr, bloom(spot.class.into()));
            if snr / GLARE_CONTRAST > faintest {
                self.claim_along(spot.segment(), GLARE_RADIUS * bloom, snr / GLARE_CONTRAST);
            }
            // A saturated image has several peaks of much the same height.
            let body = if spot.is_streak() { bloom } else { bloom - 1.0 };
            if body > 0.0 {
                self.claim_along(spot.segment(), STREAK_RADIUS * body, snr);
            }
        }
    }

    /// Claims what lies within so many star sigmas of `segment`, and is no longer, if it is below `snr`.
    fn claim_along(&mut self, segment: LineSegment, sigmas: f64, snr: f32) {
        let radius = sigmas * self.star_sigma;
        let extent = segment.half() + radius;
        self.grid.visit(segment.middle, extent, |slot| {
            let spot = &mut self.spots[slot];
            spot.claimed |= spot.detection.snr < snr
                && segment.distance(spot.at) <= radius
                && spot.segment().half() <= extent;
        });
    }

    /// The streaks, the most significant first.
    pub fn streaks(&self) -> impl Iterator<Item = LinkedDetection> {
        self.streaks.iter().map(|&slot| self.link(slot))
    }

    /// Those of them that are not claimed.
    pub fn free_streaks(&self) -> impl Iterator<Item = LinkedDetection> {
        self.streaks.iter().filter_map(|&slot| self.free_link(slot))
    }

    /// The slots of all detections, the most significant first.
    pub fn brightest_first(&self) -> Vec<usize> {
        // Positive floats sort as their bits do.
        let key = |(slot, spot): (usize, &RegisteredDetection)| {
            u64::from(!spot.detection.snr.to_bits()) << 32 | slot as u64
        };
        let mut keys: Vec<u64> = self.spots.iter().enumerate().map(key).collect();
        keys.sort_unstable();
        keys.into_iter().map(|key| key as u32 as usize).collect()
    }

    /// The place and the brightness class of the detection in `slot`, unless it is claimed.
    pub fn free_spot(&self, slot: usize) -> Option<(Vector, u8)> {
        let RegisteredDetection { at, class, claimed, .. } = self.spots[slot];
        (!claimed).then_some((at, class))
    }

    /// The brightness class of the detection in `slot`.
    pub fn class(&self, slot: usize) -> u8 {
        self.spots[slot].class
    }

    /// The detection in `slot`, unless it is claimed.
    pub fn free_link(&self, slot: usize) -> Option<LinkedDetection> {
        (!self.spots[slot].claimed).then(|| self.link(slot))
    }

    /// Visits the slots of the unclaimed detections within `radius` of `centre`.
    #[inline(always)]
    pub fn visit_near(&self, centre: Vector, radius: f64, mut visit: impl FnMut(usize)) {
        self.grid.visit(centre, radius, |slot| {
            let spot = &self.spots[slot];
            if distance_squared(spot.at, centre) <= radius * radius && !spot.claimed {
                visit(slot);
            }
        });
    }

    /// The detection in `slot`.
    #[inline]
    pub fn link(&self, slot: usize) -> LinkedDetection {
        let spot = &self.spots[slot];
        let RegisteredDetection { at, detection, class, .. } = *spot;
        let reach = spot.reach.map(f64::from);
        LinkedDetection {
            point: self.point(detection),
            at,
            reach,
            half: length(reach),
            time: self.time,
            serial: self.serial,
            slot,
            variance: (SQRT_2 * self.star_sigma / f64::from(detection.snr)).powi(2) + ERROR_FLOOR.powi(2),
            star_sigma: self.star_sigma,
            class: class.into(),
            density: f64::from(self.class_counts[usize::from(spot.is_streak())][usize::from(class)])
                / self.pixels,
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
        if self.frames.len() == FRAMES {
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

    /// Those over which the clutter of the frame `serial` is measured, with that frame itself.
    pub fn frames_around(&self, serial: u64) -> impl Iterator<Item = &FrameDetections> {
        self.frames(serial.saturating_sub(CLUTTER_FRAMES)..=serial + CLUTTER_FRAMES)
    }

    /// Whether a detection is still kept, and belongs to no track.
    pub fn is_free(&self, link: &LinkedDetection) -> bool {
        self.frame(link.serial).is_some_and(|frame| !frame.spots[link.slot].claimed)
    }

    /// Keeps a detection from other tracks, with any other piece of an object whose whole streak has this `reach`.
    pub fn claim(&mut self, link: &LinkedDetection, reach: Vector) {
        let Some(frame) = self.frame_mut(link.serial) else { return };
        frame.spots[link.slot].claimed = true;
        let half = length(reach);
        if half > link.star_sigma {
            // A piece may be either end of the whole.
            let stretch = (2.0 - link.half / half).max(1.0);
            let trail = LineSegment { middle: link.at, reach: reach.map(|part| part * stretch) };
            frame.claim_along(trail, STREAK_RADIUS, f32::INFINITY);
        }
    }

    /// How often detections recur around `link`, per pixel and frame, beyond those of an object that
    /// passes through it at `velocity` and beyond those that chance puts there.
    pub fn clutter(&self, link: &LinkedDetection, velocity: Vector) -> f64 {
        let radius = CLUTTER_RADIUS * link.star_sigma;
        let area = PI * radius * radius;
        let own_radius_squared = 9.0 * (link.variance + link.slack(0.0)) + (0.5 * link.width()).powi(2);
        // One bystander is no pattern.
        let (mut excess, mut frames) = (-1.0, 0.0);
        for frame in self.frames_around(link.serial) {
            let object = advance(link.at, velocity, frame.time - link.time);
            frame.visit_near(link.at, radius, |slot| {
                excess += f64::from(distance_squared(frame.spots[slot].at, object) > own_radius_squared);
            });
            excess -= area * frame.spots.len() as f64 / frame.pixels;
            frames += 1.0;
        }
        f64::max(excess, 0.0) / (frames * area * CLUTTER_SHARE)
    }
}
