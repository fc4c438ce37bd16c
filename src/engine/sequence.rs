//! One sequence: its opening, its steady flow, and the halts in between.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use tracing::{debug, info};

use super::Engine;
use super::boundaries::{Item, Queue};
use super::line::{self, Job, Line, Outcome};
use super::records::Recorder;
use crate::backend::cuda::Timings;
use crate::frame::{Encoding, Origin, Pose, RawImage, Record, Shape, Status};
use crate::layout::Layout;
use crate::stages::common::Pass;
use crate::stages::common::bend::Bend;
use crate::stages::common::plane::Plane;
use crate::stages::common::state::{Cue, State, Verdict};
use crate::stages::shift::{Advice, Guide, Range, lesson};
use crate::stages::{Config, calibrate, shift};

/// Frames that fill the history before any is searched.
const OPENING: usize = 8;
/// With fewer frames than this, there is nothing to whiten against.
const SHORTEST: usize = 3;
/// The noise of rounding to whole steps: one over the root of 12.
const ROUNDING_NOISE: f32 = 0.29;

/// Takes each record, with the device's time for it if that was measured.
pub type Emit<'a> = &'a mut dyn FnMut(Record, Option<Timings>) -> Result<()>;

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

/// The stages and the history of one sequence.
pub struct Sequence<'a> {
    layout: Layout,
    line: Box<dyn Line>,
    guide: Guide,
    recorder: Recorder,
    calibration: Option<&'a calibrate::Config>,
    /// Whether there is a `shift`.
    follows: bool,
    /// `whiten.history`, if there is that stage.
    history: Option<usize>,
    /// The index of its first frame.
    first: u64,
    /// The bends that new references have taken up. An opening frame may be primed before one and searched after.
    rebased: Bend,
    halted: bool,
    emit: Emit<'a>,
}

impl<'a> Sequence<'a> {
    /// Allocates the stages.
    pub fn new(engine: &Engine<'a>, number: u32, shape: Shape, emit: Emit<'a>) -> Result<Self> {
        let (mut calibration, mut shift, mut history) = (None, None, None);
        for stage in &engine.plan.stages {
            match stage {
                Config::Calibrate(config) => calibration = Some(config),
                Config::Shift(config) => shift = Some(config),
                Config::Whiten(config) => history = Some(config.history as usize),
                _ => {}
            }
        }
        let layout = calibration.map_or(Ok(Layout::whole(shape)), |config| config.layout(shape))?;
        Ok(Self {
            layout,
            line: line::build(engine, &layout)?,
            guide: Guide::new(shift.unwrap_or(&shift::Config::default())),
            recorder: Recorder::new(number, layout),
            calibration,
            follows: shift.is_some(),
            history,
            first: 0,
            rebased: Bend::default(),
            halted: false,
            emit,
        })
    }

    /// Processes frames until the sequence ends.
    pub fn run(mut self, queue: &mut Queue) -> Result<()> {
        let opening = self.history.map_or(OPENING, |history| history.min(OPENING));
        self.survey(queue)?;
        let opened = self.prime(queue, opening)?;
        let primed = opened.iter().filter(|frame| matches!(frame, Opened::Primed { .. })).count();
        let short = self.history.is_some() && primed < SHORTEST.min(opening);
        opened.into_iter().try_for_each(|frame| self.revisit(frame, short))?;
        self.flow(queue)
    }

    /// Shows the stages the first frames, and leaves those in the queue.
    fn survey(&mut self, queue: &mut Queue) -> Result<()> {
        let items: Vec<Item> = std::iter::from_fn(|| queue.next_in_sequence()).take(OPENING).collect();
        self.first = items.first().map_or(0, |item| item.origin.index);
        for (earlier, image) in (0..).zip(items.iter().filter_map(|item| item.image.as_ref())) {
            let job = self.job(image, Pass::Survey, self.first);
            self.run_alone(Job { cue: Cue { lesson: lesson(earlier), ..job.cue }, ..job })?;
        }
        queue.put_back(items.into_iter());
        Ok(())
    }

