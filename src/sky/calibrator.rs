//! Runs the built-in solver on a sequence when it is due, and gives every frame its zero point.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sofars::consts::DR2AS;
use sofars::vm::sepp;
use tracing::{debug, info, warn};

use super::config::Config;
use super::exposure::{FrameSum, hints_of};
use super::propagation::{FrameGeometry, SolvedFrame};
use super::schedule::{AttemptOutcome, AttemptSchedule, CarryMode, TELLING_PIXELS};
use super::solver;
use crate::core::frame::{FrameOrigin, FrameRecord, RawImage, Shape};
use crate::core::photometry::ZeroPoint;
use crate::core::solution::{FreshSolution, PlateSolution};
use crate::core::wcs::ra_dec;

/// If so many stars match none of the built-in ones, the field is too small for them.
const PLENTY_OF_STARS: usize = 50;
/// The Earth's rotation.
const ARCSECONDS_PER_SECOND: f64 = 15.04;
/// A fixed video camera's mean is of up to this many frames and seconds, while they keep within this many pixels.
const MEAN_FRAMES: u32 = 32;
const MEAN_SECONDS: f64 = 2.0;
const MEAN_PIXELS: f64 = 0.25;
/// Two solutions agree within this many times their errors, and this many pixels.
const AGREEMENT_SIGMAS: f64 = 3.0;
const AGREEMENT_PIXELS: f64 = 0.2;
/// A solution gives way to one that agrees with it, unless that has this many times its error, as under cloud.
const MAX_ERROR_GROWTH: f64 = 2.0;
/// A field that is smaller than this many degrees has too few of the built-in stars.
const MIN_BUILT_IN_FIELD: f64 = 2.0;

/// What one sequence knows of its stars.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SkyCalibrator {
    schedule: AttemptSchedule,
    mean: Option<GrowingMean>,
    solved: Option<CurrentSolution>,
    /// With the transparency that it holds for.
    zero_point: Option<(ZeroPoint, Option<f32>)>,
    /// Whether a header has had a WCS.
    has_seen_wcs: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct CurrentSolution {
    frame: SolvedFrame,
    /// That of its stars, in arcseconds.
    rms: f64,
    /// Arcseconds per pixel at the centre.
    scale: f64,
}

/// The frames of the next attempt.
#[derive(Clone, Serialize, Deserialize)]
struct GrowingMean {
    /// At the moment of its stars.
    first: FrameGeometry,
    sum: FrameSum,
    /// Those that were measured.
    transparencies: Vec<f32>,
}

impl SkyCalibrator {
    /// Fills in the calibration of a searched frame. `calibrate` corrects its pixels, as that stage does.
    pub fn observe(
        &mut self,
        config: &Config,
        record: &mut FrameRecord,
        image: &RawImage,
        calibrate: impl FnOnce(&FrameOrigin, &mut [f32]),
    ) {
        let Some(frame) = FrameGeometry::of(record).filter(|_| config.matches_stars()) else { return };
        let transparency = record.conditions.and_then(|seen| seen.transparency);
        self.has_seen_wcs |= matches!(record.origin.wcs, Some(Ok(_)));
        let is_due = self.mean.is_some() || self.is_due(config, &frame);
        if is_due && self.is_too_narrow(config, &record.origin, frame.shape) {
            self.mean = None;
            self.schedule.note(frame, AttemptOutcome::Hopeless);
        } else if is_due {
            match self.add(config, &frame.delayed(record.origin.star_delay), image, transparency) {
                Ok(Some(mean)) => self.attempt(config, record, frame, mean, calibrate),
                Ok(None) => {}
                Err(cause) => self.note_failure(config, &record.origin, frame, &cause, 0),
            }
        }
        if let Some(solved) = self.solved.as_ref().filter(|_| self.gives_positions(config)) {
            (record.calibration.rms, record.origin.wcs) = (Some(solved.rms), None);
        }
        record.calibration.zero_point =
            self.zero_point.and_then(|(zero_point, then)| match (transparency, then) {
                (Some(now), Some(then)) => Some(zero_point.with_gain((now / then).into())),
                // The stars have gone, unless they never showed in one frame of a video.
                (None, Some(_)) if !config.is_fixed() => None,
                _ => Some(zero_point),
            });
    }

    /// Whether [`Self::observe`] may give this frame a zero point.
    pub fn may_give_magnitudes(&self, config: &Config, record: &FrameRecord) -> bool {
        let is_tried = |frame: FrameGeometry| self.mean.is_some() || self.is_due(config, &frame);
        config.stars.is_some()
            || config.matches_stars()
                && (self.zero_point.is_some() || FrameGeometry::of(record).is_some_and(is_tried))
    }

    /// Any other solution comes first, but for a header's where the user has given a catalogue to check it by.
    fn gives_positions(&self, config: &Config) -> bool {
        !config.solve && config.solution.is_none() && (config.stars.is_some() || !self.has_seen_wcs)
    }

