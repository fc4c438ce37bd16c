//! The tracks that are on the page, with their points and their cutouts.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::journal::{JournalEntry, TrackCutouts};
use super::rows::{self, TopRanked};
use crate::sinks::columns::{PointRow, TrackRow};

/// The points that all light curves share, and the fewest and the most that one gets of them.
const POINT_BUDGET: usize = 160_000;
const POINTS_PER_TRACK: [usize; 2] = [16, 600];

#[derive(Serialize)]
pub struct ReportTrack {
    #[serde(flatten)]
    pub row: TrackRow,
    pub sequence: u32,
    /// From its first point to its last, in pixels among the stars.
    travel: f32,
    /// Its first and last points.
    ends: Option<[PointRow; 2]>,
    /// Evenly spread, with both ends and every point that has a cutout of its own.
    pub samples: Vec<ReportPoint>,
    #[serde(flatten)]
    cutouts: Option<TrackCutouts>,
    #[serde(skip)]
    points_read: usize,
}

/// A point. On the page it is `[frame, seconds, flux, snr, x, y, mag, mag_error]`.
pub struct ReportPoint {
    pub frame: u64,
    /// Since the track's first.
    seconds: Option<f32>,
    /// As measured at first, and in the end over its frame's transparency.
    pub flux: Option<f32>,
    snr: Option<f32>,
    mag: Option<f32>,
    mag_error: Option<f32>,
    /// In its own frame at first, and in the end on its sequence's picture.
    pub place: [f64; 2],
    /// In the coordinates of its sequence's reference stars.
    pub star: [f64; 2],
}

impl Serialize for ReportPoint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let [x, y] = self.place.map(|part| ((10.0 * part).round() / 10.0) as f32);
        (self.frame, self.seconds, self.flux, self.snr, x, y, self.mag, self.mag_error).serialize(serializer)
    }
}

/// The most significant tracks, by number, and how many there are in all.
pub fn read(
    folder: &Path,
    lengths: &BTreeMap<String, u64>,
    max_tracks: u32,
    journal: impl Iterator<Item = JournalEntry>,
) -> Result<(Vec<ReportTrack>, u64)> {
    let mut best = TopRanked::new(max_tracks as usize, |row: &TrackRow| row.snr.unwrap_or(0.0));
    rows::read(folder, lengths, |row| best.offer(row))?;
    let (mut chosen, count) = best.finish();
    chosen.sort_by_key(|row| row.track);
    let mut tracks: Vec<ReportTrack> = chosen.into_iter().map(ReportTrack::new).collect();

    for entry in journal {
        if let JournalEntry::Track(id, cutouts) = entry
            && let Some(track) = find(&mut tracks, id)
        {
            track.cutouts = Some(cutouts);
        }
    }
    let limit = (POINT_BUDGET / tracks.len().max(1)).clamp(POINTS_PER_TRACK[0], POINTS_PER_TRACK[1]);
    rows::read(folder, lengths, |point: PointRow| {
        if let Some(track) = find(&mut tracks, point.track) {
            track.add(point, limit);
        }
    })?;
    // Their points may have been struck out of the table.
    tracks.retain(|track| track.ends.is_some());
    Ok((tracks, count))
}

fn find(tracks: &mut [ReportTrack], id: u64) -> Option<&mut ReportTrack> {
    let slot = tracks.binary_search_by_key(&id, |track| track.row.track).ok()?;
    tracks.get_mut(slot)
}

impl ReportTrack {
    fn new(row: TrackRow) -> Self {
        Self { row, sequence: 0, travel: 0.0, ends: None, samples: Vec::new(), cutouts: None, points_read: 0 }
    }

    /// Takes its next point, and keeps about `limit` of them.
    fn add(&mut self, point: PointRow, limit: usize) {
        let [first, last] = self.ends.get_or_insert_with(|| [point.clone(), point.clone()]);
        last.clone_from(&point);
        let share = |index: usize| index * (limit - 1) / self.row.points.saturating_sub(1).max(1);
        let index = self.points_read;
        self.points_read += 1;
        let mut blinks = self.cutouts.iter().flat_map(|cutouts| &cutouts.blinks);
        if index == 0 || share(index) > share(index - 1) || blinks.any(|(frame, _)| *frame == point.frame) {
            let PointRow { frame, time, x, y, flux, snr, mag, mag_error, .. } = point;
            let seconds = time.zip(first.time).map(|(time, start)| time.duration_since(start).as_secs_f32());
            self.samples.push(ReportPoint {
                frame,
                seconds,
                flux,
                snr,
                mag,
                mag_error,
                place: [x, y],
                star: [x, y],
            });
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
