//! Which of a frame's cards go into the header of a processed copy.
//!
//! Cameras break the standard in many small ways, and a copy must not: each card is repaired or left out.

use std::collections::HashSet;

use super::card::FitsCard;
use super::header::FitsHeader;
use super::timing::is_time_card;
use super::write::calendar_form;
use crate::formats::time;

/// Keywords about the old file and its samples. Here and below, numbers are left off the end.
#[rustfmt::skip]
const OBSOLETE: &[&str] = &[
    "SIMPLE", "XTENSION", "BITPIX", "NAXIS", "EXTEND", "NEXTEND", "PCOUNT", "GCOUNT", "GROUPS", "BLOCKED",
    "EXTNAME", "EXTVER", "EXTLEVEL", "INHERIT", "BSCALE", "BZERO", "BLANK", "DATAMIN", "DATAMAX",
    "CHECKSUM", "DATASUM", "DATE", "WCSAXES", "COMMENT", "HISTORY", "CONTINUE", "HIERARCH", "END",
    "TFIELDS", "THEAP", "TTYPE", "TFORM", "TUNIT", "TSCAL", "TZERO", "TNULL", "TDISP", "TDIM", "TBCOL",
    "PTYPE", "PSCAL", "PZERO", "BAYERPAT", "COLORTYP", "XBAYROFF", "YBAYROFF", "COLORSPC", "CSPACE",
    "ZIMAGE", "ZCMPTYPE", "ZBITPIX", "ZNAXIS", "ZTILE", "ZNAME", "ZVAL", "ZMASKCMP", "ZQUANTIZ", "ZDITHER",
    "ZSIMPLE", "ZTENSION", "ZEXTEND", "ZBLOCKED", "ZPCOUNT", "ZGCOUNT", "ZHECKSUM", "ZDATASUM", "ZSCALE",
    "ZZERO", "ZBLANK",
];
/// Keywords that the standard reserves for numbers.
#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "CRVAL", "CRPIX", "CDELT", "CROTA", "CRDER", "CSYER", "CD", "PC", "PV", "EQUINOX", "EPOCH", "LONPOLE",
    "LATPOLE", "MJD-OBS", "MJD-AVG", "OBSGEO-X", "OBSGEO-Y", "OBSGEO-Z", "RESTFRQ", "RESTFREQ", "RESTWAV",
];
/// Keywords that the standard reserves for strings.
#[rustfmt::skip]
const STRINGS: &[&str] = &[
    "CTYPE", "CUNIT", "CNAME", "PS", "RADESYS", "RADECSYS", "BUNIT", "OBJECT", "OBSERVER", "TELESCOP",
    "INSTRUME", "ORIGIN", "AUTHOR", "REFERENC", "CREATOR",
];
/// Keywords that are numbered by axis.
#[rustfmt::skip]
const PER_AXIS: &[&str] = &[
    "CTYPE", "CUNIT", "CNAME", "CRVAL", "CRPIX", "CDELT", "CROTA", "CRDER", "CSYER", "CD", "PC", "PV", "PS",
];

/// The cards that still hold for a processed copy of one plane.
pub fn lasting_cards(header: &FitsHeader, keep_times: bool) -> Vec<[u8; 80]> {
    let superseded = superseded_families(header);
    let mut seen = HashSet::new();
    header
        .cards()
        .iter()
        .filter(|card| keep_times || !is_time_card(&card.keyword))
        .filter(|card| !superseded.contains(&family(&card.keyword)))
        .filter_map(repaired)
        .filter(|card| seen.insert(card.keyword.clone()))
        .filter_map(|card| card.to_line())
        .collect()
}

/// Whether a keyword ties the sky to the grid of pixels.
pub(super) fn is_wcs(keyword: &str) -> bool {
    let family = family(keyword);
    PER_AXIS.contains(&family) || matches!(family.trim_end_matches("_ORDER"), "A" | "B" | "AP" | "BP")
}

/// A keyword without the numbers at its end.
pub(super) fn family(keyword: &str) -> &str {
    keyword.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '_')
}

/// The older spellings of what the header also states in a newer one. The standard forbids both at once.
fn superseded_families(header: &FitsHeader) -> Vec<&'static str> {
    let pairs = [("EQUINOX", "EPOCH"), ("PC1_1", "CD"), ("PC1_1", "CROTA")];
    pairs.into_iter().filter(|(newer, _)| header.number(newer).is_some()).map(|(_, older)| older).collect()
}

fn repaired(card: &FitsCard) -> Option<FitsCard> {
    let keyword = card.keyword.as_str();
    let family = family(keyword);
    let is_legal = keyword.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_'));
    if !is_legal || family.is_empty() || OBSOLETE.contains(&family) || is_of_a_higher_axis(keyword, family) {
        return None;
    }
    if keyword.starts_with("DATE") {
        // A bare date is left out as well: the writer then states the whole time.
        let utc = time::parse_timestamp(&card.value)?;
        return Some(FitsCard::string(keyword, calendar_form(utc), "UTC"));
    }
    let quoted = !NUMBERS.contains(&family) && (card.quoted || STRINGS.contains(&family));
    let is_logical = matches!(card.value.as_str(), "T" | "F") && !NUMBERS.contains(&family);
    // EPOCH is the deprecated name of EQUINOX.
    let keyword = if keyword == "EPOCH" { "EQUINOX" } else { keyword };
    (quoted || is_logical || card.number().is_some()).then(|| FitsCard {
        keyword: keyword.into(),
        quoted,
        ..card.clone()
    })
}

/// Whether a coordinate keyword involves an axis that a single plane does not have.
fn is_of_a_higher_axis(keyword: &str, family: &str) -> bool {
    // The second number of PV and PS counts parameters, not axes.
    let axes = if matches!(family, "CD" | "PC") { 2 } else { 1 };
    let mut numbers = keyword[family.len()..].split('_').take(axes);
    PER_AXIS.contains(&family) && numbers.any(|number| !matches!(number, "1" | "2"))
}
