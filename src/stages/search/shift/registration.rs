//! Fits a frame's motion to its matched stars, and decides whether the frame is fit to be searched.

use std::array::from_fn;

use tracing::trace;

use crate::core::frame::Shape;
use crate::core::pose::TERMS;
use crate::stages::common::distortion::{Distortion, term_count, terms_at};
use crate::stages::common::image_view::median;
use crate::stages::common::mesh::MeshCell;
use crate::stages::common::state::{
    CameraMotion, FrameParams, FrameState, HintKind, ReferenceStar, RegistrationStatus, StarMatch,
};
use crate::stages::common::workspace::CpuFrame;

/// This many stars that agree are no accident, even if most others are hidden.
const CERTAIN_MATCHES: usize = 6;
/// A reference is kept for at least this many frames.
const MIN_REFERENCE_AGE: u32 = 4;
/// After this many frames, a reference is replaced if few of its stars still match.
const OUTDATED_AGE: u32 = 16;
/// A reference is replaced when the distortion at a corner of the frame exceeds this many pixels.
const MAX_DISTORTION: f32 = 8.0;
/// Below this transparency it is cloud, not the reference's age, that hides stars.
const CLEAR_TRANSPARENCY: f32 = 0.6;
/// A reference is replaced when the stars are this many times as bright as in it, since more of them show.
const CLEARED_GAIN: f32 = 2.0;
/// A fixed camera's stars have moved when so many agree on this shift, or on twice as much distortion, in pixels.
const MOVING_MATCHES: usize = 4;
const MOVING_SHIFT: f32 = 0.5;
/// The limits of the PSF's variance relative to the reference's.
const MIN_BLUR: f32 = 0.4;
const MAX_BLUR: f32 = 3.0;
/// A frame is clouded below this share of the usual transparency.
const CLOUDED_TRANSPARENCY: f32 = 0.3;
/// Light has flooded it above this many times the usual noise, or with its sky at this share of saturation.
pub const FLOODED_NOISE: f32 = 3.0;
pub const SATURATED_SKY: f32 = 0.9;
/// A cell with that much more noise than its frame is flooded if it is this many sigma above the frame's sky.
const STRAY_LIGHT_SIGMA: f32 = 20.0;
/// A frame is flooded in part when its clear cells are fewer than this share of the usual ones.
const MIN_CLEAR_SHARE: f32 = 0.8;
/// The running averages of noise, transparency and clear cells move this share of the way to each frame's.
const AVERAGING_RATE: f32 = 0.0625;
/// For a blind frame they move by at most this share of themselves, so a lasting change is accepted slowly.
const BLIND_AVERAGING_RATE: f32 = 0.01;

/// A star agrees when its shift is within this many times the median distance from the median shift, or
/// within this many times its own error.
const OUTLIER_FACTOR: f32 = 3.0;
/// The limits of that distance, in pixels.
const MIN_TOLERANCE: f32 = 0.05;
const MAX_TOLERANCE: f32 = 2.0;
/// Seeing moves even the brightest star by about this variance, in square pixels.
const VARIANCE_FLOOR: f32 = 2e-4;
/// One over the prior variance of a coefficient's change, which holds it still where no star constrains it.
const DISTORTION_RIDGE: f32 = 10.0;
/// A higher degree of distortion must move the stars by this many pixels RMS.
const MIN_DISTORTION: f32 = 0.03;
/// It must also explain this many times as much per term as is left per degree of freedom (an F-test).
const MIN_F_RATIO: f32 = 6.0;

/// The median of the last three steps, which ignores a single jolt.
#[inline(always)]
pub fn usual_step(state: &FrameState) -> [f64; 2] {
    from_fn(|axis| {
        let [a, b, c] = state.steps.map(|step| step[axis]);
        f64::from(a.min(b).max(a.max(b).min(c)))
    })
}

/// The host's hint, or the last pose plus the usual step.
#[inline(always)]
pub fn expected_pose(state: &FrameState) -> [f64; 2] {
    if state.params.hinted != HintKind::NONE {
        return state.params.hint;
    }
    let step = usual_step(state);
    from_fn(|axis| state.pose[axis] + step[axis])
}

/// The host's hint, or the last frame's distortion.
#[inline(always)]
pub fn expected_distortion(state: &FrameState) -> Distortion {
    if state.params.hinted != HintKind::NONE { state.params.distortion_hint } else { state.distortion }
}

