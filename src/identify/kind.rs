//! What sort of thing a track is, by its rate, its duration and its light curve.

use std::ops::RangeInclusive;

use sofars::vm::{pdp, pn, pxp, sepp};

use crate::core::frame::{Track, TrackMethod, TrackPoint};
use crate::core::identity::ObjectKind;
use crate::core::statistics::{median, quantile};
use crate::core::wcs::SkyDirection;
use crate::sky::FrameGeometry;

/// Degrees a second. Only a close asteroid is faster than the first, and only a satellite far beyond the
/// geostationary belt is slower than the second.
const MAX_ASTEROID_RATE: f64 = 60.0 / 3600.0 / 60.0;
const SATELLITE_RATES: RangeInclusive<f64> = 240.0 / 3600.0 / 60.0..=2.0;
/// A meteor near its radiant or the horizon is as slow as this, and an aircraft in the distance as slow as that.
const MIN_METEOR_RATE: f64 = 0.5;
const MIN_AIRCRAFT_RATE: f64 = 0.05;

/// Seconds. A light that stays the same for longer than the first is no meteor, and none lasts beyond the second.
const MAX_STEADY_METEOR: f64 = 2.0;
const MAX_METEOR: f64 = 15.0;
/// One that flares up and is gone sooner than this may be a slow meteor as well as a satellite's glint.
const MAX_GLINT: f64 = 5.0;
/// A light rises and falls if the brightest fifth of its points exceeds the faintest by this factor.
const VARIATION: f32 = 1.8;
/// A meteor shows in this share of its frames, and keeps to a great circle within this share of its length.
const MIN_METEOR_FILL: f64 = 0.5;
const MAX_METEOR_BEND: f64 = 0.05;

/// The seconds between an aircraft's flashes: 40 to 100 a minute are prescribed.
const STROBE_PERIODS: RangeInclusive<f64> = 0.5..=1.6;
/// A strobe may flash twice within this time.
const DOUBLE_FLASH: f64 = 0.3;
/// A flash is this significant, so that it is not merely noise that hides the light in between.
const MIN_FLASH_SNR: f32 = 8.0;

/// Where the scale is not known: a meteor crosses this share of any frame in a second, even of a fisheye's.
const MIN_METEOR_SPEED: f64 = 0.015;
/// And no satellite is slower than these pixels a second, for these seconds, but in the widest of lenses.
const MAX_ASTEROID_SPEED: f64 = 0.04;
const MIN_ASTEROID_DURATION: f64 = 600.0;

/// `image_of` gives what is known of a frame. Without it, only a track with times and sky positions gets a kind.
pub fn kind_of<'a>(track: &Track, image_of: impl Fn(u64) -> Option<&'a FrameGeometry>) -> ObjectKind {
    let directions = Vec::from_iter(track.points.iter().map(direction_of));
    if track.method == TrackMethod::Streak {
        // It may have been there for a part of the exposure only, so this is the least that its rate can be.
        let rate = || {
            Some(
                sepp(&directions[0]?, &(*directions.get(1)?)?).to_degrees()
                    / track.points[0].exposure.seconds?,
            )
        };
        return if rate() > Some(*SATELLITE_RATES.end()) { ObjectKind::Meteor } else { ObjectKind::Unknown };
    }
    let Some(light) = LightCurve::of(track, &image_of) else { return ObjectKind::Unknown };
    let (period, duration) = (light.flash_period(), light.duration());
    let is_strobe = period.is_some_and(|period| STROBE_PERIODS.contains(&period));
    let may_be_meteor = period.is_none() && duration <= MAX_METEOR && light.fill() >= MIN_METEOR_FILL;
    let placed = Vec::from_iter(
        light.seconds.iter().zip(directions).filter_map(|(&time, place)| Some((time, place?))),
    );
    if let Some((rate, bend)) = rate_and_bend(&placed) {
        let burns = may_be_meteor && bend <= MAX_METEOR_BEND;
        return match rate {
            ..MAX_ASTEROID_RATE => ObjectKind::Asteroid,
            MIN_AIRCRAFT_RATE.. if is_strobe => ObjectKind::Aircraft,
            _ if rate > *SATELLITE_RATES.end()
                && burns
                && (duration <= MAX_STEADY_METEOR || light.varies()) =>
            {
                ObjectKind::Meteor
            }
            MIN_METEOR_RATE.. if burns && duration < MAX_GLINT && light.varies() => ObjectKind::Unknown,
            _ if SATELLITE_RATES.contains(&rate) => ObjectKind::Satellite,
            _ => ObjectKind::Unknown,
        };
    }
    let among_stars = |point: &TrackPoint| {
        let image = image_of(point.frame)?;
        Some((image.pose.to_stars(point.detection.x.into(), point.detection.y.into()), image.shape))
    };
    let ends = track.points.first().and_then(among_stars).zip(track.points.last().and_then(among_stars));
    let Some(((from, shape), (to, _))) = ends else { return ObjectKind::Unknown };
    match (to[0] - from[0]).hypot(to[1] - from[1]) / duration {
        _ if is_strobe => ObjectKind::Aircraft,
        ..MAX_ASTEROID_SPEED if duration >= MIN_ASTEROID_DURATION => ObjectKind::Asteroid,
        speed if speed >= MIN_METEOR_SPEED * shape.width as f64 && may_be_meteor && light.varies() => {
            ObjectKind::Meteor
        }
        _ => ObjectKind::Unknown,
    }
}

