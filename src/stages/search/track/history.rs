//! The detections of the latest searched frames.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::frame_detections::{ClassCounts, FrameDetections, STREAK_RADIUS};
use super::geometry::LineSegment;
use super::linked_detection::LinkedDetection;
use super::recurrences::Recurrences;
use crate::stages::common::motion::{Vector, length};

/// How many frames are kept. A new tracklet reaches back this far, and a slow one must show its motion in them.
pub const HISTORY_FRAMES: usize = 128;
/// Clutter at a place is measured over this many frames before and after.
pub const CLUTTER_FRAMES: u64 = 16;

/// The latest searched frames of a sequence, found by their serial numbers.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DetectionHistory {
    frames: VecDeque<FrameDetections>,
    oldest: u64,
    recurrences: Recurrences,
    /// The running mean of a frame's points, and streaks, in each brightness class.
    usual_counts: ClassCounts<f32>,
}

impl DetectionHistory {
    /// Adds a searched frame unless it repeats the last one's picture, and tells whether it did.
    pub fn push(&mut self, mut frame: FrameDetections, class_counts: &ClassCounts<u32>) -> bool {
        frame.serial = self.searched();
        if self.frames.back().is_some_and(|last| frame.repeats(last)) {
            return false;
        }
        if self.frames.len() == HISTORY_FRAMES {
            self.frames.pop_front();
            self.oldest += 1;
        }
        self.estimate_densities(&mut frame, class_counts);
        self.recurrences.follow(&mut frame);
        self.recurrences.forget_before(self.oldest);
        frame.rank();
        self.frames.push_back(frame);
        true
    }

    /// A detection is no measure of its own chance, so a class has its usual count, unless the frame has more others
    /// of about that brightness.
    fn estimate_densities(&mut self, frame: &mut FrameDetections, class_counts: &ClassCounts<u32>) {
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
        self.frame(link.serial).is_some_and(|frame| frame.free_peak(link.slot).is_some())
    }

    /// Claims a detection, and any other piece of an object whose whole streak has this `reach`.
    pub fn claim(&mut self, link: &LinkedDetection, reach: Vector) {
        let Some(frame) = self.frame_mut(link.serial) else { return };
        frame.claim(link.slot);
        let half_length = length(reach);
        if half_length > link.star_sigma {
            // A piece may be either end of the whole.
            let stretch = (2.0 - link.half_length / half_length).max(1.0);
            let streak = LineSegment { middle: link.position, reach: reach.map(|part| part * stretch) };
            frame.claim_along(streak, STREAK_RADIUS * frame.star_sigma, f32::INFINITY);
        }
    }
}
