//! An engine on a thread of its own, with frames going in and events coming out.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use super::error::message;
use super::{Error, Event, Frame, Pipeline};
use crate::backend::Device;
use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, Shape};
use crate::engine::{Engine, RunControl, StartPoint};
use crate::formats::FrameMetadata;
use crate::pipeline::Plan;
use crate::sources::ChannelFeed;

/// As for `--threads`.
const MOST_THREADS: usize = 1024;

/// A pipeline at work, on threads of its own.
///
/// [Push](Self::push) frames in order, take the [events](Self::events) as they come, and [finish](Self::finish).
/// Dropping it ends its threads too, once the few frames in hand are done.
pub struct Search {
    plan: Arc<Plan>,
    /// The last size that was found to fit the plan.
    fitting: Option<Shape>,
    state: SearchState,
    events: Receiver<Event>,
}

enum SearchState {
    Running(FrameSender, JoinHandle<Result<()>>),
    Ended(Result<(), Error>),
}

/// The way to the engine, which ends its last sequence when this is dropped.
struct FrameSender {
    pool: BufferPool,
    frames: Sender<(FrameMetadata, RawImage)>,
}

impl Search {
    pub(super) fn start(pipeline: Pipeline) -> Result<Self, Error> {
        let plan = Arc::clone(&pipeline.plan);
        // A bound on the events would hold up the engine while the caller waits for it to take a frame.
        let ((ready, intake), (sender, events)) = (bounded(1), unbounded());
        let thread = thread::Builder::new().name("search".to_owned()).spawn(move || {
            // A pool of its own, because the callers that wait for it may be all of the global one.
            let pool = rayon::ThreadPoolBuilder::new().num_threads(pipeline.threads.min(MOST_THREADS));
            let pool = pool.thread_name(|index| format!("pixels-{index}")).build();
            pool.context("can't start the threads")?.install(|| work(&pipeline, &ready, &sender))
        });
        let thread = thread.map_err(|error| Error::Device(format!("can't start a thread: {error}")))?;
        match intake.recv() {
            Ok(intake) => {
                Ok(Self { plan, fitting: None, state: SearchState::Running(intake, thread), events })
            }
            Err(_) => Err(Error::Device(join(thread).err().unwrap_or_default())),
        }
    }

    /// Hands in the next frame, and waits only while the search is a few frames behind. No frame is dropped.
    ///
    /// Frames are numbered from 0. After [`Error::Frame`] the search goes on; after [`Error::Ended`] it does not.
    pub fn push(&mut self, frame: Frame<'_>) -> Result<(), Error> {
        if let SearchState::Running(intake, _) = &self.state {
            let admit = || -> Result<_> {
                let shape = frame.shape()?;
                if self.fitting != Some(shape) {
                    self.plan.layouts(shape)?;
                }
                Ok((frame.metadata()?, frame.image(&intake.pool)?))
            };
            let (metadata, image) = admit().map_err(|cause| Error::Frame(message(&cause)))?;
            self.fitting = Some(image.shape);
            if intake.frames.send((metadata, image)).is_ok() {
                return Ok(());
            }
        }
        self.finish()?;
        Err(Error::Ended("the search is finished; start another for more frames".to_owned()))
    }

    /// Takes the events that are ready, without waiting. Those not taken are kept, and take up memory.
    pub fn events(&mut self) -> impl Iterator<Item = Event> + '_ {
        self.events.try_iter()
    }

    /// Ends the input, and waits until every frame is done and every track closed. Take the last events after it.
    pub fn finish(&mut self) -> Result<(), Error> {
        let outcome = match mem::replace(&mut self.state, SearchState::Ended(Ok(()))) {
            SearchState::Running(intake, thread) => {
                drop(intake);
                join(thread).map_err(Error::Ended)
            }
            SearchState::Ended(outcome) => outcome,
        };
        self.state = SearchState::Ended(outcome.clone());
        outcome
    }
}

impl Drop for Search {
    fn drop(&mut self) {
        // Whoever wants to hear of a failure finishes first.
        let _ = self.finish();
    }
}

impl fmt::Debug for Search {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_running = matches!(self.state, SearchState::Running(..));
        formatter.debug_struct("Search").field("is_running", &is_running).finish_non_exhaustive()
    }
}

fn work(pipeline: &Pipeline, ready: &Sender<FrameSender>, events: &Sender<Event>) -> Result<()> {
    struct UntilFinished;
    impl RunControl for UntilFinished {}

    let Pipeline { ref plan, device, images, .. } = *pipeline;
    let device = Device::open(device)?;
    let (mut feed, frames) = ChannelFeed::new(&plan.source, device.pool());
    ready.send(FrameSender { pool: device.pool(), frames }).ok().context("the search was dropped")?;
    let engine = Engine { images, ..Engine::new(plan, &device) };
    let pass_on = |event| Event::of(event).map_or(Ok(()), |event| Ok(events.send(event)?));
    engine.drive(&mut feed, &UntilFinished, StartPoint::default(), pass_on).map(drop)
}

fn join(thread: JoinHandle<Result<()>>) -> Result<(), String> {
    let outcome = thread.join().unwrap_or_else(|_| Err(anyhow!("a thread of the pipeline crashed")));
    outcome.map_err(|cause| message(&cause))
}
