//! The model of a camera that is fitted to the stars, from a telescope to a fisheye.
//!
//! A direction and its pixel meet on a plane. The direction gets there by the lens's projection: its distance from
//! the axis is an odd polynomial of its angle. The pixel gets there by a polynomial of its own, which takes up
//! the axis's place on the sensor, unequal scales, a tilted sensor and refraction. Every term has a prior, so
//! four stars are enough to fit it, and it says how far it can be trusted where it has none.

use std::array::from_fn;

use sofars::vm::{pdp, ppsp, sxp};

use super::similarity::SkySimilarity;
use super::stars::ImageStars;
use crate::core::least_squares::{LeastSquares, LinearFit, dot};
use crate::core::wcs::SkyDirection;
use crate::stages::common::motion::distance_squared;

/// The degree of the pixels' polynomial, and its terms along each axis.
pub const DEGREE: u8 = 5;
pub const MONOMIALS: usize = 21;
/// The parameters are two tilts of the axis, the projection's terms, and the two polynomials. All are in pixels.
const TILTS: usize = 2;
const RADIAL_TERMS: usize = 4;
const FIRST_MONOMIAL: usize = TILTS + RADIAL_TERMS;
const PARAMETERS: usize = FIRST_MONOMIAL + 2 * MONOMIALS;

/// The priors of the projection's terms: as shares of the field's radius, for the distortion of any optics, and as
/// coefficients of the angle in radians, for the range from a fisheye to a rectilinear lens.
const RADIAL_SHARES: [f64; RADIAL_TERMS] = [0.02, 0.003, 5e-4, 1e-4];
const RADIAL_COEFFICIENTS: [f64; RADIAL_TERMS] = [0.2, 0.08, 0.03, 0.01];
/// The priors of the axis's offset from the centre and of the linear terms, as shares of the field's radius.
const OFFSET_SHARE: f64 = 0.1;
const LINEAR_SHARE: f64 = 0.1;
/// The same for the quadratic terms, of which the stars choose one. Each higher degree gets half as much.
const WARP_SHARES: [f64; 5] = [1e-5, 6e-5, 4e-4, 2e-3, 1e-2];
/// The one that is used until then.
const USUAL_WARP_SHARE: f64 = 3e-3;
/// A star that is this many sigma from its place has half the weight.
const OUTLIER_SIGMAS: f64 = 3.0;

/// A star of the frame and the catalogue's direction of it.
#[derive(Clone, Copy)]
pub struct StarPair {
    pub position: [f64; 2],
    pub direction: SkyDirection,
    /// Along each axis, in square pixels.
    pub variance: f64,
}

/// A camera and its pointing.
#[derive(Clone)]
pub struct LensModel {
    /// The directions of the plane's two axes and of the lens's, before the tilts.
    axes: [SkyDirection; 3],
    /// The plane's pixels per radian at the axis.
    pub focal_length: f64,
    centre: [f64; 2],
    /// The distance from `centre` to the farthest star, by which both polynomials are scaled.
    radius: f64,
    fit: LinearFit,
}

impl LensModel {
    /// The model that four stars give.
    pub fn of_quad(image: &ImageStars, pairs: &[StarPair; 4]) -> Option<Self> {
        let centre = image.shape.centre();
        let SkySimilarity { axes, focal_length, .. } =
            SkySimilarity::centred(centre, &pairs.map(|pair| (pair.position, pair.direction)));
        let radius =
            image.stars.iter().map(|star| distance_squared(star.position, centre)).fold(1.0, f64::max).sqrt();
        let fit = LeastSquares::new(PARAMETERS).solve(&[1.0; PARAMETERS])?;
        let mut lens = Self { axes, focal_length, centre, radius, fit };
        lens.fit_with(pairs, &[USUAL_WARP_SHARE], false)?;
        lens.refit(pairs).map(|()| lens)
    }

