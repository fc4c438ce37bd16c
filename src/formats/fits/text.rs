//! A header that comes as text, without a file.

use anyhow::{Context, Result, ensure};

use super::header::Header;
use super::{BLOCK, Metadata, carry, content};

/// What a header with a WCS says, its times aside. Its cards are lines, or else 80 characters each.
pub fn wcs_in_text(text: &str) -> Result<Metadata> {
    let mut bytes = Vec::new();
    for line in text.lines().chain(["END"]) {
        bytes.extend(line.trim_start().bytes());
        bytes.resize(bytes.len().next_multiple_of(80), b' ');
    }
    bytes.resize(bytes.len().next_multiple_of(BLOCK), b' ');
    let header = Header::read(&mut &bytes[..], "")?.context("the header is empty")?;
    ensure!(
        content::has_wcs(&header),
        "the header has no WCS: it needs CTYPE, CRVAL, and CD, PC or CDELT cards"
    );
    Ok(Metadata { has_wcs: true, cards: carry::lasting_cards(&header, false), ..Metadata::default() })
}
