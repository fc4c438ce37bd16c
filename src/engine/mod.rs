//! Runs a plan on a feed of frames.
//!
//! ```text
//! feed -> pixel stages (this thread) -> preparer -> linker -> writer
//! ```
//!
//! Every arrow is a bounded channel, so a slow step holds the others back and memory stays flat.
//! Nothing flows backward, so results do not depend on timing. A [`Snapshot`] travels down the same
//! channels, and so reaches the writer just after the results that it accounts for.

mod clock;
mod executor;
mod frame_size;
mod linker;
mod measuring;
mod memory;
mod messages;
mod numbering;
mod preparer;
mod progress;
mod queue;
mod records;
mod scheduler;
mod sequence;
mod snapshot;
#[cfg(test)]
mod tests;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::sync_channel;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tracing::warn;

use crate::backend::Device;
use crate::backend::cuda::{GpuTimings, StreamMode};
use crate::core::frame::RawImage;
use crate::core::layout::StageLayouts;
use crate::core::summary::RunSummary;
use crate::core::trace;
use crate::orbits::Ephemeris;
use crate::pipeline::Plan;
use crate::sources::{Feed, FeedFrame, FeedPoll};
use crate::store::{CheckpointTimer, RunPolicy};
use executor::cpu::CpuExecutor;
use executor::cuda::CudaExecutor;
use executor::{Executor, ExecutorSpec, FramePass};
pub use linker::EngineEvent;
use linker::LinkerThread;
use measuring::MeasuringQueue;
pub use numbering::TrackNumbers;
use preparer::RecordPreparer;
use scheduler::FrameScheduler;
pub use scheduler::{RunControl, StopMode};
use sequence::SequenceProcessor;
use snapshot::SavedSequence;
pub use snapshot::{EngineState, RunProgress, STATE_VERSION, Snapshot, StartPoint};

/// How many records may wait between two threads: enough to ride out a pause at thousands of frames a second.
const BACKLOG: usize = 256;
/// The same when each record holds an image or a stage's output.
const BACKLOG_WITH_IMAGES: usize = 2;
/// How many may wait to be prepared, each with its frame's pixels. With images or stage output, none does.
const UNCUT_BACKLOG: usize = 4;
/// How many may wait for the tracks of an earlier one to be measured.
const MEASURING_BACKLOG: usize = 128;

/// What a run took and found.
pub struct RunOutcome {
    /// Counts, for people and for `run.json`.
    pub summary: RunSummary,
    /// The mean time per frame of each step, after the warm-ups, where it was measured.
    pub timings: Option<GpuTimings>,
    /// How it was stopped, if the feed did not end.
    pub stopped: Option<StopMode>,
}

/// A plan, and where and how to run it.
#[derive(Clone, Copy)]
pub struct Engine<'a> {
    pub plan: &'a Plan,
    pub device: &'a Device,
    /// Whether every record carries the last stage's image.
    pub images: bool,
    /// Whether the [`RunControl`] may ask for previews.
    pub previews: bool,
    /// If set, raw pixels come with each sequence's first searched frame, and with those whose index is a
    /// multiple of this.
    pub raw_frame_interval: Option<u64>,
    /// How many engines share the cores, this one included.
    pub jobs: usize,
    /// How a GPU's copies and kernels are arranged.
    pub streams: StreamMode,
    pub policy: RunPolicy,
    /// Says when a snapshot is due. Without it, one is only taken at a stop, and holds no [`EngineState`].
    pub checkpoints: Option<&'a CheckpointTimer>,
}

impl<'a> Engine<'a> {
    /// An engine that overlaps its streams, keeps no processed images and takes no checkpoints.
    pub fn new(plan: &'a Plan, device: &'a Device) -> Self {
        let needs = plan.sink_needs();
        Self {
            plan,
            device,
            images: false,
            previews: false,
            raw_frame_interval: needs.raw_frame_interval,
            jobs: 1,
            streams: StreamMode::Overlapped,
            policy: RunPolicy::default(),
            checkpoints: None,
        }
    }

