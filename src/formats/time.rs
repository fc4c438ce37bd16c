//! Dates and times as cameras spell them: read leniently, and never guessed.

use jiff::civil::{Date, Time};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// In seconds.
pub(super) const DAY: f64 = 86_400.0;
/// A Julian date in an f64 resolves 40 microseconds, so finer digits than this would be noise.
pub(super) const DAY_COUNT_TICK: SignedDuration = SignedDuration::from_micros(100);

/// When a frame was taken, as far as its file says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExposureTiming {
    /// The frame's own time.
    pub stated: Option<StatedTime>,
    /// Seconds.
    pub exposure: Option<f64>,
    /// Seconds since the first frame of a file that has several.
    pub elapsed: Option<f64>,
    /// Why the time may be wrong, in words that are the same for all frames of one camera.
    pub doubts: Vec<String>,
}

/// A moment of an exposure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ExposureMoment {
    /// When the shutter opens.
    Start,
    /// Halfway through.
    Middle,
    /// When the shutter closes.
    End,
}

/// A time that a file states.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatedTime {
    /// The time.
    pub utc: Timestamp,
    /// Where the file states it, such as `DATE-OBS and TIME-OBS`.
    pub source: String,
    /// The moment that it is the time of.
    pub marks: ExposureMoment,
}

impl ExposureTiming {
    /// Mid-exposure, by the file alone.
    pub fn middle(&self) -> Option<Timestamp> {
        self.stated.as_ref()?.middle(self.exposure)
    }
}

impl StatedTime {
    /// The start of an exposure.
    pub fn start(utc: Timestamp, source: &str) -> Self {
        Self { utc, source: source.into(), marks: ExposureMoment::Start }
    }

    /// The middle of an `exposure` in seconds; the stated time itself when that is unknown.
    pub fn middle(&self, exposure: Option<f64>) -> Option<Timestamp> {
        let share = match self.marks {
            ExposureMoment::Start => 0.5,
            ExposureMoment::Middle => 0.0,
            ExposureMoment::End => -0.5,
        };
        add_seconds(self.utc, share * exposure.unwrap_or(0.0))
    }
}

/// The length of a unit of time, which is spelled in lower case.
pub fn seconds_in(unit: &str) -> Option<f64> {
    match unit {
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => Some(1e-9),
        "us" | "usec" | "usecs" | "microsec" | "microsecs" | "microsecond" | "microseconds" => Some(1e-6),
        "ms" | "msec" | "msecs" | "millisec" | "millisecs" | "millisecond" | "milliseconds" => Some(1e-3),
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "min" | "mins" | "minute" | "minutes" => Some(60.0),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(3600.0),
        "d" | "day" | "days" => Some(DAY),
        _ => None,
    }
}

/// A later or earlier time, unless it is off the calendar.
pub fn add_seconds(time: Timestamp, seconds: f64) -> Option<Timestamp> {
    time.checked_add(SignedDuration::try_from_secs_f64(seconds).ok()?).ok()
}

/// Reads a date and a time of day, joined by `T` or a space.
pub fn parse_timestamp(text: &str) -> Option<Timestamp> {
    let (date, clock) = text.trim().split_once(['T', ' '])?;
    parse_clock(parse_date(date)?, clock)
}

/// The order of a date's fields.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DateOrder {
    YearMonthDay,
    DayMonthYear,
    MonthDayYear,
}

impl DateOrder {
    pub const ALL: [Self; 3] = [Self::YearMonthDay, Self::DayMonthYear, Self::MonthDayYear];

    /// The date that `text` is in this order.
    pub fn read(self, text: &str) -> Option<Date> {
        let (year, month, day) = match (self, &text.trim().split(['-', '/', '.']).collect::<Vec<_>>()[..]) {
            (Self::YearMonthDay, &[year, month, day])
            | (Self::DayMonthYear, &[day, month, year])
            | (Self::MonthDayYear, &[month, day, year]) => (year, month, day),
            _ => return None,
        };
        Date::new(full_year(year)?, month.parse().ok()?, day.parse().ok()?).ok()
    }
}

/// Reads a date that can be in only one order, or the old FITS form `dd/mm/yy`.
pub(super) fn parse_date(text: &str) -> Option<Date> {
    let [year_first, day_first, month_first] = DateOrder::ALL.map(|order| order.read(text));
    let has_full_year = text.trim().split(['-', '/', '.']).any(|field| field.len() == 4);
    match (day_first, month_first) {
        _ if !has_full_year => day_first.or(month_first).filter(|_| text.contains('/')),
        (Some(one), Some(other)) if one != other => None,
        _ => year_first.or(day_first).or(month_first),
    }
}

fn full_year(digits: &str) -> Option<i16> {
    match (digits.len(), digits.parse().ok()?) {
        // The scanned sky surveys begin in 1949; a lower year is from a program that outlived 1999.
        (2, year @ 0..49) => Some(2000 + year),
        // Such programs also wrote 2002 as 102.
        (2 | 3, year @ 49..200) => Some(1900 + year),
        (4, year) => Some(year),
        _ => None,
    }
}

