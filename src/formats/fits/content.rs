//! What a header says that its image shows.

use super::header::FitsHeader;
use crate::formats::names_calibration;

/// Whether three planes are the colours of one frame. Most programs don't say so outright.
pub fn is_colour(header: &FitsHeader) -> bool {
    let texts = |keywords: &'static [&str]| keywords.iter().filter_map(|keyword| header.text(keyword));
    let is_marked = texts(&["CTYPE3", "COLORSPC", "CSPACE"]).any(|text| text.contains("RGB"));
    // These come from the programs of amateur cameras, which write cubes for nothing else.
    let is_from_camera = texts(&["BAYERPAT", "ROWORDER", "SWCREATE"]).next().is_some();
    is_marked || is_from_camera && header.text("CTYPE3").is_none()
}

/// Whether the pixels lie under a 2x2 pattern of colour filters.
pub fn is_mosaic(header: &FitsHeader) -> bool {
    let is_pattern = |text: &str| text.len() == 4 && text.bytes().all(|colour| b"RGBCMY".contains(&colour));
    let mut patterns = ["BAYERPAT", "COLORTYP"].iter().filter_map(|keyword| header.text(keyword));
    // MaxIm DL says only that the pattern is valid.
    patterns.any(|text| is_pattern(&text.to_ascii_uppercase()) || text == "VALID")
}

/// Whether it is a dark, a flat or a bias, if the header names the kind of frame.
pub fn is_calibration(header: &FitsHeader) -> Option<bool> {
    let keywords = ["IMAGETYP", "FRAMETYP", "FRAME", "OBSTYPE", "EXPTYPE"];
    let kind = keywords.iter().find_map(|keyword| header.card(keyword).filter(|card| card.quoted))?;
    Some(kind.value.split(|letter: char| !letter.is_ascii_alphabetic()).any(names_calibration))
}

pub fn has_wcs(header: &FitsHeader) -> bool {
    let has_axis = |name| {
        ["CTYPE1", "CTYPE2"].iter().filter_map(|key| header.text(key)).any(|text| text.starts_with(name))
    };
    let has_number = |key: &&str| header.number(key).is_some();
    has_axis("RA--")
        && has_axis("DEC-")
        && ["CRVAL1", "CRVAL2"].iter().all(has_number)
        && ["CD1_1", "CD1_2", "CDELT1", "PC1_1"].iter().any(has_number)
}
