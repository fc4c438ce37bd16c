//! What else moves as a candidate does.
//!
//! Smeared hot pixels, letters, patches of cloud and stars that were not registered keep their distances exactly,
//! and cover an area. The asteroids of one field differ in their motions, and a train of satellites lies on a line.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::super::geometry::{LineSegment, along_and_across, heading};
use super::super::history::HISTORY_FRAMES;
use super::super::linked_detection::LinkedDetection;
use super::super::tracklet::Tracklet;
use super::candidate::on_sensor;
use crate::core::frame::{Track, TrackPoint};
use crate::core::rejection::RejectionReason;
use crate::core::statistics::{evenly_spaced, median};
use crate::stages::common::moments::GaussianEllipse;
use crate::stages::common::motion::{Vector, advance, between, distance_squared, length};

/// This many of the candidates that ended last are remembered.
const RECENT_COURSES: usize = 1024;
/// Two velocities are the same if they differ by this share, and by this many pixels over the shorter path.
const VELOCITY_SHARE: f64 = 0.02;
const PATH_ERROR: f64 = 1.0;
/// The share by which the motions of stars differ across the part of a wide field that is near one of them.
const DRIFT_SHARE: f64 = 0.25;
/// So many are no coincidence, and so many no fleet of satellites.
pub const SEVERAL: usize = 5;
const DOZENS: usize = 24;
/// A group that is narrower than this share of its length is a line.
const LINE_SHARE: f32 = 0.15;
/// What is this many times as significant as another is its source rather than its equal.
const LEAD: f64 = 8.0;
/// Paths within this many star sigmas are of one thing.
const SAME_PATH: f64 = 3.0;

/// When and how a candidate moves.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Course {
    frames: [u64; 2],
    /// Its first and last positions on the sensor.
    ends: [Vector; 2],
    /// Among the stars, in pixels per frame; NaN for a lone streak.
    velocity: Vector,
    /// These two are of its middle point.
    snr: f64,
    is_extended: bool,
}

impl Course {
    fn new([first, middle, last]: [&TrackPoint; 3], velocity: Vector) -> Self {
        Self {
            frames: [first.frame, last.frame],
            ends: [first, last].map(on_sensor),
            velocity,
            snr: middle.detection.snr.into(),
            is_extended: middle.detection.size > 0.0,
        }
    }

    pub fn of_track(Track { points, velocity, .. }: &Track) -> Self {
        Self::new([0, points.len() / 2, points.len() - 1].map(|n| &points[n]), *velocity)
    }

    /// `interval` is in ticks per frame.
    pub fn of_tracklet(Tracklet { links, .. }: &Tracklet, interval: f64) -> Self {
        let [first, middle, last] = [0, links.len() / 2, links.len() - 1].map(|n| &links[n]);
        let velocity =
            between(first.position, last.position).map(|part| part * interval / (last.time - first.time));
        Self::new([first, middle, last].map(|link| &link.point), velocity)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.frames[0] < other.frames[1] && other.frames[0] < self.frames[1]
    }

    fn moves_as(&self, other: &Self, share: f64) -> bool {
        // Nearly all of a crowded field's pairs end here.
        let offset_squared = distance_squared(self.velocity, other.velocity);
        if offset_squared > DRIFT_SHARE * DRIFT_SHARE * distance_squared(self.velocity, [0.0; 2])
            || !self.overlaps(other)
        {
            return false;
        }
        let frames = (self.frames[1] - self.frames[0]).min(other.frames[1] - other.frames[0]) as f64;
        offset_squared.sqrt() <= share * length(self.velocity) + PATH_ERROR / frames
    }

