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
use self::formation::{Companions, RecentCourses, SEVERAL};
use super::open_tracklets::OpenTracklets;
use crate::core::frame::{FrameRecord, Track, TrackMethod};
use crate::core::rejection::{RejectedCandidate, RejectionReason};

/// What one patch of light may leave unexplained, as a share of itself. A comet or a fireball is less regular.
const MAX_MISFIT: f32 = 0.25;
const MAX_WIDE_MISFIT: f32 = 0.5;
/// What subtracting a bright star leaves can pass for a streak of up to this many star sigmas.
const GLARE_LENGTH: f64 = 25.0;

/// What a candidate that is not turned down looks like.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    /// One patch of light, as wide as a star. So does whatever has no cutouts.
    Star,
    /// One patch that is too faint, or among stars too sharp, to be told from a defect.
    Undecided,
    /// One wide patch.
    Wide,
    /// More than one patch of light.
    Irregular,
}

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
            // A full stop in a caption, or a faint hot pixel in aligned frames, looks like a mover. The others give it away.
            let verdict = verdict.and_then(|look| {
                let too_many = if look == Look::Undecided { 2 } else { SEVERAL };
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
        tracks.extend(self.vet(stacked.into_iter().map(TrackCandidate::stacked).collect(), open));
        tracks.sort_by_key(|track| track.points[0].frame);
        tracks
    }

    fn judge(
        &self,
        candidate: &TrackCandidate,
        course: &Course,
        neighbours: &[Course],
    ) -> Result<Look, RejectionReason> {
        candidate.excluded.map_or(Ok(()), Err)?;
        let track = &candidate.track;
        let stars = self.cutouts.stars_during(track);
        let appearance = Appearance::of(self.cutouts.sightings(&candidate.links), &stars);
        reject_if(appearance.as_ref().is_some_and(Appearance::is_hole_in_template), RejectionReason::Defect)?;
        if track.method == TrackMethod::Streak {
            appearance.iter().try_for_each(|appearance| judge_streak(candidate, appearance, &stars))?;
            return Ok(Look::Star);
        }
        if track.method == TrackMethod::Stack {
            // Single frames show more of an object that is bright enough to be linked.
            self.recent.verdict_on(course, stars.sigma)?;
        }
        if candidate.is_on_sensor(stars.sigma) {
            return judge_on_sensor(candidate, appearance.as_ref()).map(|()| Look::Star);
        }
        let look =
            appearance.map_or(Ok(Look::Star), |appearance| judge_moving(candidate, &appearance, &stars))?;
        let companions = Companions::of(course, neighbours, stars.is_measured);
        let is_part = match look {
            Look::Star | Look::Undecided => false,
            // The bright satellites of a train are wide, and follow each other.
            Look::Wide => course
                .follows_others(&candidate.links, neighbours.iter().filter(|other| !companions.has(other))),
            Look::Irregular => {
                companions.are_at_least(3) && !candidate.is_in_flight(stars.sigma)
                    || course.follows_others(&candidate.links, neighbours.iter())
            }
        };
        reject_if(
            is_part || !candidate.is_followed() && companions.fill_a_field(),
            RejectionReason::Formation,
        )?;
        Ok(look)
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
    reject_if(appearance.follows_step(candidate.heading()), RejectionReason::Edge)?;
    // `detect` goes by the local noise, which it can't measure where that is clipped.
    let expected = candidate.track.snr * (f64::from(appearance.side) / candidate.travel).min(1.0).sqrt();
    reject_if(f64::from(appearance.significance) < 0.5 * expected - 2.0, RejectionReason::Noise)?;
    reject_if(appearance.width == ImageWidth::Sharp, RejectionReason::Defect)?;
    let is_short = candidate.travel <= GLARE_LENGTH * stars.sigma;
    reject_if(is_short && appearance.is_on_star(), RejectionReason::Star)?;
    Ok(())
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
) -> Result<Look, RejectionReason> {
    let (is_fast, is_far) = (candidate.is_fast(stars.sigma), candidate.is_far(stars.sigma));
    let (is_wide, heading) = (appearance.width == ImageWidth::Wide, candidate.heading());
    // One field of interlaced video draws a sharp streak too.
    reject_if(
        appearance.width == ImageWidth::Sharp && !(is_fast && candidate.has_streaks()),
        RejectionReason::Defect,
    )?;
    reject_if(appearance.is_on_star(), RejectionReason::Star)?;
    let has_trail = (is_fast || is_wide && is_far) && !appearance.follows_step(heading);
    let trails = Vec::from_iter(has_trail.then_some(heading).into_iter().chain(stars.trail));
    reject_if(appearance.is_on_ridge(&trails), RejectionReason::Edge)?;
    reject_if(is_wide && !is_fast && candidate.is_erratic(), RejectionReason::Edge)?;
    if appearance.misfit(is_fast.then_some(heading)) <= MAX_MISFIT {
        return Ok(match appearance.width {
            ImageWidth::Wide => Look::Wide,
            ImageWidth::Undecided => Look::Undecided,
            ImageWidth::Sharp | ImageWidth::Starlike => Look::Star,
        });
    }
    // The stars fade from the stacked frames only of what has crossed its own stamp.
    let misfit = if is_fast || candidate.travel < appearance.side.into() {
        appearance.misfit(Some(heading))
    } else {
        appearance.misfit_in_frames(Some(heading))
    };
    let has_tail = misfit <= if is_wide { MAX_WIDE_MISFIT } else { MAX_MISFIT };
    // An aircraft has several lights, and a fireball its fragments.
    reject_if(!(is_far && (has_tail || is_fast)), RejectionReason::Edge)?;
    Ok(Look::Irregular)
}
