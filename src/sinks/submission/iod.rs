//! The IOD format of satellite observers: one line of fixed columns for each position.

use jiff::civil::Date;
use jiff::tz::Offset;
use jiff::{Timestamp, Unit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::designation::SatelliteId;
use super::format::{ObjectLabel, SubmissionFormat, ceiling};
use super::observation::{Observation, ObservedTrack, TrackNotice};
use crate::core::identity::ObjectKind;
use crate::core::photometry::Magnitude;
use crate::core::satellite_id::to_alpha_5;
use crate::core::statistics::quantile;
use crate::sinks::sink::SinkOptions;
use crate::sky::AstrometryProvenance;

pub const NAME: &str = "tracks.iod";

/// The number of a station that has none.
const UNKNOWN_STATION: u16 = 9999;
/// Unknown objects are numbered from here to 99999.
const FIRST_UNKNOWN: u64 = 90_000;
/// Their launch number is the day of the year plus this.
const UNKNOWN_LAUNCH: i16 = 500;
/// Thousandths of a minute of time in a turn, and hundredths of an arcminute in a degree.
const RA_STEPS: f64 = 24.0 * 60.0 * 1000.0;
const DEC_STEPS: f64 = 60.0 * 100.0;
/// An object is steady unless its significance varies by this factor: a magnitude.
const STEADY: f32 = 2.5;

/// Writes satellites to tracks.iod, in the format of their observers. Needs `catalogue` and `time_uncertainty` under `[sky]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The station's number; 9999 until it has one.
    #[schemars(range(max = 9999))]
    pub station: u16,
    /// How good the sky was.
    pub conditions: IodConditions,
    /// The most positions of one track, evenly spaced. By default, all.
    #[schemars(range(min = 2, max = 100_000))]
    pub positions: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[repr(u8)]
pub enum IodConditions {
    Excellent = b'E',
    Good = b'G',
    Fair = b'F',
    Poor = b'P',
    Bad = b'B',
    Terrible = b'T',
}

impl Default for Config {
    fn default() -> Self {
        Self { station: UNKNOWN_STATION, conditions: IodConditions::Good, positions: None }
    }
}

impl SinkOptions for Config {}

impl SubmissionFormat for Config {
    fn file(&self) -> &'static str {
        NAME
    }

    fn kind(&self) -> ObjectKind {
        ObjectKind::Satellite
    }

    fn placeholders(&self, _: &AstrometryProvenance) -> Vec<(&'static str, bool)> {
        vec![("iod.station", self.station == UNKNOWN_STATION)]
    }

    fn label(&self, track: &ObservedTrack) -> ObjectLabel {
        let number = SatelliteId::of(track, &mut drop).number.and_then(to_alpha_5);
        number.map_or_else(|| ObjectLabel::Generated(unknown_number(track)), ObjectLabel::Given)
    }

    fn label_in(&self, line: &str) -> Option<ObjectLabel> {
        let (number, date) = (line.get(..5)?.into(), Date::strptime("%Y%m%d", line.get(23..31)?).ok()?);
        let is_unknown = line.get(6..15)?.trim_end() == unknown_launch(date);
        Some(if is_unknown { ObjectLabel::Generated(number) } else { ObjectLabel::Given(number) })
    }

    fn lines(
        &self,
        track: &ObservedTrack,
        provenance: &AstrometryProvenance,
        notify: &mut dyn FnMut(TrackNotice),
    ) -> String {
        let track = track.thinned(self.positions);
        let (object, observations) = (object(&track, notify), track.observations);
        let station = format!("{:04} {}", self.station, char::from(self.conditions as u8));
        // Neither uncertainty is below the last digit of its value.
        let clock = uncertainty(provenance.time_uncertainty.max(1e-3));
        let behaviour = optical_behaviour_code(&observations);
        let line = |observation: &Observation| {
            let time = written_time(observation).strftime("%Y%m%d%H%M%S%3f");
            let (angles, error) = (angles(observation), uncertainty((observation.error() / 60.0).max(0.01)));
            let brightness = observation.sky.magnitude.and_then(brightness).unwrap_or_default();
            format!("{object} {station} {time} {clock} 25 {angles} {error} {behaviour}{brightness}\n")
        };
        observations.iter().map(line).collect()
    }
}

/// The first 15 columns: the catalogue number and the international designator.
fn object(track: &ObservedTrack, notify: &mut dyn FnMut(TrackNotice)) -> String {
    let SatelliteId { number, launch } = SatelliteId::of(track, notify);
    let number = number.and_then(to_alpha_5);
    let launch = match (launch, &number, track.observations.first()) {
        (Some((year, piece)), ..) => format!("{:02} {piece}", year % 100),
        (None, None, Some(first)) => unknown_launch(Offset::UTC.to_datetime(written_time(first)).date()),
        _ => String::new(),
    };
    format!("{} {launch:9}", number.unwrap_or_else(|| unknown_number(track)))
}

fn written_time(observation: &Observation) -> Timestamp {
    observation.time.round(Unit::Millisecond).unwrap_or(observation.time)
}

fn unknown_launch(seen: Date) -> String {
    format!("{:02} {}A", seen.year().rem_euclid(100), UNKNOWN_LAUNCH + seen.day_of_year())
}

fn unknown_number(track: &ObservedTrack) -> String {
    (FIRST_UNKNOWN + track.number % 10_000).to_string()
}

/// The magnitude and its uncertainty, in tenths.
fn brightness(Magnitude { value, error, .. }: Magnitude) -> Option<String> {
    let (tenths, error) = ((value * 10.0).round() as i32, ceiling(f64::from(error) * 10.0));
    let error = if error.is_finite() { format!(" {:02}", error.clamp(1.0, 99.0)) } else { String::new() };
    (tenths.abs() < 1000).then(|| format!("{tenths:+04}{error}"))
}

/// `HHMMmmm+DDMMmm`. Each angle is rounded as a whole, so that no part reaches 60 or 24.
fn angles(Observation { sky, .. }: &Observation) -> String {
    let ra = ((sky.ra / 360.0 * RA_STEPS).round() % RA_STEPS) as u32;
    let dec = (sky.dec.abs() * DEC_STEPS).round() as u32;
    let sign = if sky.dec < 0.0 && dec > 0 { '-' } else { '+' };
    format!("{:02}{:05}{sign}{:02}{:04}", ra / 60_000, ra % 60_000, dec / 6000, dec % 6000)
}

/// The least `MX` for which M times 10 to the X - 8 covers the value, or else the most there is.
fn uncertainty(value: f64) -> String {
    let mut codes = (0..=9).map(|exponent| (ceiling(value / 10f64.powi(exponent - 8)), exponent));
    let (mantissa, exponent) = codes.find(|&(mantissa, _)| mantissa <= 9.0).unwrap_or((9.0, 9));
    format!("{mantissa}{exponent}")
}

/// Steady or irregular.
fn optical_behaviour_code(observations: &[Observation]) -> char {
    let [low, high] =
        [0.1, 0.9].map(|share| quantile(observations.iter().map(|one| one.detection.snr), share));
    if low.zip(high).is_some_and(|(low, high)| high > STEADY * low) { 'I' } else { 'S' }
}
