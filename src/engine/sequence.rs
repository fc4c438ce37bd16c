//! One sequence: its opening, its steady flow, and the halts in between.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracing::{debug, info};

use super::Engine;
use super::boundaries::Item;
use super::conveyor::Conveyor;
use super::line::{self, Job, Line, Outcome};
use super::records::Recorder;
use super::snapshot::Saved;
use super::tempo::Tempo;
use crate::frame::{Encoding, Origin, Pose, RawImage, Record, Sample, Status};
use crate::layout::{Layout, Layouts};
use crate::stages::common::bend::Bend;
use crate::stages::common::plane::Plane;
use crate::stages::common::state::{Cue, State, Verdict};
use crate::stages::common::{Effect, Pass};
use crate::stages::shift::{Advice, Guide, Range, lesson};
use crate::stages::{Config, calibrate, shift};

/// Frames that fill the history before any is searched.
const OPENING: usize = 8;
/// An opening that cloud or lost frames have drawn out to this many makes do with what it has.
const LONGEST_OPENING: usize = 256;
/// With fewer frames than this, there is nothing to whiten against.
const SHORTEST: usize = 3;
/// The noise of rounding to whole steps: one over the root of 12.
const ROUNDING_NOISE: f32 = 0.29;

/// How a frame's passage ended.
#[expect(clippy::large_enum_variant, reason = "nearly every frame is placed")]
enum Ending {
    Placed(Outcome),
    Blind,
    NewField,
}

/// A frame of the opening, waiting for its turn.
#[expect(clippy::large_enum_variant, reason = "there are only a handful")]
enum Opened {
    Primed { origin: Origin, image: Arc<RawImage>, slot: usize, state: State, pose: Option<Pose> },
    Skipped(Origin, Status),
}

impl Opened {
    fn clouded(self) -> Self {
        match self {
            Self::Primed { origin, .. } => Self::Skipped(origin, Status::Blind),
            skipped => skipped,
        }
    }
}

/// What the host remembers of a sequence from frame to frame.
#[derive(Clone, Serialize, Deserialize)]
pub struct Course {
    guide: Guide,
    /// The index of its first frame.
    first: u64,
    tempo: Tempo,
    /// Whether its opening is over.
    flowing: bool,
    /// The bends that new references have taken up. An opening frame may be primed before one and searched after.
    rebased: Bend,
    halted: bool,
}

/// The stages and the history of one sequence.
pub struct Sequence<'a, 'feed> {
    conveyor: &'a mut Conveyor<'feed>,
    layout: Layout,
    line: Box<dyn Line>,
    recorder: Recorder,
    course: Course,
    calibration: Option<&'a calibrate::Config>,
    /// Whether a stage between `calibrate` and `shift` gives the pixels another range of values.
    is_rescaled: bool,
    /// Whether there is a `shift`.
    follows: bool,
    /// `whiten.history`, if there is that stage.
    history: Option<usize>,
    keeps_images: bool,
}

