//! The result of registration: where a frame lies among the stars.

use std::array::from_fn;
use std::ops::Mul;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::image::Shape;
use super::linear_system::solve;

/// The number of monomials of two variables up to the third degree.
pub const TERMS: usize = 10;
/// A map is fitted on a grid of this many points each way.
const GRID: usize = 5;
/// A map that stretches some part of the frame by more than this share is no longer worth keeping.
const MAX_STRETCH: f64 = 0.3;

/// `1, x, y, x^2, xy, y^2, x^3, ...`
#[inline(always)]
pub fn monomials<T: Copy + Mul<Output = T> + From<u8>>([x, y]: [T; 2]) -> [T; TERMS] {
    let (xx, xy, yy) = (x * x, x * y, y * y);
    [1.into(), x, y, xx, xy, yy, xx * x, xx * y, x * yy, yy * y]
}

/// The map from a frame's pixels to the stars of its sequence's first frame.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pose {
    /// How far the star at the first frame's centre has moved toward higher columns, in pixels.
    pub dx: f64,
    /// The same toward higher rows.
    pub dy: f64,
    /// Half the frame's size, which scales pixels to -1..1.
    half: [f64; 2],
    /// A cubic that gives what the map adds to a pixel's position.
    coefficients: [[f64; TERMS]; 2],
}

impl Default for Pose {
    fn default() -> Self {
        Self::shifted(0.0, 0.0)
    }
}

impl Pose {
    /// The pose of a field that has only moved.
    pub fn shifted(dx: f64, dy: f64) -> Self {
        let coefficients = [dx, dy].map(|shift| from_fn(|term| if term == 0 { -shift } else { 0.0 }));
        Self { dx, dy, half: [1.0; 2], coefficients }
    }

    /// The cubic that comes closest to `to_stars` over a frame of this shape.
    pub fn fitted(shape: Shape, to_stars: impl Fn([f64; 2]) -> [f64; 2]) -> Self {
        let half = [shape.width, shape.height].map(|length| 0.5 * length as f64);
        let mut coefficients = [[0.0; TERMS]; 2];
        for (point, weights) in grid().zip(GRID_WEIGHTS.iter()) {
            let pixel = from_fn(|axis| (point[axis] + 1.0) * half[axis] - 0.5);
            let star = to_stars(pixel);
            for (axis, coefficients) in coefficients.iter_mut().enumerate() {
                (0..TERMS).for_each(|term| coefficients[term] += weights[term] * (star[axis] - pixel[axis]));
            }
        }
        let mut pose = Self { dx: 0.0, dy: 0.0, half, coefficients };
        let ([[a, b], [c, d]], [x, y]) = (pose.central_jacobian(), coefficients.map(|terms| -terms[0]));
        (pose.dx, pose.dy) = ((d * x - b * y) / (a * d - b * c), (a * y - c * x) / (a * d - b * c));
        pose
    }

    /// Where a point of this frame lies among the stars of the sequence's first frame.
    pub fn to_stars(self, x: f64, y: f64) -> [f64; 2] {
        let displacement =
            self.displacement([(x + 0.5) / self.half[0] - 1.0, (y + 0.5) / self.half[1] - 1.0]);
        [x + displacement[0], y + displacement[1]]
    }

    /// Where a position among the stars lies in this frame; `None` if it is too far outside to tell.
    pub fn to_frame(self, star: [f64; 2]) -> Option<[f64; 2]> {
        const TOLERANCE: f64 = 1e-3;
        // The map is nearly linear, so Newton's method needs only the derivatives at the centre.
        let [[a, b], [c, d]] = self.central_jacobian();
        let ([mut x, mut y], inverse) = (self.half.map(|half| half - 0.5), 1.0 / (a * d - b * c));
        let (mut u, mut v) = (star[0] - x - self.coefficients[0][0], star[1] - y - self.coefficients[1][0]);
        for _ in 0..32 {
            (x, y) = (x + (d * u - b * v) * inverse, y + (a * v - c * u) * inverse);
            let reached = self.to_stars(x, y);
            (u, v) = (star[0] - reached[0], star[1] - reached[1]);
            if u * u + v * v < TOLERANCE * TOLERANCE {
                return Some([x, y]);
            }
        }
        None
    }

    /// The angle by which the map turns the frame's centre, in radians.
    pub fn rotation(self) -> f64 {
        let [[a, b], [c, d]] = self.central_jacobian();
        (c - b).atan2(a + d)
    }

    /// For x and for y, the cubic that gives what the map adds to a pixel's position, scaled to -1..1.
    pub fn coefficients(self) -> [[f64; TERMS]; 2] {
        self.coefficients
    }

