//! A header that comes as text, without a file.

use anyhow::{Result, ensure};

use super::header::FitsHeader;
use super::{FrameMetadata, carry, content, solution};

/// What a header with a WCS says, its times aside. Its cards are lines, or else 80 characters each.
pub fn wcs_in_text(text: &str) -> Result<FrameMetadata> {
    let header = FitsHeader::of_lines(text.lines().flat_map(|line| line.trim_start().as_bytes().chunks(80)));
    ensure!(
        content::has_wcs(&header),
        "the header has no WCS: it needs CTYPE, CRVAL, and CD, PC or CDELT cards"
    );
    let (wcs, cards) = (solution::of_frame(&header), carry::lasting_cards(&header, false));
    Ok(FrameMetadata { has_wcs: true, wcs, cards, ..FrameMetadata::default() })
}
