//! A station's days and nights.

use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::sun;
use crate::frame::Origin;
use crate::pipeline::Station;

const SECONDS_PER_DEGREE: f64 = 240.0;
/// How far ahead dusk is looked for. A polar summer has none.
const HORIZON_MINUTES: i64 = 48 * 60;

pub struct Calendar<'a> {
    station: &'a Station,
    /// Mean solar time at the site, or else the machine's.
    zone: TimeZone,
}

impl<'a> Calendar<'a> {
    pub fn new(station: &'a Station) -> Self {
        let solar =
            station.longitude.and_then(|east| Offset::from_seconds((east * SECONDS_PER_DEGREE) as i32).ok());
        Self { station, zone: solar.map_or_else(TimeZone::system, TimeZone::fixed) }
    }

    /// Whether the station should rest.
    pub fn is_day(&self, time: Timestamp) -> bool {
        let Station { latitude: Some(north), longitude: Some(east), sun_altitude: Some(limit), .. } =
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

    /// Whether the night in `folder`, which was `opened` then, is over by `now`. `next` is the frame at hand.
    ///
    /// Files of the night that still wait at dawn are part of it, and so is an archive that is fed in later.
    pub fn is_over(&self, folder: &str, opened: Timestamp, now: Timestamp, next: Option<&Origin>) -> bool {
        match next.and_then(|origin| origin.time) {
            Some(time) => self.folder(time) != folder || (self.is_day(now) && self.is_day(time)),
            None => {
                let is_misfiled = self.station.nightly == folder.is_empty();
                is_misfiled || self.is_day(now) || self.folder(now) != self.folder(opened)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In Chile, where mean noon is at 16:43 UTC.
    const STATION: Station = Station {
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
            .map(|time| Calendar::new(&STATION).folder(at(time)));
        assert_eq!(folders, ["2026-02-28", "2026-03-01", "2026-03-01", "2026-03-01"]);
    }

    #[test]
    fn rest_ends_at_dusk_if_there_is_one() {
        let dusk = Calendar::new(&STATION).dusk(at("01T16:00")).unwrap();
        assert!((at("01T23:30")..at("01T23:50")).contains(&dusk), "{dusk}");
        let pole = Station { latitude: Some(-90.0), ..STATION };
        assert_eq!(Calendar::new(&pole).dusk(at("01T16:00")), None);
    }

    #[test]
    fn dawn_ends_a_night_once_its_frames_are_done() {
        let is_over = |station: &Station, now: &str, next: Option<&str>| {
            let next = next.map(|time| Origin { time: Some(at(time)), ..Origin::default() });
            Calendar::new(station).is_over("2026-03-01", at("02T00:00"), at(now), next.as_ref())
        };
        assert!(!is_over(&STATION, "02T08:00", None));
        assert!(!is_over(&STATION, "02T12:00", Some("02T08:00")));
        assert!(is_over(&STATION, "02T12:00", Some("02T11:59")));
        assert!(is_over(&STATION, "02T12:00", None));
        assert!(is_over(&STATION, "03T01:00", Some("03T01:00")));
        let restless = Station { sun_altitude: None, ..STATION };
        assert!(!is_over(&restless, "02T16:40", None) && is_over(&restless, "02T16:45", None));
    }
}
