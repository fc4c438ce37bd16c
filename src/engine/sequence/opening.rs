//! A sequence's first frames, which pass three times so that each is searched against the others.

use std::sync::Arc;

use anyhow::Result;

use super::SequenceProcessor;
use super::halts::RegistrationOutcome;
use crate::core::frame::{FrameOrigin, FrameStatus, Pose, RawImage};
use crate::engine::boundaries::QueuedFrame;
use crate::engine::executor::{FramePass, PassResult};
use crate::engine::tempo::FrameTimebase;
use crate::stages::common::Pass;
use crate::stages::common::state::{FrameParams, FrameState};
use crate::stages::search::shift::hot_pixel_weight;

/// Frames that fill the history before any is searched.
const OPENING: usize = 8;
/// An opening that cloud or lost frames have drawn out to this many makes do with what it has.
const LONGEST_OPENING: usize = 256;
/// With fewer frames than this, there is nothing to whiten against.
const SHORTEST: usize = 3;

/// A frame of the opening, waiting for its turn.
#[expect(clippy::large_enum_variant, reason = "there are only a handful")]
enum WarmUpFrame {
    Primed { origin: FrameOrigin, image: Arc<RawImage>, slot: usize, state: FrameState, pose: Option<Pose> },
    Skipped(FrameOrigin, FrameStatus),
}

impl WarmUpFrame {
    fn clouded(self) -> Self {
        match self {
            Self::Primed { origin, .. } => Self::Skipped(origin, FrameStatus::Blind),
            skipped => skipped,
        }
    }
}

impl SequenceProcessor<'_, '_> {
    /// Shows the stages the first frames, and leaves those in the queue.
    pub(super) fn survey(&mut self) -> Result<()> {
        let items: Vec<QueuedFrame> =
            std::iter::from_fn(|| self.scheduler.next().transpose()).take(OPENING).collect::<Result<_>>()?;
        self.course.first = items.first().map_or(0, |item| item.origin.index);
        self.course.tempo = FrameTimebase::of(items.iter().map(|item| &item.origin));
        let readable = items.iter().filter_map(|item| Some((item.image.as_ref().ok()?, &item.origin)));
        for (earlier, (image, origin)) in (0..).zip(readable) {
            let job = self.job(image, Pass::HotPixelScan, origin);
            self.run_alone(FramePass {
                params: FrameParams { hot_pixel_weight: hot_pixel_weight(earlier), ..job.params },
                ..job
            })?;
        }
        self.scheduler.queue.put_back(items.into_iter());
        Ok(())
    }

    /// Puts the first frames into the history, and then searches each against the others.
    pub(super) fn open(&mut self) -> Result<()> {
        let (mut opened, mut primed) = (Vec::new(), 0);
        while primed < self.warm_up()
            && opened.len() < LONGEST_OPENING
            && let Some(item) = if primed == 0 { self.next_at_rest()? } else { self.scheduler.next()? }
        {
            match self.prime(item, primed)? {
                // Nothing comes before it, so a night that starts blind is reported as it goes.
                Some(WarmUpFrame::Skipped(origin, status)) if primed == 0 => {
                    self.skip(origin, status, None)?
                }
                Some(frame) => {
                    primed += usize::from(matches!(frame, WarmUpFrame::Primed { .. }));
                    opened.push(frame);
                }
                // Stars have come out, so it was cloud that hid them.
                None if self.course.reference_manager.is_adrift() => {
                    opened = opened.into_iter().map(WarmUpFrame::clouded).collect()
                }
                None => {}
            }
        }
        let short = self.history.is_some() && primed < SHORTEST.min(self.warm_up());
        self.course.flowing = true;
        opened.into_iter().try_for_each(|frame| self.revisit(frame, short))
    }

    /// How many frames the opening takes. One that shows nothing waits for stars as long as the history has room.
    fn warm_up(&self) -> usize {
        let longest = self.history.unwrap_or(OPENING);
        if self.course.reference_manager.is_adrift() { longest } else { longest.min(OPENING) }
    }

    /// Puts a frame into the history, unless it ends the sequence.
    fn prime(&mut self, item: QueuedFrame, slot: usize) -> Result<Option<WarmUpFrame>> {
        let image = match &item.image {
            Ok(image) => Arc::clone(image),
            Err(status) => return Ok(Some(WarmUpFrame::Skipped(item.origin, *status))),
        };
        let mut job = self.job(&image, Pass::FillHistory, &item.origin);
        job.params.warm_up = slot as i32;
        let outcome = self.run_alone(job.clone())?;
        Ok(Some(match self.settle(job, &item.origin, outcome)? {
            RegistrationOutcome::Placed(PassResult { state, .. }) => {
                let (pose, distortion) =
                    (self.pose(&state), state.distortion.plus(1.0, &self.course.rebased));
                WarmUpFrame::Primed {
                    origin: item.origin,
                    image,
                    slot,
                    state: FrameState { distortion, ..state },
                    pose,
                }
            }
            RegistrationOutcome::NewField if item.origin.index > self.course.first => {
                self.cut_before(item);
                return Ok(None);
            }
            RegistrationOutcome::NewField | RegistrationOutcome::Blind => {
                WarmUpFrame::Skipped(item.origin, FrameStatus::Blind)
            }
        }))
    }

    /// Searches a frame of the opening, against the others.
    fn revisit(&mut self, frame: WarmUpFrame, short: bool) -> Result<()> {
        match frame {
            WarmUpFrame::Skipped(origin, status) => self.skip(origin, status, None),
            WarmUpFrame::Primed { origin, state, pose, .. } if short => {
                self.scheduler.deliver(self.recorder.placed(origin, FrameStatus::Short, &state, pose), None)
            }
            WarmUpFrame::Primed { origin, image, slot, state, .. } => {
                let mut job = self.search(&image, &origin);
                job.params = FrameParams {
                    warm_up: slot as i32,
                    hint: state.pose,
                    distortion_hint: state.distortion.plus(-1.0, &self.course.rebased),
                    hinted: 1,
                    ..job.params
                };
                let (outcome, raw) = (self.run_alone(job.clone())?, job.preview());
                match self.settle(job, &origin, outcome)? {
                    RegistrationOutcome::Placed(outcome) => {
                        self.deliver(origin, &image, PassResult { timings: None, ..outcome }, raw)
                    }
                    RegistrationOutcome::Blind | RegistrationOutcome::NewField => {
                        self.skip(origin, FrameStatus::Blind, raw)
                    }
                }
            }
        }
    }
}
