//! The samples of the frames that tracks may still hold.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::facts::FrameFacts;
use super::keyframes::{Keyframe, thin_out};
use super::profile::LightProfile;
use super::sampler::FrameSample;
use super::stamp::RawStamp;
use super::stars::StarStamps;
use crate::core::cutout::CutoutPair;
use crate::core::frame::{Detection, FrameRecord};

/// What is kept of the pixels around one frame's detections.
#[derive(Serialize, Deserialize)]
pub struct DetectionPixels {
    pub index: u64,
    /// Roughly by their rows, each with its cutouts.
    #[serde(with = "crate::core::packed")]
    detections: Vec<Detection>,
    #[serde(with = "crate::core::packed")]
    cutouts: Arc<[CutoutPair]>,
    stamps: Vec<(Detection, RawStamp)>,
}

impl DetectionPixels {
    pub fn new(record: &FrameRecord, stamps: Vec<(Detection, RawStamp)>) -> Self {
        let mut cutouts = record.cutouts.clone().unwrap_or_default();
        let mut detections = record.detections.clone().unwrap_or_default();
        detections.truncate(cutouts.len());
        // A flooded frame has cutouts of only a few. Those of any other are shared with its record.
        if 2 * cutouts.iter().filter(|pair| pair.is_blank()).count() > cutouts.len() {
            let taken = detections.iter().zip(cutouts.iter()).filter(|(_, pair)| !pair.is_blank());
            let (kept, pairs): (_, Vec<CutoutPair>) = taken.unzip();
            (detections, cutouts) = (kept, pairs.into());
        }
        Self { index: record.origin.index, detections, cutouts, stamps }
    }

    pub fn stamp(&self, detection: &Detection) -> Option<&RawStamp> {
        self.stamps.iter().find(|(own, _)| own == detection).map(|(_, stamp)| stamp)
    }

    /// Those of a point. A larger object does not fit into its own.
    pub fn cutouts(&self, detection: &Detection) -> Option<&CutoutPair> {
        let near = self.detections.partition_point(|other| other.y < detection.y);
        let outward = (0..=self.detections.len()).flat_map(|step| [near + step, near.wrapping_sub(step + 1)]);
        let slot = outward.into_iter().find(|&slot| self.detections.get(slot) == Some(detection))?;
        let is_point = detection.size == 0.0 && detection.reach == [0.0; 2];
        Some(&self.cutouts[slot]).filter(|pair| is_point && !pair.is_blank())
    }

    /// The streak that has an end here.
    pub fn streak_to(&self, end: &Detection) -> Option<Detection> {
        let has_end = |streak: &Detection| streak.ends().is_some_and(|ends| ends.contains(&[end.x, end.y]));
        self.stamps.iter().map(|(streak, _)| *streak).find(has_end)
    }
}

/// All lists are in frame order. A clone shares the pixels.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SampledFrames {
    pub facts: VecDeque<FrameFacts>,
    pub pixels: VecDeque<Arc<DetectionPixels>>,
    pub keyframes: Vec<Keyframe>,
    stars: VecDeque<Arc<StarStamps>>,
}

impl SampledFrames {
    pub fn add(&mut self, sample: Option<FrameSample>) {
        let Some(FrameSample { facts, pixels, stars, keyframe }) = sample else { return };
        self.facts.push_back(facts);
        self.pixels.push_back(pixels.into());
        self.stars.extend(stars.map(Arc::new));
        self.keyframes.extend(keyframe);
        thin_out(&mut self.keyframes);
    }

    /// Drops what only the frames before `horizon` need, but for their pixels.
    pub fn drop_before(&mut self, horizon: u64) {
        self.facts.drain(..self.facts.partition_point(|facts| facts.index < horizon));
        let passed = self.stars.partition_point(|stars| stars.facts.index <= horizon);
        self.stars.drain(..passed.saturating_sub(1));
    }

    /// The place of a frame in `facts`.
    pub fn slot_of(&self, frame: u64) -> Option<usize> {
        // Most sequences have no frame that was not searched.
        let usual = frame.checked_sub(self.facts.front()?.index)? as usize;
        let is_there = self.facts.get(usual).is_some_and(|facts| facts.index == frame);
        is_there
            .then_some(usual)
            .or_else(|| self.facts.binary_search_by_key(&frame, |facts| facts.index).ok())
    }

    pub fn facts_of(&self, frame: u64) -> Option<&FrameFacts> {
        self.facts.get(self.slot_of(frame)?)
    }

    pub fn pixels_of(&self, frame: u64) -> Option<&DetectionPixels> {
        Some(&self.pixels[self.pixels.binary_search_by_key(&frame, |pixels| pixels.index).ok()?])
    }

    /// That of the stars which were cut out nearest to a frame.
    pub fn profile_at(&self, frame: &FrameFacts) -> &LightProfile {
        let nearest = self.stars.iter().min_by_key(|stars| stars.facts.index.abs_diff(frame.index));
        nearest.map_or(&LightProfile::GAUSSIAN, |stars| stars.profile())
    }
}
