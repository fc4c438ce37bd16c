//! What the caller gets back: the rows of the output tables, unrounded.

use std::time::SystemTime;

use crate::core::frame;
use crate::engine;

/// One result of a [`Search`](crate::Search).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A frame is done. There is one of these for each, in order.
    Frame(FrameResult),
    /// A track has closed, some time after its last frame.
    Track(Track),
}

/// What was measured on one frame: its row of `frames.csv`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FrameResult {
    /// Its number, from 0.
    pub frame: u64,
    /// Its sequence, from 0. A slew, a jump in time or a change of size starts the next.
    pub sequence: u32,
    /// Mid-exposure, if it is known.
    pub time: Option<SystemTime>,
    /// What became of it. Only frames that are [`FrameStatus::Ok`] were searched.
    pub status: Status,
    /// How far the stars at its centre have moved since the sequence began, in columns and rows.
    pub shift: Option<[f64; 2]>,
    /// Noise per pixel on the sky, in the input's units.
    pub noise: Option<f32>,
    /// Every peak that `detect` found. On large frames most are noise.
    pub detections: Vec<Detection>,
    /// The last stage's image, if [asked for](crate::Pipeline::images) and the frame has one.
    pub image: Option<Image>,
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Every stage processed it.
    Ok,
    /// Its sequence has too few frames to whiten.
    Short,
    /// The field can't be seen in it.
    Blind,
    /// It could not be used, as when its size is not that of the frames around it.
    Unreadable,
}

/// A processed frame, as the `frames` sink would write it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Image {
    /// Columns.
    pub width: usize,
    /// Rows.
    pub height: usize,
    /// Row after row. A blank pixel is NaN.
    pub pixels: Vec<f32>,
}

/// A point or a streak in one frame.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Detection {
    /// Column in the input frame, from 0, with pixel centres at integers.
    pub x: f32,
    /// Row, likewise.
    pub y: f32,
    /// Total light, in the input's units.
    pub flux: f32,
    /// Significance in sigma.
    pub snr: f32,
    /// Column and row of each end, if it is a streak.
    pub ends: Option<[[f32; 2]; 2]>,
}

/// One moving object: its row of `tracks.csv`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Track {
    /// From 1, in the order that tracks close.
    pub id: u64,
    /// In order of frame; never empty.
    pub points: Vec<Point>,
    /// Against the stars, in columns and rows per frame at the median cadence. A lone streak has none.
    pub velocity: Option<[f64; 2]>,
    /// Significance of all points together, in sigma.
    pub snr: f64,
    /// How it was found.
    pub method: Method,
}

/// How a track was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// By linking detections from frame to frame.
    Link,
    /// As a streak in a single frame, whose ends are the track's two points.
    Streak,
    /// By adding up frames along its motion.
    Stack,
}

/// One position of a track: its row of `points.csv`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Point {
    /// The frame's number.
    pub frame: u64,
    /// Mid-exposure, if it is known.
    pub time: Option<SystemTime>,
    /// What was seen there.
    pub detection: Detection,
    /// Right ascension and declination in degrees (ICRS), if there is a [WCS](crate::Frame::wcs).
    pub ra_dec: Option<[f64; 2]>,
    /// Their standard errors toward the east and the north, in arcseconds.
    pub ra_dec_errors: Option<[f32; 2]>,
}

// These are not `From`, which would be public.
impl Event {
    pub(super) fn of(event: engine::EngineEvent) -> Option<Self> {
        match event {
            engine::EngineEvent::Frame(record) => Some(Self::Frame(frame_result(&record))),
            engine::EngineEvent::Track(found) => Some(Self::Track(track(&found))),
            engine::EngineEvent::Idle | engine::EngineEvent::Snapshot(_) => None,
        }
    }
}

fn frame_result(record: &frame::FrameRecord) -> FrameResult {
    FrameResult {
        frame: record.origin.index,
        sequence: record.sequence,
        time: record.origin.time.and_then(|time| time.try_into().ok()),
        status: match record.status {
            frame::FrameStatus::Ok => Status::Ok,
            frame::FrameStatus::Short => Status::Short,
            frame::FrameStatus::Blind => Status::Blind,
            frame::FrameStatus::Unreadable | frame::FrameStatus::Dropped => Status::Unreadable,
        },
        shift: record.pose.map(|pose| [pose.dx, pose.dy]),
        noise: record.conditions.map(|conditions| conditions.noise),
        detections: record.detections.iter().flatten().map(detection).collect(),
        image: record.image.as_deref().map(image),
    }
}

fn image(image: &frame::FloatImage) -> Image {
    Image { width: image.shape.width, height: image.shape.height, pixels: image.pixels().to_vec() }
}

fn detection(found: &frame::Detection) -> Detection {
    Detection { x: found.x, y: found.y, flux: found.flux, snr: found.snr, ends: found.ends() }
}

fn track(found: &frame::Track) -> Track {
    Track {
        id: found.id,
        points: found.points.iter().map(point).collect(),
        velocity: Some(found.velocity).filter(|velocity| velocity.iter().all(|speed| speed.is_finite())),
        snr: found.snr,
        method: match found.method {
            frame::TrackMethod::Link => Method::Link,
            frame::TrackMethod::Streak => Method::Streak,
            frame::TrackMethod::Stack => Method::Stack,
        },
    }
}

fn point(found: &frame::TrackPoint) -> Point {
    Point {
        frame: found.frame,
        time: found.time.and_then(|time| time.try_into().ok()),
        detection: detection(&found.detection),
        ra_dec: found.sky.map(|sky| [sky.ra, sky.dec]),
        ra_dec_errors: found.sky.map(|sky| sky.errors),
    }
}
