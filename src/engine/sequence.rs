//! Processes one sequence: a run of frames of one size that show one field.
//!
//! The first frames are the *warm-up*. They pass through the stages three times: to find the hot pixels, to
//! fill the template's history, and then to be searched, each against the others. Later frames pass once,
//! unless `shift` halts the executor for the host to recover the registration.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{iter, mem};

use anyhow::{Result, ensure};
use tracing::{debug, info};

use super::Engine;
use super::executor::{Executor, FramePass, PassResult};
use super::queue::QueuedFrame;
use super::records::RecordBuilder;
use super::scheduler::FrameScheduler;
use super::snapshot::{FrameTimebase, SavedSequence, SequenceState};
use crate::core::buffer::zeroed;
use crate::core::frame::{FrameOrigin, FrameRecord, FrameStatus, Pose, RawImage, SampleEncoding, SampleType};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::core::trace;
use crate::stages::common::Pass;
use crate::stages::common::distortion::Distortion;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::state::{FrameParams, FrameState, RegistrationStatus};
use crate::stages::search::SearchChain;
use crate::stages::search::shift::{PixelValueRange, RecoveryAction, hot_pixel_weight};
use crate::stages::search::stack::StackSearch;

/// The noise of rounding to whole steps: one over the root of 12.
const ROUNDING_NOISE: f32 = 0.29;
/// Frames that fill the history before any is searched.
const WARM_UP_FRAMES: usize = 8;
/// A warm-up ends after this many frames, even if cloud or lost frames have left it too few valid ones.
const MAX_WARM_UP_FRAMES: usize = 256;
/// With fewer frames than this, there is no template to subtract.
const MIN_SEQUENCE_FRAMES: usize = 3;

/// How a frame's pass ended, after any halts.
#[expect(clippy::large_enum_variant, reason = "nearly every frame is registered")]
enum RegistrationOutcome {
    Registered(PassResult),
    /// The frame is clouded or saturated.
    Clouded,
    NewField,
}

/// A frame of the warm-up that waits for its search pass, or for its record.
#[expect(clippy::large_enum_variant, reason = "there are only a handful")]
enum WarmUpFrame {
    InHistory { origin: FrameOrigin, image: Arc<RawImage>, slot: i32, state: FrameState, pose: Option<Pose> },
    Skipped(FrameOrigin, FrameStatus),
}

impl WarmUpFrame {
    fn into_clouded(self) -> Self {
        match self {
            Self::InHistory { origin, .. } => Self::Skipped(origin, FrameStatus::Blind),
            skipped => skipped,
        }
    }
}

/// Feeds one sequence's frames to an executor, and turns the results into records.
pub struct SequenceProcessor<'a, 'feed> {
    engine: &'a Engine<'a>,
    chain: &'a SearchChain,
    scheduler: &'a mut FrameScheduler<'feed>,
    /// The layout of the image that `shift` registers.
    layout: ImageLayout,
    executor: Box<dyn Executor>,
    records: RecordBuilder,
    state: SequenceState,
    /// Whether a stage between `calibrate` and `shift` gives the pixels another range of values.
    is_rescaled: bool,
    has_searched: bool,
}

impl<'a, 'feed> SequenceProcessor<'a, 'feed> {
    /// Allocates the stages.
    pub fn new(
        engine: &'a Engine,
        layouts: &StageLayouts,
        scheduler: &'a mut FrameScheduler<'feed>,
    ) -> Result<Self> {
        Ok(Self {
            engine,
            chain: &engine.plan.search,
            layout: layouts.searched(),
            executor: engine.executor(layouts)?,
            records: RecordBuilder::new(scheduler.sequence, layouts),
            scheduler,
            state: SequenceState::new(&engine.plan.search),
            is_rescaled: engine.plan.rescales_before_shift(),
            has_searched: false,
        })
    }

