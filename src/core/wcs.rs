//! A plate solution: the map from a frame's pixels to directions on the sky.
//!
//! Directions are unit vectors, which need no special care at a pole or at 0 hours.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};
use sofars::consts::DR2AS;
use sofars::vm::{anp, c2s, pdp, pm, pmp, ppsp, pxp, s2c, sxp, trxp};

/// A zenithal projection with its distortions, in the order that they apply.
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
    /// The ZPN projection, in place of the gnomonic one: the distance on the plane as a polynomial of the angle
    /// from the centre, both in radians, from the power 0 on.
    #[serde(default)]
    pub zpn: Option<Vec<f64>>,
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
        let [x, y] = [x * self.scales[0], y * self.scales[1]].map(f64::to_radians);
        let height = match (&self.zpn, x.hypot(y)) {
            (None, _) | (_, 0.0) => 1.0,
            (Some(coefficients), distance) => distance / zpn_angle(coefficients, distance).tan(),
        };
        let ray = ppsp(&ppsp(&sxp(height, &self.centre), x, &self.axes[0]), y, &self.axes[1]);
        sxp(1.0 / pm(ray), &ray)
    }

    /// Arcseconds per pixel at a position in the frame.
    pub fn scale_at(&self, [x, y]: [f64; 2]) -> f64 {
        let [across, down] =
            [[x + 1.0, y], [x, y + 1.0]].map(|beside| pmp(&self.direction(beside), &self.direction([x, y])));
        DR2AS * pm(pxp(&across, &down)).sqrt()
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

/// The angle at which a ZPN polynomial first reaches `distance`, or NaN if it turns back before that.
fn zpn_angle(coefficients: &[f64], distance: f64) -> f64 {
    // Newton's method, in steps too short to jump over a turning point.
    const MAX_STEP: f64 = 0.1;
    let mut angle = 0.0;
    for _ in 0..64 {
        let horner =
            |(value, slope): (f64, f64), coefficient| (value * angle + coefficient, slope * angle + value);
        let (value, slope) = coefficients.iter().rev().fold((0.0, 0.0), horner);
        let step = ((distance - value) / slope).clamp(-MAX_STEP, MAX_STEP);
        angle += step;
        if slope <= 0.0 || angle > PI {
            break;
        } else if step.abs() < 1e-13 {
            return angle;
        }
    }
    f64::NAN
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

/// The direction of a right ascension and declination in degrees.
pub fn toward([ra, dec]: [f64; 2]) -> SkyDirection {
    s2c(ra.to_radians(), dec.to_radians())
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
