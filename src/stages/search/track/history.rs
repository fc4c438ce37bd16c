//! The detections of the latest searched frames, registered to the stars.

use std::collections::VecDeque;
use std::f64::consts::SQRT_2;
use std::ops::RangeInclusive;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::geometry::{LineSegment, SpatialIndex};
use super::persistence::{Novelty, OVERLAP, Recurrences};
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
pub const CLASSES: usize = 32;
/// From this brightness class on (16 sigma), a detection may be an object that flares or fades at any rate.
pub const BRIGHT_CLASS: f64 = 8.0;
/// Gaussian noise hardly ever reaches this class (5.7 sigma). A frame's brightest few from here on are its standouts.
pub const STANDOUT_CLASS: u8 = 5;
const MAX_STANDOUTS: usize = 16;
/// In pixels, for frames whose PSF was not measured.
const USUAL_STAR_SIGMA: f64 = 1.5;
/// The position error of even the brightest detection, in pixels per axis.
const ERROR_FLOOR: f64 = 0.15;
/// The share of its size by which flares, a wake and its own trace in the template move the centroid of an extended object.
const CENTROID_ERROR: f64 = 0.3;
/// A peak within this many widths of one `GLARE_CONTRAST` times as significant is part of it.
const GLARE_RADIUS: f64 = 5.0;
const GLARE_CONTRAST: f32 = 8.0;
/// So is any lesser peak within this many widths of a streak or a wake.
pub const STREAK_RADIUS: f64 = 2.5;