    /// Processes frames until the sequence ends, from its start or from where it was `saved`.
    pub fn run(mut self, saved: Option<SavedSequence>) -> Result<()> {
        if let Some(SavedSequence { state, stage_memory, .. }) = saved {
            let fits = stage_memory.len() == self.executor.persistent_bytes();
            ensure!(fits, "the checkpoint's history does not fit this pipeline");
            self.executor.restore(&stage_memory)?;
            self.executor.set_reference_stars(state.reference_manager.reference_stars())?;
            self.state = state;
        } else if !self.state.is_warmed_up {
            self.scan_for_hot_pixels()?;
        }
        if !self.state.is_warmed_up {
            self.warm_up()?;
        }
        self.search_remaining_frames()
    }

    /// Shows the stages the first frames, and leaves those in the queue.
    fn scan_for_hot_pixels(&mut self) -> Result<()> {
        let frames = iter::from_fn(|| self.scheduler.next_without_snapshot().transpose());
        let frames: Vec<QueuedFrame> = frames.take(WARM_UP_FRAMES).collect::<Result<_>>()?;
        self.state.first_index = frames.first().map_or(0, |frame| frame.origin.index);
        self.state.timebase = FrameTimebase::of(frames.iter().map(|frame| &frame.origin));
        let readable = frames.iter().filter_map(|frame| Some((frame.image.as_ref().ok()?, &frame.origin)));
        for (earlier, (image, origin)) in (0..).zip(readable) {
            let mut job = self.job(image, Pass::HotPixelScan, origin);
            job.params.hot_pixel_weight = hot_pixel_weight(earlier);
            self.run_alone(job)?;
        }
        self.scheduler.queue.put_back(frames.into_iter());
        Ok(())
    }

    /// Puts the first frames into the history, and then searches each against the others.
    fn warm_up(&mut self) -> Result<()> {
        let (mut waiting, mut filled) = (Vec::new(), 0);
        while filled < self.warm_up_length()
            && waiting.len() < MAX_WARM_UP_FRAMES
            && let Some(frame) =
                if filled == 0 { self.next_frame()? } else { self.scheduler.next_without_snapshot()? }
        {
            match self.add_to_history(frame, filled as i32)? {
                // No record has to come before this one, so a night that starts clouded is reported as it goes.
                Some(WarmUpFrame::Skipped(origin, status)) if filled == 0 => {
                    self.skip(origin, status, None)?
                }
                Some(frame) => {
                    filled += usize::from(matches!(frame, WarmUpFrame::InHistory { .. }));
                    waiting.push(frame);
                }
                // Stars have come out, so it was cloud that hid them.
                None if self.state.reference_manager.is_starless() => {
                    waiting = waiting.into_iter().map(WarmUpFrame::into_clouded).collect()
                }
                None => {}
            }
        }
        let is_short = self.chain.whiten.is_some() && filled < MIN_SEQUENCE_FRAMES.min(self.warm_up_length());
        self.state.is_warmed_up = true;
        waiting.into_iter().try_for_each(|frame| self.search_warm_up_frame(frame, is_short))
    }

    /// How many frames the warm-up takes. Without stars, it waits for some as long as the history has room.
    fn warm_up_length(&self) -> usize {
        let room = self.chain.whiten.as_ref().map_or(WARM_UP_FRAMES, |whiten| whiten.config.history as usize);
        if self.state.reference_manager.is_starless() { room } else { room.min(WARM_UP_FRAMES) }
    }

    /// Registers a frame and puts it into `slot` of the history. Returns `None` if it starts a new sequence.
    fn add_to_history(&mut self, frame: QueuedFrame, slot: i32) -> Result<Option<WarmUpFrame>> {
        let image = match &frame.image {
            Ok(image) => Arc::clone(image),
            Err(status) => return Ok(Some(WarmUpFrame::Skipped(frame.origin, *status))),
        };
        let mut job = self.job(&image, Pass::FillHistory, &frame.origin);
        job.params.warm_up = slot;
        let result = self.run_alone(job.clone())?;
        Ok(Some(match self.resolve_halts(job, &frame.origin, result)? {
            RegistrationOutcome::Registered(PassResult { mut state, .. }) => {
                let pose = self.pose(&state);
                state.distortion = state.distortion.plus(1.0, &self.state.rebased);
                WarmUpFrame::InHistory { origin: frame.origin, image, slot, state, pose }
            }
            RegistrationOutcome::NewField if frame.origin.index > self.state.first_index => {
                self.end_before(frame);
                return Ok(None);
            }
            RegistrationOutcome::NewField | RegistrationOutcome::Clouded => {
                WarmUpFrame::Skipped(frame.origin, FrameStatus::Blind)
            }
        }))
    }

