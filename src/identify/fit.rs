//! How well one orbit accounts for a track's place and motion.
//!
//! The misses in both are weighed by their errors with Student's distribution, since an orbit is now and then far
//! worse than is usual. That density is set against the density of objects that no file lists.

use std::f64::consts::TAU;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sofars::consts::{DAS2R, DD2R, DR2AS};
use sofars::vm::{pdp, pm, pmp, pn, ppp, pxp, sepp};

use crate::core::frame::{Track, TrackMethod};
use crate::core::identity::{KnownObject, ObjectKind};
use crate::core::statistics::{evenly_spaced, median};
use crate::core::wcs::{SkyDirection, east_and_north, ra_dec};
use crate::orbits::{Ephemeris, Observer, Orbit, Prediction, ViewCone};

/// How far a clock is taken to be off, in seconds, unless the user says.
pub const DEFAULT_CLOCK_ERROR: f64 = 0.5;
/// The most points of a track that are compared.
const MAX_SAMPLES: usize = 24;
/// They count as no more than this many.
const INDEPENDENT_SAMPLES: f64 = 6.0;
/// What a plate solution may be off by without saying so: as a whole, and from frame to frame.
const SOLUTION_ERRORS: [f64; 2] = [1.0 * DAS2R, 0.3 * DAS2R];
/// The share of a clock's error that is taken to change from frame to frame, until a track's scatter shows better.
const CLOCK_JITTER: f64 = 0.5;
/// The share by which a rate may be off through the frames' cadence.
const RATE_ERROR: f64 = 0.002;
/// Orbits are looked for up to this many of a track's standard errors away.
const SEARCH_SIGMAS: f64 = 6.0;
/// Of Student's distribution.
const FREEDOM: f64 = 4.0;
/// A fit that misses by more standard errors than this, all together, gives a candidate and no name.
const MAX_NAMING_SIGMAS: f64 = 7.0;
/// No orbit is tried with a delay of more standard errors than this.
const MAX_DELAY_SIGMAS: f64 = 30.0;
/// A fit with lower odds is forgotten.
const MIN_ODDS: f64 = 0.01;
/// An asteroid may be this many magnitudes brighter than predicted without raising doubt.
const MAGNITUDE_SLACK: f32 = 1.5;
/// A streak may be this much longer than its orbit has it.
const STREAK_SLACK: f64 = 1.3;
/// Tracks this many seconds apart may still show that they are of two objects.
const RIVAL_SECONDS: f64 = 60.0;

/// The share of a constellation, or of the geostationary belt, that no file lists.
const UNLISTED_SHARE: f64 = 0.1;

/// The objects that no file lists, which a track may be in place of a known one.
struct UnlistedPopulation {
    /// In a steradian.
    density: f64,
    /// How much their rates differ from a known one's: a share of it, and radians a second.
    rate_spread: [f64; 2],
    /// So many of them move alike that a track further than this from a prediction gets no name.
    max_offset: f64,
}

const UNLISTED_SATELLITES: UnlistedPopulation =
    UnlistedPopulation { density: 0.1 / (DD2R * DD2R), rate_spread: [0.5, DAS2R], max_offset: TAU };
const UNLISTED_ASTEROIDS: UnlistedPopulation = UnlistedPopulation {
    density: 30.0 / (DD2R * DD2R),
    rate_spread: [0.3, 0.05 * DAS2R / 60.0],
    max_offset: 60.0 * DAS2R,
};

/// One orbit's account of a track.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OrbitFit {
    pub object: KnownObject,
    /// How much likelier the track is to be of that object than of an unlisted one.
    pub odds: f64,
    /// Whether it is close enough to give a name.
    pub is_close: bool,
    /// Arcseconds from the prediction.
    pub offset: f64,
    /// Seconds behind the orbit.
    pub delay: f64,
    /// The track's middle, and the seconds from there to its further end.
    time: Timestamp,
    reach: f64,
    /// The miss along and across the track, and its measurement's error, both over the orbit's error.
    miss: [f64; 2],
    miss_error: [f64; 2],
    /// As [`Prediction::error_drift`].
    drift: f64,
}

