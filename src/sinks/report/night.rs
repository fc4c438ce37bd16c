//! What `frames.csv` says of the night: its conditions, its sequences, and the frames that were not searched.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::journal::FieldPicture;
use super::rows::TopRanked;
use crate::core::frame::{FrameStatus, Pose, Shape};
use crate::core::statistics::Mean;
use crate::sinks::columns::FrameRow;

/// About one for each pixel of a plot's width.
const MAX_BINS: usize = 600;
/// The longest are listed.
const MAX_SKIPPED_RANGES: usize = 200;
/// Past this many, only sequences with tracks on the page are listed.
const MAX_SEQUENCES: usize = 1000;
/// Bytes of all pictures. Sequences with no tracks may fill only half of it.
const PICTURE_BYTES: usize = 16 << 20;
/// Once the stars have moved by this share of the frame, the picture no longer shows the tracks' stars.
const MAX_DRIFT: f64 = 0.5;

#[derive(Default, Serialize)]
pub struct NightStats {
    /// All frames of the night.
    extent: Option<FrameRange>,
    statuses: BTreeMap<String, u64>,
    #[serde(rename = "spans")]
    bins: Vec<PlotBin>,
    #[serde(rename = "spells")]
    skipped: Vec<SkippedFrames>,
    #[serde(rename = "spell_count")]
    skipped_count: u64,
    sequences: Vec<SequenceStats>,
    sequence_count: u64,
}

/// Consecutive frames.
#[derive(Clone, Serialize)]
struct FrameRange {
    first_frame: u64,
    last_frame: u64,
    /// The first and the last time that are known.
    start: Option<Timestamp>,
    end: Option<Timestamp>,
    frames: u64,
    /// Those that are not `ok`.
    missed: u64,
}

/// An entry of the plots.
#[derive(Serialize)]
struct PlotBin {
    #[serde(flatten)]
    extent: FrameRange,
    /// Of dx, dy, the sky, the noise and the PSF's sigma.
    means: [Mean; 5],
}

/// Frames that were not searched, all of one status.
#[derive(Serialize)]
struct SkippedFrames {
    #[serde(flatten)]
    extent: FrameRange,
    status: String,
    /// The first one's.
    source: String,
    reason: Option<String>,
}

#[derive(Serialize)]
struct SequenceStats {
    sequence: u32,
    #[serde(flatten)]
    extent: FrameRange,
    /// The first frame's.
    source: String,
    picture: Option<FieldJpeg>,
    /// Whether its tracks are drawn where they were on the sensor, and not among the stars.
    has_drifted: bool,
    #[serde(skip)]
    has_tracks: bool,
    /// The lowest and the highest shift along each axis.
    #[serde(skip)]
    shifts: [[f64; 2]; 2],
}

#[derive(Serialize)]
struct FieldJpeg {
    frame: u64,
    #[serde(flatten)]
    covered: Shape,
    #[serde(with = "serde_bytes")]
    jpeg: Vec<u8>,
    #[serde(skip)]
    pose: Pose,
}

/// Sums up a night, row by row.
pub struct NightStatsBuilder {
    night: NightStats,
    frames_per_bin: u64,
    /// The range of skipped frames that is still growing.
    open_range: Option<SkippedFrames>,
    skipped: TopRanked<SkippedFrames>,
}

impl NightStatsBuilder {
    pub fn new() -> Self {
        let skipped = TopRanked::new(MAX_SKIPPED_RANGES, |range: &SkippedFrames| range.extent.frames as f64);
        Self { night: NightStats::default(), frames_per_bin: 1, open_range: None, skipped }
    }

    /// `has_tracks` says whether a track that is on the page has a point in this frame.
    pub fn add(&mut self, row: FrameRow, has_tracks: bool) {
        let frame = FrameRange {
            first_frame: row.frame,
            last_frame: row.frame,
            start: row.time,
            end: row.time,
            frames: 1,
            missed: (row.status != FrameStatus::Ok.as_str()).into(),
        };
        self.add_to_bins(&row, &frame);
        self.add_to_skipped(&row, &frame);
        self.night.add_to_sequences(&row, &frame, has_tracks);
        match &mut self.night.extent {
            Some(extent) => extent.extend(&frame),
            None => self.night.extent = Some(frame),
        }
        *self.night.statuses.entry(row.status).or_default() += 1;
    }

    pub fn finish(mut self) -> NightStats {
        self.open_range.into_iter().for_each(|range| self.skipped.offer(range));
        let (mut skipped, skipped_count) = self.skipped.finish();
        skipped.sort_by_key(|range| range.extent.first_frame);
        NightStats { skipped, skipped_count, ..self.night }
    }

