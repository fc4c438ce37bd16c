//! One sequence: its opening, its steady flow, and the halts in between.

mod halts;
mod opening;
mod stacking;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::info;

use self::halts::RegistrationOutcome;
use super::Engine;
use super::boundaries::QueuedFrame;
use super::conveyor::FrameScheduler;
use super::executor::{self, Executor, FramePass, PassResult};
use super::records::RecordBuilder;
use super::snapshot::SavedSequence;
use super::tempo::FrameTimebase;
use crate::core::frame::{FrameOrigin, FrameRecord, FrameStatus, Pose, RawImage, SampleEncoding, SampleType};
use crate::core::layout::{ImageLayout, StageLayouts};
use crate::sinks::report;
use crate::sky::{self, PlateSolver};
use crate::stages::Config;
use crate::stages::common::distortion::Distortion;
use crate::stages::common::state::{FrameParams, FrameState};
use crate::stages::common::{ImageAccess, Pass};
use crate::stages::search::shift::{ReferenceManager, hot_pixel_weight};
use crate::stages::search::stack::StackSearch;
use crate::stages::search::{calibrate, shift};

/// The noise of rounding to whole steps: one over the root of 12.
const ROUNDING_NOISE: f32 = 0.29;

/// What the host remembers of a sequence from frame to frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct SequenceState {
    #[serde(rename = "guide")]
    reference_manager: ReferenceManager,
    /// The index of its first frame.
    first: u64,
    tempo: FrameTimebase,
    /// Whether its opening is over.
    flowing: bool,
    /// The bends that new references have taken up. An opening frame may be primed before one and searched after.
    rebased: Distortion,
    halted: bool,
    solver: PlateSolver,
    #[serde(default, rename = "stacker")]
    stack_search: Option<StackSearch>,
}

/// The stages and the history of one sequence.
pub struct SequenceProcessor<'a, 'feed> {
    scheduler: &'a mut FrameScheduler<'feed>,
    layout: ImageLayout,
    line: Box<dyn Executor>,
    recorder: RecordBuilder,
    course: SequenceState,
    calibration: Option<&'a calibrate::Config>,
    /// Whether a stage between `calibrate` and `shift` gives the pixels another range of values.
    is_rescaled: bool,
    /// Whether there is a `shift`.
    follows: bool,
    /// `whiten.history`, if there is that stage.
    history: Option<usize>,
    /// The place of `stack` in the plan.
    stack: Option<usize>,
    keeps_images: bool,
    /// Whether there is a report, which takes its picture of the field from one of a few raw frames.
    is_reported: bool,
    has_searched: bool,
    sky: &'a sky::Config,
}

impl<'a, 'feed> SequenceProcessor<'a, 'feed> {
    /// Allocates the stages.
    pub fn new(
        engine: &Engine<'a>,
        layouts: &StageLayouts,
        scheduler: &'a mut FrameScheduler<'feed>,
    ) -> Result<Self> {
        let (mut calibration, mut shift, mut history) = (None, None, None);
        let (mut is_rescaled, mut stack) = (false, None);
        for (place, stage) in engine.plan.stages.iter().enumerate() {
            match stage {
                Config::Calibrate(config) => calibration = Some(config),
                Config::Shift(config) => shift = Some(config),
                Config::Whiten(config) => history = Some(config.history as usize),
                Config::Stack(config) => stack = Some((place, config)),
                Config::Inject(_) => {}
                other => is_rescaled |= shift.is_none() && other.image_access() != ImageAccess::Reads,
            }
        }
        let reference_manager = ReferenceManager::new(shift.unwrap_or(&shift::Config::default()));
        Ok(Self {
            layout: layouts.searched(),
            line: executor::build(engine, layouts)?,
            recorder: RecordBuilder::new(scheduler.sequence(), layouts),
            scheduler,
            course: SequenceState {
                reference_manager,
                first: 0,
                tempo: FrameTimebase::default(),
                flowing: shift.is_none(),
                rebased: Distortion::default(),
                halted: false,
                solver: PlateSolver::default(),
                stack_search: stack.map(|(_, config)| StackSearch::new(config)),
            },
            calibration,
            is_rescaled,
            follows: shift.is_some(),
            history,
            stack: stack.map(|(place, _)| place),
            keeps_images: engine.images,
            is_reported: engine.plan.has_report(),
            has_searched: false,
            sky: &engine.plan.sky,
        })
    }

    /// Processes frames until the sequence ends. Without `shift`, no stage needs an opening.
    pub fn run(mut self) -> Result<()> {
        if self.follows {
            self.survey()?;
            self.open()?;
        }
        self.flow()
    }

    /// The same, from where it was saved.
    pub fn resume(mut self, SavedSequence { course, line, .. }: SavedSequence) -> Result<()> {
        self.line.restore(line)?;
        self.line.set_reference_stars(course.reference_manager.reference_stars())?;
        self.course = course;
        if !self.course.flowing {
            self.open()?;
        }
        self.flow()
    }

    fn next_at_rest(&mut self) -> Result<Option<QueuedFrame>> {
        let Self { scheduler, line, course, layout, .. } = self;
        scheduler.next_at_rest(line.persistent_bytes(), &mut || {
            Ok(Some(SavedSequence { shape: layout.input, course: course.clone(), line: line.save()? }))
        })
    }

