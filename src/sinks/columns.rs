//! The columns of the main tables, each declared once.
//!
//! The CSV files, the library's result structs, the monitor's JSON and the rows that the report reads back
//! all follow from these declarations. A new column is one entry at the end of its table:
//!
//! ```text
//! /// The library's documentation of the field.
//! pub length: f32 => [length: Option<f32>] = detection.length(), Fixed(2);
//! ```
//!
//! - `pub length: f32 =>` makes it a field of the library's struct. Leave that out if the library is not to
//!   have it, and add `as function` after the type if the value needs converting.
//! - In brackets are the column's name and the type that it is read back as. A new column should be an
//!   `Option`, because a resumed table may lack it. An array fills several columns.
//! - Last come the value and its precision. Without one, a float has six significant digits.

use std::time::SystemTime;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::cell::{self, ColumnType, ColumnValue, IntoCells, TableCell};
use crate::core::field::{FieldSpan, MAP_LENGTH};
use crate::core::frame::{self, FloatImage, FrameRecord, FrameStatus, SkyPosition, TrackMethod, TrackPoint};
use crate::core::identity::{KnownObject, ObjectKind, PredictedPass};
use crate::core::photometry::Magnitude;
use crate::core::rejection::{RejectedCandidate, RejectionReason};
use crate::core::sighting::Sighting;
use crate::core::table::NumberFormat::{self, Fixed};

/// A row of one of the main tables, as it is read back.
pub trait CsvRow: DeserializeOwned {
    /// What a row is written from.
    type Source;
    /// The table's file.
    const TABLE: &str;
    /// The leading columns, which say what frame or track the source belongs to. The writer fills them.
    const KEYS: &[&str];
    /// The columns after those.
    const COLUMNS: &[&str];
    /// Of all columns.
    const TYPES: &[ColumnType];

    /// A cell for each of [`Self::COLUMNS`]. On a hot path use `try_for_each`: a `for` loop over them copies
    /// each cell, and a row then takes 40% longer to write.
    fn cells(source: &Self::Source) -> impl IntoIterator<Item = TableCell<'_>>;

    /// The names of all columns.
    fn header() -> Vec<&'static str> {
        [Self::KEYS, Self::COLUMNS].concat()
    }

    /// The cells by the names of their columns.
    fn to_json(source: &Self::Source) -> Map<String, Value> {
        let named = Self::COLUMNS.iter().zip(Self::cells(source));
        named.map(|(&name, cell)| (name.to_owned(), cell.to_json())).collect()
    }
}

