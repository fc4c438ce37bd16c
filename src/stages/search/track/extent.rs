//! Whether a sequence was long enough, and the speeds wide enough, for any track. An empty table must not pass for
//! an empty sky.

use serde::{Deserialize, Serialize};

use super::config::{Config, SpeedRange};

/// What a sequence gave the linker to work with.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SequenceExtent {
    /// How many frames were searched.
    pub frames: u64,
    /// From the first of them to the last, in frames at its first cadence.
    pub duration: f64,
    /// The frames' diagonal, and the width of the PSF, in pixels.
    pub diagonal: f64,
    pub star_sigma: f64,
}

impl SequenceExtent {
    /// The one with more frames.
    pub fn or_longer(self, other: Self) -> Self {
        if other.frames > self.frames { other } else { self }
    }

    /// Why no object could have given a track of points at these `speeds`, in pixels per frame.
    pub fn why_no_track(&self, config: &Config, speeds: Option<SpeedRange>) -> Option<String> {
        let min_points = config.min_points(self.frames);
        if self.frames < min_points.into() {
            let frames = self.frames;
            return Some(format!(
                "min_points is {min_points}, and the longest sequence has {frames} searched frames"
            ));
        }
        let SpeedRange { slowest, fastest, .. } = speeds?;
        if slowest * f64::from(min_points - 1) > self.diagonal {
            Some(format!("at min_speed an object leaves the field before it is seen {min_points} times"))
        } else if fastest < self.star_sigma && fastest * self.duration < config.min_travel * self.star_sigma {
            Some("at max_speed an object does not go min_travel in the longest sequence".to_owned())
        } else {
            None
        }
    }
}
