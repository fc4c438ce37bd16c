//! The tracks that are on the page, with their points and their cut-outs.

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::document::ReportRenderJob;
use super::journal::{JournalEntry, TrackCutouts};
use super::rows::{self, PointRow, TopRanked, TrackRow};

/// The points that all light curves share, and the fewest and the most that one gets of them.
const ALL_POINTS: usize = 160_000;
const POINTS: [usize; 2] = [16, 600];

#[derive(Serialize)]
pub struct ReportTrack {
    #[serde(flatten)]
    pub row: TrackRow,
    pub sequence: u32,
    /// From its first point to its last, in pixels among the stars.
    travel: f32,
    /// Its first and last points.
    ends: Option<[PointRow; 2]>,
    /// Evenly spread, with both ends and every point that blinks.
    pub samples: Vec<ReportPoint>,
    #[serde(flatten)]
    likeness: Option<TrackCutouts>,
    #[serde(skip)]
    points_read: usize,
}

/// A point. On the page it is `[frame, seconds, flux, snr, x, y]`.
pub struct ReportPoint {
    pub frame: u64,
    /// Since the track's first.
    seconds: Option<f32>,
    flux: Option<f32>,
    snr: Option<f32>,
    /// In its own frame at first, and in the end on its sequence's picture.
    pub place: [f64; 2],
    pub star: [f64; 2],
}

impl Serialize for ReportPoint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [x, y] = self.place.map(|part| ((10.0 * part).round() / 10.0) as f32);
        (self.frame, self.seconds, self.flux, self.snr, x, y).serialize(serializer)
    }
}

/// The most significant tracks, by number, and how many there are in all.
pub fn read(edition: &ReportRenderJob) -> Result<(Vec<ReportTrack>, u64)> {
    let most = edition.heading.config.max_tracks as usize;
    let mut best = TopRanked::new(most, |row: &TrackRow| row.snr.unwrap_or(0.0));
    rows::read(edition, |row| best.offer(row))?;
    let (mut chosen, count) = best.finish();
    chosen.sort_by_key(|row| row.track);
    let mut sightings: Vec<ReportTrack> = chosen.into_iter().map(ReportTrack::new).collect();

    for entry in edition.entries()? {
        if let JournalEntry::Track(track, likeness) = entry
            && let Some(sighting) = find(&mut sightings, track)
        {
            sighting.likeness = Some(likeness);
        }
    }
    let most = (ALL_POINTS / sightings.len().max(1)).clamp(POINTS[0], POINTS[1]);
    rows::read(edition, |point: PointRow| {
        find(&mut sightings, point.track).into_iter().for_each(|sighting| sighting.add(point, most));
    })?;
    Ok((sightings, count))
}

fn find(sightings: &mut [ReportTrack], track: u64) -> Option<&mut ReportTrack> {
    let slot = sightings.binary_search_by_key(&track, |sighting| sighting.row.track).ok()?;
    sightings.get_mut(slot)
}

impl ReportTrack {
    fn new(row: TrackRow) -> Self {
        Self {
            row,
            sequence: 0,
            travel: 0.0,
            ends: None,
            samples: Vec::new(),
            likeness: None,
            points_read: 0,
        }
    }

    /// Takes its next point, and keeps about `most` of them.
    fn add(&mut self, point: PointRow, most: usize) {
        let [first, last] = self.ends.get_or_insert([point; 2]);
        *last = point;
        let share = |index: usize| index * (most - 1) / self.row.points.saturating_sub(1).max(1);
        let index = self.points_read;
        self.points_read += 1;
        let mut blinks = self.likeness.iter().flat_map(|likeness| &likeness.blinks);
        if index == 0 || share(index) > share(index - 1) || blinks.any(|(frame, _)| *frame == point.frame) {
            let PointRow { frame, time, x, y, flux, snr, .. } = point;
            let seconds = time.zip(first.time).map(|(time, start)| time.duration_since(start).as_secs_f32());
            self.samples.push(ReportPoint { frame, seconds, flux, snr, place: [x, y], star: [x, y] });
        }
    }

    /// Moves its points from among the stars to where they are drawn, unless `to_picture` can't tell.
    pub fn draw(&mut self, to_picture: impl Fn([f64; 2]) -> Option<[f64; 2]>) {
        if let [first, .., last] = &self.samples[..] {
            self.travel = (last.star[0] - first.star[0]).hypot(last.star[1] - first.star[1]) as f32;
        }
        for sample in &mut self.samples {
            sample.place = to_picture(sample.star).unwrap_or(sample.place);
        }
    }
}
