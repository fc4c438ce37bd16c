//! Extends tracklets frame by frame, stitches them where cloud or a star hid their object, and closes them.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::chain::{ClutterMode, DetectionChainSearch};
use super::crossings::resolve_crossings;
use super::history::DetectionHistory;
use super::interleaving::are_interleaved;
use super::linked_detection::LinkedDetection;
use super::persistence::NoisePersistence;
use super::stitching::PredictionIndex;
use super::tracklet::{MAX_POINTS, Tracklet, TrackletCuts};

/// Work on fewer whole tracklets than this does not repay waking a thread.
const TRACKS_PER_TASK: usize = 8;
/// The same for single steps of tracklets.
const STEPS_PER_TASK: usize = 128;

/// A tracklet that has ended.
pub struct ClosedTracklet {
    pub links: Vec<LinkedDetection>,
    /// Whether noise that lasts explains it, of which more is known than when it started.
    pub is_noise: bool,
}

/// The tracklets of a sequence that may yet grow.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpenTracklets(Vec<Tracklet>);

impl OpenTracklets {
    /// In no useful order.
    pub fn iter(&self) -> impl Iterator<Item = &Tracklet> {
        self.0.iter()
    }

    /// Their links in the frame with this index.
    pub fn links_in(&self, frame: u64) -> impl Iterator<Item = &LinkedDetection> {
        self.iter().filter(move |open| open.links[0].point.frame <= frame).filter_map(move |open| {
            Some(&open.links[open.links.binary_search_by_key(&frame, |link| link.point.frame).ok()?])
        })
    }

    /// Stitches each new tracklet to one that lost its object, or else adds it.
    pub fn stitch_or_add(&mut self, new: Vec<Tracklet>, cuts: &TrackletCuts) {
        let Some(time) = new.first().and_then(|open| open.links.last()).map(|link| link.time) else { return };
        let index = PredictionIndex::new(&self.0, time);
        let predecessor = |old: &[Tracklet], new: &Tracklet| index.predecessor(old, new, cuts);
        let new = new.into_par_iter().with_min_len(TRACKS_PER_TASK);
        let new: Vec<_> = new.map(|new| (predecessor(&self.0, &new).is_some(), new)).collect();
        for (continues, new) in new {
            // Another new one may have continued that tracklet by now.
            let Some(earlier) = continues.then(|| predecessor(&self.0, &new)).flatten() else {
                self.0.push(new);
                continue;
            };
            self.0[earlier].stitch(new);
        }
    }

    /// Offers them a frame's detections, those seen most recently first.
    pub fn extend(&mut self, history: &mut DetectionHistory, serial: u64, cuts: &TrackletCuts) {
        self.0.sort_by_key(|open| open.filter.misses_before(serial));
        let looking = self.0.partition_point(|open| open.filter.misses_before(serial) <= cuts.max_gap);
        let next_step = |open: &Tracklet, history: &DetectionHistory| {
            DetectionChainSearch { history, cuts, clutter: ClutterMode::Ignore }.next_step(open, serial)
        };
        let tracklets = self.0[..looking].par_iter().with_min_len(STEPS_PER_TASK);
        let steps: Vec<_> = tracklets.map(|open| next_step(open, history)).collect();
        for (open, mut step) in self.0.iter_mut().zip(steps) {
            if let Some((link, _)) = step.as_ref().filter(|(link, _)| !history.is_free(link)) {
                open.note_loss(link);
                step = next_step(open, history);
            }
            if let Some((link, filter)) = step {
                history.claim(&link, filter.half_streak());
                open.push(link, filter);
            }
        }
        // Only now, so that an object which is already followed can cross a wake.
        self.0.iter().for_each(|open| open.claim_wake(history, serial));
    }

    /// Closes those that are `done`, and returns those that still hold, in the order of their first frames.
    /// One that shares its object with an open tracklet stays until that ends too.
    pub fn close(
        &mut self,
        history: &DetectionHistory,
        cuts: &TrackletCuts,
        done: impl Fn(&Tracklet) -> bool,
    ) -> Vec<ClosedTracklet> {
        resolve_crossings(&mut self.0, &done);
        let closed: Vec<Tracklet> = self.0.extract_if(.., |open| done(open)).collect();
        let closed = closed.into_par_iter().with_min_len(TRACKS_PER_TASK);
        let mut closed = self.join_interleaved(closed.filter_map(|open| open.trimmed(cuts)).collect(), cuts);
        closed.sort_by_key(|tracklet| tracklet.links[0].serial);
        let persistence = NoisePersistence::default();
        let judge = |Tracklet { links, threshold, .. }| ClosedTracklet {
            is_noise: persistence.explains(history, &links, threshold, cuts.timing),
            links,
        };
        closed.into_iter().map(judge).collect()
    }

    /// Joins the `ended` that are of one object, and returns those that need not wait for an open one.
    fn join_interleaved(&mut self, mut ended: Vec<Tracklet>, cuts: &TrackletCuts) -> Vec<Tracklet> {
        let mut remaining = Vec::new();
        while let Some(tracklet) = ended.pop() {
            let is_same =
                |other: &Tracklet| are_interleaved(&tracklet.links, &other.links, cuts.timing.interval);
            match ended.iter_mut().chain(&mut remaining).find(|other| is_same(other)) {
                Some(other) => other.join(tracklet),
                None if tracklet.links.len() < MAX_POINTS && self.iter().any(is_same) => {
                    self.0.push(tracklet)
                }
                None => remaining.push(tracklet),
            }
        }
        remaining.reverse();
        remaining
    }
}