/// Clutter at a place is measured over this many frames before and after.
pub const CLUTTER_FRAMES: u64 = 16;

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
    /// Itself in brief.
    pub fn peak(&self) -> RegisteredPeak {
        RegisteredPeak { slot: self.slot, position: self.position, class: self.class as u8 }
    }

    /// Whether it may be of an object that flares, fades or swerves.
    pub fn is_bright(&self) -> bool {
        self.class >= BRIGHT_CLASS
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

/// The Gaussian sigma of a detection's image, in pixels. Saturated objects swell before they are given a size.
#[inline]
fn image_width(detection: &Detection, class: f64, star_sigma: f64) -> f64 {
    /// 128 sigma.
    const FIRST_CLASS: f64 = 14.0;
    const PER_CLASS: f64 = 0.35;
    (star_sigma * (1.0 + PER_CLASS * (class - FIRST_CLASS).max(0.0))).max(detection.size.into())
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
    novelty: Novelty,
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
        let sum = position[0] + position[1] + f64::from(detection.snr + detection.size + reach[0] + reach[1]);
        let registered =
            Self { position, reach, detection, class, claimed: false, novelty: Novelty::Appeared };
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
    /// For each brightness class, the detections per pixel that are at least as bright.
    pub as_bright: [f32; CLASSES],
    /// The points, and the streaks, of each class that chance puts on a pixel.
    densities: [[f32; CLASSES]; 2],
    grid: SpatialIndex,
    #[serde(rename = "spots")]
    entries: Vec<RegisteredDetection>,
    /// The slots of the streaks, the most significant first.
    streaks: Vec<usize>,
    /// Those of the standouts, in the same order.
    standouts: Vec<usize>,
}

impl FrameDetections {
    /// Also counts the points and the streaks of each brightness class.
    fn new(record: &FrameRecord, detections: &[Detection], serial: u64) -> (Self, [[u32; CLASSES]; 2]) {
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
        let shape = record.layout.map_or(Shape { width: 1, height: 1 }, |layout| layout.covered());
        let measured = record.conditions.map(|conditions| f64::from(conditions.star_sigma));
        let (mut as_bright, mut count) = ([0.0; CLASSES], 0);
        for class in (0..CLASSES).rev() {
            count += class_counts[0][class] + class_counts[1][class];
            as_bright[class] = count as f32 / shape.pixels().max(1) as f32;
        }
        let frame = Self {
            origin: timing_only(&record.origin),
            timestamp: timestamp_of(&record.origin),
            time: 0.0,
            star_sigma: measured.filter(|sigma| (0.1..100.0).contains(sigma)).unwrap_or(USUAL_STAR_SIGMA),
            shape,
            sensor: record.layout.map_or(shape, |layout| layout.input),
            serial,
            as_bright,
            densities: [[0.0; CLASSES]; 2],
            grid,
            entries,
            streaks: Vec::new(),
            standouts: Vec::new(),
        };
        (frame, class_counts)
    }

    /// The slots of the most significant detections that are `wanted`, in order.
    fn most_significant(&self, limit: usize, wanted: impl Fn(&RegisteredDetection) -> bool) -> Vec<usize> {
        let mut slots: Vec<usize> =
            (0..self.entries.len()).filter(|&slot| wanted(&self.entries[slot])).collect();
        slots.sort_by(|&a, &b| self.entries[b].detection.snr.total_cmp(&self.entries[a].detection.snr));
        slots.truncate(limit);
        slots
    }

    /// Whether it shows the picture of `last` again, as an integrating camera's frames do: most of its detections
    /// are exactly where they were, and so is every strong one.
    fn repeats(&self, last: &Self) -> bool {
        /// In star sigmas. Fresh noise moves even a bright detection further.
        const SAME_PLACE: f64 = 0.1;
        const SAMPLES: usize = 8;
        let has_stayed = |entry: &&RegisteredDetection| {
            last.nearest(entry.position, SAME_PLACE * self.star_sigma).is_some()
        };
        let sample = self.entries.iter().step_by(self.entries.len() / SAMPLES + 1);
        2 * sample.clone().filter(has_stayed).count() > sample.len()
            && self
                .entries
                .iter()
                .filter(|entry| entry.class > STANDOUT_CLASS)
                .all(|entry| has_stayed(&entry))
    }

    /// Claims the lesser peaks beside bright detections and along streaks, which would follow them as ghosts.
    fn claim_ghosts(&mut self) {
        let faintest = self.entries.iter().map(|entry| entry.detection.snr).fold(f32::MAX, f32::min);
        for slot in 0..self.entries.len() {
            let entry = self.entries[slot];
            let (snr, width) =
                (entry.detection.snr, image_width(&entry.detection, entry.class.into(), self.star_sigma));
            if snr / GLARE_CONTRAST > faintest {
                self.claim_along(entry.segment(), GLARE_RADIUS * width, snr / GLARE_CONTRAST);
            }
            // A saturated image has several peaks of much the same height.
            let body = if entry.is_streak() { width } else { width - self.star_sigma };
            if body > 0.0 {
                self.claim_along(entry.segment(), STREAK_RADIUS * body, snr);
            }
        }
    }

    /// Claims what lies within `radius` pixels of `segment`, and is no longer, if it is below `snr`.
    pub fn claim_along(&mut self, segment: LineSegment, radius: f64, snr: f32) {
        let extent = segment.half_length() + radius;
        self.grid.visit(segment.middle, extent, |slot| {
            let entry = &mut self.entries[slot];
            entry.claimed |= entry.detection.snr < snr
                && segment.distance(entry.position) <= radius
                && entry.segment().half_length() <= extent;
        });
    }

    /// The length of the searched part's diagonal, in pixels.
    pub fn diagonal(&self) -> f64 {
        length([self.shape.width as f64, self.shape.height as f64])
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

    /// The detection in `slot`, in brief.
    #[inline]
    pub fn peak(&self, slot: usize) -> RegisteredPeak {
        RegisteredPeak { slot, position: self.entries[slot].position, class: self.entries[slot].class }
    }

    /// The same, unless it is claimed.
    #[inline]
    pub fn free_peak(&self, slot: usize) -> Option<RegisteredPeak> {
        (!self.entries[slot].claimed).then(|| self.peak(slot))
    }

    /// The standouts that are not claimed, the most significant first.
    pub fn free_standouts(&self) -> impl Iterator<Item = RegisteredPeak> {
        self.standouts.iter().filter_map(|&slot| self.free_peak(slot))
    }

    /// All detections, slot after slot.
    pub fn peaks(&self) -> impl Iterator<Item = RegisteredPeak> {
        (0..self.entries.len()).map(|slot| self.peak(slot))
    }

    /// The slot of the detection nearest to `centre`, claimed or not, if it is within `radius`.
    #[inline]
    pub fn nearest(&self, centre: Vector, radius: f64) -> Option<usize> {
        let (mut nearest, mut least) = (None, radius * radius);
        self.grid.visit(centre, radius, |slot| {
            let offset_squared = distance_squared(self.entries[slot].position, centre);
            if offset_squared < least {
                (nearest, least) = (Some(slot), offset_squared);
            }
        });
        nearest
    }

    /// What the detection in `slot` adds to earlier ones at its place.
    pub fn novelty(&self, slot: usize) -> Novelty {
        self.entries[slot].novelty
    }

    pub fn set_novelty(&mut self, slot: usize, novelty: Novelty) {
        self.entries[slot].novelty = novelty;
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
        let density = self.densities[usize::from(entry.is_streak())][usize::from(class)];
        let size = f64::from(detection.size);
        let noise_error = SQRT_2 * size.max(self.star_sigma) / f64::from(detection.snr);
        LinkedDetection {
            point: self.point(detection),
            position,
            reach,
            half_length: length(reach),
            time: self.time,
            serial: self.serial,
            slot,
            variance: noise_error.powi(2) + ERROR_FLOOR.max(CENTROID_ERROR * size).powi(2),
            star_sigma: self.star_sigma,
            class: class.into(),
            density: density.into(),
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
    recurrences: Recurrences,
    /// The running mean of a frame's points, and streaks, in each brightness class.
    usual_counts: [[f32; CLASSES]; 2],
}

impl DetectionHistory {
    /// Adds a searched frame unless it repeats the last one's picture, and tells whether it did.
    pub fn push(&mut self, record: &FrameRecord, detections: &[Detection]) -> bool {
        let (mut frame, class_counts) = FrameDetections::new(record, detections, self.searched());
        if self.frames.back().is_some_and(|last| frame.repeats(last)) {
            return false;
        }
        if self.frames.len() == HISTORY_FRAMES {
            self.frames.pop_front();
            self.oldest += 1;
        }
        self.estimate_densities(&mut frame, &class_counts);
        frame.claim_ghosts();
        self.recurrences.follow(&mut frame);
        frame.streaks = frame.most_significant(MAX_STREAKS, RegisteredDetection::is_streak);
        // What stays at one place stands out only as it appears.
        frame.standouts = frame.most_significant(MAX_STANDOUTS, |entry| {
            entry.class >= STANDOUT_CLASS && entry.novelty == Novelty::Appeared && !entry.claimed
        });
        self.frames.push_back(frame);
        true
    }

    /// A detection is no measure of its own chance, so a class has its usual count, unless the frame has more others
    /// of about that brightness.
    fn estimate_densities(&mut self, frame: &mut FrameDetections, class_counts: &[[u32; CLASSES]; 2]) {
        let weight = 1.0 / (frame.serial + 1).min(2 * CLUTTER_FRAMES) as f32;
        for (kind, counts) in class_counts.iter().enumerate() {
            for (class, usual) in self.usual_counts[kind].iter_mut().enumerate() {
                *usual += weight * (counts[class] as f32 - *usual);
                // Flushing what has died away keeps the arithmetic clear of subnormal numbers.
                if *usual < f32::EPSILON {
                    *usual = 0.0;
                }
                let brighter = counts[class + 1..].iter().take(2).sum::<u32>() as f32;
                let others = (counts[class] as f32 - 1.0).max(0.5 * brighter);
                frame.densities[kind][class] = others.max(*usual) / frame.shape.pixels().max(1) as f32;
            }
        }
    }

    /// The detections that have recurred at one place.
    pub fn recurrences(&self) -> &Recurrences {
        &self.recurrences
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
            frame.claim_along(streak, STREAK_RADIUS * frame.star_sigma, f32::INFINITY);
        }
    }
}
