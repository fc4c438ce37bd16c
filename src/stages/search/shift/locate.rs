//! Places a frame, and decides whether the line goes on. Mirrors `kernels/shift/locate.cuh`.

use std::array::from_fn;

use tracing::trace;

use super::consensus::agree;
use crate::core::frame::Shape;
use crate::stages::common::cell::MeshCell;
use crate::stages::common::distortion::Distortion;
use crate::stages::common::image_view::median;
use crate::stages::common::state::{FrameState, ReferenceStar, RegistrationStatus, StarMatch};

/// This many agreeing anchors are no accident, even if most others are hidden.
const QUORUM: usize = 6;
/// A reference serves at least this many frames.
const LEAST_AGE: u32 = 4;
/// Frames between looks for anchors, when few still match.
const RETRY_AGE: u32 = 16;
/// A reference serves until the bend at a corner is this many pixels.
const MOST_BEND: f32 = 8.0;
/// Below this transparency it is cloud, not the reference's age, that hides anchors.
const CLEAR_SKY: f32 = 0.6;
/// The limits of a star's variance relative to the reference's.
const LEAST_BLUR: f32 = 0.4;
const MOST_BLUR: f32 = 3.0;
/// A frame is clouded below this share of the usual transparency.
const CLOUDED: f32 = 0.3;
/// It is flooded above this many times the usual noise, or with its sky at this share of saturation.
const FLOODED: f32 = 3.0;
const WASHED_OUT: f32 = 0.9;
/// So is a cell with that much more noise than the frame, if it is also this many sigma above the frame's sky.
const GLOW_SIGMA: f32 = 20.0;
/// A frame is flooded in part when its clear cells are fewer than this share of the usual ones.
const MOSTLY_CLEAR: f32 = 0.8;
/// The usual values move this share of the way to each frame's...
const USUAL_RATE: f32 = 0.0625;
/// ...but by at most this share of themselves while it is blind, so that a lasting change is accepted in the end.
const BLIND_RATE: f32 = 0.01;

/// The host's hint, or the last pose plus the median of the last three steps, which ignores a knock.
#[inline(always)]
pub fn expected_pose(state: &FrameState) -> [f64; 2] {
    if state.params.hinted != 0 {
        return state.params.hint;
    }
    from_fn(|axis| {
        let [a, b, c] = state.steps.map(|step| step[axis]);
        state.pose[axis] + f64::from(a.min(b).max(a.max(b).min(c)))
    })
}

/// The host's hint, or the last frame's bend.
#[inline(always)]
pub fn expected_bend(state: &FrameState) -> Distortion {
    if state.params.hinted != 0 { state.params.distortion_hint } else { state.distortion }
}

/// Sets the state's pose, bend, seeing, transparency and verdict.
pub fn locate(
    shape: Shape,
    sky: &[MeshCell],
    reference_stars: &[ReferenceStar],
    star_matches: &mut [StarMatch],
    state: &mut FrameState,
) {
    let reference = state.params.reference;
    let flooded = state.usual_noise > 0.0 && state.noise > FLOODED * state.usual_noise;
    let clear = sky.iter().filter(|cell| !is_flooded(cell, state)).count() as f32 / sky.len() as f32;
    let partly_flooded = clear < MOSTLY_CLEAR * state.usual_clear;
    // Frames before the first reference are blank or flat, and no measure of what is usual.
    if reference.quantum > 0.0 {
        state.usual_noise = adapted(state.usual_noise, state.noise, flooded);
        state.usual_clear = adapted(state.usual_clear, clear, partly_flooded);
    }
    state.registration = if flooded || partly_flooded || state.sky > WASHED_OUT * reference.saturation {
        RegistrationStatus::BLIND
    } else if reference_stars.is_empty() {
        (state.star_sigma, state.transparency) = (reference.star_sigma, reference.transparency);
        state.distortion = Distortion::default();
        // Any frame may be the one in which the cloud lifts.
        if reference.quantum == 0.0 || reference.age > 0 {
            RegistrationStatus::STALE
        } else {
            RegistrationStatus::REGISTERED
        }
    } else {
        place(shape, reference_stars, star_matches, state)
    };
}

fn is_flooded(cell: &MeshCell, state: &FrameState) -> bool {
    cell.level > WASHED_OUT * state.params.reference.saturation
        || (cell.noise > FLOODED * state.noise && cell.level > state.sky + GLOW_SIGMA * state.noise)
}

fn place(
    shape: Shape,
    reference_stars: &[ReferenceStar],
    star_matches: &mut [StarMatch],
    state: &mut FrameState,
) -> RegistrationStatus {
    let (reference, mut distortion) = (state.params.reference, expected_bend(state));
    let shift = agree(shape, reference_stars, star_matches, &mut distortion);
    let found = || star_matches.iter().filter(|star_match| star_match.found());
    let (agreeing, in_view) =
        (found().count(), star_matches.iter().filter(|star_match| star_match.in_view != 0).count());
    // A few that agree are less likely to be an accident where the field was expected than where it was sought.
    let share = match agreeing {
        QUORUM.. => 4,
        3.. if state.params.hinted == 0 => 3,
        _ => 2,
    };
    if agreeing < 2 || share * agreeing <= in_view {
        trace!(?star_matches, "the anchors do not agree");
        return RegistrationStatus::LOST;
    }

    let pose = from_fn(|axis| reference.pose[axis] + f64::from(shift[axis]));
    state.steps = [from_fn(|axis| (pose[axis] - state.pose[axis]) as f32), state.steps[0], state.steps[1]];
    (state.pose, state.distortion) = (pose, distortion);
    let (gain, variance) = (median(found().map(|star_match| star_match.gain)), reference.star_sigma.powi(2));
    let blurred = variance + median(found().map(|star_match| star_match.blur));
    state.star_sigma = blurred.clamp(LEAST_BLUR * variance, MOST_BLUR * variance).sqrt();
    state.transparency = gain * reference.transparency;
    let clouded = state.transparency < CLOUDED * state.usual_transparency;
    state.usual_transparency = adapted(state.usual_transparency, state.transparency, clouded);

    let corner =
        |n: usize| distortion.at(shape, [n % 2 * shape.width, n / 2 * shape.height].map(|edge| edge as f32));
    let is_distorted = (0..4).map(corner).any(|[dx, dy]| dx.hypot(dy) > MOST_BEND);
    let moved_on = reference.age >= LEAST_AGE && (is_distorted || 3 * in_view < 2 * reference_stars.len());
    let outdated = reference.age >= RETRY_AGE && 2 * agreeing < in_view && gain > CLEAR_SKY;
    match (clouded, moved_on || outdated) {
        (true, _) => RegistrationStatus::BLIND,
        (false, true) => RegistrationStatus::STALE,
        (false, false) => RegistrationStatus::REGISTERED,
    }
}

fn adapted(usual: f32, now: f32, blind: bool) -> f32 {
    let limit = if blind { BLIND_RATE * usual } else { f32::INFINITY };
    if usual > 0.0 { usual + (USUAL_RATE * (now - usual)).clamp(-limit, limit) } else { now }
}