    /// Processes `frames` to their end, and hands every result to `write` on a thread of its own.
    pub fn run(
        &self,
        frames: impl Iterator<Item = FeedFrame>,
        write: impl FnMut(EngineEvent) -> Result<()> + Send,
    ) -> Result<RunOutcome> {
        self.run_from(&mut IteratorFeed(frames), &AtomicBool::new(false), StartPoint::default(), write)
    }

    /// Does the same from `start`, whose bookmark `feed` was opened with, until it ends or `control` stops it.
    pub fn run_from(
        &self,
        feed: &mut dyn Feed,
        control: &dyn RunControl,
        mut start: StartPoint,
        mut write: impl FnMut(EngineEvent) -> Result<()> + Send,
    ) -> Result<RunOutcome> {
        let write = move |event| {
            let frame =
                if let EngineEvent::Frame(record) = &event { Some(record.origin.index) } else { None };
            trace::in_span("write", frame, || write(event))
        };
        let has_tables = self.plan.stages.iter().any(|stage| stage.table_builder().is_some());
        let (uncut_backlog, backlog) =
            if self.images || has_tables { (0, BACKLOG_WITH_IMAGES) } else { (UNCUT_BACKLOG, BACKLOG) };
        // These drop what they hold when their reader fails, which frees whoever is writing a snapshot's state.
        let (to_preparer, uncut) = sync_channel(uncut_backlog);
        let ((to_linker, messages), (to_writer, events)) = (sync_channel(backlog), sync_channel(backlog));
        let (position, saved) = (mem::take(&mut start.position), start.sequence.take());
        let feed = &mut CalibrationCheck { feed, plan: self.plan };
        let mut scheduler =
            FrameScheduler::new(feed, control, self.checkpoints, self.policy, position, to_preparer);
        // Only a frame that is registered on its stars can do without a few rows.
        scheduler.queue.resized_frames = self.plan.search.shift.is_some().then(|| self.device.pool());
        // Names and the stages' tables depend on the tracks that are open, so for them the linker must not run ahead.
        let has_orbits = self.plan.orbits.has_satellites() || self.plan.orbits.has_asteroids();
        let lead = if self.images || has_tables || has_orbits { 0 } else { MEASURING_BACKLOG };
        // On the CPU, the pixel stages need nearly all of the cores.
        let cores_per_measurer = self.jobs * if self.is_on_cpu() { 4 } else { 1 };
        let measuring = MeasuringQueue::new(linker::thread_pool("measurer", cores_per_measurer)?, lead);
        let linker =
            LinkerThread::new(self.plan, start, measuring, self.policy.tolerate_refused_frames, to_writer);
        let linker_pool = linker::thread_pool("linker", self.jobs)?;
        thread::scope(|scope| {
            let writer = spawn(scope, "writer", move || events.into_iter().try_for_each(write))?;
            let linker = spawn(scope, "linker", move || {
                let span = tracing::Span::current();
                linker_pool.install(move || span.in_scope(|| linker.run(messages)))
            })?;
            let preparer = spawn(scope, "preparer", move || {
                RecordPreparer::new(self.plan).run(uncut, to_linker);
                Ok(())
            })?;
            let computed = self.process_sequences(&mut scheduler, saved);
            let computed = computed.and_then(|has_used_cpu| Ok((has_used_cpu, scheduler.finish()?)));
            let stopped = scheduler.stopped;
            drop(scheduler);
            // A thread that fails hangs up on those before it, so the last failure is the cause.
            let (prepared, linked) = (join(preparer), join(linker));
            join(writer)?;
            let (summary, (), (has_used_cpu, timings)) = (linked?, prepared?, computed?);
            let device = match has_used_cpu {
                true => format!("{}, for frames that did not fit {}", Device::Cpu, self.device),
                false => self.device.to_string(),
            };
            let interrupted = stopped.is_some();
            Ok(RunOutcome { summary: RunSummary { device, interrupted, ..summary }, timings, stopped })
        })
    }

    /// A function that runs `image` through the stages, and returns the seconds that they alone took.
    /// The plan must not have `shift`.
    pub fn stage_timer(&self, image: &Arc<RawImage>) -> Result<impl FnMut() -> Result<f64> + use<>> {
        let (mut executor, job) = (self.executor(&self.plan.layouts(image.shape)?)?, FramePass::plain(image));
        Ok(move || executor.time(&job))
    }

