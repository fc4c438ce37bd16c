//! Compares a run's tables with `truth.csv` and `shifts.csv`, sharing no code with skysift.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Results, Table, rms};

/// A point this close to a mover is on it. Pixels.
const MATCH_RADIUS: f64 = 3.0;

/// Positions by frame.
type Route = BTreeMap<u64, [f64; 2]>;

/// How the tracks match the movers.
#[derive(Debug)]
pub struct Score {
    /// By mover: how many tracks have at least half of their points on it.
    pub tracks: BTreeMap<u64, usize>,
    /// The movers of which no track holds three frames and spans a third of the life.
    pub missed: Vec<u64>,
    pub false_tracks: usize,
    /// Of the points that are on a mover. Pixels.
    pub position_rms: f64,
}

impl Score {
    pub fn new(truth: impl AsRef<Path>, results: &Results) -> Self {
        let movers = routes(&Table::read(truth.as_ref().join("truth.csv")), "mover");
        let mut tracks: BTreeMap<u64, usize> = movers.keys().map(|&mover| (mover, 0)).collect();
        let mut missed: Vec<u64> = movers.keys().copied().collect();
        let (mut false_tracks, mut errors) = (0, Vec::new());
        for track in routes(&results.table("points.csv"), "track").values() {
            let candidates = movers.iter().map(|(&mover, route)| (mover, hits(track, route)));
            let best = candidates.max_by_key(|(_, hits)| hits.len());
            let Some((mover, hits)) = best.filter(|(_, hits)| 2 * hits.len() >= track.len()) else {
                false_tracks += 1;
                continue;
            };
            *tracks.entry(mover).or_default() += 1;
            let span = hits[hits.len() - 1].0 - hits[0].0 + 1;
            if hits.len() >= 3 && 3 * span as usize >= movers[&mover].len() {
                missed.retain(|&other| other != mover);
            }
            errors.extend(hits.iter().map(|&(_, error)| error));
        }
        Self { tracks, missed, false_tracks, position_rms: rms(errors) }
    }

    /// Fails unless all but `may_miss` movers are found, at most one in pieces, and nothing else is.
    #[track_caller]
    pub fn assert_good(&self, may_miss: usize) {
        let pieces: usize = self.tracks.values().map(|tracks| tracks.saturating_sub(1)).sum();
        assert!(
            self.missed.len() <= may_miss
                && self.false_tracks == 0
                && pieces <= 1
                && self.position_rms <= 1.0,
            "{self:?}"
        );
    }
}

fn routes(table: &Table, key: &str) -> BTreeMap<u64, Route> {
    let mut routes = BTreeMap::<u64, Route>::new();
    for [key, frame, x, y] in table.numbers([key, "frame", "x", "y"]) {
        routes.entry(key as u64).or_default().insert(frame as u64, [x, y]);
    }
    routes
}

/// The frames in which a track is on a mover, and how far off it is.
fn hits(track: &Route, mover: &Route) -> Vec<(u64, f64)> {
    let errors = track.iter().filter_map(|(&frame, [x, y])| {
        mover.get(&frame).map(|[true_x, true_y]| (frame, (x - true_x).hypot(y - true_y)))
    });
    errors.filter(|&(_, error)| error < MATCH_RADIUS).collect()
}

/// The scatter of the shifts about the truth, in pixels, on the worse axis.
///
/// The first frame's own error is common to all the others, so a small common offset is left out.
#[track_caller]
pub fn shift_rms(truth: impl AsRef<Path>, results: &Results) -> f64 {
    let (truth, measured) = (Table::read(truth.as_ref().join("shifts.csv")), results.table("frames.csv"));
    assert_eq!(measured.len(), truth.len());
    let [x, y] = ["dx", "dy"].map(|axis| {
        let pairs = measured.column::<f64>(axis).into_iter().zip(truth.column::<f64>(axis));
        let errors: Vec<f64> = pairs.map(|(measured, truth)| measured - truth).collect();
        let offset = errors.iter().sum::<f64>() / errors.len() as f64;
        assert!(offset.abs() < 0.5, "every {axis} is off by {offset}");
        rms(errors.iter().map(|error| error - offset))
    });
    x.max(y)
}
