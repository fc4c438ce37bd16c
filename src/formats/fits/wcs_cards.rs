//! Writes the built-in solver's solution as a FITS header with no image, as other solvers do.

use jiff::Timestamp;

use super::header::FitsCard;
use super::timing::calendar_form;
use super::write::header;
use crate::core::solution::PlateSolution;
use crate::core::wcs::{PolynomialTerm, ra_dec};

/// The `ORIGIN` of such a file. Its time has been corrected already.
pub const OWN_ORIGIN: &str = "skysift";

/// The bytes of a .wcs file. `time` is the mid-exposure that the solution holds for, and `site` the latitude,
/// longitude and height.
pub fn solution_file(solution: &PlateSolution, time: Option<Timestamp>, site: Option<[f64; 3]>) -> Vec<u8> {
    let PlateSolution { wcs, stars, rms, errors, zero_point } = solution;
    let number =
        |keyword: &str, value: f64, comment| FitsCard::unquoted(keyword, format!("{value:.14E}"), comment);
    let mut cards = vec![
        FitsCard::unquoted("SIMPLE", "T", ""),
        FitsCard::unquoted("BITPIX", 8, ""),
        FitsCard::unquoted("NAXIS", 0, ""),
        FitsCard::unquoted("WCSAXES", 2, ""),
        FitsCard::string("ORIGIN", OWN_ORIGIN, ""),
        FitsCard::unquoted("IMAGEW", errors.shape.width, "columns of the frame"),
        FitsCard::unquoted("IMAGEH", errors.shape.height, "rows of the frame"),
        FitsCard::string("RADESYS", "ICRS", ""),
        number("LONPOLE", 180.0, ""),
        FitsCard::unquoted("NSTARS", stars, "stars that were fitted"),
        number("STARRMS", *rms, "[arcsec] their RMS distance from the fit"),
    ];
    cards.extend(time.map(|time| FitsCard::string("DATE-AVG", calendar_form(time), "mid-exposure, UTC")));
    let geodetic = ["OBSGEO-B", "OBSGEO-L", "OBSGEO-H"].into_iter().zip(site.into_iter().flatten());
    cards.extend(geodetic.map(|(keyword, value)| number(keyword, value, "")));
    let projection = if wcs.zpn.is_some() { "ZPN" } else { "TAN" };
    for (axis, (name, letter)) in [("RA--", 'A'), ("DEC-", 'B')].into_iter().enumerate() {
        let (n, terms) = (axis + 1, &wcs.sip[axis].0);
        let order = terms.iter().map(|PolynomialTerm(_, [x, y, _])| x + y).max().unwrap_or(0);
        cards.extend([
            FitsCard::string(&format!("CTYPE{n}"), format!("{name}-{projection}-SIP"), ""),
            FitsCard::string(&format!("CUNIT{n}"), "deg", ""),
            number(&format!("CRVAL{n}"), ra_dec(&wcs.centre)[axis], ""),
            // FITS counts pixels from 1.
            number(&format!("CRPIX{n}"), wcs.reference[axis] + 1.0, ""),
            number(&format!("CD{n}_1"), wcs.matrix[axis][0], ""),
            number(&format!("CD{n}_2"), wcs.matrix[axis][1], ""),
            number(&format!("CRDER{n}"), wcs.error / 3600.0, "[deg] typical error of the solution"),
            FitsCard::unquoted(&format!("{letter}_ORDER"), order, ""),
        ]);
        cards.extend(
            terms
                .iter()
                .map(|PolynomialTerm(value, [x, y, _])| number(&format!("{letter}_{x}_{y}"), *value, "")),
        );
    }
    cards.extend(
        wcs.zpn
            .iter()
            .flatten()
            .enumerate()
            .map(|(power, &value)| number(&format!("PV2_{power}"), value, "")),
    );
    if let Some(zero_point) = zero_point {
        cards.push(number("MAGZERO", zero_point.central(), "magnitude of one unit of light at the centre"));
        cards.push(FitsCard::string("MAGBAND", zero_point.band.as_str(), "the catalogue's band"));
    }
    header(&cards, &[])
}
