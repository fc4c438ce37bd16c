//! Finds one reference star in a frame, by Gauss-Newton steps with a whole-pixel search as the fallback.
//! Wide or trailed stars are binned until a patch holds them, and the pixels here are those binned ones.

use std::array::from_fn;

use multiversion::multiversion;

use super::registration::{expected_distortion, expected_pose};
use crate::backend::cpu::dot;
use crate::stages::common::distortion::WarpDirection;
use crate::stages::common::image_view::{ImageView, or_zero};
use crate::stages::common::state::{FrameState, ReferenceStar, STAR_PATCH_SIDE, StarMatch, StarPatch};

/// How far the whole-pixel search goes from the expected position, in pixels.
const SEARCH_RADIUS: usize = 6;
/// How far the Gauss-Newton steps may go from it, in pixels.
const MAX_OFFSET: f32 = 8.0;
/// Pixels around the patch that the steps and their spline can touch.
const WINDOW_MARGIN: usize = 10;
const WINDOW_SIDE: usize = STAR_PATCH_SIDE + 2 * WINDOW_MARGIN;
const MAX_ITERATIONS: usize = 6;
/// A step shorter than this, in pixels, leaves an error of a thousandth of a pixel.
const CONVERGED_STEP: f32 = 0.02;
/// The least correlation of a patch with the reference star's.
const MIN_CORRELATION: f32 = 0.5;
/// The least brightness of a patch relative to the reference star's.
const MIN_GAIN: f32 = 0.05;

/// The pixels around a star's expected position, less the sky and in units of the noise.
type SearchWindow = [[f32; WINDOW_SIDE]; WINDOW_SIDE];

/// Looks for a reference star where the motion of the earlier frames puts it.
#[multiversion(targets("x86_64+avx2"))]
pub fn match_star(star: &ReferenceStar, image: ImageView, state: &FrameState) -> StarMatch {
    let pose = expected_pose(state);
    let shift: [f32; 2] = from_fn(|axis| (pose[axis] - state.params.reference.pose[axis]) as f32);
    let shifted = from_fn(|axis| star.centre[axis] + shift[axis]);
    let place = expected_distortion(state).source(image.shape, WarpDirection::Undistort, shifted);
    let expected: [f32; 2] = from_fn(|axis| shift[axis] + (place[axis] - shifted[axis]));
    let whole = expected.map(f32::round_ties_even);
    let corner: [i32; 2] = from_fn(|axis| star.corner[axis].saturating_add(whole[axis] as i32));
    let Some(window) = cut_window(image, corner, state) else { return StarMatch::default() };

    let bin = state.params.reference.patch_bin as f32;
    let found = refine(star, &window, from_fn(|axis| (expected[axis] - whole[axis]) / bin), state.noise)
        .or_else(|| refine(star, &window, best_whole_offset(star, &window), state.noise));
    let Some(found) = found else { return StarMatch { in_view: 1, ..StarMatch::default() } };
    StarMatch {
        offset: from_fn(|axis| whole[axis] + bin * found.offset[axis]),
        blur: bin * bin * found.blur,
        ..found
    }
}

/// The frame's first pixel in the patch's pixel `index`. Binning grows a patch about its centre.
#[inline(always)]
fn first_pixel(corner: [i32; 2], bin: usize, index: [i32; 2]) -> [i32; 2] {
    let (half, bin) = (STAR_PATCH_SIDE as i32 / 2, bin as i32);
    from_fn(|axis| corner[axis].saturating_add(half + (index[axis] - half) * bin - bin / 2))
}

/// Whether the patch at `corner` lies within the frame, with a `margin` of its own pixels.
#[inline(always)]
pub fn holds_patch(image: ImageView, corner: [i32; 2], bin: usize, margin: usize) -> bool {
    image.holds(first_pixel(corner, bin, [-(margin as i32); 2]), (STAR_PATCH_SIDE + 2 * margin) * bin)
}

/// A pixel of the patch at `corner`: the mean of the frame's pixels in it, with blanks interpolated.
#[inline(always)]
pub fn binned_pixel(image: ImageView, corner: [i32; 2], bin: usize, index: [i32; 2]) -> f32 {
    let ([left, top], mut sum, mut known) = (first_pixel(corner, bin, index), 0.0, 0.0);
    for y in top..top + bin as i32 {
        for value in (left..left + bin as i32).map(|x| image.patched(x, y)).filter(|value| !value.is_nan()) {
            (sum, known) = (sum + value, known + 1.0);
        }
    }
    sum / known
}

