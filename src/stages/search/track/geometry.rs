//! Line segments, and a spatial index over one frame's points.

use serde::{Deserialize, Serialize};

use crate::core::frame::{Detection, distance_to_segment};
use crate::stages::common::motion::{Vector, advance, between, length};

/// More cells mean fewer points to test per query, and more cells to build.
const CELLS_PER_POINT: f64 = 4.0;

/// A straight piece of line, such as a streak. One of no length is a point.
#[derive(Clone, Copy)]
pub struct LineSegment {
    /// In pixels.
    pub middle: Vector,
    /// From the middle to either end.
    pub reach: Vector,
}

impl LineSegment {
    /// Where a detection lies on the sensor.
    pub fn on_sensor(detection: &Detection) -> Self {
        Self { middle: [detection.x, detection.y].map(f64::from), reach: detection.reach.map(f64::from) }
    }

    /// The one with these ends.
    pub fn between(from: Vector, to: Vector) -> Self {
        let reach = between(from, to).map(|span| 0.5 * span);
        Self { middle: advance(from, reach, 1.0), reach }
    }

    /// Half its length, in pixels.
    pub fn half_length(&self) -> f64 {
        length(self.reach)
    }

    /// How far a point is from the middle: along the segment, and across it.
    pub fn offsets(&self, point: Vector) -> Vector {
        along_and_across(between(self.middle, point), heading(self.reach)).map(f64::abs)
    }

    /// How far a point is from the nearest part of the segment.
    pub fn distance(&self, point: Vector) -> f64 {
        distance_to_segment(between(self.middle, point), self.reach)
    }

    /// Whether both ends of `other` are within `width` pixels of this segment's line, however far along it.
    pub fn is_in_line_with(&self, other: &Self, width: f64) -> bool {
        /// Radians by which a line may be off as it is extended.
        const DIVERGENCE: f64 = 0.03;
        [-1.0, 1.0].into_iter().all(|sign| {
            let [along, across] = self.offsets(advance(other.middle, other.reach, sign));
            across <= width + DIVERGENCE * along
        })
    }
}

/// The unit vector along `vector`; any one, if that is zero.
#[inline]
pub fn heading(vector: Vector) -> Vector {
    let length = length(vector);
    if length > 0.0 { vector.map(|part| part / length) } else { [1.0, 0.0] }
}

/// A vector's parts along a heading and across it.
#[inline]
pub fn along_and_across([x, y]: Vector, [cos, sin]: Vector) -> Vector {
    [x * cos + y * sin, y * cos - x * sin]
}

/// A square grid over the points' bounding box, with the points sorted by cell.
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
        for point in items.iter().map(&position) {
            low = [low[0].min(point[0]), low[1].min(point[1])];
            high = [high[0].max(point[0]), high[1].max(point[1])];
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

    /// Visits the slots of a few items, among them all those within `radius` of `centre`.
    #[inline(always)]
    pub fn visit(&self, centre: Vector, radius: f64, mut visit: impl FnMut(usize)) {
        let [left, right] =
            [self.column_or_row(0, centre[0] - radius), self.column_or_row(0, centre[0] + radius)];
        for row in self.column_or_row(1, centre[1] - radius)..self.column_or_row(1, centre[1] + radius) + 1 {
            let starts = &self.starts[row * self.side..];
            for slot in starts[left]..starts[right + 1] {
                visit(slot as usize);
            }
        }
    }

    fn cell(&self, point: Vector) -> usize {
        self.column_or_row(1, point[1]) * self.side + self.column_or_row(0, point[0])
    }

    /// The column or row of a coordinate. Those outside go to the nearest edge.
    fn column_or_row(&self, axis: usize, coordinate: f64) -> usize {
        let cells = (coordinate - self.corner[axis]) * self.cells_per_pixel[axis];
        (cells as u32 as usize).min(self.side - 1)
    }
}