    fn is_due(&self, config: &Config, frame: &FrameGeometry) -> bool {
        let shown = self.solved.as_ref().and_then(|solved| solved.frame.is_fixed);
        let carry = CarryMode {
            is_by_earth: config.carries_by_earth(shown),
            is_in_doubt: config.fixed.or(shown).is_none(),
            sidereal_speed: self.solved.as_ref().map_or(0.0, |solved| ARCSECONDS_PER_SECOND / solved.scale),
        };
        // A fixed camera's first frame is tried alone, since a clip may be short, and then the mean of the next.
        config.is_fixed() && self.schedule.attempts == 1 || self.schedule.is_due(frame, carry)
    }

    /// Whether a WCS shows that the built-in stars are too few. A focal length alone may be another camera's.
    fn is_too_narrow(&self, config: &Config, origin: &FrameOrigin, shape: Shape) -> bool {
        let is_narrow = |scale: f64| scale * (shape.width.max(shape.height) as f64) < MIN_BUILT_IN_FIELD;
        config.stars.is_none() && self.has_seen_wcs && hints_of(origin, shape).scale.is_some_and(is_narrow)
    }

    /// Adds a frame to those of the next attempt, and returns them once they are enough.
    fn add(
        &mut self,
        config: &Config,
        frame: &FrameGeometry,
        image: &RawImage,
        transparency: Option<f32>,
    ) -> Result<Option<GrowingMean>> {
        let has_moved = |mean: &GrowingMean| {
            frame.drift_since(&mean.first) > MEAN_PIXELS
                || frame.seconds_since(&mean.first) > Some(2.0 * MEAN_SECONDS)
        };
        let was_cut_short = self.mean.take_if(|mean| has_moved(mean)).is_some();
        let mut mean = match self.mean.take() {
            Some(mean) => mean,
            None => GrowingMean { first: *frame, sum: FrameSum::new(image)?, transparencies: Vec::new() },
        };
        mean.sum.add(image);
        mean.transparencies.extend(transparency);
        let wants_more = config.is_fixed() && self.schedule.attempts > 0 && !was_cut_short;
        if wants_more
            && mean.sum.frames < MEAN_FRAMES
            && frame.seconds_since(&mean.first) < Some(MEAN_SECONDS)
        {
            self.mean = Some(mean);
            return Ok(None);
        }
        Ok(Some(mean))
    }

    fn attempt(
        &mut self,
        config: &Config,
        record: &mut FrameRecord,
        frame: FrameGeometry,
        mean: GrowingMean,
        calibrate: impl FnOnce(&FrameOrigin, &mut [f32]),
    ) {
        let (GrowingMean { first, sum, transparencies }, origin) = (mean, &record.origin);
        let mut hints = hints_of(origin, frame.shape);
        if let Some(earlier) = &self.solved {
            hints.positions.insert(0, ra_dec(&earlier.frame.wcs.direction(frame.shape.centre())));
            hints.scale = Some(earlier.scale / 3600.0);
        }
        let stars = sum.stars(|pixels| calibrate(origin, pixels));
        let solution = match solver::solve(&stars, &hints, config.star_catalogue()) {
            Ok(solution) => solution,
            Err(cause) => return self.note_failure(config, origin, frame, &cause, stars.stars.len()),
        };
        let transparency = (!transparencies.is_empty())
            .then(|| transparencies.iter().sum::<f32>() / transparencies.len() as f32);
        self.zero_point =
            solution.zero_point.map(|zero_point| (zero_point, transparency)).or(self.zero_point);
        if self.solved.is_none() {
            self.announce(config, origin, &solution);
        }
        let last = frame.delayed(origin.star_delay);
        let midway = last.delayed(-0.5 * last.seconds_since(&first).unwrap_or(0.0));
        let (outcome, fresh) = self.adopt(config, solution, midway);
        self.schedule.note(frame, outcome);
        record.calibration.fresh = fresh.filter(|_| self.gives_positions(config)).map(Arc::new);
    }

