//! Places the frames that have too few stars for patches, and tells them from an overcast sky.

use super::manager::{DOUBTFUL_STARS, MOVED_PIXELS, ReferenceManager, RegistrationMode};
use super::recovery::{BlindReason, HaltedFrame, PARTING_FRAMES, RecoveryAction};
use super::registration::usual_step;
use super::sparse_field::SparseField;
use super::spots::Spot;
use super::star_field::{STAR_FIELD_STARS, StarField};
use crate::stages::common::motion::distance_squared;
use crate::stages::common::state::FrameState;

/// Cosmic rays and clusters of hot pixels have less falloff than this.
const MIN_OBJECT_FALLOFF: f32 = 0.4;
/// A starless sky counts as overcast after this many frames in which nothing has moved.
const OVERCAST_FRAMES: u64 = 16;

impl ReferenceManager {
    /// How many spots the frames are placed by, while stars are waited for.
    pub(super) fn followed_spots(&self) -> usize {
        if self.awaits_stars() { self.sparse.followed_count() } else { 0 }
    }

    /// Whether stars were waited for, and far more now show than the history holds.
    pub(super) fn have_stars_come_out(&self, field: &StarField) -> bool {
        self.awaits_stars()
            && self.bright_stars(field).len() >= STAR_FIELD_STARS.max(3 * self.followed_spots())
    }

    /// Takes up the reference frame's spots, in case its patches are lost from this frame on.
    pub(super) fn start_following_spots(&mut self, state: &FrameState) {
        let (spots, index) = (objects(&self.spots, state), state.params.index);
        self.sparse =
            SparseField::new(&spots, self.reference.stats.pose, state.pose, index.saturating_sub(1));
        if self.reference.age(index) > PARTING_FRAMES {
            self.sparse.set_drift(usual_step(state));
        }
    }

    /// Takes the next frame's spots, and tells whether they agree on a pose.
    pub(super) fn follow_spots(&mut self, state: &FrameState, field: &StarField) -> bool {
        self.sparse.follow(&objects(&field.spots, state), state.params.index).is_some()
    }

    /// Makes this frame a reference without patches, at the pose that its spots last gave or lead to. It is searched only
    /// if something shows that the sky is not overcast.
    pub(super) fn without_stars(
        &mut self,
        mode: RegistrationMode,
        frame: HaltedFrame,
        mut field: StarField,
    ) -> RecoveryAction {
        let index = frame.state.params.index;
        field.spots = objects(&field.spots, frame.state);
        let is_at =
            |spot: &Spot, earlier: &Spot| distance_squared(spot.position, earlier.position) < MOVED_PIXELS;
        let has_moved = |spot: &Spot| !self.spots.iter().any(|earlier| is_at(spot, earlier));
        // Several spots are stars that are too faint to register on.
        if field.spots.len() >= DOUBTFUL_STARS || field.spots.iter().any(has_moved) {
            self.moved_at = Some(index);
        } else {
            field.spots = self.spots.clone();
        }
        let state = FrameState { pose: self.sparse.expected_pose(index), ..*frame.state };
        let action = self.set_reference(mode, Vec::new(), HaltedFrame { state: &state, ..frame }, field);
        if self.moved_at.is_none_or(|moved_at| index > moved_at + OVERCAST_FRAMES) {
            self.warn_once(
                "frames that show no star or other source are not searched, unless shift.fixed_camera is set",
            );
            return RecoveryAction::Blind(BlindReason::NoStars);
        }
        self.warn_once(
            "there is nothing to lock on, so the field holds still unless its few sources move as one",
        );
        action
    }
}

/// Those `spots` that are too wide for cosmic rays or clusters of hot pixels.
fn objects(spots: &[Spot], state: &FrameState) -> Vec<Spot> {
    let is_wide = |spot: &&Spot| spot.falloff + state.noise / (spot.peak - state.sky) > MIN_OBJECT_FALLOFF;
    spots.iter().filter(is_wide).copied().collect()
}
