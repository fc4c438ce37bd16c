//! Reads the time in one card, with the moment of the exposure that it marks. A card that makes no sense has none.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

use crate::formats::fits::header::{FitsCard, FitsHeader};
use crate::formats::time::ExposureMoment::{self, End, Middle, Start};
use crate::formats::time::{self, DAY, DateOrder, StatedTime};

/// Cards with the date of the start, and perhaps its time.
const DATES: [&str; 3] = ["DATE-OBS", "DATE_OBS", "DATE-BEG"];
/// Cards with the time of day for a bare date.
pub const TIMES_OF_DAY: [&str; 8] =
    ["TIME-OBS", "UTCSTART", "UTSTART", "UT-START", "UTC-OBS", "UT-OBS", "UT", "UTC"];
/// The start of 2017, since when atomic time has been 37 s ahead of UTC.
const LAST_LEAP_SECOND: Timestamp = Timestamp::constant(1_483_228_800, 0);

/// The time in a card, or in a date's card and that of its time of day.
pub struct CardTime {
    pub stated: StatedTime,
    /// False if it is only presumed to mark the start.
    pub names_its_moment: bool,
    /// The seconds that its last digit stands for.
    pub rounding: f64,
}

impl CardTime {
    pub fn read(header: &FitsHeader, keyword: &str) -> Option<Self> {
        let card = header.card(keyword)?;
        let time = Self::from_calendar(header, card)
            .or_else(|| Self::from_day_count(card))
            .or_else(|| Self::from_time_of_day(header, card))?;
        if is_utc(header) || keyword == "JD_UTC" {
            Some(time)
        } else {
            time.converted(header.text("TIMESYS")?)
        }
    }

    /// The time that `cards` give, of which the last has the finest digits, in units of this many seconds.
    fn new(utc: Timestamp, cards: &[&FitsCard], unit: f64) -> Self {
        let moment = cards.iter().rev().find_map(|card| moment_of(card));
        let source = Vec::from_iter(cards.iter().map(|card| card.keyword.as_str())).join(" and ");
        let fraction = cards.last().and_then(|card| card.value.rsplit_once(['.', ',']));
        let decimals =
            fraction.map_or(0, |(_, digits)| digits.bytes().take_while(u8::is_ascii_digit).count());
        Self {
            stated: StatedTime { utc, source, marks: moment.unwrap_or(Start) },
            names_its_moment: moment.is_some(),
            rounding: unit / 10f64.powi(decimals as i32),
        }
    }

    fn from_calendar(header: &FitsHeader, card: &FitsCard) -> Option<Self> {
        let date = date_in(header, card)?;
        if let Some((_, clock)) = card.value.split_once(['T', ' ']) {
            return Some(Self::new(time::parse_clock(date, clock)?, &[card], 1.0));
        }
        // The cards with a time of day go with the usual date, and complete none of another moment.
        let completes = moment_named(&card.keyword).is_none_or(|moment| moment == Start);
        let mut clocks = TIMES_OF_DAY.iter().filter(|_| completes).filter_map(|keyword| header.card(keyword));
        clocks.find_map(|clock| match time::parse_timestamp(&clock.value) {
            Some(utc) => Some(Self::new(utc, &[clock], 1.0)),
            None => Some(Self::new(time::parse_clock(date, &clock.value)?, &[card, clock], 1.0)),
        })
    }

    fn from_day_count(card: &FitsCard) -> Option<Self> {
        // A count with no decimals names only the night.
        let utc = day_count(card).filter(|_| card.value.contains(['.', ',']))?;
        let time = Self::new(utc, &[card], DAY);
        Some(Self { rounding: time.rounding.max(time::DAY_COUNT_TICK.as_secs_f64()), ..time })
    }

    /// A bare time of day, on whichever day brings it nearest to the header's usual time.
    fn from_time_of_day(header: &FitsHeader, clock: &FitsCard) -> Option<Self> {
        DATES.iter().filter_map(|keyword| header.card(keyword)).find_map(|dated| {
            let on_date = time::parse_clock(date_in(header, dated)?, &clock.value)?;
            let usual = Self::from_calendar(header, dated).map_or(on_date, |usual| usual.stated.utc);
            let days = (usual.duration_since(on_date).as_secs_f64() / DAY).round();
            let mut time = Self::new(time::add_seconds(on_date, days * DAY)?, &[clock], 1.0);
            time.stated.source = format!("{} and {}", dated.keyword, clock.keyword);
            Some(time)
        })
    }

    /// In UTC, if it was read on another time `scale`.
    fn converted(mut self, scale: &str) -> Option<Self> {
        let seconds_ahead = match scale {
            "GPS" => 18.0,
            "TAI" => 37.0,
            "TT" => 69.184,
            _ => return None,
        };
        self.stated.utc =
            time::add_seconds(self.stated.utc, -seconds_ahead).filter(|&utc| utc >= LAST_LEAP_SECOND)?;
        self.stated.source += &format!(", from {scale}");
        Some(self)
    }
}

