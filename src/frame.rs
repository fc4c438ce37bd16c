//! What flows through a pipeline: frames going in, and records of them coming out.
//!
//! `x` is the column and `y` the row, from 0, with pixel centres at integers. A blank pixel is NaN.

use std::fmt;
use std::ops::Add;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::buffer::{Buffer, zeroed};
use crate::cutout::Cutout;
use crate::layout::Layout;
pub use crate::pose::Pose;
use crate::table::{Findings, Rows};
use crate::wcs::Wcs;

/// The most pixels a frame may have: 2^29, twice 16384x16384. Every pixel index fits an `i32`.
pub const MAX_PIXELS: usize = 1 << 29;

/// A frame's size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Columns.
    pub width: usize,
    /// Rows.
    pub height: usize,
}

impl Shape {
    /// Width times height.
    pub fn pixels(self) -> usize {
        self.width * self.height
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}", self.width, self.height)
    }
}

/// The sample types that a back end converts. Readers turn any other type into `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sample {
    /// Unsigned bytes.
    U8 = 0,
    /// Unsigned 16-bit, in the host's byte order.
    U16 = 1,
    /// Signed 16-bit, as FITS stores it.
    I16BigEndian = 2,
    /// 32-bit float, in the host's byte order.
    F32 = 3,
    /// 32-bit float, as FITS stores it.
    F32BigEndian = 4,
}

impl Sample {
    /// Bytes per sample.
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 | Self::I16BigEndian => 2,
            Self::F32 | Self::F32BigEndian => 4,
        }
    }
}

/// How stored samples become physical values: `zero + scale * sample`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoding {
    /// The stored type.
    pub sample: Sample,
    /// FITS `BSCALE`.
    pub scale: f32,
    /// FITS `BZERO`.
    pub zero: f32,
    /// The stored integer that means "no value". Floats that are not finite are always blank.
    pub blank: Option<i32>,
}

impl Encoding {
    /// Samples that are their own physical values.
    pub fn plain(sample: Sample) -> Self {
        Self { sample, scale: 1.0, zero: 0.0, blank: None }
    }

    /// The step between neighbouring values, or 0 for floats. No noise is taken to be far below it.
    pub fn step(&self) -> f32 {
        if self.sample.bytes() == 4 { 0.0 } else { self.scale.abs() }
    }

    /// The largest physical value that the type can hold; infinite for floats.
    pub fn largest(&self) -> f32 {
        let (low, high) = match self.sample {
            Sample::U8 => (0.0, 255.0),
            Sample::U16 => (0.0, 65535.0),
            Sample::I16BigEndian => (-32768.0, 32767.0),
            Sample::F32 | Sample::F32BigEndian => return f32::INFINITY,
        };
        self.zero + (self.scale * low).max(self.scale * high)
    }

    /// Converts stored `bytes` to physical `values`, sample by sample.
    #[inline(always)]
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
            for (value, stored) in values.iter_mut().zip(bytes.as_chunks::<N>().0) {
                *value = convert(*stored);
            }
        }
        let Self { sample, scale, zero, blank } = *self;
        let blank = blank.unwrap_or(i32::MIN);
        let float = |stored: f32| {
            let value = zero + scale * stored;
            if value.is_finite() { value } else { f32::NAN }
        };
        let integer = |stored: i32| if stored == blank { f32::NAN } else { float(stored as f32) };
        match sample {
            Sample::U8 => each(bytes, values, |[byte]| integer(byte.into())),
            Sample::U16 => each(bytes, values, |pair| integer(u16::from_ne_bytes(pair).into())),
            Sample::I16BigEndian => each(bytes, values, |pair| integer(i16::from_be_bytes(pair).into())),
            Sample::F32 => each(bytes, values, |word| float(f32::from_ne_bytes(word))),
            Sample::F32BigEndian => each(bytes, values, |word| float(f32::from_be_bytes(word))),
        }
    }
}

/// Pixels in the file's own sample type, row after row, ready for upload.
pub struct RawImage {
    /// The size.
    pub shape: Shape,
    /// How to read `bytes`.
    pub encoding: Encoding,
    /// Exactly one sample per pixel.
    pub bytes: Buffer,
}

impl RawImage {
    /// The physical values.
    pub fn values(&self) -> anyhow::Result<Vec<f32>> {
        let mut values = zeroed(self.shape.pixels())?;
        self.encoding.decode(&self.bytes, &mut values);
        Ok(values)
    }
}

