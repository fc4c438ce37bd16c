//! A plate solution: the map from a frame's pixels to directions on the sky.

mod polynomial;
mod sphere;

use serde::{Deserialize, Serialize};
use sofars::vm::{pn, ppsp};

pub use self::polynomial::{Polynomial, PolynomialTerm};
pub use self::sphere::{SkyDirection, angles, compass, turned, unturned};

/// A gnomonic projection with its distortions, in the order that they apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wcs {
    /// The column and row of the reference point, from 0.
    pub reference: [f64; 2],
    /// What SIP adds to the pixels from there.
    pub sip: [Polynomial; 2],
    /// From those pixels to the axes of the tangent plane: CD or PC.
    pub matrix: [[f64; 2]; 2],
    /// TPV. Each takes its own axis first.
    pub tpv: Option<[Polynomial; 2]>,
    /// From there to degrees: CDELT, or 1 with CD. It comes after TPV, as in Astropy.
    pub scales: [f64; 2],
    /// Where the plane touches the sky.
    pub centre: SkyDirection,
    /// Along each axis of the plane.
    pub axes: [SkyDirection; 2],
    /// Its own standard error along each axis, in arcseconds; 0 if that is not stated.
    pub error: f64,
}

impl Wcs {
    /// What a place in the frame looks at.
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
}
