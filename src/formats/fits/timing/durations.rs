//! The cards that give lengths of time, each in a unit of its own.

use crate::formats::fits::header::FitsHeader;
use crate::formats::time::{DAY, seconds_in};

const EXPOSURES: [&str; 4] = ["EXPTIME", "EXPOSURE", "XPOSURE", "EXP_TIME"];
/// Longer than any exposure, in seconds.
const MAX_EXPOSURE: f64 = 1e7;

/// In seconds.
pub fn exposure(header: &FitsHeader) -> Option<f64> {
    EXPOSURES.iter().find_map(|keyword| seconds(header, keyword))
}

pub fn is_exposure_card(keyword: &str) -> bool {
    EXPOSURES.contains(&keyword)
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
        Some(step * seconds_in(unit)?)
    };
    // KCT is the "kinetic cycle time" of Andor's cameras.
    let cycle = || ["KCT", "CADENCE"].iter().find_map(|keyword| seconds(header, keyword));
    let rate = || ["FRAMERAT", "FPS"].iter().find_map(|keyword| header.number(keyword)).map(f64::recip);
    of_axis().or_else(cycle).or_else(rate).filter(|&seconds| seconds > 0.0 && seconds < MAX_EXPOSURE)
}

/// A card's value in seconds. Its unit follows the number, or is in its comment or else in `TIMEUNIT`.
fn seconds(header: &FitsHeader, keyword: &str) -> Option<f64> {
    let card = header.card(keyword)?;
    let digits = card.value.trim_end_matches(|letter: char| letter.is_ascii_alphabetic() || letter == ' ');
    let number: f64 = card.number().or_else(|| digits.replace(',', ".").parse().ok())?;
    let of_header = || {
        let unit = seconds_in(&header.text("TIMEUNIT")?.to_ascii_lowercase())?;
        // Days are meant for dates. Only the standard's own card is bound to follow them.
        (keyword == "XPOSURE" || unit < DAY).then_some(unit)
    };
    let unit = unit_in(&card.value[digits.len()..]).or_else(|| unit_in(&card.comment)).or_else(of_header);
    Some(number * unit.unwrap_or(1.0)).filter(|seconds| (0.0..MAX_EXPOSURE).contains(seconds))
}

/// The unit of time in a comment's brackets, or else the first that it names, in seconds.
fn unit_in(comment: &str) -> Option<f64> {
    // A micro sign is not ASCII, and has become question marks.
    let comment = comment.to_ascii_lowercase().replace("?s", " us").replace("'s", "");
    let comment = ["milli", "micro"].iter().fold(comment, |comment, prefix| {
        comment.replace(&format!("{prefix}-"), prefix).replace(&format!("{prefix} "), prefix)
    });
    let bracketed = comment.split(['[', '(']).skip(1).filter_map(|rest| rest.split([']', ')']).next());
    let words = comment.split(|letter: char| !letter.is_ascii_alphabetic());
    // Alone, these letters are too often something else.
    bracketed.chain(words.filter(|word| !matches!(*word, "d" | "h"))).find_map(|word| seconds_in(word.trim()))
}
