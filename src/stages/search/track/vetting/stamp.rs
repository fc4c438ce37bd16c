//! A small image around a candidate, and what can be measured on one.
//!
//! The linker has a few microseconds for each measurement, so all of them work on whole rows without branches.

use std::array::from_fn;
use std::ops::Range;

use multiversion::multiversion;

use crate::core::cutout::Cutout;
use crate::core::statistics::{SIGMAS_PER_MAD, from_sortable, sortable};
use crate::stages::common::image_view::{at_least, median, or_zero};
use crate::stages::common::moments::{GaussianEllipse, gaussian};

const SIDE: usize = Cutout::SIDE;
/// The pixel that holds the candidate.
pub const MIDDLE: [f32; 2] = [(SIDE / 2) as f32; 2];
/// A line from the middle can be followed for this many pixels in any direction.
const RAY_LENGTH: usize = SIDE / 2 - 1;
/// A Gaussian is taken for zero from this many sigmas on.
const GAUSSIAN_RADIUS: f32 = 4.0;
/// A fit ends after so many rounds, or when its covariance changes by less than this share.
const FIT_ROUNDS: usize = 12;
const CONVERGED: f32 = 0.02;
const COLUMNS: [f32; SIDE] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// Pixels in units of the noise, row after row; NaN where blank.
#[derive(Clone)]
pub struct Stamp(pub [f32; Cutout::PIXELS]);

