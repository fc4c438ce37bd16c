//! The geometry of streaks.

use crate::core::frame::{Detection, distance_to_segment};
use crate::stages::common::vector::{Vector, advance, length};

/// A straight piece of line. One of no length is a point.
#[derive(Clone, Copy)]
pub struct LineSegment {
    /// Pixels.
    pub middle: Vector,
    /// From the middle to either end.
    pub reach: Vector,
}

impl LineSegment {
    /// Where a detection lies on the sensor.
    pub fn on_sensor(detection: &Detection) -> Self {
        Self { middle: [detection.x, detection.y].map(f64::from), reach: detection.reach.map(f64::from) }
    }

    /// Half its length.
    pub fn half(&self) -> f64 {
        length(self.reach)
    }

    /// How far a point is from the middle: along the segment, and across it.
    pub fn offsets(&self, point: Vector) -> Vector {
        resolve(advance(point, self.middle, -1.0), heading(self.reach)).map(f64::abs)
    }

    /// How far a point is from the nearest part of the segment.
    pub fn distance(&self, point: Vector) -> f64 {
        distance_to_segment(advance(point, self.middle, -1.0), self.reach)
    }

    /// Whether both ends of `other` are within `width` pixels of this segment's line, however far along it.
    pub fn is_in_line_with(&self, other: &Self, width: f64) -> bool {
        /// Radians by which a line strays as it is extended.
        const STRAY: f64 = 0.03;
        [-1.0, 1.0].into_iter().all(|way| {
            let [along, across] = self.offsets(advance(other.middle, other.reach, way));
            across <= width + STRAY * along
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
pub fn resolve([x, y]: Vector, [cos, sin]: Vector) -> Vector {
    [x * cos + y * sin, y * cos - x * sin]
}
