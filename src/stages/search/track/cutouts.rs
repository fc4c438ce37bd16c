//! Keeps the cutouts of detections for as long as a tracklet may claim them.

use std::collections::VecDeque;
use std::sync::OnceLock;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::history::HISTORY_FRAMES;
use super::open_tracklets::TRACKS_PER_TASK;
use crate::core::cutout::{Cutout, CutoutPair};
use crate::core::frame::{Detection, FrameRecord, Track, TrackPoint};

/// Of a crowded frame, only the most significant detections keep theirs.
const MAX_PER_FRAME: usize = 1024;

/// The cutouts of one frame.
#[derive(Clone, Serialize, Deserialize)]
struct FrameCutouts {
    /// The frame's index.
    frame: u64,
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
    fn new(frame: u64, detections: &[Detection], cutouts: &[CutoutPair], slots: &[usize]) -> Self {
        Self {
            frame,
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
    #[serde(rename = "sheets")]
    frames: VecDeque<FrameCutouts>,
}

impl CutoutCache {
    /// Adds a frame's cutouts, if it has any.
    pub fn add(&mut self, record: &FrameRecord) {
        let (Some(detections), Some(cutouts)) = (&record.detections, &record.cutouts) else { return };
        let mut slots: Vec<usize> = (0..detections.len().min(cutouts.len())).collect();
        slots.retain(|&slot| !cutouts[slot].is_blank());
        if slots.len() > MAX_PER_FRAME {
            let brighter =
                |a: &usize, b: &usize| detections[*b].snr.total_cmp(&detections[*a].snr).then(a.cmp(b));
            slots.select_nth_unstable_by(MAX_PER_FRAME, brighter);
            slots.truncate(MAX_PER_FRAME);
        }
        self.frames.push_back(FrameCutouts::new(record.origin.index, detections, cutouts, &slots));
    }

    /// Gives closed tracks their cutouts.
    pub fn attach(&self, tracks: &mut [Track]) {
        if self.frames.is_empty() {
            return;
        }
        let cutout = |point: &TrackPoint| {
            let slot = self.frames.binary_search_by_key(&point.frame, |cached| cached.frame).ok()?;
            let cached = &self.frames[slot];
            Some(cached.cutouts[cached.slot_of(&point.detection)?].cutout())
        };
        tracks.par_iter_mut().with_min_len(TRACKS_PER_TASK).for_each(|track| {
            track.cutouts = track.points.iter().map(|point| cutout(point).unwrap_or(Cutout::BLANK)).collect();
        });
    }

    /// Prunes the frame that has just left the history. `wanted` lists a frame's detections on open tracklets.
    pub fn prune(&mut self, wanted: impl Fn(u64) -> Vec<Detection>) {
        let Some(slot) = self.frames.len().checked_sub(HISTORY_FRAMES + 1) else { return };
        let old = &self.frames[slot];
        let kept: Vec<usize> = wanted(old.frame).iter().filter_map(|point| old.slot_of(point)).collect();
        self.frames[slot] = FrameCutouts::new(old.frame, &old.detections, &old.cutouts, &kept);
        while self.frames.len() > HISTORY_FRAMES && wanted(self.frames[0].frame).is_empty() {
            self.frames.pop_front();
        }
    }
}
