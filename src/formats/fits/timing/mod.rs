//! When a frame was taken: the best of its header's times, checked against the others.

mod durations;
mod gps;
mod reading;
#[cfg(test)]
mod tests;

use jiff::Timestamp;

pub use self::durations::{interval, is_exposure_card};
use self::reading::CardTime;
pub use self::reading::is_utc;
use super::astap;
use super::content::is_stack;
use super::header::FitsHeader;
use crate::formats::reader::ReadOptions;
use crate::formats::time::ExposureMoment::{End, Middle, Start};
use crate::formats::time::{DAY, ExposureTiming, StatedTime};

/// The cards with a time by the computer's clock. Of those that mark one moment, the first is preferred.
#[rustfmt::skip]
const CLOCK_CARDS: [&str; 19] = [
    "DATE-OBS", "DATE_OBS", "DATE-BEG", "MJD-OBS", "JD-OBS", "MJD-BEG", "MJD", "JD",
    "DATE-AVG", "DATE-MID", "MIDPOINT", "MJD-AVG", "MJD-MID", "JD-AVG", "JD-MID", "JD_UTC",
    "DATE-END", "MJD-END", "JD-END",
];
/// Seconds by which two cards may differ, beyond their rounding, and still agree.
const TOLERANCE: f64 = 1.0;
/// An end may be stamped after the readout, which takes at most this many seconds.
const MAX_READOUT: f64 = 60.0;

const SEESTAR_DOUBT: &str = "DATE-OBS is taken for the exposure's start, but a Seestar's is said to mark its end; \
    check it on a known object, and set `source.time_marks`";
const CUBE_DOUBT: &str = "the cube states no start, so its time is taken for that of its first frame";
const ASTAP_DOUBT: &str = "DATE-OBS is left aside, since ASTAP took it from a picture's modification time";

/// When the first of a unit's `frames` was taken, and for how long.
pub fn exposure_timing(header: &FitsHeader, options: &ReadOptions, frames: u64) -> ExposureTiming {
    let mut choice = TimeChoice { header, exposure: durations::exposure(header), doubts: Vec::new() };
    let stated = match &options.time_keyword {
        Some(keyword) => CardTime::read(header, &keyword.to_ascii_uppercase()).map(|time| time.stated),
        None if astap::is_of_a_picture(header) => choice.without_time(ASTAP_DOUBT),
        // The user tells what the usual card marks, which says nothing of the others.
        None if options.time_marks.is_some() => clock_times(header).next().map(|time| time.stated),
        None => choice.best(frames > 1),
    };
    if stated.is_none() {
        choice.doubts.extend(reading::ambiguous_date(header));
    }
    ExposureTiming { stated, exposure: choice.exposure, elapsed: None, doubts: choice.doubts }
}

fn clock_times(header: &FitsHeader) -> impl Iterator<Item = CardTime> {
    let times = CLOCK_CARDS.iter().filter(|keyword| !reading::is_at_the_sun(header, keyword));
    times.filter_map(|keyword| CardTime::read(header, keyword))
}

/// Chooses among a header's times, and collects what speaks against the choice.
struct TimeChoice<'a> {
    header: &'a FitsHeader,
    exposure: Option<f64>,
    doubts: Vec<String>,
}

