//! Reads a header's world coordinates. What would give a wrong position is refused, with the reason.

use std::array::from_fn;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sofars::vm::{ppsp, sxp};

use super::header::{FitsHeader, keyword_stem};
use crate::core::wcs::{Polynomial, PolynomialTerm, SkyDirection, Wcs, east_and_north, rotate_back, toward};

/// Keywords of distortions that lie in tables or in records of their own, and of the Digitized Sky Survey's plates.
const UNSUPPORTED: [&str; 5] = ["CPDIS", "CQDIS", "D2IMDIS", "D2IMEXT", "AMDX"];
const MAX_SIP_ORDER: f64 = 20.0;
const TPV_ORDER: u8 = 7;
const MAX_ZPN_POWER: u8 = 20;
/// The shares by which two statements of one scale, and of one matrix, may differ.
const SAME_SCALE: f64 = 0.01;
const SAME_MATRIX: f64 = 0.001;

/// One polynomial for each axis.
type DistortionPolynomials = [Polynomial; 2];
type Matrix2x2 = [[f64; 2]; 2];

/// Whether a header has axes on the sky and a scale, whether or not its projection is supported.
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

/// The solution as a frame carries it, or why it can't be used.
pub fn of_frame(header: &FitsHeader) -> Option<Result<Arc<Wcs>, String>> {
    read(header).map(|read| read.map(Arc::new).map_err(|reason| reason.to_string()))
}

/// `None` if the header has no celestial axes.
pub fn read(header: &FitsHeader) -> Option<Result<Wcs>> {
    let types = ["CTYPE1", "CTYPE2"].map(|keyword| header.text(keyword).unwrap_or("").to_ascii_uppercase());
    let is_longitude =
        |name: &str| name == "RA" || name.len() == 4 && (name.ends_with("LON") || name.ends_with("LN"));
    let is_celestial = types.iter().filter_map(|text| text.split('-').next()).any(is_longitude);
    is_celestial.then(|| read_celestial(header, &types))
}

fn read_celestial(header: &FitsHeader, types: &[String; 2]) -> Result<Wcs> {
    let [ra, dec] = if types[0].starts_with("DEC") { [1, 0] } else { [0, 1] };
    let projection =
        types[ra].strip_prefix("RA---").filter(|&code| types[dec].strip_prefix("DEC--") == Some(code));
    let Some(projection @ ("TAN" | "TAN-SIP" | "TPV" | "ZPN" | "ZPN-SIP")) = projection else {
        bail!(
            "its axes are {} and {}, and only RA and DEC in TAN, TPV or ZPN are supported",
            types[0],
            types[1]
        );
    };
    let required = |family: &str, axis: usize| {
        let keyword = format!("{family}{}", axis + 1);
        number(header, &keyword)?.with_context(|| format!("it has no {keyword}"))
    };
    let units = [degrees_in(header, "CUNIT1")?, degrees_in(header, "CUNIT2")?];
    let centre = [required("CRVAL", ra)? * units[ra], required("CRVAL", dec)? * units[dec]];
    ensure!(centre[1].abs() <= 90.0, "its declination is {} degrees", centre[1]);
    let (matrix, scales) = linear(header, [ra, dec], units)?;
    let [[a, b], [c, d]] = matrix;
    ensure!(((a * d - b * c) * scales[0] * scales[1]).is_normal(), "its matrix is singular");
    let (sip, tpv) = distortion(header, projection, dec)?;
    let pole = pole(header, centre[1], tpv.is_none().then_some(ra))?;
    let ((sin, cos), [east, north]) = (pole.to_radians().sin_cos(), east_and_north(centre));
    let axes = [ppsp(&sxp(-cos, &east), sin, &north), ppsp(&sxp(-sin, &east), -cos, &north)];
    let to_icrs = to_icrs(header)?;
    Ok(Wcs {
        // FITS counts pixels from 1.
        reference: [required("CRPIX", 0)? - 1.0, required("CRPIX", 1)? - 1.0],
        sip,
        matrix,
        tpv,
        scales,
        zpn: projection.starts_with("ZPN").then(|| zpn(header, dec)).transpose()?,
        centre: to_icrs(toward(centre)),
        axes: [axes[ra], axes[dec]].map(to_icrs),
        error: stated_error(header, units),
    })
}

/// A card that is there must be a number: its default would give another solution.
fn number(header: &FitsHeader, keyword: &str) -> Result<Option<f64>> {
    let card = header.card(keyword);
    card.map(|card| card.number().with_context(|| format!("its {keyword} is not a number"))).transpose()
}

fn degrees_in(header: &FitsHeader, keyword: &str) -> Result<f64> {
    Ok(match header.text(keyword).unwrap_or("deg").to_ascii_lowercase().trim_end_matches('s') {
        "deg" | "degree" => 1.0,
        "arcmin" => 1.0 / 60.0,
        "arcsec" => 1.0 / 3600.0,
        "rad" | "radian" => 1f64.to_degrees(),
        _ => bail!("its {keyword} is not deg, arcmin, arcsec or rad"),
    })
}