    fn search_warm_up_frame(&mut self, frame: WarmUpFrame, is_short: bool) -> Result<()> {
        match frame {
            WarmUpFrame::Skipped(origin, status) => self.skip(origin, status, None),
            WarmUpFrame::InHistory { origin, state, pose, .. } if is_short => self
                .scheduler
                .deliver(self.records.registered(origin, FrameStatus::Short, &state, pose), None),
            WarmUpFrame::InHistory { origin, image, slot, state, .. } => {
                let mut job = self.search_job(&image, &origin);
                let distortion_hint = state.distortion.plus(-1.0, &self.state.rebased);
                job.params =
                    FrameParams { warm_up: slot, hint: state.pose, distortion_hint, hinted: 1, ..job.params };
                let (result, raw) = (self.run_alone(job.clone())?, job.raw());
                match self.resolve_halts(job, &origin, result)? {
                    RegistrationOutcome::Registered(result) => {
                        self.deliver(origin, &image, PassResult { timings: None, ..result }, raw)
                    }
                    _ => self.skip(origin, FrameStatus::Blind, raw),
                }
            }
        }
    }

    /// Keeps the executor full. After a halt, the frames that were behind it did nothing, and are fed again.
    fn search_remaining_frames(&mut self) -> Result<()> {
        let mut in_flight: VecDeque<(QueuedFrame, Result<FramePass, FrameStatus>)> = VecDeque::new();
        loop {
            while let Some(frame) = self.next_behind(in_flight.len())? {
                let job = frame.image.as_ref().map_err(|status| *status).map(|image| {
                    let mut job = self.search_job(image, &frame.origin);
                    job.params.hot_pixel_weight =
                        hot_pixel_weight(frame.origin.index - self.state.first_index);
                    job
                });
                job.iter().try_for_each(|job| self.submit(job.clone()))?;
                in_flight.push_back((frame, job));
            }
            let (frame, job) = match in_flight.pop_front() {
                Some((frame, Ok(job))) => (frame, job),
                Some((frame, Err(status))) => {
                    self.skip(frame.origin, status, None)?;
                    continue;
                }
                None if self.continue_after_clock_step()? => continue,
                None => return self.search_stack(true),
            };
            let (result, raw, image) = (self.executor.collect()?, job.raw(), Arc::clone(&job.image));
            if result.state.halted() {
                let mut submitted = in_flight.iter().flat_map(|(_, job)| job);
                submitted.try_for_each(|_| self.executor.collect().map(drop))?;
                self.scheduler.queue.put_back(in_flight.drain(..).map(|(frame, _)| frame));
            }
            match self.resolve_halts(job, &frame.origin, result)? {
                RegistrationOutcome::Registered(result) => self.deliver(frame.origin, &image, result, raw)?,
                RegistrationOutcome::Clouded => self.skip(frame.origin, FrameStatus::Blind, raw)?,
                RegistrationOutcome::NewField => self.end_before(frame),
            }
        }
    }

    /// Takes the frame after a jump in time into the sequence, if its movers show that only the clock has jumped.
    fn continue_after_clock_step(&mut self) -> Result<bool> {
        // A frame that is turned down would have taken the place of one that `stack` has yet to search.
        let can_test = self.state.stack_search.is_none() && self.scheduler.clock.has_movers();
        let Some(frame) = can_test.then(|| self.scheduler.queue.take_after_jump()).flatten() else {
            return Ok(false);
        };
        if let Ok(image) = frame.image.clone() {
            let mut job = self.search_job(&image, &frame.origin);
            job.params.hot_pixel_weight = hot_pixel_weight(frame.origin.index - self.state.first_index);
            let (result, raw) = (self.run_alone(job.clone())?, job.raw());
            if let RegistrationOutcome::Registered(result) = self.resolve_halts(job, &frame.origin, result)? {
                let found = result.detections.iter().flatten().map(|found| self.layout.detection(*found));
                let pose = self.pose(&result.state).map(|pose| self.layout.pose(pose));
                if self.scheduler.clock.has_stepped_forward(&frame.origin, &Vec::from_iter(found), pose) {
                    return self.deliver(frame.origin, &image, result, raw).map(|()| true);
                }
            }
        }
        self.scheduler.queue.put_back([frame].into_iter());
        Ok(false)
    }

