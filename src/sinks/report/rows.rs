//! The tables, read back. Columns are found by name, so those of any release will do.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::document::ReportRenderJob;

pub trait CsvRow: DeserializeOwned {
    const TABLE: &'static str;
}

#[derive(Deserialize)]
pub struct FrameRow {
    pub frame: u64,
    pub sequence: u32,
    pub time: Option<Timestamp>,
    pub source: String,
    pub status: String,
    pub dx: Option<f64>,
    pub dy: Option<f64>,
    pub noise: Option<f64>,
    pub sky: Option<f64>,
    pub star_sigma: Option<f64>,
}

impl CsvRow for FrameRow {
    const TABLE: &'static str = "frames.csv";
}

#[derive(Serialize, Deserialize)]
pub struct TrackRow {
    pub track: u64,
    pub first_frame: u64,
    pub last_frame: u64,
    pub points: usize,
    pub vx: Option<f64>,
    pub vy: Option<f64>,
    pub snr: Option<f64>,
    pub method: String,
}

impl CsvRow for TrackRow {
    const TABLE: &'static str = "tracks.csv";
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PointRow {
    #[serde(skip_serializing)]
    pub track: u64,
    pub frame: u64,
    pub time: Option<Timestamp>,
    pub x: f64,
    pub y: f64,
    #[serde(skip_serializing)]
    pub flux: Option<f32>,
    #[serde(skip_serializing)]
    pub snr: Option<f32>,
    pub ra: Option<f64>,
    pub dec: Option<f64>,
    pub ra_error: Option<f32>,
    pub dec_error: Option<f32>,
}

impl CsvRow for PointRow {
    const TABLE: &'static str = "points.csv";
}

/// Visits a table's rows as far as the edition goes. One that an editor has spoilt is passed over.
pub fn read<T: CsvRow>(edition: &ReportRenderJob, mut visit: impl FnMut(T)) -> Result<()> {
    let Some(&length) = edition.tables.get(T::TABLE) else { return Ok(()) };
    let path = edition.folder.path_of(T::TABLE);
    let failure = || format!("can't read {}", path.display());
    let file = File::open(&path).with_context(failure)?.take(length);
    for row in csv::ReaderBuilder::new().flexible(true).from_reader(file).into_deserialize() {
        match row {
            Ok(row) => visit(row),
            Err(error) if error.is_io_error() => return Err(error).with_context(failure),
            Err(_) => {}
        }
    }
    Ok(())
}

/// The few of many that rank highest, in bounded memory. Of equals, the earlier wins.
pub struct TopRanked<T> {
    most: usize,
    rank: fn(&T) -> f64,
    items: Vec<T>,
    offered: u64,
}

impl<T> TopRanked<T> {
    pub fn new(most: usize, rank: fn(&T) -> f64) -> Self {
        Self { most, rank, items: Vec::new(), offered: 0 }
    }

    pub fn offer(&mut self, item: T) {
        self.items.push(item);
        self.offered += 1;
        if self.items.len() > 2 * self.most {
            self.thin_out();
        }
    }

    /// Those that are kept, the highest first, and how many were offered.
    pub fn finish(mut self) -> (Vec<T>, u64) {
        self.thin_out();
        (self.items, self.offered)
    }

    fn thin_out(&mut self) {
        let rank = self.rank;
        self.items.sort_by(|one, other| rank(other).total_cmp(&rank(one)));
        self.items.truncate(self.most);
    }
}
