//! What many frames show.

use std::ops::Add;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Detection;
use crate::core::cutout::Cutout;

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
    pub points: Vec<TrackPoint>,
    /// Against the stars, in pixels per frame at the median cadence. NaN for a lone streak.
    pub velocity: [f64; 2],
    /// Significance of all points together, in sigma.
    pub snr: f64,
    /// How it was found.
    pub method: TrackMethod,
    /// One for each point, or none if the engine takes none.
    #[serde(with = "crate::core::packed")]
    pub cutouts: Vec<Cutout>,
}

/// How a track was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrackMethod {
    /// By linking detections from frame to frame.
    Link,
    /// As a streak in a single frame.
    Streak,
    /// By summing frames along its path.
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
