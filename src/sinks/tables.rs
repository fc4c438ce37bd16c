//! The CSV tables.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Contents;
use super::cell::Cell::{self, Count, Empty, Fixed, Measure, Text};
use super::cell::{file_name, time};
use super::folder::{Folder, cannot_write};
use crate::frame::{Detection, Record, Track};
use crate::table::{Author, Format, Rows};

const FRAMES: &str = "frames.csv";
const DETECTIONS: &str = "detections.csv";
const TRACKS: &str = "tracks.csv";
const POINTS: &str = "points.csv";

const POSITION_DECIMALS: usize = 3;
const MOTION_DECIMALS: usize = 4;
const SNR_DECIMALS: usize = 2;
const BUFFER_BYTES: usize = 1 << 16;

/// The tables whose stages are in the pipeline.
pub struct Tables {
    frames: Table,
    detections: Option<Table>,
    tracks: Option<Table>,
    points: Option<Table>,
    authors: Vec<Author>,
    /// The tables of those, by file.
    authored: BTreeMap<&'static str, Table>,
}

impl Tables {
    /// The files that `create` makes.
    pub fn names(contents: &Contents) -> Vec<&'static str> {
        let all = [
            (FRAMES, true),
            (DETECTIONS, contents.detections),
            (TRACKS, contents.tracks),
            (POINTS, contents.tracks),
        ];
        all.into_iter()
            .filter_map(|(name, wanted)| wanted.then_some(name))
            .chain(authored(contents).into_keys())
            .collect()
    }

    pub fn create(folder: &mut Folder, contents: &Contents) -> Result<Self> {
        let frames = Table::create(
            folder,
            FRAMES,
            "frame,sequence,time,source,status,dx,dy,noise,detections,sky,star_sigma",
        )?;
        let names = Self::names(contents);
        let create = |(name, header): (_, String)| Ok((name, Table::create(folder, name, &header)?));
        let authored = authored(contents).into_iter().map(create).collect::<Result<_>>()?;
        let mut optional =
            |name, header| names.contains(&name).then(|| Table::create(folder, name, header)).transpose();
        Ok(Self {
            frames,
            authors: contents.authors.clone(),
            authored,
            detections: optional(DETECTIONS, "frame,time,x,y,flux,snr,x1,y1,x2,y2")?,
            tracks: optional(TRACKS, "track,first_frame,last_frame,points,vx,vy,snr,method")?,
            points: optional(POINTS, "track,frame,time,x,y,flux,snr,ra,dec")?,
        })
    }

    pub fn frame(&mut self, record: &Record) -> Result<()> {
        let Record { origin, pose, conditions, detections, .. } = record;
        let frame_time = time(origin.time);
        self.frames.row(&[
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
        ])?;
        record.rows.iter().try_for_each(|rows| self.rows(origin.index, rows))?;
        let Some(table) = &mut self.detections else { return Ok(()) };
        for detection in detections.iter().flatten() {
            let [x, y, flux, snr] = cells(detection);
            let [[x1, y1], [x2, y2]] =
                detection.ends().map_or([[Empty; 2]; 2], |ends| ends.map(|end| end.map(position)));
            let row_time = (origin.row_time != 0.0).then(|| time(origin.time_at_row(detection.y.into())));
            let time = Text(row_time.as_ref().unwrap_or(&frame_time));
            table.row(&[Count(origin.index), time, x, y, flux, snr, x1, y1, x2, y2])?;
        }
        Ok(())
    }

    fn rows(&mut self, frame: u64, Rows { stage, cells }: &Rows) -> Result<()> {
        let Some(author) = self.authors.iter().find(|author| author.stage == *stage) else { return Ok(()) };
        let Some(table) = self.authored.get_mut(author.table.file) else { return Ok(()) };
        let mut row = Vec::new();
        cells.chunks(author.table.columns.len()).try_for_each(|numbers| {
            row.clear();
            row.push(Count(frame));
            row.extend(numbers.iter().zip(author.table.columns).map(|(&number, (_, format))| match format {
                Format::Whole => Fixed(number, 0),
                Format::Fixed(decimals) => Fixed(number, *decimals),
                Format::Measure => Measure(number as f32),
            }));
            row.push(Text(&author.label));
            table.row(&row)
        })
    }

    pub fn track(&mut self, track: &Track) -> Result<()> {
        let (Some(tracks), Some(points)) = (&mut self.tracks, &mut self.points) else { return Ok(()) };
        let [vx, vy] = track.velocity;
        tracks.row(&[
            Count(track.id),
            track.points.first().map_or(Empty, |point| Count(point.frame)),
            track.points.last().map_or(Empty, |point| Count(point.frame)),
            Count(track.points.len() as u64),
            Fixed(vx, MOTION_DECIMALS),
            Fixed(vy, MOTION_DECIMALS),
            Fixed(track.snr, SNR_DECIMALS),
            Text(track.method.as_str()),
        ])?;
        for point in &track.points {
            let [x, y, flux, snr] = cells(&point.detection);
            let time = time(point.time);
            points.row(&[Count(track.id), Count(point.frame), Text(&time), x, y, flux, snr, Empty, Empty])?;
        }
        Ok(())
    }

    /// Puts every row on the disk. A full disk may show only now.
    pub fn finish(&mut self) -> Result<()> {
        let optional = [&mut self.detections, &mut self.tracks, &mut self.points];
        optional
            .into_iter()
            .flatten()
            .chain(self.authored.values_mut())
            .chain([&mut self.frames])
            .try_for_each(Table::sync)
    }
}

