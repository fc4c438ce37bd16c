//! Keeps the cut-outs of detections for as long as a track may claim them.

use std::collections::VecDeque;
use std::sync::OnceLock;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::history::FRAMES;
use super::open::TRACKS_PER_TASK;
use crate::core::cutout::Cutout;
use crate::core::frame::{Detection, FrameRecord, Track, TrackPoint};

/// Of a crowded frame, only the most significant detections keep theirs.
const MOST_PER_FRAME: usize = 1024;

/// The cut-outs of one frame.
#[derive(Clone, Serialize, Deserialize)]
struct FrameCutouts {
    frame: u64,
    #[serde(with = "crate::core::packed")]
    detections: Vec<Detection>,
    #[serde(with = "crate::core::packed")]
    cutouts: Vec<Cutout>,
    /// Each detection's middle and ends, with its slot, in order.
    #[serde(skip)]
    places: OnceLock<Vec<([u32; 2], usize)>>,
}

impl FrameCutouts {
    /// Of those in `slots`.
    fn new(frame: u64, detections: &[Detection], cutouts: &[Cutout], slots: &[usize]) -> Self {
        Self {
            frame,
            detections: slots.iter().map(|&slot| detections[slot]).collect(),
            cutouts: slots.iter().map(|&slot| cutouts[slot]).collect(),
            places: OnceLock::new(),
        }
    }

    /// A lone streak is reported as its two ends, which share the cut-out of its middle.
    fn slot_of(&self, point: &Detection) -> Option<usize> {
        let places = self.places.get_or_init(|| {
            let mut places = Vec::with_capacity(self.detections.len());
            for (slot, seen) in self.detections.iter().enumerate() {
                places.push((key([seen.x, seen.y]), slot));
                places.extend(seen.ends().into_iter().flatten().map(|end| (key(end), slot)));
            }
            places.sort_unstable();
            places
        });
        let found = places.binary_search_by_key(&key([point.x, point.y]), |&(place, _)| place).ok()?;
        Some(places[found].1)
    }
}

/// Row first, which is nearly the order that detections come in.
fn key([x, y]: [f32; 2]) -> [u32; 2] {
    [y.to_bits(), x.to_bits()]
}

/// Every cut-out of the frames that the linker remembers, and older ones of the open tracks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CutoutCache {
    sheets: VecDeque<FrameCutouts>,
}

impl CutoutCache {
    /// Adds a frame's cut-outs, if it has any.
    pub fn add(&mut self, record: &FrameRecord) {
        let (Some(detections), Some(cutouts)) = (&record.detections, &record.cutouts) else { return };
        let mut slots: Vec<usize> = (0..detections.len().min(cutouts.len())).collect();
        if slots.len() > MOST_PER_FRAME {
            let brighter =
                |a: &usize, b: &usize| detections[*b].snr.total_cmp(&detections[*a].snr).then(a.cmp(b));
            slots.select_nth_unstable_by(MOST_PER_FRAME, brighter);
            slots.truncate(MOST_PER_FRAME);
        }
        self.sheets.push_back(FrameCutouts::new(record.origin.index, detections, cutouts, &slots));
    }

    /// Gives closed tracks their cut-outs.
    pub fn illustrate(&self, tracks: &mut [Track]) {
        if self.sheets.is_empty() {
            return;
        }
        let cutout = |point: &TrackPoint| {
            let slot = self.sheets.binary_search_by_key(&point.frame, |sheet| sheet.frame).ok()?;
            let sheet = &self.sheets[slot];
            Some(sheet.cutouts[sheet.slot_of(&point.detection)?])
        };
        tracks.par_iter_mut().with_min_len(TRACKS_PER_TASK).for_each(|track| {
            track.cutouts = track.points.iter().map(|point| cutout(point).unwrap_or(Cutout::BLANK)).collect();
        });
    }

    /// Thins out the frame that the linker has just forgotten. `wanted` lists a frame's points on open tracks.
    pub fn forget(&mut self, wanted: impl Fn(u64) -> Vec<Detection>) {
        let Some(slot) = self.sheets.len().checked_sub(FRAMES + 1) else { return };
        let sheet = &self.sheets[slot];
        let kept: Vec<usize> = wanted(sheet.frame).iter().filter_map(|point| sheet.slot_of(point)).collect();
        self.sheets[slot] = FrameCutouts::new(sheet.frame, &sheet.detections, &sheet.cutouts, &kept);
        while self.sheets.len() > FRAMES && wanted(self.sheets[0].frame).is_empty() {
            self.sheets.pop_front();
        }
    }
}
