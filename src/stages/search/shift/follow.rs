//! Finds one anchor in a frame: Gauss-Newton steps from the expected place, or from the best
//! whole-pixel match nearby when that fails. Mirrors `kernels/shift/follow.cuh`.

use std::array::from_fn;

use multiversion::multiversion;

use super::locate::{expected_bend, expected_pose};
use crate::backend::cpu::dot;
use crate::stages::common::image_view::{ImageView, or_zero};
use crate::stages::common::state::{FrameState, PATCH, ReferenceStar, StarMatch, StarPatch};

/// How far the whole-pixel search goes from the expected place.
const SEARCH: usize = 6;
/// How far the steps may go from it.
const REACH: f32 = 8.0;
/// Pixels around the patch that the steps and their spline can touch.
const BORDER: usize = 10;
const WINDOW: usize = PATCH + 2 * BORDER;
const MOST_STEPS: usize = 6;
/// A step shorter than this, in pixels, leaves an error of a thousandth.
const SETTLED: f32 = 0.02;
/// The least correlation of a patch with its anchor.
const LEAST_LIKENESS: f32 = 0.5;
/// The least brightness of a patch relative to its anchor.
const LEAST_GAIN: f32 = 0.05;

/// The pixels around an anchor's expected place, less the sky and in units of the noise.
type SearchWindow = [[f32; WINDOW]; WINDOW];

/// Looks for `reference_star` where the state expects it.
#[multiversion(targets("x86_64+avx2"))]
pub fn follow(reference_star: &ReferenceStar, image: ImageView, state: &FrameState) -> StarMatch {
    let pose = expected_pose(state);
    let shift: [f32; 2] = from_fn(|axis| (pose[axis] - state.params.reference.pose[axis]) as f32);
    let place = from_fn(|axis| (reference_star.corner[axis] + PATCH as i32 / 2) as f32 + shift[axis]);
    let is_distorted = expected_bend(state).at(image.shape, place);
    let expected = [shift[0] + is_distorted[0], shift[1] + is_distorted[1]];
    let whole = expected.map(f32::round_ties_even);
    let corner: [i32; 2] = from_fn(|axis| reference_star.corner[axis].saturating_add(whole[axis] as i32));
    let Some(window) = cut_window(image, corner, state) else { return StarMatch::default() };

    let found = refine(reference_star, &window, from_fn(|axis| expected[axis] - whole[axis]), state.noise)
        .or_else(|| refine(reference_star, &window, best_match(reference_star, &window), state.noise));
    match found {
        Some(star_match) => {
            StarMatch { offset: from_fn(|axis| whole[axis] + star_match.offset[axis]), ..star_match }
        }
        None => StarMatch { in_view: 1, ..StarMatch::default() },
    }
}

/// `None` when part of the patch is outside the frame or blank.
#[inline(always)]
fn cut_window(image: ImageView, corner: [i32; 2], state: &FrameState) -> Option<SearchWindow> {
    if !image.holds(corner, PATCH) {
        return None;
    }
    let [left, top] = corner.map(|start| start - BORDER as i32);
    let (mut window, per_sigma) = ([[0.0; WINDOW]; WINDOW], 1.0 / state.noise);
    let in_patch = |index: usize| (BORDER..BORDER + PATCH).contains(&index);
    for (j, row) in window.iter_mut().enumerate() {
        let y = top + j as i32;
        match usize::try_from(left).ok().and_then(|left| image.row(y)[left..].first_chunk()) {
            Some(pixels) if pixels.iter().fold(true, |known, pixel: &f32| known & !pixel.is_nan()) => {
                *row = *pixels
            }
            _ => {
                *row = from_fn(|i| image.patched(left + i as i32, y));
                if in_patch(j) && row[BORDER..][..PATCH].iter().any(|pixel| pixel.is_nan()) {
                    return None;
                }
            }
        }
        for value in row {
            *value = or_zero((*value - state.sky) * per_sigma);
        }
    }
    Some(window)
}

#[inline(always)]
fn refine(
    reference_star: &ReferenceStar,
    window: &SearchWindow,
    mut offset: [f32; 2],
    noise: f32,
) -> Option<StarMatch> {
    for _ in 0..MOST_STEPS {
        let patch = smoothed(window, offset);
        let gain = dot(&reference_star.gain, &patch);
        if gain.is_nan() || gain * noise < LEAST_GAIN {
            return None;
        }
        let step =
            [dot(&reference_star.offset[0], &patch) / gain, dot(&reference_star.offset[1], &patch) / gain];
        offset = from_fn(|axis| (offset[axis] + step[axis].clamp(-1.0, 1.0)).clamp(-REACH, REACH));
        if step.iter().all(|step| step.abs() < SETTLED) {
            let blur = dot(&reference_star.blur, &patch) / gain;
            let star_match = StarMatch { offset, gain: gain * noise, blur, in_view: 1 };
            return (likeness(reference_star, &patch) > LEAST_LIKENESS).then_some(star_match);
        }
    }
    None
}

/// The correlation coefficient.
#[inline(always)]
fn likeness(reference_star: &ReferenceStar, patch: &StarPatch) -> f32 {
    let sum = dot(patch, &[1.0; PATCH * PATCH]);
    dot(&reference_star.shape, patch)
        / (dot(patch, patch) - sum * sum / (PATCH * PATCH) as f32).max(1.0).sqrt()
}

#[inline(always)]
fn best_match(reference_star: &ReferenceStar, window: &SearchWindow) -> [f32; 2] {
    let mut best = (f32::NEG_INFINITY, [0.0; 2]);
    for top in BORDER - SEARCH..=BORDER + SEARCH {
        for left in BORDER - SEARCH..=BORDER + SEARCH {
            let mut patch = [0.0; PATCH * PATCH];
            for (row, source) in patch.chunks_exact_mut(PATCH).zip(&window[top..]) {
                row.copy_from_slice(&source[left..][..PATCH]);
            }
            let likeness = likeness(reference_star, &patch);
            if likeness > best.0 {
                best = (likeness, [left, top].map(|start| start as f32 - BORDER as f32));
            }
        }
    }
    best.1
}

/// The patch at `offset`, through a cubic B-spline. Unlike an interpolator, that has the same
/// centre and width at every fraction of a pixel, so it adds no bias.
#[inline(always)]
fn smoothed(window: &SearchWindow, offset: [f32; 2]) -> StarPatch {
    let [left, top] = offset.map(|offset| (BORDER as i32 - 1 + offset.floor() as i32) as usize);
    let [across, down] = offset.map(|offset| spline(offset - offset.floor()));
    let mut rows = [[0.0; PATCH]; PATCH + 3];
    for (row, source) in rows.iter_mut().zip(&window[top..]) {
        for (tap, weight) in across.into_iter().enumerate() {
            for (sum, value) in row.iter_mut().zip(&source[left + tap..][..PATCH]) {
                *sum += weight * value;
            }
        }
    }
    let mut patch = [0.0; PATCH * PATCH];
    for (tap, weight) in down.into_iter().enumerate() {
        for (sum, value) in patch.iter_mut().zip(rows[tap..].as_flattened()) {
            *sum += weight * value;
        }
    }
    patch
}

/// Weights of the pixels at -1, 0, 1 and 2 for a point `t` of the way from 0 to 1.
#[inline(always)]
fn spline(t: f32) -> [f32; 4] {
    let outer = |t: f32| t * t * t / 6.0;
    let inner = |t: f32| 2.0 / 3.0 - t * t * (1.0 - 0.5 * t);
    [outer(1.0 - t), inner(t), inner(1.0 - t), outer(t)]
}
