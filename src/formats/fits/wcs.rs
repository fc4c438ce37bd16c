//! Moves a header's world coordinates onto a cropped or binned image.

use super::card::FitsCard;
use super::carry::{family, is_wcs};
use crate::core::layout::ImageLayout;

/// Other ties to the old grid of pixels: IRAF's sections and offsets, and the Digitized Sky Survey's plate solution.
const UNMOVABLE: &[&str] =
    &["LTV", "LTM", "DATASEC", "TRIMSEC", "BIASSEC", "CCDSEC", "CNPIX", "PPO", "AMDX", "AMDY", "PLTRAH"];

/// The cards of an input frame, as they hold for its working image.
pub fn regridded(lines: &[[u8; 80]], layout: &ImageLayout) -> Vec<[u8; 80]> {
    let mut cards: Vec<FitsCard> = lines.iter().filter_map(FitsCard::parse).collect();
    cards.extend(implied(&cards));
    cards.retain(|card| !UNMOVABLE.contains(&family(&card.keyword)));
    cards.retain(|card| layout.traceable || !is_wcs(&card.keyword));
    for card in &mut cards {
        if let Some(value) = card.number().and_then(|value| moved(&card.keyword, value, layout)) {
            card.value = format!("{value:.13E}");
        }
    }
    cards.iter().filter_map(FitsCard::to_line).collect()
}

/// The cards that the header leaves to their defaults, which will hold no longer.
fn implied(cards: &[FitsCard]) -> Vec<FitsCard> {
    let has = |keyword: &str| cards.iter().any(|card| card.keyword == keyword);
    let mut implied = Vec::new();
    for letter in cards.iter().filter_map(|card| card.keyword.strip_prefix("CTYPE1")) {
        let has_matrix = ["1_1", "1_2"].iter().any(|element| has(&format!("CD{element}{letter}")));
        for axis in [1, 2] {
            implied.push(FitsCard::bare(&format!("CRPIX{axis}{letter}"), 0, ""));
            implied.extend((!has_matrix).then(|| FitsCard::bare(&format!("CDELT{axis}{letter}"), 1, "")));
        }
    }
    implied.retain(|card| !has(&card.keyword));
    implied
}

/// A keyword's new value, if it depends on the grid.
fn moved(keyword: &str, value: f64, layout: &ImageLayout) -> Option<f64> {
    let bin = layout.bin as f64;
    if let ["A" | "B" | "AP" | "BP", powers @ ..] = &keyword.split('_').collect::<Vec<_>>()[..] {
        // SIP distortion: a polynomial that takes pixels and gives pixels.
        return match powers {
            [p, q] => Some(
                value * bin.powi(i32::from(p.parse::<u8>().ok()?) + i32::from(q.parse::<u8>().ok()?) - 1),
            ),
            ["DMAX"] => Some(value / bin),
            _ => None,
        };
    }
    // A last letter names an alternative description. FITS counts pixels from 1.
    match keyword.strip_suffix(|letter: char| letter.is_ascii_uppercase()).unwrap_or(keyword) {
        "CRPIX1" => Some(layout.to_working([value - 1.0; 2])[0] + 1.0),
        "CRPIX2" => Some(layout.to_working([value - 1.0; 2])[1] + 1.0),
        "CDELT1" | "CDELT2" | "CD1_1" | "CD1_2" | "CD2_1" | "CD2_2" => Some(value * bin),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::frame::Shape;

    fn regrid(cards: &[(&str, f64)]) -> Vec<(String, f64)> {
        let layout =
            ImageLayout { corner: [10, 20], bin: 2, ..ImageLayout::whole(Shape { width: 99, height: 99 }) };
        let lines: Vec<_> =
            cards.iter().filter_map(|(key, value)| FitsCard::bare(key, value, "").to_line()).collect();
        let cards = regridded(&lines, &layout).into_iter().filter_map(|line| FitsCard::parse(&line));
        cards.map(|card| (card.keyword.clone(), card.number().unwrap())).collect()
    }

    #[test]
    fn the_reference_pixel_the_scale_and_the_distortion_follow_the_grid() {
        for (keyword, before, after) in [
            // The corner between the first four pixels that are kept is the middle of the first binned one.
            ("CRPIX1", 11.5, 1.0),
            ("CRPIX2A", 25.5, 3.0),
            ("CD1_2", -0.25, -0.5),
            ("CDELT2", 3.0, 6.0),
            ("PC1_1", 0.5, 0.5),
            ("CRVAL1", 83.0, 83.0),
            ("A_ORDER", 3.0, 3.0),
            ("A_2_1", 0.5, 2.0),
            ("BP_0_0", 0.5, 0.25),
        ] {
            assert_eq!(regrid(&[(keyword, before), ("LTV1", 4.0)]), [(keyword.to_owned(), after)]);
        }
    }

    #[test]
    fn defaults_are_spelled_out() {
        let cards = regrid(&[("CTYPE1", 0.0), ("CRPIX2", 21.5), ("PC1_1", 0.5)]);
        let added: Vec<_> = cards[3..].iter().map(|(keyword, value)| (&keyword[..], *value)).collect();
        assert_eq!(added, [("CRPIX1", -4.75), ("CDELT1", 2.0), ("CDELT2", 2.0)]);
    }
}
