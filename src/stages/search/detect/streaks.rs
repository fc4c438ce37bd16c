//! Line filters: is a peak part of a streak? Mirrors `kernels/detect/streaks.cuh`.
//!
//! The significance image is already filtered with the stars' profile, so its mean along a segment
//! is the matched filter for a streak of that length. Running line filters over the whole frame would
//! cost more than all other stages together; but a streak that can be found at all has peaks of its
//! own, so lines are tried through those only.

use std::array::from_fn;
use std::f32::consts::PI;

use super::lines::{LONGEST_REACH, LineSampling, StreakLine, StreakSegment, best_stretches, sample, stretch};
use crate::stages::common::image_view::ImageView;

/// Directions that are tried through every peak...
const ANGLES: usize = 16;
/// ...with this many samples each way, this many filter sigmas apart.
const FIRST_STEPS: usize = 6;
const FIRST_STRIDE: f32 = 1.5;
/// The significance of such a line that makes it worth refining.
const PROMISING: f32 = 5.0;
/// The least significance of a streak: it had many more places and shapes to come from than a point.
const LEAST_STREAK: f32 = 6.0;
/// A streak is this many times as significant as the worst line through its peak, which a blob is not.
const ELONGATION: f32 = 1.12;
/// This many filter sigmas to either side, a streak has faded to below this share; a cloud's edge has not.
const FLANK: f32 = 4.0;
const FLANK_SHARE: f32 = 0.4;
/// A streak's middle third has at least this share of its mean brightness; two points in a row don't.
const MIDDLE_SHARE: f32 = 0.75;
/// Close points fill that third. They are told by a peak at least this many filter sigmas to either side of the
/// middle: together this many times as significant as the streak, with less than this share of their height between.
const PAIR_GAP: f32 = 1.5;
const PAIR_ADVANTAGE: f32 = 1.1;
const PAIR_DIP: f32 = 0.8;
/// No place on it is brighter than this many times its mean plus some sigma, as a cosmic ray would be.
const MOST_UNEVEN: f32 = 2.0;
const UNEVEN_SIGMA: f32 = 3.0;
/// Each end is tried at this many places across the line, these many filter sigmas apart.
const NUDGES: usize = 5;
const COARSE_NUDGE: f32 = 0.5;
const FINE_NUDGE: f32 = 0.2;
const MOST_ROUNDS: usize = 5;

/// Searches one significance image.
pub struct StreakFinder<'a> {
    score: ImageView<'a>,
    /// The sigma of the filter that made it, in pixels.
    sigma: f32,
    directions: [[f32; 2]; ANGLES],
    /// For the first look, and for refining.
    coarse: LineSampling,
    fine: LineSampling,
}

impl<'a> StreakFinder<'a> {
    /// For an image that a filter of this sigma has made.
    pub fn new(score: ImageView<'a>, sigma: f32) -> Self {
        let directions = from_fn(|angle| {
            let (sin, cos) = (PI * angle as f32 / ANGLES as f32).sin_cos();
            [cos, sin]
        });
        Self {
            score,
            sigma,
            directions,
            coarse: LineSampling::new(FIRST_STRIDE * sigma, sigma),
            fine: LineSampling::new(1.0, sigma),
        }
    }

