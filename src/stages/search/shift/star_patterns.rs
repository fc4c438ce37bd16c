//! Recognises a star field after any shift and rotation, from the positions of its stars alone.
//!
//! The scale does not change, so one star in each frame suggests a shift, and two that are equally far apart
//! suggest a rotation too. A suggestion is judged by how unlikely it is to match so many other stars by chance.

use std::f64::consts::PI;

use crate::core::frame::Shape;
use crate::stages::common::motion::{Vector, advance, between, distance_squared, length};

/// The brightest so many stars of each frame suggest motions, and so many are matched.
const SUGGESTING_STARS: usize = 30;
const MATCHED_STARS: usize = 80;
/// Matched stars lie within this share of the frame's diagonal, which leaves room for a lens's distortion, or
/// within this many pixels.
const TOLERANCE_SHARE: f64 = 0.003;
const MIN_TOLERANCE: f64 = 2.0;
/// A match is worth trying if chance would give one as good less often than this, and is certain below this.
const MAX_CHANCE: f64 = 0.1;
const CERTAIN_CHANCE: f64 = 1e-6;
/// A rotation must take this many times the remaining variance per coordinate off the sum of squares (an
/// F-test), and move the stars by this many pixels RMS. Registration finds a smaller one by itself.
const MIN_F_RATIO: f64 = 25.0;
const MIN_ROTATION_PIXELS: f64 = 0.2;

/// A rotation about the origin, and then a shift.
#[derive(Clone, Copy, Debug)]
pub struct RigidMotion {
    sin: f64,
    cos: f64,
    shift: Vector,
}

impl RigidMotion {
    pub fn apply(&self, [x, y]: Vector) -> Vector {
        [self.cos * x - self.sin * y + self.shift[0], self.sin * x + self.cos * y + self.shift[1]]
    }

    /// The shift that takes the first of each pair closest to the second, with a rotation if it `may_turn`.
    fn fitted(pairs: &[[Vector; 2]], may_turn: bool) -> Self {
        let share = 1.0 / pairs.len() as f64;
        let [from, to] =
            [0, 1].map(|end| pairs.iter().fold([0.0; 2], |sum, pair| advance(sum, pair[end], share)));
        let (mut cross, mut dot) = (0.0, 0.0);
        for pair in pairs {
            let ([x, y], [u, v]) = (between(from, pair[0]), between(to, pair[1]));
            (cross, dot) = (cross + x * v - y * u, dot + x * u + y * v);
        }
        let norm = length([cross, dot]);
        let (sin, cos) = if may_turn && norm > 0.0 { (cross / norm, dot / norm) } else { (0.0, 1.0) };
        Self { sin, cos, shift: between(Self { sin, cos, shift: [0.0; 2] }.apply(from), to) }
    }

    /// The same with a rotation only where the pairs call for one, since it has the frames resampled.
    fn simplest(pairs: &[[Vector; 2]]) -> Self {
        let [shifted, turned] = [false, true].map(|may_turn| Self::fitted(pairs, may_turn));
        let squares = |motion: &Self| -> f64 {
            pairs.iter().map(|&[from, to]| distance_squared(motion.apply(from), to)).sum()
        };
        let (gained, count) = (squares(&shifted) - squares(&turned), pairs.len() as f64);
        let is_needed = gained > MIN_ROTATION_PIXELS.powi(2) * count
            && gained * (2.0 * count - 3.0) > MIN_F_RATIO * squares(&turned);
        if is_needed && pairs.len() > 2 { turned } else { shifted }
    }
}

/// How one frame's stars lie among another's.
pub struct PatternMatch {
    /// From the frame to the reference.
    pub motion: RigidMotion,
    /// The frame's stars that it takes onto one of the reference's.
    pub matched: Vec<Vector>,
    /// Whether chance is ruled out, and the motion holds for most of the stars.
    pub is_certain: bool,
}