impl OrbitFit {
    /// Whether two tracks that fit one orbit are in different places at once, and so not both of its object.
    pub fn excludes(&self, other: &Self) -> bool {
        let apart = self.time.duration_since(other.time).as_secs_f64().abs();
        let differs = |axis: usize| {
            let (own, others) = (self.miss[axis], other.miss[axis]);
            let drift = 3.0 * self.drift.max(other.drift) * apart * (1.0 + own.abs().min(others.abs()));
            (own - others).abs() > 4.0 * self.miss_error[axis].hypot(other.miss_error[axis]) + drift
        };
        apart < self.reach + other.reach + RIVAL_SECONDS && (differs(0) || differs(1))
    }
}

/// A measured direction.
#[derive(Clone, Copy)]
struct ArcSample {
    /// Since the arc's middle.
    seconds: f64,
    direction: SkyDirection,
}

/// A track on the sky. Angles are in radians.
pub struct ObservedArc {
    /// That of the middle sample.
    time: Timestamp,
    observer: Observer,
    middle: SkyDirection,
    samples: Vec<ArcSample>,
    /// Of its great circle.
    pole: SkyDirection,
    /// Of each sample along each axis.
    error: f64,
    clock_error: f64,
    /// Whether the samples are the two ends of a lone streak, in either order.
    is_streak: bool,
    /// That streak's, in seconds.
    exposure: Option<f64>,
    magnitude: Option<f32>,
}

/// A straight line through the misses along one axis.
struct MissTrend {
    at_middle: f64,
    rate: f64,
    /// Of each miss.
    error: f64,
    /// Infinite if the samples are all of one time.
    rate_error: f64,
}

impl ObservedArc {
    /// `None` unless some of its points have times and sky positions.
    pub fn of(track: &Track, site: Option<[f64; 3]>, clock_error: f64) -> Option<Self> {
        let placed = Vec::from_iter(track.points.iter().filter_map(|point| point.time.zip(point.sky)));
        let placed = Vec::from_iter(evenly_spaced(&placed, MAX_SAMPLES));
        let time = placed.get(placed.len() / 2)?.0;
        let samples = Vec::from_iter(placed.iter().map(|(taken, sky)| ArcSample {
            seconds: taken.duration_since(time).as_secs_f64(),
            direction: sky.direction(),
        }));
        let (first, last) = (samples[0].direction, samples[samples.len() - 1].direction);
        let is_streak = track.method == TrackMethod::Streak;
        let middle = if is_streak { pn(&ppp(&first, &last)).1 } else { samples[samples.len() / 2].direction };
        let (length, pole) = pn(&pxp(&first, &last));
        let errors = placed.iter().map(|(_, sky)| sky.errors[0].max(sky.errors[1]));
        Some(Self {
            time,
            observer: Observer::new(time, site)?,
            middle,
            samples,
            pole: if length > 0.0 { pole } else { east_and_north(ra_dec(&middle))[1] },
            error: DAS2R * f64::from(median(errors).unwrap_or(0.0)),
            clock_error,
            is_streak,
            exposure: track.points[0].exposure.seconds.filter(|_| is_streak),
            magnitude: track.magnitude().map(|(magnitude, _)| magnitude),
        })
    }

    pub fn time(&self) -> Timestamp {
        self.time
    }

    /// The orbits that are worth fitting.
    pub fn orbits_near(&self, ephemeris: &mut Ephemeris) -> Vec<Orbit> {
        let seconds = SEARCH_SIGMAS * self.clock_error + 0.5 * self.exposure.unwrap_or(0.0);
        ephemeris.near(
            &self.observer,
            &ViewCone::new(self.middle, (SEARCH_SIGMAS * self.error).min(1.0)),
            seconds,
        )
    }

    /// A vector's parts along and across the track, at a place on it.
    fn parts(&self, place: &SkyDirection, vector: &[f64; 3]) -> [f64; 2] {
        let along = pn(&pxp(&self.pole, place)).1;
        [pdp(vector, &along), pdp(vector, &pxp(place, &along))]
    }

