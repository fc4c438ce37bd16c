//! The CSV tables: their columns and their rows. The files to submit grow in step with them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::OutputSpec;
use super::cell::TableCell::{self, Count, Empty, Fixed, Measure, Text};
use super::cell::{file_name, time};
use super::submission::Submissions;
use super::table::CsvFile;
use crate::core::frame::{Detection, FrameRecord, Track};
use crate::core::table::{self, NumberFormat, StageRows, TableSource};
use crate::stages;
use crate::store::folder::OutputFolder;

/// A table's file and columns.
struct TableSchema {
    name: &'static str,
    header: &'static str,
}

const FRAMES: TableSchema = TableSchema {
    name: "frames.csv",
    header: "frame,sequence,time,source,status,dx,dy,noise,detections,sky,star_sigma",
};
const DETECTIONS: TableSchema =
    TableSchema { name: "detections.csv", header: "frame,time,x,y,flux,snr,x1,y1,x2,y2" };
const TRACKS: TableSchema =
    TableSchema { name: "tracks.csv", header: "track,first_frame,last_frame,points,vx,vy,snr,method" };
const POINTS: TableSchema =
    TableSchema { name: "points.csv", header: "track,frame,time,x,y,flux,snr,ra,dec,ra_error,dec_error" };

/// The file with a row for each frame.
pub const FRAMES_TABLE: &str = FRAMES.name;
/// The one with a row for each track.
pub const TRACKS_TABLE: &str = TRACKS.name;
/// Its header.
pub const TRACK_COLUMNS: &str = TRACKS.header;

const POSITION_DECIMALS: usize = 3;
const MOTION_DECIMALS: usize = 4;
const SNR_DECIMALS: usize = 2;
const DEGREE_DECIMALS: usize = 7;
const ARCSECOND_DECIMALS: usize = 3;

/// Every table's file and header, and whether these contents have it.
fn kinds(contents: &OutputSpec) -> impl Iterator<Item = (&'static str, String, bool)> {
    let OutputSpec { detections, tracks, ref authors, .. } = *contents;
    let general = [(FRAMES, true), (DETECTIONS, detections), (TRACKS, tracks), (POINTS, tracks)];
    let authored = stages::TABLES.iter().map(|&table::StageTable { file, columns }| {
        let names: Vec<&str> = columns.iter().map(|(name, _)| *name).collect();
        (
            file,
            format!("frame,{},stage", names.join(",")),
            authors.iter().any(|author| author.table.file == file),
        )
    });
    general.into_iter().map(|(kind, wanted)| (kind.name, kind.header.to_owned(), wanted)).chain(authored)
}

/// The tables whose stages are in the pipeline, and those that an earlier pipeline left.
pub struct ResultTables {
    files: BTreeMap<&'static str, CsvFile>,
    authors: Vec<TableSource>,
    submissions: Submissions,
}

