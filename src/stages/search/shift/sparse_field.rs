//! Follows a field that has too few stars for patches, by the shift on which most of its spots agree.
//!
//! The other spots may be movers. Each frame is compared with where the spots were first seen, so the longer that is
//! ago, the less a mover can pass for a star.

use serde::{Deserialize, Serialize};

use super::spots::Spot;
use crate::stages::common::motion::{Vector, advance, between, distance_squared};

/// The brightest so many spots of a frame are used.
const MAX_SPOTS: usize = 24;
/// Two centroids of one star lie within this many pixels, or within this share of its length.
const MIN_TOLERANCE: f64 = 0.7;
const TOLERANCE_SHARE: f64 = 0.15;
/// Two spots agree by chance on some shift or other, so theirs must be within this many pixels of the expected one.
const PAIR_RADIUS: f64 = 16.0;
/// A source that has moved with the field in so many frames is a star.
const STAR_MATCHES: u32 = 4;
/// A source that is not matched is forgotten after this many frames, and so is the drift.
const MEMORY_FRAMES: u64 = 32;
/// The drift is the mean over about this many frames.
const DRIFT_FRAMES: u64 = 8;

/// The sources of a sparse field, and how it has moved.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SparseField {
    sources: Vec<Source>,
    /// The last pose that is known, in the frame with this `index`.
    pose: Vector,
    index: u64,
    /// In pixels per frame, over `drift_frames`.
    drift: Vector,
    drift_frames: u64,
    /// Until then, what agrees may be fixed to the sensor.
    has_moved: bool,
    /// Whether stars gave the drift. Until then it may be that of movers, and is dropped when they part.
    has_stars: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Source {
    /// Where it would be at a pose of zero.
    position: Vector,
    /// In pixels.
    tolerance: f64,
    matches: u32,
    /// The index of the frame of its last match, or else of its first sight.
    seen_at: u64,
}

impl Source {
    fn is_star(&self) -> bool {
        self.matches >= STAR_MATCHES
    }

    fn weight(&self) -> u32 {
        1 + self.matches.min(STAR_MATCHES)
    }
}

/// The index of a source, and the position of the spot that it matches.
type SourceMatch = (usize, Vector);

impl SparseField {
    /// Goes on from the frame with this pose and index. `spots` are those of an earlier one, at `first_pose`.
    pub fn new(spots: &[Spot], first_pose: Vector, pose: Vector, index: u64) -> Self {
        let has_moved = distance_squared(first_pose, pose) > MIN_TOLERANCE.powi(2);
        let mut field = Self { pose, index, has_moved, ..Self::default() };
        field.add_sources(spots, first_pose);
        field
    }

    /// Takes over a drift that stars have shown.
    pub fn set_drift(&mut self, drift: Vector) {
        (self.drift, self.has_stars) = (drift, true);
    }

    /// Adds those `spots` that are new, of a frame with this pose. They are given brightest first.
    fn add_sources(&mut self, spots: &[Spot], pose: Vector) {
        for spot in spots.iter().take(MAX_SPOTS) {
            let position = between(pose, spot.position);
            if self.source_at(position).is_none() {
                let tolerance = MIN_TOLERANCE.max(TOLERANCE_SHARE * f64::from(spot.length));
                self.sources.push(Source { position, tolerance, matches: 0, seen_at: self.index });
            }
        }
    }

    /// How many of its sources have moved together.
    pub fn followed_count(&self) -> usize {
        self.sources.iter().filter(|source| self.has_moved && source.matches > 0).count()
    }

    /// Where the field is if it has kept its drift.
    pub fn expected_pose(&self, index: u64) -> Vector {
        advance(self.pose, self.drift, index.saturating_sub(self.index).min(MEMORY_FRAMES) as f64)
    }