/// Declares a table's [`CsvRow`] and the library's struct for it. The module's documentation has the syntax.
macro_rules! table {
    (
        $row:ident in $file:literal, keys [$($(#[$key_serde:meta])* $key:ident: $key_type:ty),*];
        $(#[$attribute:meta])*
        pub struct $public:ident from $source:ident: $source_type:ty {$(
            $($(#[$doc:meta])+ pub $field:ident: $field_type:ty $(as $convert:path)? =>)?
            [$($(#[$serde:meta])* $column:ident: $column_type:ty),*] = $value:expr $(, $format:expr)?;
        )*}
    ) => {
        $(#[$attribute])*
        #[non_exhaustive]
        pub struct $public {
            $($($(#[$doc])+ pub $field: $field_type,)?)*
        }

        impl $public {
            // Not `From`, which would be public.
            pub(crate) fn of($source: &$source_type) -> Self {
                Self { $($($field: $($convert)?($value),)?)* }
            }
        }

        table! {
            $row in $file, keys [$($(#[$key_serde])* $key: $key_type),*];
            from $source: $source_type {$([$($(#[$serde])* $column: $column_type),*] = $value $(, $format)?;)*}
        }
    };
    // A table that the library does not have.
    (
        $row:ident in $file:literal, keys [$($(#[$key_serde:meta])* $key:ident: $key_type:ty),*];
        from $source:ident: $source_type:ty {$(
            [$($(#[$serde:meta])* $column:ident: $column_type:ty),*] = $value:expr $(, $format:expr)?;
        )*}
    ) => {
        #[doc = concat!("A row of `", $file, "`.")]
        #[derive(Clone, Serialize, Deserialize)]
        pub struct $row {
            $($(#[$key_serde])* pub $key: $key_type,)*
            $($($(#[$serde])* pub $column: $column_type,)*)*
        }

        impl CsvRow for $row {
            type Source = $source_type;
            const TABLE: &str = $file;
            const KEYS: &[&str] = &[$(stringify!($key)),*];
            const COLUMNS: &[&str] = &[$($(stringify!($column),)*)*];
            const TYPES: &[ColumnType] =
                &[$(<$key_type as ColumnValue>::TYPE,)* $($(<$column_type as ColumnValue>::TYPE,)*)*];

            #[inline]
            fn cells($source: &$source_type) -> impl IntoIterator<Item = TableCell<'_>> {
                $(let [$($column),*] = IntoCells::into_cells($value, [$($format,)? NumberFormat::Measure][0]);)*
                [$($($column,)*)*]
            }
        }
    };
}

table! {
    FrameRow in "frames.csv", keys [];
    /// What was measured on one frame: its row of `frames.csv`.
    #[derive(Clone, Debug)]
    pub struct FrameResult from record: FrameRecord {
        /// Its number, from 0.
        pub frame: u64 => [frame: u64] = record.origin.index;
        /// Its sequence, from 0. A slew, a jump in time or a change of size starts the next.
        pub sequence: u32 => [sequence: u32] = record.sequence;
        /// Mid-exposure, if it is known.
        pub time: Option<SystemTime> as system_time => [time: Option<Timestamp>] = record.origin.time;
        [source: String] = TableCell::Path(&record.origin.source);
        /// What became of it. Only frames that are [`Status::Ok`] were searched.
        pub status: Status as Status::of => [status: String] = record.status;
        /// How far the stars at its centre have moved since the sequence began, in columns and rows.
        pub shift: Option<[f64; 2]> =>
            [dx: Option<f64>, dy: Option<f64>] = record.pose.map(|pose| [pose.dx, pose.dy]), Fixed(4);
        /// Noise per pixel on the sky, in the input's units.
        pub noise: Option<f32> => [noise: Option<f64>] = record.conditions.map(|seen| seen.noise);
        /// Every peak that `detect` found. On large frames most are noise.
        pub detections: Vec<Detection> as detections =>
            [#[serde(default, deserialize_with = "csv::invalid_option")] detections: Option<u64>] =
            record.detections.as_deref();
        [sky: Option<f64>] = record.conditions.map(|seen| seen.sky);
        [star_sigma: Option<f64>] = record.conditions.and_then(|seen| seen.measured_star_sigma), Fixed(3);
        /// Why it was not searched, or what was put right in it.
        pub reason: Option<String> as owned =>
            [#[serde(default, deserialize_with = "optional_text")] reason: Option<String>] =
            record.origin.reason.as_deref();
        [stars: Option<u32>] = record.conditions.map(|seen| seen.stars);
        [transparency: Option<f64>] = record.conditions.and_then(|seen| seen.transparency), Fixed(3);
        /// The magnitude of one unit of light at its centre, if its stars were matched to a catalogue.
        pub zero_point: Option<f64> => [zero_point: Option<f64>] =
            record.calibration.zero_point.map(|fitted| fitted.central()), Fixed(3);
        /// The magnitude of a point there that has a significance of 5 sigma.
        pub limiting_magnitude: Option<f64> =>
            [limiting_mag: Option<f64>] = record.limiting_magnitude(), Fixed(2);
        /// How far the stars of the built-in solver's solution are from the catalogue's, in arcseconds.
        pub solution_rms: Option<f64> => [solution_rms: Option<f64>] = record.calibration.rms, Fixed(3);
        /// The catalogue's band, such as "G".
        pub band: Option<&'static str> => [band: Option<String>] =
            record.calibration.zero_point.map(|fitted| fitted.band.as_str());
        /// The last stage's image, if [asked for](crate::Pipeline::images) and the frame has one.
        pub image: Option<Image> as Image::of => [] = record.image.as_deref();
    }
}

table! {
    DetectionRow in "detections.csv", keys [frame: u64, time: Option<Timestamp>];
    /// A point or a streak in one frame.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Detection from detection: frame::Detection {
        /// Column in the input frame, from 0, with pixel centres at integers.
        pub x: f32 => [x: f64] = detection.x, Fixed(3);
        /// Row, likewise.
        pub y: f32 => [y: f64] = detection.y, Fixed(3);
        /// Total light, in the input's units.
        pub flux: f32 => [flux: Option<f32>] = detection.flux;
        /// Significance in sigma.
        pub snr: f32 => [snr: Option<f32>] = detection.snr, Fixed(2);
        /// Column and row of each end, if it is a streak.
        pub ends: Option<[[f32; 2]; 2]> =>
            [x1: Option<f64>, y1: Option<f64>, x2: Option<f64>, y2: Option<f64>] = detection.ends(), Fixed(3);
    }
}

table! {
    TrackRow in "tracks.csv", keys [];
    /// One moving object: its row of `tracks.csv`.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Track from found: frame::Track {
        /// From 1, in the order that tracks close.
        pub id: u64 => [track: u64] = found.id;
        [first_frame: u64] = found.points.first().map(|point| point.frame);
        [last_frame: u64] = found.points.last().map(|point| point.frame);
        /// In order of frame; never empty.
        pub points: Vec<Point> as points => [points: usize] = found.points.as_slice();
        /// Against the stars, in columns and rows per frame at the median cadence. A lone streak has none.
        pub velocity: Option<[f64; 2]> as if_finite =>
            [vx: Option<f64>, vy: Option<f64>] = found.velocity, Fixed(4);
        /// Significance of all points together, in sigma.
        pub snr: f64 => [snr: Option<f64>] = found.snr, Fixed(2);
        /// How it was found.
        pub method: Method as Method::of => [method: String] = found.method;
        [start_time: Option<Timestamp>] = found.points.first().and_then(|point| point.time);
        [end_time: Option<Timestamp>] = found.points.last().and_then(|point| point.time);
        /// On the sky: arcseconds per minute, and the direction in degrees from north through east.
        pub rate_and_angle: Option<[f64; 2]> =>
            [rate: Option<f64>, angle: Option<f64>] = found.sky_motion(), Fixed(3);
        /// The median of its points' magnitudes.
        pub magnitude: Option<f32> => [mag: Option<f32>] = found.magnitude().map(|(value, _)| value), Fixed(3);
        /// Their band, such as "G".
        pub band: Option<&'static str> => [band: Option<String>] = found.magnitude().map(|(_, band)| band.as_str());
        /// What it is, by its orbit or else by its motion and its light.
        pub kind: ObjectKind => [kind: Option<ObjectKind>] = found.identity.kind;
        /// The NORAD number, or the minor planet's number or provisional designation, if just one orbit fits it.
        pub object: Option<String> as owned =>
            [#[serde(default, deserialize_with = "optional_text")] object: Option<String>] =
            found.identity.object.as_ref().map(|known| known.id.as_str());
        /// That object's name.
        pub object_name: Option<String> as owned =>
            [#[serde(default, deserialize_with = "optional_text")] object_name: Option<String>] =
            found.identity.object.as_ref().and_then(|known| known.name.as_deref());
        /// Its distance from that orbit's prediction, in arcseconds.
        pub offset: Option<f64> => [offset: Option<f64>] = found.identity.offset, Fixed(2);
        /// The seconds by which a satellite ran behind its orbit.
        pub delay: Option<f64> => [delay: Option<f64>] = found.identity.delay, Fixed(2);
        /// A satellite's international designator, as in "1998-067A".
        pub cospar_id: Option<String> as owned =>
            [#[serde(default, deserialize_with = "optional_text")] cospar_id: Option<String>] =
            found.identity.object.as_ref().and_then(|known| known.cospar_id.as_deref());
        /// The objects that it may be, as in "123 or 456", if orbits fit it but leave doubt.
        pub candidates: Option<String> as owned =>
            [#[serde(default, deserialize_with = "optional_text")] candidates: Option<String>] =
            found.identity.candidates.as_deref();
    }
}

table! {
    KnownRow in "known.csv", keys [];
    /// A known object's way through the field, whether or not it was found: its row of `known.csv`.
    #[derive(Clone, Debug, PartialEq)]
    pub struct KnownPass from pass: PredictedPass {
        /// The sequence whose field it crossed.
        pub sequence: u32 => [sequence: u32] = pass.sequence;
        /// An asteroid or a satellite.
        pub kind: ObjectKind => [kind: ObjectKind] = pass.object.kind;
        /// As a [`Track`]'s.
        pub object: String as str::to_owned =>
            [#[serde(deserialize_with = "free_text")] object: String] = pass.object.id.as_str();
        /// Likewise.
        pub object_name: Option<String> as owned =>
            [#[serde(default, deserialize_with = "optional_text")] object_name: Option<String>] =
            pass.object.name.as_deref();
        /// When it is first and last in the field.
        pub times: [Option<SystemTime>; 2] as system_times =>
            [start_time: Option<Timestamp>, end_time: Option<Timestamp>] = pass.times;
        /// Its right ascension and declination at the first of those, in degrees.
        pub ra_dec: [f64; 2] => [ra: Option<f64>, dec: Option<f64>] = pass.ra_dec, Fixed(5);
        /// An asteroid's predicted V magnitude.
        pub magnitude: Option<f32> => [mag: Option<f32>] = pass.magnitude, Fixed(1);
        /// Whether a satellite is outside the Earth's shadow for any of it.
        pub is_sunlit: Option<bool> => [#[serde(default, deserialize_with = "truth")] sunlit: Option<bool>] = pass.is_sunlit;
        /// Columns and rows along it, among the stars as they stood in the sequence's first usable frame.
        pub path: Vec<[f64; 2]> as positions => [path: String] = TableCell::Numbers(pass.path.as_flattened(), 1);
    }
}

impl KnownRow {
    /// `None` if a cell is damaged.
    pub fn to_pass(&self) -> Option<PredictedPass> {
        let (id, name) = (self.object.clone(), self.object_name.clone());
        Some(PredictedPass {
            sequence: self.sequence,
            object: KnownObject { kind: self.kind, id, name, cospar_id: None },
            times: [self.start_time?, self.end_time?],
            ra_dec: [self.ra?, self.dec?],
            magnitude: self.mag,
            is_sunlit: self.sunlit,
            path: numbers_in(&self.path)?.as_chunks().0.to_vec(),
        })
    }
}

table! {
    FieldRow in "fields.csv", keys [];
    from span: FieldSpan {
        [sequence: u32] = span.sequence;
        [start_time: Timestamp, end_time: Timestamp] = span.times;
        [latitude: Option<f64>, longitude: Option<f64>] = span.site.map(|[north, east, _]| [north, east]), Fixed(6);
        [height: Option<f64>] = span.site.map(|[.., height]| height), Fixed(1);
        [limiting_mag: Option<f64>] = span.limiting_magnitude, Fixed(2);
        [ra: f64, dec: f64] = span.ra_dec, Fixed(7);
        [radius: f64] = span.radius, Fixed(7);
        [map: String] = TableCell::Numbers(&span.map, 4);
    }
}

impl FieldRow {
    /// `None` if its `map` is damaged.
    pub fn to_span(&self) -> Option<FieldSpan> {
        let map = numbers_in(&self.map)?;
        let site =
            self.latitude.zip(self.longitude).map(|(north, east)| [north, east, self.height.unwrap_or(0.0)]);
        let is_whole = map.len() == MAP_LENGTH && self.radius > 0.0 && self.start_time <= self.end_time;
        is_whole.then_some(FieldSpan {
            sequence: self.sequence,
            times: [self.start_time, self.end_time],
            site,
            limiting_magnitude: self.limiting_mag,
            ra_dec: [self.ra, self.dec],
            radius: self.radius,
            map,
        })
    }
}

// The report's page gets a track's first and last points whole, but for the columns that skip serialising.
table! {
    PointRow in "points.csv", keys [#[serde(skip_serializing)] track: u64];
    /// One position of a track: its row of `points.csv`.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Point from point: TrackPoint {
        /// The frame's number.
        pub frame: u64 => [frame: u64] = point.frame;
        /// Mid-exposure, if it is known.
        pub time: Option<SystemTime> as system_time => [time: Option<Timestamp>] = point.time;
        /// What was seen there.
        pub detection: Detection as Detection::of =>
            [x: f64, y: f64, #[serde(skip_serializing)] flux: Option<f32>, #[serde(skip_serializing)] snr: Option<f32>] =
            &point.detection;
        /// Right ascension and declination in degrees (ICRS), if there is a [WCS](crate::Frame::wcs) or the
        /// frame was solved.
        pub ra_dec: Option<[f64; 2]> as ra_dec => [ra: Option<f64>, dec: Option<f64>] = point.sky, Fixed(7);
        /// Their standard errors toward the east and the north, in arcseconds.
        pub ra_dec_errors: Option<[f32; 2]> =>
            [ra_error: Option<f32>, dec_error: Option<f32>] = point.sky.map(|sky| sky.errors), Fixed(3);
        /// Its magnitude, if the frame has a zero point.
        pub magnitude: Option<f32> =>
            [#[serde(skip_serializing)] mag: Option<f32>] = magnitude(point).map(|measured| measured.value), Fixed(3);
        /// The standard error of that.
        pub magnitude_error: Option<f32> =>
            [#[serde(skip_serializing)] mag_error: Option<f32>] = magnitude(point).map(|measured| measured.error), Fixed(3);
        /// Degrees from north through east, and above the horizon without refraction, if the site is set.
        pub azimuth_and_elevation: Option<[f64; 2]> =>
            [azimuth: Option<f64>, elevation: Option<f64>] = point.sky.and_then(|sky| sky.horizontal), Fixed(5);
        /// The seconds of exposure that it is measured on, if the frames state them.
        pub exposure: Option<f64> => [#[serde(skip_serializing)] exposure: Option<f64>] = point.exposure.seconds;
        /// How many frames were summed for it, if more than one.
        pub stacked: Option<u32> => [#[serde(skip_serializing)] stacked: Option<u32>] = point.exposure.stacked;
        /// The standard error of its flux.
        pub flux_error: f32 => [#[serde(skip_serializing)] flux_error: Option<f32>] = point.flux_error();
    }
}

table! {
    RejectionRow in "rejected.csv", keys [];
    /// A strong candidate that was turned down: its row of `rejected.csv`.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Rejection from found: RejectedCandidate {
        /// The frames of its first and last points.
        pub frames: [u64; 2] => [first_frame: u64, last_frame: u64] = found.frames;
        /// How many points it has.
        pub points: u64 => [points: u64] = found.points;
        /// Column and row of the first and of the last.
        pub ends: [[f32; 2]; 2] => [x: f64, y: f64, last_x: f64, last_y: f64] = found.ends, Fixed(2);
        /// As a [`Track`]'s.
        pub velocity: Option<[f64; 2]> as if_finite =>
            [vx: Option<f64>, vy: Option<f64>] = found.velocity, Fixed(4);
        /// Significance of all points together, in sigma.
        pub snr: f64 => [snr: Option<f64>] = found.snr, Fixed(2);
        /// How it was found.
        pub method: Method as Method::of => [method: String] = found.method;
        /// Why it is no track.
        pub reason: RejectionReason => [reason: String] = found.reason;
    }
}

impl From<&PointRow> for Sighting {
    fn from(&PointRow { frame, time, x, y, .. }: &PointRow) -> Self {
        Self { frame, time, x, y }
    }
}

/// A point's detection fills the first columns of [`DetectionRow`], and has their precisions.
impl<'a> IntoCells<'a, 4> for &'a frame::Detection {
    fn into_cells(self, _: NumberFormat) -> [TableCell<'a>; 4] {
        let mut cells = DetectionRow::cells(self).into_iter();
        std::array::from_fn(|_| cells.next().unwrap_or(TableCell::Empty))
    }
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

impl Status {
    fn of(status: FrameStatus) -> Self {
        match status {
            FrameStatus::Ok => Self::Ok,
            FrameStatus::Short => Self::Short,
            FrameStatus::Blind => Self::Blind,
            FrameStatus::Unreadable | FrameStatus::Dropped => Self::Unreadable,
        }
    }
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

impl Method {
    fn of(method: TrackMethod) -> Self {
        match method {
            TrackMethod::Link => Self::Link,
            TrackMethod::Streak => Self::Streak,
            TrackMethod::Stack => Self::Stack,
        }
    }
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

impl Image {
    fn of(image: Option<&FloatImage>) -> Option<Self> {
        image.map(|it| Self { width: it.shape.width, height: it.shape.height, pixels: it.pixels().to_vec() })
    }
}

pub fn system_time(time: Option<Timestamp>) -> Option<SystemTime> {
    time?.try_into().ok()
}

fn system_times(times: [Timestamp; 2]) -> [Option<SystemTime>; 2] {
    times.map(|time| system_time(Some(time)))
}

fn numbers_in(cell: &str) -> Option<Vec<f64>> {
    cell.split_whitespace().map(|number| number.parse().ok()).collect()
}

fn positions(path: TableCell) -> Vec<[f64; 2]> {
    if let TableCell::Numbers(numbers, _) = path { numbers.as_chunks().0.to_vec() } else { Vec::new() }
}

/// Spreadsheets save `true` in capitals.
fn truth<'de, D: Deserializer<'de>>(cell: D) -> Result<Option<bool>, D::Error> {
    Ok(Option::<String>::deserialize(cell)?.map(|word| word.eq_ignore_ascii_case("true")))
}

/// Without the apostrophe that keeps it from being a spreadsheet's formula.
fn free_text<'de, D: Deserializer<'de>>(cell: D) -> Result<String, D::Error> {
    Ok(cell::unescaped(&String::deserialize(cell)?).to_owned())
}

fn optional_text<'de, D: Deserializer<'de>>(cell: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(cell)?.map(|text| cell::unescaped(&text).to_owned()))
}

fn owned(text: Option<&str>) -> Option<String> {
    text.map(str::to_owned)
}

fn detections(found: Option<&[frame::Detection]>) -> Vec<Detection> {
    found.unwrap_or_default().iter().map(Detection::of).collect()
}

fn points(found: &[TrackPoint]) -> Vec<Point> {
    found.iter().map(Point::of).collect()
}

fn if_finite(velocity: [f64; 2]) -> Option<[f64; 2]> {
    velocity.iter().all(|speed| speed.is_finite()).then_some(velocity)
}

fn magnitude(point: &TrackPoint) -> Option<Magnitude> {
    point.sky?.magnitude
}

fn ra_dec(sky: Option<SkyPosition>) -> Option<[f64; 2]> {
    sky.map(|sky| [sky.ra, sky.dec])
}