/// The matrix, and the degrees per unit of each row. Of several forms, PC counts before CD, and CD before CROTA.
fn linear(header: &FitsHeader, [ra, dec]: [usize; 2], units: [f64; 2]) -> Result<(Matrix2x2, [f64; 2])> {
    let steps = [number(header, "CDELT1")?, number(header, "CDELT2")?];
    let scales: [f64; 2] = from_fn(|axis| steps[axis].unwrap_or(1.0) * units[axis]);
    if let Some(rotation) = elements(header, "PC", 1.0)? {
        ensure!(
            !has_rival_matrices(header),
            "its PC and CD cards give different solutions; remove the older ones"
        );
        return Ok((rotation, scales));
    }
    if let Some(matrix) = elements(header, "CD", 0.0)? {
        return Ok((from_fn(|axis| matrix[axis].map(|element| element * units[axis])), [1.0; 2]));
    }
    ensure!(steps.iter().all(Option::is_some), "it has no scale: no CD, PC or CDELT");
    let (sin, cos) = number(header, &format!("CROTA{}", dec + 1))?.unwrap_or(0.0).to_radians().sin_cos();
    let (sin, aspect) = (if ra == 0 { sin } else { -sin }, scales[1] / scales[0]);
    Ok(([[cos, -sin * aspect], [sin / aspect, cos]], scales))
}

/// Whether `CDELT` gives the scales that `CD` does, as when one program has written both.
pub fn steps_match_cd(header: &FitsHeader) -> bool {
    let Ok(Some(matrix)) = elements(header, "CD", 0.0) else { return false };
    (0..2).all(|axis| {
        let scale = matrix[0][axis].hypot(matrix[1][axis]);
        let step = header.number(&format!("CDELT{}", axis + 1));
        step.is_some_and(|step| (step.abs() / scale - 1.0).abs() < SAME_SCALE)
    })
}

/// Whether `PC` and `CD` disagree, and `CDELT` does not show that `PC` was written last.
pub fn has_rival_matrices(header: &FitsHeader) -> bool {
    let (Ok(Some(pc)), Ok(Some(cd))) = (elements(header, "PC", 1.0), elements(header, "CD", 0.0)) else {
        return false;
    };
    let differs = |row: usize| {
        let step = header.number(&format!("CDELT{}", row + 1)).unwrap_or(1.0);
        (pc[row][0] - cd[row][0] / step).hypot(pc[row][1] - cd[row][1] / step) > SAME_MATRIX
    };
    steps_match_cd(header) && (0..2).any(differs)
}

/// The matrix of this name, spelled as `PC1_1` or as `PC001001`, if any of it is there.
fn elements(header: &FitsHeader, name: &str, diagonal: f64) -> Result<Option<Matrix2x2>> {
    let mut matrix = None;
    for (row, column) in [(1, 1), (1, 2), (2, 1), (2, 2)] {
        let early = number(header, &format!("{name}00{row}00{column}"))?;
        if let Some(element) = number(header, &format!("{name}{row}_{column}"))?.or(early) {
            matrix.get_or_insert([[diagonal, 0.0], [0.0, diagonal]])[row - 1][column - 1] = element;
        }
    }
    Ok(matrix)
}

/// The celestial pole's longitude about the reference point. Without TPV, the PV cards of the axis `ra` may tell.
fn pole(header: &FitsHeader, declination: f64, ra: Option<usize>) -> Result<f64> {
    let parameter = |index: u8| ra.map_or(Ok(None), |ra| number(header, &format!("PV{}_{index}", ra + 1)));
    ensure!(
        parameter(1)?.unwrap_or(0.0) == 0.0 && parameter(2)?.unwrap_or(90.0) == 90.0,
        "its PV cards move the reference point off the projection's axis"
    );
    let usual = if declination == 90.0 { 0.0 } else { 180.0 };
    Ok(parameter(3)?.or(number(header, "LONPOLE")?).unwrap_or(usual))
}

/// The rotation to the ICRS from the header's frame of reference. FK5 at J2000 counts as the ICRS, as solvers mean it to.
fn to_icrs(header: &FitsHeader) -> Result<impl Fn(SkyDirection) -> SkyDirection> {
    /// Earlier equinoxes are of FK4, unless the header says otherwise.
    const FIRST_OF_FK5: f64 = 1984.0;
    let equinox = || match header.text("EQUINOX").or(header.text("EPOCH")) {
        Some(text) => {
            let year = text.trim_start_matches(['J', 'B']).parse().ok();
            year.filter(|year| (1000.0..3000.0).contains(year))
                .with_context(|| format!("its equinox is {text}"))
        }
        None => Ok(2000.0),
    };
    let system = header.text("RADESYS").or(header.text("RADECSYS")).map(str::to_ascii_uppercase);
    let year = match system.as_deref() {
        Some("ICRS" | "ICRF") => 2000.0,
        Some("FK5" | "J2000") => equinox()?,
        None if equinox()? >= FIRST_OF_FK5 => equinox()?,
        other => bail!("its frame is {}, and only ICRS and FK5 are supported", other.unwrap_or("FK4")),
    };
    let from_j2000 = (year != 2000.0).then(|| {
        let (day, fraction) = sofars::cal::epj2jd(year);
        sofars::pnp::bp06(day, fraction).1
    });
    Ok(move |direction| from_j2000.map_or(direction, |precession| rotate_back(&precession, &direction)))
}

