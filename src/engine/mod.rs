//! Runs a plan on a stream of frames.
//!
//! ```text
//! readers -> pixel stages (this thread) -> linker -> writer
//! ```
//!
//! Every arrow is a bounded channel, so a slow step holds the others back and memory stays flat.
//! Nothing flows backward, so results do not depend on timing.

mod boundaries;
mod line;
mod records;
mod sequence;

use std::sync::Arc;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded};

use crate::backend::Device;
use crate::backend::cuda::{Streams, Timings};
use crate::frame::{Input, Origin, RawImage, Record, Track};
use crate::pipeline::Plan;
use crate::sinks::Summary;
use crate::stages;
use crate::stages::track::Linker;
use boundaries::Queue;
use sequence::Sequence;

/// Records that may wait between two threads: few when each holds an image, and otherwise enough
/// to ride out a hiccup at thousands of frames a second.
const BACKLOG_WITH_IMAGES: usize = 2;
const BACKLOG: usize = 256;

/// A frame for the engine. Its pixels are shared, so that a frame in memory can be fed many times.
pub struct Arrival {
    /// Where it came from.
    pub origin: Origin,
    /// Its pixels, or why they can't be read.
    pub image: Result<Arc<RawImage>>,
}

impl From<Input> for Arrival {
    fn from(input: Input) -> Self {
        Self { origin: input.origin, image: input.image.map(Arc::new) }
    }
}

/// One result. Frames come in input order, and a track some time after its last frame.
#[expect(clippy::large_enum_variant, reason = "nearly every event is a frame")]
pub enum Event {
    /// A frame has been through the pixel stages.
    Frame(Record),
    /// A track has closed.
    Track(Track),
}

/// What a run took and found.
pub struct Report {
    /// Counts, for people and for `run.json`.
    pub summary: Summary,
    /// The mean time per frame of each step, past the sequences' openings, where it was measured.
    pub timings: Option<Timings>,
}

/// A plan, and where and how to run it.
#[derive(Clone, Copy)]
pub struct Engine<'a> {
    /// What to do.
    pub plan: &'a Plan,
    /// Where.
    pub device: &'a Device,
    /// Whether records carry the last stage's image.
    pub images: bool,
    /// How a GPU's copies and kernels are arranged.
    pub streams: Streams,
}

impl<'a> Engine<'a> {
    /// An engine that overlaps its streams and keeps no images.
    pub fn new(plan: &'a Plan, device: &'a Device) -> Self {
        Self { plan, device, images: false, streams: Streams::Overlapped }
    }

    /// Processes `frames` to their end, and hands every result to `write` on a thread of its own.
    pub fn run(
        &self,
        mut frames: impl Iterator<Item = Arrival>,
        write: impl FnMut(Event) -> Result<()> + Send,
    ) -> Result<Report> {
        let started = Instant::now();
        let backlog = if self.images { BACKLOG_WITH_IMAGES } else { BACKLOG };
        let ((to_linker, records), (to_writer, events)) = (bounded(backlog), bounded(backlog));
        thread::scope(|scope| {
            let writer = spawn(scope, "writer", move || events.into_iter().try_for_each(write))?;
            let linker = spawn(scope, "linker", move || link(self.plan, &records, &to_writer))?;
            let computed = self.compute(&mut Queue::new(&mut frames), to_linker);
            // A thread that fails hangs up on those before it, so the last failure is the cause.
            let linked = join(linker);
            join(writer)?;
            let (mut summary, timings) = (linked?, computed?);
            (summary.device, summary.seconds) = (self.device.to_string(), started.elapsed().as_secs_f64());
            Ok(Report { summary, timings })
        })
    }

    fn compute(&self, queue: &mut Queue, to_linker: Sender<Record>) -> Result<Option<Timings>> {
        let (mut total, mut timed) = (Timings::default(), 0.0);
        let mut emit = |record, timings: Option<Timings>| {
            if let Some(timings) = timings {
                (total, timed) = (total.plus(timings), timed + 1.0);
            }
            to_linker.send(record).ok().context("the linker has stopped")
        };
        for number in 0.. {
            let Some(shape) = queue.start_sequence(&mut |origin| emit(records::unreadable(origin), None))?
            else {
                break;
            };
            Sequence::new(self, number, shape, &mut emit)?.run(queue)?;
        }
        Ok((timed > 0.0).then(|| total.times(1.0 / timed)))
    }
}

/// Passes the records on, with the tracks that each one closes, and counts both.
fn link(plan: &Plan, records: &Receiver<Record>, to_writer: &Sender<Event>) -> Result<Summary> {
    let mut linker = plan.stages.iter().find_map(|stage| match stage {
        stages::Config::Track(config) => Some(Linker::new(config)),
        _ => None,
    });
    let (mut summary, mut tracks) = (Summary::default(), 0);
    let mut send = |event| {
        tracks += u64::from(matches!(event, Event::Track(_)));
        to_writer.send(event).ok().context("the writer has stopped")
    };
    for record in records {
        summary.count(&record);
        let closed = linker.as_mut().map(|linker| linker.push(&record)).transpose()?;
        send(Event::Frame(record))?;
        closed.into_iter().flatten().map(Event::Track).try_for_each(&mut send)?;
    }
    if let Some(linker) = &mut linker {
        linker.finish()?.into_iter().map(Event::Track).try_for_each(&mut send)?;
        (summary.tracks, summary.speeds) = (Some(tracks), linker.searched_speeds());
        summary.streak_speed = linker.searched_streak_speed();
    }
    Ok(summary)
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, Result<T>>> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn_scoped(scope, work);
    spawned.with_context(|| format!("can't start the {name} thread"))
}

fn join<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread of the pipeline crashed"))?
}
