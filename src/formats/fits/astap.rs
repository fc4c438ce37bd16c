//! What must be known to read the headers that the plate solver ASTAP writes.

use super::header::{FitsHeader, keyword_stem};
use super::wcs;

/// Whether ASTAP made the header itself, for an image that was no FITS file. It has then turned the rows over.
pub fn has_made(header: &FitsHeader) -> bool {
    header.has_comment("Written by ASTAP")
}

/// Whether it made the header for a PNG, JPEG or TIFF file. `DATE-OBS` is then that file's modification time.
pub fn is_of_a_picture(header: &FitsHeader) -> bool {
    has_made(header) && header.card("EXPTIME").or(header.card("EXPOSURE")).is_none()
}

/// Whether the solution is ASTAP's, and no other program has changed it since.
fn has_solved(header: &FitsHeader) -> bool {
    let mark = header.card("PLTSOLVD").filter(|card| card.value == "T");
    mark.is_some_and(|mark| mark.comment.is_empty() || mark.comment.contains("ASTAP"))
        && wcs::steps_match_cd(header)
}

/// The frame's size, which ASTAP leaves out. Its reference pixel is the frame's centre.
pub fn solved_axes(header: &FitsHeader) -> Option<Vec<u64>> {
    let length = |keyword| Some(2.0 * header.number(keyword)? - 1.0).filter(|length| length.fract() == 0.0);
    has_solved(header).then(|| Some(vec![length("CRPIX1")? as u64, length("CRPIX2")? as u64]))?
}

/// Removes what is left of an earlier solution. ASTAP's is a `CD` matrix for J2000, with SIP only if it says so.
pub fn drop_stale_cards(header: &mut FitsHeader) {
    if !has_solved(header) {
        return;
    }
    let axis = header.text("CTYPE1").unwrap_or_default();
    // SCAMP may refine a solution afterwards, and leave the projection's name as it was.
    let (has_sip, has_tpv) =
        (axis.ends_with("SIP"), axis.ends_with("TPV") || header.card("ASTRRMS1").is_some());
    header.retain(|card| match keyword_stem(&card.keyword).trim_end_matches("_ORDER") {
        "PC" | "LONPOLE" | "LATPOLE" => false,
        "CUNIT" => card.value == "deg",
        "A" | "B" | "AP" | "BP" => has_sip,
        "PV" => has_tpv,
        "EQUINOX" | "EPOCH" => card.number() == Some(2000.0),
        "RADESYS" | "RADECSYS" => matches!(card.value.as_str(), "ICRS" | "FK5"),
        _ => true,
    });
}
