//! Asks of every candidate, however it was found, what explains it best: a mover, a star, a defect of the sensor,
//! or a piece of something larger.
//!
//! The evidence is its path ([`candidate`]), what its [`cutouts`] show when they are stacked along that path
//! ([`appearance`]), and what else moves with it ([`formation`]). A mover may be wide, trailed or held on one pixel,
//! so a candidate is turned down only for a clear sign of something else.

mod appearance;
mod candidate;
mod cutouts;
mod formation;
mod stamp;
#[cfg(test)]
mod tests;

use std::mem;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use self::appearance::{Appearance, ImageWidth, StarProfile};
pub use self::candidate::TrackCandidate;
use self::cutouts::CutoutCache;
pub use self::formation::Course;
use self::formation::{Companions, RecentCourses};
use super::open_tracklets::OpenTracklets;
use crate::core::frame::{FrameRecord, Track, TrackMethod};
use crate::core::rejection::{RejectedCandidate, RejectionReason};

/// What one patch of light may leave unexplained, as a share of itself. A comet or a fireball is less regular.
const MAX_MISFIT: f32 = 0.25;
const MAX_WIDE_MISFIT: f32 = 0.5;
/// What subtracting a bright star leaves can pass for a streak of up to this many star sigmas.
const GLARE_LENGTH: f64 = 25.0;

/// The vetting of one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Vetter {
    cutouts: CutoutCache,
    recent: RecentCourses,
    /// What was turned down, until it is taken.
    rejections: Vec<RejectedCandidate>,
}

impl Vetter {
    /// Takes the cutouts of a frame that has entered the linker's history.
    pub fn observe(&mut self, record: &FrameRecord) {
        self.cutouts.add(record);
    }

