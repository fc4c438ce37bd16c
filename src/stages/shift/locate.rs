//! The anchors' consensus. Mirrors `shift_locate` in `kernels/shift.cu`.

use std::array::from_fn;

use crate::stages::common::plane::median;
use crate::stages::common::state::{Anchor, Sighting, State, Verdict};

/// An anchor agrees when it lies within this many times the median distance from the median.
const AGREEMENT: f32 = 3.0;
/// The limits of that distance, in pixels.
const LEAST_TOLERANCE: f32 = 0.05;
const MOST_TOLERANCE: f32 = 1.5;
/// The fewest agreeing anchors that place a frame; the host's hint counts as one.
const QUORUM: usize = 3;
/// Seeing moves even the brightest star by about this variance, in square pixels.
const VARIANCE_FLOOR: f32 = 2e-4;
/// A reference serves at least this many frames.
const LEAST_AGE: u32 = 4;
/// Frames between looks for anchors, when there are none or few still match.
const RETRY_AGE: u32 = 16;
/// Below this transparency it is cloud, not the reference's age, that hides anchors.
const CLEAR_SKY: f32 = 0.6;
/// The limits of a star's variance relative to the reference's.
const LEAST_BLUR: f32 = 0.4;
const MOST_BLUR: f32 = 3.0;

/// The host's hint, or the last pose plus the median of the last three steps, which ignores a knock.
#[inline(always)]
pub fn expected_pose(state: &State) -> [f64; 2] {
    if state.cue.hinted != 0 {
        return state.cue.hint;
    }
    from_fn(|axis| {
        let [a, b, c] = state.steps.map(|step| step[axis]);
        state.pose[axis] + f64::from(a.min(b).max(a.max(b).min(c)))
    })
}

/// Sets the state's pose, seeing, transparency and verdict. Anchors that disagree count as not found.
pub fn locate(anchors: &[Anchor], sightings: &mut [Sighting], state: &mut State) {
    let reference = state.cue.reference;
    if anchors.is_empty() {
        (state.star_sigma, state.transparency) = (reference.star_sigma, reference.transparency);
        let stale = reference.quantum == 0.0 || reference.age >= RETRY_AGE;
        state.verdict = if stale { Verdict::STALE } else { Verdict::CLEAR };
        return;
    }

    let centre = drop_dissenters(sightings);
    let in_view = sightings.iter().filter(|sighting| sighting.in_view != 0).count();
    let agreeing = sightings.iter().filter(|sighting| sighting.found()).count();
    if agreeing + usize::from(state.cue.hinted != 0) < QUORUM || 4 * agreeing < in_view {
        state.verdict = Verdict::LOST;
        return;
    }

    let (mut total, mut moved) = (0.0, [0.0; 2]);
    for (sighting, anchor) in sightings.iter().zip(anchors).filter(|(sighting, _)| sighting.found()) {
        let weight = 1.0 / (anchor.variance + VARIANCE_FLOOR);
        total += weight;
        moved = from_fn(|axis| moved[axis] + weight * (sighting.offset[axis] - centre[axis]));
    }
    let pose =
        from_fn(|axis| reference.pose[axis] + f64::from(centre[axis]) + f64::from(moved[axis] / total));

    let gain = median_found(sightings, |sighting| sighting.gain);
    let variance = reference.star_sigma * reference.star_sigma;
    let blurred = variance + median_found(sightings, |sighting| sighting.blur);
    state.star_sigma = blurred.clamp(LEAST_BLUR * variance, MOST_BLUR * variance).sqrt();
    state.transparency = gain * reference.transparency;

    let drifted_away = reference.age >= LEAST_AGE && 3 * in_view < 2 * anchors.len();
    let outdated = reference.age >= RETRY_AGE && 2 * agreeing < in_view && gain > CLEAR_SKY;
    state.verdict = if drifted_away || outdated { Verdict::STALE } else { Verdict::CLEAR };
    state.steps = [from_fn(|axis| (pose[axis] - state.pose[axis]) as f32), state.steps[0], state.steps[1]];
    state.pose = pose;
}

/// Forgets the sightings far from the median offset, and returns that median.
fn drop_dissenters(sightings: &mut [Sighting]) -> [f32; 2] {
    let centre: [f32; 2] = from_fn(|axis| median_found(sightings, |sighting| sighting.offset[axis]));
    let distance =
        |sighting: &Sighting| (sighting.offset[0] - centre[0]).hypot(sighting.offset[1] - centre[1]);
    let tolerance = (AGREEMENT * median_found(sightings, distance)).clamp(LEAST_TOLERANCE, MOST_TOLERANCE);
    for sighting in sightings.iter_mut().filter(|sighting| distance(sighting) > tolerance) {
        sighting.gain = 0.0;
    }
    centre
}

fn median_found(sightings: &[Sighting], value: impl Fn(&Sighting) -> f32) -> f32 {
    median(sightings.iter().filter(|sighting| sighting.found()).map(value))
}
