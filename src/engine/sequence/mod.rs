//! Processes one sequence: a run of frames of one size that show one field.
//!
//! After the [`warm_up`], each frame passes through the stages once, unless `shift` halts the executor for the
//! host to recover the registration.

mod warm_up;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tracing::{debug, info};

use super::Engine;
use super::executor::{Executor, FramePass, PassResult};
use super::queue::QueuedFrame;
use super::records::{FrameRegistration, RecordBuilder};
use super::scheduler::{FrameScheduler, RunningSequence};
use super::snapshot::{SavedSequence, SequenceState};
use crate::backend::cpu;
use crate::core::frame::{FrameOrigin, FrameRecord, FrameStatus, RawImage, SampleEncoding, SampleType};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::core::trace;
use crate::core::trail::StreakPatches;
use crate::orbits::Ephemeris;
use crate::stages::common::Pass;
use crate::stages::common::image_view::ImageView;
use crate::stages::common::state::{FrameParams, FrameState};
use crate::stages::search::SearchChain;
use crate::stages::search::shift::{
    BlindReason, HaltedFrame, PixelValueRange, RecoveryAction, ReferenceManager, hot_pixel_weight,
};
use crate::stages::search::stack::StackSearch;

/// The noise of rounding to whole steps: one over the root of 12.
const ROUNDING_NOISE: f32 = 0.29;
/// After a longer pause it is another night.
const MAX_PAUSE_SECONDS: f64 = 12.0 * 3600.0;

/// How a frame's pass ended, after any halts.
enum RegistrationOutcome {
    Registered(PassResult),
    Blind(BlindReason, FrameState),
    NewField(FrameState),
}