    /// Whether two of the `others` had just been where it is, at most of its `links`. A mover crosses an empty sky,
    /// and its fragments come after it.
    pub fn comes_after_others<'a>(
        &self,
        links: &[LinkedDetection],
        others: impl Iterator<Item = &'a Self> + Clone,
    ) -> bool {
        const PLACES: usize = 9;
        let count = |link: &LinkedDetection| {
            let (place, radius) =
                (on_sensor(&link.point), SAME_PATH * link.width().max(2.0 * link.star_sigma));
            others
                .clone()
                .filter(|other| *other != self && other.went_before(place, link.point.frame, radius))
                .count()
        };
        median(evenly_spaced(links, PLACES).map(count)) >= Some(2)
    }

    /// Whether it came within `radius` pixels of a place on the sensor, and was ahead of what was there in `frame`.
    fn went_before(&self, place: Vector, frame: u64, radius: f64) -> bool {
        let (path, [first, last]) = (self.path(), self.frames.map(|frame| frame as f64));
        let [along, _] = along_and_across(between(self.ends[0], place), heading(path.reach));
        let arrival = first + (last - first) * along / (2.0 * path.half_length());
        path.distance(place) <= radius && (0.0..HISTORY_FRAMES as f64).contains(&(frame as f64 - arrival))
    }

    fn path(&self) -> LineSegment {
        let reach = between(self.ends[0], self.ends[1]).map(|part| 0.5 * part);
        LineSegment { middle: advance(self.ends[0], reach, 1.0), reach }
    }
}

/// The candidates that ended last, and why those that are no movers were turned down.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecentCourses(VecDeque<(Course, Option<RejectionReason>)>);

impl RecentCourses {
    pub fn push(&mut self, course: Course, reason: Option<RejectionReason>) {
        if course.frames[0] == course.frames[1] {
            return;
        }
        if self.0.len() == RECENT_COURSES {
            self.0.pop_front();
        }
        self.0.push_back((course, reason));
    }

    pub fn iter(&self) -> impl Iterator<Item = Course> {
        self.0.iter().map(|(course, _)| *course)
    }

    /// How many that move as this course does were found to be defects or pieces of something.
    pub fn artefacts_moving_as(&self, course: &Course) -> usize {
        use RejectionReason::{Defect, Edge, Formation};
        let artefacts = self.0.iter().filter(|(_, reason)| matches!(reason, Some(Defect | Edge | Formation)));
        artefacts.filter(|(other, _)| course.moves_as(other, VELOCITY_SHARE)).count()
    }
}

/// The candidates that move as one does, with that one.
pub struct Companions<'a> {
    course: &'a Course,
    members: Vec<&'a Course>,
    /// Whether most of what moves does so, in frames that had no stars to be registered on.
    may_be_stars: bool,
}

impl<'a> Companions<'a> {
    pub fn of(course: &'a Course, all: &'a [Course], has_stars: bool) -> Self {
        let moving_as = |share| Vec::from_iter(all.iter().filter(|other| course.moves_as(other, share)));
        let drifting = if has_stars { Vec::new() } else { moving_as(DRIFT_SHARE) };
        let may_be_stars = 2 * drifting.len() > all.iter().filter(|other| course.overlaps(other)).count();
        Self {
            course,
            members: if may_be_stars { drifting } else { moving_as(VELOCITY_SHARE) },
            may_be_stars,
        }
    }

    pub fn has(&self, other: &Course) -> bool {
        self.course.moves_as(other, VELOCITY_SHARE)
    }

    /// Whether so many, itself among them, are about as bright.
    pub fn are_at_least(&self, count: usize) -> bool {
        self.members.iter().filter(|other| LEAD * other.snr > self.course.snr).count() >= count
    }

    /// Whether they cover an area, and are too many for objects of their kind.
    pub fn fill_a_field(&self) -> bool {
        let extended = self.members.iter().filter(|other| other.is_extended).count();
        let are_clouds = self.course.is_extended && extended >= SEVERAL && self.are_at_least(SEVERAL);
        let fewest = if self.may_be_stars || are_clouds { SEVERAL } else { DOZENS };
        self.members.len() >= fewest && !self.lie_on_a_line()
    }

    fn lie_on_a_line(&self) -> bool {
        let ends = self.members.iter().flat_map(|other| other.ends);
        let mean = |value: &dyn Fn(Vector) -> f64| {
            ends.clone().map(value).sum::<f64>() / (2 * self.members.len()) as f64
        };
        let centre = [0, 1].map(|axis| mean(&|at| at[axis]));
        let covariance = [(0, 0), (0, 1), (1, 1)]
            .map(|(i, j)| mean(&|at| (at[i] - centre[i]) * (at[j] - centre[j])) as f32);
        let [along, across] = GaussianEllipse { centre: [0.0; 2], covariance }.variances();
        across <= LINE_SHARE * LINE_SHARE * along
    }
}