    /// Takes a step toward the best fit of stars, of which some may be wrong.
    pub fn refit(&mut self, pairs: &[StarPair]) -> Option<()> {
        // New stars are far from their places only because they are new.
        self.fit_with(pairs, &[USUAL_WARP_SHARE], false)?;
        self.fit_with(pairs, &[USUAL_WARP_SHARE], true)
    }

    /// The same for stars that it fits already, with no more freedom than they call for.
    pub fn refine(&mut self, pairs: &[StarPair]) -> Option<()> {
        self.fit_with(pairs, &WARP_SHARES, true)
    }

    fn fit_with(&mut self, pairs: &[StarPair], warp_shares: &[f64], is_robust: bool) -> Option<()> {
        let mut equations = LeastSquares::new(PARAMETERS);
        for pair in pairs {
            let (rows, residual) = (self.derivatives(&pair.direction, pair.position), self.residual(pair));
            let excess = dot(&residual, &residual) / (OUTLIER_SIGMAS.powi(2) * pair.variance);
            let weight = 1.0 / (pair.variance * if is_robust { 1.0 + excess * excess } else { 1.0 });
            for (row, residual) in rows.iter().zip(residual) {
                equations.add(row, dot(row, &self.fit.parameters) - residual, weight);
            }
        }
        let fits = warp_shares.iter().filter_map(|&share| equations.solve(&self.priors(share)));
        self.fit = fits.max_by(|a, b| a.log_evidence.total_cmp(&b.log_evidence))?;
        Some(())
    }

    fn priors(&self, warp_share: f64) -> Vec<f64> {
        let angle = self.field_radius();
        let radial = (0..RADIAL_TERMS)
            .map(|term| RADIAL_SHARES[term] + RADIAL_COEFFICIENTS[term] * angle.powi(2 * term as i32 + 2));
        let polynomial = powers().map(|[x, y]| match x + y {
            0 => OFFSET_SHARE,
            1 => LINEAR_SHARE,
            degree => warp_share * 0.5f64.powi(i32::from(degree) - 2),
        });
        let shares = [1.0; TILTS].into_iter().chain(radial).chain(polynomial.clone()).chain(polynomial);
        shares.map(|share| share * self.radius).collect()
    }

    /// Roughly, the angle from the axis to the farthest star, in radians.
    pub fn field_radius(&self) -> f64 {
        self.radius / self.focal_length
    }

    /// The directions of the plane's two axes and of the lens's.
    pub fn axes(&self) -> [SkyDirection; 3] {
        self.tilted(from_fn(|axis| self.fit.parameters[axis]))
    }

    fn tilted(&self, tilts: [f64; TILTS]) -> [SkyDirection; 3] {
        let mut axes = self.axes;
        for (axis, tilt) in tilts.into_iter().enumerate() {
            let (sin, cos) = (tilt / self.focal_length).sin_cos();
            let turned = |from: usize, to: usize, sin: f64| ppsp(&sxp(cos, &axes[from]), sin, &axes[to]);
            (axes[axis], axes[2]) = (turned(axis, 2, -sin), turned(2, axis, sin));
        }
        axes
    }

    /// The coefficients of the projection from the power 0 on, with the angle and the distance in radians.
    pub fn projection(&self) -> Vec<f64> {
        let terms = (3..).step_by(2).zip(&self.fit.parameters[TILTS..FIRST_MONOMIAL]);
        let odd = terms.map(|(power, pixels)| pixels / self.focal_length / self.field_radius().powi(power));
        [1.0].into_iter().chain(odd).flat_map(|coefficient| [0.0, coefficient]).collect()
    }

    /// Where a direction lies on the plane.
    pub fn project(&self, direction: &SkyDirection) -> [f64; 2] {
        self.project_about(&self.axes(), direction).0
    }