    /// `None` if the orbit is no match.
    pub fn fit(&self, orbit: &Orbit) -> Option<OrbitFit> {
        let on_time = orbit.predict(&self.observer, 0.0)?;
        let (samples, time_error) = self.timed_for(&on_time)?;
        let (delay, delayed) = self.best_delay(orbit, on_time, time_error)?;
        let [motion, advance] = [delayed.motion, delayed.advance].map(|rate| self.parts(&self.middle, &rate));
        let miss_of = |sample: &ArcSample| {
            let expected = orbit.predict(&self.observer.after(sample.seconds)?, delay)?;
            Some(self.parts(&sample.direction, &pmp(&sample.direction, &expected.direction)))
        };
        let misses: Vec<[f64; 2]> = samples.iter().map(miss_of).collect::<Option<_>>()?;
        let trends = [0, 1].map(|axis| {
            let errors =
                [self.error.hypot(SOLUTION_ERRORS[1]), CLOCK_JITTER * self.clock_error * motion[axis]];
            MissTrend::fit(&samples, misses.iter().map(|miss| miss[axis]), errors)
        });

        // The delay has served to follow the orbit's curve. It counts as a miss like any other.
        let miss = [0, 1].map(|axis| trends[axis].at_middle - delay * advance[axis]);
        let measured = trends.each_ref().map(|trend| trend.error.hypot(SOLUTION_ERRORS[0]));
        let of_orbit = |a: usize, b: usize| {
            f64::from(a == b) * delayed.angle_error.powi(2)
                + delayed.delay_error.powi(2) * advance[a] * advance[b]
                + time_error.powi(2) * motion[a] * motion[b]
        };
        let [xx, yy] = [0, 1].map(|axis| of_orbit(axis, axis) + measured[axis].powi(2));
        let determinant = xx * yy - of_orbit(0, 1).powi(2);
        let mut squares = (yy * miss[0].powi(2) - 2.0 * of_orbit(0, 1) * miss[0] * miss[1]
            + xx * miss[1].powi(2))
            / determinant;
        // Motion does not tell it from the others of its constellation, so against those only the place counts.
        let as_companion =
            UNLISTED_SHARE * delayed.crowding * TAU * determinant.sqrt() / student(squares, 2.0);

        let object = orbit.object();
        let unlisted =
            if object.kind == ObjectKind::Satellite { UNLISTED_SATELLITES } else { UNLISTED_ASTEROIDS };
        let rate = pm(delayed.motion);
        let (spread, mut odds) = (
            unlisted.rate_spread[0] * rate + unlisted.rate_spread[1],
            1.0 / (TAU * determinant.sqrt() * unlisted.density),
        );
        // A streak's length has been used to time its ends, and so tells nothing more.
        for trend in &trends[usize::from(self.is_streak)..] {
            let error =
                trend.rate_error.hypot(delayed.angle_error * delayed.error_drift).hypot(RATE_ERROR * rate);
            squares += (trend.rate / error).powi(2);
            odds *= (spread / error).max(1.0);
        }
        let too_bright =
            delayed.magnitude.zip(self.magnitude).map(|(expected, seen)| expected - seen - MAGNITUDE_SLACK);
        squares += f64::from(too_bright.unwrap_or(0.0).max(0.0)).powi(2);
        let odds = 1.0 / (1.0 / (odds * student(squares, 4.0)) + as_companion);

        // The mean of all the points' misses is better than the middle one's.
        let shift = self.parts(&self.middle, &pmp(&delayed.direction, &on_time.direction));
        let offset = (shift[0] + trends[0].at_middle).hypot(shift[1] + trends[1].at_middle).min(1.0).asin();
        let scales = [0, 1].map(|axis| of_orbit(axis, axis).sqrt());
        (odds >= MIN_ODDS).then(|| OrbitFit {
            object,
            odds,
            is_close: squares <= MAX_NAMING_SIGMAS.powi(2) && offset <= unlisted.max_offset,
            offset: DR2AS * offset,
            delay,
            time: self.time,
            reach: samples.iter().fold(0.0, |reach: f64, sample| reach.max(sample.seconds.abs())),
            miss: [0, 1].map(|axis| miss[axis] / scales[axis]),
            // Nothing tells when in its exposure a streak was drawn.
            miss_error: [0, 1].map(|axis| {
                measured[axis].hypot((time_error - self.clock_error) * motion[axis]) / scales[axis]
            }),
            drift: delayed.error_drift,
        })
    }