    /// The frame to follow those in flight. Only an empty executor waits for one.
    fn next_behind(&mut self, in_flight: usize) -> Result<Option<QueuedFrame>> {
        match in_flight {
            0 => self.next_frame(),
            _ if in_flight < self.executor.depth().min(self.frames_until_stack_search()) => {
                self.scheduler.try_next(self.executor.persistent_bytes())
            }
            _ => Ok(None),
        }
    }

    /// Waits for a frame while none is in flight, and saves the sequence if a snapshot is due.
    fn next_frame(&mut self) -> Result<Option<QueuedFrame>> {
        let is_on_cpu = self.engine.is_on_cpu();
        let Self { scheduler, executor, state, layout, .. } = self;
        let bytes = executor.persistent_bytes();
        scheduler.next(bytes, &mut || {
            let mut stage_memory = zeroed(bytes)?;
            executor.save(&mut stage_memory)?;
            Ok(Some(SavedSequence { shape: layout.input, is_on_cpu, state: state.clone(), stage_memory }))
        })
    }

    /// Runs a frame again, as the reference manager advises, until it no longer halts the executor.
    fn resolve_halts(
        &mut self,
        mut job: FramePass,
        origin: &FrameOrigin,
        mut result: PassResult,
    ) -> Result<RegistrationOutcome> {
        let mut guesses = None;
        while result.state.halted() {
            self.state.halted = true;
            let state = result.state;
            debug!(frame = origin.index, registration = ?state.registration, "the stages have halted");
            let range = self.pixel_range(&job);
            let image = ImageView::new(self.executor.halted_image()?, self.layout.shape);
            let manager = &mut self.state.reference_manager;
            let (action, hint) = match state.registration {
                RegistrationStatus::BLIND => (manager.on_clouded(image, &state), state.pose),
                RegistrationStatus::STALE => {
                    (manager.on_stale(image, &state, range, origin.index), state.pose)
                }
                _ => match guesses
                    .get_or_insert_with(|| manager.candidate_poses(image, &state).into_iter())
                    .next()
                {
                    Some(guess) => (RecoveryAction::Retry, guess),
                    None => (manager.on_lost(image, &state, origin.index), state.pose),
                },
            };
            let distortion_hint = match action {
                RecoveryAction::Blind => return Ok(RegistrationOutcome::Clouded),
                RecoveryAction::NewField => return Ok(RegistrationOutcome::NewField),
                RecoveryAction::Retry => state.distortion,
                RecoveryAction::Rebase => {
                    self.run_alone(self.job(&job.image, Pass::Rebase, origin))?;
                    self.state.rebased = self.state.rebased.plus(1.0, &state.distortion);
                    Distortion::default()
                }
            };
            self.executor.set_reference_stars(self.state.reference_manager.reference_stars())?;
            let fresh = self.job(&job.image, job.pass, origin).params;
            job.params =
                FrameParams { warm_up: job.params.warm_up, hint, distortion_hint, hinted: 1, ..fresh };
            result = self.run_alone(job.clone())?;
        }
        self.state.reference_manager.clear_failures();
        Ok(RegistrationOutcome::Registered(result))
    }

    /// The frame's encoding, as far as it says anything of the values that reach `shift`.
    fn encoding(&self, image: &RawImage) -> SampleEncoding {
        if self.is_rescaled { SampleEncoding::plain(SampleType::F32) } else { image.encoding }
    }

    fn pixel_range(&self, FramePass { image, masters, .. }: &FramePass) -> PixelValueRange {
        let (step, largest) = (self.encoding(image).step(), self.encoding(image).largest());
        let calibrated = masters.as_ref().map(|masters| masters.calibrated_limit(largest));
        PixelValueRange { step, largest: calibrated.unwrap_or(largest) }
    }