/// Reads `hh:mm[:ss[.fff]]` and an optional zone as a time on `date`. With no zone it is UTC.
pub(super) fn parse_clock(date: Date, text: &str) -> Option<Timestamp> {
    let text = text.trim().replace(',', ".");
    let zone_start = text.find(|letter| !matches!(letter, '0'..='9' | ':' | '.')).unwrap_or(text.len());
    let (clock, zone) = text.split_at(zone_start);
    let (hour, minute, second) = match clock.split(':').collect::<Vec<_>>()[..] {
        [hour, minute] => (hour, minute, 0.0),
        [hour, minute, second] => (hour, minute, second.parse().ok()?),
        _ => return None,
    };
    let whole_minute = Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok()?;
    let whole_minute = parse_zone(zone)?.to_timestamp(date.to_datetime(whole_minute)).ok()?;
    // Leap seconds and careless rounding both give a second 60.
    add_seconds(whole_minute, second).filter(|_| second < 61.0)
}

/// Reads `Z`, `UTC`, `-07`, `-0700` or `-07:00`, which may be followed by a name in brackets.
fn parse_zone(text: &str) -> Option<Offset> {
    let (zone, name) = text.split_once('[').unwrap_or((text, ""));
    let (sign, digits) = match zone.trim() {
        "" if !name.is_empty() && name != "UTC]" => return None,
        "" | "Z" | "z" | "UT" | "UTC" | "GMT" => return Some(Offset::UTC),
        zone => match zone.split_at_checked(1)? {
            ("+", digits) => (1, digits.replace(':', "")),
            ("-", digits) => (-1, digits.replace(':', "")),
            _ => return None,
        },
    };
    let number = i32::from(digits.parse::<u16>().ok()?);
    let minutes = match digits.len() {
        1 | 2 => number * 60,
        3 | 4 if number % 100 < 60 => number / 100 * 60 + number % 100,
        _ => return None,
    };
    Offset::from_seconds(sign * minutes * 60).ok()
}

/// The time of a modified Julian date between 1859 and 2200; other numbers are placeholders.
pub(super) fn from_modified_julian(days: f64) -> Option<Timestamp> {
    const UNIX_EPOCH: f64 = 40_587.0;
    const TICK_MICROSECONDS: i64 = DAY_COUNT_TICK.as_micros() as i64;
    if !(100.0..125_000.0).contains(&days) {
        return None;
    }
    let ticks = ((days - UNIX_EPOCH) * 86_400e6 / TICK_MICROSECONDS as f64).round();
    Timestamp::from_microsecond(ticks as i64 * TICK_MICROSECONDS).ok()
}

/// Serialises an option of a pipeline that is a time.
pub fn write_time<S: Serializer>(time: &Option<Timestamp>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.to_string()).serialize(serializer)
}

/// Reads one as leniently as a header's.
pub fn read_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    let Some(text) = Option::<String>::deserialize(deserializer)? else { return Ok(None) };
    let problem = || de::Error::custom(format!("{text:?} is not a time such as \"2026-03-01T21:14:05.25Z\""));
    parse_timestamp(&text).ok_or_else(problem).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_spelling() {
        for (text, expected) in [
            ("2026-03-01T21:14:05.25", "2026-03-01T21:14:05.25Z"),
            ("2026-03-01 21:14:05Z", "2026-03-01T21:14:05Z"),
            ("2026-03-01T21:14:05.1234567Z[UTC]", "2026-03-01T21:14:05.1234567Z"),
            ("2026-03-01T21:14:05-0700", "2026-03-02T04:14:05Z"),
            ("2026-03-01T01:14:05+05:30[Asia/Kolkata]", "2026-02-28T19:44:05Z"),
            ("2026/03/01 1:14 UTC", "2026-03-01T01:14:00Z"),
            ("2026-12-31T23:59:60.0", "2027-01-01T00:00:00Z"),
            ("2026-03-01T21:14:05,25", "2026-03-01T21:14:05.25Z"),
            ("03/25/2026 04:05:06", "2026-03-25T04:05:06Z"),
            ("25.03.2026 04:05:06", "2026-03-25T04:05:06Z"),
            ("02/03/97 04:05:06", "1997-03-02T04:05:06Z"),
            ("02/03/04 04:05:06", "2004-03-02T04:05:06Z"),
            ("02/03/104 04:05:06", "2004-03-02T04:05:06Z"),
        ] {
            assert_eq!(parse_timestamp(text), Some(expected.parse().unwrap()), "{text}");
        }
    }

    #[test]
    fn guesses_nothing() {
        for text in [
            "",
            "2026-03-01",
            "2026-02-30T01:00:00",
            "2026-03-01T25:00:00",
            "2026-03-01T21:14:75",
            "2026-03-01T09:14:05 PM",
            "2026-03-01T21:14:05 MST",
            "2026-03-01T21:14:05[Europe/Paris]",
            "01-03-26T21:14:05",
            "03/01/2026 21:14:05",
        ] {
            assert_eq!(parse_timestamp(text), None, "{text}");
        }
        assert_eq!(from_modified_julian(0.0), None);
    }
}
