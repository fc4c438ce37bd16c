//! What becomes of a frame that halts the stages: it is registered after all, is blind, or starts a sequence.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::manager::RegistrationMode::{Stars, StarsOnly, Texture};
use super::manager::{DOUBTFUL_STARS, MIN_STARS, ReferenceManager};
use super::pixel_range::PixelValueRange;
use super::reference::PoseHint;
use super::registration::{FLOODED_NOISE, SATURATED_SKY};
use super::star_field::{STAR_FIELD_STARS, StarField, positions};
use super::texture::pixel_noise;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::state::{CameraMotion, FrameState, HintKind, RegistrationStatus};

/// A change has come to stay after this many frames in a row.
const LASTING_FRAMES: u32 = 10;
/// The same for a change of focus, which no gust of wind explains for as long.
const REFOCUSED_FRAMES: u32 = 3;
/// Movers that were taken for stars stop agreeing within this many frames.
pub(super) const PARTING_FRAMES: u32 = 8;
/// `whiten` takes off cloud that varies within a cell by up to this many times the usual noise.
const MAX_CLOUD_RELIEF: f32 = 10.0;
/// An exposure that differs by this factor explains a change of brightness or noise.
const EXPOSURE_RATIO: f64 = 1.2;

/// A frame that has halted the stages.
#[derive(Clone, Copy)]
pub struct HaltedFrame<'a> {
    /// As `shift` left it.
    pub image: ImageView<'a>,
    pub state: &'a FrameState,
    pub range: PixelValueRange,
    /// In seconds.
    pub exposure: Option<f64>,
}

/// What the engine should do with such a frame.
#[derive(Clone, Copy, Debug)]
pub enum RecoveryAction {
    /// Run it again with the current reference, which may have changed.
    Retry(PoseHint),
    /// The same, after resampling the history onto it, since it was distorted and is now the reference.
    Rebase(PoseHint),
    /// Run it again, with its noise and transparency as the usual ones.
    Accept,
    /// Run it again, and take the field to be where it was expected.
    Hold,
    /// Skip it, with the status `blind`.
    Blind(BlindReason),
    /// It shows another field: start a sequence with it.
    NewField,
}

/// Why a frame is not searched, in the words of `frames.csv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum BlindReason {
    #[error("no star is seen")]
    NoStars,
    #[error("cloud takes most of the stars' light")]
    Cloud,
    #[error("it is flooded with light")]
    StrayLight,
    #[error("its pixels are all alike")]
    Uniform,
    #[error("its stars have another shape than those before")]
    Blurred,
    #[error("it does not show its sequence's field")]
    UnknownField,
}

/// The search for the field in one frame, which lasts from one halt to the next.
pub struct FieldSearch {
    field: StarField,
    /// The poses that are still to be tried.
    hints: std::vec::IntoIter<PoseHint>,
    /// How sure the best of them was.
    best: HintKind,
}

impl ReferenceManager {
    /// Decides on a frame that has halted the stages. `search` is `None` at the frame's first halt.
    pub fn on_halt(
        &mut self,
        frame: HaltedFrame,
        search: &mut Option<FieldSearch>,
    ) -> Result<RecoveryAction> {
        if self.failures.is_none() && !self.reference.stars.is_empty() {
            self.start_following_spots(frame.state);
        }
        match frame.state.registration {
            RegistrationStatus::STALE => self.on_stale(frame),
            RegistrationStatus::CLOUDED => self.on_unusual(frame, BlindReason::Cloud),
            RegistrationStatus::FLOODED => self.on_unusual(frame, BlindReason::StrayLight),
            _ => {
                let mut own = search.take().map_or_else(|| self.start_search(frame), Ok)?;
                let Some(hint) = own.hints.next() else { return self.on_lost(frame, own) };
                *search = Some(own);
                Ok(RecoveryAction::Retry(hint))
            }
        }
    }

    /// Notes that a frame has been through the stages.
    pub fn on_registered(&mut self, state: &FrameState, exposure: Option<f64>) {
        self.failures.take_if(|_| state.params.is_held == 0);
        self.exposure = exposure;
    }

    /// Notes that a frame has failed, and returns how many in a row have done so in this way.
    fn count_failure(&mut self, reason: BlindReason) -> u32 {
        let before = self.failures.filter(|&(last, _)| last == reason).map_or(0, |(_, count)| count);
        self.failures.insert((reason, before.saturating_add(1))).1
    }

