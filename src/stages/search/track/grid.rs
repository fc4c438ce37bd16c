//! A spatial index over one frame's points.

use serde::{Deserialize, Serialize};

use crate::stages::common::vector::Vector;

/// More cells mean fewer points to test per query, and more cells to build.
const CELLS_PER_POINT: f64 = 4.0;

/// A square of cells over the points' bounding box, with the points sorted by cell.
#[derive(Clone, Serialize, Deserialize)]
pub struct SpatialIndex {
    corner: Vector,
    cells_per_pixel: Vector,
    side: usize,
    /// Where each cell's points begin, row after row, and then where the last cell's end.
    starts: Vec<u32>,
}

impl SpatialIndex {
    /// Indexes `items`, and returns them in the order to which `visit` refers.
    pub fn sort<T: Copy>(items: &[T], position: impl Fn(&T) -> Vector) -> (Self, Vec<T>) {
        let (mut low, mut high) = ([f64::MAX; 2], [f64::MIN; 2]);
        for at in items.iter().map(&position) {
            low = [low[0].min(at[0]), low[1].min(at[1])];
            high = [high[0].max(at[0]), high[1].max(at[1])];
        }
        let side = (CELLS_PER_POINT * items.len() as f64).sqrt() as usize + 1;
        let cells_per_pixel = [0, 1].map(|axis| side as f64 / (high[axis] - low[axis]).max(1.0));
        let mut grid = Self { corner: low, cells_per_pixel, side, starts: Vec::new() };

        // A counting sort: `starts` holds each cell's end, until the cell is filled from the back.
        let mut starts = vec![0; side * side + 1];
        for item in items {
            starts[grid.cell(position(item))] += 1;
        }
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut sorted = items.to_vec();
        for item in items {
            let start = &mut starts[grid.cell(position(item))];
            *start -= 1;
            sorted[*start as usize] = *item;
        }
        grid.starts = starts;
        (grid, sorted)
    }

    /// Visits the places of a few items, among them all those within `radius` of `centre`.
    #[inline(always)]
    pub fn visit(&self, centre: Vector, radius: f64, mut visit: impl FnMut(usize)) {
        let [left, right] = [self.line(0, centre[0] - radius), self.line(0, centre[0] + radius)];
        for row in self.line(1, centre[1] - radius)..self.line(1, centre[1] + radius) + 1 {
            let starts = &self.starts[row * self.side..];
            for place in starts[left]..starts[right + 1] {
                visit(place as usize);
            }
        }
    }

    fn cell(&self, at: Vector) -> usize {
        self.line(1, at[1]) * self.side + self.line(0, at[0])
    }

    /// The column or row of a coordinate. Those outside go to the nearest edge.
    fn line(&self, axis: usize, coordinate: f64) -> usize {
        let line = (coordinate - self.corner[axis]) * self.cells_per_pixel[axis];
        (line as u32 as usize).min(self.side - 1)
    }
}
