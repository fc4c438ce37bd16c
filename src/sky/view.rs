//! What is remembered of a frame, and how one frame's solution serves another.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::earth::Earth;
use super::remark::Remark;
use crate::frame::{Pose, Record, Shape, Status};
use crate::wcs::{Direction, Wcs};

/// A solution is trusted up to this share of its frame's size beyond the edges.
const REACH: f64 = 0.5;
/// It no longer holds as it stands once the field has moved this many pixels.
const STALE_PIXELS: f64 = 1.0;

/// A frame that was searched.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct View {
    pub frame: u64,
    pub sequence: u32,
    pub time: Option<Timestamp>,
    pub shape: Shape,
    pub pose: Pose,
    /// Pixels.
    pub star_sigma: f32,
    pub claim: Claim,
}

/// What a frame says of its own solution.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Claim {
    /// Nothing, so one is carried to it.
    Silent,
    /// That it is the latest one, as it stands.
    Latest,
    /// That it is of a kind that can't be used.
    Unsupported,
}

/// A frame and its solution.
#[derive(Clone, Serialize, Deserialize)]
pub struct Solved {
    pub view: View,
    pub wcs: Wcs,
}

impl View {
    pub fn of(record: &Record) -> Option<Self> {
        if record.status != Status::Ok {
            return None;
        }
        Some(Self {
            frame: record.origin.index,
            sequence: record.sequence,
            time: record.origin.time,
            shape: record.layout?.input,
            pose: record.pose?,
            star_sigma: record.conditions?.star_sigma,
            claim: Claim::Silent,
        })
    }
}

impl Solved {
    /// Where the stars at a place of `view` lie in the solved frame.
    fn place_of(&self, view: &View, [x, y]: [f64; 2]) -> Option<[f64; 2]> {
        self.view.pose.to_frame(view.pose.to_stars(x, y))
    }

    /// Whether the stars at a corner of `view` are no longer where they were.
    pub fn has_moved_in(&self, view: &View) -> bool {
        [[0.0; 2], [view.shape.width as f64, view.shape.height as f64]].into_iter().any(|corner| {
            self.place_of(view, corner)
                .is_none_or(|[x, y]| (x - corner[0]).hypot(y - corner[1]) > STALE_PIXELS)
        })
    }

    /// What a place of `view` looks at, by the measured motion.
    pub fn by_the_stars(&self, view: &View, place: [f64; 2]) -> Result<Direction, Remark> {
        let Shape { width, height } = self.view.shape;
        let is_near = |place: f64, side: usize| (-REACH..=1.0 + REACH).contains(&(place / side as f64));
        let solved = self.place_of(view, place).filter(|&[x, y]| is_near(x, width) && is_near(y, height));
        solved.map(|place| self.wcs.direction(place)).ok_or(Remark::TooFar)
    }

    /// The same by the Earth's rotation.
    pub fn by_the_earth(&self, view: &View) -> Result<impl Fn([f64; 2]) -> Direction, Remark> {
        let earth = |view: &View| view.time.and_then(Earth::at).ok_or(Remark::Timeless);
        let (then, now) = (earth(&self.view)?, earth(view)?);
        Ok(move |place| then.carry(&self.wcs.direction(place), &now))
    }
}
