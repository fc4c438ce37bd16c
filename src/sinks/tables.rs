//! The CSV tables: their columns and their rows.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Contents;
use super::cell::Cell::{self, Count, Empty, Fixed, Measure, Text};
use super::cell::{file_name, time};
use super::folder::Folder;
use super::table::Table;
use crate::frame::{Detection, Record, Track};

/// A table's file and columns.
struct Kind {
    name: &'static str,
    header: &'static str,
}

const FRAMES: Kind = Kind {
    name: "frames.csv",
    header: "frame,sequence,time,source,status,dx,dy,noise,detections,sky,star_sigma",
};
const DETECTIONS: Kind = Kind { name: "detections.csv", header: "frame,time,x,y,flux,snr,x1,y1,x2,y2" };
const TRACKS: Kind =
    Kind { name: "tracks.csv", header: "track,first_frame,last_frame,points,vx,vy,snr,method" };
const POINTS: Kind = Kind { name: "points.csv", header: "track,frame,time,x,y,flux,snr,ra,dec" };

const POSITION_DECIMALS: usize = 3;
const MOTION_DECIMALS: usize = 4;
const SNR_DECIMALS: usize = 2;

/// Every table, and whether these contents have it.
fn kinds(contents: &Contents) -> impl Iterator<Item = (Kind, bool)> {
    [(FRAMES, true), (DETECTIONS, contents.detections), (TRACKS, contents.tracks), (POINTS, contents.tracks)]
        .into_iter()
}

/// The tables whose stages are in the pipeline, and those that an earlier pipeline left.
pub struct Tables(Vec<(&'static str, Table)>);

impl Tables {
    /// The files that these contents have.
    pub fn names(contents: &Contents) -> Vec<&'static str> {
        kinds(contents).filter_map(|(kind, wanted)| wanted.then_some(kind.name)).collect()
    }

    /// Whether a frame has been recorded in the folder.
    pub fn have_rows(folder: &Folder) -> bool {
        folder.path_of(FRAMES.name).metadata().is_ok_and(|file| file.len() > FRAMES.header.len() as u64 + 1)
    }

    /// Opens them at the `lengths` that `flush` once gave.
    pub fn open(folder: &Folder, contents: &Contents, lengths: &BTreeMap<String, u64>) -> Result<Self> {
        let kinds = kinds(contents).filter(|(kind, wanted)| *wanted || lengths.contains_key(kind.name));
        let open = |(Kind { name, header }, _)| {
            Ok((name, Table::open(folder.claim(name)?, header, lengths.get(name).copied().unwrap_or(0))?))
        };
        kinds.map(open).collect::<Result<_>>().map(Self)
    }

    pub fn frame(&mut self, record: &Record) -> Result<()> {
        let Record { origin, pose, conditions, detections, .. } = record;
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
        Ok(())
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
            self.row(
                &POINTS,
                &[Count(track.id), Count(point.frame), Text(&time), x, y, flux, snr, Empty, Empty],
            )?;
        }
        Ok(())
    }

    /// Hands every row to the system, and returns the files' lengths. A full disk may show only now.
    pub fn flush(&mut self) -> Result<BTreeMap<String, u64>> {
        self.0.iter_mut().map(|(name, table)| Ok((name.to_string(), table.flush()?))).collect()
    }

    fn row(&mut self, kind: &Kind, cells: &[Cell]) -> Result<()> {
        self.0.iter_mut().find(|(name, _)| *name == kind.name).map_or(Ok(()), |(_, table)| table.row(cells))
    }
}

fn cells(&Detection { x, y, flux, snr, .. }: &Detection) -> [Cell<'static>; 4] {
    [position(x), position(y), Measure(flux), Fixed(snr.into(), SNR_DECIMALS)]
}

fn position(pixels: f32) -> Cell<'static> {
    Fixed(pixels.into(), POSITION_DECIMALS)
}
