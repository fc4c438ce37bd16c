//! A small image around a candidate, and what can be measured on one.

use std::array::from_fn;

use crate::core::cutout::Cutout;
use crate::core::frame::distance_to_segment;
use crate::stages::common::image_view::{median, or_zero};
use crate::stages::common::moments::GaussianEllipse;

const SIDE: usize = Cutout::SIDE;
/// The pixel that holds the candidate.
pub const MIDDLE: [f32; 2] = [(SIDE / 2) as f32; 2];
/// A line from the middle can be followed for this many pixels in any direction.
const RAY_LENGTH: usize = SIDE / 2 - 1;
/// A Gaussian is taken for zero from four sigma on.
const FAINTEST_POWER: f32 = 8.0;
const FIT_ROUNDS: usize = 12;

/// Pixels in units of the noise, row after row; NaN where blank.
#[derive(Clone)]
pub struct Stamp(pub [f32; Cutout::PIXELS]);

impl Stamp {
    /// Each pixel's median, if most of the stamps have it. Stars that pass by leave no trace in it.
    pub fn median_of<'a>(stamps: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let (count, mut values) = (stamps.clone().count(), Vec::new());
        Self(from_fn(|pixel| {
            values.clear();
            values.extend(stamps.clone().map(|stamp| stamp.0[pixel]).filter(|value| !value.is_nan()));
            values.sort_unstable_by(f32::total_cmp);
            match values.len() {
                known if 2 * known < count.max(1) => f32::NAN,
                known => values[(known - 1) / 2].midpoint(values[known / 2]),
            }
        }))
    }

    /// Combines two stamps pixel by pixel.
    pub fn zip(&self, other: &Self, combine: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|pixel| combine(self.0[pixel], other.0[pixel])))
    }

    /// The column, row and value of each pixel that is not blank.
    pub fn pixels(&self) -> impl Iterator<Item = ([f32; 2], f32)> + Clone {
        let placed =
            (0..).zip(self.0).map(|(n, value): (usize, _)| ([n % SIDE, n / SIDE].map(|at| at as f32), value));
        placed.filter(|(_, value)| !value.is_nan())
    }

    /// The pixel at one of the positions that [`Self::pixels`] gives.
    pub fn at(&self, [x, y]: [f32; 2]) -> f32 {
        self.0[y as usize * SIDE + x as usize]
    }

    pub fn median(&self) -> f32 {
        median(self.0)
    }

    /// The standard deviation of the pixels, to judge by the half nearest to their median.
    pub fn scatter(&self) -> f32 {
        let level = self.median();
        1.4826 * median(self.0.map(|value| (value - level).abs()))
    }

    /// The highest pixel within `radius` of the middle, above the median.
    pub fn height(&self, radius: f32) -> f32 {
        let near = self.pixels().filter(|([x, y], _)| (x - MIDDLE[0]).hypot(y - MIDDLE[1]) <= radius);
        near.map(|(_, value)| value).fold(f32::NAN, f32::max) - self.median()
    }

    /// Smoothed by a Gaussian. Blanks stay blank.
    pub fn smoothed(&self, sigma: f32) -> Self {
        let taps: [f32; SIDE] = from_fn(|distance| (-0.5 * (distance as f32 / sigma).powi(2)).exp());
        // Each pass smooths the rows, and turns them into columns.
        let pass = |plane: [f32; Cutout::PIXELS]| {
            from_fn(|n| {
                (0..SIDE).map(|x| taps[x.abs_diff(n / SIDE)] * plane[n % SIDE * SIDE + x]).sum::<f32>()
            })
        };
        let [sums, weights] =
            [self.0.map(or_zero), self.0.map(|value| f32::from(!value.is_nan()))].map(pass).map(pass);
        Self(from_fn(|n| if self.0[n].is_nan() { f32::NAN } else { sums[n] / weights[n] }))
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

    /// The usual values along a direction: `flank` pixels to one side of the middle, through it, and to the other.
    pub fn cross_section(&self, direction: [f32; 2], flank: f32) -> [f32; 3] {
        [-flank, 0.0, flank]
            .map(|across| median((-4..=4).map(|along| self.sample(direction, along as f32, across))))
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

    /// The significance of a Gaussian that is drawn out by `reach` to either side of its centre.
    pub fn significance(&self, centre: [f32; 2], reach: [f32; 2], sigma: f32) -> f32 {
        // A pixel's own width adds to that of the light.
        let variance = sigma * sigma + 1.0 / 12.0;
        let extent = reach.map(|part| part.abs() + (2.0 * FAINTEST_POWER * variance).sqrt());
        let model = |[x, y]: [f32; 2]| {
            if (x - centre[0]).abs() > extent[0] || (y - centre[1]).abs() > extent[1] {
                return 0.0;
            }
            let offset = [x - centre[0], y - centre[1]].map(f64::from);
            let distance = distance_to_segment(offset, reach.map(f64::from)) as f32;
            let power = 0.5 * distance * distance / variance;
            if power < FAINTEST_POWER { (-power).exp() } else { 0.0 }
        };
        let (amplitude, _, energy) = regress(self.pixels().map(|(at, value)| (model(at), value)));
        or_zero(amplitude * energy.sqrt())
    }

    /// The elliptical Gaussian on a flat sky that fits the light near the middle, starting from this `sigma`.
    pub fn fit(&self, sigma: f32) -> Option<StampFit> {
        let (mut ellipse, mut level, mut amplitude) =
            (GaussianEllipse::round(MIDDLE, sigma), self.median(), 0.0);
        for _ in 0..FIT_ROUNDS {
            let Some((next, _)) = ellipse.refined(self.pixels().map(|(at, value)| (at, value - level)))
            else {
                break;
            };
            ellipse = next;
            (amplitude, level, _) = regress(self.pixels().map(|(at, value)| (ellipse.height(at), value)));
        }
        (amplitude > 0.0).then_some(StampFit { ellipse, amplitude })
    }
}

/// A patch of light on a flat sky.
pub struct StampFit {
    pub ellipse: GaussianEllipse,
    pub amplitude: f32,
}

/// The slope and the intercept of the line through these points, and the sum of the squares of x about its mean.
fn regress(points: impl Iterator<Item = (f32, f32)>) -> (f32, f32, f32) {
    let mut sums = [0.0; 5];
    for (x, y) in points {
        sums.iter_mut().zip([1.0, x, y, x * x, x * y]).for_each(|(sum, term)| *sum += term);
    }
    let [count, x, y, xx, xy] = sums;
    let energy = xx - x * x / count;
    let slope = (xy - x * y / count) / energy;
    (slope, (y - slope * x) / count, energy)
}
