//! A plate solution: the map from a frame's pixels to directions on the sky.
//!
//! Directions are unit vectors, which need no special care at a pole or at 0 hours.

use serde::{Deserialize, Serialize};
use sofars::vm::{anp, c2s, pdp, pn, ppsp, trxp};

/// A gnomonic projection with its distortions, in the order that they apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wcs {
    /// The column and row of the reference point, from 0.
    pub reference: [f64; 2],
    /// The SIP distortion, which is added to the offset in pixels from the reference point.
    pub sip: [Polynomial; 2],
    /// From those pixels to the axes of the tangent plane: CD or PC.
    pub matrix: [[f64; 2]; 2],
    /// The TPV distortion. Each polynomial takes its own axis first.
    pub tpv: Option<[Polynomial; 2]>,
    /// From there to degrees: CDELT, or 1 with CD. It comes after TPV, as in Astropy.
    pub scales: [f64; 2],
    /// Where the plane touches the sky.
    pub centre: SkyDirection,
    /// The direction of each axis of the plane.
    pub axes: [SkyDirection; 2],
    /// Its own standard error along each axis, in arcseconds; 0 if that is not stated.
    pub error: f64,
}

impl Wcs {
    /// The direction that a position in the frame looks in.
    pub fn direction(&self, [x, y]: [f64; 2]) -> SkyDirection {
        let offset = [x - self.reference[0], y - self.reference[1]];
        let [u, v] = [0, 1].map(|axis| offset[axis] + self.sip[axis].at(offset));
        let [x, y] = self.matrix.map(|row| row[0] * u + row[1] * v);
        let [x, y] =
            self.tpv.as_ref().map_or([x, y], |[first, second]| [first.at([x, y]), second.at([y, x])]);
        let [x, y] = [x * self.scales[0], y * self.scales[1]];
        let on_plane =
            ppsp(&ppsp(&self.centre, x.to_radians(), &self.axes[0]), y.to_radians(), &self.axes[1]);
        pn(&on_plane).1
    }

    /// The solution of the same frame, of this `height`, with its rows in the opposite order.
    pub fn flipped(mut self, height: usize) -> Self {
        self.reference[1] = height as f64 - 1.0 - self.reference[1];
        self.matrix.iter_mut().for_each(|row| row[1] = -row[1]);
        // The offset in y changes its sign, and so does the distortion that is added to it.
        for (axis, polynomial) in (0..).zip(&mut self.sip) {
            for PolynomialTerm(coefficient, [_, of_y, _]) in &mut polynomial.0 {
                *coefficient *= (-1f64).powi(axis + i32::from(*of_y));
            }
        }
        self
    }
}

/// A polynomial of SIP or TPV. The default is zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Polynomial(pub Vec<PolynomialTerm>);

/// A coefficient, and the powers of `x`, of `y` and of the radius.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolynomialTerm(pub f64, pub [u8; 3]);

impl Polynomial {
    /// Its value at a point.
    pub fn at(&self, [x, y]: [f64; 2]) -> f64 {
        let bases = [x, y, (x * x + y * y).sqrt()];
        let value = |&PolynomialTerm(coefficient, powers): &PolynomialTerm| {
            bases
                .iter()
                .zip(powers)
                .fold(coefficient, |product, (base, power)| product * base.powi(power.into()))
        };
        self.0.iter().map(value).sum()
    }
}

/// A unit vector in the ICRS.
pub type SkyDirection = [f64; 3];

/// Right ascension from 0 to 360, and declination, in degrees.
pub fn ra_dec(direction: &SkyDirection) -> [f64; 2] {
    let (ra, dec) = c2s(direction);
    [anp(ra).to_degrees() % 360.0, dec.to_degrees()]
}

/// The directions of east and north at a right ascension and declination in degrees.
pub fn east_and_north(angles: [f64; 2]) -> [SkyDirection; 2] {
    let [(sin_ra, cos_ra), (sin_dec, cos_dec)] = angles.map(|angle| angle.to_radians().sin_cos());
    [[-sin_ra, cos_ra, 0.0], [-sin_dec * cos_ra, -sin_dec * sin_ra, cos_dec]]
}

/// A direction after a rotation.
pub fn rotate(rotation: &[[f64; 3]; 3], direction: &SkyDirection) -> SkyDirection {
    rotation.map(|row| pdp(&row, direction))
}

/// A direction before a rotation.
pub fn rotate_back(rotation: &[[f64; 3]; 3], direction: &SkyDirection) -> SkyDirection {
    let mut before = [0.0; 3];
    trxp(rotation, direction, &mut before);
    before
}
