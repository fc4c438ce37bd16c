//! What the host does when `shift` halts the line.

use anyhow::Result;
use tracing::debug;

use super::SequenceProcessor;
use crate::core::frame::{FrameOrigin, RawImage};
use crate::engine::executor::{FramePass, PassResult};
use crate::stages::common::Pass;
use crate::stages::common::distortion::Distortion;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::state::{FrameParams, RegistrationStatus};
use crate::stages::search::shift::{PixelRange, RecoveryAction};

/// How a frame's passage ended.
#[expect(clippy::large_enum_variant, reason = "nearly every frame is placed")]
pub enum RegistrationOutcome {
    Placed(PassResult),
    Blind,
    NewField,
}

impl SequenceProcessor<'_, '_> {
    /// Runs a frame again, as the guide advises, until it no longer halts the line.
    pub(super) fn settle(
        &mut self,
        mut job: FramePass,
        origin: &FrameOrigin,
        mut outcome: PassResult,
    ) -> Result<RegistrationOutcome> {
        let mut guesses = None;
        while outcome.state.halted() {
            self.course.halted = true;
            let state = outcome.state;
            debug!(frame = origin.index, registration = ?state.registration, "the line has halted");
            let range = self.range(&job.image);
            let (image, reference_manager) = (
                ImageView::new(self.line.halted_image()?, self.layout.shape),
                &mut self.course.reference_manager,
            );
            let (advice, hint) = if state.registration == RegistrationStatus::BLIND {
                (reference_manager.reconsider(image, &state), state.pose)
            } else if state.registration == RegistrationStatus::STALE {
                (reference_manager.renew(image, &state, range, origin.index), state.pose)
            } else {
                match guesses
                    .get_or_insert_with(|| reference_manager.search(image, &state).into_iter())
                    .next()
                {
                    Some(guess) => (RecoveryAction::Retry, guess),
                    None => (reference_manager.give_up(image, &state, origin.index), state.pose),
                }
            };
            let distortion_hint = match advice {
                RecoveryAction::Blind => return Ok(RegistrationOutcome::Blind),
                RecoveryAction::NewField => return Ok(RegistrationOutcome::NewField),
                RecoveryAction::Retry => state.distortion,
                RecoveryAction::Rebase => {
                    self.run_alone(self.job(&job.image, Pass::Rebase, origin))?;
                    self.course.rebased = self.course.rebased.plus(1.0, &state.distortion);
                    Distortion::default()
                }
            };
            self.line.set_reference_stars(self.course.reference_manager.reference_stars())?;
            let fresh = self.job(&job.image, job.pass, origin).params;
            job.params =
                FrameParams { warm_up: job.params.warm_up, hint, distortion_hint, hinted: 1, ..fresh };
            outcome = self.run_alone(job.clone())?;
        }
        self.course.reference_manager.end_spell();
        Ok(RegistrationOutcome::Placed(outcome))
    }

    fn range(&self, image: &RawImage) -> PixelRange {
        let encoding = self.encoding(image);
        let largest =
            self.calibration.map_or(encoding.largest(), |config| config.ceiling(encoding.largest()));
        PixelRange { step: encoding.step(), largest }
    }
}
