//! What a header says that its image shows: the kind of frame, its colours, and where the telescope pointed.

use super::header::FitsHeader;
use crate::formats::kind::FrameKind;
use crate::formats::reader::Pointing;

/// The mount's own cards come first: a plate solution is missing from every clouded frame.
const POSITIONS: [[&str; 2]; 6] = [
    ["RA", "DEC"],
    ["OBJCTRA", "OBJCTDEC"],
    ["TELRA", "TELDEC"],
    ["RA_DEG", "DEC_DEG"],
    ["OBJRA", "OBJDEC"],
    ["RA_OBJ", "DEC_OBJ"],
];
const FILTERS: [&str; 5] = ["FILTER", "FILTNAM", "FILTNAME", "FILTER1", "FILTER2"];
const DEGREES_PER_HOUR: f64 = 15.0;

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

fn kind_text(header: &FitsHeader) -> Option<&str> {
    let keywords = ["IMAGETYP", "FRAMETYP", "FRAME", "OBSTYPE", "EXPTYPE"];
    Some(&keywords.iter().find_map(|keyword| header.card(keyword).filter(|card| card.quoted))?.value)
}

/// The kind of frame, if the header names it.
pub fn kind(header: &FitsHeader) -> Option<FrameKind> {
    kind_text(header).map(FrameKind::named_in)
}

/// Whether it was combined from several frames.
pub fn is_stack(header: &FitsHeader) -> bool {
    ["STACKCNT", "NCOMBINE", "NSTACK"].iter().any(|keyword| header.number(keyword) > Some(1.0))
}

/// Whether it is a stack, or is called a master.
pub fn is_master(header: &FitsHeader) -> bool {
    is_stack(header) || kind_text(header).is_some_and(|text| text.to_ascii_lowercase().contains("master"))
}

fn filter(header: &FitsHeader) -> Option<String> {
    let filters: Vec<&str> = FILTERS.iter().filter_map(|keyword| header.text(keyword)).collect();
    (!filters.is_empty()).then(|| filters.join("+"))
}

/// The filter that a frame's cards name.
pub fn filter_in(cards: &[[u8; 80]]) -> Option<String> {
    filter(&FitsHeader::of_lines(cards.iter().map(|line| &line[..]).filter(|line| line.starts_with(b"FILT"))))
}

/// Where the telescope pointed, and through which filter. The frame's shorter side is `pixels` long.
pub fn pointing(header: &FitsHeader, pixels: usize) -> Pointing {
    let positions = POSITIONS.iter().filter_map(|pair| position(header, pair)).chain(wcs_position(header));
    Pointing {
        position: positions.min_by_key(|position| *position == Pointing::UNSET),
        width: degrees_per_pixel(header).map(|scale| scale * pixels as f64),
        object: header.text("OBJECT").map(str::to_owned),
        filter: filter(header),
    }
}

/// Every position in degrees that a frame's cards may mean, the likeliest first, and the degrees per pixel.
pub fn rough_pointing(cards: &[[u8; 80]]) -> (Vec<[f64; 2]>, Option<f64>) {
    let header = FitsHeader::of_lines(cards.iter().map(|line| &line[..]));
    let mut positions = Vec::from_iter(
        POSITIONS.iter().filter_map(|pair| position(&header, pair)).chain(wcs_position(&header)),
    );
    positions.retain(|position| *position != Pointing::UNSET);
    // Hours and degrees are written both as bare numbers and in sexagesimal form.
    for pair @ [ra, dec] in &POSITIONS {
        let [ra, dec] = [ra, dec].map(|keyword| {
            header.card(keyword).and_then(|card| card.number().or_else(|| sexagesimal(&card.value)))
        });
        let Some((ra, dec)) =
            ra.zip(dec).filter(|&(ra, dec)| dec.abs() <= 90.0 && [ra, dec] != Pointing::UNSET)
        else {
            continue;
        };
        let others = [[ra * DEGREES_PER_HOUR, dec], [ra, dec]].into_iter();
        positions.extend(
            others.filter(|other| other[0].abs() <= 360.0 && Some(*other) != position(&header, pair)),
        );
    }
    (positions, degrees_per_pixel(&header))
}

fn position(header: &FitsHeader, [ra, dec]: &[&str; 2]) -> Option<[f64; 2]> {
    let (ra, dec) = (header.card(ra)?, header.card(dec)?);
    let comment = ra.comment.to_ascii_lowercase();
    let says_hours = (comment.contains("hour") || comment.contains("[h]")) && !comment.contains("deg");
    let ra = match ra.number() {
        Some(degrees) if !says_hours => degrees,
        hours => hours.or_else(|| sexagesimal(&ra.value))? * DEGREES_PER_HOUR,
    };
    let dec = dec.number().or_else(|| sexagesimal(&dec.value))?;
    (ra.abs() <= 360.0 && dec.abs() <= 90.0).then_some([ra, dec])
}