    /// Takes the `spots` of a later frame, and returns its pose if enough of them agree on one.
    pub fn follow(&mut self, spots: &[Spot], index: u64) -> Option<Vector> {
        let (spots, expected) = (&spots[..spots.len().min(MAX_SPOTS)], self.expected_pose(index));
        self.sources.retain(|source| index <= source.seen_at + MEMORY_FRAMES);
        if self.sources.len() < 2 {
            *self = Self::new(spots, expected, expected, index);
            return None;
        }
        let pose = self.best_matches(spots, expected).and_then(|matches| self.take(&matches, spots, index));
        if pose.is_none() && !self.has_stars {
            (self.drift, self.drift_frames) = ([0.0; 2], 0);
            // A second star may have only now come into view.
            if spots.len() > self.sources.len() {
                *self = Self::new(spots, self.pose, self.pose, index);
            }
        }
        pose
    }

    /// Notes a frame's matches, and moves to their pose if they are stars or most of its `spots`.
    fn take(&mut self, matches: &[SourceMatch], spots: &[Spot], index: u64) -> Option<Vector> {
        let pose = self.mean_pose(matches);
        for &(source, _) in matches {
            let source = &mut self.sources[source];
            (source.matches, source.seen_at) = (source.matches.saturating_add(1), index);
        }
        let has_stars = matches.iter().filter(|&&(source, _)| self.sources[source].is_star()).count() >= 2;
        if !has_stars && 2 * matches.len() < spots.len().min(self.sources.len()) {
            return None;
        }
        self.move_to(pose, index);
        if has_stars {
            self.has_stars = true;
            self.add_sources(spots, self.pose);
        }
        Some(self.pose)
    }

    /// A field that has never left its place stays exactly there.
    fn move_to(&mut self, pose: Vector, index: u64) {
        self.has_moved |= distance_squared(pose, self.pose) > MIN_TOLERANCE.powi(2);
        let pose = if self.has_moved { pose } else { self.pose };
        let frames = index.saturating_sub(self.index).max(1);
        self.drift_frames = (self.drift_frames + frames).min(DRIFT_FRAMES).max(frames);
        let surprise = between(advance(self.pose, self.drift, frames as f64), pose);
        self.drift = advance(self.drift, surprise, 1.0 / self.drift_frames as f64);
        (self.pose, self.index) = (pose, index);
    }

    fn source_at(&self, position: Vector) -> Option<usize> {
        let is_there =
            |source: &Source| distance_squared(source.position, position) < source.tolerance.powi(2);
        self.sources.iter().position(is_there)
    }

    /// The matches at the pose that gives the most, or those of the best known sources.
    fn best_matches(&self, spots: &[Spot], expected: Vector) -> Option<Vec<SourceMatch>> {
        let matches_at = |pose: Vector| {
            let matched = |spot: &Spot| Some((self.source_at(between(pose, spot.position))?, spot.position));
            Vec::from_iter(spots.iter().filter_map(matched))
        };
        // A mover leaves a source in each frame, and none of those is worth a trial.
        let least_matches = u32::from(self.sources.iter().any(Source::is_star));
        let tried = self.sources.iter().filter(|source| source.matches >= least_matches);
        let poses = tried.flat_map(|source| spots.iter().map(|spot| between(source.position, spot.position)));
        let suggestions = poses.filter_map(|pose| {
            let matches = matches_at(pose);
            let is_near = distance_squared(pose, expected) < PAIR_RADIUS.powi(2);
            (matches.len() >= if is_near { 2 } else { 3 }).then_some(matches)
        });
        suggestions.max_by_key(|matches| self.weight(matches))
    }

    fn weight(&self, matches: &[SourceMatch]) -> u32 {
        matches.iter().map(|&(source, _)| self.sources[source].weight()).sum()
    }

