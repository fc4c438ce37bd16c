//! Reads the results in an output folder back, without a frame and without a lock.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::folder::RUN_FILE;
use super::run_json::RunJson;
use crate::core::detection::{Detection, PointExposure, SkyPosition, Track, TrackMethod, TrackPoint};
use crate::core::identity::{KnownObject, TrackIdentity};
use crate::core::photometry::{Band, Magnitude};
use crate::sinks::StoredTable;
use crate::sinks::columns::{CsvRow, FieldRow, FrameRow, PointRow, TrackRow};

/// What a run, a daemon's night or a sequence of a batch has found.
pub struct StoredResult {
    pub folder: PathBuf,
    pub run: RunJson,
    /// In order of their numbers.
    pub tracks: Vec<StoredTrack>,
}

/// A row of `tracks.csv`, with its rows of `points.csv` in order of frame.
pub struct StoredTrack {
    pub row: TrackRow,
    pub points: Vec<PointRow>,
}

impl StoredResult {
    /// The track with this number.
    pub fn track(&self, number: u64) -> Option<&StoredTrack> {
        self.tracks.get(self.tracks.binary_search_by_key(&number, |stored| stored.row.track).ok()?)
    }

    /// Rows that the user has deleted stay out, and so does a track that is still being written.
    pub fn read(folder: &Path) -> Result<Self> {
        let name = folder.display();
        let run = RunJson::read(folder)
            .with_context(|| format!("{name} holds no results: it has no {RUN_FILE} that can be read"))?;
        ensure!(
            folder.join(TrackRow::TABLE).exists(),
            "{name} has no {}, which only a pipeline with `track` writes",
            TrackRow::TABLE
        );
        let (mut result, mut tracks) =
            (Self { folder: folder.to_owned(), run, tracks: Vec::new() }, BTreeMap::new());
        for row in result.rows::<TrackRow>()? {
            let row = row?;
            let number = row.track;
            let earlier = tracks.insert(number, StoredTrack { row, points: Vec::new() });
            ensure!(earlier.is_none(), "{name}/{} has track {number} twice", TrackRow::TABLE);
        }
        for point in result.rows::<PointRow>()? {
            let point = point?;
            if let Some(track) = tracks.get_mut(&point.track) {
                track.points.push(point);
            }
        }
        tracks.retain(|_, track| result.run.has_ended() || track.points.len() >= track.row.points);
        result.tracks = tracks.into_values().collect();
        result.tracks.iter_mut().for_each(|track| track.points.sort_by_key(|point| point.frame));
        Ok(result)
    }

    /// One at a time, since a night of video has a million.
    pub fn frames(&self) -> Result<impl Iterator<Item = Result<FrameRow>> + use<>> {
        self.rows()
    }

    /// The latitude, longitude and height that it was run with, also where the frames' headers gave them.
    pub fn site(&self) -> Result<Option<[f64; 3]>> {
        if !self.folder.join(FieldRow::TABLE).exists() {
            return Ok(None);
        }
        self.rows::<FieldRow>()?.find_map(|row| row.map(|row| row.to_span()?.site).transpose()).transpose()
    }

    fn rows<R: CsvRow>(&self) -> Result<impl Iterator<Item = Result<R>> + use<R>> {
        let path = self.folder.join(R::TABLE);
        if self.run.has_ended() {
            return Ok(StoredTable::open(&path)?.rows());
        }
        let length = whole_lines(&path).with_context(|| format!("can't read {}", path.display()))?;
        Ok(StoredTable::open_start(&path, length)?.rows())
    }
}

