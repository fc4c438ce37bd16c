//! What the host does when `shift` halts the line.

use anyhow::Result;
use tracing::debug;

use super::Sequence;
use crate::engine::line::{Job, Outcome};
use crate::frame::{Origin, RawImage};
use crate::stages::common::Pass;
use crate::stages::common::bend::Bend;
use crate::stages::common::plane::Plane;
use crate::stages::common::state::{Cue, Verdict};
use crate::stages::shift::{Advice, Range};

/// How a frame's passage ended.
#[expect(clippy::large_enum_variant, reason = "nearly every frame is placed")]
pub enum Ending {
    Placed(Outcome),
    Blind,
    NewField,
}

impl Sequence<'_, '_> {
    /// Runs a frame again, as the guide advises, until it no longer halts the line.
    pub(super) fn settle(&mut self, mut job: Job, origin: &Origin, mut outcome: Outcome) -> Result<Ending> {
        let mut guesses = None;
        while outcome.state.halted() {
            self.course.halted = true;
            let state = outcome.state;
            debug!(frame = origin.index, verdict = ?state.verdict, "the line has halted");
            let range = self.range(&job.image);
            let (image, guide) =
                (Plane::new(self.line.halted_image()?, self.layout.shape), &mut self.course.guide);
            let (advice, hint) = if state.verdict == Verdict::BLIND {
                (guide.reconsider(image, &state), state.pose)
            } else if state.verdict == Verdict::STALE {
                (guide.renew(image, &state, range, origin.index), state.pose)
            } else {
                match guesses.get_or_insert_with(|| guide.search(image, &state).into_iter()).next() {
                    Some(guess) => (Advice::Retry, guess),
                    None => (guide.give_up(image, &state, origin.index), state.pose),
                }
            };
            let bend_hint = match advice {
                Advice::Blind => return Ok(Ending::Blind),
                Advice::NewField => return Ok(Ending::NewField),
                Advice::Retry => state.bend,
                Advice::Rebase => {
                    self.run_alone(self.job(&job.image, Pass::Rebase, origin))?;
                    self.course.rebased = self.course.rebased.plus(1.0, &state.bend);
                    Bend::default()
                }
            };
            self.line.set_anchors(self.course.guide.anchors())?;
            let fresh = self.job(&job.image, job.pass, origin).cue;
            job.cue = Cue { opening: job.cue.opening, hint, bend_hint, hinted: 1, ..fresh };
            outcome = self.run_alone(job.clone())?;
        }
        self.course.guide.end_spell();
        Ok(Ending::Placed(outcome))
    }

    fn range(&self, image: &RawImage) -> Range {
        let encoding = self.encoding(image);
        let largest =
            self.calibration.map_or(encoding.largest(), |config| config.ceiling(encoding.largest()));
        Range { step: encoding.step(), largest }
    }
}