    /// This pose, or only its shift and rotation once it stretches too much to measure speeds by.
    ///
    /// The sky does not stay flat: over hours, a wide lens would stretch the first frame's plane without limit.
    pub fn limit_stretch(self, shape: Shape) -> Self {
        let (sin, cos) = self.rotation().sin_cos();
        let is_rigid = |[[a, b], [c, d]]: [[f64; 2]; 2]| {
            [a - cos, b + sin, c - sin, d - cos].iter().all(|error| error.abs() < MAX_STRETCH)
        };
        if grid().all(|point| is_rigid(self.jacobian(point))) {
            return self;
        }
        let centre = self.half.map(|half| half - 0.5);
        let [u, v] = self.to_stars(centre[0], centre[1]);
        Self::fitted(shape, |[x, y]| {
            let (x, y) = (x - centre[0], y - centre[1]);
            [u + cos * x - sin * y, v + sin * x + cos * y]
        })
    }

    fn displacement(&self, point: [f64; 2]) -> [f64; 2] {
        let terms = monomials(point);
        self.coefficients.map(|coefficients| coefficients.iter().zip(terms).map(|(a, b)| a * b).sum())
    }

    /// The map's derivatives at the frame's centre.
    fn central_jacobian(&self) -> [[f64; 2]; 2] {
        from_fn(|i| from_fn(|j| f64::from(i == j) + self.coefficients[i][j + 1] / self.half[j]))
    }

    /// The same at any point of -1..1.
    fn jacobian(&self, [x, y]: [f64; 2]) -> [[f64; 2]; 2] {
        const STEP: f64 = 1e-3;
        let ends = [[[x - STEP, y], [x + STEP, y]], [[x, y - STEP], [x, y + STEP]]]
            .map(|ends| ends.map(|end| self.displacement(end)));
        from_fn(|i| {
            from_fn(|j| f64::from(i == j) + (ends[j][1][i] - ends[j][0][i]) / (2.0 * STEP * self.half[j]))
        })
    }
}

fn grid() -> impl Iterator<Item = [f64; 2]> {
    (0..GRID * GRID).map(|n| [n % GRID, n / GRID].map(|step| 2.0 * step as f64 / (GRID - 1) as f64 - 1.0))
}

/// Each grid point's weight in each coefficient: the least-squares fit, solved once.
static GRID_WEIGHTS: LazyLock<Vec<Vec<f64>>> = LazyLock::new(|| {
    let normal = |i: usize, j: usize| grid().map(monomials).map(|terms| terms[i] * terms[j]).sum();
    let weights = |terms: [f64; TERMS]| {
        let mut system: [[f64; TERMS + 1]; TERMS] =
            from_fn(|i| from_fn(|j| if j < TERMS { normal(i, j) } else { terms[i] }));
        solve(system.as_flattened_mut(), TERMS).expect("a 5x5 grid determines a cubic")
    };
    grid().map(monomials).map(weights).collect()
});

crate::core::share_with_cuda!("pose");

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape { width: 301, height: 201 };

    #[test]
    fn the_shift_is_that_of_the_star_that_began_at_the_centre() {
        let (sin, cos) = 0.7f64.sin_cos();
        let to_stars = |[x, y]: [f64; 2]| {
            let (x, y) = (x - 150.0 - 12.0, y - 100.0 + 5.0);
            [150.0 + cos * x + sin * y, 100.0 - sin * x + cos * y]
        };
        let pose = Pose::fitted(SHAPE, to_stars);
        assert!((pose.dx - 12.0).abs() < 1e-6 && (pose.dy + 5.0).abs() < 1e-6, "{pose:?}");
        let ([x, y], [u, v]) = (pose.to_stars(7.0, 190.0), to_stars([7.0, 190.0]));
        assert!((x - u).hypot(y - v) < 1e-9);
        assert_eq!(pose.limit_stretch(SHAPE), pose);
        let [x, y] = pose.to_frame([u, v]).unwrap();
        assert!((x - 7.0).hypot(y - 190.0) < 1e-2);
    }

    #[test]
    fn a_map_that_stretches_too_much_keeps_its_centre_and_loses_its_stretch() {
        let pose = Pose::fitted(SHAPE, |[x, y]| [1.5 * x + 40.0, y]).limit_stretch(SHAPE);
        let [x, y] = pose.to_stars(160.0, 100.0);
        assert!((x - 275.0).hypot(y - 100.0) < 1e-6, "{x}, {y}");
    }
}