/// Whether the header's times are universal time.
pub fn is_utc(header: &FitsHeader) -> bool {
    let scale = header.text("TIMESYS").unwrap_or("UTC").to_ascii_uppercase();
    scale.starts_with("UT") || scale == "GMT"
}

/// Whether a card's comment says that it gives the light's arrival at the Sun or the barycentre.
pub fn is_at_the_sun(header: &FitsHeader, keyword: &str) -> bool {
    let comment = header.card(keyword).map(|card| card.comment.to_ascii_lowercase());
    comment.is_some_and(|comment| ["helio", "baryc", "hjd", "bjd"].iter().any(|word| comment.contains(word)))
}

/// The moment that a card's name refers to, or else the first that its comment does.
fn moment_of(card: &FitsCard) -> Option<ExposureMoment> {
    let comment = card.comment.to_ascii_lowercase();
    let commented = comment.split(|letter: char| !letter.is_ascii_alphabetic()).find_map(|word| match word {
        "start" | "starts" | "started" | "starting" | "begin" | "began" | "beginning" | "open" | "opened" => {
            Some(Start)
        }
        "mid" | "middle" | "midpoint" | "midtime" | "midexposure" | "centre" | "center" | "central"
        | "average" => Some(Middle),
        "end" | "ends" | "ended" | "ending" | "stop" | "finish" | "finished" | "close" | "closed"
        | "received" => Some(End),
        _ => None,
    });
    // SharpCap's card.
    moment_named(&card.keyword).or(commented).or((card.keyword == "JD_UTC").then_some(Middle))
}

fn moment_named(keyword: &str) -> Option<ExposureMoment> {
    let parts: [(&[&str], _); 3] =
        [(&["AVG", "MID"], Middle), (&["END", "STOP", "GPS_E"], End), (&["BEG", "START"], Start)];
    parts
        .into_iter()
        .find(|(parts, _)| parts.iter().any(|part| keyword.contains(part)))
        .map(|(_, moment)| moment)
}

/// The time of a Julian or modified Julian date.
fn day_count(card: &FitsCard) -> Option<Timestamp> {
    const MJD_EPOCH: f64 = 2_400_000.5;
    let days = card.number().or_else(|| card.value.replace(',', ".").parse().ok())?;
    let is_julian = days > MJD_EPOCH || card.keyword.starts_with("JD");
    time::from_modified_julian(if is_julian { days - MJD_EPOCH } else { days })
}

fn date_text(card: &FitsCard) -> &str {
    card.value.split(['T', ' ']).next().unwrap_or_default()
}

/// A card's date. Unless the year leads in full, its comment or another card tells the order of its fields.
fn date_in(header: &FitsHeader, card: &FitsCard) -> Option<Date> {
    let text = date_text(card);
    if leads_with_year(text) {
        return time::parse_date(text);
    }
    let commented = || order_in(&card.comment)?.read(text);
    let settled = || {
        let mut dates = DateOrder::ALL.into_iter().filter_map(|order| order.read(text));
        dates.find(|&date| other_dates(header).any(|other| (date - other).get_days().abs() <= 1))
    };
    commented().or_else(settled).or_else(|| time::parse_date(text))
}

fn leads_with_year(date: &str) -> bool {
    date.find(['-', '/', '.']) == Some(4)
}

/// The order that a comment spells out, as in `mm/dd/yyyy`.
fn order_in(comment: &str) -> Option<DateOrder> {
    let letters = comment.to_ascii_lowercase().replace(['-', '/', '.'], "");
    let spellings = ["yymmdd", "ddmmyy", "mmddyy"];
    spellings
        .iter()
        .zip(DateOrder::ALL)
        .find(|(spelling, _)| letters.contains(**spelling))
        .map(|(_, order)| order)
}

/// The dates of the cards that leave no doubt about them.
fn other_dates(header: &FitsHeader) -> impl Iterator<Item = Date> {
    header.cards().iter().filter_map(|card| match card.keyword.as_str() {
        name if name.starts_with("JD") || name.starts_with("MJD") => {
            Some(Offset::UTC.to_datetime(day_count(card)?).date())
        }
        _ => time::parse_date(Some(date_text(card)).filter(|text| leads_with_year(text))?),
    })
}

/// Why the header's date is not read, if that is because day and month can't be told apart.
pub fn ambiguous_date(header: &FitsHeader) -> Option<String> {
    let is_date = |card| DateOrder::ALL.iter().any(|order| order.read(date_text(card)).is_some());
    let mut cards = DATES.iter().filter_map(|keyword| header.card(keyword));
    let card = cards.find(|card| is_date(card) && date_in(header, card).is_none())?;
    Some(format!(
        "{} is left aside, since nothing tells whether its day or its month comes first; \
         give the card the comment dd/mm/yyyy or mm/dd/yyyy",
        card.keyword
    ))
}
