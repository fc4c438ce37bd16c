//! The options of `track`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::stages::common::motion::{PixelSpeed, Speed};

/// Pixels per frame for faint points, when `max_speed` is not given.
const DEFAULT_MAX_SPEED: Speed = Speed::Number(40.0);

/// Links detections that move steadily against the stars into tracks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The slowest track, in pixels per frame at the median cadence, or with a unit: "3 px/s", "15 arcsec/s".
    pub min_speed: Speed,
    /// The fastest track, in the same terms as `min_speed`. Without it, 40 for faint points and any for the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_speed: Option<Speed>,
    /// The fastest track of streaks, if that is to differ from `max_speed`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_streak_speed: Option<Speed>,
    /// Arcseconds per pixel. Needed only for speeds given as angles.
    #[schemars(range(min = 1e-6, max = 1e6))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pixel_scale: Option<f64>,
    /// The fewest detections in a track. Without it, 4, or 3 in a sequence of up to four frames. A streak counts as
    /// two, but a track needs three frames.
    #[schemars(range(min = 3, max = 64))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_points: Option<u32>,
    /// The least share of a track's searched frames that hold a detection of it.
    #[schemars(range(min = 0.0, max = 1.0))]
    pub min_fill: f64,
    /// How far a slow object must travel, in star sigmas. Stars' residues and a codec's flaws creep a little too.
    #[schemars(range(min = 0.0, max = 1e3))]
    pub min_travel: f64,
    /// The most searched frames in a row in which an object may go unseen.
    #[schemars(range(min = 0, max = 100))]
    pub max_gap: u32,
    /// Roughly how many tracks noise may form in a sequence, or in 5,000 frames of a longer one. Lower is stricter.
    #[schemars(range(min = 1e-30, max = 100.0))]
    pub false_tracks: f64,
    /// Whether an object that stays in one place on the sensor is reported, such as a geostationary satellite.
    pub stationary: bool,
    /// Whether a streak that joins no track is reported on its own, by its two ends.
    pub lone_streaks: bool,
    /// The least significance of such a streak, in sigma.
    #[schemars(range(min = 0.0, max = 1e6))]
    pub lone_streak_snr: f64,
    /// Its least length, in star sigmas.
    #[schemars(range(min = 0.0, max = 1e6))]
    pub lone_streak_length: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            min_speed: Speed::Number(0.05),
            max_speed: None,
            max_streak_speed: None,
            pixel_scale: None,
            min_points: None,
            min_fill: 0.0,
            min_travel: 2.5,
            max_gap: 40,
            false_tracks: 1e-4,
            stationary: true,
            lone_streaks: true,
            lone_streak_snr: 8.0,
            lone_streak_length: 12.0,
        }
    }
}

impl Config {
    /// Checks what the schema can't: units, and the rules that join two options.
    pub fn validate(&self) -> Result<(), String> {
        let ([min, max], streak) = self.limits()?;
        if let Some(limit) = [max].into_iter().chain(streak).find(|limit| limit.pixels == 0.0) {
            return Err(format!("{} must be above 0", limit.option));
        }
        // Pixels per frame and pixels per second compare only once the cadence is known.
        if [max].into_iter().chain(streak).all(|limit| limit.per_second == min.per_second) {
            self.speeds(Some(1.0))?;
        }
        Ok(())
    }

    /// The fewest detections of a track in a sequence of so many searched frames.
    pub(super) fn min_points(&self, frames: u64) -> u32 {
        self.min_points.unwrap_or(if frames <= 4 { 3 } else { 4 })
    }