    /// Puts up to `wanted` frames into the history.
    fn prime(&mut self, queue: &mut Queue, wanted: usize) -> Result<Vec<Opened>> {
        let (mut opened, mut slot, mut fresh) = (Vec::new(), 0, true);
        while slot < wanted
            && let Some(item) = queue.next_in_sequence()
        {
            if slot == 0 {
                // Nothing comes before these, so a night that starts blind is reported as it goes.
                opened.drain(..).try_for_each(|frame| self.revisit(frame, false))?;
            }
            let is_first = std::mem::take(&mut fresh);
            let Some(image) = item.image.clone() else {
                opened.push(Opened::Skipped(item.origin, Status::Unreadable));
                continue;
            };
            let mut job = self.job(&image, Pass::Prime, item.origin.index);
            job.cue.opening = slot as i32;
            let outcome = self.run_alone(job.clone())?;
            match self.settle(job, &item.origin, outcome)? {
                Ending::Placed(Outcome { state, .. }) => {
                    let (pose, bend) = (self.pose(&state), state.bend.plus(1.0, &self.rebased));
                    opened.push(Opened::Primed {
                        origin: item.origin,
                        image,
                        slot,
                        state: State { bend, ..state },
                        pose,
                    });
                    slot += 1;
                }
                Ending::NewField if !is_first => cut(queue, item),
                Ending::NewField | Ending::Blind => opened.push(Opened::Skipped(item.origin, Status::Blind)),
            }
        }
        Ok(opened)
    }

    /// Searches a frame of the opening, against the others.
    fn revisit(&mut self, frame: Opened, short: bool) -> Result<()> {
        match frame {
            Opened::Skipped(origin, status) => self.skip(origin, status),
            Opened::Primed { origin, state, pose, .. } if short => {
                (self.emit)(self.recorder.placed(origin, Status::Short, &state, pose), None)
            }
            Opened::Primed { origin, image, slot, state, .. } => {
                let mut job = self.job(&image, Pass::Search, origin.index);
                job.cue = Cue {
                    opening: slot as i32,
                    hint: state.pose,
                    bend_hint: state.bend.plus(-1.0, &self.rebased),
                    hinted: 1,
                    ..job.cue
                };
                let outcome = self.run_alone(job.clone())?;
                match self.settle(job, &origin, outcome)? {
                    Ending::Placed(outcome) => self.deliver(origin, Outcome { timings: None, ..outcome }),
                    Ending::Blind | Ending::NewField => self.skip(origin, Status::Blind),
                }
            }
        }
    }

    /// Keeps the line full. When a frame halts it, those behind did nothing, and are fed again.
    fn flow(&mut self, queue: &mut Queue) -> Result<()> {
        let mut in_flight: VecDeque<(Item, Option<Job>)> = VecDeque::new();
        loop {
            while in_flight.len() < self.line.depth()
                && let Some(item) = queue.next_in_sequence()
            {
                let job = item.image.as_ref().map(|image| {
                    let job = self.job(image, Pass::Search, item.origin.index);
                    Job { cue: Cue { lesson: lesson(item.origin.index - self.first), ..job.cue }, ..job }
                });
                job.clone().map(|job| self.submit(job)).transpose()?;
                in_flight.push_back((item, job));
            }
            let Some((item, job)) = in_flight.pop_front() else { return Ok(()) };
            let Some(job) = job else {
                self.skip(item.origin, Status::Unreadable)?;
                continue;
            };
            let outcome = self.line.collect()?;
            if outcome.state.halted() {
                in_flight
                    .iter()
                    .filter(|(_, job)| job.is_some())
                    .try_for_each(|_| self.line.collect().map(drop))?;
                queue.put_back(in_flight.drain(..).map(|(item, _)| item));
            }
            match self.settle(job, &item.origin, outcome)? {
                Ending::Placed(outcome) => self.deliver(item.origin, outcome)?,
                Ending::Blind => self.skip(item.origin, Status::Blind)?,
                Ending::NewField => cut(queue, item),
            }
        }
    }

