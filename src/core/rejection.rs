//! Candidates that the vetting turned down, and why.

use serde::{Deserialize, Serialize};

use super::cutout::Cutout;
use super::detection::{Track, TrackMethod};
use super::statistics::evenly_spaced;

/// The most cutouts that are added up to show a candidate.
const MAX_STACKED: usize = 16;

/// Why a candidate is not reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RejectionReason {
    /// It is slower than `min_speed`.
    TooSlow,
    /// It is faster than the speed limit.
    TooFast,
    /// It creeps, and has not travelled `min_travel`.
    ShortTravel,
    /// It is bright, but seen in too few frames for `min_points` and `false_tracks`.
    TooShort,
    /// It is a star, or what subtracting one left.
    Star,
    /// It is fixed to the sensor, or sharper than the optics allow.
    Defect,
    /// It is part of something larger, such as a ghost's rim, a cloud or a tree.
    Edge,
    /// It is one of many alike that move together, as smeared hot pixels and the letters of a caption do.
    Formation,
    /// Noise that lasts explains it. Or it is a streak little above those that noise leaves in the frames around it.
    Noise,
}

impl RejectionReason {
    /// The word in `rejected.csv`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::TooSlow => "too_slow",
            Self::TooFast => "too_fast",
            Self::ShortTravel => "short_travel",
            Self::TooShort => "too_short",
            Self::Star => "star",
            Self::Defect => "defect",
            Self::Edge => "edge",
            Self::Formation => "formation",
            Self::Noise => "noise",
        }
    }
}

/// A candidate that is significant enough for a track, and is not reported.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RejectedCandidate {
    /// The frames of its first and last points.
    pub frames: [u64; 2],
    /// Where those points lie in their input frames.
    pub ends: [[f32; 2]; 2],
    pub points: u64,
    /// As a [`Track`] has them.
    pub velocity: [f64; 2],
    pub snr: f64,
    pub method: TrackMethod,
    pub reason: RejectionReason,
    /// Some of its cutouts added up, if it has any.
    #[serde(default)]
    pub stack: Option<Cutout>,
}

impl RejectedCandidate {
    pub fn new(track: &Track, reason: RejectionReason) -> Self {
        let Track { ref points, ref cutouts, velocity, snr, method, .. } = *track;
        let ends = [&points[0], &points[points.len() - 1]];
        Self {
            frames: ends.map(|point| point.frame),
            ends: ends.map(|point| [point.detection.x, point.detection.y]),
            points: points.len() as u64,
            velocity,
            snr,
            method,
            reason,
            stack: Some(Cutout::dimmed(Cutout::stacked(evenly_spaced(cutouts, MAX_STACKED))))
                .filter(|stack| *stack != Cutout::BLANK),
        }
    }
}