    /// The same for any axes, with what each of the projection's terms adds.
    fn project_about(
        &self,
        axes: &[SkyDirection; 3],
        direction: &SkyDirection,
    ) -> ([f64; 2], [[f64; RADIAL_TERMS]; 2]) {
        let [x, y, z] = axes.map(|axis| pdp(&axis, direction));
        let sine = (x * x + y * y).sqrt().max(f64::MIN_POSITIVE);
        let angle = sine.atan2(z);
        let terms: [f64; RADIAL_TERMS] =
            from_fn(|term| (angle / self.field_radius()).powi(2 * term as i32 + 3));
        let distance = self.focal_length * angle + dot(&terms, &self.fit.parameters[TILTS..]);
        let outward = [x / sine, y / sine];
        (outward.map(|part| part * distance), outward.map(|part| terms.map(|term| part * term)))
    }

    /// Where a position in the frame lies on the plane.
    pub fn undistort(&self, position: [f64; 2]) -> [f64; 2] {
        let terms = self.monomials_at(position);
        from_fn(|axis| {
            position[axis] - self.centre[axis]
                + dot(&terms, &self.fit.parameters[FIRST_MONOMIAL + axis * MONOMIALS..])
        })
    }

    /// The inverse of that, within the frame.
    pub fn distort(&self, place: [f64; 2], steps: usize) -> [f64; 2] {
        (0..steps).fold(self.centre, |position, _| {
            let reached = self.undistort(position);
            from_fn(|axis| position[axis] + place[axis] - reached[axis])
        })
    }

    /// From where the frame has a star to where the catalogue has it, on the plane.
    pub fn residual(&self, pair: &StarPair) -> [f64; 2] {
        let (listed, seen) = (self.project(&pair.direction), self.undistort(pair.position));
        [listed[0] - seen[0], listed[1] - seen[1]]
    }

    /// The model's own variance along each axis, for a direction that is seen near `position`.
    pub fn variance(&self, direction: &SkyDirection, position: [f64; 2]) -> f64 {
        self.derivatives(direction, position).iter().map(|row| 0.5 * self.fit.variance(row)).sum()
    }

    /// Those of each part of the residual by the parameters.
    fn derivatives(&self, direction: &SkyDirection, position: [f64; 2]) -> [[f64; PARAMETERS]; 2] {
        const STEP: f64 = 0.01;
        let ((place, radial), terms) =
            (self.project_about(&self.axes(), direction), self.monomials_at(position));
        let stepped: [_; TILTS] = from_fn(|tilt| {
            let tilts = from_fn(|axis| self.fit.parameters[axis] + STEP * f64::from(axis == tilt));
            self.project_about(&self.tilted(tilts), direction).0
        });
        from_fn(|axis| {
            let mut row = [0.0; PARAMETERS];
            row[..TILTS].copy_from_slice(&stepped.map(|stepped| (stepped[axis] - place[axis]) / STEP));
            row[TILTS..FIRST_MONOMIAL].copy_from_slice(&radial[axis]);
            row[FIRST_MONOMIAL + axis * MONOMIALS..][..MONOMIALS].copy_from_slice(&terms.map(|term| -term));
            row
        })
    }

    fn monomials_at(&self, position: [f64; 2]) -> [f64; MONOMIALS] {
        monomials(from_fn(|axis| (position[axis] - self.centre[axis]) / self.radius))
    }
}

/// The powers of x and y in each of the [`monomials`].
pub fn powers() -> impl Iterator<Item = [u8; 2]> + Clone {
    (0..=DEGREE).flat_map(|degree| (0..=degree).map(move |of_y| [degree - of_y, of_y]))
}

/// `1, x, y, x^2, xy, y^2, x^3, ...`
pub fn monomials([x, y]: [f64; 2]) -> [f64; MONOMIALS] {
    let mut terms = [1.0; MONOMIALS];
    for degree in 1..=usize::from(DEGREE) {
        let first = degree * (degree + 1) / 2;
        (first..first + degree).for_each(|term| terms[term] = x * terms[term - degree]);
        terms[first + degree] = y * terms[first - 1];
    }
    terms
}