    /// Compares a solution with the one before, and returns it if it takes that one's place.
    fn adopt(
        &mut self,
        config: &Config,
        solution: PlateSolution,
        image: FrameGeometry,
    ) -> (AttemptOutcome, Option<FreshSolution>) {
        let (mut outcome, mut is_fixed) = (AttemptOutcome::Solved, None);
        if let Some(CurrentSolution { frame: earlier, scale, .. }) = &self.solved {
            let [by_earth, by_stars] =
                [true, false].map(|by_earth| agrees(earlier, &solution, &image, by_earth));
            let turned = image.seconds_since(&earlier.image).unwrap_or(0.0) * ARCSECONDS_PER_SECOND / scale;
            let [has_turned, has_drifted] =
                [turned, image.drift_since(&earlier.image)].map(|pixels| pixels > 0.5 * TELLING_PIXELS);
            is_fixed = match (by_earth, by_stars) {
                (true, true) if has_drifted => Some(true),
                (true, false) | (false, true) if has_turned || has_drifted => Some(by_earth),
                // Too little has moved to tell, or the camera has, which says nothing of its mount.
                _ => earlier.is_fixed,
            };
            let (was_by_earth, is_by_earth) =
                (config.carries_by_earth(earlier.is_fixed), config.carries_by_earth(is_fixed));
            if is_by_earth != was_by_earth {
                info!(
                    frame = image.frame,
                    "the camera is {}fixed to the ground",
                    if is_by_earth { "" } else { "not " }
                );
            }
            let has_held = if was_by_earth { by_earth } else { by_stars };
            outcome = if has_held { AttemptOutcome::Confirmed } else { AttemptOutcome::Corrected };
            if has_held
                && is_fixed == earlier.is_fixed
                && solution.wcs.error > MAX_ERROR_GROWTH * earlier.wcs.error
            {
                return (outcome, None);
            }
        }
        let (rms, scale) = (solution.rms, solution.wcs.scale_at(image.shape.centre()));
        let fresh = FreshSolution {
            solution,
            time: image.time,
            steady_time: image.steady_time,
            site: config.site(),
            is_fixed,
        };
        self.solved = Some(CurrentSolution { frame: SolvedFrame::of(&fresh, image), rms, scale });
        (outcome, Some(fresh))
    }

    fn announce(
        &self,
        config: &Config,
        origin: &FrameOrigin,
        PlateSolution { wcs, stars, rms, errors, .. }: &PlateSolution,
    ) {
        let (centre, source) = (errors.shape.centre(), &origin.source);
        let ([ra, dec], scale) = (ra_dec(&wcs.direction(centre)), wcs.scale_at(centre));
        info!(
            frame = origin.index,
            "{source} matches {stars} stars within {rms:.2}\", at RA {ra:.4} and Dec {dec:.4}, with {scale:.3}\" to a pixel"
        );
        if let Some(Ok(stated)) = &origin.wcs {
            let apart = |position| DR2AS * sepp(&stated.direction(position), &wcs.direction(position));
            let offset = test_positions(errors.shape).map(apart).fold(0.0, f64::max);
            match self.gives_positions(config) {
                _ if offset < scale.max(AGREEMENT_SIGMAS * wcs.error) => {}
                true => warn!(
                    "the WCS of {source} is up to {offset:.1}\" off, so the stars' own solution is used"
                ),
                false => warn!(
                    "the WCS of {source} is up to {offset:.1}\" off its stars; with `sky.stars` it would be refined"
                ),
            }
        }
    }

    fn note_failure(
        &mut self,
        config: &Config,
        origin: &FrameOrigin,
        frame: FrameGeometry,
        cause: &anyhow::Error,
        stars: usize,
    ) {
        let (source, is_news) = (&origin.source, self.schedule.attempts == 0);
        // Frames that say where they point are a telescope's, whose owner expects positions.
        let has_pointing = !hints_of(origin, frame.shape).positions.is_empty();
        match (&config.stars, self.has_seen_wcs) {
            (Some(_), true) if is_news => warn!("the WCS of {source} is used unchecked: {cause:#}"),
            (Some(_), false) if is_news => {
                warn!("{source} has no plate solution, and later frames are tried: {cause:#}")
            }
            (None, false) if is_news && has_pointing && self.gives_positions(config) => {
                info!("{source} has no plate solution, and later frames are tried: {cause:#}")
            }
            _ => debug!(frame = origin.index, "{source} has no plate solution: {cause:#}"),
        }
        let is_hopeless = stars >= PLENTY_OF_STARS && config.stars.is_none() && self.solved.is_none();
        self.schedule
            .note(frame, if is_hopeless { AttemptOutcome::Hopeless } else { AttemptOutcome::Failed });
    }
}

/// Nine positions around a frame's centre, which even a fisheye has on the sky.
fn test_positions(shape: Shape) -> impl Iterator<Item = [f64; 2]> {
    let ([x, y], step) = (shape.centre(), 0.25 * shape.width.min(shape.height) as f64);
    (0..9).map(move |n| [x + step * f64::from(n % 3 - 1), y + step * f64::from(n / 3 - 1)])
}

/// Whether an `earlier` solution, carried to `image`, is that frame's own.
fn agrees(
    earlier: &SolvedFrame,
    PlateSolution { wcs, errors, .. }: &PlateSolution,
    image: &FrameGeometry,
    by_earth: bool,
) -> bool {
    test_positions(image.shape).all(|position| {
        let error = errors.at(position).hypot(earlier.error_at(position));
        let limit = AGREEMENT_SIGMAS * error + AGREEMENT_PIXELS * wcs.scale_at(position);
        earlier
            .propagate(image, [position], by_earth)
            .is_ok_and(|[carried]| DR2AS * sepp(&carried, &wcs.direction(position)) < limit)
    })
}
