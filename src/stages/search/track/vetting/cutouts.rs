//! Keeps the cutouts of detections for as long as a tracklet may claim them.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

use super::super::history::HISTORY_FRAMES;
use super::super::linked_detection::LinkedDetection;
use super::super::open_tracklets::OpenTracklets;
use super::appearance::{Appearance, CandidateView, StarProfile};
use super::early_appearances::LazyAppearance;
use crate::core::cutout::{Cutout, CutoutPair};
use crate::core::frame::{Detection, FrameRecord, Track};
use crate::core::statistics::{descending, evenly_spaced};

/// Of a crowded frame, only the most significant detections keep theirs.
const MAX_PER_FRAME: usize = 1024;
/// A candidate is judged on at most this many of its points.
const MAX_VIEWS: usize = 16;

/// The cutouts of one frame.
#[derive(Clone, Serialize, Deserialize)]
struct FrameCutouts {
    /// The frame's index.
    frame: u64,
    stars: StarProfile,
    /// Where the frame's record lists the detections that have one, in order.
    #[serde(with = "crate::core::packed")]
    listed: Vec<u32>,
    #[serde(with = "crate::core::packed")]
    cutouts: Arc<[CutoutPair]>,
}

impl FrameCutouts {
    fn get(&self, listed: u32) -> Option<&CutoutPair> {
        Some(&self.cutouts[self.listed.binary_search(&listed).ok()?]).filter(|pair| !pair.is_blank())
    }

    fn keep_only(&mut self, mut wanted: Vec<u32>) {
        wanted.sort_unstable();
        let (listed, pairs): (_, Vec<_>) =
            wanted.into_iter().filter_map(|at| Some((at, self.get(at)?))).unzip();
        (self.cutouts, self.listed) = (pairs.into_iter().copied().collect(), listed);
    }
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
        let cutouts = record.cutouts.clone().unwrap_or_default();
        self.bin = record.layout.map_or(1, |layout| layout.bin) as f32;
        let stars = StarProfile::new(&record.conditions.unwrap_or_default(), self.bin);
        let listed = (0..detections.len().min(cutouts.len()) as u32).collect();
        let mut frame = FrameCutouts { frame: record.origin.index, stars, listed, cutouts };
        if frame.listed.len() > MAX_PER_FRAME {
            let snr =
                |(found, pair): (&Detection, &CutoutPair)| if pair.is_blank() { 0.0 } else { found.snr };
            let taken = descending(detections.iter().zip(frame.cutouts.iter()).map(snr)).take(MAX_PER_FRAME);
            frame.keep_only(taken.map(|listed| listed as u32).collect());
        }
        self.frames.push_back(frame);
    }

    fn find(&self, link: &LinkedDetection) -> Option<&CutoutPair> {
        let slot = self.frames.binary_search_by_key(&link.point.frame, |cached| cached.frame).ok()?;
        self.frames[slot].get(link.listed)
    }

    /// Gives a track the cutouts of its `links`. The two ends of a lone streak share that of its middle.
    pub fn attach(&self, track: &mut Track, links: &[LinkedDetection]) {
        let cutout = |link| self.find(link).map_or(Cutout::BLANK, CutoutPair::cutout);
        track.cutouts = links.iter().cycle().take(track.points.len()).map(cutout).collect();
    }

    /// That of a candidate among these `stars`, in views from its first link to its last.
    pub fn appearance(&self, links: &[LinkedDetection], stars: StarProfile) -> LazyAppearance {
        let found =
            Vec::from_iter(links.iter().filter_map(|link| Some((self.find(link)?, &link.point.detection))));
        let chosen = Vec::from_iter(evenly_spaced(&found, MAX_VIEWS).map(|&(pair, seen)| (*pair, *seen)));
        let bin = self.bin;
        Arc::new(LazyLock::new(Box::new(move || {
            Appearance::of(
                chosen.iter().map(|(pair, seen)| CandidateView::new(pair, seen, bin)).collect(),
                &stars,
            )
        })))
    }

    /// The stars of the frame with this index, or of the nearest that is kept.
    pub fn stars_in(&self, frame: u64) -> StarProfile {
        let later = self.frames.partition_point(|cached| cached.frame < frame);
        self.frames.get(later).or(self.frames.back()).map(|cached| cached.stars).unwrap_or_default()
    }

    /// Lets go of what no `open` tracklet holds in the frame that has just left the history.
    pub fn prune(&mut self, open: &OpenTracklets) {
        let Some(slot) = self.frames.len().checked_sub(HISTORY_FRAMES + 1) else { return };
        let old = &mut self.frames[slot];
        old.keep_only(open.links_in(old.frame).map(|link| link.listed).collect());
        while self.frames.len() > HISTORY_FRAMES && open.links_in(self.frames[0].frame).next().is_none() {
            self.frames.pop_front();
        }
    }
}