/// Finds `stars` among those of a `reference` frame. Both are given brightest first.
pub fn match_patterns(stars: &[Vector], reference: &[Vector], shape: Shape) -> Option<PatternMatch> {
    let matcher = PatternMatcher::new(stars, reference, shape);
    let [stars, reference] = [stars, reference].map(|all| &all[..all.len().min(SUGGESTING_STARS)]);
    let shifts = stars.iter().flat_map(|&star| reference.iter().map(move |&other| vec![[star, other]]));
    let [star_pairs, mut reference_pairs] = [stars, reference].map(pairs_of);
    reference_pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let turns = star_pairs.iter().flat_map(|&(distance, [a, b])| {
        let [first, end] = [-matcher.tolerance, matcher.tolerance]
            .map(|margin| reference_pairs.partition_point(|pair| pair.0 < distance + margin));
        reference_pairs[first..end]
            .iter()
            .flat_map(move |&(_, [c, d])| [vec![[a, c], [b, d]], vec![[a, d], [b, c]]])
    });
    let suggestions: Vec<Vec<[Vector; 2]>> = shifts.chain(turns).collect();

    let mut best = (MAX_CHANCE, None);
    for suggestion in &suggestions {
        let (chance, _) = matcher.judge(&RigidMotion::fitted(suggestion, true), suggestion.len());
        if chance * suggestions.len() as f64 >= MAX_CHANCE {
            continue;
        }
        let (chance, found) = matcher.refine(suggestion, suggestions.len());
        if found.is_certain {
            return Some(found);
        } else if chance < best.0 {
            best = (chance, Some(found));
        }
    }
    best.1
}

/// Every two stars with their distance, the brightest first.
fn pairs_of(stars: &[Vector]) -> Vec<(f64, [Vector; 2])> {
    let with_brighter = |n: usize| stars[..n].iter().map(move |&other| [other, stars[n]]);
    (0..stars.len()).flat_map(with_brighter).map(|[a, b]| (length(between(a, b)), [a, b])).collect()
}

struct PatternMatcher<'a> {
    stars: &'a [Vector],
    /// Sorted by column.
    reference: Vec<Vector>,
    size: Vector,
    tolerance: f64,
}

impl<'a> PatternMatcher<'a> {
    fn new(stars: &'a [Vector], reference: &[Vector], shape: Shape) -> Self {
        let mut reference = reference[..reference.len().min(MATCHED_STARS)].to_vec();
        reference.sort_by(|a, b| a[0].total_cmp(&b[0]));
        let size = [shape.width as f64, shape.height as f64];
        let tolerance = MIN_TOLERANCE.max(TOLERANCE_SHARE * length(size));
        Self { stars: &stars[..stars.len().min(MATCHED_STARS)], reference, size, tolerance }
    }

    /// Each star that a motion takes into the reference frame, with the star that lies there if one does.
    fn in_view(&self, motion: &RigidMotion) -> impl Iterator<Item = (Vector, Option<Vector>)> {
        let placed = self.stars.iter().map(|&star| (star, motion.apply(star)));
        placed.filter(|(_, at)| (0..2).all(|axis| (0.0..self.size[axis]).contains(&at[axis]))).map(
            |(star, at)| {
                let first = self.reference.partition_point(|other| other[0] < at[0] - self.tolerance);
                let mut near =
                    self.reference[first..].iter().take_while(|other| other[0] < at[0] + self.tolerance);
                (star, near.find(|&&other| distance_squared(other, at) < self.tolerance.powi(2)).copied())
            },
        )
    }

