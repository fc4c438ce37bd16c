//! Reads a header's world coordinates. What would give a wrong position is refused, with the reason.

mod distortion;
mod file;
mod matches;
#[cfg(test)]
mod tests;

use std::array::from_fn;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sofars::vm::{ppsp, s2c, sxp};

pub use self::file::SolutionFile;
pub use self::matches::scatter_of_matches;
use super::header::FitsHeader;
use crate::core::wcs::{SkyDirection, Wcs, compass, unturned};

type Matrix2x2 = [[f64; 2]; 2];

/// The solution as a frame carries it, or why it can't be used.
pub fn of_frame(header: &FitsHeader) -> Option<Result<Arc<Wcs>, String>> {
    read(header).map(|read| read.map(Arc::new).map_err(|reason| reason.to_string()))
}

/// `None` if the header ties its pixels to no sky at all.
fn read(header: &FitsHeader) -> Option<Result<Wcs>> {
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
    let Some(projection @ ("TAN" | "TAN-SIP" | "TPV")) = projection else {
        bail!(
            "its axes are {} and {}, and only RA and DEC in TAN, TAN-SIP or TPV are supported",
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
    let (sip, tpv) = distortion::read(header, projection, dec)?;
    let pole = pole(header, centre[1], tpv.is_none().then_some(ra))?;
    let ((sin, cos), [east, north]) = (pole.to_radians().sin_cos(), compass(centre));
    let axes = [ppsp(&sxp(-cos, &east), sin, &north), ppsp(&sxp(-sin, &east), -cos, &north)];
    let to_icrs = to_icrs(header)?;
    Ok(Wcs {
        // FITS counts pixels from 1.
        reference: [required("CRPIX", 0)? - 1.0, required("CRPIX", 1)? - 1.0],
        sip,
        matrix,
        tpv,
        scales,
        centre: to_icrs(s2c(centre[0].to_radians(), centre[1].to_radians())),
        axes: [axes[ra], axes[dec]].map(to_icrs),
        error: stated_error(header, units),
    })
}

/// A card that is there must be a number: its default would be another solution.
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
    if let Some(turn) = elements(header, "PC", 1.0)? {
        return Ok((turn, scales));
    }
    if let Some(matrix) = elements(header, "CD", 0.0)? {
        return Ok((from_fn(|axis| matrix[axis].map(|element| element * units[axis])), [1.0; 2]));
    }
    ensure!(steps.iter().all(Option::is_some), "it has no scale: no CD, PC or CDELT");
    let (sin, cos) = number(header, &format!("CROTA{}", dec + 1))?.unwrap_or(0.0).to_radians().sin_cos();
    let (sin, aspect) = (if ra == 0 { sin } else { -sin }, scales[1] / scales[0]);
    Ok(([[cos, -sin * aspect], [sin / aspect, cos]], scales))
}

/// The matrix of this name, in today's spelling or the early one, if any of it is there.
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

/// The turn from the header's frame of reference. FK5 at J2000 counts as the ICRS, as solvers mean it to.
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
    Ok(move |direction| from_j2000.map_or(direction, |precession| unturned(&precession, &direction)))
}

/// The standard's CRDER, or SCAMP's scatter about the catalogue: the larger axis, in arcseconds.
fn stated_error(header: &FitsHeader, units: [f64; 2]) -> f64 {
    let of_axis = |axis: usize| {
        let of = |family: &str| header.number(&format!("{family}{}", axis + 1));
        of("CRDER").map(|error| error * units[axis]).or(of("ASTRRMS"))
    };
    3600.0 * (0..2).filter_map(of_axis).fold(0.0, f64::max)
}
