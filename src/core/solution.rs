//! What the built-in solver makes of a frame.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::image::Shape;
use super::photometry::ZeroPoint;
use super::statistics::median;
use super::wcs::Wcs;

/// The cells along each side of an [`ErrorMap`].
const ERROR_CELLS: usize = 15;

/// A frame's fit to a star catalogue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlateSolution {
    /// From its pixels to the sky.
    pub wcs: Wcs,
    /// How many stars were fitted.
    pub stars: u32,
    /// The root mean square of their distances from the catalogue's places, in arcseconds.
    pub rms: f64,
    /// How far it can be trusted in each part of the frame.
    pub errors: ErrorMap,
    /// Absent if too few of the stars are bright but unsaturated.
    pub zero_point: Option<ZeroPoint>,
}

/// What the built-in solver gives one frame of a sequence.
#[derive(Clone, Default)]
pub struct FrameCalibration {
    /// The solution that holds from this frame on.
    pub fresh: Option<Arc<FreshSolution>>,
    /// The [`PlateSolution::rms`] of the one that holds for it.
    pub rms: Option<f64>,
    /// Its own, at its transparency.
    pub zero_point: Option<ZeroPoint>,
}

/// A new solution within a sequence.
pub struct FreshSolution {
    /// Of the frame, or of its mean with a few before it.
    pub solution: PlateSolution,
    /// The middle of those frames' times.
    pub time: Option<Timestamp>,
    /// The same on a clock that need not be right.
    pub steady_time: Option<Timestamp>,
    /// The latitude, longitude and height, if they are set.
    pub site: Option<[f64; 3]>,
    /// Whether the camera is fixed to the ground, once two solutions have shown that.
    pub is_fixed: Option<bool>,
}

/// A solution's standard error along each axis, in arcseconds. It grows where no star was seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ErrorMap {
    /// The frame's size.
    pub shape: Shape,
    /// Row after row. NaN beyond a fisheye's horizon.
    cells: Vec<f32>,
}

impl ErrorMap {
    /// Samples a function of the position in the frame.
    pub fn new(shape: Shape, error_at: impl Fn([f64; 2]) -> f64) -> Self {
        let middle = |cell: usize, length: usize| (cell as f64 + 0.5) * length as f64 / ERROR_CELLS as f64;
        let error =
            |n| error_at([middle(n % ERROR_CELLS, shape.width), middle(n / ERROR_CELLS, shape.height)]);
        Self { shape, cells: (0..ERROR_CELLS * ERROR_CELLS).map(|n| error(n) as f32).collect() }
    }

    /// The error at a position in the frame, or the largest where it is unknown.
    pub fn at(&self, [x, y]: [f64; 2]) -> f64 {
        let cell = |part: f64, length: usize| {
            ((part / length as f64 * ERROR_CELLS as f64) as usize).min(ERROR_CELLS - 1)
        };
        let own = self.cells[cell(y, self.shape.height) * ERROR_CELLS + cell(x, self.shape.width)];
        if own.is_nan() { self.cells.iter().copied().fold(0.0, f32::max) } else { own }.into()
    }

    /// The median over the frame.
    pub fn typical(&self) -> f64 {
        median(self.cells.iter().copied()).unwrap_or(0.0).into()
    }
}