    fn executor_spec(&self, layouts: &'a StageLayouts) -> ExecutorSpec<'a> {
        ExecutorSpec { plan: self.plan, layouts, images: self.images || self.previews }
    }

    /// Allocates an executor, or fails with how much memory it would need.
    fn executor(&self, layouts: &StageLayouts) -> Result<Box<dyn Executor>> {
        let spec = self.executor_spec(layouts);
        Ok(match self.device {
            Device::Cpu => Box::new(CpuExecutor::new(&spec, self.jobs)?),
            Device::Cuda(gpu) => Box::new(CudaExecutor::new(&spec, gpu, self.streams)?),
        })
    }

    /// Returns whether the CPU has taken a sequence that did not fit the GPU.
    fn process_sequences(
        &self,
        scheduler: &mut FrameScheduler,
        saved: Option<SavedSequence>,
    ) -> Result<bool> {
        self.plan.ensure_runs_on(self.device)?;
        let (mut has_used_cpu, mut ephemeris) = (false, Ephemeris::new(&self.plan.orbits));
        let mut process = |engine: Self, shape, saved, scheduler: &mut FrameScheduler| {
            has_used_cpu |= engine.is_on_cpu() && !self.is_on_cpu();
            SequenceProcessor::new(&engine, &self.plan.layouts(shape)?, scheduler, &mut ephemeris)?.run(saved)
        };
        if let Some(saved) = saved {
            // Each back end has its own layout of the history.
            let engine = if saved.is_on_cpu { self.on_cpu() } else { *self };
            match engine.ensure_fits(saved.shape) {
                Ok(()) => process(engine, saved.shape, Some(saved), scheduler)?,
                Err(cause) => warn!("the checkpoint's sequence ends here: {cause:#}"),
            }
            scheduler.sequence += 1;
        }
        // Frames that don't fit the pipeline or the memory must not end a night that may go on with others.
        while let Some(shape) = scheduler.start_sequence()? {
            if let Err(cause) = self.plan.layouts(shape) {
                warn!("frames of {shape} count as unreadable: {cause:#}");
                scheduler.skip_sequence(&cause)?;
            } else {
                match self.fitted_to(shape) {
                    Ok(engine) => process(engine, shape, None, scheduler)?,
                    // Memory may be freed at any time, so the next frame is tried anew.
                    Err(cause) => {
                        scheduler.skip_frame(&cause.context(format!("it is {shape}")))?;
                        continue;
                    }
                }
            }
            scheduler.sequence += 1;
        }
        Ok(has_used_cpu)
    }

    fn is_on_cpu(&self) -> bool {
        matches!(self.device, Device::Cpu)
    }
}

/// A feed in which a frame counts as unreadable if no master dark or flat fits it.
struct CalibrationCheck<'a> {
    feed: &'a mut dyn Feed,
    plan: &'a Plan,
}

impl Feed for CalibrationCheck<'_> {
    fn next(&mut self, timeout: Duration) -> Result<FeedPoll> {
        let mut polled = self.feed.next(timeout)?;
        if let (FeedPoll::Frame(frame), Some(calibrate)) = (&mut polled, &self.plan.search.calibrate)
            && let Ok(image) = &frame.image
            && let Err(cause) = calibrate.config.fit_to_frame(&mut frame.origin, image)
        {
            frame.image = Err(cause);
        }
        Ok(polled)
    }
}

/// A feed whose frames need no waiting for.
struct IteratorFeed<I>(I);

impl<I: Iterator<Item = FeedFrame>> Feed for IteratorFeed<I> {
    fn next(&mut self, _timeout: Duration) -> Result<FeedPoll> {
        Ok(self.0.next().map_or(FeedPoll::End, FeedPoll::Frame))
    }
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, Result<T>>> {
    // In a batch, the span tells which sequence a message is about.
    let span = tracing::Span::current();
    let spawned =
        thread::Builder::new().name(name.to_owned()).spawn_scoped(scope, move || span.in_scope(work));
    spawned.with_context(|| format!("can't start the {name} thread"))
}

fn join<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread of the pipeline crashed"))?
}