    /// Runs a frame again, as the guide advises, until it no longer halts the line.
    fn settle(&mut self, mut job: Job, origin: &Origin, mut outcome: Outcome) -> Result<Ending> {
        let mut guesses = None;
        while outcome.state.halted() {
            self.halted = true;
            let state = outcome.state;
            debug!(frame = origin.index, verdict = ?state.verdict, "the line has halted");
            let range = self.range(&job.image.encoding);
            let image = Plane::new(self.line.halted_image()?, self.layout.shape);
            let (advice, hint) = if state.verdict == Verdict::BLIND {
                (self.guide.reconsider(image, &state, origin.index), state.pose)
            } else if state.verdict == Verdict::STALE {
                (self.guide.renew(image, &state, range, origin.index), state.pose)
            } else {
                match guesses.get_or_insert_with(|| self.guide.search(image, &state).into_iter()).next() {
                    Some(guess) => (Advice::Retry, guess),
                    None => (self.guide.give_up(image, &state, origin.index), state.pose),
                }
            };
            let bend_hint = match advice {
                Advice::Blind => return Ok(Ending::Blind),
                Advice::NewField => return Ok(Ending::NewField),
                Advice::Retry => state.bend,
                Advice::Rebase => {
                    self.run_alone(self.job(&job.image, Pass::Rebase, origin.index))?;
                    self.rebased = self.rebased.plus(1.0, &state.bend);
                    Bend::default()
                }
            };
            self.line.set_anchors(self.guide.anchors())?;
            let fresh = self.job(&job.image, job.pass, origin.index).cue;
            job.cue = Cue { opening: job.cue.opening, hint, bend_hint, hinted: 1, ..fresh };
            outcome = self.run_alone(job.clone())?;
        }
        Ok(Ending::Placed(outcome))
    }

    fn range(&self, encoding: &Encoding) -> Range {
        let largest =
            self.calibration.map_or(encoding.largest(), |config| config.ceiling(encoding.largest()));
        Range { step: encoding.step(), largest }
    }

    fn job(&self, image: &Arc<RawImage>, pass: Pass, index: u64) -> Job {
        let (reference, rounding) = (self.guide.reference(index), ROUNDING_NOISE * image.encoding.step());
        let noise_floor = (rounding / self.layout.bin as f32).max(4.0 * reference.quantum).max(1e-30);
        Job {
            image: Arc::clone(image),
            pass,
            cue: Cue { reference, opening: -1, noise_floor, ..Cue::default() },
        }
    }

    fn submit(&mut self, mut job: Job) -> Result<()> {
        job.cue.resume = std::mem::take(&mut self.halted).into();
        self.line.submit(&job)
    }

    fn run_alone(&mut self, job: Job) -> Result<Outcome> {
        self.submit(job)?;
        self.line.collect()
    }

    fn deliver(&mut self, origin: Origin, outcome: Outcome) -> Result<()> {
        let (pose, timings) = (self.pose(&outcome.state), outcome.timings);
        (self.emit)(self.recorder.searched(origin, outcome, pose), timings)
    }

    fn skip(&mut self, origin: Origin, status: Status) -> Result<()> {
        (self.emit)(self.recorder.skipped(origin, status), None)
    }

    fn pose(&self, state: &State) -> Option<Pose> {
        self.follows.then(|| self.guide.pose(self.layout.shape, state))
    }
}

fn cut(queue: &mut Queue, item: Item) {
    info!(
        frame = item.origin.index,
        "a new sequence starts at {}: it shows another field, or another sky", item.origin.source
    );
    queue.cut_before(item);
}