/// Returns `None` when part of the patch at `corner` is outside the frame or blank.
#[inline(always)]
fn cut_window(image: ImageView, corner: [i32; 2], state: &FrameState) -> Option<SearchWindow> {
    let bin = state.params.reference.patch_bin as usize;
    if !holds_patch(image, corner, bin, 0) {
        return None;
    }
    let [left, top] = corner.map(|start| start - WINDOW_MARGIN as i32);
    let (mut window, inverse_noise) = ([[0.0; WINDOW_SIDE]; WINDOW_SIDE], 1.0 / state.noise);
    let in_patch = |index: usize| (WINDOW_MARGIN..WINDOW_MARGIN + STAR_PATCH_SIDE).contains(&index);
    let unbinned_left = usize::try_from(left).ok().filter(|_| bin == 1);
    for (j, row) in window.iter_mut().enumerate() {
        match unbinned_left.and_then(|left| image.row(top + j as i32)[left..].first_chunk()) {
            Some(pixels) if pixels.iter().fold(true, |known, pixel: &f32| known & !pixel.is_nan()) => {
                *row = *pixels
            }
            _ => {
                let index = |i: usize| [i, j].map(|index| index as i32 - WINDOW_MARGIN as i32);
                *row = from_fn(|i| binned_pixel(image, corner, bin, index(i)));
                if in_patch(j) && row[WINDOW_MARGIN..][..STAR_PATCH_SIDE].iter().any(|pixel| pixel.is_nan()) {
                    return None;
                }
            }
        }
        for value in row {
            *value = or_zero((*value - state.sky) * inverse_noise);
        }
    }
    Some(window)
}

/// Takes Gauss-Newton steps from `offset`. Returns `None` unless they converge on a patch like the star's.
#[inline(always)]
fn refine(
    star: &ReferenceStar,
    window: &SearchWindow,
    mut offset: [f32; 2],
    noise: f32,
) -> Option<StarMatch> {
    for _ in 0..MAX_ITERATIONS {
        let patch = smoothed_patch(window, offset);
        let gain = dot(&star.gain, &patch);
        if gain.is_nan() || gain * noise < MIN_GAIN {
            return None;
        }
        let step = [dot(&star.offset[0], &patch) / gain, dot(&star.offset[1], &patch) / gain];
        offset = from_fn(|axis| (offset[axis] + step[axis].clamp(-1.0, 1.0)).clamp(-MAX_OFFSET, MAX_OFFSET));
        if step.iter().all(|step| step.abs() < CONVERGED_STEP) {
            let blur = dot(&star.blur, &patch) / gain;
            let star_match = StarMatch { offset, gain: gain * noise, blur, in_view: 1 };
            return (correlation(star, &patch) > MIN_CORRELATION).then_some(star_match);
        }
    }
    None
}

/// The correlation coefficient of a patch with the reference star's.
#[inline(always)]
fn correlation(star: &ReferenceStar, patch: &StarPatch) -> f32 {
    let sum = dot(patch, &[1.0; STAR_PATCH_SIDE * STAR_PATCH_SIDE]);
    dot(&star.shape, patch)
        / (dot(patch, patch) - sum * sum / (STAR_PATCH_SIDE * STAR_PATCH_SIDE) as f32).max(1.0).sqrt()
}

#[inline(always)]
fn best_whole_offset(star: &ReferenceStar, window: &SearchWindow) -> [f32; 2] {
    let mut best = (f32::NEG_INFINITY, [0.0; 2]);
    for top in WINDOW_MARGIN - SEARCH_RADIUS..=WINDOW_MARGIN + SEARCH_RADIUS {
        for left in WINDOW_MARGIN - SEARCH_RADIUS..=WINDOW_MARGIN + SEARCH_RADIUS {
            let mut patch = [0.0; STAR_PATCH_SIDE * STAR_PATCH_SIDE];
            for (row, source) in patch.chunks_exact_mut(STAR_PATCH_SIDE).zip(&window[top..]) {
                row.copy_from_slice(&source[left..][..STAR_PATCH_SIDE]);
            }
            let score = correlation(star, &patch);
            if score > best.0 {
                best = (score, [left, top].map(|start| start as f32 - WINDOW_MARGIN as f32));
            }
        }
    }
    best.1
}

/// The patch at `offset`, through a cubic B-spline. Unlike an interpolator, that has the same
/// centre and width at every fraction of a pixel, so it adds no bias.
#[inline(always)]
fn smoothed_patch(window: &SearchWindow, offset: [f32; 2]) -> StarPatch {
    let [left, top] = offset.map(|offset| (WINDOW_MARGIN as i32 - 1 + offset.floor() as i32) as usize);
    let [across, down] = offset.map(|offset| spline(offset - offset.floor()));
    let mut rows = [[0.0; STAR_PATCH_SIDE]; STAR_PATCH_SIDE + 3];
    for (row, source) in rows.iter_mut().zip(&window[top..]) {
        for (tap, weight) in across.into_iter().enumerate() {
            for (sum, value) in row.iter_mut().zip(&source[left + tap..][..STAR_PATCH_SIDE]) {
                *sum += weight * value;
            }
        }
    }
    let mut patch = [0.0; STAR_PATCH_SIDE * STAR_PATCH_SIDE];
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

crate::core::share_with_cuda!("shift_star_matching");
