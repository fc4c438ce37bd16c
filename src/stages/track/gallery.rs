//! Keeps the cut-outs of detections for as long as a track may claim them.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::history::FRAMES;
use crate::cutout::Cutout;
use crate::frame::{Detection, Point, Record, Track};

/// Of a crowded frame, only the most significant detections keep theirs.
const MOST_PER_FRAME: usize = 1024;

/// The cut-outs of one frame.
#[derive(Clone, Serialize, Deserialize)]
struct Sheet {
    frame: u64,
    #[serde(with = "crate::packed")]
    detections: Vec<Detection>,
    #[serde(with = "crate::packed")]
    cutouts: Vec<Cutout>,
}

impl Sheet {
    fn new(frame: u64, pairs: impl Iterator<Item = (Detection, Cutout)>) -> Self {
        let (detections, cutouts) = pairs.unzip();
        Self { frame, detections, cutouts }
    }

    fn pairs(&self) -> impl Iterator<Item = (Detection, Cutout)> {
        self.detections.iter().copied().zip(self.cutouts.iter().copied())
    }

    /// A lone streak is reported as its two ends, which share the cut-out of its middle.
    fn find(&self, point: &Detection) -> Option<Cutout> {
        let place = [point.x, point.y];
        let is_it = |seen: &Detection| seen == point || seen.ends().is_some_and(|ends| ends.contains(&place));
        self.detections.iter().position(is_it).map(|slot| self.cutouts[slot])
    }
}

/// Every cut-out of the frames that the linker remembers, and older ones of the open tracks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Gallery {
    sheets: VecDeque<Sheet>,
}

impl Gallery {
    /// Adds a frame's cut-outs, if it has any.
    pub fn add(&mut self, record: &Record) {
        let (Some(detections), Some(cutouts)) = (&record.detections, &record.cutouts) else { return };
        let mut slots: Vec<usize> = (0..detections.len().min(cutouts.len())).collect();
        if slots.len() > MOST_PER_FRAME {
            slots.sort_by(|&a, &b| detections[b].snr.total_cmp(&detections[a].snr));
            slots.truncate(MOST_PER_FRAME);
        }
        let pairs = slots.into_iter().map(|slot| (detections[slot], cutouts[slot]));
        self.sheets.push_back(Sheet::new(record.origin.index, pairs));
    }

    /// Gives a closed track its cut-outs.
    pub fn illustrate(&self, track: &mut Track) {
        if self.sheets.is_empty() {
            return;
        }
        let cutout = |point: &Point| {
            let slot = self.sheets.binary_search_by_key(&point.frame, |sheet| sheet.frame).ok()?;
            self.sheets[slot].find(&point.detection)
        };
        track.cutouts = track.points.iter().map(|point| cutout(point).unwrap_or(Cutout::BLANK)).collect();
    }

    /// Thins out the frame that the linker has just forgotten. `wanted` lists a frame's points on open tracks.
    pub fn forget(&mut self, wanted: impl Fn(u64) -> Vec<Detection>) {
        let Some(slot) = self.sheets.len().checked_sub(FRAMES + 1) else { return };
        let (sheet, points) = (&self.sheets[slot], wanted(self.sheets[slot].frame));
        self.sheets[slot] = Sheet::new(sheet.frame, sheet.pairs().filter(|(seen, _)| points.contains(seen)));
        while self.sheets.len() > FRAMES && wanted(self.sheets[0].frame).is_empty() {
            self.sheets.pop_front();
        }
    }
}