    fn add_to_bins(&mut self, row: &FrameRow, frame: &FrameRange) {
        let means = [row.dx, row.dy, row.sky, row.noise, row.star_sigma].map(Mean::of);
        let (bin, bins) = (PlotBin { extent: frame.clone(), means }, &mut self.night.bins);
        match bins.last_mut() {
            Some(last) if last.extent.frames < self.frames_per_bin => last.extend(&bin),
            _ => bins.push(bin),
        }
        if bins.len() > MAX_BINS {
            self.frames_per_bin *= 2;
            bins.dedup_by(|later, earlier| {
                (earlier.extent.frames < self.frames_per_bin).then(|| earlier.extend(later)).is_some()
            });
        }
    }

    fn add_to_skipped(&mut self, row: &FrameRow, frame: &FrameRange) {
        self.open_range
            .take_if(|range| range.status != row.status)
            .into_iter()
            .for_each(|over| self.skipped.offer(over));
        match &mut self.open_range {
            Some(range) => range.extent.extend(frame),
            None if frame.missed > 0 => {
                let FrameRow { status, source, reason, .. } = row.clone();
                self.open_range = Some(SkippedFrames { extent: frame.clone(), status, source, reason });
            }
            None => {}
        }
    }
}

impl NightStats {
    fn add_to_sequences(&mut self, row: &FrameRow, frame: &FrameRange, has_tracks: bool) {
        let is_crowded = self.sequences.len() > MAX_SEQUENCES;
        match self.sequences.last_mut() {
            Some(last) if last.sequence == row.sequence => {
                last.extent.extend(frame);
                last.has_tracks |= has_tracks;
                for ([low, high], shift) in last.shifts.iter_mut().zip([row.dx, row.dy]) {
                    (*low, *high) = (low.min(shift.unwrap_or(*low)), high.max(shift.unwrap_or(*high)));
                }
            }
            _ => {
                self.sequences.pop_if(|last| is_crowded && !last.has_tracks);
                self.sequence_count += 1;
                self.sequences.push(SequenceStats {
                    sequence: row.sequence,
                    extent: frame.clone(),
                    source: row.source.clone(),
                    picture: None,
                    has_drifted: false,
                    has_tracks,
                    shifts: [[0.0; 2]; 2],
                });
            }
        }
    }

    /// Gives the sequences their pictures, as far as there is room.
    pub fn add_field_pictures(&mut self, fields: impl Iterator<Item = FieldPicture>) {
        let mut bytes = 0;
        for FieldPicture { sequence, frame, pose, covered, jpeg, .. } in fields {
            let Some(sequence) = self.slot_of(sequence).map(|slot| &mut self.sequences[slot]) else {
                continue;
            };
            let after =
                bytes + jpeg.len() - sequence.picture.as_ref().map_or(0, |picture| picture.jpeg.len());
            if after <= if sequence.has_tracks { PICTURE_BYTES } else { PICTURE_BYTES / 2 } {
                (sequence.picture, bytes) = (Some(FieldJpeg { frame, covered, jpeg, pose }), after);
            }
            let mut axes = sequence.shifts.iter().zip([covered.width, covered.height]);
            sequence.has_drifted = axes.any(|([low, high], length)| high - low > MAX_DRIFT * length as f64);
        }
    }

    /// Where a place among a sequence's stars is drawn; `None` if its tracks are not drawn among them.
    pub fn to_picture(&self, sequence: u32) -> impl Fn([f64; 2]) -> Option<[f64; 2]> {
        let sequence = self.slot_of(sequence).map(|slot| &self.sequences[slot]);
        move |star| {
            let picture = &sequence.filter(|sequence| !sequence.has_drifted)?.picture;
            picture.as_ref().map_or(Some(star), |picture| picture.pose.to_frame(star))
        }
    }

    fn slot_of(&self, sequence: u32) -> Option<usize> {
        self.sequences.binary_search_by_key(&sequence, |listed| listed.sequence).ok()
    }
}

impl FrameRange {
    fn extend(&mut self, later: &Self) {
        (self.last_frame, self.start, self.end) =
            (later.last_frame, self.start.or(later.start), later.end.or(self.end));
        self.frames += later.frames;
        self.missed += later.missed;
    }
}

impl PlotBin {
    fn extend(&mut self, later: &Self) {
        self.extent.extend(&later.extent);
        self.means = std::array::from_fn(|slot| self.means[slot].merged(later.means[slot]));
    }
}
