//! Runs a plan on a feed of frames.
//!
//! ```text
//! feed -> pixel stages (this thread) -> linker -> writer
//! ```
//!
//! Every arrow is a bounded channel, so a slow step holds the others back and memory stays flat.
//! Nothing flows backward, so results do not depend on timing. A [`Snapshot`] travels down the same
//! channels, and so reaches the writer just after the results that it accounts for.

mod boundaries;
mod conveyor;
mod executor;
mod footprint;
mod linking;
mod records;
mod scribes;
mod sequence;
mod snapshot;
mod tempo;

use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::bounded;
use tracing::warn;

use crate::backend::Device;
use crate::backend::cuda::{GpuTimings, StreamMode};
use crate::core::frame::{FrameRecord, FrameStatus, RawImage, Shape, Track};
use crate::core::summary::RunSummary;
use crate::core::trace;
use crate::pipeline::Plan;
use crate::sources::{Feed, FeedFrame, FeedPoll};
use conveyor::FrameScheduler;
use linking::LinkerThread;
use sequence::SequenceProcessor;
use snapshot::SavedSequence;
pub use snapshot::{EngineState, RunProgress, STATE_VERSION, Snapshot, StartPoint};

/// Records that may wait between two threads: few when each holds an image or findings, and otherwise enough
/// to ride out a hiccup at thousands of frames a second.
const BACKLOG_WITH_IMAGES: usize = 2;
const BACKLOG: usize = 256;

/// One result. Frames come in input order, and a track some time after its last frame.
#[expect(clippy::large_enum_variant, reason = "nearly every event is a frame")]
pub enum EngineEvent {
    /// A frame has been through the pixel stages.
    Frame(FrameRecord),
    /// A track has closed.
    Track(Track),
    /// The feed has had nothing for a moment.
    Idle,
    /// The work can be taken up again from here.
    Snapshot(Box<Snapshot>),
}

/// How to stop before the feed ends. Either way, every frame that was taken from it is processed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMode {
    /// Take a snapshot, and then end the sequence: a resumed run takes that ending back.
    Pause,
    /// End the sequence, and then take a snapshot.
    Close,
}

/// Steers a running engine, which asks between frames. The defaults let it run to the feed's end.
pub trait RunControl {
    /// Whether to stop. Once it says so, it must keep saying so.
    fn stop(&self) -> Option<StopMode> {
        None
    }

    /// Whether to take a snapshot of about this many bytes. Once it says so, it must until it gets one.
    fn wants_snapshot(&self, _bytes: usize) -> bool {
        false
    }

    /// Whether nobody is there to help. The engine then takes a snapshot before every sequence, since none
    /// can be taken during an opening, and goes on past a frame that a stage refuses.
    fn is_unattended(&self) -> bool {
        false
    }

    /// Hears that a snapshot is being taken, and says whether it should hold the stages' [`EngineState`].
    fn begin_snapshot(&self) -> bool {
        false
    }

    /// Whether the next record should carry its raw and processed images.
    fn wants_preview(&self) -> bool {
        false
    }
}

/// What a run took and found.
pub struct RunOutcome {
    /// Counts, for people and for `run.json`.
    pub summary: RunSummary,
    /// The mean time per frame of each step, past the sequences' openings, where it was measured.
    pub timings: Option<GpuTimings>,
    /// How it was stopped, if the feed did not end.
    pub stopped: Option<StopMode>,
}

/// A plan, and where and how to run it.
#[derive(Clone, Copy)]
pub struct Engine<'a> {
    /// What to do.
    pub plan: &'a Plan,
    /// Where.
    pub device: &'a Device,
    /// Whether every record carries the last stage's image.
    pub images: bool,
    /// Whether the driver may ask for previews.
    pub previews: bool,
    /// Whether records and tracks carry cut-outs.
    pub cutouts: bool,
    /// How many engines share the cores, itself included. The others keep busy those that it can't.
    pub jobs: usize,
    /// How a GPU's copies and kernels are arranged.
    pub streams: StreamMode,
}

impl<'a> Engine<'a> {
    /// An engine that overlaps its streams and keeps no pixels.
    pub fn new(plan: &'a Plan, device: &'a Device) -> Self {
        let cutouts = plan.has_report() || plan.stages.iter().any(|stage| stage.needs_cutouts());
        Self {
            plan,
            device,
            images: false,
            previews: false,
            cutouts,
            jobs: 1,
            streams: StreamMode::Overlapped,
        }
    }