    /// Lets go of the cutouts that neither a new tracklet nor an `open` one can need.
    pub fn prune(&mut self, open: &OpenTracklets) {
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
    pub fn vet(&mut self, candidates: Vec<TrackCandidate>, open: impl Iterator<Item = Course>) -> Vec<Track> {
        if candidates.is_empty() {
            return Vec::new();
        }
        let courses = Vec::from_iter(candidates.iter().map(|candidate| Course::of_track(&candidate.track)));
        let neighbours = Vec::from_iter(open.chain(self.recent.iter()).chain(courses.iter().copied()));
        let judge = |(mut candidate, course): (TrackCandidate, &Course)| {
            let verdict = self.judge(&candidate, course, &neighbours);
            if verdict.is_ok() && candidate.track.method != TrackMethod::Stack {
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
            // A letter of a caption may look like a mover, but the others give it away.
            let verdict = verdict.and_then(|()| {
                reject_if(
                    self.recent.moves_with_artefacts(course) && !candidate.is_followed(),
                    RejectionReason::Formation,
                )
            });
            let track = candidate.track;
            match verdict {
                Ok(()) => tracks.push(track),
                Err(reason) => self.rejections.push(RejectedCandidate::new(&track, reason)),
            }
        }
        tracks
    }

    /// The same for the merged tracks that `stack` alone found. The others have been vetted.
    pub fn vet_stacked(&mut self, merged: Vec<Track>, open: impl Iterator<Item = Course>) -> Vec<Track> {
        let (stacked, mut tracks): (Vec<_>, Vec<_>) =
            merged.into_iter().partition(|track| track.method == TrackMethod::Stack);
        tracks.extend(self.vet(stacked.into_iter().map(TrackCandidate::stacked).collect(), open));
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }

    fn judge(
        &self,
        candidate: &TrackCandidate,
        course: &Course,
        neighbours: &[Course],
    ) -> Result<(), RejectionReason> {
        candidate.excluded.map_or(Ok(()), Err)?;
        let track = &candidate.track;
        let stars = self.cutouts.stars_during(track);
        let appearance = Appearance::of(self.cutouts.sightings(&candidate.links), &stars);
        reject_if(appearance.as_ref().is_some_and(Appearance::is_hole_in_template), RejectionReason::Defect)?;
        if track.method == TrackMethod::Streak {
            return appearance.map_or(Ok(()), |appearance| judge_streak(candidate, &appearance, &stars));
        }
        if track.method == TrackMethod::Stack {
            // Single frames show more of an object that is bright enough to be linked.
            self.recent.verdict_on(course, stars.sigma)?;
        }
        if candidate.is_on_sensor(stars.sigma) {
            return judge_on_sensor(candidate, appearance.as_ref());
        }
        let companions = Companions::of(course, neighbours, stars.is_measured);
        appearance
            .iter()
            .try_for_each(|appearance| judge_moving(candidate, appearance, &stars, &companions))?;
        reject_if(!candidate.is_followed() && companions.fill_a_field(), RejectionReason::Formation)
    }
}

fn reject_if(condition: bool, reason: RejectionReason) -> Result<(), RejectionReason> {
    if condition { Err(reason) } else { Ok(()) }
}

/// A lone streak, of which only the middle is seen.
fn judge_streak(
    candidate: &TrackCandidate,
    appearance: &Appearance,
    stars: &StarProfile,
) -> Result<(), RejectionReason> {
    reject_if(appearance.width == ImageWidth::Sharp, RejectionReason::Defect)?;
    let is_short = candidate.travel <= GLARE_LENGTH * stars.sigma;
    reject_if(is_short && appearance.is_on_star(), RejectionReason::Star)?;
    reject_if(appearance.is_step(candidate.heading()), RejectionReason::Edge)
}

/// What stays on the sensor is a defect, or a geostationary satellite or a target that the mount follows.
fn judge_on_sensor(
    candidate: &TrackCandidate,
    appearance: Option<&Appearance>,
) -> Result<(), RejectionReason> {
    let is_defect = match appearance.map_or(ImageWidth::Undecided, |appearance| appearance.width) {
        ImageWidth::Sharp => true,
        ImageWidth::Undecided => candidate.has_path_of_hot_pixel,
        ImageWidth::Starlike => false,
        // A codec's blocks are wide too, but they come and go.
        ImageWidth::Wide => !candidate.is_lasting,
    };
    let is_irregular = || appearance.is_some_and(|appearance| appearance.misfit(None) > MAX_MISFIT);
    reject_if(is_defect || is_irregular(), RejectionReason::Defect)
}

/// What moves on the sensor and among the stars. The further and faster it goes, the less regular it may look.
fn judge_moving(
    candidate: &TrackCandidate,
    appearance: &Appearance,
    stars: &StarProfile,
    companions: &Companions,
) -> Result<(), RejectionReason> {
    let (is_fast, is_far) = (candidate.is_fast(stars.sigma), candidate.is_far(stars.sigma));
    // One field of interlaced video draws a sharp streak too.
    reject_if(
        appearance.width == ImageWidth::Sharp && !(is_fast && candidate.has_streaks()),
        RejectionReason::Defect,
    )?;
    reject_if(appearance.is_on_star(), RejectionReason::Star)?;
    let is_wide_and_far = is_far && appearance.width == ImageWidth::Wide;
    let own_trail = Some(candidate.heading())
        .filter(|&along| (is_fast || is_wide_and_far) && !appearance.follows_border(along));
    let trails = Vec::from_iter(own_trail.into_iter().chain(stars.trail));
    reject_if(appearance.is_on_ridge(&trails), RejectionReason::Edge)?;
    let misfit = appearance.misfit((is_fast || is_far).then(|| candidate.heading()));
    if misfit <= if is_wide_and_far { MAX_WIDE_MISFIT } else { MAX_MISFIT } {
        return Ok(());
    }
    reject_if(companions.are_many(), RejectionReason::Formation)?;
    // An aircraft has several lights, and a fireball its fragments. A gust runs through leaves as fast.
    reject_if(!(is_fast && is_far) || appearance.is_in_scenery(), RejectionReason::Edge)
}