impl ResultTables {
    /// The files that these contents have.
    pub fn names(contents: &OutputSpec) -> Vec<&'static str> {
        kinds(contents)
            .filter_map(|(name, _, wanted)| wanted.then_some(name))
            .chain(Submissions::names(contents))
            .collect()
    }

    /// Whether a frame has been recorded in the folder.
    pub fn have_rows(folder: &OutputFolder) -> bool {
        folder.path_of(FRAMES.name).metadata().is_ok_and(|file| file.len() > FRAMES.header.len() as u64 + 1)
    }

    /// Opens them at the `lengths` that `flush` once gave.
    pub fn open(
        folder: &OutputFolder,
        contents: &OutputSpec,
        lengths: &BTreeMap<String, u64>,
    ) -> Result<Self> {
        let kinds = kinds(contents).filter(|(name, _, wanted)| *wanted || lengths.contains_key(*name));
        let open = |(name, header, _): (_, String, _)| {
            Ok((name, CsvFile::open(folder.claim(name)?, &header, lengths.get(name).copied().unwrap_or(0))?))
        };
        Ok(Self {
            files: kinds.map(open).collect::<Result<_>>()?,
            authors: contents.authors.clone(),
            submissions: Submissions::open(folder, contents, lengths)?,
        })
    }

    pub fn frame(&mut self, record: &FrameRecord) -> Result<()> {
        let FrameRecord { origin, pose, conditions, detections, .. } = record;
        let frame_time = time(origin.time);
        self.row(
            &FRAMES,
            &[
                Count(origin.index),
                Count(record.sequence.into()),
                Text(&frame_time),
                Text(&file_name(&origin.source)),
                Text(record.status.as_str()),
                pose.map_or(Empty, |pose| Fixed(pose.dx, MOTION_DECIMALS)),
                pose.map_or(Empty, |pose| Fixed(pose.dy, MOTION_DECIMALS)),
                conditions.map_or(Empty, |conditions| Measure(conditions.noise)),
                detections.as_ref().map_or(Empty, |detections| Count(detections.len() as u64)),
                conditions.map_or(Empty, |conditions| Measure(conditions.sky)),
                conditions.map_or(Empty, |conditions| Fixed(conditions.star_sigma.into(), POSITION_DECIMALS)),
            ],
        )?;
        for detection in detections.iter().flatten() {
            let [x, y, flux, snr] = cells(detection);
            let [[x1, y1], [x2, y2]] =
                detection.ends().map_or([[Empty; 2]; 2], |ends| ends.map(|end| end.map(position)));
            let row_time = (origin.row_time != 0.0).then(|| time(origin.time_at_row(detection.y.into())));
            let time = Text(row_time.as_ref().unwrap_or(&frame_time));
            self.row(&DETECTIONS, &[Count(origin.index), time, x, y, flux, snr, x1, y1, x2, y2])?;
        }
        record.rows.iter().try_for_each(|rows| self.authored(origin.index, rows))
    }

    fn authored(&mut self, frame: u64, StageRows { stage, cells }: &StageRows) -> Result<()> {
        let Some(author) = self.authors.iter().find(|author| author.stage == *stage) else { return Ok(()) };
        let Some(table) = self.files.get_mut(author.table.file) else { return Ok(()) };
        let mut row = Vec::new();
        cells.chunks(author.table.columns.len()).try_for_each(|numbers| {
            row.clear();
            row.push(Count(frame));
            row.extend(numbers.iter().zip(author.table.columns).map(|(&number, (_, format))| match format {
                NumberFormat::Whole => Fixed(number, 0),
                NumberFormat::Fixed(decimals) => Fixed(number, *decimals),
                NumberFormat::Measure => Measure(number as f32),
            }));
            row.push(Text(&author.label));
            table.row(&row)
        })
    }

    pub fn track(&mut self, track: &Track) -> Result<()> {
        let [vx, vy] = track.velocity;
        self.row(
            &TRACKS,
            &[
                Count(track.id),
                track.points.first().map_or(Empty, |point| Count(point.frame)),
                track.points.last().map_or(Empty, |point| Count(point.frame)),
                Count(track.points.len() as u64),
                Fixed(vx, MOTION_DECIMALS),
                Fixed(vy, MOTION_DECIMALS),
                Fixed(track.snr, SNR_DECIMALS),
                Text(track.method.as_str()),
            ],
        )?;
        for point in &track.points {
            let [x, y, flux, snr] = cells(&point.detection);
            let time = time(point.time);
            let [ra, dec] =
                point.sky.map_or([Empty; 2], |sky| sky.rounded().map(|angle| Fixed(angle, DEGREE_DECIMALS)));
            let [east, north] = point
                .sky
                .map_or([Empty; 2], |sky| sky.errors.map(|error| Fixed(error.into(), ARCSECOND_DECIMALS)));
            self.row(
                &POINTS,
                &[Count(track.id), Count(point.frame), Text(&time), x, y, flux, snr, ra, dec, east, north],
            )?;
        }
        self.submissions.track(track)
    }

    /// Hands every row to the system, and returns the files' lengths. A full disk may show only now.
    pub fn flush(&mut self) -> Result<BTreeMap<String, u64>> {
        self.files
            .iter_mut()
            .map(|(name, table)| Ok((name.to_string(), table.flush()?)))
            .chain(self.submissions.flush())
            .collect()
    }

    fn row(&mut self, kind: &TableSchema, cells: &[TableCell]) -> Result<()> {
        self.files.get_mut(kind.name).map_or(Ok(()), |table| table.row(cells))
    }
}

fn cells(&Detection { x, y, flux, snr, .. }: &Detection) -> [TableCell<'static>; 4] {
    [position(x), position(y), Measure(flux), Fixed(snr.into(), SNR_DECIMALS)]
}

fn position(pixels: f32) -> TableCell<'static> {
    Fixed(pixels.into(), POSITION_DECIMALS)
}