fn wcs_position(header: &FitsHeader) -> Option<[f64; 2]> {
    let is_equatorial = header.text("CTYPE1").is_none_or(|axis| axis.starts_with("RA"));
    position(header, &["CRVAL1", "CRVAL2"]).filter(|_| is_equatorial)
}

/// Reads `12 34 56.7`, `-00:30:00` and `12h34m`.
pub fn sexagesimal(text: &str) -> Option<f64> {
    let parts = text.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    let parts: Result<Vec<f64>, _> = parts.filter(|part| !part.is_empty()).map(str::parse).collect();
    let parts = parts.ok().filter(|parts| matches!(parts.len(), 2 | 3))?;
    let size = parts.iter().rev().fold(0.0, |finer, part| part + finer / 60.0);
    Some(if text.starts_with('-') { -size } else { size })
}

fn degrees_per_pixel(header: &FitsHeader) -> Option<f64> {
    let number = |keyword: &str| header.number(keyword);
    let from_matrix = || Some(number("CD1_1")?.hypot(number("CD2_1").unwrap_or(0.0)));
    let from_steps = || {
        let row_length = number("PC1_1").unwrap_or(1.0).hypot(number("PC1_2").unwrap_or(0.0));
        Some(number("CDELT1").unwrap_or(1.0).abs() * row_length)
    };
    let from_arcseconds = || Some(["PIXSCALE", "SECPIX", "SECPIX1"].into_iter().find_map(number)? / 3600.0);
    // Micrometres over millimetres.
    let from_optics = || Some((1e-3 * number("XPIXSZ")? / number("FOCALLEN")?).to_degrees());
    let scales = [from_matrix(), from_steps(), from_arcseconds(), from_optics()];
    // A CDELT of 1 leaves the scale to another card, even if a rounded PC matrix makes it 0.99999.
    scales.into_iter().flatten().find(|scale| *scale > 0.0 && *scale < 0.99)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(cards: &[&str]) -> Pointing {
        pointing(&FitsHeader::of_lines(cards.iter().map(|card| card.as_bytes())), 1000)
    }

    #[test]
    fn every_spelling_of_a_position_gives_degrees() {
        for cards in [
            &["RA      = 187.5", "DEC     = -0.5"][..],
            &["RA      = 12.5 / [hours]", "DEC     = '-0.5'"],
            &["RA      = '12:30:00.0'", "DEC     = '-00:30:00'", "CRVAL1  = 1", "CRVAL2  = 2"],
            &["RA      = 'unknown'", "DEC     = ''", "OBJCTRA = '12 30 00'", "OBJCTDEC= '-00 30'"],
            &["OBJCTRA = '00 00 00'", "OBJCTDEC= '+00 00 00'", "CRVAL1  = 187.5", "CRVAL2  = -0.5"],
            &["RA      = -999", "DEC     = -999", "CRVAL1  = 187.5", "CRVAL2  = -0.5"],
        ] {
            assert_eq!(read(cards).position, Some([187.5, -0.5]), "{cards:?}");
        }
        assert_eq!(read(&["CTYPE1  = 'WAVE'", "CRVAL1  = 1", "CRVAL2  = 2"]).position, None);
    }

    #[test]
    fn a_right_ascension_of_no_stated_unit_may_be_in_hours_or_in_degrees() {
        let positions = |cards: [&str; 2]| {
            rough_pointing(&cards.map(|card| format!("{card:80}").as_bytes().try_into().unwrap())).0
        };
        assert_eq!(positions(["RA      = 12.5", "DEC     = 3"]), [[12.5, 3.0], [187.5, 3.0]]);
        assert_eq!(positions(["RA      = '12:30:00'", "DEC     = 3"]), [[187.5, 3.0], [12.5, 3.0]]);
        assert_eq!(positions(["RA      = '187:30:00'", "DEC     = 3"]), [[187.5, 3.0]]);
        assert_eq!(positions(["RA      = 0", "DEC     = 0"]), [[0.0; 2]; 0]);
    }

    #[test]
    fn the_width_comes_from_the_solution_or_the_optics() {
        for cards in [
            &["CD1_1   = 0.0003", "CD2_1   = -0.0004"][..],
            &["CDELT1  = 1", "PIXSCALE= 1.8"],
            &["CDELT1  = 1", "PC1_1   = 0.0003", "PC1_2   = -0.0004"],
            &["XPIXSZ  = 8.727", "FOCALLEN= 1000"],
        ] {
            assert!((read(cards).width.unwrap() - 0.5).abs() < 1e-3, "{cards:?}");
        }
        assert_eq!(read(&["XPIXSZ  = 4", "FOCALLEN= 0"]).width, None);
    }
}
