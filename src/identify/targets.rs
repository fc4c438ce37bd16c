//! Tells `stack` how the known objects move through its frames, and what a motion on the sky is in pixels.

use serde::{Deserialize, Serialize};
use sofars::consts::DAS2R;
use sofars::vm::{pn, ppsp, sxp};
use tracing::warn;

use super::fields::samples_of;
use super::fit::DEFAULT_CLOCK_ERROR;
use super::passes::{PathPoint, follow_orbits};
use crate::core::field::FieldSpan;
use crate::core::frame::FrameRecord;
use crate::core::wcs::{SkyDirection, east_and_north, toward};
use crate::orbits::Ephemeris;
use crate::sky::{self, Astrometry};
use crate::stages::common::motion::{LinearMotion, Vector, advance, between, length};
use crate::stages::search::stack::{StackTarget, TargetRegion};

/// An object is sought up to this many standard errors from its prediction.
const SEARCH_SIGMAS: f64 = 3.0;
/// It must be in the field for this share of a window.
const MIN_SHARE_IN_FIELD: f64 = 0.5;

/// Keeps the plate solutions of one sequence's stored frames, on the thread of the pixel stages.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TargetPredictor {
    astrometry: Astrometry,
    /// The faintest of the frames'.
    limiting_magnitude: Option<f64>,
    #[serde(skip)]
    clock_error: f64,
    #[serde(skip)]
    has_warned: bool,
}

impl TargetPredictor {
    /// Sets the options, which a checkpoint does not hold.
    pub fn configure(&mut self, sky: &sky::Config) {
        self.astrometry = std::mem::take(&mut self.astrometry).with_config(sky).silenced();
        self.clock_error = sky.time_uncertainty.unwrap_or(DEFAULT_CLOCK_ERROR);
    }

    /// Takes the record of every stored frame, in order.
    pub fn observe(&mut self, record: &FrameRecord) {
        self.astrometry.observe(record);
        let limits = self.limiting_magnitude.into_iter().chain(record.limiting_magnitude());
        self.limiting_magnitude = limits.reduce(f64::max);
    }

    /// Forgets the frames before this one.
    pub fn drop_before(&mut self, frame: u64) {
        self.astrometry.drop_before(frame);
    }

    /// The targets between a window's first and last `frames`: the objects of `ephemeris`, and any with this
    /// `sky_motion`, in arcseconds per minute and degrees from north through east.
    pub fn targets(
        &mut self,
        frames: [u64; 2],
        ephemeris: &mut Ephemeris,
        sky_motion: Option<[f64; 2]>,
    ) -> Vec<StackTarget> {
        let Some(span) = self.span(frames) else {
            if sky_motion.is_some() && !std::mem::replace(&mut self.has_warned, true) {
                warn!(
                    "`stack.sky_motion` needs the frames' times and a plate solution; `stack.velocity` does not"
                );
            }
            return Vec::new();
        };
        ephemeris.refresh();
        let known = follow_orbits(&span, ephemeris, |_, path| self.known_target(&span, path));
        known.into_iter().flatten().chain(sky_motion.and_then(|motion| given_target(&span, motion))).collect()
    }

    fn span(&self, frames: [u64; 2]) -> Option<FieldSpan> {
        let [first, last] = [self.astrometry.image_of(frames[0])?, self.astrometry.image_of(frames[1])?];
        let samples = [samples_of(first, &self.astrometry)?, samples_of(last, &self.astrometry)?];
        let span = FieldSpan::fitted(first.sequence, [first.time?, last.time?], [&samples[0], &samples[1]])?;
        let (site, limiting_magnitude) = (self.astrometry.site(), self.limiting_magnitude);
        (span.seconds() > 0.0).then_some(FieldSpan { site, limiting_magnitude, ..span })
    }

    fn known_target(&self, span: &FieldSpan, path: &[PathPoint]) -> Option<StackTarget> {
        let ([first, last], seconds) = ([path.first()?, path.last()?], span.seconds());
        let is_lit = path.iter().any(|point| point.seen.is_sunlit != Some(false));
        if !is_lit || last.seconds - first.seconds < MIN_SHARE_IN_FIELD * seconds {
            return None;
        }
        let motion =
            LinearMotion::through((first.seconds, first.among_stars), (last.seconds, last.among_stars));
        let PathPoint { seconds: middle, seen, .. } = path[path.len() / 2];
        let in_pixels = |step| in_pixels(span, &seen.direction, middle, step);
        let delay = in_pixels(sxp(SEARCH_SIGMAS * seen.delay_error, &seen.advance))?;
        let error = in_pixels(sxp(seen.angle_error, &east_and_north(span.ra_dec)[1]))?;
        // Either error moves it along its path, and the two are independent.
        let clock = motion.velocity.map(|speed| SEARCH_SIGMAS * self.clock_error * speed);
        let longer = if length(delay) > length(clock) { delay } else { clock };
        let reach = advance(
            [0.0; 2],
            longer,
            length(delay).hypot(length(clock)) / length(longer).max(f64::MIN_POSITIVE),
        );
        let (centre, radius) = (motion.at_time(0.5 * seconds), SEARCH_SIGMAS * length(error));
        let travel = motion.velocity.map(|speed| speed * seconds);
        Some(StackTarget { travel, region: Some(TargetRegion { centre, reach, radius }) })
    }
}

fn given_target(span: &FieldSpan, [rate, angle]: [f64; 2]) -> Option<StackTarget> {
    let ([east, north], (sin, cos)) = (east_and_north(span.ra_dec), angle.to_radians().sin_cos());
    let step = sxp(rate * DAS2R * span.seconds() / 60.0, &ppsp(&sxp(sin, &east), cos, &north));
    let (centre, middle) = (toward(span.ra_dec), 0.5 * span.seconds());
    // Where frames are registered on the ground, the stars move too.
    let (moment, place) = (0.01 * middle, span.locate(&centre, middle)?);
    let drift = between(place, span.locate(&centre, middle + moment)?);
    let travel = advance(in_pixels(span, &centre, middle, step)?, drift, span.seconds() / moment);
    Some(StackTarget { travel, region: None })
}

/// What a step on the sky, in radians, is in pixels at one place and time.
fn in_pixels(span: &FieldSpan, place: &SkyDirection, seconds: f64, step: [f64; 3]) -> Option<Vector> {
    let ((radians, unit), small) = (pn(&step), 1e-4 * span.radius.to_radians());
    let moved = between(span.locate(place, seconds)?, span.locate(&ppsp(place, small, &unit), seconds)?);
    Some(moved.map(|pixels| pixels * radians / small))
}