    /// The streak through a peak, if there is one. `scatter` is the image's noise there.
    pub fn trace(&self, peak: [f32; 2], scatter: f32) -> Option<StreakSegment> {
        let fan: [StreakLine; ANGLES] =
            from_fn(|angle| StreakLine { origin: peak, direction: self.directions[angle] });
        let fan = best_stretches(self.score, &fan, FIRST_STEPS, &self.coarse);
        let worst = fan.iter().fold(f32::INFINITY, |worst, line| worst.min(line.significance));
        let mut best = most_significant(fan)?;
        if best.significance < (PROMISING * scatter).max(ELONGATION.sqrt() * worst) {
            return None;
        }
        for _ in 0..MOST_ROUNDS {
            let before = best.reach;
            best = self.refined(best, COARSE_NUDGE)?;
            if best.reach < 1.2 * before + 1.0 {
                break;
            }
        }
        let line = self.refined(best, FINE_NUDGE)?;
        let (mean, highest) = self.survey(line, 0.0, 1.0);
        let narrow =
            [-FLANK, FLANK].iter().all(|&aside| self.survey(line, aside, 1.0).0 < FLANK_SHARE * mean);
        let unbroken = self.survey(line, 0.0, 1.0 / 3.0).0 > MIDDLE_SHARE * mean;
        let even = highest < MOST_UNEVEN * mean + UNEVEN_SIGMA * scatter;
        let significant = line.significance >= (LEAST_STREAK * scatter).max(ELONGATION * worst);
        (significant && narrow && unbroken && even && !self.is_pair(line)).then_some(line)
    }

    /// Whether two points, one to either side of a segment's middle, explain it better.
    fn is_pair(&self, line: StreakSegment) -> bool {
        let gap = PAIR_GAP * self.sigma;
        let reach = 0.5 * (line.reach - gap).max(0.0);
        let [behind, ahead] = [-(gap + reach), gap + reach].map(|along| {
            let centre = from_fn(|axis| line.centre[axis] + along * line.direction[axis]);
            self.survey(StreakSegment { centre, reach, ..line }, 0.0, 1.0).1
        });
        let (middle, _) = self.survey(line, 0.0, 0.0);
        behind.hypot(ahead) > PAIR_ADVANTAGE * line.significance && middle < PAIR_DIP * 0.5 * (behind + ahead)
    }

    /// The image's mean and maximum over this share of a segment, moved sideways by this many filter sigmas.
    fn survey(&self, line: StreakSegment, aside: f32, share: f32) -> (f32, f32) {
        let ([x, y], [dx, dy], aside) = (line.centre, line.direction, aside * self.sigma);
        let steps = (share * line.reach + 0.25) as i32;
        let at = |along: f32| {
            sample(self.score, &[x + along * dx - aside * dy], &[y + along * dy + aside * dx])[0]
        };
        let samples = (-steps..=steps).map(|step| at(step as f32));
        let (sum, highest) =
            samples.fold((0.0, 0.0), |(sum, highest), value| (sum + value, value.max(highest)));
        (sum / (2 * steps + 1) as f32, highest)
    }

    /// How many times more light a streak holds than a point with the same mean significance.
    pub fn stretch(&self, length: f32) -> f32 {
        stretch(length, self.sigma)
    }

    /// The best of the lines whose ends lie a little to either side, each free to grow.
    fn refined(&self, line: StreakSegment, nudge: f32) -> Option<StreakSegment> {
        let ([x, y], [dx, dy], lever) = (line.centre, line.direction, line.reach.max(2.0 * self.sigma));
        let steps = (2.0 * lever + 4.0).min(LONGEST_REACH) as usize;
        let trials: [StreakLine; NUDGES * NUDGES] = from_fn(|trial| {
            let [back, front] = [trial % NUDGES, trial / NUDGES]
                .map(|n| (n as f32 - (NUDGES / 2) as f32) * nudge * self.sigma);
            let (aside, turn) = (0.5 * (front + back), 0.5 * (front - back) / lever);
            let direction = [dx - dy * turn, dy + dx * turn].map(|part| part / (1.0 + turn * turn).sqrt());
            StreakLine { origin: [x - dy * aside, y + dx * aside], direction }
        });
        most_significant(best_stretches(self.score, &trials, steps, &self.fine))
    }
}

/// Ties go to the first.
fn most_significant(lines: impl IntoIterator<Item = StreakSegment>) -> Option<StreakSegment> {
    lines.into_iter().reduce(|best, line| if line.significance > best.significance { line } else { best })
}
