//! Two-line element sets, with or without a line for the name.

use anyhow::{Context, Result, anyhow, ensure};
use jiff::civil::Date;
use jiff::tz::Offset;

use super::observer::days_of;
use super::satellite::{MeanElements, SatelliteRecord};
use super::text::{MalformedLines, name_in, number, quoted};
use crate::core::satellite_id::{parse_catalogue_number, parse_year};

/// Without the checksum.
const COLUMNS: usize = 68;
/// A longer line that starts as one of the two is no name.
const LONGEST_NAME: usize = 30;

pub fn read(text: &str, malformed: &mut MalformedLines) -> Vec<SatelliteRecord> {
    let lines = (1..).zip(text.lines().map(str::trim));
    let mut lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).peekable();
    let is_line = |start: &str, line: &str| line.starts_with(start) && line.len() > LONGEST_NAME;
    let (mut records, mut name) = (Vec::new(), None);
    while let Some((at, line)) = lines.next() {
        if is_line("1 ", line) {
            let name = name.take();
            match lines.next_if(|(_, next)| is_line("2 ", next)) {
                Some((next, second)) => records.extend(
                    (malformed.check(at, first_line(line, name)))
                        .and_then(|first| malformed.check(next, with_second_line(first, second))),
                ),
                None => malformed.add(at, anyhow!("the second line of its element set does not follow")),
            }
        } else if is_line("2 ", line) {
            malformed.add(at, anyhow!("the first line of its element set does not come before it"));
        } else if lines.peek().is_some_and(|(_, next)| is_line("1 ", next)) {
            name = name_in(line.strip_prefix("0 ").unwrap_or(line));
        } else {
            malformed.add(at, anyhow!("{} is no part of an element set", quoted(line)));
        }
    }
    records
}

fn check_form(line: &str) -> Result<()> {
    ensure!(line.is_ascii(), "it has a special character, such as a no-break space");
    ensure!(line.len() >= COLUMNS, "it has {} characters, and needs {}", line.len(), COLUMNS + 1);
    let worth = |letter: char| letter.to_digit(10).unwrap_or((letter == '-').into());
    let sum = line[..COLUMNS].chars().map(worth).sum::<u32>() % 10;
    let stated = line[COLUMNS..].chars().next().and_then(|letter| letter.to_digit(10));
    ensure!(stated.is_none_or(|stated| stated == sum), "its checksum should be {sum}");
    Ok(())
}

/// The record so far, and its ephemeris type.
fn first_line(line: &str, name: Option<String>) -> Result<(SatelliteRecord, &str)> {
    check_form(line)?;
    let start = parse_year(&line[18..20]).and_then(|year| Date::new(year, 1, 1).ok());
    let start = Offset::UTC.to_timestamp(start.context("its epoch has no year")?.into())?;
    let day = number(&line[20..32], "the epoch")?;
    ensure!((0.0..367.0).contains(&day), "a year has no day {day}");
    let elements = MeanElements {
        epoch: days_of(start) + day - 1.0,
        decay: number(&line[33..43], "the change in mean motion")?,
        drag: with_exponent(line[53..61].trim()).context("its drag term is no number")?,
        ..MeanElements::default()
    };
    let launch = &line[11..17];
    let cospar_id = parse_year(&line[9..11]).and_then(|year| cospar_id(&format!("{year}-{}", launch.trim())));
    Ok((SatelliteRecord { number: catalogue_number(&line[2..7])?, name, cospar_id, elements }, &line[62..63]))
}

fn with_second_line((first, theory): (SatelliteRecord, &str), line: &str) -> Result<SatelliteRecord> {
    check_form(line)?;
    let own = catalogue_number(&line[2..7])?;
    ensure!(own == first.number, "it is of object {own}, and the line before of {}", first.number);
    let elements = MeanElements {
        inclination: number(&line[8..16], "the inclination")?,
        node: number(&line[17..25], "the node")?,
        eccentricity: number(&format!("0.{}", line[26..33].replace(' ', "0")), "the eccentricity")?,
        perigee: number(&line[34..42], "the perigee")?,
        mean_anomaly: number(&line[43..51], "the mean anomaly")?,
        mean_motion: number(&line[52..63], "the mean motion")?,
        ..first.elements
    };
    SatelliteRecord { elements, ..first }.checked(theory)
}

/// Reads a NORAD number, in digits or in Alpha-5.
pub fn catalogue_number(text: &str) -> Result<u32> {
    // A table that has been through pandas has "25544.0".
    parse_catalogue_number(text.trim().trim_end_matches(".0"))
        .with_context(|| format!("{} is no catalogue number", quoted(text)))
}

/// The text, if it is an international designator such as "1998-067A".
pub fn cospar_id(text: &str) -> Option<String> {
    let (year, rest) = text.split_once('-')?;
    let (launch, piece) = rest.split_at_checked(3)?;
    let is_valid = year.len() == 4
        && [year, launch].concat().bytes().all(|byte| byte.is_ascii_digit())
        && (1..=3).contains(&piece.len())
        && piece.bytes().all(|byte| byte.is_ascii_uppercase());
    is_valid.then(|| text.to_owned())
}

/// Reads "-11606-4", which is -0.11606e-4.
fn with_exponent(text: &str) -> Option<f64> {
    let (sign, unsigned) =
        text.strip_prefix('-').map_or((1.0, text.trim_start_matches('+')), |rest| (-1.0, rest));
    let (digits, exponent) =
        unsigned.find(['+', '-', ' ']).map_or((unsigned, "0"), |at| unsigned.split_at(at));
    let size: f64 = format!("0.{digits}e{}", exponent.trim()).parse().ok()?;
    size.is_finite().then_some(sign * size)
}
