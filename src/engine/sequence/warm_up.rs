//! A sequence's first frames. They pass through the stages three times: to find the hot pixels, to fill the
//! template's history, and then to be searched, each against the others.

use std::iter;
use std::sync::Arc;

use anyhow::Result;
use tracing::debug;

use super::{RegistrationOutcome, SequenceProcessor};
use crate::core::frame::{FrameOrigin, FrameRecord, FrameStatus, RawImage};
use crate::engine::executor::PassResult;
use crate::engine::queue::QueuedFrame;
use crate::engine::records::FrameRegistration;
use crate::engine::snapshot::FrameTimebase;
use crate::measure::FrameSampler;
use crate::stages::common::Pass;
use crate::stages::common::state::FrameState;
use crate::stages::search::shift::{
    BlindReason, DefectSurvey, HaltedFrame, ReferenceManager, hot_pixel_weight,
};
use crate::stages::search::whiten::WARM_UP_FRAMES;

/// A warm-up ends after this many frames, even if cloud or lost frames have left it too few valid ones.
const MAX_WARM_UP_FRAMES: usize = 256;
/// With fewer frames than this, there is no template to subtract.
const MIN_SEQUENCE_FRAMES: usize = 3;

/// A frame of the warm-up that is in the history, and waits for its search pass.
struct HistoryFrame {
    origin: FrameOrigin,
    image: Arc<RawImage>,
    /// -1 if it has none to itself.
    slot: i32,
    state: FrameState,
    registration: Option<FrameRegistration>,
}

/// A frame of the warm-up that waits for those before it.
#[expect(clippy::large_enum_variant, reason = "there are only a handful")]
enum WarmUpFrame {
    InHistory(HistoryFrame),
    Skipped(FrameRecord),
}

impl SequenceProcessor<'_, '_> {
    /// Shows the stages the first frames, and leaves those in the queue.
    pub(super) fn scan_for_hot_pixels(&mut self) -> Result<()> {
        let frames = iter::from_fn(|| self.scheduler.next_without_snapshot().transpose());
        let frames: Vec<QueuedFrame> = frames.take(WARM_UP_FRAMES).collect::<Result<_>>()?;
        self.state.first_index = frames.first().map_or(0, |frame| frame.origin.index);
        self.state.timebase = FrameTimebase::of(frames.iter().map(|frame| &frame.origin));
        self.state.sampler = FrameSampler::starting_with(frames.iter().map(|frame| &frame.origin));
        let readable = frames.iter().filter_map(|frame| Some((frame.image.as_ref().ok()?, &frame.origin)));
        if self.chain.shift.as_ref().is_some_and(|shift| shift.config.mask_hot_pixels) {
            self.survey_defects(readable.clone())?;
        }
        for (earlier, (image, origin)) in (0..).zip(readable) {
            let mut job = self.job(image, Pass::HotPixelScan, origin);
            job.params.hot_pixel_weight = hot_pixel_weight(earlier);
            self.run_alone(job)?;
        }
        self.scheduler.queue.put_back(frames.into_iter());
        Ok(())
    }