/// Pixels as 32-bit floats, row after row.
pub struct Image {
    /// The size.
    pub shape: Shape,
    /// Exactly one float per pixel.
    pub bytes: Buffer,
}

impl Image {
    /// The pixels.
    pub fn pixels(&self) -> &[f32] {
        bytemuck::cast_slice(&self.bytes)
    }
}

/// Where a frame came from and when it was taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// Position in the input, from 0, skipped frames included.
    pub index: u64,
    /// The file, relative to the input.
    pub source: String,
    /// What images made from this frame are called, with no extension. Unique within a run.
    pub name: String,
    /// Mid-exposure of row 0, when it is known.
    pub time: Option<Timestamp>,
    /// Seconds.
    pub exposure: Option<f64>,
    /// Seconds since the first frame of its file, which may be known when `time` is not.
    pub elapsed: Option<f64>,
    /// Seconds by which a rolling shutter exposes each row after the one above it; otherwise 0.
    pub row_time: f64,
    /// The FITS cards that still hold for a processed copy of the frame (time, pointing, WCS).
    #[serde(with = "crate::packed")]
    pub cards: Vec<[u8; 80]>,
    /// Its solution on the sky, in the input's own pixels, or why the one that it has can't be used.
    #[serde(skip)]
    pub wcs: Option<Result<Arc<Wcs>, String>>,
}

impl Origin {
    /// Mid-exposure of the row `y`.
    #[inline]
    pub fn time_at_row(&self, y: f64) -> Option<Timestamp> {
        if self.row_time == 0.0 {
            return self.time;
        }
        self.time?.checked_add(SignedDuration::try_from_secs_f64(y * self.row_time).ok()?).ok()
    }
}

/// One frame as a source delivers it.
pub struct Input {
    /// Where it came from.
    pub origin: Origin,
    /// Its pixels, or why they can't be read.
    pub image: anyhow::Result<RawImage>,
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Every stage processed it.
    Ok,
    /// Its sequence has too few frames to whiten.
    Short,
    /// The field can't be seen in it.
    Blind,
    /// It is truncated, corrupt or of the wrong size.
    Unreadable,
    /// It came too fast or too late to be processed.
    Dropped,
}

impl Status {
    /// The word in `frames.csv`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Short => "short",
            Self::Blind => "blind",
            Self::Unreadable => "unreadable",
            Self::Dropped => "dropped",
        }
    }
}

/// A point or a streak in one whitened frame. Mirrors `Detection` in `kernels/common.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
pub struct Detection {
    /// Column in the input frame.
    pub x: f32,
    /// Row in the input frame.
    pub y: f32,
    /// Total light in input units, for a source with the stars' profile.
    pub flux: f32,
    /// Significance in sigma.
    pub snr: f32,
    /// For a streak, from its middle at `x`, `y` to either end; zero for a point.
    pub reach: [f32; 2],
}

impl Detection {
    /// From end to end, in pixels; 0 for a point.
    pub fn length(&self) -> f32 {
        2.0 * (self.reach[0].powi(2) + self.reach[1].powi(2)).sqrt()
    }

    /// From a point to its nearest part, in pixels.
    #[inline]
    pub fn distance_to(&self, [x, y]: [f32; 2]) -> f32 {
        distance_to_segment([x - self.x, y - self.y].map(f64::from), self.reach.map(f64::from)) as f32
    }

    /// The pixels of a frame that are no further from it than `radius`.
    pub fn pixels_within(&self, radius: f32, shape: Shape) -> impl Iterator<Item = [usize; 2]> {
        let span = move |centre: f32, reach: f32, length: usize| {
            let half = reach.abs() + radius;
            (centre - half).ceil() as usize..((centre + half) as usize + 1).min(length)
        };
        let row = move |y| span(self.x, self.reach[0], shape.width).map(move |x| [x, y]);
        let rectangle = span(self.y, self.reach[1], shape.height).flat_map(row);
        rectangle.filter(move |pixel| self.distance_to(pixel.map(|part| part as f32)) <= radius)
    }

    /// The two ends of a streak. Which came first, one frame can't tell.
    pub fn ends(&self) -> Option<[[f32; 2]; 2]> {
        (self.length() > 0.0)
            .then(|| [-1.0, 1.0].map(|way| [self.x + way * self.reach[0], self.y + way * self.reach[1]]))
    }
}