/// Feeds one sequence's frames to an executor, and turns the results into records.
pub struct SequenceProcessor<'a, 'feed> {
    engine: &'a Engine<'a>,
    chain: &'a SearchChain,
    scheduler: &'a mut FrameScheduler<'feed>,
    /// The known objects that `stack` looks for.
    ephemeris: &'a mut Ephemeris,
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
        ephemeris: &'a mut Ephemeris,
    ) -> Result<Self> {
        Ok(Self {
            engine,
            chain: &engine.plan.search,
            layout: layouts.searched(),
            executor: engine.executor(layouts)?,
            records: RecordBuilder::new(scheduler.sequence, layouts),
            scheduler,
            ephemeris,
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
            self.executor.set_defects(&state.defects.pixels)?;
            self.state = state;
        } else if !self.state.is_warmed_up {
            self.scan_for_hot_pixels()?;
        }
        self.state.predictor.configure(&self.engine.plan.sky);
        if !self.state.is_warmed_up {
            self.warm_up()?;
        }
        self.search_remaining_frames()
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
                    self.scheduler.deliver(self.records.skipped(frame.origin, status), None)?;
                    continue;
                }
                None if self.continue_after_pause() => continue,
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
                RegistrationOutcome::Blind(reason, state) => {
                    self.skip_blind(frame.origin, reason, &state, raw)?
                }
                RegistrationOutcome::NewField(_) => self.end_before(frame),
            }
        }
    }

    /// Takes the frame after a pause into the sequence, if its stars can tell whether it shows the same field.
    fn continue_after_pause(&mut self) -> bool {
        self.state.reference_manager.knows_field() && self.scheduler.queue.ignore_pause(MAX_PAUSE_SECONDS)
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
                let pose = self.registration(&result.state).map(|found| self.layout.pose(found.pose));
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
                self.scheduler.try_next()
            }
            _ => Ok(None),
        }
    }

    /// Waits for a frame while none is in flight, and saves the sequence if a snapshot is due.
    fn next_frame(&mut self) -> Result<Option<QueuedFrame>> {
        self.scheduler.next(Some(RunningSequence {
            shape: self.layout.input,
            is_on_cpu: self.engine.is_on_cpu(),
            state: &self.state,
            executor: &mut *self.executor,
        }))
    }

    /// Runs a frame again, as the reference manager advises, until it no longer halts the executor.
    fn resolve_halts(
        &mut self,
        mut job: FramePass,
        origin: &FrameOrigin,
        mut result: PassResult,
    ) -> Result<RegistrationOutcome> {
        let (first, mut search) = (job.params, None);
        while result.state.halted() {
            let state = result.state;
            let action = self
                .examine_halt(&job, origin, &state, |manager, frame| manager.on_halt(frame, &mut search))?;
            debug!(frame = origin.index, registration = ?state.registration, "the stages have halted");
            self.executor.set_reference_stars(self.state.reference_manager.reference_stars())?;
            let FrameParams { reference, noise_floor, difference_noise_floor, .. } =
                self.job(&job.image, job.pass, origin).params;
            // The frame has already given its evidence of hot pixels.
            let again = FrameParams {
                reference,
                noise_floor,
                difference_noise_floor,
                hot_pixel_weight: 0,
                ..job.params
            };
            job.params = match action {
                RecoveryAction::Blind(reason) => return Ok(RegistrationOutcome::Blind(reason, state)),
                RecoveryAction::NewField => return Ok(RegistrationOutcome::NewField(state)),
                RecoveryAction::Retry(hint) => hint.given_to(again),
                RecoveryAction::Rebase(hint) => {
                    self.run_alone(self.job(&job.image, Pass::Rebase, origin))?;
                    hint.given_to(again)
                }
                RecoveryAction::Accept => FrameParams { resets_usual: 1, ..again },
                RecoveryAction::Hold => FrameParams { is_held: 1, hot_pixel_weight: 0, ..first },
            };
            result = self.run_alone(job.clone())?;
        }
        self.state.reference_manager.on_registered(&result.state, origin.exposure);
        Ok(RegistrationOutcome::Registered(result))
    }

    /// Shows the reference manager the frame that has halted the executor.
    fn examine_halt<T: Send>(
        &mut self,
        job: &FramePass,
        origin: &FrameOrigin,
        state: &FrameState,
        examine: impl FnOnce(&mut ReferenceManager, HaltedFrame) -> Result<T> + Send,
    ) -> Result<T> {
        self.state.halted = true;
        let (range, exposure) = (self.pixel_range(job), origin.exposure);
        let image = ImageView::new(self.executor.halted_image()?, self.layout.shape);
        cpu::in_pool(|| {
            examine(&mut self.state.reference_manager, HaltedFrame { image, state, range, exposure })
        })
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
        let noise_floor = (rounding / self.layout.bin as f32)
            .max(4.0 * reference.quantum)
            .max(self.state.reference_manager.noise_floor())
            .max(1e-30);
        let difference_noise_floor =
            noise_floor.max(self.encoding(image).lost_noise / self.layout.bin as f32);
        let params = FrameParams {
            reference,
            index,
            moment,
            warm_up: -1,
            noise_floor,
            difference_noise_floor,
            defect_pixels: self.state.defects.pixels.len() as u32,
            defect_scale: self.state.defects.scale_for(origin.exposure),
            ..FrameParams::default()
        };
        FramePass { pass, params, masters: self.chain.masters_for(origin), ..FramePass::plain(image) }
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

    fn registration(&self, state: &FrameState) -> Option<FrameRegistration> {
        let manager = self.chain.shift.as_ref().map(|_| &self.state.reference_manager)?;
        Some(FrameRegistration {
            pose: manager.pose(self.layout.shape, state),
            stars: manager.stars_in(state),
        })
    }

    /// Sends on the record of a frame that has been through every stage.
    fn deliver(
        &mut self,
        mut origin: FrameOrigin,
        image: &Arc<RawImage>,
        result: PassResult,
        raw: Option<Arc<RawImage>>,
    ) -> Result<()> {
        let (registration, timings) = (self.registration(&result.state), result.timings);
        let pose = registration.map(|registration| registration.pose);
        let state = result.state;
        self.has_searched = true;
        self.state.solve_field.solve_if_due(&self.engine.plan.sky, &mut origin, image, pose);
        let mut record = FrameRecord { raw, ..self.records.searched(origin, result, registration) };
        if self.engine.raw_frame_interval.is_some()
            && let Some((detections, seen)) = record.detections.as_ref().zip(record.conditions)
        {
            record.streaks = StreakPatches::of_frame(image, detections, self.layout.bin, seen.noise);
        }
        self.scheduler.clock.check(&mut record);
        let stars = self.state.reference_manager.reference_stars();
        let has_magnitudes = self.state.calibrator.may_give_magnitudes(&self.engine.plan.sky, &record);
        let sample = self.state.sampler.sample(self.chain, &mut record, &state, image, stars, has_magnitudes);
        self.match_stars(&mut record, image);
        if let (Some(stack), Some(search), Some(pose)) =
            (&self.chain.stack, &mut self.state.stack_search, pose)
            && let Some(stored) = record.stage_output.iter().find(|output| output.stage == stack.index)
        {
            search.add(&record.origin, pose, state.star_sigma, &stored.words)?;
            if !self.ephemeris.is_empty() || stack.config.sky_motion.is_some() {
                self.state.predictor.observe(&record);
            }
        }

        self.scheduler.deliver_checked(record, sample, timings)?;
        if self.frames_until_stack_search() == 0 { self.search_stack(false) } else { Ok(()) }
    }

    /// Gives a record its zero point, and now and then a new plate solution.
    fn match_stars(&mut self, record: &mut FrameRecord, image: &RawImage) {
        let calibrate = |origin: &FrameOrigin, pixels: &mut [f32]| {
            self.chain.masters_for(origin).inspect(|masters| masters.correct_from(0, pixels));
        };
        self.state.calibrator.observe(&self.engine.plan.sky, record, image, calibrate);
        // The stars were measured in other units than the detections.
        record.calibration.zero_point.take_if(|_| self.is_rescaled);
    }

    fn skip_blind(
        &mut self,
        origin: FrameOrigin,
        reason: BlindReason,
        state: &FrameState,
        raw: Option<Arc<RawImage>>,
    ) -> Result<()> {
        self.scheduler.deliver(FrameRecord { raw, ..self.records.blind(origin, reason, state) }, None)
    }

    fn frames_until_stack_search(&self) -> usize {
        self.state.stack_search.as_ref().map_or(usize::MAX, StackSearch::frames_until_search)
    }

    /// Runs the velocity search over the stored frames. The executor runs empty for it, twice per window.
    fn search_stack(&mut self, is_last: bool) -> Result<()> {
        let (Some(search), Some(frames)) = (&mut self.state.stack_search, self.executor.frame_store()) else {
            return Ok(());
        };
        let sky_motion = self.chain.stack.as_ref().and_then(|stack| stack.config.sky_motion);
        let predict = &mut |ends| self.state.predictor.targets(ends, self.ephemeris, sky_motion);
        let search = || cpu::in_pool(|| search.search(&*frames, &self.layout, is_last, predict));
        let found = trace::in_span("stack", None, search)?;
        found.iter().for_each(|found| self.state.predictor.drop_before(found.since));
        found.map_or(Ok(()), |found| self.scheduler.deliver_stacked(found))
    }

    fn end_before(&mut self, frame: QueuedFrame) {
        let FrameOrigin { index, source, .. } = &frame.origin;
        info!(frame = *index, "a new sequence starts at {source}: it shows another field, or another sky");
        self.scheduler.queue.end_sequence_before(frame);
    }
}
