//! An object's path, from which its place and its motion in any frame follow.

use std::array::from_fn;

use super::facts::FrameFacts;
use crate::core::frame::Detection;
use crate::core::statistics::{evenly_spaced, median};
use crate::stages::common::motion::{LinearMotion, Vector, advance, between, length};

/// The motion at a point is that of so many to either side.
const NEIGHBOURS: usize = 3;
/// No line is fitted to more points.
const MAX_FITTED: usize = 32;

/// A detection of the object.
#[derive(Clone, Copy)]
pub struct ObjectPoint<'a> {
    pub frame: &'a FrameFacts,
    pub detection: Detection,
    /// Among the stars.
    pub position: Vector,
}

impl<'a> ObjectPoint<'a> {
    pub fn new(frame: &'a FrameFacts, detection: Detection) -> Self {
        Self { frame, detection, position: frame.to_stars([detection.x, detection.y].map(f64::from)) }
    }

    /// A step from it among the stars, in the pixels of its frame.
    pub fn in_frame(&self, step: Vector) -> Option<Vector> {
        let [from, to] =
            [self.position, advance(self.position, step, 1.0)].map(|end| self.frame.pose.to_frame(end));
        Some(between(from?, to?))
    }
}

/// At least one point, in frame order.
pub struct ObjectPath<'a>(pub Vec<ObjectPoint<'a>>);

impl<'a> ObjectPath<'a> {
    /// The index of the point that is nearest to a frame.
    pub fn nearest(&self, frame: &FrameFacts) -> usize {
        let later = self.0.partition_point(|point| point.frame.index < frame.index).min(self.0.len() - 1);
        let apart = |slot: &usize| self.0[*slot].frame.index.abs_diff(frame.index);
        [later.saturating_sub(1), later].into_iter().min_by_key(apart).unwrap_or(later)
    }

    /// The points around one, with itself.
    pub fn around(&self, slot: usize) -> &[ObjectPoint<'a>] {
        let first = slot.saturating_sub(NEIGHBOURS).min(self.0.len().saturating_sub(2 * NEIGHBOURS + 1));
        &self.0[first..self.0.len().min(first + 2 * NEIGHBOURS + 1)]
    }

    /// Whether a frame lies from the first point to the last.
    pub fn spans(&self, frame: &FrameFacts) -> bool {
        (self.0[0].frame.index..=self.0[self.0.len() - 1].frame.index).contains(&frame.index)
    }

    /// The motion among the stars at the time of a frame. The further off that is, the more points it takes.
    pub fn motion_at(&self, frame: &FrameFacts) -> LinearMotion {
        let slot = self.nearest(frame);
        let reach = 2 * self.0[slot].frame.index.abs_diff(frame.index) as usize;
        let points = match reach > NEIGHBOURS {
            true => &self.0[slot.saturating_sub(reach)..self.0.len().min(slot + reach + 1)],
            false => self.around(slot),
        };
        line_through(points)
    }

    /// The velocity among the stars over its whole length.
    pub fn mean_velocity(&self) -> Vector {
        line_through(&self.0).velocity
    }

    /// The motion that trails the object in the frame of a point, in that frame's pixels per frame.
    ///
    /// It is that on the sensor, unless the mount's jumps between exposures make it the faster.
    pub fn trailing_velocity(&self, slot: usize) -> Vector {
        let step = |[from, to]: &[ObjectPoint; 2]| {
            let [start, end] = [from, to].map(|point| [point.detection.x, point.detection.y].map(f64::from));
            between(start, end).map(|part| part / (to.frame.moment - from.frame.moment))
        };
        let steps = || self.around(slot).array_windows().map(step).filter(|step| length(*step).is_finite());
        let on_sensor = from_fn(|axis| median(steps().map(|step| step[axis])).unwrap_or(0.0));
        let among_stars =
            self.0[slot].in_frame(self.motion_at(self.0[slot].frame).velocity).unwrap_or(on_sensor);
        if length(on_sensor) < length(among_stars) { on_sensor } else { among_stars }
    }
}

fn line_through(points: &[ObjectPoint]) -> LinearMotion {
    let chosen = evenly_spaced(points, MAX_FITTED).map(|point| (point.frame.moment, point.position));
    fitted_line(&Vec::from_iter(chosen))
}

/// The line through positions at their times. It stands still if those are all the same.
pub fn fitted_line(points: &[(f64, Vector)]) -> LinearMotion {
    let [time, x, y] = means(points.iter().map(|&(time, [x, y])| [time, x, y]));
    let products = |&(own, place): &(f64, Vector)| {
        [own - time, place[0] - x, place[1] - y].map(|offset| (own - time) * offset)
    };
    let [spread, with_x, with_y] = means(points.iter().map(products));
    let velocity = [with_x, with_y].map(|product| product / spread.max(f64::MIN_POSITIVE));
    LinearMotion { time, position: [x, y], velocity }
}

fn means(terms: impl ExactSizeIterator<Item = [f64; 3]>) -> [f64; 3] {
    let count = terms.len() as f64;
    terms.fold([0.0; 3], |sums, term| from_fn(|n| sums[n] + term[n])).map(|sum| sum / count)
}
