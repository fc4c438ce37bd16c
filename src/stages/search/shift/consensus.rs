//! The motion that the anchors agree on: a shift, and a bend of the lowest degree that is needed.
//! Mirrors `kernels/shift/consensus.cuh`.

use std::array::from_fn;

use crate::core::frame::Shape;
use crate::core::pose::TERMS;
use crate::stages::common::distortion::{Distortion, terms_at};
use crate::stages::common::image_view::median;
use crate::stages::common::state::{PATCH, ReferenceStar, StarMatch};

/// An anchor agrees when it lies within this many times the median distance from the median, or
/// within this many times its own error.
const AGREEMENT: f32 = 3.0;
/// The limits of that distance, in pixels.
const LEAST_TOLERANCE: f32 = 0.05;
const MOST_TOLERANCE: f32 = 2.0;
/// Seeing moves even the brightest star by about this variance, in square pixels.
const VARIANCE_FLOOR: f32 = 2e-4;
/// One over the variance of a coefficient's change: it holds where no anchor says otherwise.
const BEND_STIFFNESS: f32 = 10.0;
/// A higher degree must move the anchors by this many pixels RMS...
const LEAST_BEND: f32 = 0.03;
/// ...and explain this many times as much per term as is left per degree of freedom.
const LEAST_BEND_RATIO: f32 = 6.0;

/// Weighted sums of products of the monomials and, in the last two places, the residuals in x and y.
type NormalEquations = [[f32; TERMS + 2]; TERMS + 2];

/// Improves `distortion`, and returns the shift at the frame's centre since the reference.
/// Anchors that disagree are marked as not found.
pub fn agree(
    shape: Shape,
    reference_stars: &[ReferenceStar],
    star_matches: &mut [StarMatch],
    distortion: &mut Distortion,
) -> [f32; 2] {
    let shift = fit(shape, reference_stars, star_matches, distortion);
    // Once the bend is up to date, outliers stand out more clearly.
    if distortion.degree > 0 { fit(shape, reference_stars, star_matches, distortion) } else { shift }
}

fn fit(
    shape: Shape,
    reference_stars: &[ReferenceStar],
    star_matches: &mut [StarMatch],
    distortion: &mut Distortion,
) -> [f32; 2] {
    let place = |n: usize| {
        from_fn(|axis| {
            (reference_stars[n].corner[axis] + PATCH as i32 / 2) as f32 + star_matches[n].offset[axis]
        })
    };
    let found: Vec<(usize, [f32; 2], [f32; 2])> = (0..reference_stars.len())
        .filter(|&n| star_matches[n].found())
        .map(|n| {
            (n, place(n), from_fn(|axis| star_matches[n].offset[axis] - distortion.at(shape, place(n))[axis]))
        })
        .collect();
    let centre: [f32; 2] = from_fn(|axis| median(found.iter().map(|(_, _, shift)| shift[axis])));
    let distance = |[dx, dy]: [f32; 2]| (dx - centre[0]).hypot(dy - centre[1]);
    let typical = median(found.iter().map(|&(_, _, shift)| distance(shift)));
    let tolerance = (AGREEMENT * typical).clamp(LEAST_TOLERANCE, MOST_TOLERANCE);

    let (mut sums, mut agreeing) = ([[0.0; TERMS + 2]; TERMS + 2], 0);
    for (n, place, shift) in found {
        if distance(shift) > tolerance.max(AGREEMENT * reference_stars[n].variance.sqrt()) {
            star_matches[n].gain = 0.0;
            continue;
        }
        let (terms, weight) = (terms_at(shape, place), 1.0 / (reference_stars[n].variance + VARIANCE_FLOOR));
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
    let shift = solve_nested(&mut sums, agreeing, distortion);
    from_fn(|axis| centre[axis] + shift[axis])
}

fn terms_of(degree: u32) -> usize {
    ((degree + 1) * (degree + 2) / 2) as usize
}

/// One Cholesky factorisation solves every degree, and says how much each further term explains.
fn solve_nested(sums: &mut NormalEquations, reference_stars: usize, distortion: &mut Distortion) -> [f32; 2] {
    let (total_weight, squares) = (sums[0][0], sums[TERMS][TERMS] + sums[TERMS + 1][TERMS + 1]);
    for term in 0..TERMS {
        let pivot =
            (sums[term][term] + if term > 0 { BEND_STIFFNESS } else { 0.0 }).max(f32::MIN_POSITIVE).sqrt();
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
    for degree in (1..=3).filter(|&degree| reference_stars >= 2 * terms_of(degree) + 2) {
        let more = terms_of(degree);
        let (gained, left) = (explained(more) - explained(terms), squares - explained(more));
        let needed = gained > LEAST_BEND * LEAST_BEND * total_weight
            && gained * (reference_stars - more) as f32 > LEAST_BEND_RATIO * left * (more - terms) as f32;
        if needed || degree <= distortion.degree {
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
