//! Asks of every candidate, however it was found, what explains it best: a mover, a star, a defect of the sensor,
//! or a piece of something larger.
//!
//! The evidence is its path ([`candidate`]), what its [`cutouts`] show when they are stacked along that path
//! ([`appearance`], judged in [`looks`]), and what else moves with it ([`formation`], [`streaks`]). A mover may be wide, trailed or
//! held on one pixel, so a candidate is turned down only for a clear sign of something else.

mod appearance;
mod candidate;
mod cutouts;
mod early_appearances;
mod formation;
mod looks;
mod stamp;
pub mod streaks;
#[cfg(test)]
mod tests;

use std::mem;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use self::appearance::Appearance;
pub use self::candidate::TrackCandidate;
use self::cutouts::CutoutCache;
use self::early_appearances::EarlyAppearances;
pub use self::formation::Course;
use self::formation::{Companions, RecentCourses, SEVERAL};
use self::looks::{Look, judge_moving, judge_on_sensor, judge_streak, reject_if};
use super::history::DetectionHistory;
use super::linked_detection::{LinkedDetection, are_bright};
use super::open_tracklets::OpenTracklets;
use crate::core::frame::{FrameRecord, Track, TrackMethod};
use crate::core::rejection::{RejectedCandidate, RejectionReason};

/// The vetting of one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Vetter {
    cutouts: CutoutCache,
    #[serde(skip)]
    early: EarlyAppearances,
    recent: RecentCourses,
    /// What was turned down, until it is taken.
    rejections: Vec<RejectedCandidate>,
}

impl Vetter {
    /// Takes the cutouts of a frame that has entered the linker's history.
    pub fn observe(&mut self, record: &FrameRecord) {
        self.cutouts.add(record);
    }

    /// Starts on the appearance of a lost tracklet, which is likely to be closed with just these `links`.
    pub fn start_early(&mut self, links: &[LinkedDetection]) {
        let stars = self.cutouts.stars_in(links[links.len() / 2].point.frame);
        self.early.start(links, self.cutouts.appearance(links, stars));
    }

    /// Lets go of what neither a new tracklet nor an `open` one can need.
    pub fn prune(&mut self, history: &DetectionHistory, open: &OpenTracklets) {
        self.early.forget_before(history.oldest().map_or(0, |frame| frame.serial));
        self.cutouts.prune(open);
    }

    /// Forgets the sequence, but not its rejections.
    pub fn end_sequence(&mut self) {
        *self = Self { rejections: self.take_rejections(), ..Self::default() };
    }

    /// Notes candidates that were turned down before they had a track.
    pub fn add_rejections(&mut self, rejections: Vec<RejectedCandidate>) {
        self.rejections.extend(rejections);
    }

    pub fn take_rejections(&mut self) -> Vec<RejectedCandidate> {
        mem::take(&mut self.rejections)
    }

    /// Returns the tracks of the candidates that are movers, with their cutouts. `open` lists what has yet to end.
    pub fn vet(
        &mut self,
        candidates: Vec<TrackCandidate>,
        history: &DetectionHistory,
        open: impl Iterator<Item = Course>,
    ) -> Vec<Track> {
        if candidates.is_empty() {
            return Vec::new();
        }
        let courses = Vec::from_iter(candidates.iter().map(|candidate| Course::of_track(&candidate.track)));
        let neighbours = Vec::from_iter(open.chain(self.recent.iter()).chain(courses.iter().copied()));
        let judge = |(mut candidate, course): (TrackCandidate, &Course)| {
            let verdict = self.judge(&candidate, course, history, &neighbours);
            if candidate.track.method != TrackMethod::Stack {
                self.cutouts.attach(&mut candidate.track, &candidate.links);
            }
            (candidate, verdict)
        };
        let judged: Vec<_> = candidates.into_par_iter().zip(&courses).map(judge).collect();
        for ((_, verdict), &course) in judged.iter().zip(&courses) {
            self.recent.push(course, verdict.err());
        }
        let mut tracks = Vec::new();
        for ((candidate, verdict), course) in judged.into_iter().zip(&courses) {
            // A full stop in a caption, or a faint hot pixel in aligned frames, looks like a mover.
            // The others give it away.
            let verdict = verdict.and_then(|look| {
                let too_many = if look == Look::PointLike { SEVERAL } else { 2 };
                reject_if(
                    !candidate.is_followed() && self.recent.artefacts_moving_as(course) >= too_many,
                    RejectionReason::Formation,
                )
            });
            match verdict {
                Ok(()) => tracks.push(candidate.track),
                Err(reason) => self.rejections.push(RejectedCandidate::new(&candidate.track, reason)),
            }
        }
        tracks
    }

    /// The same for the merged tracks that `stack` alone found. The others have been vetted.
    pub fn vet_stacked(&mut self, merged: Vec<Track>, open: impl Iterator<Item = Course>) -> Vec<Track> {
        let (stacked, mut tracks): (Vec<_>, Vec<_>) =
            merged.into_iter().partition(|track| track.method == TrackMethod::Stack);
        let candidates = stacked.into_iter().map(TrackCandidate::stacked).collect();
        tracks.extend(self.vet(candidates, &DetectionHistory::default(), open));
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }

    fn judge(
        &self,
        candidate: &TrackCandidate,
        course: &Course,
        history: &DetectionHistory,
        neighbours: &[Course],
    ) -> Result<Look, RejectionReason> {
        candidate.excluded.map_or(Ok(()), Err)?;
        let TrackCandidate { track, links, .. } = candidate;
        let stars = self.cutouts.stars_in(track.points[track.points.len() / 2].frame);
        let lazy = self.early.get(links).unwrap_or_else(|| self.cutouts.appearance(links, stars));
        let appearance = Option::as_ref(&lazy);
        reject_if(appearance.is_some_and(Appearance::is_hole_in_template), RejectionReason::Defect)?;
        if track.method == TrackMethod::Streak {
            appearance.iter().try_for_each(|appearance| judge_streak(candidate, appearance, &stars))?;
            return Ok(Look::PointLike);
        }
        if candidate.is_on_sensor(stars.sigma) {
            return judge_on_sensor(candidate, appearance, stars.sigma).map(|()| Look::PointLike);
        }
        let look = appearance
            .map_or(Ok(Look::PointLike), |appearance| judge_moving(candidate, appearance, &stars))?;
        let companions = Companions::of(course, neighbours, stars.is_measured);
        // The satellites of a train may be close together, or so bright that they swell, but they all move alike.
        let is_in_train = || are_bright(links) && companions.are_at_least(3);
        let reason = RejectionReason::Formation;
        if matches!(look, Look::Wide | Look::Irregular) {
            reject_if(candidate.is_among_others(history) && !is_in_train(), reason)?;
            let others = neighbours.iter().filter(|other| !companions.has(other));
            reject_if(course.comes_after_others(links, others), reason)?;
        }
        reject_if(!candidate.is_followed() && companions.fill_a_field(), reason)?;
        Ok(look)
    }
}
