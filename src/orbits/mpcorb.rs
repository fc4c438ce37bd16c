//! The Minor Planet Center's orbits, in the fixed columns of MPCORB.DAT.

use std::io::{BufRead, Read};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use sofars::cal::cal2jd;
use sofars::consts::{DAS2R, DJM00};

use super::asteroid::Asteroid;
use super::text::{MalformedLines, OrbitText, ensure_text, name_in, number, quoted};

/// The elements end here. Later columns may be missing.
const ELEMENTS_END: usize = 103;
/// The columns between the elements. A character in one of them means that the line is out of place.
const BLANK_COLUMNS: [usize; 9] = [7, 19, 25, 35, 46, 57, 68, 79, 91];
const MAX_LINE_BYTES: u64 = 1 << 12;
/// A file with no orbit among this many lines is of something else.
const MAX_HEADER_LINES: usize = 1000;
/// In astronomical units. Nothing outlasts a closer perihelion.
const MIN_PERIHELION: f64 = 0.01;
const DEFAULT_SLOPE: f64 = 0.15;
/// Each step of the uncertainty parameter U multiplies the runoff by e to this power, from one arcsecond.
const RUNOFF_STEP: f64 = 1.49;
const BASE_62: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
/// Of a provisional designation.
const LETTERS: &[u8] = b"ABCDEFGHJKLMNOPQRSTUVWXYZ";

pub fn read(text: &mut OrbitText, malformed: &mut MalformedLines) -> Result<Vec<Asteroid>> {
    let (mut asteroids, mut bytes) = (Vec::new(), Vec::new());
    for at in 1.. {
        bytes.clear();
        if text.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        if asteroids.is_empty() {
            ensure_text(&bytes)?;
            let has_lines = !bytes.trim_ascii_end().contains(&b'\r');
            ensure!(has_lines, "its lines end in CR; save it with LF or CRLF line ends");
        }
        if bytes.len() as u64 == MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
            text.skip_until(b'\n')?;
        }
        match bytes.trim_ascii_end() {
            [] | [b'#', ..] => {}
            // The end of the header.
            [b'-', b'-', b'-', ..] if asteroids.is_empty() => *malformed = MalformedLines::default(),
            line => asteroids.extend(malformed.check(at, asteroid(line))),
        }
        if asteroids.is_empty() && at > MAX_HEADER_LINES {
            break;
        }
    }
    Ok(asteroids)
}

fn asteroid(line: &[u8]) -> Result<Asteroid> {
    let elements = line.get(..ELEMENTS_END).and_then(|start| str::from_utf8(start).ok());
    let elements =
        elements.filter(|text| text.is_ascii() && BLANK_COLUMNS.iter().all(|&at| line[at] == b' '));
    let text = elements.with_context(|| {
        format!("{} is not in the columns of MPCORB.DAT", quoted(&String::from_utf8_lossy(line)))
    })?;
    let later = |columns: Range<usize>| {
        str::from_utf8(line.get(columns.start..columns.end.min(line.len())).unwrap_or_default())
            .unwrap_or("")
            .trim()
    };
    let optional = |columns: Range<usize>, what| {
        Some(text[columns].trim()).filter(|cell| !cell.is_empty()).map(|cell| number(cell, what)).transpose()
    };
    let angle = |columns: Range<usize>, what| number(&text[columns], what).map(f64::to_radians);
    let (eccentricity, axis) =
        (number(&text[70..79], "the eccentricity")?, number(&text[92..103], "the axis")?);
    ensure!(
        (0.0..1.0).contains(&eccentricity) && axis * (1.0 - eccentricity) >= MIN_PERIHELION,
        "an eccentricity of {eccentricity} with an axis of {axis} is impossible"
    );
    let (id, epoch) = (text[..7].trim(), &text[20..25]);
    let epoch =
        packed_date(epoch.as_bytes()).with_context(|| format!("{} is no packed epoch", quoted(epoch)))?;
    let slope = optional(14..19, "G")?.unwrap_or(DEFAULT_SLOPE);
    let span = later(127..136);
    Ok(Asteroid {
        id: unpacked_designation(id)
            .with_context(|| format!("{} is no packed designation", quoted(id)))?
            .into(),
        name: later(166..194).split_once(')').and_then(|(_, name)| name_in(name)).map(Into::into),
        epoch,
        mean_anomaly: angle(26..35, "the mean anomaly")?,
        perihelion: angle(37..46, "the perihelion")?,
        node: angle(48..57, "the node")?,
        inclination: angle(59..68, "the inclination")?,
        eccentricity,
        axis,
        brightness: optional(8..13, "H")?.map(|absolute| [absolute as f32, slope as f32]),
        runoff: runoff(later(105..106), span),
        arc: observed_arc(span, later(194..202), epoch),
    })
}