fn direction_of(point: &TrackPoint) -> Option<SkyDirection> {
    point.sky.map(|sky| sky.direction())
}

/// Degrees a second, and the share of its length by which the middle of a path is off its ends' great circle.
fn rate_and_bend(path: &[(f64, SkyDirection)]) -> Option<(f64, f64)> {
    let (&(start, first), &(end, last)) = path.first().zip(path.last()).filter(|(a, b)| b.0 > a.0)?;
    let (length, pole) = (sepp(&first, &last), pn(&pxp(&first, &last)).1);
    let off = median(path.iter().map(|(_, place)| pdp(place, &pole).abs()))?;
    Some((length.to_degrees() / (end - start), off / length))
}

/// A track's points with their times.
struct LightCurve<'a> {
    points: &'a [TrackPoint],
    /// Since the first.
    seconds: Vec<f64>,
}

impl<'a> LightCurve<'a> {
    /// A video that does not say when it began has steady times all the same.
    fn of<'b>(track: &'a Track, image_of: impl Fn(u64) -> Option<&'b FrameGeometry>) -> Option<Self> {
        let steady: Option<Vec<_>> =
            track.points.iter().map(|point| image_of(point.frame)?.steady_time).collect();
        let times = steady.or_else(|| track.points.iter().map(|point| point.time).collect())?;
        let seconds = Vec::from_iter(times.iter().map(|time| time.duration_since(times[0]).as_secs_f64()));
        (*seconds.last()? > 0.0).then_some(Self { points: &track.points, seconds })
    }

    fn duration(&self) -> f64 {
        self.seconds[self.seconds.len() - 1]
    }

    /// From its first to its last, with those in which it was not seen.
    fn frames(&self) -> f64 {
        (self.points[self.points.len() - 1].frame - self.points[0].frame + 1) as f64
    }

    fn fill(&self) -> f64 {
        self.points.len() as f64 / self.frames()
    }

    fn flux_at(&self, share: f64) -> f32 {
        quantile(self.points.iter().map(|point| point.detection.flux), share).unwrap_or(0.0)
    }

    fn varies(&self) -> bool {
        self.flux_at(0.8) > VARIATION * self.flux_at(0.2)
    }

    /// The seconds from flash to flash, if there are three or more that are short, strong and regular.
    fn flash_period(&self) -> Option<f64> {
        // The median over all its frames, in which one without a point counts as dark.
        let usual = if self.fill() > 0.5 { self.flux_at(1.0 - 0.5 / self.fill()) } else { 0.0 };
        let level = (VARIATION * usual).max(0.3 * self.flux_at(1.0));
        let is_flash =
            |point: &TrackPoint| point.detection.flux > level && point.detection.snr >= MIN_FLASH_SNR;
        let mut flashes = Vec::from_iter(
            self.points.iter().zip(&self.seconds).filter(|(point, _)| is_flash(point)).map(|(_, &time)| time),
        );
        let (lit, cadence) = (flashes.len() as f64, self.duration() / (self.frames() - 1.0));
        flashes.dedup_by(|next, onset| *next - *onset < DOUBLE_FLASH.max(1.5 * cadence));
        let intervals = Vec::from_iter(flashes.array_windows().map(|[from, to]| to - from));
        let period = median(intervals.iter().copied()).filter(|_| intervals.len() >= 2)?;
        let is_on_time = |interval: &&f64| (**interval - period).abs() <= (0.1 * period).max(1.1 * cadence);
        let is_regular = 4 * intervals.iter().filter(is_on_time).count() >= 3 * intervals.len();
        let is_short = lit * cadence <= 0.4 * period * flashes.len() as f64;
        (is_regular && is_short).then_some(period)
    }
}
