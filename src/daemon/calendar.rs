//! A station's days and nights.

use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::sun;
use crate::pipeline::DaemonConfig;

const SECONDS_PER_DEGREE: f64 = 240.0;
/// How far ahead dusk is looked for. A polar summer has none.
const HORIZON_MINUTES: i64 = 48 * 60;

pub struct NightCalendar<'a> {
    station: &'a DaemonConfig,
    /// Mean solar time at the site, or else the machine's.
    zone: TimeZone,
}

impl<'a> NightCalendar<'a> {
    pub fn new(station: &'a DaemonConfig) -> Self {
        let solar =
            station.longitude.and_then(|east| Offset::from_seconds((east * SECONDS_PER_DEGREE) as i32).ok());
        Self { station, zone: solar.map_or_else(TimeZone::system, TimeZone::fixed) }
    }

    /// Whether the station should rest.
    pub fn is_day(&self, time: Timestamp) -> bool {
        let DaemonConfig { latitude: Some(north), longitude: Some(east), sun_altitude: Some(limit), .. } =
            *self.station
        else {
            return false;
        };
        sun::altitude(time, north, east) > limit
    }

    /// When the rest will end, to a minute.
    pub fn dusk(&self, now: Timestamp) -> Option<Timestamp> {
        let minutes =
            (0..HORIZON_MINUTES).filter_map(|minute| now.checked_add(SignedDuration::from_mins(minute)).ok());
        minutes.into_iter().find(|&time| !self.is_day(time))
    }

    /// The subfolder for a frame of this time: the date of the noon before, or empty if nights have none.
    pub fn folder(&self, time: Timestamp) -> String {
        if !self.station.nightly {
            return String::new();
        }
        let half_a_day = SignedDuration::from_hours(12);
        self.zone.to_datetime(time).saturating_sub(half_a_day).date().to_string()
    }

    /// Whether the clock has passed the end of the night in `folder`, which was `opened` then.
    pub fn has_ended(&self, folder: &str, opened: Timestamp, now: Timestamp) -> bool {
        let is_misfiled = self.station.nightly == folder.is_empty();
        is_misfiled || self.is_day(now) || self.folder(now) != self.folder(opened)
    }

    /// Whether a frame of this `time` is part of that night. One that still waits at dawn is.
    pub fn belongs(&self, folder: &str, time: Timestamp, now: Timestamp) -> bool {
        self.folder(time) == folder && !(self.is_day(now) && self.is_day(time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In Chile, where mean noon is at 16:43 UTC.
    const STATION: DaemonConfig = DaemonConfig {
        latitude: Some(-30.2),
        longitude: Some(-70.7),
        sun_altitude: Some(-6.0),
        nightly: true,
        quota: None,
    };

    fn at(time: &str) -> Timestamp {
        format!("2026-03-{time}:00Z").parse().unwrap()
    }

    #[test]
    fn a_night_runs_from_noon_to_noon() {
        let folders = ["01T16:40", "01T16:45", "02T05:00", "02T16:40"]
            .map(|time| NightCalendar::new(&STATION).folder(at(time)));
        assert_eq!(folders, ["2026-02-28", "2026-03-01", "2026-03-01", "2026-03-01"]);
    }

    #[test]
    fn rest_ends_at_dusk_if_there_is_one() {
        let dusk = NightCalendar::new(&STATION).dusk(at("01T16:00")).unwrap();
        assert!((at("01T23:30")..at("01T23:50")).contains(&dusk), "{dusk}");
        let pole = DaemonConfig { latitude: Some(-90.0), ..STATION };
        assert_eq!(NightCalendar::new(&pole).dusk(at("01T16:00")), None);
    }

    #[test]
    fn dawn_or_else_noon_ends_a_night() {
        let has_ended = |station: &DaemonConfig, now| {
            NightCalendar::new(station).has_ended("2026-03-01", at("02T00:00"), at(now))
        };
        assert!(!has_ended(&STATION, "02T08:00") && has_ended(&STATION, "02T12:00"));
        let restless = DaemonConfig { sun_altitude: None, ..STATION };
        assert!(!has_ended(&restless, "02T16:40") && has_ended(&restless, "02T16:45"));
    }

    #[test]
    fn frames_of_the_night_belong_to_it_after_dawn_too() {
        let belongs = |time, now| NightCalendar::new(&STATION).belongs("2026-03-01", at(time), at(now));
        assert!(belongs("02T08:00", "02T12:00"));
        assert!(!belongs("02T11:59", "02T12:00") && !belongs("03T01:00", "03T01:00"));
    }
}
