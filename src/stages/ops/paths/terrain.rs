//! The frame as a graph: each pixel is joined to its eight neighbours. Mirrors
//! `kernels/paths/terrain.cuh`, bit for bit.

use std::f64::consts::SQRT_2;
use std::iter;

use crate::core::frame::Shape;
use crate::graph::Arcs;
use crate::graph::cpu::CpuPathSearch;

/// Neighbours of a pixel.
pub const WAYS: usize = 8;
/// In x and y, in raster order.
const OFFSETS: [[isize; 2]; WAYS] = [[-1, -1], [0, -1], [1, -1], [-1, 0], [1, 0], [-1, 1], [0, 1], [1, 1]];

/// What each pixel costs to cross. A blank one is a wall.
#[derive(Clone, Copy)]
pub struct CostGrid<'a> {
    pub costs: &'a [f32],
    pub shape: Shape,
}

impl CostGrid<'_> {
    /// Visits each neighbour with the cost of the step: its length times the mean of the two pixels' costs.
    #[inline(always)]
    fn steps(&self, pixel: u32, mut visit: impl FnMut(u32, f64)) {
        let Shape { width, height } = self.shape;
        let (x, y) = ((pixel % width as u32) as usize, (pixel / width as u32) as usize);
        let own = f64::from(self.costs[pixel as usize]);
        for [dx, dy] in OFFSETS {
            let (x, y) = (x.wrapping_add_signed(dx), y.wrapping_add_signed(dy));
            if x < width && y < height {
                let half_length = if dx != 0 && dy != 0 { SQRT_2 / 2.0 } else { 0.5 };
                visit((y * width + x) as u32, half_length * (own + f64::from(self.costs[y * width + x])));
            }
        }
    }

    /// The pixels from `end` back to the search's source, if `end` is a pixel that was reached. Of
    /// equally good ways back, each step takes the first in raster order.
    pub fn trace_back(&self, search: &CpuPathSearch, end: u32) -> impl Iterator<Item = u32> {
        let is_open = self.costs.get(end as usize).is_some_and(|cost| !cost.is_nan());
        iter::successors((is_open && search.distance(end).is_finite()).then_some(end), |&pixel| {
            let mut before = None;
            self.steps(pixel, |neighbour, step| {
                if after(search.distance(neighbour), step) == search.distance(pixel) {
                    before = before.or(Some(neighbour));
                }
            });
            before
        })
    }
}

impl Arcs for CostGrid<'_> {
    #[inline(always)]
    fn follow(&self, pixel: u32, distance: f64, mut visit: impl FnMut(u32, f64)) {
        self.steps(pixel, |neighbour, step| visit(neighbour, after(distance, step)));
    }
}

/// A step always adds something, if only one bit, so that a path can be traced back across free ground.
#[inline(always)]
fn after(distance: f64, step: f64) -> f64 {
    let sum = distance + step;
    if sum == distance { sum.next_up() } else { sum }
}
