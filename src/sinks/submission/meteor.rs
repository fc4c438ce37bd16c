//! A meteor, with what the networks' formats say of its camera.

use jiff::Timestamp;

use super::observation::{Observation, ObservedTrack};
use crate::formats::FfName;
use crate::sky::EarthState;

/// The code of a camera that has none.
pub const UNKNOWN_CAMERA: &str = "XX0001";

pub struct Meteor {
    /// It has two observations or more.
    pub track: ObservedTrack,
    /// The camera's code, if one is set.
    pub camera: Option<String>,
    /// Degrees north, degrees east and metres.
    pub site: Option<[f64; 3]>,
    /// The name of the file that it starts in.
    pub file: String,
    /// Seconds from one frame to the next.
    pub interval: f64,
}

impl Meteor {
    pub fn camera(&self) -> &str {
        let named = || self.ff_file().map(|(_, name)| name.camera).filter(|camera| !camera.is_empty());
        self.camera.as_deref().or_else(named).unwrap_or(UNKNOWN_CAMERA)
    }

    pub fn start(&self) -> Timestamp {
        self.track.observations[0].time
    }

    /// Its file's name as the station gave it, and what that says, if it is an FF file.
    pub(super) fn ff_file(&self) -> Option<(&str, FfName<'_>)> {
        let name = self.file.trim_end_matches(".gz").trim_end_matches(".fz");
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte));
        Some((name, FfName::of(name).filter(|_| is_plain)?))
    }

    /// Azimuth and elevation in degrees, or NaN. The site may have been given only after the run.
    pub(super) fn horizontal(&self, Observation { time, sky, .. }: &Observation) -> [f64; 2] {
        let direction = sky.direction();
        let from_site = self.site.and_then(|[latitude, longitude, _]| {
            Some(EarthState::at(*time)?.horizontal(&direction, latitude, longitude))
        });
        from_site.or(sky.horizontal).unwrap_or([f64::NAN; 2])
    }
}