/// The standard's CRDER, or SCAMP's scatter about the catalogue: the larger axis, in arcseconds.
fn stated_error(header: &FitsHeader, units: [f64; 2]) -> f64 {
    let of_axis = |axis: usize| {
        let of = |family: &str| header.number(&format!("{family}{}", axis + 1));
        of("CRDER").map(|error| error * units[axis]).or(of("ASTRRMS"))
    };
    3600.0 * (0..2).filter_map(of_axis).fold(0.0, f64::max)
}

/// SIP, and TPV if that is there. A header with both states one distortion twice, and its projection decides.
fn distortion(
    header: &FitsHeader,
    projection: &str,
    dec_axis: usize,
) -> Result<(DistortionPolynomials, Option<DistortionPolynomials>)> {
    if let Some(card) = header.cards().iter().find(|card| UNSUPPORTED.contains(&keyword_stem(&card.keyword)))
    {
        bail!("it has the distortion {}, and only SIP and TPV are supported", card.keyword);
    }
    // TAN has no parameters on this axis. SCAMP long wrote TPV under that name.
    let prefix = format!("PV{}_", dec_axis + 1);
    let has_tpv =
        !projection.starts_with("ZPN") && header.cards().iter().any(|card| card.keyword.starts_with(&prefix));
    let has_sip = header.card("A_ORDER").or(header.card("B_ORDER")).is_some();
    if projection == "TPV" || has_tpv && !(has_sip && projection == "TAN-SIP") {
        ensure!(dec_axis == 1, "it has TPV with DEC as its first axis, which readers take in different ways");
        return Ok((DistortionPolynomials::default(), Some([tpv(header, 1)?, tpv(header, 2)?])));
    }
    Ok((
        if has_sip { [sip(header, 'A')?, sip(header, 'B')?] } else { DistortionPolynomials::default() },
        None,
    ))
}

/// The coefficients of ZPN, from the power 0 on.
fn zpn(header: &FitsHeader, dec_axis: usize) -> Result<Vec<f64>> {
    let coefficient = |power| Ok(number(header, &format!("PV{}_{power}", dec_axis + 1))?.unwrap_or(0.0));
    let coefficients: Vec<f64> = (0..=MAX_ZPN_POWER).map(coefficient).collect::<Result<_>>()?;
    ensure!(coefficients[0] == 0.0 && coefficients[1] > 0.0, "its ZPN polynomial does not rise from 0");
    Ok(coefficients)
}

fn sip(header: &FitsHeader, letter: char) -> Result<Polynomial> {
    let order = number(header, &format!("{letter}_ORDER"))?;
    let Some(order) = order.filter(|order| (0.0..=MAX_SIP_ORDER).contains(order)) else {
        bail!("it has no {letter}_ORDER from 0 to {MAX_SIP_ORDER}");
    };
    let powers = (0..=order as u8).flat_map(of_degree);
    terms(header, powers.map(|powers| (format!("{letter}_{}_{}", powers[0], powers[1]), powers)))
}

/// TPV numbers its terms by degree, and ends each odd degree with that power of the radius.
fn tpv(header: &FitsHeader, axis: u8) -> Result<Polynomial> {
    let powers = (0..=TPV_ORDER)
        .flat_map(|degree| of_degree(degree).chain((degree % 2 == 1).then_some([0, 0, degree])));
    let mut found =
        terms(header, powers.enumerate().map(|(index, powers)| (format!("PV{axis}_{index}"), powers)))?;
    match number(header, &format!("PV{axis}_1"))? {
        Some(scale) => ensure!(scale != 0.0, "its PV{axis}_1 is 0, which leaves TPV no scale"),
        None => found.0.push(PolynomialTerm(1.0, [1, 0, 0])),
    }
    Ok(found)
}

fn of_degree(degree: u8) -> impl Iterator<Item = [u8; 3]> {
    (0..=degree).map(move |of_y| [degree - of_y, of_y, 0])
}

fn terms(header: &FitsHeader, cards: impl Iterator<Item = (String, [u8; 3])>) -> Result<Polynomial> {
    let term = |(keyword, powers): (String, _)| {
        Ok(number(header, &keyword)?.map(|value| PolynomialTerm(value, powers)))
    };
    cards.map(term).filter_map(Result::transpose).collect::<Result<_>>().map(Polynomial)
}
