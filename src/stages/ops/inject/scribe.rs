//! Writes the movers' truth, and counts those that have a track.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

use super::mover::MoverPosition;
use crate::core::frame::{InjectionRecovery, Track, TrackPoint};
use crate::core::table::NumberFormat::{Fixed, Measure, Whole};
use crate::core::table::{StageOutput, StageTable};

/// A row for each mover that is in view.
pub const TABLE: StageTable = StageTable {
    file: "injected.csv",
    columns: &[
        ("mover", Whole),
        ("x", Fixed(3)),
        ("y", Fixed(3)),
        ("vx", Fixed(4)),
        ("vy", Fixed(4)),
        ("flux", Measure),
    ],
};

/// A point this close to a mover is on it, in the working image's pixels.
const MATCH_RADIUS: f32 = 3.0;
/// A mover that an edge or the input's end leaves fewer frames than this had no fair chance.
const FAIR_FRAMES: usize = 12;
/// Frames after its last for which a mover waits for its track.
const PATIENCE: u64 = 500;
/// The most places that are kept of a mover. Only a clock that has stopped lets it live longer.
const MOST_PLACES: usize = 4096;

/// The movers that may still get a track, and the count of the others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InjectionTable {
    /// The current batch, and how many movers came before it.
    batch: Option<(u32, u64)>,
    /// By their numbers.
    waiting: BTreeMap<u64, MoverTruth>,
    /// The most frames that any mover was in view for.
    longest: usize,
    /// In the input's pixels.
    radius: f32,
    settled: InjectionRecovery,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct MoverTruth {
    /// In rising order of their frames.
    places: Vec<(u64, [f32; 2])>,
    recovered: bool,
}

impl InjectionTable {
    /// The rows of the frame with this index.
    pub fn write(&mut self, frame: u64, StageOutput { layout, words, .. }: &StageOutput) -> Vec<f64> {
        let (spots, bin): (&[MoverPosition], _) = (bytemuck::cast_slice(words), layout.bin as f64);
        let in_view = |MoverPosition { place: [x, y], .. }: &MoverPosition| {
            (0.0..=layout.shape.width as f32 - 1.0).contains(x)
                && (0.0..=layout.shape.height as f32 - 1.0).contains(y)
        };
        self.radius = MATCH_RADIUS * bin as f32;
        let mut cells = Vec::new();
        for (number, spot) in (self.first_number(frame, spots)..).zip(spots).filter(|(_, spot)| in_view(spot))
        {
            let [x, y] = layout.to_input(spot.place.map(f64::from));
            let [vx, vy] = spot.velocity.map(|pixels| f64::from(pixels) * bin);
            let flux = f64::from(spot.peak) * TAU * (f64::from(spot.sigma) * bin).powi(2);
            cells.extend([number as f64, x, y, vx, vy, flux]);
            let places = &mut self.waiting.entry(number).or_default().places;
            if places.len() < MOST_PLACES {
                places.push((frame, [x as f32, y as f32]));
            }
            self.longest = self.longest.max(places.len());
        }
        cells
    }

    /// The number of the first of these movers. New ones are the occasion to settle old ones.
    fn first_number(&mut self, frame: u64, spots: &[MoverPosition]) -> u64 {
        let batch = spots.first().map_or(0, |spot| spot.batch);
        let earlier = match self.batch {
            Some((current, earlier)) if current == batch => return earlier + 1,
            Some((_, earlier)) => earlier + spots.len() as u64,
            None => 0,
        };
        self.batch = Some((batch, earlier));
        let is_over = |_: &_, truth: &mut MoverTruth| {
            truth.places.last().is_none_or(|(last, _)| last + PATIENCE < frame)
        };
        let over: Vec<_> = self.waiting.extract_if(.., is_over).map(|(_, truth)| truth).collect();
        self.settled = self.with(over.iter());
        earlier + 1
    }

    /// Credits a track to the mover that the most of its points lie on, if that is half of them.
    pub fn credit(&mut self, track: &Track) {
        let points_on =
            |truth: &MoverTruth| track.points.iter().filter(|point| truth.holds(point, self.radius)).count();
        let counted = self.waiting.values_mut().map(|truth| (points_on(truth), truth));
        if let Some((points, truth)) = counted.max_by_key(|&(points, _)| points) {
            truth.recovered |= 2 * points >= track.points.len();
        }
    }

    /// The count so far.
    pub fn recovery(&self) -> InjectionRecovery {
        self.with(self.waiting.values())
    }

    fn with<'a>(&self, truths: impl Iterator<Item = &'a MoverTruth>) -> InjectionRecovery {
        let fair = truths.filter(|truth| truth.places.len() >= FAIR_FRAMES.min(self.longest));
        fair.fold(self.settled, |sum, truth| {
            sum + InjectionRecovery { injected: 1, recovered: truth.recovered.into() }
        })
    }
}

impl MoverTruth {
    fn holds(&self, &TrackPoint { frame, detection, .. }: &TrackPoint, radius: f32) -> bool {
        let found = self.places.binary_search_by_key(&frame, |&(frame, _)| frame);
        found
            .map(|index| self.places[index].1)
            .is_ok_and(|[x, y]| (x - detection.x).hypot(y - detection.y) < radius)
    }
}