    /// The samples, and the error of their times. The ends of a streak are timed by the predicted motion, unless
    /// that can't have drawn it.
    fn timed_for(&self, predicted: &Prediction) -> Option<(Vec<ArcSample>, f64)> {
        let (true, &[first, last]) = (self.is_streak, &self.samples[..]) else {
            return Some((self.samples.clone(), self.clock_error));
        };
        let (length, rate) = (sepp(&first.direction, &last.direction), pm(predicted.motion));
        let exposure = self.exposure.unwrap_or(length / rate);
        if length > STREAK_SLACK * rate * exposure + SEARCH_SIGMAS * self.error {
            return None;
        }
        // The frame's edge or the Earth's shadow may have cut it short.
        let unseen = (exposure - length / rate).max(0.0);
        let half = (0.5 * length / rate).copysign(self.parts(&self.middle, &predicted.motion)[0]);
        let samples = vec![ArcSample { seconds: -half, ..first }, ArcSample { seconds: half, ..last }];
        Some((samples, self.clock_error.hypot(unseen / 12f64.sqrt())))
    }

    /// The likeliest delay, and the prediction with it.
    fn best_delay(&self, orbit: &Orbit, on_time: Prediction, time_error: f64) -> Option<(f64, Prediction)> {
        // For an orbit that is seen from near by, a clock's error is much the same as a delay.
        let prior = on_time.delay_error.hypot(time_error);
        let stiffness = (on_time.angle_error.hypot(self.error).hypot(SOLUTION_ERRORS[0]) / prior).powi(2);
        (0..3).try_fold((0.0, on_time), |(delay, seen), _| {
            let behind = pdp(&pmp(&seen.direction, &self.middle), &seen.advance);
            let delay =
                delay + (behind - stiffness * delay) / (pdp(&seen.advance, &seen.advance) + stiffness);
            let is_plausible = delay.abs() < MAX_DELAY_SIGMAS * prior;
            is_plausible.then(|| orbit.predict(&self.observer, delay))?.map(|seen| (delay, seen))
        })
    }
}

/// The density of Student's distribution at a sum of squared standard errors, relative to its peak.
fn student(squares: f64, dimensions: f64) -> f64 {
    (1.0 + squares / FREEDOM).powf(-0.5 * (FREEDOM + dimensions))
}

impl MissTrend {
    /// The misses are taken to have `least_error`, or their scatter about the line if that is more. The `jitter`
    /// counts in that as one more miss, since two points have no scatter.
    fn fit(
        samples: &[ArcSample],
        misses: impl Iterator<Item = f64> + Clone,
        [least_error, jitter]: [f64; 2],
    ) -> Self {
        let count = samples.len() as f64;
        let centre = samples.iter().map(|sample| sample.seconds).sum::<f64>() / count;
        let mean = misses.clone().sum::<f64>() / count;
        let centred = || {
            samples.iter().zip(misses.clone()).map(|(sample, miss)| (sample.seconds - centre, miss - mean))
        };
        let lever: f64 = centred().map(|(seconds, _)| seconds * seconds).sum();
        let rate =
            centred().map(|(seconds, miss)| seconds * miss).sum::<f64>() / lever.max(f64::MIN_POSITIVE);
        let squares: f64 = centred().map(|(seconds, miss)| (miss - rate * seconds).powi(2)).sum();
        let error = least_error.max(((squares + jitter * jitter) / (count - 1.0).max(1.0)).sqrt());
        // Neighbouring frames share much of their errors, so many are worth no more than a few.
        let rate_error = error * ((count / INDEPENDENT_SAMPLES).max(1.0) / lever).sqrt();
        Self { at_middle: mean - rate * centre, rate, error, rate_error }
    }
}