    /// Processes `frames` to their end, and hands every result to `write` on a thread of its own.
    pub fn run(
        &self,
        frames: impl Iterator<Item = FeedFrame>,
        write: impl FnMut(EngineEvent) -> Result<()> + Send,
    ) -> Result<RunOutcome> {
        struct ToTheEnd;
        impl RunControl for ToTheEnd {}
        self.drive(&mut IteratorFeed(frames), &ToTheEnd, StartPoint::default(), write)
    }

    /// The same from `start`, whose bookmark `feed` was opened with, until it ends or `driver` stops it.
    pub fn drive(
        &self,
        feed: &mut dyn Feed,
        driver: &dyn RunControl,
        start: StartPoint,
        mut write: impl FnMut(EngineEvent) -> Result<()> + Send,
    ) -> Result<RunOutcome> {
        let write = move |event| {
            let frame =
                if let EngineEvent::Frame(record) = &event { Some(record.origin.index) } else { None };
            trace::during("write", frame, || write(event))
        };
        let has_tables = self.plan.stages.iter().any(|stage| stage.table_builder().is_some());
        let backlog = if self.images || has_tables { BACKLOG_WITH_IMAGES } else { BACKLOG };
        let ((to_linker, parcels), (to_writer, events)) = (bounded(backlog), bounded(backlog));
        let StartPoint { progress, place, linker, astrometry, table_builders, saved } = start;
        let mut scheduler = FrameScheduler::new(feed, driver, place, to_linker);
        let linking = LinkerThread::new(
            self.plan,
            linker,
            astrometry,
            table_builders,
            progress.summary,
            driver.is_unattended(),
            to_writer,
        );
        let linkers = linking::pool(self.jobs)?;
        thread::scope(|scope| {
            let writer = spawn(scope, "writer", move || events.into_iter().try_for_each(write))?;
            let linker = spawn(scope, "linker", move || {
                let span = tracing::Span::current();
                linkers.install(|| span.in_scope(|| linking.run(progress.open_tracks, &parcels)))
            })?;
            let computed = self.compute(&mut scheduler, saved).and_then(|()| scheduler.finish());
            let stopped = scheduler.stopped;
            drop(scheduler);
            // A thread that fails hangs up on those before it, so the last failure is the cause.
            let linked = join(linker);
            join(writer)?;
            let (summary, timings) = (linked?, computed?);
            let (device, interrupted) = (self.device.to_string(), stopped.is_some());
            Ok(RunOutcome { summary: RunSummary { device, interrupted, ..summary }, timings, stopped })
        })
    }

    /// Each call of it passes the frame, and gives the seconds that the stages alone took. Not for `shift`.
    pub fn timer(&self, image: &Arc<RawImage>) -> Result<impl FnMut() -> Result<f64> + use<>> {
        let (mut line, job) =
            (executor::build(self, &self.plan.layouts(image.shape)?)?, executor::FramePass::plain(image));
        Ok(move || line.time(&job))
    }

    fn compute(&self, scheduler: &mut FrameScheduler, saved: Option<SavedSequence>) -> Result<()> {
        if let Some(saved) = saved {
            SequenceProcessor::new(self, &self.plan.layouts(saved.shape)?, scheduler)?.resume(saved)?;
            scheduler.end_sequence();
        }
        while let Some(shape) = scheduler.start_sequence()? {
            match self.plan.layouts(shape) {
                Ok(layouts) => SequenceProcessor::new(self, &layouts, scheduler)?.run()?,
                Err(cause) => refuse_sequence(scheduler, shape, &cause)?,
            }
            scheduler.end_sequence();
        }
        Ok(())
    }
}

/// Frames that don't fit the pipeline must not end a night that may go on with others.
fn refuse_sequence(scheduler: &mut FrameScheduler, shape: Shape, cause: &anyhow::Error) -> Result<()> {
    warn!("frames of {shape} count as unreadable: {cause:#}");
    while let Some(item) = scheduler.next_at_rest(0, &mut || Ok(None))? {
        let status = item.image.err().unwrap_or(FrameStatus::Unreadable);
        scheduler.deliver(records::bare(item.origin, scheduler.sequence(), status), None)?;
    }
    Ok(())
}

/// Frames that need no waiting for.
struct IteratorFeed<I>(I);

impl<I: Iterator<Item = FeedFrame>> Feed for IteratorFeed<I> {
    fn next(&mut self, _patience: Duration) -> Result<FeedPoll> {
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