    /// Has the host measure how sharp the stars are, and find the defects that are larger than a pixel.
    fn survey_defects<'f>(
        &mut self,
        mut frames: impl DoubleEndedIterator<Item = (&'f Arc<RawImage>, &'f FrameOrigin)>,
    ) -> Result<()> {
        let Some((image, origin)) = frames.next() else { return Ok(()) };
        let mut survey = self.examine_unmasked(image, origin, |manager, frame| {
            DefectSurvey::new(frame, manager.measure_sharpness(frame)?)
        })?;
        while let Some((image, origin)) = frames.next_back().filter(|_| survey.wants_more()) {
            self.examine_unmasked(image, origin, |_, frame| {
                survey.add(frame);
                Ok(())
            })?;
        }
        self.state.defects = survey.finish();
        debug!(pixels = self.state.defects.pixels.len(), "the sensor's defects are measured");
        self.executor.set_defects(&self.state.defects.pixels)
    }

    /// Shows the host a frame with none of its pixels masked. Without a reference, it halts the stages.
    fn examine_unmasked<T: Send>(
        &mut self,
        image: &Arc<RawImage>,
        origin: &FrameOrigin,
        examine: impl FnOnce(&mut ReferenceManager, HaltedFrame) -> Result<T> + Send,
    ) -> Result<T> {
        let job = self.job(image, Pass::FillHistory, origin);
        let PassResult { state, .. } = self.run_alone(job.clone())?;
        self.examine_halt(&job, origin, &state, examine)
    }

    /// Puts the first frames into the history, and then searches each against the others.
    pub(super) fn warm_up(&mut self) -> Result<()> {
        let (mut waiting, mut filled, mut is_overcast) = (Vec::new(), 0, false);
        while filled < self.warm_up_length(waiting.len() == filled) && waiting.len() < MAX_WARM_UP_FRAMES {
            let next =
                if filled == 0 { self.next_frame()? } else { self.scheduler.next_without_snapshot()? };
            let frame = match next {
                Some(frame) => frame,
                None if self.continue_after_pause() => continue,
                None => break,
            };
            match self.add_to_history(frame, filled)? {
                // No record has to come before this one, so a night that starts clouded is reported as it goes.
                Some(WarmUpFrame::Skipped(record)) if filled == 0 => self.scheduler.deliver(record, None)?,
                Some(frame) => {
                    filled += usize::from(matches!(frame, WarmUpFrame::InHistory(_)));
                    waiting.push(frame);
                }
                // Stars have come out, so it was cloud that hid them.
                None => is_overcast = self.state.reference_manager.awaits_stars(),
            }
        }
        let is_short =
            self.chain.whiten.is_some() && filled < MIN_SEQUENCE_FRAMES.min(self.warm_up_length(false));
        self.state.is_warmed_up = true;
        waiting.into_iter().try_for_each(|frame| {
            let record = match frame {
                WarmUpFrame::Skipped(record) => record,
                WarmUpFrame::InHistory(HistoryFrame { origin, state, .. }) if is_overcast => {
                    self.records.blind(origin, BlindReason::NoStars, &state)
                }
                WarmUpFrame::InHistory(HistoryFrame { origin, state, registration, .. }) if is_short => {
                    self.records.registered(origin, FrameStatus::Short, &state, registration)
                }
                WarmUpFrame::InHistory(frame) => return self.search_warm_up_frame(frame),
            };
            self.scheduler.deliver(record, None)
        })
    }

    /// How many frames the warm-up takes. If it `may_wait` for stars, it does so for the length of the history.
    fn warm_up_length(&self, may_wait: bool) -> usize {
        let room = self.chain.whiten.as_ref().map_or(WARM_UP_FRAMES, |whiten| whiten.config.history as usize);
        if may_wait && self.state.reference_manager.awaits_stars() { room } else { room.min(WARM_UP_FRAMES) }
    }

    /// Registers a frame and puts it into the history, after so many others. Returns `None` if it starts a new sequence.
    fn add_to_history(&mut self, frame: QueuedFrame, earlier: usize) -> Result<Option<WarmUpFrame>> {
        let image = match &frame.image {
            Ok(image) => Arc::clone(image),
            Err(status) => {
                return Ok(Some(WarmUpFrame::Skipped(self.records.skipped(frame.origin, *status))));
            }
        };
        // A wait for stars may outlast the slots. The frames beyond them pass through the last, and are searched as
        // those after a warm-up are.
        let slots =
            self.chain.whiten.as_ref().map_or(WARM_UP_FRAMES, |whiten| whiten.config.slots() as usize);
        let slot = if earlier < slots { earlier as i32 } else { -1 };
        let mut job = self.job(&image, Pass::FillHistory, &frame.origin);
        job.params.warm_up = earlier.min(slots - 1) as i32;
        let result = self.run_alone(job.clone())?;
        Ok(Some(match self.resolve_halts(job, &frame.origin, result)? {
            RegistrationOutcome::Registered(PassResult { state, .. }) => {
                let registration = self.registration(&state);
                WarmUpFrame::InHistory(HistoryFrame {
                    origin: frame.origin,
                    image,
                    slot,
                    state,
                    registration,
                })
            }
            RegistrationOutcome::Blind(reason, state) => {
                // With nothing in the history it is reported at once, and the live page can show what hides the stars.
                let raw = (earlier == 0 && self.scheduler.control.wants_preview()).then_some(image);
                WarmUpFrame::Skipped(FrameRecord { raw, ..self.records.blind(frame.origin, reason, &state) })
            }
            RegistrationOutcome::NewField(_) if frame.origin.index > self.state.first_index => {
                self.end_before(frame);
                return Ok(None);
            }
            RegistrationOutcome::NewField(state) => {
                WarmUpFrame::Skipped(self.records.blind(frame.origin, BlindReason::UnknownField, &state))
            }
        }))
    }

    fn search_warm_up_frame(&mut self, frame: HistoryFrame) -> Result<()> {
        let HistoryFrame { origin, image, slot, registration, .. } = frame;
        let mut job = self.search_job(&image, &origin);
        job.params.warm_up = slot;
        if let Some(FrameRegistration { pose, .. }) = registration {
            // The reference may have changed since the frame entered the history.
            job.params = self.state.reference_manager.hint_for(self.layout.shape, pose).given_to(job.params);
        }
        let (result, raw) = (self.run_alone(job.clone())?, job.raw());
        match self.resolve_halts(job, &origin, result)? {
            RegistrationOutcome::Registered(result) => {
                self.deliver(origin, &image, PassResult { timings: None, ..result }, raw)
            }
            RegistrationOutcome::Blind(reason, state) => self.skip_blind(origin, reason, &state, raw),
            RegistrationOutcome::NewField(state) => {
                self.skip_blind(origin, BlindReason::UnknownField, &state, raw)
            }
        }
    }
}
