//! Which cards tell when a frame was taken. A card that makes no sense is passed over.

use jiff::Timestamp;

use super::header::Header;
use crate::formats::time::{self, StatedTime};

/// Cards with the date, and perhaps the time, in order of preference.
const DATES: [&str; 3] = ["DATE-OBS", "DATE_OBS", "DATE-BEG"];
/// Cards with the time of day for a bare date.
const CLOCKS: [&str; 8] = ["TIME-OBS", "UTCSTART", "UTSTART", "UT-START", "UTC-OBS", "UT-OBS", "UT", "UTC"];
/// Cards that count days, and their value on the day that modified Julian dates begin.
const DAY_COUNTS: [(&str, f64); 4] =
    [("MJD-OBS", 0.0), ("JD-OBS", 2_400_000.5), ("MJD", 0.0), ("JD", 2_400_000.5)];
const EXPOSURES: [&str; 2] = ["EXPTIME", "EXPOSURE"];

/// Longer than any exposure, in seconds.
const MAX_EXPOSURE: f64 = 1e7;
/// The start of 2017, since when atomic time has been 37 s ahead of UTC.
const LAST_LEAP_SECOND: Timestamp = Timestamp::constant(1_483_228_800, 0);

/// The start of the exposure.
pub fn start(header: &Header) -> Option<StatedTime> {
    let from_calendar = DATES.iter().find_map(|keyword| from_calendar(header, keyword));
    let (stated, source) = from_calendar.or_else(|| from_day_count(header))?;
    if is_utc(header) {
        return Some(StatedTime { utc: stated, source });
    }
    let scale = header.text("TIMESYS")?;
    let seconds_ahead = match scale {
        "GPS" => 18.0,
        "TAI" => 37.0,
        "TT" => 69.184,
        _ => return None,
    };
    let utc = time::add_seconds(stated, -seconds_ahead).filter(|&utc| utc >= LAST_LEAP_SECOND)?;
    Some(StatedTime { utc, source: format!("{source}, from {scale}") })
}

/// Whether the header's times are universal time.
pub fn is_utc(header: &Header) -> bool {
    let scale = header.text("TIMESYS").unwrap_or("UTC").to_ascii_uppercase();
    scale.starts_with("UT") || scale == "GMT"
}

/// The length of the exposure, in seconds.
pub fn exposure(header: &Header) -> Option<f64> {
    EXPOSURES.iter().find_map(|keyword| {
        let card = header.card(keyword)?;
        Some(card.number()? * unit_in(&card.comment)).filter(|seconds| (0.0..MAX_EXPOSURE).contains(seconds))
    })
}

/// Whether a card may hold a time at which the frame was taken.
pub fn is_time_card(keyword: &str) -> bool {
    CLOCKS.contains(&keyword)
        || keyword == "TIMESYS"
        || ["DATE", "MJD", "JD"].iter().any(|prefix| keyword.starts_with(prefix))
}

/// The first unit of time that a comment names, in seconds.
fn unit_in(comment: &str) -> f64 {
    let comment = comment.to_ascii_lowercase();
    let unit = comment.split(|letter: char| !letter.is_ascii_alphabetic()).find_map(|word| match word {
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "ms" | "msec" | "milliseconds" => Some(1e-3),
        "minutes" => Some(60.0),
        _ => None,
    });
    unit.unwrap_or(1.0)
}

fn from_calendar(header: &Header, keyword: &str) -> Option<(Timestamp, String)> {
    let text = header.text(keyword)?;
    if let Some(time) = time::parse_timestamp(text) {
        return Some((time, keyword.into()));
    }
    let date = time::parse_date(text)?;
    CLOCKS.iter().find_map(|&clock| {
        let text = header.text(clock)?;
        match time::parse_timestamp(text) {
            Some(time) => Some((time, clock.into())),
            None => Some((time::parse_clock(date, text)?, format!("{keyword} and {clock}"))),
        }
    })
}

fn from_day_count(header: &Header) -> Option<(Timestamp, String)> {
    DAY_COUNTS.iter().find_map(|&(keyword, epoch)| {
        // A count with no decimals names only the night.
        let card = header.card(keyword).filter(|card| card.value.contains('.'))?;
        Some((time::from_modified_julian(card.number()? - epoch)?, keyword.into()))
    })
}
