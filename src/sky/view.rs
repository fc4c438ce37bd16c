//! What is remembered of a frame, and how one frame's solution serves another.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::earth::EarthState;
use super::remark::AstrometryWarning;
use crate::core::frame::{FrameRecord, FrameStatus, Pose, Shape};
use crate::core::wcs::{SkyDirection, Wcs};

/// A solution is trusted up to this share of its frame's size beyond the edges.
const REACH: f64 = 0.5;
/// It no longer holds as it stands once the field has moved this many pixels.
const STALE_PIXELS: f64 = 1.0;

/// A frame that was searched.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FrameGeometry {
    pub frame: u64,
    pub sequence: u32,
    pub time: Option<Timestamp>,
    pub shape: Shape,
    pub pose: Pose,
    /// Pixels.
    pub star_sigma: f32,
    pub claim: HeaderSolution,
}

/// What a frame says of its own solution.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HeaderSolution {
    /// Nothing, so one is carried to it.
    Silent,
    /// That it is the latest one, as it stands.
    Latest,
    /// That it is of a kind that can't be used.
    Unsupported,
}

/// A frame and its solution.
#[derive(Clone, Serialize, Deserialize)]
pub struct SolvedFrame {
    pub view: FrameGeometry,
    pub wcs: Wcs,
}

impl FrameGeometry {
    pub fn of(record: &FrameRecord) -> Option<Self> {
        if record.status != FrameStatus::Ok {
            return None;
        }
        Some(Self {
            frame: record.origin.index,
            sequence: record.sequence,
            time: record.origin.time,
            shape: record.layout?.input,
            pose: record.pose?,
            star_sigma: record.conditions?.star_sigma,
            claim: HeaderSolution::Silent,
        })
    }
}

impl SolvedFrame {
    /// Where the stars at a place of `view` lie in the solved frame.
    fn place_of(&self, view: &FrameGeometry, [x, y]: [f64; 2]) -> Option<[f64; 2]> {
        self.view.pose.to_frame(view.pose.to_stars(x, y))
    }

    /// Whether the stars at a corner of `view` are no longer where they were.
    pub fn has_moved_in(&self, view: &FrameGeometry) -> bool {
        [[0.0; 2], [view.shape.width as f64, view.shape.height as f64]].into_iter().any(|corner| {
            self.place_of(view, corner)
                .is_none_or(|[x, y]| (x - corner[0]).hypot(y - corner[1]) > STALE_PIXELS)
        })
    }

    /// What a place of `view` looks at, by the measured motion.
    pub fn by_the_stars(
        &self,
        view: &FrameGeometry,
        place: [f64; 2],
    ) -> Result<SkyDirection, AstrometryWarning> {
        let Shape { width, height } = self.view.shape;
        let is_near = |place: f64, side: usize| (-REACH..=1.0 + REACH).contains(&(place / side as f64));
        let solved = self.place_of(view, place).filter(|&[x, y]| is_near(x, width) && is_near(y, height));
        solved.map(|place| self.wcs.direction(place)).ok_or(AstrometryWarning::TooFar)
    }

    /// The same by the Earth's rotation.
    pub fn by_the_earth(
        &self,
        view: &FrameGeometry,
    ) -> Result<impl Fn([f64; 2]) -> SkyDirection, AstrometryWarning> {
        let earth =
            |view: &FrameGeometry| view.time.and_then(EarthState::at).ok_or(AstrometryWarning::Timeless);
        let (then, now) = (earth(&self.view)?, earth(view)?);
        Ok(move |place| then.carry(&self.wcs.direction(place), &now))
    }
}