/// Sets the state's pose, distortion, PSF width, transparency and registration status from the matched stars.
pub fn register(frame: &mut CpuFrame) {
    let (sky, state) = (&frame.sky.cells, &mut frame.state);
    let reference = state.params.reference;
    (state.matched_stars, state.measured_transparency) = (0, 0.0);
    if state.params.resets_usual != 0 {
        (state.usual_noise, state.usual_clear, state.usual_transparency) = (0.0, 0.0, 0.0);
    }
    let flooded = state.usual_noise > 0.0 && state.noise > FLOODED_NOISE * state.usual_noise;
    let clear = sky.iter().filter(|cell| !is_flooded(cell, state)).count() as f32 / sky.len() as f32;
    let partly_flooded = clear < MIN_CLEAR_SHARE * state.usual_clear;
    // Frames before the first reference are blank or flat, and no measure of what is usual.
    if reference.quantum > 0.0 {
        state.usual_noise = running_average(state.usual_noise, state.noise, flooded);
        state.usual_clear = running_average(state.usual_clear, clear, partly_flooded);
    }
    frame.state.registration =
        if flooded || partly_flooded || state.sky > SATURATED_SKY * reference.saturation {
            RegistrationStatus::FLOODED
        } else if frame.reference_stars.is_empty() {
            hold(state)
        } else {
            update_pose(frame)
        };
    if reference.camera != CameraMotion::FREE {
        (frame.state.star_sigma, frame.state.transparency) = (reference.star_sigma, 1.0);
        frame.star_matches.iter_mut().for_each(|star| star.gain = 0.0);
    }
}

/// Leaves the field where it was, or where the host has put it.
fn hold(state: &mut FrameState) -> RegistrationStatus {
    let FrameParams { reference, hinted, hint, .. } = state.params;
    if hinted != HintKind::NONE {
        (state.pose, state.distortion) = (hint, expected_distortion(state));
    }
    (state.star_sigma, state.transparency) = (reference.star_sigma, reference.transparency);
    let has_expired = reference.reference_stars == 0 && reference.age >= reference.lifetime;
    if has_expired { RegistrationStatus::STALE } else { RegistrationStatus::REGISTERED }
}

fn is_flooded(cell: &MeshCell, state: &FrameState) -> bool {
    cell.level > SATURATED_SKY * state.params.reference.saturation
        || (cell.noise > FLOODED_NOISE * state.noise
            && cell.level > state.sky + STRAY_LIGHT_SIGMA * state.noise)
}

/// Fits the motion and, if enough stars agree on it, moves the state on to this frame.
fn update_pose(frame: &mut CpuFrame) -> RegistrationStatus {
    let (shape, state) = (frame.shape, &mut frame.state);
    let (stars, matches) = (&frame.reference_stars, &mut frame.star_matches);
    let (reference, mut distortion) = (state.params.reference, expected_distortion(state));
    let mut shift = fit_motion(shape, stars, matches, &mut distortion);
    if distortion.degree > 0 {
        // Once the distortion is up to date, outliers stand out more clearly.
        shift = fit_motion(shape, stars, matches, &mut distortion);
    }
    let found = || matches.iter().filter(|star| star.found());
    let (agreeing, in_view) = (found().count(), matches.iter().filter(|star| star.in_view != 0).count());
    // A few stars that agree are less likely to be an accident at the predicted pose than at a guessed one.
    let divisor = match agreeing {
        CERTAIN_MATCHES.. => 4,
        3.. if state.params.hinted == HintKind::NONE => 3,
        _ => 2,
    };
    if agreeing < 2 || (divisor * agreeing <= in_view && state.params.hinted != HintKind::KNOWN) {
        trace!(?matches, "the reference stars do not agree");
        return if state.params.is_held != 0 { hold(state) } else { RegistrationStatus::LOST };
    }

    let corner =
        |n: usize| distortion.at(shape, [n % 2 * shape.width, n / 2 * shape.height].map(|edge| edge as f32));
    let distorted = (0..4).map(corner).fold(0.0, |most, [dx, dy]| dx.hypot(dy).max(most));
    let is_still = reference.camera == CameraMotion::STILL;
    let has_moved =
        agreeing >= MOVING_MATCHES && shift[0].hypot(shift[1]).max(0.5 * distorted) > MOVING_SHIFT;
    if is_still && !has_moved {
        (shift, distortion) = Default::default();
    }
    let pose = from_fn(|axis| reference.pose[axis] + f64::from(shift[axis]));
    state.steps = [from_fn(|axis| (pose[axis] - state.pose[axis]) as f32), state.steps[0], state.steps[1]];
    (state.pose, state.distortion) = (pose, distortion);
    let (gain, variance) = (median(found().map(|star| star.gain)), reference.star_sigma.powi(2));
    let blurred = variance + median(found().map(|star| star.blur));
    state.star_sigma = blurred.clamp(MIN_BLUR * variance, MAX_BLUR * variance).sqrt();
    state.transparency = gain * reference.transparency;
    (state.measured_transparency, state.matched_stars) = (state.transparency, agreeing as u32);
    let clouded = reference.camera == CameraMotion::FREE
        && state.transparency < CLOUDED_TRANSPARENCY * state.usual_transparency;
    state.usual_transparency = running_average(state.usual_transparency, state.transparency, clouded);

    let has_changed = reference.age >= MIN_REFERENCE_AGE
        && (distorted > MAX_DISTORTION || 3 * in_view < 2 * stars.len() || gain > CLEARED_GAIN);
    let is_outdated = reference.age >= OUTDATED_AGE && 2 * agreeing < in_view && gain > CLEAR_TRANSPARENCY;
    if clouded {
        RegistrationStatus::CLOUDED
    } else if has_changed || is_outdated || reference.age >= reference.lifetime || (is_still && has_moved) {
        RegistrationStatus::STALE
    } else {
        RegistrationStatus::REGISTERED
    }
}