    /// Keeps the line full. When a frame halts it, those behind did nothing, and are fed again.
    fn flow(&mut self) -> Result<()> {
        let mut in_flight: VecDeque<(QueuedFrame, Result<FramePass, FrameStatus>)> = VecDeque::new();
        loop {
            while let Some(item) = self.next_behind(in_flight.len())? {
                let job = item.image.as_ref().map_err(|status| *status).map(|image| {
                    let job = self.search(image, &item.origin);
                    FramePass {
                        params: FrameParams {
                            hot_pixel_weight: hot_pixel_weight(item.origin.index - self.course.first),
                            ..job.params
                        },
                        ..job
                    }
                });
                job.iter().try_for_each(|job| self.submit(job.clone()))?;
                in_flight.push_back((item, job));
            }
            let (item, job) = match in_flight.pop_front() {
                Some((item, Ok(job))) => (item, job),
                Some((item, Err(status))) => {
                    self.skip(item.origin, status, None)?;
                    continue;
                }
                None => return self.search_stack(true),
            };
            let (outcome, raw, image) = (self.line.collect()?, job.preview(), Arc::clone(&job.image));
            if outcome.state.halted() {
                in_flight.iter().flat_map(|(_, job)| job).try_for_each(|_| self.line.collect().map(drop))?;
                self.scheduler.queue.put_back(in_flight.drain(..).map(|(item, _)| item));
            }
            match self.settle(job, &item.origin, outcome)? {
                RegistrationOutcome::Placed(outcome) => self.deliver(item.origin, &image, outcome, raw)?,
                RegistrationOutcome::Blind => self.skip(item.origin, FrameStatus::Blind, raw)?,
                RegistrationOutcome::NewField => self.cut_before(item),
            }
        }
    }

    /// The frame to follow those in flight. Only an empty line waits for one.
    fn next_behind(&mut self, in_flight: usize) -> Result<Option<QueuedFrame>> {
        match in_flight {
            0 => self.next_at_rest(),
            _ if in_flight < self.line.depth().min(self.room_on_shelf()) => {
                self.scheduler.next_in_passing(self.line.persistent_bytes())
            }
            _ => Ok(None),
        }
    }

    /// The frame's encoding, as far as it says anything of the values that reach `shift`.
    fn encoding(&self, image: &RawImage) -> SampleEncoding {
        if self.is_rescaled { SampleEncoding::plain(SampleType::F32) } else { image.encoding }
    }

    fn job(&self, image: &Arc<RawImage>, pass: Pass, origin: &FrameOrigin) -> FramePass {
        let (index, moment) = (origin.index, self.course.tempo.moment(origin));
        let (reference, rounding) =
            (self.course.reference_manager.reference(index), ROUNDING_NOISE * self.encoding(image).step());
        let noise_floor = (rounding / self.layout.bin as f32).max(4.0 * reference.quantum).max(1e-30);
        let params =
            FrameParams { reference, index, moment, warm_up: -1, noise_floor, ..FrameParams::default() };
        FramePass { pass, params, ..FramePass::plain(image) }
    }

    fn search(&self, image: &Arc<RawImage>, origin: &FrameOrigin) -> FramePass {
        let is_watched = self.scheduler.wants_preview();
        let is_pictured = self.is_reported && (!self.has_searched || report::considers(origin.index));
        FramePass {
            keeps_image: self.keeps_images || is_watched,
            is_previewed: is_watched || is_pictured,
            ..self.job(image, Pass::Search, origin)
        }
    }

    fn submit(&mut self, mut job: FramePass) -> Result<()> {
        job.params.resume = std::mem::take(&mut self.course.halted).into();
        self.line.submit(&job)
    }

    fn run_alone(&mut self, job: FramePass) -> Result<PassResult> {
        self.submit(job)?;
        self.line.collect()
    }

    fn deliver(
        &mut self,
        mut origin: FrameOrigin,
        image: &RawImage,
        outcome: PassResult,
        raw: Option<Arc<RawImage>>,
    ) -> Result<()> {
        let (pose, timings) = (self.pose(&outcome.state), outcome.timings);
        self.has_searched = true;
        self.course.solver.attend(self.sky, &mut origin, image, pose);
        self.note_shelved(&origin, &outcome, pose)?;
        self.scheduler
            .deliver(FrameRecord { raw, ..self.recorder.searched(origin, outcome, pose) }, timings)?;
        if self.room_on_shelf() == 0 { self.search_stack(false) } else { Ok(()) }
    }

    fn skip(&mut self, origin: FrameOrigin, status: FrameStatus, raw: Option<Arc<RawImage>>) -> Result<()> {
        self.scheduler.deliver(FrameRecord { raw, ..self.recorder.skipped(origin, status) }, None)
    }

    fn pose(&self, state: &FrameState) -> Option<Pose> {
        self.follows.then(|| self.course.reference_manager.pose(self.layout.shape, state))
    }

    fn cut_before(&mut self, item: QueuedFrame) {
        info!(
            frame = item.origin.index,
            "a new sequence starts at {}: it shows another field, or another sky", item.origin.source
        );
        self.scheduler.queue.cut_before(item);
    }
}
