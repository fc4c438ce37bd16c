//! Puts a fitted model into the form of a FITS header, so that what is saved is what was used.

use std::array::from_fn;

use sofars::vm::pdp;

use super::lens::{LensModel, MONOMIALS, monomials, powers};
use crate::core::frame::Shape;
use crate::core::least_squares::{LeastSquares, dot};
use crate::core::wcs::{Polynomial, PolynomialTerm, SkyDirection, Wcs, east_and_north, ra_dec};
use crate::stages::common::motion::distance_squared;

/// The polynomials are fitted on a grid of this many points each way.
const GRID: usize = 12;
/// `TAN`, which every program reads, is chosen if it is within this many pixels of the model, and always for a field
/// of this radius in radians.
const NARROW_FIELD: f64 = 0.1;
const MAX_TAN_MISFIT: f64 = 0.02;

/// `TAN` with SIP about the frame's centre, or for a wide lens `ZPN` with SIP about its axis.
pub fn wcs_of(lens: &LensModel, shape: Shape) -> Option<Wcs> {
    let [columns, rows, axis] = lens.axes();
    let on_plane = |position| {
        let [x, y] = lens.undistort(position).map(|part| part / lens.focal_length);
        sky_axes(&axis).map(|toward| x * pdp(&columns, &toward) + y * pdp(&rows, &toward))
    };
    let (wide, _) = fitted(shape, lens.distort([0.0; 2], 30), axis, on_plane)?;
    let wide = Wcs { zpn: Some(lens.projection()), ..wide };
    let centre = wide.direction(shape.centre());
    let on_tangent_plane = |position| {
        let direction = wide.direction(position);
        sky_axes(&centre).map(|toward| pdp(&direction, &toward) / pdp(&direction, &centre))
    };
    let narrow = fitted(shape, shape.centre(), centre, on_tangent_plane);
    let narrow = narrow.filter(|(_, misfit)| {
        misfit * lens.focal_length < MAX_TAN_MISFIT || lens.field_radius() < NARROW_FIELD
    });
    Some(narrow.map_or(wide, |(narrow, _)| narrow))
}

fn sky_axes(centre: &SkyDirection) -> [SkyDirection; 2] {
    east_and_north(ra_dec(centre))
}

/// The solution that takes positions `on_plane`, east and north of `centre` in radians, and its largest misfit.
fn fitted(
    shape: Shape,
    reference: [f64; 2],
    centre: SkyDirection,
    on_plane: impl Fn([f64; 2]) -> [f64; 2],
) -> Option<(Wcs, f64)> {
    let radius = shape.centre()[0].hypot(shape.centre()[1]);
    let sample = |n: usize| {
        let position = [(n % GRID, shape.width), (n / GRID, shape.height)]
            .map(|(step, length)| (step * length) as f64 / (GRID - 1) as f64 - 0.5);
        (monomials(from_fn(|axis| (position[axis] - reference[axis]) / radius)), on_plane(position))
    };
    let samples = Vec::from_iter((0..GRID * GRID).map(sample));
    // The reference point lies at the plane's origin, so there is no constant.
    let [east, north] = [0, 1].map(|axis| {
        let mut equations = LeastSquares::new(MONOMIALS - 1);
        samples.iter().for_each(|(terms, place)| equations.add(&terms[1..], place[axis], 1.0));
        equations.solve(&[1e6; MONOMIALS - 1]).map(|fit| fit.parameters)
    });
    let (east, north) = (east?, north?);
    let misfits = samples
        .iter()
        .map(|(terms, place)| distance_squared([&east, &north].map(|fit| dot(fit, &terms[1..])), *place));
    let [[a, b], [c, d]] = [&east, &north].map(|fit| [fit[0] / radius, fit[1] / radius]);
    let sip = [[d, -b], [-c, a]].map(|inverse| {
        let terms = powers().skip(1).zip(east.iter().zip(&north)).skip(2).map(|([x, y], (east, north))| {
            let pixels = (inverse[0] * east + inverse[1] * north) / (a * d - b * c);
            PolynomialTerm(pixels / radius.powi((x + y).into()), [x, y, 0])
        });
        Polynomial(terms.collect())
    });
    let wcs = Wcs {
        reference,
        sip,
        matrix: [[a, b], [c, d]].map(|row| row.map(f64::to_degrees)),
        tpv: None,
        scales: [1.0; 2],
        zpn: None,
        centre,
        axes: sky_axes(&centre),
        error: 0.0,
    };
    Some((wcs, misfits.fold(0.0, f64::max).sqrt()))
}
