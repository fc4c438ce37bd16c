//! A header that comes as text, without a file.

use anyhow::{Result, ensure};

use super::header::Header;
use super::{Metadata, carry, content, solution};

/// What a header with a WCS says, its times aside. Its cards are lines, or else 80 characters each.
pub fn wcs_in_text(text: &str) -> Result<Metadata> {
    let header = Header::of_lines(text.lines().flat_map(|line| line.trim_start().as_bytes().chunks(80)));
    ensure!(
        content::has_wcs(&header),
        "the header has no WCS: it needs CTYPE, CRVAL, and CD, PC or CDELT cards"
    );
    let (wcs, cards) = (solution::of_frame(&header), carry::lasting_cards(&header, false));
    Ok(Metadata { has_wcs: true, wcs, cards, ..Metadata::default() })
}
