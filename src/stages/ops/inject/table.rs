//! Builds `injected.csv`, with a row for each mover in view, and counts the movers that a track recovers.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

use super::mover::MoverPosition;
use crate::core::frame::{InjectionRecovery, Track, TrackPoint};
use crate::core::table::NumberFormat::{Fixed, Measure, Whole};
use crate::stages::op::prelude::*;

/// A point this close to a mover matches it, in the working image's pixels.
const MATCH_RADIUS: f32 = 3.0;
/// A mover that is in view for fewer frames, because of an edge or the input's end, is not counted.
const MIN_FRAMES_IN_VIEW: usize = 12;
/// How many frames a track may still take to close after its mover was last in view.
const TRACK_WAIT_FRAMES: u64 = 500;
/// The most positions that are kept of a mover. Only a clock that has stopped lets it live longer.
const MAX_POSITIONS: usize = 4096;

/// The true positions of recent movers, and the count of the earlier ones.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct InjectionTable {
    /// The current batch, and how many movers came before it.
    batch: Option<(u32, u64)>,
    /// The movers that may still get a track, by number.
    waiting: BTreeMap<u64, MoverTruth>,
    /// The most frames that any mover was in view for.
    longest: usize,
    /// The match radius in the input's pixels.
    radius: f32,
    /// The count of the movers that no longer wait.
    settled: InjectionRecovery,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct MoverTruth {
    /// Each with its frame, in rising order of those.
    #[serde(rename = "places")]
    positions: Vec<(u64, [f32; 2])>,
    recovered: bool,
}

impl OpTable for InjectionTable {
    const TABLE: StageTable = StageTable {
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

    fn write(&mut self, record: &FrameRecord, output: Option<&StageOutput>, _: u64) -> Result<Vec<f64>> {
        let Some(StageOutput { layout, words, .. }) = output else { return Ok(Vec::new()) };
        let frame = record.origin.index;
        let (movers, bin): (&[MoverPosition], _) = (bytemuck::cast_slice(words), layout.bin as f64);
        let in_view = |MoverPosition { centre: [x, y], .. }: &MoverPosition| {
            (0.0..=layout.shape.width as f32 - 1.0).contains(x)
                && (0.0..=layout.shape.height as f32 - 1.0).contains(y)
        };
        self.radius = MATCH_RADIUS * bin as f32;
        let mut cells = Vec::new();
        for (number, mover) in
            (self.first_number(frame, movers)..).zip(movers).filter(|(_, mover)| in_view(mover))
        {
            let [x, y] = layout.to_input(mover.centre.map(f64::from));
            let [vx, vy] = mover.velocity.map(|pixels| f64::from(pixels) * bin);
            let flux = f64::from(mover.peak) * TAU * (f64::from(mover.sigma) * bin).powi(2);
            cells.extend([number as f64, x, y, vx, vy, flux]);
            let positions = &mut self.waiting.entry(number).or_default().positions;
            if positions.len() < MAX_POSITIONS {
                positions.push((frame, [x as f32, y as f32]));
            }
            self.longest = self.longest.max(positions.len());
        }
        Ok(cells)
    }

    /// Credits each track to the mover that the most of its points lie on, if that is half of them.
    fn credit(&mut self, tracks: &[Track]) {
        for track in tracks {
            let points_on = |truth: &MoverTruth| {
                track.points.iter().filter(|point| truth.matches(point, self.radius)).count()
            };
            let counted = self.waiting.values_mut().map(|truth| (points_on(truth), truth));
            if let Some((points, truth)) = counted.max_by_key(|&(points, _)| points) {
                truth.recovered |= 2 * points >= track.points.len();
            }
        }
    }

    fn recovery(&self) -> Option<InjectionRecovery> {
        Some(self.count_with(self.waiting.values()))
    }
}

impl InjectionTable {
    /// The number of the first of these movers. A new batch also settles those that have expired.
    fn first_number(&mut self, frame: u64, movers: &[MoverPosition]) -> u64 {
        let batch = movers.first().map_or(0, |mover| mover.batch);
        let earlier = match self.batch {
            Some((current, earlier)) if current == batch => return earlier + 1,
            Some((_, earlier)) => earlier + movers.len() as u64,
            None => 0,
        };
        self.batch = Some((batch, earlier));
        let has_expired = |_: &_, truth: &mut MoverTruth| {
            truth.positions.last().is_none_or(|(last, _)| last + TRACK_WAIT_FRAMES < frame)
        };
        let expired: Vec<_> = self.waiting.extract_if(.., has_expired).map(|(_, truth)| truth).collect();
        self.settled = self.count_with(expired.iter());
        earlier + 1
    }

    fn count_with<'a>(&self, truths: impl Iterator<Item = &'a MoverTruth>) -> InjectionRecovery {
        let counted = truths.filter(|truth| truth.positions.len() >= MIN_FRAMES_IN_VIEW.min(self.longest));
        counted.fold(self.settled, |sum, truth| {
            sum + InjectionRecovery { injected: 1, recovered: truth.recovered.into() }
        })
    }
}

impl MoverTruth {
    fn matches(&self, &TrackPoint { frame, detection, .. }: &TrackPoint, radius: f32) -> bool {
        let found = self.positions.binary_search_by_key(&frame, |&(frame, _)| frame);
        found
            .map(|index| self.positions[index].1)
            .is_ok_and(|[x, y]| (x - detection.x).hypot(y - detection.y) < radius)
    }
}
