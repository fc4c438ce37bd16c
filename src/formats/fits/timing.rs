//! Which cards tell when a frame was taken. A card that makes no sense is ignored.

use jiff::Timestamp;

use super::header::FitsHeader;
use crate::formats::reader::ReadOptions;
use crate::formats::time::{self, ExposureMoment, ExposureTiming, StatedTime};

/// Cards with the date, and perhaps the time, in order of preference.
const DATES: [&str; 3] = ["DATE-OBS", "DATE_OBS", "DATE-BEG"];
/// Cards with the time of day for a bare date.
const TIMES_OF_DAY: [&str; 8] =
    ["TIME-OBS", "UTCSTART", "UTSTART", "UT-START", "UTC-OBS", "UT-OBS", "UT", "UTC"];
/// Cards that count days, as Julian or modified Julian dates.
const DAY_COUNTS: [&str; 5] = ["MJD-OBS", "JD-OBS", "MJD-BEG", "MJD", "JD"];
/// Cards for a later moment of the exposure.
const MIDDLES_AND_ENDS: [&str; 4] = ["DATE-AVG", "MJD-AVG", "DATE-END", "MJD-END"];
const EXPOSURES: [&str; 2] = ["EXPTIME", "EXPOSURE"];

/// Longer than any exposure, in seconds.
const MAX_EXPOSURE: f64 = 1e7;
/// The start of 2017, since when atomic time has been 37 s ahead of UTC.
const LAST_LEAP_SECOND: Timestamp = Timestamp::constant(1_483_228_800, 0);

/// When the first frame was taken, and for how long.
pub fn exposure_timing(header: &FitsHeader, options: &ReadOptions) -> ExposureTiming {
    let exposure = EXPOSURES.iter().find_map(|keyword| seconds(header, keyword));
    ExposureTiming {
        stated: stated(header, options.time_keyword.as_deref()),
        exposure,
        ..ExposureTiming::default()
    }
}

/// The time in the `chosen` card, or else in the best one.
fn stated(header: &FitsHeader, chosen: Option<&str>) -> Option<StatedTime> {
    let read = |keyword: &str| {
        let (utc, source) = from_calendar(header, keyword)
            .or_else(|| from_day_count(header, keyword))
            .or_else(|| from_time_of_day(header, keyword))?;
        Some(StatedTime { utc, source, marks: moment_named(keyword) })
    };
    let stated = match chosen {
        Some(keyword) => read(&keyword.to_ascii_uppercase()),
        None => DATES.into_iter().chain(DAY_COUNTS).chain(MIDDLES_AND_ENDS).find_map(read),
    };
    in_utc(header, stated?)
}

/// The moment of the exposure that a card's name refers to.
fn moment_named(keyword: &str) -> ExposureMoment {
    let has = |parts: [&str; 2]| parts.iter().any(|part| keyword.contains(part));
    match (has(["AVG", "MID"]), has(["END", "STOP"])) {
        (true, _) => ExposureMoment::Middle,
        (_, true) => ExposureMoment::End,
        _ => ExposureMoment::Start,
    }
}

/// Converts a time that was read on the header's own scale.
fn in_utc(header: &FitsHeader, stated: StatedTime) -> Option<StatedTime> {
    if is_utc(header) {
        return Some(stated);
    }
    let scale = header.text("TIMESYS")?;
    let seconds_ahead = match scale {
        "GPS" => 18.0,
        "TAI" => 37.0,
        "TT" => 69.184,
        _ => return None,
    };
    let utc = time::add_seconds(stated.utc, -seconds_ahead).filter(|&utc| utc >= LAST_LEAP_SECOND)?;
    Some(StatedTime { utc, source: format!("{}, from {scale}", stated.source), ..stated })
}

/// Whether the header's times are universal time.
pub fn is_utc(header: &FitsHeader) -> bool {
    let scale = header.text("TIMESYS").unwrap_or("UTC").to_ascii_uppercase();
    scale.starts_with("UT") || scale == "GMT"
}