/// From a point to the nearest one on the segment that runs from `-reach` to `reach`.
#[inline]
pub fn distance_to_segment([x, y]: [f64; 2], [dx, dy]: [f64; 2]) -> f64 {
    let share = ((x * dx + y * dy) / (dx * dx + dy * dy).max(f64::MIN_POSITIVE)).clamp(-1.0, 1.0);
    ((x - share * dx).powi(2) + (y - share * dy).powi(2)).sqrt()
}

/// What the stages measured on a whole frame.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Conditions {
    /// Median sky level, in input units.
    pub sky: f32,
    /// Noise per pixel on the sky, in input units; after `whiten`, that of the whitened frame.
    pub noise: f32,
    /// Gaussian sigma of a star, in pixels.
    pub star_sigma: f32,
}

/// One frame after the pixel stages.
pub struct Record {
    /// Where it came from.
    pub origin: Origin,
    /// Its sequence, from 0. Nothing is linked across sequences.
    pub sequence: u32,
    /// The size of its sequence's frames, and the part that is used; `None` before the first readable one.
    pub layout: Option<Layout>,
    /// The same for `image`, which a stage after the search may have put on another grid.
    pub image_layout: Option<Layout>,
    /// What became of it.
    pub status: Status,
    /// Present when `shift` placed it.
    pub pose: Option<Pose>,
    /// Present when `shift` saw it.
    pub conditions: Option<Conditions>,
    /// Present when `detect` searched it.
    pub detections: Option<Vec<Detection>>,
    /// The last image stage's output, when a sink asked for it and there is one.
    pub image: Option<Arc<Image>>,
    /// The frame as it came, when it was picked for a preview or for the report.
    pub raw: Option<Arc<RawImage>>,
    /// One for each detection, when the engine takes them.
    pub cutouts: Option<Vec<Cutout>>,
    /// From the stages that have tables, until their scribes have read them.
    pub findings: Vec<Findings>,
    /// What the scribes made of those.
    pub rows: Vec<Rows>,
}

/// A detection that belongs to a track.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// The frame's index.
    pub frame: u64,
    /// Mid-exposure of the detection's row.
    pub time: Option<Timestamp>,
    /// What was seen there.
    pub detection: Detection,
    /// Where that is on the sky, if the frame has a solution. The engine fills it in as it reports the track.
    #[serde(default)]
    pub sky: Option<SkyPosition>,
}

/// A measured direction in the ICRS.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SkyPosition {
    /// Right ascension in degrees, from 0 up to 360.
    pub ra: f64,
    /// Declination in degrees.
    pub dec: f64,
    /// The standard errors toward the east and toward the north, in arcseconds on the sky.
    pub errors: [f32; 2],
}

impl SkyPosition {
    /// Right ascension and declination to 7 decimals, which give neither 360 nor -0.
    pub fn rounded(&self) -> [f64; 2] {
        let [ra, dec] = [self.ra, self.dec].map(|angle| (angle * 1e7).round() / 1e7 + 0.0);
        [ra % 360.0, dec]
    }
}

/// One moving object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Track {
    /// From 1, in the order that tracks close. The engine numbers them.
    pub id: u64,
    /// At most one per frame, in frame order; never empty. Of a lone streak, its two ends in the one frame.
    pub points: Vec<Point>,
    /// Against the stars, in pixels per frame at the median cadence. NaN for a lone streak.
    pub velocity: [f64; 2],
    /// Significance of all points together, in sigma.
    pub snr: f64,
    /// How it was found.
    pub method: Method,
    /// One for each point, or none if the engine takes none.
    #[serde(with = "crate::packed")]
    pub cutouts: Vec<Cutout>,
}

/// How a track was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// By linking detections from frame to frame.
    Link,
    /// As a streak in a single frame.
    Streak,
    /// By summing frames along its path.
    Stack,
}

impl Method {
    /// The word in `tracks.csv`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Link => "link",
            Self::Streak => "streak",
            Self::Stack => "stack",
        }
    }
}

/// How many simulated movers a search was given, and how many it found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    /// Those that were in view for long enough to count.
    pub injected: u64,
    /// Those of them that have a track.
    pub recovered: u64,
}

impl Add for Recovery {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { injected: self.injected + other.injected, recovered: self.recovered + other.recovered }
    }
}