    /// The speeds in pixels per frame, given the seconds from frame to frame.
    pub(super) fn speeds(&self, cadence: Option<f64>) -> Result<SpeedRange, String> {
        let ([min, max], streak) = self.limits()?;
        let slowest = min.per_frame(cadence)?;
        let limit = |speed: PixelSpeed| match speed.per_frame(cadence)? {
            fastest if fastest >= slowest => Ok(fastest),
            fastest => {
                Err(format!("min_speed ({}) is above {} ({fastest} px/frame)", self.min_speed, speed.option))
            }
        };
        let fastest_faint = limit(max)?;
        Ok(SpeedRange {
            slowest,
            fastest_faint,
            fastest: if self.max_speed.is_some() { fastest_faint } else { f64::INFINITY },
            fastest_streak: streak.map_or(Ok(f64::INFINITY), limit)?,
        })
    }

    /// The range for points, and the limit for streaks if there is one.
    fn limits(&self) -> Result<([PixelSpeed; 2], Option<PixelSpeed>), String> {
        let parse = |option, speed: &Speed| PixelSpeed::new(option, speed, self.pixel_scale);
        let min = parse("min_speed", &self.min_speed)?;
        let max = parse("max_speed", self.max_speed.as_ref().unwrap_or(&DEFAULT_MAX_SPEED))?;
        let streak =
            self.max_streak_speed.as_ref().map(|speed| parse("max_streak_speed", speed)).transpose()?;
        Ok(([min, max], streak.or(self.max_speed.is_some().then_some(max))))
    }
}

/// The speeds that are searched for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpeedRange {
    /// The lower limit for any track.
    pub slowest: f64,
    /// The speed up to which all detections are paired. Beyond it, only standouts and streaks are.
    pub fastest_faint: f64,
    /// The upper limit for a track of points.
    pub fastest: f64,
    /// The upper limit for a track of streaks.
    pub fastest_streak: f64,
}

impl SpeedRange {
    /// Without the speeds above `limit`, unless faint points are paired at them.
    pub fn at_most(self, limit: f64) -> Self {
        let limit = limit.max(self.fastest_faint);
        Self { fastest: self.fastest.min(limit), fastest_streak: self.fastest_streak.min(limit), ..self }
    }

    /// Pixels per frame as pixels per tick, with `interval` ticks to a frame.
    pub fn per_tick(self, interval: f64) -> Self {
        Self {
            slowest: self.slowest / interval,
            fastest_faint: self.fastest_faint / interval,
            fastest: self.fastest / interval,
            fastest_streak: self.fastest_streak / interval,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(text: &str) -> Config {
        toml::from_str(text).unwrap()
    }

    #[test]
    fn units_become_pixels_per_frame() {
        let angles = config("min_speed = '90 arcsec/min'\nmax_speed = '0.01 deg/s'\npixel_scale = 3");
        assert_eq!(
            angles.speeds(Some(2.0)),
            Ok(SpeedRange { slowest: 1.0, fastest_faint: 24.0, fastest: 24.0, fastest_streak: 24.0 })
        );
        let plain = config("min_speed = 2\nmax_speed = '7'\nmax_streak_speed = 90");
        assert_eq!(
            plain.speeds(None),
            Ok(SpeedRange { slowest: 2.0, fastest_faint: 7.0, fastest: 7.0, fastest_streak: 90.0 })
        );
    }

    #[test]
    fn bad_speeds_are_refused_with_the_remedy() {
        for (text, remedy) in [
            ("max_speed = '15 arcsec/s'", "set pixel_scale"),
            ("max_speed = '15 mph'", "unknown unit"),
            ("max_speed = 'fast'", "a number, a space and a unit"),
            ("min_speed = -1", "not negative"),
            ("max_speed = nan", "finite"),
            ("min_speed = 0\nmax_speed = 0", "above 0"),
            ("max_streak_speed = 0.01", "is above max_streak_speed"),
            ("min_speed = 50", "is above max_speed"),
            ("min_speed = '2 px/s'\nmax_speed = '60 px/min'", "is above max_speed"),
        ] {
            let message = config(text).validate().unwrap_err();
            assert!(message.contains(remedy), "{text}: {message}");
        }
        assert_eq!(config("min_speed = '100 px/s'").validate(), Ok(()));
    }
}