/// The shortest arcs have a letter for U, or nothing. So do orbits from other sources, which state no arc.
fn runoff(parameter: &str, span: &str) -> f32 {
    let unstated = if parameter.is_empty() && !span.ends_with("days") { 0 } else { 9 };
    (DAS2R * (RUNOFF_STEP * f64::from(parameter.parse::<u8>().unwrap_or(unstated))).exp()) as f32
}

/// `span` is "1999-2024" or "17 days", and `last` is like "20240131".
fn observed_arc(span: &str, last: &str, epoch: f64) -> [f32; 2] {
    let last = last.parse::<i32>().ok().and_then(|date| day_of(date / 10_000, date / 100 % 100, date % 100));
    let last = last.unwrap_or(epoch);
    let first = match span.strip_suffix("days") {
        Some(days) => days.trim().parse::<u16>().ok().map(|days| last - f64::from(days)),
        None => span.split_once('-').and_then(|(year, _)| day_of(year.parse().ok()?, 12, 31)),
    };
    [first.unwrap_or(last).min(last) as f32, last as f32]
}

/// The start of a date, in days since J2000.
fn day_of(year: i32, month: i32, day: i32) -> Option<f64> {
    Some(cal2jd(year, month, day).ok().filter(|_| (1800..2100).contains(&year))?.1 - DJM00)
}

fn base_62(digits: &[u8]) -> Option<u32> {
    let worth = |digit: &u8| BASE_62.iter().position(|known| known == digit);
    digits.iter().try_fold(0, |value, digit| Some(62 * value + worth(digit)? as u32))
}

/// Decimal digits, of which the first may be a letter that stands for two.
fn packed_number(digits: &[u8]) -> Option<u32> {
    let (first, rest) = digits.split_first()?;
    rest.iter()
        .try_fold(base_62(&[*first])?, |value, &digit| Some(10 * value + char::from(digit).to_digit(10)?))
}

fn packed_date(text: &[u8]) -> Option<f64> {
    let [year, month, day] = [packed_number(&text[..3])?, base_62(&text[3..4])?, base_62(&text[4..])?];
    day_of(year as i32, month as i32, day as i32).filter(|_| year >= 1900)
}

/// A number or a provisional designation, as people write it.
pub fn unpacked_designation(packed: &str) -> Option<String> {
    let provisional = |year: u32, half_month: u8, letter: u8, cycle: u32| {
        let ([first, second], count) = ([half_month, letter].map(char::from), cycle.to_string());
        let is_valid = LETTERS.contains(&half_month) && LETTERS.contains(&letter);
        is_valid.then(|| format!("{year} {first}{second}{}", if cycle > 0 { &count } else { "" }))
    };
    match packed.as_bytes() {
        digits if digits.len() == 5 && digits[0] != b'~' || digits.iter().all(u8::is_ascii_digit) => {
            packed_number(digits).map(|number| number.to_string())
        }
        [b'~', digits @ ..] if digits.len() == 4 => {
            base_62(digits).map(|count| (620_000 + count).to_string())
        }
        &[first @ (b'P' | b'T'), second, b'S', _, _, _, _] => {
            Some(format!("{} {}-{}", packed[3..].parse::<u16>().ok()?, char::from(first), char::from(second)))
        }
        // The 620th cycle of a half month is the first that needs this form.
        [b'_', year, half_month, digits @ ..] if digits.len() == 4 => {
            let (count, letters) = (base_62(digits)?, LETTERS.len() as u32);
            let letter = LETTERS[(count % letters) as usize];
            provisional(2000 + base_62(&[*year])?, *half_month, letter, 620 + count / letters)
        }
        text @ &[b'I'..=b'L', _, _, half_month, _, _, letter] => {
            provisional(packed_number(&text[..3])?, half_month, letter, packed_number(&text[4..6])?)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn designations_are_unpacked() {
        for (packed, expected) in [
            ("05945", "5945"),
            ("A0345", "100345"),
            ("a0017", "360017"),
            ("~0000", "620000"),
            ("~AZaz", "3140113"),
            ("J95X00A", "1995 XA"),
            ("K24Y04R", "2024 YR4"),
            ("K07Tf8A", "2007 TA418"),
            ("_OA004S", "2024 AB631"),
            ("PLS2040", "2040 P-L"),
            ("T3S4101", "4101 T-3"),
        ] {
            assert_eq!(unpacked_designation(packed).as_deref(), Some(expected));
        }
        assert_eq!(["", "=1+1", "K24I04R", "0594x", "K24Y04"].map(unpacked_designation), [const { None }; 5]);
    }
}
