//! Judges a candidate by its appearance and its path, whatever else there is around it.

use super::super::linked_detection::are_bright;
use super::appearance::{Appearance, ImageWidth, MAX_MISFIT, StarProfile};
use super::candidate::TrackCandidate;
use crate::core::rejection::RejectionReason;

/// A comet or a fireball is less regular than [`MAX_MISFIT`] allows.
const MAX_WIDE_MISFIT: f32 = 0.5;
/// A narrow track needs this significance. A hot pixel that was resampled passes `detect` only now and then.
const MIN_NARROW_SNR: f64 = 20.0;
/// Nothing bright slides quickly along an edge or a ridge for more than this many star sigmas.
const LONGEST_EDGE: f64 = 200.0;
/// What subtracting a bright star leaves can pass for a streak of up to this many star sigmas.
const GLARE_LENGTH: f64 = 25.0;

/// What a candidate that is not turned down looks like.
#[derive(Clone, Copy, PartialEq)]
pub enum Look {
    /// One patch of light, as wide as a star. A streak, and whatever has no cutouts, counts as that.
    PointLike,
    /// One patch that is too faint, or among stars too sharp, to be told from a defect.
    Undecided,
    /// One wide patch.
    Wide,
    /// More than one patch of light.
    Irregular,
}

pub fn reject_if(condition: bool, reason: RejectionReason) -> Result<(), RejectionReason> {
    if condition { Err(reason) } else { Ok(()) }
}

/// A lone streak, of which only the middle is seen.
pub fn judge_streak(
    candidate: &TrackCandidate,
    appearance: &Appearance,
    stars: &StarProfile,
) -> Result<(), RejectionReason> {
    // Only a bright trail swells. A faint, wide one is a patch of sky or a star's halo.
    let is_extended = candidate.track.points[0].detection.size > 0.0;
    reject_if(is_extended && !are_bright(&candidate.links), RejectionReason::Edge)?;
    let is_starlike = appearance.width == ImageWidth::Starlike;
    reject_if(!is_starlike && appearance.runs_along_step(candidate.heading()), RejectionReason::Edge)?;
    reject_if(appearance.width == ImageWidth::Sharp, RejectionReason::Defect)?;
    let is_short = candidate.travel <= GLARE_LENGTH * stars.sigma;
    reject_if(
        is_short && appearance.runs_over_stars(candidate.heading(), candidate.travel),
        RejectionReason::Star,
    )
}

/// What stays on the sensor is a defect, or a geostationary satellite or a target that the mount follows.
pub fn judge_on_sensor(
    candidate: &TrackCandidate,
    appearance: Option<&Appearance>,
    star_sigma: f64,
) -> Result<(), RejectionReason> {
    let is_defect = match appearance.map_or(ImageWidth::Undecided, |appearance| appearance.width) {
        ImageWidth::Sharp => true,
        ImageWidth::Narrow | ImageWidth::Undecided => candidate.has_path_of_hot_pixel(),
        ImageWidth::Starlike => candidate.is_at_threshold() && candidate.has_path_of_hot_pixel(),
        // A codec's blocks are wide too, but they come and go.
        ImageWidth::Wide => !candidate.is_lasting,
    };
    let is_irregular = |appearance: &Appearance| {
        appearance.is_drawn_out(candidate.may_be_comet(star_sigma))
            || !appearance.is_one_patch(None, MAX_MISFIT)
            || appearance.width == ImageWidth::Wide && appearance.is_leading_edge()
    };
    reject_if(is_defect, RejectionReason::Defect)?;
    reject_if(appearance.is_some_and(is_irregular), RejectionReason::Defect)
}

/// What moves on the sensor and among the stars. The further and faster it goes, the less regular it may look.
pub fn judge_moving(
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
    let is_weak = candidate.track.snr < MIN_NARROW_SNR;
    reject_if(appearance.width == ImageWidth::Narrow && is_weak, RejectionReason::Defect)?;
    // What subtracting a star leaves may be wide, but then stays within its own width. A comet covers stars as it goes.
    let has_left = is_wide && candidate.travel > 2.0 * appearance.sigma_in_input();
    reject_if(!has_left && appearance.is_on_star(), RejectionReason::Star)?;
    // Beside anything bright, a codec may leave a step, and the template a ridge.
    let is_bright = are_bright(&candidate.links) && !candidate.is_diffuse();
    let crosses_sky = is_fast && is_bright && candidate.travel >= LONGEST_EDGE * stars.sigma;
    let runs_along_step = !crosses_sky && appearance.runs_along_step(heading);
    reject_if(runs_along_step && is_fast && (is_wide || candidate.is_diffuse()), RejectionReason::Edge)?;
    let own_trail = ((is_fast || is_wide && is_far) && !runs_along_step).then_some(heading);
    let trails = Vec::from_iter(own_trail.into_iter().chain(stars.trail));
    // The stars that a slow comet passes stack to ridges and steps too.
    let is_coma = has_left && !is_fast && appearance.is_round_patch();
    reject_if(!crosses_sky && !is_coma && appearance.is_on_ridge(heading, &trails), RejectionReason::Edge)?;
    if !is_fast {
        reject_if(
            stars.trail.is_none() && appearance.is_drawn_out(candidate.may_be_comet(stars.sigma)),
            RejectionReason::Edge,
        )?;
        let is_unsteady = is_wide && candidate.is_erratic() || !is_far && candidate.is_crooked();
        reject_if(is_unsteady, RejectionReason::Edge)?;
    }
    if appearance.is_one_patch(is_fast.then_some(heading), MAX_MISFIT) {
        return Ok(match appearance.width {
            _ if appearance.has_partner => Look::Irregular,
            ImageWidth::Wide => Look::Wide,
            ImageWidth::Narrow | ImageWidth::Undecided => Look::Undecided,
            _ if candidate.is_at_threshold() => Look::Undecided,
            ImageWidth::Sharp | ImageWidth::Starlike => Look::PointLike,
        });
    }
    let share = if is_wide { MAX_WIDE_MISFIT } else { MAX_MISFIT };
    // The stars fade from the stacked frames only of what has crossed its own stamp.
    let has_tail = if is_fast || candidate.travel < appearance.side.into() {
        appearance.is_one_patch(Some(heading), share)
    } else {
        appearance.is_one_patch_in_frames(Some(heading), share)
    };
    // An aircraft has several lights, and a fireball its fragments.
    reject_if(!(is_far && (has_tail || is_fast)), RejectionReason::Edge)?;
    Ok(Look::Irregular)
}