impl Stamp {
    /// Each pixel's median, if most of the stamps have it. Stars that pass by leave no trace in it.
    pub fn median_of<'a>(stamps: impl Iterator<Item = &'a Self>) -> Self {
        let (mut sorted, mut known) = (Vec::from_iter(stamps.cloned()), [0; Cutout::PIXELS]);
        // An insertion sort of all pixels at once, with the blanks last.
        for end in 0..sorted.len() {
            let (earlier, [stamp, ..]) = sorted.split_at_mut(end) else { break };
            for (value, known) in stamp.0.iter_mut().zip(&mut known) {
                *known += u32::from(!value.is_nan());
                *value = if value.is_nan() { f32::INFINITY } else { *value };
            }
            for lower in earlier {
                for (low, high) in lower.0.iter_mut().zip(&mut stamp.0) {
                    (*low, *high) = (if *high < *low { *high } else { *low }, at_least(*low, *high));
                }
            }
        }
        Self(from_fn(|pixel| match known[pixel] as usize {
            known if 2 * known < sorted.len().max(1) => f32::NAN,
            known => 0.5 * (sorted[(known - 1) / 2].0[pixel] + sorted[known / 2].0[pixel]),
        }))
    }

    /// Combines two stamps pixel by pixel.
    pub fn zip(&self, other: &Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|pixel| combine(self.0[pixel], other.0[pixel])))
    }

    /// Gives each pixel a new value, from its column and row and its present one.
    pub fn map(&self, new: impl Fn([f32; 2], f32) -> f32) -> Self {
        let mut mapped = self.clone();
        for (row, y) in mapped.0.as_chunks_mut::<SIDE>().0.iter_mut().zip(COLUMNS) {
            row.iter_mut().zip(COLUMNS).for_each(|(value, x)| *value = new([x, y], *value));
        }
        mapped
    }

    /// The sums of `terms` over the pixels in these rows that are not blank, given their column, row and value.
    #[inline(always)]
    fn sums<const N: usize>(
        &self,
        rows: Range<usize>,
        terms: impl Fn([f32; 2], f32) -> [f32; N],
    ) -> [f32; N] {
        let mut by_column = [[0.0; SIDE]; N];
        for y in rows {
            let row = &self.0.as_chunks::<SIDE>().0[y];
            for x in 0..SIDE {
                for (sums, term) in by_column.iter_mut().zip(terms([COLUMNS[x], COLUMNS[y]], row[x])) {
                    sums[x] += if row[x].is_nan() { 0.0 } else { term };
                }
            }
        }
        by_column.map(|sums| sums.iter().sum())
    }

    /// The sum of the pixels that are not blank.
    pub fn sum(&self) -> f32 {
        self.sums(0..SIDE, |_, value| [value])[0]
    }

    /// The pixel in this column and row.
    pub fn at(&self, [x, y]: [f32; 2]) -> f32 {
        self.0[y as usize * SIDE + x as usize]
    }

    /// Of the pixels that are not blank.
    pub fn median(&self) -> f32 {
        let known = self.0.iter().filter(|value| !value.is_nan()).count();
        let mut keys = self.0.map(|value| if value.is_nan() { i32::MAX } else { sortable(value) });
        from_sortable(*keys.select_nth_unstable(known / 2).1)
    }

    /// The standard deviation of the pixels, to judge by the half nearest to their median.
    pub fn scatter(&self) -> f32 {
        let level = self.median();
        SIGMAS_PER_MAD * self.map(|_, value| (value - level).abs()).median()
    }

    /// The highest pixel within `radius` of the middle, above the median.
    pub fn height(&self, radius: f32) -> f32 {
        let is_near = |[x, y]: [f32; 2]| (x - MIDDLE[0]).powi(2) + (y - MIDDLE[1]).powi(2) <= radius * radius;
        let near = self.map(|at, value| if is_near(at) { value } else { f32::NAN });
        near.0.into_iter().filter(|value| !value.is_nan()).fold(f32::NAN, f32::max) - self.median()
    }

    /// Smoothed by a Gaussian. Blanks stay blank.
    pub fn smoothed(&self, sigma: f32) -> Self {
        let taps = COLUMNS.map(|distance| gaussian((distance / sigma).powi(2)));
        // Each pass smooths the columns, and turns them into rows.
        let pass = |plane: [f32; Cutout::PIXELS]| {
            let smoothed: [[f32; SIDE]; SIDE] = from_fn(|y| {
                let rows = plane.as_chunks::<SIDE>().0.iter().enumerate();
                rows.fold([0.0; SIDE], |sums, (other, row)| {
                    from_fn(|x| sums[x] + taps[other.abs_diff(y)] * row[x])
                })
            });
            from_fn(|n| smoothed[n % SIDE][n / SIDE])
        };
        let [sums, weights] =
            [self.0.map(or_zero), self.0.map(|value| f32::from(!value.is_nan()))].map(pass).map(pass);
        Self(from_fn(|n| if self.0[n].is_nan() { f32::NAN } else { sums[n] / weights[n] }))
    }

    /// Where a second patch lies, of this `sigma` like the one at the middle, with a dip between the two. It is at
    /// `least` this high.
    pub fn second_peak(&self, sigma: f32, least: f32) -> Option<[f32; 2]> {
        let level = self.median();
        let is_apart =
            |[x, y]: [f32; 2]| (x - MIDDLE[0]).powi(2) + (y - MIDDLE[1]).powi(2) > (2.5 * sigma).powi(2);
        let apart = self.map(|at, value| if is_apart(at) { or_zero(value - level) } else { 0.0 });
        let pixel = (0..Cutout::PIXELS).max_by(|&a, &b| apart.0[a].total_cmp(&apart.0[b]))?;
        let (peak, height) = ([COLUMNS[pixel % SIDE], COLUMNS[pixel / SIDE]], apart.0[pixel]);
        let distance = (peak[0] - MIDDLE[0]).hypot(peak[1] - MIDDLE[1]);
        let light = |along, across| {
            self.sample(from_fn(|axis| (peak[axis] - MIDDLE[axis]) / distance), along, across) - level
        };
        let is_compact =
            [-2.0, 2.0].into_iter().all(|side| or_zero(light(distance, side * sigma)) < 0.3 * height);
        (height > least && is_compact && light(0.5 * distance, 0.0) < 0.9 * height.min(light(0.0, 0.0)))
            .then_some(peak)
    }

    /// With what is nearer to `peak` than to the middle replaced by what lies opposite.
    pub fn without(&self, peak: [f32; 2]) -> Self {
        let distance_squared = |[x, y]: [f32; 2], to: [f32; 2]| (x - to[0]).powi(2) + (y - to[1]).powi(2);
        let opposite =
            |at: [f32; 2]| self.at(from_fn(|axis| (2.0 * MIDDLE[axis] - at[axis]).min(COLUMNS[SIDE - 1])));
        self.map(
            |at, value| {
                if distance_squared(at, peak) < distance_squared(at, MIDDLE) { opposite(at) } else { value }
            },
        )
    }

    /// The value so far `along` a direction from the middle and so far `across` it; NaN outside.
    fn sample(&self, [cos, sin]: [f32; 2], along: f32, across: f32) -> f32 {
        let [x, y] = [MIDDLE[0] + along * cos - across * sin, MIDDLE[1] + along * sin + across * cos];
        if [x, y].iter().any(|at| !(0.0..=(SIDE - 1) as f32).contains(at)) {
            return f32::NAN;
        }
        let [left, top] = [x, y].map(|at| (at as usize).min(SIDE - 2));
        let mix = |from: f32, to: f32, share: f32| from + share * (to - from);
        let row = |row: usize| mix(self.0[row * SIDE + left], self.0[row * SIDE + left + 1], x - left as f32);
        mix(row(top), row(top + 1), y - top as f32)
    }

    /// By how much what lies `flank` pixels to one side of a direction usually exceeds what lies to the other.
    pub fn step(&self, direction: [f32; 2], flank: f32) -> f32 {
        let across = |along| self.sample(direction, along, flank) - self.sample(direction, along, -flank);
        median((-6..=6).map(|along| across(along as f32)))
    }

    /// At each step from the middle along a direction, the height above what lies `flank` pixels to either side.
    pub fn crest(&self, direction: [f32; 2], flank: f32) -> [f32; RAY_LENGTH + 1] {
        from_fn(|step| {
            let [left, middle, right] =
                [-flank, 0.0, flank].map(|across| self.sample(direction, step as f32, across));
            // `min` passes over a side that is outside.
            middle - if (left + right).is_nan() { left.min(right) } else { left.midpoint(right) }
        })
    }

    /// The elliptical Gaussian on a flat sky that fits, starting from this `sigma`, and its amplitude; `None` unless it
    /// lies at the middle.
    pub fn fit(&self, sigma: f32) -> Option<(GaussianEllipse, f32)> {
        let (mut ellipse, mut level, mut amplitude) =
            (GaussianEllipse::round(MIDDLE, sigma), self.median(), 0.0);
        for _ in 0..FIT_ROUNDS {
            let light = self.map(|_, value| or_zero(value - level));
            let rows = COLUMNS.into_iter().zip(light.0.as_chunks::<SIDE>().0);
            let Some((next, _)) = ellipse.refined(&COLUMNS, rows) else { break };
            let change = (0..3).map(|n| (next.covariance[n] - ellipse.covariance[n]).abs()).sum::<f32>();
            ellipse = next;
            (amplitude, level, _) = self.regress(0..SIDE, |at| ellipse.height(at));
            if change < CONVERGED * ellipse.variances()[1] {
                break;
            }
        }
        (amplitude > 0.0 && ellipse.height(MIDDLE) > 0.5).then_some((ellipse, amplitude))
    }

    /// The amplitude and the flat sky that fit a `model`, which is zero outside these rows, and the sum of its squares
    /// about its mean.
    #[inline(always)]
    fn regress(&self, rows: Range<usize>, model: impl Fn([f32; 2]) -> f32) -> (f32, f32, f32) {
        let [count, light] = self.sums(0..SIDE, |_, value| [1.0, value]);
        let [sum, squares, products] = self.sums(rows, |at, value| {
            let model = model(at);
            [model, model * model, model * value]
        });
        let energy = squares - sum * sum / count;
        let amplitude = (products - sum * light / count) / energy;
        (amplitude, (light - amplitude * sum) / count, energy)
    }
}

/// The significance in a stamp of a Gaussian that is drawn out by `reach` to either side of its centre.
#[multiversion(targets("x86_64+avx2"))]
pub fn significance(stamp: &Stamp, centre: [f32; 2], reach: [f32; 2], sigma: f32) -> f32 {
    // A pixel's own width adds to that of the light.
    let variance = sigma * sigma + 1.0 / 12.0;
    let extent = reach[1].abs() + GAUSSIAN_RADIUS * variance.sqrt();
    let rows = (centre[1] - extent + 1.0) as usize..SIDE.min((centre[1] + extent + 1.0) as usize);
    let (per_reach, per_variance) =
        (1.0 / (reach[0].powi(2) + reach[1].powi(2)).max(f32::EPSILON), 1.0 / variance);
    let (amplitude, _, energy) = stamp.regress(rows, |[x, y]| {
        let (dx, dy) = (x - centre[0], y - centre[1]);
        let along = ((dx * reach[0] + dy * reach[1]) * per_reach).clamp(-1.0, 1.0);
        gaussian(((dx - along * reach[0]).powi(2) + (dy - along * reach[1]).powi(2)) * per_variance)
    });
    or_zero(amplitude * energy.sqrt())
}
