//! What one frame shows.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::Shape;

/// A point or a streak in one whitened frame. Mirrors `Detection` in `kernels/common.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
pub struct Detection {
    /// Column in the input frame.
    pub x: f32,
    /// Row in the input frame.
    pub y: f32,
    /// Total light in input units, for a source with the stars' profile.
    pub flux: f32,
    /// Significance in sigma.
    pub snr: f32,
    /// For a streak, from its middle at `x`, `y` to either end; zero for a point.
    pub reach: [f32; 2],
}

impl Detection {
    /// From end to end, in pixels; 0 for a point.
    pub fn length(&self) -> f32 {
        2.0 * (self.reach[0].powi(2) + self.reach[1].powi(2)).sqrt()
    }

    /// From a point to its nearest part, in pixels.
    #[inline]
    pub fn distance_to(&self, [x, y]: [f32; 2]) -> f32 {
        distance_to_segment([x - self.x, y - self.y].map(f64::from), self.reach.map(f64::from)) as f32
    }

    /// The pixels of a frame that are no further from it than `radius`.
    pub fn pixels_within(&self, radius: f32, shape: Shape) -> impl Iterator<Item = [usize; 2]> {
        let span = move |centre: f32, reach: f32, length: usize| {
            let half = reach.abs() + radius;
            (centre - half).ceil() as usize..((centre + half) as usize + 1).min(length)
        };
        let row = move |y| span(self.x, self.reach[0], shape.width).map(move |x| [x, y]);
        let rectangle = span(self.y, self.reach[1], shape.height).flat_map(row);
        rectangle.filter(move |pixel| self.distance_to(pixel.map(|part| part as f32)) <= radius)
    }

    /// The two ends of a streak. Which came first, one frame can't tell.
    pub fn ends(&self) -> Option<[[f32; 2]; 2]> {
        (self.length() > 0.0)
            .then(|| [-1.0, 1.0].map(|way| [self.x + way * self.reach[0], self.y + way * self.reach[1]]))
    }
}

/// From a point to the nearest one on the segment that runs from `-reach` to `reach`.
#[inline]
pub fn distance_to_segment([x, y]: [f64; 2], [dx, dy]: [f64; 2]) -> f64 {
    let share = ((x * dx + y * dy) / (dx * dx + dy * dy).max(f64::MIN_POSITIVE)).clamp(-1.0, 1.0);
    ((x - share * dx).powi(2) + (y - share * dy).powi(2)).sqrt()
}
