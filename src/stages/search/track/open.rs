//! The proven tracks that may yet grow: admitting, extending and closing them.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::follower::KalmanFilter;
use super::history::DetectionHistory;
use super::judge::{TrackCuts, is_sensor_defect, linked, trim_end};
use super::link::LinkedDetection;
use super::search::{ChainSearch, ClutterMode};
use super::succession::PredictionIndex;
use crate::core::frame::{Detection, Track, TrackPoint};

/// Work on fewer whole tracks than this does not repay waking a thread,
pub const TRACKS_PER_TASK: usize = 8;
/// and nor do fewer single steps of tracks.
const STEPS_PER_TASK: usize = 128;

/// One of them.
#[derive(Clone, Serialize, Deserialize)]
pub struct OpenTrack {
    /// In frame order; at least two.
    pub links: Vec<LinkedDetection>,
    /// After the last of them.
    pub follower: KalmanFilter,
}

impl OpenTrack {
    /// What it would report.
    pub fn points(&self) -> impl Iterator<Item = &TrackPoint> + Clone {
        self.links.iter().map(|link| &link.point)
    }

    /// Its detection in a later frame, and its follower after that.
    fn next_step(
        &self,
        history: &DetectionHistory,
        serial: u64,
        rules: &TrackCuts,
    ) -> Option<(LinkedDetection, KalmanFilter)> {
        let search = ChainSearch { history, rules, care: ClutterMode::Full };
        let (link, mut follower) = (search.next_link(&self.follower, history.frame(serial)?)?, self.follower);
        follower.absorb(&link);
        Some((link, follower))
    }

    /// Its track, if it still holds as a whole.
    fn report(mut self, rules: &TrackCuts) -> Option<Track> {
        trim_end(&mut self.links, rules.timing);
        (rules.admit(&self.links) && !is_sensor_defect(&self.links))
            .then(|| linked(&self.links, rules.timing))
    }
}

/// All those of a sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct OpenTracks(Vec<OpenTrack>);

impl OpenTracks {
    /// In no useful order.
    pub fn iter(&self) -> impl Iterator<Item = &OpenTrack> {
        self.0.iter()
    }

    /// What they hold of the frame with this index.
    pub fn points_in(&self, frame: u64) -> Vec<Detection> {
        let point_of = |open: &OpenTrack| {
            let slot = open.links.binary_search_by_key(&frame, |link| link.point.frame).ok()?;
            Some(open.links[slot].point.detection)
        };
        self.iter().filter(|open| open.links[0].point.frame <= frame).filter_map(point_of).collect()
    }

    /// Makes each new track a track of its own, or the continuation of one that lost its object.
    pub fn admit(&mut self, new: Vec<OpenTrack>, rules: &TrackCuts) {
        let Some(time) = new.first().and_then(|open| open.links.last()).map(|link| link.time) else { return };
        let whereabouts = PredictionIndex::new(&self.0, time);
        let predecessor = |tracks: &[OpenTrack], new: &OpenTrack| whereabouts.predecessor(tracks, new, rules);
        let new = new.into_par_iter().with_min_len(TRACKS_PER_TASK);
        let new: Vec<_> = new.map(|new| (predecessor(&self.0, &new).is_some(), new)).collect();
        for (continues, mut new) in new {
            // Another of them may have continued that track by now.
            let Some(earlier) = continues.then(|| predecessor(&self.0, &new)).flatten() else {
                self.0.push(new);
                continue;
            };
            let OpenTrack { links, follower } = &mut self.0[earlier];
            links.retain(|link| link.serial < new.links[0].serial);
            links.append(&mut new.links);
            *follower = KalmanFilter::through(links, rules.timing).unwrap_or(new.follower);
        }
    }

    /// Offers them a frame's detections, those seen most lately first.
    pub fn extend(&mut self, history: &mut DetectionHistory, serial: u64, rules: &TrackCuts) {
        self.0.sort_by_key(|open| open.follower.misses_before(serial));
        let looking = self.0.partition_point(|open| open.follower.misses_before(serial) <= rules.max_gap);
        let tracks = self.0[..looking].par_iter().with_min_len(STEPS_PER_TASK);
        let steps: Vec<_> = tracks.map(|open| open.next_step(history, serial, rules)).collect();
        for (open, mut step) in self.0.iter_mut().zip(steps) {
            if step.as_ref().is_some_and(|(link, _)| !history.is_free(link)) {
                step = open.next_step(history, serial, rules);
            }
            if let Some((link, follower)) = step {
                history.claim(&link, follower.reach());
                open.links.push(link);
                open.follower = follower;
            }
        }
    }

    /// Closes those that are `done`, and returns their tracks in the order of their first frames.
    pub fn close(&mut self, rules: &TrackCuts, done: impl Fn(&OpenTrack) -> bool) -> Vec<Track> {
        let closed: Vec<OpenTrack> = self.0.extract_if(.., |open| done(open)).collect();
        let closed = closed.into_par_iter().with_min_len(TRACKS_PER_TASK);
        let mut tracks: Vec<Track> = closed.filter_map(|open| open.report(rules)).collect();
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }
}
