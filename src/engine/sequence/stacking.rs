//! The searches of `stack`, for which the line runs empty twice per window.

use anyhow::Result;

use super::SequenceProcessor;
use crate::core::frame::{FrameOrigin, Pose};
use crate::core::trace;
use crate::engine::executor::PassResult;
use crate::stages::search::stack::StackSearch;

impl SequenceProcessor<'_, '_> {
    /// How many frames may go in before the next search.
    pub(super) fn room_on_shelf(&self) -> usize {
        self.course.stacker.as_ref().map_or(usize::MAX, StackSearch::room)
    }

    /// Tells the stacker of a frame that has been through every stage.
    pub(super) fn note_shelved(
        &mut self,
        origin: &FrameOrigin,
        outcome: &PassResult,
        pose: Option<Pose>,
    ) -> Result<()> {
        let findings = outcome.findings.iter().find(|findings| Some(findings.stage) == self.stack);
        let (Some(stacker), Some(findings), Some(pose)) = (&mut self.course.stacker, findings, pose) else {
            return Ok(());
        };
        stacker.add(origin, pose, outcome.state.star_sigma, &findings.words)
    }

    /// Only while the line is empty.
    pub(super) fn search_stack(&mut self, is_last: bool) -> Result<()> {
        let (Some(stacker), Some(shelf)) = (&mut self.course.stacker, self.line.shelf()) else {
            return Ok(());
        };
        let stacked = trace::during("stack", None, || stacker.search(&*shelf, &self.layout, is_last))?;
        stacked.map_or(Ok(()), |stacked| self.conveyor.deliver_stacked(stacked))
    }
}