fn running_average(usual: f32, now: f32, blind: bool) -> f32 {
    let limit = if blind { BLIND_AVERAGING_RATE * usual } else { f32::INFINITY };
    if usual > 0.0 { usual + (AVERAGING_RATE * (now - usual)).clamp(-limit, limit) } else { now }
}

/// Weighted sums of products of the monomials and, in the last two places, the residuals in x and y.
type NormalEquations = [[f32; TERMS + 2]; TERMS + 2];

/// Improves `distortion`, and returns the shift of the frame's centre since the reference, in pixels.
/// Stars that disagree are marked as not found.
fn fit_motion(
    shape: Shape,
    stars: &[ReferenceStar],
    matches: &mut [StarMatch],
    distortion: &mut Distortion,
) -> [f32; 2] {
    let measure = |n: usize| {
        let StarMatch { offset, .. } = matches[n];
        let position = from_fn(|axis| stars[n].centre[axis] + offset[axis]);
        let [dx, dy] = distortion.at(shape, position);
        (n, position, [offset[0] - dx, offset[1] - dy])
    };
    let found: Vec<_> = (0..stars.len()).filter(|&n| matches[n].found()).map(measure).collect();
    let centre: [f32; 2] = from_fn(|axis| median(found.iter().map(|(_, _, shift)| shift[axis])));
    let distance = |[dx, dy]: [f32; 2]| (dx - centre[0]).hypot(dy - centre[1]);
    let typical = median(found.iter().map(|&(_, _, shift)| distance(shift)));
    let tolerance = (OUTLIER_FACTOR * typical).clamp(MIN_TOLERANCE, MAX_TOLERANCE);

    let (mut sums, mut agreeing) = ([[0.0; TERMS + 2]; TERMS + 2], 0);
    for (n, position, shift) in found {
        if distance(shift) > tolerance.max(OUTLIER_FACTOR * stars[n].variance.sqrt()) {
            matches[n].gain = 0.0;
            continue;
        }
        let (terms, weight) = (terms_at(shape, position), 1.0 / (stars[n].variance + VARIANCE_FLOOR));
        let row: [f32; TERMS + 2] =
            from_fn(|i| if i < TERMS { terms[i] } else { shift[i - TERMS] - centre[i - TERMS] });
        for (sums, value) in sums.iter_mut().zip(row) {
            sums.iter_mut().zip(row).for_each(|(sum, other)| *sum += weight * value * other);
        }
        agreeing += 1;
    }
    if agreeing == 0 {
        return [0.0; 2];
    }
    let shift = solve_degrees(&mut sums, agreeing, distortion);
    from_fn(|axis| centre[axis] + shift[axis])
}

/// Fits the shift and the lowest degree of distortion that is needed, and returns the shift. One Cholesky
/// factorisation solves every degree, and says how much each further term explains.
fn solve_degrees(sums: &mut NormalEquations, star_count: usize, distortion: &mut Distortion) -> [f32; 2] {
    let (total_weight, squares) = (sums[0][0], sums[TERMS][TERMS] + sums[TERMS + 1][TERMS + 1]);
    for term in 0..TERMS {
        let pivot =
            (sums[term][term] + if term > 0 { DISTORTION_RIDGE } else { 0.0 }).max(f32::MIN_POSITIVE).sqrt();
        sums[term] = sums[term].map(|sum| sum / pivot);
        sums[term][term] = pivot;
        let row = sums[term];
        for below in term + 1..TERMS {
            (below..TERMS + 2).for_each(|column| sums[below][column] -= row[below] * row[column]);
        }
    }
    let explained = |terms: usize| {
        sums[..terms].iter().map(|row| row[TERMS].powi(2) + row[TERMS + 1].powi(2)).sum::<f32>()
    };

    let mut terms = 1;
    for degree in (1..=3).filter(|&degree| star_count >= 2 * term_count(degree) + 2) {
        let more = term_count(degree);
        let (gained, remaining) = (explained(more) - explained(terms), squares - explained(more));
        let is_needed = gained > MIN_DISTORTION * MIN_DISTORTION * total_weight
            && gained * (star_count - more) as f32 > MIN_F_RATIO * remaining * (more - terms) as f32;
        if is_needed || degree <= distortion.degree {
            (terms, distortion.degree) = (more, distortion.degree.max(degree));
        }
    }

    from_fn(|axis| {
        let mut change = [0.0; TERMS];
        for term in (0..terms).rev() {
            let known: f32 = (term + 1..terms).map(|later| sums[term][later] * change[later]).sum();
            change[term] = (sums[term][TERMS + axis] - known) / sums[term][term];
        }
        (1..terms).for_each(|term| distortion.coefficients[axis][term] += change[term]);
        change[0]
    })
}

crate::core::share_with_cuda!("shift_registration");
