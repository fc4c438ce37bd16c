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
        self.course.stack_search.as_ref().map_or(usize::MAX, StackSearch::room)
    }

    /// Tells the stacker of a frame that has been through every stage.
    pub(super) fn note_shelved(
        &mut self,
        origin: &FrameOrigin,
        outcome: &PassResult,
        pose: Option<Pose>,
    ) -> Result<()> {
        let stage_output =
            outcome.stage_output.iter().find(|stage_output| Some(stage_output.stage) == self.stack);
        let (Some(stack_search), Some(stage_output), Some(pose)) =
            (&mut self.course.stack_search, stage_output, pose)
        else {
            return Ok(());
        };
        stack_search.add(origin, pose, outcome.state.star_sigma, &stage_output.words)
    }

    /// Only while the line is empty.
    pub(super) fn search_stack(&mut self, is_last: bool) -> Result<()> {
        let (Some(stack_search), Some(frame_store)) =
            (&mut self.course.stack_search, self.line.frame_store())
        else {
            return Ok(());
        };
        let stacked =
            trace::during("stack", None, || stack_search.search(&*frame_store, &self.layout, is_last))?;
        stacked.map_or(Ok(()), |stacked| self.scheduler.deliver_stacked(stacked))
    }
}
