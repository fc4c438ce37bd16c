//! What the search finds: detections in single frames, and the tracks that join them.

use std::ops::Add;

use bytemuck::{Pod, Zeroable};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::cutout::Cutout;
use super::identity::TrackIdentity;
use super::image::Shape;
use super::photometry::Magnitude;
use super::wcs::{SkyDirection, toward};

/// A point, a streak or an extended object in one difference image.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
pub struct Detection {
    /// Column in the input frame.
    pub x: f32,
    /// Row in the input frame.
    pub y: f32,
    /// Total light in input units. Without a `size`, it is that of a source with the shape of the PSF.
    pub flux: f32,
    /// Signal-to-noise ratio.
    pub snr: f32,
    /// For a streak, the vector in pixels from its middle at `x`, `y` to either end; zero for a point.
    pub reach: [f32; 2],
    /// For an object that is wider than a star, its Gaussian sigma in pixels, across any `reach`; else zero.
    #[serde(default)]
    pub size: f32,
}

impl Detection {
    /// The length from end to end, in pixels; 0 for a point.
    pub fn length(&self) -> f32 {
        2.0 * (self.reach[0].powi(2) + self.reach[1].powi(2)).sqrt()
    }

    /// The distance from a point to the nearest part of the detection, in pixels.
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

    /// The two ends of a streak. One frame can't tell which came first.
    pub fn ends(&self) -> Option<[[f32; 2]; 2]> {
        (self.length() > 0.0)
            .then(|| [-1.0, 1.0].map(|sign| [self.x + sign * self.reach[0], self.y + sign * self.reach[1]]))
    }
}

/// The distance from a point to the segment that runs from `-reach` to `reach`.
#[inline]
pub fn distance_to_segment([x, y]: [f64; 2], [dx, dy]: [f64; 2]) -> f64 {
    let share = ((x * dx + y * dy) / (dx * dx + dy * dy).max(f64::MIN_POSITIVE)).clamp(-1.0, 1.0);
    ((x - share * dx).powi(2) + (y - share * dy).powi(2)).sqrt()
}

/// A detection that belongs to a track.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrackPoint {
    /// The frame's index.
    pub frame: u64,
    /// Mid-exposure of the detection's row.
    pub time: Option<Timestamp>,
    /// What was seen there.
    pub detection: Detection,
    /// Where that is on the sky, if the frame has a solution. The engine fills it in as it reports the track.
    pub sky: Option<SkyPosition>,
    /// The light that it is measured on.
    #[serde(default)]
    pub exposure: PointExposure,
    /// Present once it has been measured again on the input's pixels.
    #[serde(default)]
    pub errors: Option<PointErrors>,
}

impl TrackPoint {
    /// The standard error of its flux.
    pub fn flux_error(&self) -> f32 {
        /// By this share a detection's flux may be off: it lacks the wings, and what the template holds of it.
        const DETECTION_ERROR: f32 = 0.2;
        let Detection { flux, snr, .. } = self.detection;
        self.errors.map_or(flux.abs() * DETECTION_ERROR.hypot(snr.recip()), |errors| errors.flux)
    }
}

/// How well a point is measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PointErrors {
    /// The standard error of its flux.
    pub flux: f32,
    /// `xx`, `xy` and `yy` of its position's covariance, in square pixels.
    pub covariance: [f32; 3],
}

impl PointErrors {
    /// The same with a further standard error of so many pixels along either axis.
    pub(crate) fn widened(self, pixels: f32) -> Self {
        let [xx, xy, yy] = self.covariance;
        Self { covariance: [xx + pixels * pixels, xy, yy + pixels * pixels], ..self }
    }
}

/// How long a point was exposed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PointExposure {
    /// Of all its frames together, if they state it.
    pub seconds: Option<f64>,
    /// How many frames were summed, if more than one.
    pub stacked: Option<u32>,
}

/// A measured direction in the ICRS, with what else the stars tell of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SkyPosition {
    /// Right ascension in degrees, from 0 up to 360.
    pub ra: f64,
    /// Declination in degrees.
    pub dec: f64,
    /// The standard errors toward the east and toward the north, in arcseconds on the sky.
    pub errors: [f32; 2],
    /// Azimuth from north through east, and elevation without refraction, in degrees, if the site is known.
    #[serde(default)]
    pub horizontal: Option<[f64; 2]>,
    /// How bright the object is there, if the frame has a zero point.
    #[serde(default)]
    pub magnitude: Option<Magnitude>,
}

impl SkyPosition {
    /// As a unit vector.
    pub(crate) fn direction(&self) -> SkyDirection {
        toward([self.ra, self.dec])
    }

    /// Right ascension and declination to 7 decimals, which give neither 360 nor -0.
    pub fn rounded(&self) -> [f64; 2] {
        let [ra, dec] = [self.ra, self.dec].map(|angle| (angle * 1e7).round() / 1e7 + 0.0);
        [ra % 360.0, dec]
    }
}

/// One moving object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Track {
    /// From 1, in the order that tracks first close. The engine numbers them.
    pub id: u64,
    /// At most one per frame, in frame order; never empty. A single-frame streak has its two ends.
    pub points: Vec<TrackPoint>,
    /// Relative to the stars, in pixels per frame at the median cadence. NaN for a single-frame streak.
    pub velocity: [f64; 2],
    /// Significance of all points together, in sigma.
    pub snr: f64,
    /// How it was found.
    pub method: TrackMethod,
    /// One for each point, or none if the engine takes none.
    #[serde(with = "crate::core::packed")]
    pub cutouts: Vec<Cutout>,
    /// What it is. The engine fills it in as it reports the track.
    #[serde(default)]
    pub identity: TrackIdentity,
}

/// How a track was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrackMethod {
    /// By linking detections from frame to frame.
    Link,
    /// As a streak in a single frame.
    Streak,
    /// By shift-and-stack.
    Stack,
}

impl TrackMethod {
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
pub struct InjectionRecovery {
    /// Those that were in view for long enough to count.
    pub injected: u64,
    /// Those of them that have a track.
    pub recovered: u64,
}

impl Add for InjectionRecovery {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { injected: self.injected + other.injected, recovered: self.recovered + other.recovered }
    }
}

crate::core::share_with_cuda!("detection");