    fn mean_pose(&self, matches: &[SourceMatch]) -> Vector {
        let total = f64::from(self.weight(matches));
        matches.iter().fold([0.0; 2], |mean, &(source, spot)| {
            let source = &self.sources[source];
            advance(mean, between(source.position, spot), f64::from(source.weight()) / total)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STARS: [Vector; 3] = [[40.0, 300.0], [210.0, 90.0], [330.0, 250.0]];
    const MOVERS: [[Vector; 2]; 4] = [
        [[100.0, 100.0], [2.0, 0.0]],
        [[150.0, 220.0], [-1.0, 1.5]],
        [[280.0, 160.0], [0.0, -2.5]],
        [[60.0, 180.0], [-1.5, -1.0]],
    ];

    /// The poses that are found in the frames after the first, of so many stars and movers.
    fn poses(stars: usize, movers: usize, pose: impl Fn(u64) -> Vector) -> Vec<Option<Vector>> {
        let spots = |index: u64| {
            let movers = MOVERS[..movers].iter().map(|&[start, step]| advance(start, step, index as f64));
            let sky = movers.chain(STARS[..stars].iter().copied());
            Vec::from_iter(
                sky.map(|place| Spot { position: advance(place, pose(index), 1.0), ..Spot::default() }),
            )
        };
        let mut field = SparseField::new(&spots(0), pose(0), pose(0), 0);
        (1..60).map(|index| field.follow(&spots(index), index)).collect()
    }

    fn first_followed(stars: usize, movers: usize, pose: impl Fn(u64) -> Vector) -> u64 {
        let found = (1..).zip(poses(stars, movers, &pose));
        let is_off = |&(index, found): &(u64, Option<Vector>)| {
            found.is_none_or(|found| distance_squared(found, pose(index)) > 1e-12)
        };
        found.filter(is_off).last().map_or(1, |(index, _)| index + 1)
    }

    #[test]
    fn two_stars_are_followed_at_once_unless_more_movers_hide_them() {
        let drifting = |index: u64| [0.8 * index as f64, 0.4 * index as f64];
        assert_eq!([1, 2, 4].map(|movers| first_followed(2, movers, drifting)), [1, 1, STAR_MATCHES.into()]);
    }

    #[test]
    fn three_stars_are_followed_over_any_jump() {
        assert_eq!(first_followed(3, 2, |index| [(index % 3) as f64 * 70.0, (index % 2) as f64 * -45.0]), 1);
    }

    #[test]
    fn the_field_does_not_drift_on_with_two_movers_that_have_parted() {
        let spots = |steps: [Vector; 2], index: u64| {
            [0, 1].map(|n| Spot { position: advance(STARS[n], steps[n], index as f64), ..Spot::default() })
        };
        let (steps, mut field) = ([[1.0, 0.25], [1.0, -0.25]], SparseField::default());
        let found = [0, 1, 2].map(|index| field.follow(&spots(steps, index), index));
        assert_eq!((found, field.expected_pose(20)), ([None, Some([1.0, 0.0]), None], [1.0, 0.0]));
    }

    #[test]
    fn the_field_drifts_on_while_cloud_hides_its_stars() {
        let mut field = SparseField::default();
        for index in 0..12 {
            let spots = STARS
                .map(|star| Spot { position: advance(star, [2.0, 0.0], index as f64), ..Spot::default() });
            field.follow(if index < 8 { &spots } else { &[] }, index);
        }
        assert!(distance_squared(field.expected_pose(12), [24.0, 0.0]) < 1e-12);
    }

    #[test]
    fn a_second_star_is_followed_from_when_it_appears() {
        let mut field = SparseField::default();
        let poses = (0..10).map(|index| {
            let sky = [advance(MOVERS[2][0], MOVERS[2][1], index as f64), STARS[0], STARS[1]];
            let spots = sky
                .map(|place| Spot { position: advance(place, [4.0, 0.0], index as f64), ..Spot::default() });
            field.follow(&spots[..if index < 7 { 2 } else { 3 }], index)
        });
        assert_eq!(Vec::from_iter(poses.flatten()), [[4.0, 0.0], [8.0, 0.0]]);
    }

    #[test]
    fn movers_alone_give_no_pose() {
        assert!(poses(0, 4, |_| [0.0; 2]).iter().all(Option::is_none));
    }
}
