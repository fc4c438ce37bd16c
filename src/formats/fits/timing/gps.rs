//! The shutter's times by a camera's own GPS receiver, as N.I.N.A., INDI and SharpCap write them.

use jiff::Timestamp;

use crate::formats::fits::header::FitsHeader;
use crate::formats::time::{DAY, StatedTime, parse_timestamp};

/// The pairs of cards for the start and the end.
pub const SHUTTER_CARDS: [[&str; 2]; 2] = [["GPS_SUTC", "GPS_EUTC"], ["GPS_ST", "GPS_ET"]];
/// The receiver's state in words, and as QHY's number.
const STATES: [&str; 3] = ["GPS_SST", "GPS_EST", "GPS_STAT"];
const FLAGS: [&str; 2] = ["GPS_SFLG", "GPS_EFLG"];
const LOCKED: i64 = 3;

/// When the shutter opened, and when it closed.
pub struct ShutterTimes {
    pub start: StatedTime,
    pub end: Option<StatedTime>,
}

/// The times, or why they can't be trusted beside the computer's `clock`. `None` if the header has none.
pub fn shutter(header: &FitsHeader, clock: Option<Timestamp>) -> Option<Result<ShutterTimes, String>> {
    let read = |keyword| Some(StatedTime::start(parse_timestamp(header.text(keyword)?)?, keyword));
    let (start, end) = SHUTTER_CARDS.iter().find_map(|[start, end]| Some((read(start)?, read(end))))?;
    // A receiver without a signal counts from 1995, and an old one may be 1024 weeks behind.
    let is_far = clock.is_some_and(|clock| start.utc.duration_since(clock).as_secs_f64().abs() > DAY);
    let fault = match &end {
        _ if !is_locked(header) => "the GPS receiver was not locked",
        _ if is_far => "it is over a day from the computer's clock",
        Some(end) if end.utc < start.utc => "the shutter closes before it opens",
        _ => return Some(Ok(ShutterTimes { start, end })),
    };
    Some(Err(format!("{} is left aside, since {fault}", start.source)))
}

/// True unless a card says otherwise.
fn is_locked(header: &FitsHeader) -> bool {
    let mut states = STATES.iter().filter_map(|keyword| header.text(keyword));
    let mut flags = FLAGS.iter().filter_map(|keyword| header.integer(keyword));
    // INDI writes the whole byte, in whose upper half the state is.
    states.all(|state| state.to_ascii_lowercase().starts_with("locked"))
        && flags.all(|flag| flag == LOCKED || (flag >> 4) & 3 == LOCKED)
}