/// Seconds from each frame of a cube to the next, along the given `axis`.
pub fn interval(header: &FitsHeader, axis: u8) -> Option<f64> {
    let of_axis = || {
        header.text(&format!("CTYPE{axis}")).filter(|name| matches!(*name, "TIME" | "UTC" | "TAI" | "TT"))?;
        let step = header.number(&format!("CD{axis}_{axis}")).or_else(|| {
            let factor = header.number(&format!("PC{axis}_{axis}")).unwrap_or(1.0);
            Some(header.number(&format!("CDELT{axis}"))? * factor)
        })?;
        let unit = header.text(&format!("CUNIT{axis}")).or(header.text("TIMEUNIT")).unwrap_or("s");
        Some(step * time::seconds_in(unit)?)
    };
    // KCT is the "kinetic cycle time" of Andor's cameras.
    let cycle = || ["KCT", "CADENCE"].iter().find_map(|keyword| seconds(header, keyword));
    let rate = || ["FRAMERAT", "FPS"].iter().find_map(|keyword| header.number(keyword)).map(f64::recip);
    of_axis().or_else(cycle).or_else(rate).filter(|&seconds| seconds > 0.0 && seconds < MAX_EXPOSURE)
}

fn seconds(header: &FitsHeader, keyword: &str) -> Option<f64> {
    let card = header.card(keyword)?;
    Some(card.number()? * unit_in(&card.comment)).filter(|seconds| (0.0..MAX_EXPOSURE).contains(seconds))
}

/// Whether a card may hold a time at which the frame was taken.
pub fn is_time_card(keyword: &str) -> bool {
    TIMES_OF_DAY.contains(&keyword)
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

fn from_calendar(header: &FitsHeader, keyword: &str) -> Option<(Timestamp, String)> {
    let text = header.text(keyword)?;
    if let Some(time) = time::parse_timestamp(text) {
        return Some((time, keyword.into()));
    }
    // The cards with a time of day give the start, so they complete no date of another moment.
    let date = time::parse_date(text).filter(|_| moment_named(keyword) == ExposureMoment::Start)?;
    TIMES_OF_DAY.iter().find_map(|&clock| {
        let text = header.text(clock)?;
        match time::parse_timestamp(text) {
            Some(time) => Some((time, clock.into())),
            None => Some((time::parse_clock(date, text)?, format!("{keyword} and {clock}"))),
        }
    })
}

fn from_day_count(header: &FitsHeader, keyword: &str) -> Option<(Timestamp, String)> {
    const MJD_EPOCH: f64 = 2_400_000.5;
    // A count with no decimals names only the night.
    let days = header.card(keyword).filter(|card| card.value.contains('.'))?.number()?;
    let is_julian = days > MJD_EPOCH || keyword.starts_with("JD");
    Some((time::from_modified_julian(if is_julian { days - MJD_EPOCH } else { days })?, keyword.into()))
}

/// A bare time of day, on whichever day brings it nearest to the header's usual time.
fn from_time_of_day(header: &FitsHeader, keyword: &str) -> Option<(Timestamp, String)> {
    const DAY: f64 = 86_400.0;
    let clock = header.text(keyword)?;
    DATES.iter().find_map(|dated| {
        let date = time::parse_date(header.text(dated)?.split(['T', ' ']).next()?)?;
        let on_date = time::parse_clock(date, clock)?;
        let usual = from_calendar(header, dated).map_or(on_date, |(usual, _)| usual);
        let days = (usual.duration_since(on_date).as_secs_f64() / DAY).round();
        Some((time::add_seconds(on_date, days * DAY)?, format!("{dated} and {keyword}")))
    })
}

/// A time as FITS spells it: ISO 8601 in UTC, with no zone.
pub fn calendar_form(time: Timestamp) -> String {
    time.to_string().trim_end_matches('Z').into()
}