    /// The chance that unrelated stars match as well, beyond the `given` ones that suggested the motion, and
    /// the share of the stars that match.
    fn judge(&self, motion: &RigidMotion, given: usize) -> (f64, f64) {
        let (in_view, matched) = (self.in_view(motion))
            .fold((0, 0), |(all, matched), (_, other)| (all + 1, matched + usize::from(other.is_some())));
        let covered =
            self.reference.len() as f64 * PI * self.tolerance.powi(2) / (self.size[0] * self.size[1]);
        let expected = in_view as f64 * covered;
        // An upper bound on the tail of a Poisson distribution.
        let chance = (1..=matched.saturating_sub(given)).map(|count| expected / count as f64).product();
        (chance, matched as f64 / in_view.min(self.reference.len()) as f64)
    }

    /// Fits a suggestion to all the stars that it matches, and returns its chance among so many `trials`.
    fn refine(&self, suggestion: &[[Vector; 2]], trials: usize) -> (f64, PatternMatch) {
        let (mut motion, mut pairs) = (RigidMotion::fitted(suggestion, true), Vec::new());
        for _ in 0..3 {
            pairs = self.in_view(&motion).filter_map(|(star, other)| Some([star, other?])).collect();
            motion = RigidMotion::simplest(&pairs);
        }
        let (chance, share) = self.judge(&motion, suggestion.len());
        let (chance, matched) = (chance * trials as f64, pairs.iter().map(|pair| pair[0]).collect());
        (chance, PatternMatch { motion, matched, is_certain: chance < CERTAIN_CHANCE && share >= 0.5 })
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;

    const SHAPE: Shape = Shape { width: 600, height: 400 };

    /// The stars of a field that is larger than the frame, as a frame with this motion shows them.
    fn seen(field: u64, count: usize, angle: f64, shift: Vector) -> Vec<Vector> {
        let (mut sky, mut seeing) = (Pcg64::seed_from_u64(field), Pcg64::seed_from_u64(angle.to_bits()));
        let (sin, cos) = angle.sin_cos();
        let star = |()| {
            let [x, y] = [(); 2].map(|()| sky.random_range(-600.0..600.0));
            let [u, v] = [(); 2].map(|()| seeing.random_range(-0.2..0.2));
            [cos * x - sin * y + 300.0 + shift[0] + u, sin * x + cos * y + 200.0 + shift[1] + v]
        };
        let is_inside = |[x, y]: &Vector| (0.0..600.0).contains(x) && (0.0..400.0).contains(y);
        std::iter::repeat(()).map(star).filter(is_inside).take(count).collect()
    }

    #[test]
    fn a_field_is_recognised_at_any_rotation_and_with_few_of_its_stars() {
        let reference = seen(1, 200, 0.0, [0.0; 2]);
        for (count, angle, shift) in
            [(200, 3.15, [9.0, -14.0]), (200, 1.2, [170.0, 90.0]), (12, 0.02, [3.0, 0.0])]
        {
            let found = match_patterns(&seen(1, count, angle, shift), &reference, SHAPE).unwrap();
            let centre = found.motion.apply(advance([300.0, 200.0], shift, 1.0));
            assert!(found.is_certain && length(between(centre, [300.0, 200.0])) < 0.2, "{angle}: {centre:?}");
            assert!((found.motion.sin + f64::sin(angle)).abs() < 1e-3, "{angle}: {:?}", found.motion);
        }
    }

    #[test]
    fn a_shift_gets_no_rotation() {
        let found = match_patterns(&seen(2, 4, 1e-9, [5.0, 7.0]), &seen(2, 4, 0.0, [0.0; 2]), SHAPE).unwrap();
        assert_eq!(found.motion.sin, 0.0);
        assert!(length(between(found.motion.shift, [-5.0, -7.0])) < 0.3, "{:?}", found.motion);
    }

    #[test]
    fn another_field_is_not_taken_for_the_same() {
        for field in 2..6 {
            let found = match_patterns(&seen(field, 100, 0.0, [0.0; 2]), &seen(1, 100, 0.0, [0.0; 2]), SHAPE);
            assert!(found.is_none_or(|found| !found.is_certain && found.matched.len() < 12), "{field}");
        }
    }
}