impl StoredTrack {
    /// The track that its rows were written from, as far as they tell.
    pub fn to_track(&self) -> Track {
        let row = self.row.clone();
        let (kind, band) = (row.kind.unwrap_or_default(), Band::named(&row.band.unwrap_or_default()));
        let method =
            [TrackMethod::Streak, TrackMethod::Stack].into_iter().find(|one| one.as_str() == row.method);
        let object =
            row.object.map(|id| KnownObject { kind, id, name: row.object_name, cospar_id: row.cospar_id });
        Track {
            id: row.track,
            points: self.points.iter().map(|point| to_point(point, band)).collect(),
            velocity: [row.vx, row.vy].map(|speed| speed.unwrap_or(f64::NAN)),
            snr: row.snr.unwrap_or(f64::NAN),
            method: method.unwrap_or(TrackMethod::Link),
            cutouts: Vec::new(),
            identity: TrackIdentity {
                kind,
                object,
                offset: row.offset,
                delay: row.delay,
                candidates: row.candidates,
            },
        }
    }
}

fn to_point(row: &PointRow, band: Band) -> TrackPoint {
    let [flux, snr, error] = [row.flux, row.snr, row.mag_error].map(|value| value.unwrap_or(f32::NAN));
    let sky = || {
        Some(SkyPosition {
            ra: row.ra.filter(|ra| (0.0..=360.0).contains(ra))?,
            dec: row.dec.filter(|dec| dec.abs() <= 90.0)?,
            errors: [row.ra_error?, row.dec_error?],
            horizontal: row.azimuth.zip(row.elevation).map(Into::into),
            magnitude: row.mag.filter(|value| value.is_finite()).map(|value| Magnitude {
                value,
                error,
                band,
            }),
        })
    };
    TrackPoint {
        frame: row.frame,
        time: row.time,
        detection: Detection { x: row.x as f32, y: row.y as f32, flux, snr, ..Detection::default() },
        sky: sky(),
        exposure: PointExposure { seconds: row.exposure, stacked: row.stacked },
        errors: None,
    }
}

/// The length of a file without a last line that is unfinished.
fn whole_lines(path: &Path) -> io::Result<u64> {
    let (mut file, mut line, mut length) = (BufReader::new(File::open(path)?), Vec::new(), 0);
    while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        length += line.len() as u64;
        line.clear();
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const RELEASED: &str = "testdata/released-v1/daemon";

    fn lengths(folder: &Path) -> Vec<(u64, usize)> {
        let result = StoredResult::read(folder).unwrap();
        assert!(result.tracks.iter().all(|track| track.points.is_sorted_by_key(|point| point.frame)));
        result.tracks.iter().map(|track| (track.row.track, track.points.len())).collect()
    }

    /// A copy of the released results, with each file's text changed.
    fn edited(edit: impl Fn(&str, String) -> String) -> tempfile::TempDir {
        let copy = tempfile::tempdir().unwrap();
        for name in [RUN_FILE, TrackRow::TABLE, PointRow::TABLE] {
            let text = fs::read_to_string(Path::new(RELEASED).join(name)).unwrap();
            fs::write(copy.path().join(name), edit(name, text)).unwrap();
        }
        copy
    }

    #[test]
    fn released_results_are_read_whole_and_in_any_order() {
        let whole = lengths(RELEASED.as_ref());
        assert_eq!((whole.len(), &whole[..3]), (4, &[(1, 10), (2, 10), (3, 9)][..]));
        let frames = StoredResult::read(RELEASED.as_ref()).unwrap().frames().unwrap();
        assert_eq!(frames.map(|frame| frame.unwrap().frame).sum::<u64>(), 45);
        let reversed = edited(|name, text| {
            let mut lines = Vec::from_iter(text.lines());
            if name != RUN_FILE {
                lines[1..].reverse();
            }
            lines.join("\r\n")
        });
        assert_eq!(lengths(reversed.path()), whole);
    }

    #[test]
    fn a_track_that_is_being_written_is_left_out() {
        let running = edited(|name, text| match name {
            PointRow::TABLE => text[..text.len() - 9].to_owned(),
            _ => text.replace("interrupted", "running"),
        });
        assert_eq!(lengths(running.path()), [(1, 10), (2, 10), (3, 9)]);
    }
}
