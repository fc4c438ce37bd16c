//! The detections of one searched frame, registered to the stars and indexed by place.

use std::f64::consts::SQRT_2;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::geometry::{LineSegment, SpatialIndex};
use super::linked_detection::{CLASSES, LinkedDetection, RegisteredPeak, STANDOUT_CLASS, image_width};
use crate::core::frame::{Detection, FrameOrigin, FrameRecord, PointExposure, Pose, Shape, TrackPoint};
use crate::core::statistics::descending;
use crate::stages::common::clock::{timestamp_of, timing_only};
use crate::stages::common::motion::{Vector, advance, between, distance_squared, length};

/// Of a flooded frame, only this many of the most significant detections are kept.
const MAX_DETECTIONS: usize = 16384;
/// Only this many of a frame's most significant streaks are paired as streaks.
const MAX_STREAKS: usize = 64;
/// This many of its most significant new detections from `STANDOUT_CLASS` on are its standouts.
const MAX_STANDOUTS: usize = 16;
/// In pixels, for frames whose PSF was not measured.
const USUAL_STAR_SIGMA: f64 = 1.5;
/// The position error of even the brightest detection, in pixels per axis.
const ERROR_FLOOR: f64 = 0.15;
/// That of an extended object, as a share of its size: flares, a wake and its own trace in the template move it.
const CENTROID_ERROR: f64 = 0.3;
/// A peak within this many widths of one `GLARE_CONTRAST` times as significant is part of it.
pub const GLARE_RADIUS: f64 = 5.0;
const GLARE_CONTRAST: f32 = 8.0;
/// So is any lesser peak within this many widths of a streak or a wake.
pub const STREAK_RADIUS: f64 = 2.5;

/// How many points, and how many streaks, each brightness class has.
pub type ClassCounts<T> = [[T; CLASSES]; 2];

/// What a detection adds to the earlier ones at its place.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Novelty {
    /// There were none.
    Appeared,
    /// It is a step further from the first of them than any other.
    Advanced,
    /// Nothing. A slow chain from it would be one that was grown before.
    Stayed,
}

/// A detection, with its position and its reach among the stars.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct RegisteredDetection {
    #[serde(rename = "at")]
    position: Vector,
    reach: [f32; 2],
    detection: Detection,
    /// Its index in the frame's record.
    listed: u32,
    class: u8,
    /// Whether it belongs to a tracklet, or to a brighter detection.
    claimed: bool,
    novelty: Novelty,
}

impl RegisteredDetection {
    /// `None` for a detection with absurd numbers.
    fn new(detection: Detection, listed: u32, pose: &Pose) -> Option<Self> {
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
            Self { position, reach, detection, listed, class, claimed: false, novelty: Novelty::Appeared };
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
    /// Its number among the searched frames of the sequence. It is set as it enters the history.
    pub serial: u64,
    /// For each brightness class, the detections per pixel that are at least as bright.
    pub as_bright: [f32; CLASSES],
    /// The points, and the streaks, of each class that chance puts on a pixel.
    pub densities: ClassCounts<f32>,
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
    pub fn new(record: &FrameRecord, detections: &[Detection]) -> (Self, ClassCounts<u32>) {
        let pose = record.pose.unwrap_or_default();
        let mut entries = Vec::with_capacity(detections.len());
        let register = |(listed, &detection)| RegisteredDetection::new(detection, listed, &pose);
        entries.extend((0..).zip(detections).filter_map(register));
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
            serial: 0,
            as_bright,
            densities: [[0.0; CLASSES]; 2],
            grid,
            entries,
            streaks: Vec::new(),
            standouts: Vec::new(),
        };
        (frame, class_counts)
    }

    /// Lists its streaks and its standouts, once its glare is claimed and its detections have their novelty.
    pub fn rank(&mut self) {
        self.streaks = self.most_significant(MAX_STREAKS, RegisteredDetection::is_streak);
        // What stays at one place stands out only as it appears.
        self.standouts = self.most_significant(MAX_STANDOUTS, |entry| {
            entry.class >= STANDOUT_CLASS && entry.novelty == Novelty::Appeared && !entry.claimed
        });
    }

    /// The slots of the most significant detections that are `wanted`, in order.
    fn most_significant(&self, limit: usize, wanted: impl Fn(&RegisteredDetection) -> bool) -> Vec<usize> {
        let snrs = self.entries.iter().map(|entry| if wanted(entry) { entry.detection.snr } else { 0.0 });
        descending(snrs).take(limit).collect()
    }

    /// Whether it shows the picture of `last` again, as an integrating camera's frames do: most of its detections
    /// are exactly where they were, and so is every strong one.
    pub fn repeats(&self, last: &Self) -> bool {
        /// In star sigmas. Fresh noise moves even a bright detection further.
        const SAME_PLACE: f64 = 0.1;
        /// A codec that codes a streak again moves its middle by up to this share of its half length. In a new
        /// picture, it has gone twice that length.
        const STREAK_SHARE: f64 = 0.25;
        const SAMPLES: usize = 24;
        let has_stayed = |entry: &&RegisteredDetection| {
            let radius = SAME_PLACE * self.star_sigma + STREAK_SHARE * length(entry.segment().reach);
            last.nearest(entry.position, radius).is_some()
        };
        let sample = self.entries.iter().step_by(self.entries.len() / SAMPLES + 1);
        2 * sample.clone().filter(has_stayed).count() > sample.len()
            && self
                .entries
                .iter()
                .filter(|entry| entry.class > STANDOUT_CLASS)
                .all(|entry| has_stayed(&entry))
    }

    /// Claims the lesser peaks beside bright detections and along streaks, which would give tracks beside theirs.
    pub fn claim_glare(&mut self) {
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

    /// Claims the detection in `slot`.
    pub fn claim(&mut self, slot: usize) {
        self.entries[slot].claimed = true;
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
    pub fn brightest_first(&self) -> impl Iterator<Item = usize> {
        descending(self.entries.iter().map(|entry| entry.detection.snr))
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

    /// Visits the detections within `radius` of `centre`, claimed or not.
    pub fn visit_all_near(&self, centre: Vector, radius: f64, mut visit: impl FnMut(RegisteredPeak)) {
        self.grid.visit(centre, radius, |slot| {
            if distance_squared(self.entries[slot].position, centre) <= radius * radius {
                visit(self.peak(slot));
            }
        });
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
        let RegisteredDetection { position, detection, listed, class, .. } = *entry;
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
            listed,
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
        let exposure = PointExposure { seconds: self.origin.exposure, stacked: None };
        TrackPoint { frame: self.origin.index, time, detection, sky: None, exposure, errors: None }
    }
}
