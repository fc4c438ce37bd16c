//! The reference frame, on which a sequence's frames are registered until another takes its place.

use std::array::from_fn;

use serde::{Deserialize, Serialize};

use super::cross_correlation::CorrelationImage;
use super::hot_pixels::SHARPEST_FALLOFF;
use super::star_patterns::match_patterns;
use crate::core::frame::{Pose, Shape};
use crate::stages::common::distortion::Distortion;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::motion::{Vector, advance, between};
use crate::stages::common::state::{FrameParams, FrameState, HintKind, ReferenceFrameStats, ReferenceStar};

/// The PSF sigma that is assumed until one is measured, in pixels.
const DEFAULT_STAR_SIGMA: f32 = 1.4;

/// Where the host expects the field in a frame.
#[derive(Clone, Copy, Debug)]
pub struct PoseHint {
    /// As [`FrameState::pose`].
    pub pose: [f64; 2],
    pub distortion: Distortion,
    pub kind: HintKind,
}

impl PoseHint {
    /// Where a frame has just been registered.
    pub fn known(state: &FrameState) -> Self {
        Self { pose: state.pose, distortion: state.distortion, kind: HintKind::KNOWN }
    }

    /// The parameters with this hint.
    pub fn given_to(self, params: FrameParams) -> FrameParams {
        FrameParams { hint: self.pose, distortion_hint: self.distortion, hinted: self.kind, ..params }
    }
}

/// What a frame is recognised by after the field has jumped.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Landmarks {
    #[default]
    None,
    /// The stars' positions, the brightest first.
    Stars(Vec<Vector>),
    Texture(CorrelationImage),
}

/// What the host keeps of the reference frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReferenceFrame {
    pub stats: ReferenceFrameStats,
    /// The index of the frame that it was taken from.
    pub taken_at: u64,
    #[serde(with = "crate::core::packed")]
    pub stars: Vec<ReferenceStar>,
    pub landmarks: Landmarks,
    /// Its own pose, once that is more than a shift.
    base_pose: Option<Pose>,
}

impl Default for ReferenceFrame {
    /// Has no stars and no quantum, so the first frame halts the stages to provide them.
    fn default() -> Self {
        let stats = ReferenceFrameStats {
            transparency: 1.0,
            saturation: f32::INFINITY,
            star_sigma: DEFAULT_STAR_SIGMA,
            falloff: SHARPEST_FALLOFF,
            patch_bin: 1,
            ..Default::default()
        };
        Self { stats, taken_at: 0, stars: Vec::new(), landmarks: Landmarks::None, base_pose: None }
    }
}

impl ReferenceFrame {
    /// How many frames the one with this index comes after it.
    pub fn age(&self, index: u64) -> u32 {
        u32::try_from(index.saturating_sub(self.taken_at)).unwrap_or(u32::MAX)
    }

    /// The pose of a frame that was registered on it.
    pub fn pose(&self, shape: Shape, state: &FrameState) -> Pose {
        if self.base_pose.is_none() && state.distortion.degree == 0 {
            return Pose::shifted(state.pose[0], state.pose[1]);
        }
        let shift = between(self.stats.pose, state.pose);
        Pose::fitted(shape, |pixel| {
            let [x, y] = between(shift, state.distortion.removed_from(shape, pixel));
            self.own_pose().to_stars(x, y)
        })
    }

    /// The hint for a frame whose pose is known, perhaps from an earlier reference.
    pub fn hint_for(&self, shape: Shape, pose: Pose) -> PoseHint {
        let own_pose = self.own_pose();
        self.hint(shape, HintKind::KNOWN, |[x, y]| own_pose.to_frame(pose.to_stars(x, y)).unwrap_or([x, y]))
    }

    /// The poses worth trying for a frame with these stars, in which the field was not where it was expected.
    pub fn search(&self, image: ImageView, state: &FrameState, stars: &[Vector]) -> Vec<PoseHint> {
        match &self.landmarks {
            Landmarks::None => Vec::new(),
            Landmarks::Stars(reference) => {
                // A lens's warp since the reference is not rigid, and is likely to be as it was last seen.
                let undistorted = |pixel: Vector| state.distortion.removed_from(image.shape, pixel);
                let stars: Vec<Vector> = stars.iter().copied().map(undistorted).collect();
                Vec::from_iter(match_patterns(&stars, reference, image.shape).map(|found| {
                    let kind = if found.is_certain { HintKind::KNOWN } else { HintKind::GUESSED };
                    self.hint(image.shape, kind, |pixel| found.motion.apply(undistorted(pixel)))
                }))
            }
            Landmarks::Texture(binned) => {
                let shifts = binned.shifts_to(&CorrelationImage::new(image, state.sky, state.noise));
                let (distortion, kind) = (state.distortion, HintKind::GUESSED);
                let hint = |shift| PoseHint { pose: advance(self.stats.pose, shift, 1.0), distortion, kind };
                shifts.into_iter().map(hint).collect()
            }
        }
    }

    /// Moves on to a frame that was registered on it.
    pub fn move_to(&mut self, shape: Shape, state: &FrameState, stars: Vec<ReferenceStar>) {
        if self.base_pose.is_some() || state.distortion.degree > 0 {
            self.base_pose = Some(self.pose(shape, state).limit_stretch(shape));
        }
        if state.measured_transparency > 0.0 {
            self.stats.transparency = state.measured_transparency;
        }
        (self.stats.pose, self.stats.reference_stars) = (state.pose, stars.len() as u32);
        (self.taken_at, self.stars) = (state.params.index, stars);
    }

    fn own_pose(&self) -> Pose {
        self.base_pose.unwrap_or(Pose::shifted(self.stats.pose[0], self.stats.pose[1]))
    }

    /// The hint for a frame whose pixels `to_reference` takes onto this frame's.
    fn hint(&self, shape: Shape, kind: HintKind, to_reference: impl Fn(Vector) -> Vector) -> PoseHint {
        let (shift, distortion) = Distortion::fitted(shape, to_reference);
        PoseHint { pose: from_fn(|axis| self.stats.pose[axis] + shift[axis]), distortion, kind }
    }
}
