//! Keeps the cutouts of detections for as long as a tracklet may claim them.

use std::collections::VecDeque;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::super::history::HISTORY_FRAMES;
use super::appearance::{Sighting, StarProfile};
use crate::core::cutout::{Cutout, CutoutPair};
use crate::core::frame::{Detection, FrameRecord, Track, TrackMethod, TrackPoint};
use crate::core::statistics::evenly_spaced;

/// Of a crowded frame, only the most significant detections keep theirs.
const MAX_PER_FRAME: usize = 1024;
/// A candidate is judged on at most this many of its points.
const MAX_SIGHTINGS: usize = 16;

/// The cutouts of one frame.
#[derive(Clone, Serialize, Deserialize)]
struct FrameCutouts {
    /// The frame's index.
    frame: u64,
    stars: StarProfile,
    #[serde(with = "crate::core::packed")]
    detections: Vec<Detection>,
    #[serde(with = "crate::core::packed")]
    cutouts: Vec<CutoutPair>,
    /// Each detection's middle and ends, with its slot, in order.
    #[serde(skip)]
    positions: OnceLock<Vec<([u32; 2], usize)>>,
}

impl FrameCutouts {
    /// Keeps the detections in `slots`.
    fn new(
        frame: u64,
        stars: StarProfile,
        detections: &[Detection],
        cutouts: &[CutoutPair],
        slots: &[usize],
    ) -> Self {
        Self {
            frame,
            stars,
            detections: slots.iter().map(|&slot| detections[slot]).collect(),
            cutouts: slots.iter().map(|&slot| cutouts[slot]).collect(),
            positions: OnceLock::new(),
        }
    }

    /// A lone streak is reported as its two ends, which share the cutout of its middle.
    fn slot_of(&self, point: &Detection) -> Option<usize> {
        let positions = self.positions.get_or_init(|| {
            let mut positions = Vec::with_capacity(self.detections.len());
            for (slot, seen) in self.detections.iter().enumerate() {
                positions.push((key([seen.x, seen.y]), slot));
                positions.extend(seen.ends().into_iter().flatten().map(|end| (key(end), slot)));
            }
            positions.sort_unstable();
            positions
        });
        let found = positions.binary_search_by_key(&key([point.x, point.y]), |entry| entry.0).ok()?;
        Some(positions[found].1)
    }
}

/// Row first, which is nearly the order that detections come in.
fn key([x, y]: [f32; 2]) -> [u32; 2] {
    [y.to_bits(), x.to_bits()]
}

/// Every cutout of the frames in the linker's history, and the older ones of open tracklets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CutoutCache {
    frames: VecDeque<FrameCutouts>,
    /// The input's pixels per working pixel.
    bin: f32,
}

impl CutoutCache {
    /// Adds a searched frame.
    pub fn add(&mut self, record: &FrameRecord) {
        let Some(detections) = &record.detections else { return };
        let cutouts = record.cutouts.as_deref().unwrap_or_default();
        self.bin = record.layout.map_or(1, |layout| layout.bin) as f32;
        let mut slots: Vec<usize> = (0..detections.len().min(cutouts.len())).collect();
        slots.retain(|&slot| !cutouts[slot].is_blank());
        if slots.len() > MAX_PER_FRAME {
            let brighter =
                |a: &usize, b: &usize| detections[*b].snr.total_cmp(&detections[*a].snr).then(a.cmp(b));
            slots.select_nth_unstable_by(MAX_PER_FRAME, brighter);
            slots.truncate(MAX_PER_FRAME);
        }
        let stars = StarProfile::new(&record.conditions.unwrap_or_default(), self.bin);
        self.frames.push_back(FrameCutouts::new(record.origin.index, stars, detections, cutouts, &slots));
    }

    /// The detection that gave a point, and its cutouts.
    fn find(&self, point: &TrackPoint) -> Option<(&Detection, &CutoutPair)> {
        let cached =
            &self.frames[self.frames.binary_search_by_key(&point.frame, |cached| cached.frame).ok()?];
        cached.slot_of(&point.detection).map(|slot| (&cached.detections[slot], &cached.cutouts[slot]))
    }

    /// Gives a linked track or a lone streak its cutouts.
    pub fn attach(&self, track: &mut Track) {
        let cutout = |point| self.find(point).map_or(Cutout::BLANK, |(_, pair)| pair.cutout());
        track.cutouts = track.points.iter().map(cutout).collect();
    }

    /// Views of a track from its start to its end. `stack` has tested the shape of its own, on deeper coadds.
    pub fn sightings(&self, track: &Track) -> Vec<Sighting> {
        if track.method == TrackMethod::Stack {
            return Vec::new();
        }
        let mut found = Vec::from_iter(track.points.iter().filter_map(|point| self.find(point)));
        found.dedup_by(|a, b| std::ptr::eq(a.0, b.0));
        evenly_spaced(&found, MAX_SIGHTINGS)
            .map(|(seen, pair)| Sighting::single(pair, seen, self.bin))
            .collect()
    }

    /// The stars half-way through a track, or as near to that as is kept.
    pub fn stars_during(&self, track: &Track) -> StarProfile {
        let middle = track.points[track.points.len() / 2].frame;
        let later = self.frames.partition_point(|cached| cached.frame < middle);
        self.frames.get(later).or(self.frames.back()).map(|cached| cached.stars).unwrap_or_default()
    }

    /// Prunes the frame that has just left the history. `wanted` lists a frame's detections on open tracklets.
    pub fn prune(&mut self, wanted: impl Fn(u64) -> Vec<Detection>) {
        let Some(slot) = self.frames.len().checked_sub(HISTORY_FRAMES + 1) else { return };
        let old = &self.frames[slot];
        let kept: Vec<usize> = wanted(old.frame).iter().filter_map(|point| old.slot_of(point)).collect();
        self.frames[slot] = FrameCutouts::new(old.frame, old.stars, &old.detections, &old.cutouts, &kept);
        while self.frames.len() > HISTORY_FRAMES && wanted(self.frames[0].frame).is_empty() {
            self.frames.pop_front();
        }
    }
}
