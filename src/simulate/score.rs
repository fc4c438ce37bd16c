//! Compares tracks with a night's truth.

use super::motion::SimulatedMover;
use super::night::SimulatedNight;
use crate::core::frame::{Track, TrackPoint};

/// A point this close to a mover, or to an end of its trail, is on it. Pixels.
const MATCH_RADIUS: f64 = 3.0;

/// The tracks that were found for one mover.
#[derive(Debug)]
pub struct MoverOutcome<'a> {
    /// The truth.
    pub mover: &'a SimulatedMover,
    /// The tracks that have at least half of their points on it. Ideally one.
    pub tracks: Vec<&'a Track>,
}

/// A run's tracks, matched with the truth.
#[derive(Debug)]
pub struct TruthScore<'a> {
    /// One for each mover, in the order of `truth.csv`.
    pub outcomes: Vec<MoverOutcome<'a>>,
    /// The tracks that belong to no mover.
    pub false_tracks: Vec<&'a Track>,
}

impl TruthScore<'_> {
    /// How many movers have a track.
    pub fn found(&self) -> usize {
        self.outcomes.iter().filter(|outcome| !outcome.tracks.is_empty()).count()
    }
}

/// Gives each track to the mover that most of its points lie on.
pub fn score<'a>(night: &'a SimulatedNight, tracks: &'a [Track]) -> TruthScore<'a> {
    let mut outcomes: Vec<_> =
        night.movers().iter().map(|mover| MoverOutcome { mover, tracks: Vec::new() }).collect();
    let mut false_tracks = Vec::new();
    for track in tracks {
        let points_on = |mover| track.points.iter().filter(|point| is_on(night, mover, point)).count();
        let counted = outcomes.iter_mut().map(|outcome| (points_on(outcome.mover), outcome));
        match counted.max_by_key(|&(points, _)| points) {
            Some((points, outcome)) if 2 * points >= track.points.len() => outcome.tracks.push(track),
            _ => false_tracks.push(track),
        }
    }
    TruthScore { outcomes, false_tracks }
}

fn is_on(night: &SimulatedNight, mover: &SimulatedMover, point: &TrackPoint) -> bool {
    let offset =
        |[x, y]: [f64; 2]| (x - f64::from(point.detection.x)).hypot(y - f64::from(point.detection.y));
    let ends = night.ends(mover, point.frame).into_iter().flatten();
    night.position(mover, point.frame).into_iter().chain(ends).any(|at| offset(at) < MATCH_RADIUS)
}