    fn job(&self, image: &Arc<RawImage>, pass: Pass, origin: &FrameOrigin) -> FramePass {
        let (index, moment) = (origin.index, self.state.timebase.time_in_frames(origin));
        let reference = self.state.reference_manager.reference(index);
        let rounding = ROUNDING_NOISE * self.encoding(image).step();
        let noise_floor = (rounding / self.layout.bin as f32).max(4.0 * reference.quantum).max(1e-30);
        let params =
            FrameParams { reference, index, moment, warm_up: -1, noise_floor, ..FrameParams::default() };
        // A frame that has none was refused as it left the feed.
        let masters =
            self.chain.calibrate.as_ref().and_then(|stage| stage.config.masters_for(origin).ok()?);
        FramePass { pass, params, masters, ..FramePass::plain(image) }
    }

    fn search_job(&self, image: &Arc<RawImage>, origin: &FrameOrigin) -> FramePass {
        let is_previewed = self.scheduler.control.wants_preview();
        let is_sampled = |interval| !self.has_searched || origin.index.is_multiple_of(interval);
        FramePass {
            keeps_image: self.engine.images || is_previewed,
            keeps_raw: is_previewed || self.engine.raw_frame_interval.is_some_and(is_sampled),
            ..self.job(image, Pass::Search, origin)
        }
    }

    fn submit(&mut self, mut job: FramePass) -> Result<()> {
        job.params.resume = mem::take(&mut self.state.halted).into();
        self.executor.submit(&job)
    }

    fn run_alone(&mut self, job: FramePass) -> Result<PassResult> {
        self.submit(job)?;
        self.executor.collect()
    }

    fn pose(&self, state: &FrameState) -> Option<Pose> {
        self.chain.shift.is_some().then(|| self.state.reference_manager.pose(self.layout.shape, state))
    }

    /// Sends on the record of a frame that has been through every stage.
    fn deliver(
        &mut self,
        mut origin: FrameOrigin,
        image: &RawImage,
        result: PassResult,
        raw: Option<Arc<RawImage>>,
    ) -> Result<()> {
        let (pose, star_sigma, timings) = (self.pose(&result.state), result.state.star_sigma, result.timings);
        self.has_searched = true;
        self.state.solver.solve_if_due(&self.engine.plan.sky, &mut origin, image, pose);
        let mut record = FrameRecord { raw, ..self.records.searched(origin, result, pose) };
        self.scheduler.clock.check(&mut record);
        if let (Some(stack), Some(search), Some(pose)) =
            (&self.chain.stack, &mut self.state.stack_search, pose)
            && let Some(stored) = record.stage_output.iter().find(|output| output.stage == stack.index)
        {
            search.add(&record.origin, pose, star_sigma, &stored.words)?;
        }
        self.scheduler.deliver_checked(record, timings)?;
        if self.frames_until_stack_search() == 0 { self.search_stack(false) } else { Ok(()) }
    }

    fn skip(&mut self, origin: FrameOrigin, status: FrameStatus, raw: Option<Arc<RawImage>>) -> Result<()> {
        self.scheduler.deliver(FrameRecord { raw, ..self.records.skipped(origin, status) }, None)
    }

    fn frames_until_stack_search(&self) -> usize {
        self.state.stack_search.as_ref().map_or(usize::MAX, StackSearch::frames_until_search)
    }

    /// Runs the velocity search over the stored frames. The executor runs empty for it, twice per window.
    fn search_stack(&mut self, is_last: bool) -> Result<()> {
        let (Some(search), Some(frames)) = (&mut self.state.stack_search, self.executor.frame_store()) else {
            return Ok(());
        };
        let found = trace::in_span("stack", None, || search.search(&*frames, &self.layout, is_last))?;
        found.map_or(Ok(()), |found| self.scheduler.deliver_stacked(found))
    }

    fn end_before(&mut self, frame: QueuedFrame) {
        let FrameOrigin { index, source, .. } = &frame.origin;
        info!(frame = *index, "a new sequence starts at {source}: it shows another field, or another sky");
        self.scheduler.queue.end_sequence_before(frame);
    }
}