impl<'a, 'feed> Sequence<'a, 'feed> {
    /// Allocates the stages.
    pub fn new(engine: &Engine<'a>, layouts: &Layouts, conveyor: &'a mut Conveyor<'feed>) -> Result<Self> {
        let (mut calibration, mut shift, mut history) = (None, None, None);
        let mut is_rescaled = false;
        for stage in &engine.plan.stages {
            match stage {
                Config::Calibrate(config) => calibration = Some(config),
                Config::Shift(config) => shift = Some(config),
                Config::Whiten(config) => history = Some(config.history as usize),
                Config::Inject(_) => {}
                other => is_rescaled |= shift.is_none() && other.effect() != Effect::Reads,
            }
        }
        let guide = Guide::new(shift.unwrap_or(&shift::Config::default()));
        Ok(Self {
            layout: layouts.searched(),
            line: line::build(engine, layouts)?,
            recorder: Recorder::new(conveyor.sequence(), layouts),
            conveyor,
            course: Course {
                guide,
                first: 0,
                tempo: Tempo::default(),
                flowing: shift.is_none(),
                rebased: Bend::default(),
                halted: false,
            },
            calibration,
            is_rescaled,
            follows: shift.is_some(),
            history,
            keeps_images: engine.images,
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
    pub fn resume(mut self, Saved { course, line, .. }: Saved) -> Result<()> {
        self.line.restore(line)?;
        self.line.set_anchors(course.guide.anchors())?;
        self.course = course;
        if !self.course.flowing {
            self.open()?;
        }
        self.flow()
    }

    fn next_at_rest(&mut self) -> Result<Option<Item>> {
        let Self { conveyor, line, course, layout, .. } = self;
        conveyor.next_at_rest(line.kept_bytes(), &mut || {
            Ok(Some(Saved { shape: layout.input, course: course.clone(), line: line.save()? }))
        })
    }

    /// Shows the stages the first frames, and leaves those in the queue.
    fn survey(&mut self) -> Result<()> {
        let items: Vec<Item> =
            std::iter::from_fn(|| self.conveyor.next().transpose()).take(OPENING).collect::<Result<_>>()?;
        self.course.first = items.first().map_or(0, |item| item.origin.index);
        self.course.tempo = Tempo::of(items.iter().map(|item| &item.origin));
        let readable = items.iter().filter_map(|item| Some((item.image.as_ref().ok()?, &item.origin)));
        for (earlier, (image, origin)) in (0..).zip(readable) {
            let job = self.job(image, Pass::Survey, origin);
            self.run_alone(Job { cue: Cue { lesson: lesson(earlier), ..job.cue }, ..job })?;
        }
        self.conveyor.queue.put_back(items.into_iter());
        Ok(())
    }

    /// Puts the first frames into the history, and then searches each against the others.
    fn open(&mut self) -> Result<()> {
        let (mut opened, mut primed) = (Vec::new(), 0);
        while primed < self.opening()
            && opened.len() < LONGEST_OPENING
            && let Some(item) = if primed == 0 { self.next_at_rest()? } else { self.conveyor.next()? }
        {
            match self.prime(item, primed)? {
                // Nothing comes before it, so a night that starts blind is reported as it goes.
                Some(Opened::Skipped(origin, status)) if primed == 0 => self.skip(origin, status, None)?,
                Some(frame) => {
                    primed += usize::from(matches!(frame, Opened::Primed { .. }));
                    opened.push(frame);
                }
                // Stars have come out, so it was cloud that hid them.
                None if self.course.guide.is_adrift() => {
                    opened = opened.into_iter().map(Opened::clouded).collect()
                }
                None => {}
            }
        }
        let short = self.history.is_some() && primed < SHORTEST.min(self.opening());
        self.course.flowing = true;
        opened.into_iter().try_for_each(|frame| self.revisit(frame, short))
    }

    /// How many frames the opening takes. One that shows nothing waits for stars as long as the history has room.
    fn opening(&self) -> usize {
        let longest = self.history.unwrap_or(OPENING);
        if self.course.guide.is_adrift() { longest } else { longest.min(OPENING) }
    }

    /// Puts a frame into the history, unless it ends the sequence.
    fn prime(&mut self, item: Item, slot: usize) -> Result<Option<Opened>> {
        let image = match &item.image {
            Ok(image) => Arc::clone(image),
            Err(status) => return Ok(Some(Opened::Skipped(item.origin, *status))),
        };
        let mut job = self.job(&image, Pass::Prime, &item.origin);
        job.cue.opening = slot as i32;
        let outcome = self.run_alone(job.clone())?;
        Ok(Some(match self.settle(job, &item.origin, outcome)? {
            Ending::Placed(Outcome { state, .. }) => {
                let (pose, bend) = (self.pose(&state), state.bend.plus(1.0, &self.course.rebased));
                Opened::Primed { origin: item.origin, image, slot, state: State { bend, ..state }, pose }
            }
            Ending::NewField if item.origin.index > self.course.first => {
                self.cut_before(item);
                return Ok(None);
            }
            Ending::NewField | Ending::Blind => Opened::Skipped(item.origin, Status::Blind),
        }))
    }

    /// Searches a frame of the opening, against the others.
    fn revisit(&mut self, frame: Opened, short: bool) -> Result<()> {
        match frame {
            Opened::Skipped(origin, status) => self.skip(origin, status, None),
            Opened::Primed { origin, state, pose, .. } if short => {
                self.conveyor.deliver(self.recorder.placed(origin, Status::Short, &state, pose), None)
            }
            Opened::Primed { origin, image, slot, state, .. } => {
                let mut job = self.search(&image, &origin);
                job.cue = Cue {
                    opening: slot as i32,
                    hint: state.pose,
                    bend_hint: state.bend.plus(-1.0, &self.course.rebased),
                    hinted: 1,
                    ..job.cue
                };
                let (outcome, raw) = (self.run_alone(job.clone())?, job.preview());
                match self.settle(job, &origin, outcome)? {
                    Ending::Placed(outcome) => {
                        self.deliver(origin, Outcome { timings: None, ..outcome }, raw)
                    }
                    Ending::Blind | Ending::NewField => self.skip(origin, Status::Blind, raw),
                }
            }
        }
    }

    /// Keeps the line full. When a frame halts it, those behind did nothing, and are fed again.
    fn flow(&mut self) -> Result<()> {
        let mut in_flight: VecDeque<(Item, Result<Job, Status>)> = VecDeque::new();
        loop {
            while let Some(item) = self.next_behind(in_flight.len())? {
                let job = item.image.as_ref().map_err(|status| *status).map(|image| {
                    let job = self.search(image, &item.origin);
                    Job {
                        cue: Cue { lesson: lesson(item.origin.index - self.course.first), ..job.cue },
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
                None => return Ok(()),
            };
            let (outcome, raw) = (self.line.collect()?, job.preview());
            if outcome.state.halted() {
                in_flight.iter().flat_map(|(_, job)| job).try_for_each(|_| self.line.collect().map(drop))?;
                self.conveyor.queue.put_back(in_flight.drain(..).map(|(item, _)| item));
            }
            match self.settle(job, &item.origin, outcome)? {
                Ending::Placed(outcome) => self.deliver(item.origin, outcome, raw)?,
                Ending::Blind => self.skip(item.origin, Status::Blind, raw)?,
                Ending::NewField => self.cut_before(item),
            }
        }
    }

    /// The frame to follow those in flight. Only an empty line waits for one.
    fn next_behind(&mut self, in_flight: usize) -> Result<Option<Item>> {
        match in_flight {
            0 => self.next_at_rest(),
            _ if in_flight < self.line.depth() => self.conveyor.next_in_passing(self.line.kept_bytes()),
            _ => Ok(None),
        }
    }

    /// Runs a frame again, as the guide advises, until it no longer halts the line.
    fn settle(&mut self, mut job: Job, origin: &Origin, mut outcome: Outcome) -> Result<Ending> {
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

    /// The frame's encoding, as far as it says anything of the values that reach `shift`.
    fn encoding(&self, image: &RawImage) -> Encoding {
        if self.is_rescaled { Encoding::plain(Sample::F32) } else { image.encoding }
    }

    fn range(&self, image: &RawImage) -> Range {
        let encoding = self.encoding(image);
        let largest =
            self.calibration.map_or(encoding.largest(), |config| config.ceiling(encoding.largest()));
        Range { step: encoding.step(), largest }
    }

    fn job(&self, image: &Arc<RawImage>, pass: Pass, origin: &Origin) -> Job {
        let (index, moment) = (origin.index, self.course.tempo.moment(origin));
        let (reference, rounding) =
            (self.course.guide.reference(index), ROUNDING_NOISE * self.encoding(image).step());
        let noise_floor = (rounding / self.layout.bin as f32).max(4.0 * reference.quantum).max(1e-30);
        let cue = Cue { reference, index, moment, opening: -1, noise_floor, ..Cue::default() };
        Job { pass, cue, ..Job::plain(image) }
    }

    fn search(&self, image: &Arc<RawImage>, origin: &Origin) -> Job {
        let is_previewed = self.conveyor.wants_preview();
        Job {
            keeps_image: self.keeps_images || is_previewed,
            is_previewed,
            ..self.job(image, Pass::Search, origin)
        }
    }

    fn submit(&mut self, mut job: Job) -> Result<()> {
        job.cue.resume = std::mem::take(&mut self.course.halted).into();
        self.line.submit(&job)
    }

    fn run_alone(&mut self, job: Job) -> Result<Outcome> {
        self.submit(job)?;
        self.line.collect()
    }

    fn deliver(&mut self, origin: Origin, outcome: Outcome, raw: Option<Arc<RawImage>>) -> Result<()> {
        let (pose, timings) = (self.pose(&outcome.state), outcome.timings);
        self.conveyor.deliver(Record { raw, ..self.recorder.searched(origin, outcome, pose) }, timings)
    }

    fn skip(&mut self, origin: Origin, status: Status, raw: Option<Arc<RawImage>>) -> Result<()> {
        self.conveyor.deliver(Record { raw, ..self.recorder.skipped(origin, status) }, None)
    }

    fn pose(&self, state: &State) -> Option<Pose> {
        self.follows.then(|| self.course.guide.pose(self.layout.shape, state))
    }

    fn cut_before(&mut self, item: Item) {
        info!(
            frame = item.origin.index,
            "a new sequence starts at {}: it shows another field, or another sky", item.origin.source
        );
        self.conveyor.queue.cut_before(item);
    }
}
