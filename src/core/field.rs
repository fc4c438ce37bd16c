//! Where on the sky a camera looked, and when.

use std::array::from_fn;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sofars::vm::{pdp, pn, ppp, sepp};

use super::identity::PredictedPass;
use super::linear_system::solve;
use super::pose::{TERMS, monomials};
use super::wcs::{SkyDirection, east_and_north, ra_dec, toward};

/// Degrees from the centre. A fisheye's corners are further out, and see no sky.
const MAX_RADIUS: f64 = 100.0;
/// The numbers of a [`FieldSpan::map`].
pub const MAP_LENGTH: usize = 2 * 4 * TERMS;

/// One place in a frame.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FieldSample {
    /// NaN beyond a fisheye's horizon.
    pub direction: SkyDirection,
    /// Its column and row, as shares of the frame's width and height.
    pub in_frame: [f64; 2],
    /// As `Pose::to_stars` gives it.
    pub among_stars: [f64; 2],
}

/// A run of searched frames over which the field stood still or moved evenly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FieldSpan {
    pub sequence: u32,
    /// From the start of its first exposure to the end of its last.
    pub times: [Timestamp; 2],
    /// The latitude, longitude and height.
    pub site: Option<[f64; 3]>,
    pub limiting_magnitude: Option<f64>,
    /// The centre and the radius of a circle that holds the field throughout, in degrees.
    pub ra_dec: [f64; 2],
    pub radius: f64,
    /// For its start and for its end, four cubics of a place in that circle. They give a [`FieldSample`]'s positions.
    pub map: Vec<f64>,
}

/// Some spans of one sequence, and the known objects that crossed them.
pub struct FieldSurvey {
    pub spans: Vec<FieldSpan>,
    pub passes: Vec<PredictedPass>,
}

impl FieldSpan {
    /// From samples of its first and last frames. It has no site and no limiting magnitude.
    pub fn fitted(sequence: u32, times: [Timestamp; 2], ends: [&[FieldSample]; 2]) -> Option<Self> {
        let all = || ends.into_iter().flatten().map(|sample| sample.direction);
        let centre =
            pn(&ppp(&ends[0].get(ends[0].len() / 2)?.direction, &ends[1].get(ends[1].len() / 2)?.direction))
                .1;
        let widest = all().map(|direction| sepp(&centre, &direction).to_degrees()).fold(0.0, f64::max);
        // Where the frame reaches beyond its solution, the outermost samples fall short of the horizon.
        let radius =
            if all().any(|direction| direction[0].is_nan()) { 1.2 * widest } else { widest }.min(MAX_RADIUS);
        let (site, limiting_magnitude) = (None, None);
        let mut span = Self {
            sequence,
            times,
            site,
            limiting_magnitude,
            ra_dec: ra_dec(&centre),
            radius,
            map: Vec::new(),
        };
        for samples in ends {
            let terms = Vec::from_iter(
                samples.iter().filter_map(|sample| Some((span.terms(&sample.direction)?, sample))),
            );
            let mut normal = [[0.0; TERMS + 1]; TERMS];
            for (row, column) in (0..TERMS * TERMS).map(|n| (n / TERMS, n % TERMS)) {
                normal[row][column] = terms.iter().map(|(terms, _)| terms[row] * terms[column]).sum();
            }
            for value in 0..4 {
                let of = |sample: &FieldSample| [sample.in_frame, sample.among_stars].as_flattened()[value];
                let mut system = normal;
                for (row, equation) in system.iter_mut().enumerate() {
                    equation[TERMS] = terms.iter().map(|(terms, sample)| terms[row] * of(sample)).sum();
                }
                span.map.extend(solve(system.as_flattened_mut(), TERMS)?);
            }
        }
        span.map.iter().all(|number| number.is_finite()).then_some(span)
    }

    pub fn seconds(&self) -> f64 {
        self.times[1].duration_since(self.times[0]).as_secs_f64()
    }

    /// Where a direction lies among the stars, if it is in the frame so many seconds after the start.
    pub fn locate(&self, direction: &SkyDirection, seconds: f64) -> Option<[f64; 2]> {
        let (terms, share) = (self.terms(direction)?, seconds / self.seconds().max(f64::MIN_POSITIVE));
        let cubics = self.map.as_chunks::<TERMS>().0;
        let at =
            |cubic: usize| cubics[cubic].iter().zip(terms).map(|(factor, term)| factor * term).sum::<f64>();
        let [across, down, x, y] = from_fn(|value| (1.0 - share) * at(value) + share * at(4 + value));
        [across, down].iter().all(|share| (0.0..=1.0).contains(share)).then_some([x, y])
    }

    /// The monomials of a direction's place in the circle, in the equidistant projection; `None` if it is outside.
    fn terms(&self, direction: &SkyDirection) -> Option<[f64; TERMS]> {
        let [east, north] = east_and_north(self.ra_dec).map(|axis| pdp(&axis, direction));
        let centre = toward(self.ra_dec);
        let sine = east.hypot(north).max(f64::MIN_POSITIVE);
        let share = sine.atan2(pdp(&centre, direction)).to_degrees() / self.radius;
        (share <= 1.001 && !east.is_nan()).then(|| monomials([east, north].map(|part| part / sine * share)))
    }
}
