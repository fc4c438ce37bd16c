//! Directions on the sky. As vectors they need no special care at a pole or at 0 hours.

use sofars::vm::{anp, c2s, pdp, trxp};

/// A unit vector in the ICRS.
pub type SkyDirection = [f64; 3];

/// Right ascension from 0 to 360, and declination, in degrees.
pub fn angles(direction: &SkyDirection) -> [f64; 2] {
    let (ra, dec) = c2s(direction);
    [anp(ra).to_degrees() % 360.0, dec.to_degrees()]
}

/// East and north at a right ascension and declination in degrees.
pub fn compass(angles: [f64; 2]) -> [SkyDirection; 2] {
    let [(sin_ra, cos_ra), (sin_dec, cos_dec)] = angles.map(|angle| angle.to_radians().sin_cos());
    [[-sin_ra, cos_ra, 0.0], [-sin_dec * cos_ra, -sin_dec * sin_ra, cos_dec]]
}

/// A direction after a rotation.
pub fn turned(rotation: &[[f64; 3]; 3], direction: &SkyDirection) -> SkyDirection {
    rotation.map(|row| pdp(&row, direction))
}

/// A direction before a rotation.
pub fn unturned(rotation: &[[f64; 3]; 3], direction: &SkyDirection) -> SkyDirection {
    let mut before = [0.0; 3];
    trxp(rotation, direction, &mut before);
    before
}
