//! The simplest map between a frame and the sky: a scale, a turn and perhaps a mirror, about one direction.

use sofars::vm::{pdp, pn, ppsp, sxp};

use crate::core::wcs::{SkyDirection, east_and_north, ra_dec};

/// A stereographic projection, which keeps the shapes of small groups of stars.
#[derive(Clone, Copy)]
pub struct SkySimilarity {
    /// The directions of rising columns, of rising rows, and of the projection's axis.
    pub axes: [SkyDirection; 3],
    /// The position of that axis in the frame.
    origin: [f64; 2],
    /// Pixels per radian there.
    pub focal_length: f64,
}

impl SkySimilarity {
    /// The one with this axis that best takes each direction to its position.
    pub fn about(axis: SkyDirection, pairs: &[([f64; 2], SkyDirection); 4]) -> Self {
        let [east, north] = east_and_north(ra_dec(&axis));
        let plain = Self { axes: [east, north, axis], origin: [0.0; 2], focal_length: 1.0 };
        let (positions, places) = (pairs.map(|pair| pair.0), pairs.map(|pair| plain.position(&pair.1)));
        let mean =
            |points: [[f64; 2]; 4]| [0, 1].map(|axis| points.iter().map(|at| at[axis]).sum::<f64>() / 4.0);
        let (position, place) = (mean(positions), mean(places));
        let (mut sums, mut squares) = ([[0.0; 2]; 2], 0.0);
        for ([x, y], [u, v]) in positions.into_iter().zip(places) {
            let ([x, y], [u, v]) = ([x - position[0], y - position[1]], [u - place[0], v - place[1]]);
            sums = [[sums[0][0] + x * u, sums[0][1] + x * v], [sums[1][0] + y * u, sums[1][1] + y * v]];
            squares += u * u + v * v;
        }
        let [[xu, xv], [yu, yv]] = sums;
        let parity = (xu * yv - xv * yu).signum();
        let [cos, sin] = [xu + parity * yv, xv - parity * yu].map(|sum| sum / squares);
        let matrix = [[cos, sin], [-parity * sin, parity * cos]];
        let [columns, rows] = matrix.map(|[u, v]| pn(&ppsp(&sxp(u, &east), v, &north)).1);
        let origin =
            [0, 1].map(|axis| position[axis] - matrix[axis][0] * place[0] - matrix[axis][1] * place[1]);
        Self { axes: [columns, rows, axis], origin, focal_length: cos.hypot(sin) }
    }

    /// The one whose axis lies at `centre` in the frame.
    pub fn centred(centre: [f64; 2], pairs: &[([f64; 2], SkyDirection); 4]) -> Self {
        (0..3)
            .fold(Self::about(pairs[0].1, pairs), |earlier, _| Self::about(earlier.direction(centre), pairs))
    }

    pub fn position(&self, direction: &SkyDirection) -> [f64; 2] {
        let scale = 2.0 * self.focal_length / (1.0 + pdp(&self.axes[2], direction));
        [0, 1].map(|axis| self.origin[axis] + scale * pdp(&self.axes[axis], direction))
    }

    fn direction(&self, position: [f64; 2]) -> SkyDirection {
        let [x, y] = [0, 1].map(|axis| (position[axis] - self.origin[axis]) / self.focal_length);
        let along = sxp(1.0 - 0.25 * (x * x + y * y), &self.axes[2]);
        pn(&ppsp(&ppsp(&along, x, &self.axes[0]), y, &self.axes[1])).1
    }
}