/// The header of each table that a stage of the pipeline has for itself.
fn authored(contents: &Contents) -> BTreeMap<&'static str, String> {
    let file_and_header = |Author { table, .. }: &Author| {
        let names: Vec<&str> = table.columns.iter().map(|(name, _)| *name).collect();
        (table.file, format!("frame,{},stage", names.join(",")))
    };
    contents.authors.iter().map(file_and_header).collect()
}

fn cells(&Detection { x, y, flux, snr, .. }: &Detection) -> [Cell<'static>; 4] {
    [position(x), position(y), Measure(flux), Fixed(snr.into(), SNR_DECIMALS)]
}

fn position(pixels: f32) -> Cell<'static> {
    Fixed(pixels.into(), POSITION_DECIMALS)
}

struct Table {
    path: PathBuf,
    writer: csv::Writer<File>,
    scratch: Vec<u8>,
}

impl Table {
    fn create(folder: &mut Folder, name: &str, header: &str) -> Result<Self> {
        let path = folder.claim(name)?;
        let file = File::create_new(&path).with_context(|| cannot_write(&path))?;
        let mut table = Self::new(path, file);
        table.row(&header.split(',').map(Text).collect::<Vec<_>>())?;
        Ok(table)
    }

    fn new(path: PathBuf, file: File) -> Self {
        let writer = csv::WriterBuilder::new().buffer_capacity(BUFFER_BYTES).from_writer(file);
        Self { path, writer, scratch: Vec::new() }
    }

    fn row(&mut self, cells: &[Cell]) -> Result<()> {
        let mut write = || {
            for cell in cells {
                self.scratch.clear();
                cell.write(&mut self.scratch)?;
                self.writer.write_field(&self.scratch)?;
            }
            self.writer.write_record(None::<&[u8]>)
        };
        write().with_context(|| cannot_write(&self.path))
    }

    fn sync(&mut self) -> Result<()> {
        self.writer
            .flush()
            .and_then(|()| self.writer.get_ref().sync_all())
            .with_context(|| cannot_write(&self.path))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_reported_with_the_files_name() {
        let always_full = File::options().write(true).open("/dev/full").unwrap();
        let mut table = Table::new(FRAMES.into(), always_full);
        table.row(&[Count(1)]).unwrap();
        let message = format!("{:#}", table.sync().unwrap_err());
        assert!(message.starts_with("can't write frames.csv: No space left"), "{message}");
    }
}