    fn start_search(&self, frame: HaltedFrame) -> Result<FieldSearch> {
        let field = self.find_stars(frame)?;
        let hints = self.reference.search(frame.image, frame.state, &positions(&field.stars(&self.lights)));
        let best = hints.first().map_or(HintKind::NONE, |hint| hint.kind);
        Ok(FieldSearch { field, hints: hints.into_iter(), best })
    }

    /// Decides on a frame in which the reference stars were found at no pose.
    fn on_lost(
        &mut self,
        frame: HaltedFrame,
        FieldSearch { field, best, .. }: FieldSearch,
    ) -> Result<RecoveryAction> {
        if self.config.is_fixed() {
            if self.count_failure(BlindReason::NoStars) < LASTING_FRAMES {
                return Ok(RecoveryAction::Hold);
            }
            self.failures = None;
            return self.renew_fixed_camera(frame, CameraMotion::STILL);
        }
        let (stars, anchors) = (self.select_stars(frame, &field).len(), self.reference.stars.len());
        let patches = if self.mode == Texture { self.select_texture(frame, &field).len() } else { stars };
        let (is_star_field, is_as_rich) = (stars >= STAR_FIELD_STARS, 3 * stars >= anchors);
        let was_doubtful = self.mode == Texture || anchors < STAR_FIELD_STARS;
        // Among a few reference stars, one or two movers are enough to spoil the fit.
        let is_sparse = self.mode == Stars && anchors < STAR_FIELD_STARS && stars < 3 * anchors;
        let age = self.reference.age(frame.state.params.index);
        let is_unproven = was_doubtful && age <= 1 || is_sparse && age <= PARTING_FRAMES;
        if is_sparse && self.follow_spots(frame.state, &field) {
            return Ok(self.without_stars(StarsOnly, frame, field));
        }
        let (reason, patience) = match best {
            _ if stars.max(patches) < MIN_STARS => {
                (if field.spots.is_empty() { BlindReason::NoStars } else { BlindReason::Cloud }, u32::MAX)
            }
            HintKind::KNOWN if is_as_rich => (BlindReason::Blurred, REFOCUSED_FRAMES),
            _ if is_star_field && is_as_rich => return Ok(RecoveryAction::NewField),
            _ if (is_unproven || anchors < DOUBTFUL_STARS) && !is_star_field => {
                return Ok(self.without_stars(StarsOnly, frame, field));
            }
            _ if self.mode == Texture => (BlindReason::UnknownField, LASTING_FRAMES),
            HintKind::NONE if stars >= DOUBTFUL_STARS => (BlindReason::UnknownField, LASTING_FRAMES),
            HintKind::GUESSED if is_star_field => (BlindReason::UnknownField, LASTING_FRAMES),
            _ => (BlindReason::Cloud, u32::MAX),
        };
        let has_lasted = self.count_failure(reason) >= patience;
        Ok(if has_lasted { RecoveryAction::NewField } else { RecoveryAction::Blind(reason) })
    }

    /// Decides on a frame that is much dimmer or noisier than those before it. It is accepted if its exposure
    /// is the cause, or if stars are seen all the same and the change has lasted or is only lit cloud.
    fn on_unusual(&mut self, frame: HaltedFrame, reason: BlindReason) -> Result<RecoveryAction> {
        let is_lasting = self.count_failure(reason).is_multiple_of(LASTING_FRAMES);
        let has_new_exposure = (self.exposure.zip(frame.exposure))
            .is_some_and(|(before, now)| before.max(now) > EXPOSURE_RATIO * before.min(now));
        let is_saturated = frame.state.sky > SATURATED_SKY * self.reference.stats.saturation;
        let shows_stars =
            || self.find_stars(frame).map(|field| self.bright_stars(&field).len() >= STAR_FIELD_STARS);
        Ok(if is_saturated {
            RecoveryAction::Blind(reason)
        } else if self.awaits_stars() && self.have_stars_come_out(&self.find_stars(frame)?) {
            RecoveryAction::NewField
        } else if has_new_exposure
            || ((is_lasting || is_lit_cloud(frame)) && (self.config.is_fixed() || shows_stars()?))
        {
            self.exposure = frame.exposure;
            RecoveryAction::Accept
        } else {
            RecoveryAction::Blind(reason)
        })
    }
}

/// Whether a frame only seems noisy, since cloud varies within the cells of its sky.
fn is_lit_cloud(HaltedFrame { image, state, .. }: HaltedFrame) -> bool {
    (FLOODED_NOISE..MAX_CLOUD_RELIEF).contains(&(state.noise / state.usual_noise))
        && pixel_noise(image) < FLOODED_NOISE * state.usual_noise
}
