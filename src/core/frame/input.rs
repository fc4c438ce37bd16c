//! A frame as it goes in.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::RawImage;
use crate::core::wcs::Wcs;

/// Where a frame came from and when it was taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrameOrigin {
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
    #[serde(with = "crate::core::packed")]
    pub cards: Vec<[u8; 80]>,
    /// Its solution on the sky, in the input's own pixels, or why the one that it has can't be used.
    #[serde(skip)]
    pub wcs: Option<Result<Arc<Wcs>, String>>,
}

impl FrameOrigin {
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
pub struct InputFrame {
    /// Where it came from.
    pub origin: FrameOrigin,
    /// Its pixels, or why they can't be read.
    pub image: anyhow::Result<RawImage>,
}