impl TimeChoice<'_> {
    fn best(&mut self, is_cube: bool) -> Option<StatedTime> {
        let times = Vec::from_iter(clock_times(self.header));
        match gps::shutter(self.header, times.first().map(|time| time.stated.utc)) {
            Some(Ok(shutter)) => return Some(self.by_gps(shutter, is_cube)),
            Some(Err(doubt)) => self.doubts.push(doubt),
            None => {}
        }
        let marking = |moment| times.iter().filter(move |time| time.stated.marks == moment);
        let start = self.best_start(marking(Start));
        let (middle, end) = (marking(Middle).next(), marking(End).next());
        let best = match (start, middle, end) {
            // A cube's middle and end are those of all its frames.
            (Some(start), ..) if is_cube => start.stated.clone(),
            (Some(start), Some(middle), _) => self.middle_or_start(start, middle, end).stated.clone(),
            (Some(start), None, Some(end)) => self.between(start, end),
            _ => middle.or(start).or(end)?.stated.clone(),
        };
        if is_cube && start.is_none() {
            self.doubts.push(CUBE_DOUBT.into());
        }
        if start.is_some_and(|start| start.stated == best && !start.names_its_moment)
            && self.is_from_a_seestar()
        {
            self.doubts.push(SEESTAR_DOUBT.into());
        }
        Some(best)
    }

    fn by_gps(&mut self, gps::ShutterTimes { start, end }: gps::ShutterTimes, is_cube: bool) -> StatedTime {
        // Some drivers repeat the start in place of the end.
        let Some(end) = end.filter(|end| !is_cube && end.utc > start.utc) else { return start };
        let span = seconds_from(&start, &end);
        let exposure = *self.exposure.get_or_insert(span);
        if (span - exposure).abs() > exposure / 2.0 {
            self.doubt_pair(&start, &end);
            return start;
        }
        halfway(&start, &end)
    }

    /// The first of the `starts`, unless that is only presumed to be one and another dates the same exposure.
    fn best_start<'t>(&mut self, mut starts: impl Iterator<Item = &'t CardTime>) -> Option<&'t CardTime> {
        let mut best = starts.next()?;
        for other in starts {
            let apart = seconds_from(&best.stated, &other.stated).abs() - best.rounding - other.rounding;
            let is_presumed = !best.names_its_moment || !other.names_its_moment;
            if apart > TOLERANCE + self.exposure.filter(|_| is_presumed).unwrap_or(0.0) {
                self.doubt_pair(&best.stated, &other.stated);
            } else if apart > 0.0 && other.stated.source == "DATE-BEG" {
                best = other;
            }
        }
        Some(best)
    }

    /// The stated middle, unless it can't be right or is only the start's with fewer digits.
    fn middle_or_start<'t>(
        &mut self,
        start: &'t CardTime,
        middle: &'t CardTime,
        end: Option<&CardTime>,
    ) -> &'t CardTime {
        let (exposure, after) = (self.exposure.unwrap_or(0.0), seconds_from(&start.stated, &middle.stated));
        let (late, slack) = (after - exposure / 2.0, TOLERANCE + start.rounding + middle.rounding);
        if self.exposure.is_some() && late.abs() <= slack {
            let is_rounded = middle.rounding > start.rounding && late.abs() <= middle.rounding;
            return if is_rounded { start } else { middle };
        }
        // A stack spans more than its exposure.
        let span = end.map(|end| seconds_from(&start.stated, &end.stated)).filter(|&span| span >= 0.0);
        let may_be_longer = span.is_some() || self.exposure.is_none() || is_stack(self.header);
        let is_possible = (-exposure - slack..=span.unwrap_or(DAY) + slack).contains(&after);
        if !(is_possible && may_be_longer && late >= -slack) {
            let (taken, other) = if is_possible { (middle, start) } else { (start, middle) };
            self.doubt_pair(&taken.stated, &other.stated);
        }
        if is_possible { middle } else { start }
    }

    /// The start, or the time halfway to the end where the exposure does not fill that span.
    fn between(&mut self, start: &CardTime, end: &CardTime) -> StatedTime {
        let (span, slack) =
            (seconds_from(&start.stated, &end.stated), TOLERANCE + start.rounding + end.rounding);
        if self.exposure.is_none() && (0.0..DAY).contains(&span) {
            self.exposure = Some(span);
        }
        let idle = span - self.exposure.unwrap_or(0.0);
        if idle > slack && is_stack(self.header) {
            return halfway(&start.stated, &end.stated);
        }
        if (-slack..=MAX_READOUT + slack).contains(&idle) {
            return start.stated.clone();
        }
        if (0.0..DAY).contains(&idle) {
            let (start, end) = (&start.stated, &end.stated);
            self.doubts.push(format!(
                "{} and {} span more than the exposure, so the frame is dated halfway, as a stack; \
                 `source.time_keyword` can name one of them",
                start.source, end.source
            ));
            return halfway(start, end);
        }
        self.doubt_pair(&start.stated, &end.stated);
        start.stated.clone()
    }

    fn is_from_a_seestar(&self) -> bool {
        let names =
            ["CREATOR", "INSTRUME", "TELESCOP"].into_iter().filter_map(|keyword| self.header.text(keyword));
        let comment = self.header.card("DATE-OBS").map(|card| card.comment.as_str());
        let mut texts = names.chain(comment).map(str::to_ascii_lowercase);
        texts.any(|text| text.contains("seestar") || text == "image created time")
    }

    fn without_time(&mut self, doubt: &str) -> Option<StatedTime> {
        self.doubts.push(doubt.into());
        None
    }

    fn doubt_pair(&mut self, taken: &StatedTime, other: &StatedTime) {
        let (taken, other) = (&taken.source, &other.source);
        self.doubts
            .push(format!("{other} contradicts {taken}; if it is right, name it in `source.time_keyword`"));
    }
}

fn seconds_from(earlier: &StatedTime, later: &StatedTime) -> f64 {
    later.utc.duration_since(earlier.utc).as_secs_f64()
}

fn halfway(start: &StatedTime, end: &StatedTime) -> StatedTime {
    let utc = start.utc + end.utc.duration_since(start.utc) / 2;
    StatedTime { utc, source: format!("{} and {}", start.source, end.source), marks: Middle }
}

/// Whether a card may hold a time at which the frame was taken.
pub fn is_time_card(keyword: &str) -> bool {
    [&reading::TIMES_OF_DAY[..], &CLOCK_CARDS, gps::SHUTTER_CARDS.as_flattened(), &["TIMESYS"]]
        .iter()
        .any(|cards| cards.contains(&keyword))
        || ["DATE", "MJD", "JD"].iter().any(|prefix| keyword.starts_with(prefix))
}

/// A time as FITS spells it: ISO 8601 in UTC, with no zone.
pub fn calendar_form(time: Timestamp) -> String {
    time.to_string().trim_end_matches('Z').into()
}
