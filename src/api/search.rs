//! A checked pipeline, and a search that runs it on threads of its own.

use std::str::FromStr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, mem};

use anyhow::{Context, Result, anyhow};
use crossbeam_channel::{Receiver, Select, Sender, bounded, unbounded};
use parking_lot::Mutex;

use super::frame::Frame;
use super::tables::{ResultTables, Table};
use crate::backend::{self, DeviceRequest};
use crate::core::buffer::BufferPool;
use crate::core::frame::{RawImage, Shape};
use crate::engine::{Engine, EngineEvent, RunControl, StartPoint};
use crate::formats::FrameMetadata;
use crate::pipeline::{Plan, PlanError};
use crate::sinks::columns::{FrameResult, KnownPass, Rejection, Track};
use crate::sources::ChannelFeed;

/// As for `--threads`.
const MAX_THREADS: usize = 1024;

/// What went wrong. Each message names the cause; its wording may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pipeline, an override or a file that they name is refused.
    #[error("{0}")]
    Pipeline(String),
    /// The device or its threads can't be started.
    #[error("{0}")]
    Device(String),
    /// A frame is refused. It gets no number, and the search can go on with the next.
    #[error("{0}")]
    Frame(String),
    /// The search has failed, as for want of memory, or was finished before. Its results so far can still be taken.
    #[error("{0}")]
    Ended(String),
}

/// One result of a [`Search`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A frame is done. There is one of these for each, in order.
    Frame(FrameResult),
    /// A track has closed, some time after its last frame.
    Track(Track),
    /// A strong candidate has been turned down.
    Rejection(Rejection),
    /// A known object has crossed the field, whether or not it was found. These come in bursts, and late.
    KnownPass(KnownPass),
}

/// Where pixels are processed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if there is one, or else the CPU.
    #[default]
    Auto,
    /// This machine's cores.
    Cpu,
    /// The NVIDIA GPU with this number, from 0. If it is missing, that is an error.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = Error;

    /// Reads a name as `--device` does.
    fn from_str(name: &str) -> Result<Self, Error> {
        Ok(match name.parse().map_err(|cause| Error::Device(format!("{cause}, not {name:?}")))? {
            DeviceRequest::Auto => Self::Auto,
            DeviceRequest::Cpu => Self::Cpu,
            DeviceRequest::Cuda(number) => Self::Cuda(number),
        })
    }
}

/// A checked pipeline, which can [start](Self::start) any number of searches.
///
/// **It writes no files.** Its sinks and the paths of its input and output are checked, and then left out: the
/// results are a search's [events](crate::Event). Unlike the command, it takes no options from the environment.
#[derive(Clone)]
#[must_use]
pub struct Pipeline {
    plan: Arc<Plan>,
    device: DeviceRequest,
    threads: usize,
    images: bool,
    tables: bool,
}

impl Pipeline {
    /// A built-in pipeline, such as `"satellites"`. Overrides are written as for `--set`: `"whiten.history=30"`.
    pub fn built_in(name: &str, overrides: &[&str]) -> Result<Self, Error> {
        Self::new(Plan::built_in(name, overrides))
    }

    /// A built-in pipeline or a pipeline file, as the command takes them.
    pub fn open(name_or_path: &str, overrides: &[&str]) -> Result<Self, Error> {
        Self::new(Plan::open(name_or_path, overrides))
    }

    /// The pipeline in the text of a pipeline file, whose paths are relative to the working folder.
    pub fn from_toml(text: &str, overrides: &[&str]) -> Result<Self, Error> {
        Self::new(Plan::parse(text, overrides))
    }

    /// Chooses the device, in place of [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        let device = match device {
            Device::Auto => DeviceRequest::Auto,
            Device::Cpu => DeviceRequest::Cpu,
            Device::Cuda(number) => DeviceRequest::Cuda(number),
        };
        Self { device, ..self }
    }

    /// Gives each search this many threads for pixels on the CPU. The default, 0, is one per core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Whether each frame's result carries the last stage's [`Image`](crate::Image). By default it does not.
    pub fn images(self, images: bool) -> Self {
        Self { images, ..self }
    }

    /// Whether the results come as [tables](Search::tables), in place of events.
    pub fn tables(self, tables: bool) -> Self {
        Self { tables, ..self }
    }

    /// Opens the device, and starts a search that waits for frames.
    pub fn start(&self) -> Result<Search, Error> {
        Search::start(self.clone())
    }

    fn new(plan: Result<Plan, PlanError>) -> Result<Self, Error> {
        let plan = plan.map_err(|error| Error::Pipeline(error.to_string()))?;
        let plan = Arc::new(Plan { sinks: Vec::new(), ..plan });
        Ok(Self { plan, device: DeviceRequest::Auto, threads: 0, images: false, tables: false })
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pipeline").field("stages", &self.plan.labels).finish_non_exhaustive()
    }
}

/// A pipeline at work, on threads of its own.
///
/// [Push](Self::push) frames in order, take the [events](Self::events) as they come, and [finish](Self::finish).
/// Dropping it ends its threads too, once the few frames in hand are done.
pub struct Search {
    plan: Arc<Plan>,
    /// The last size that was found to fit the plan.
    checked_shape: Option<Shape>,
    state: SearchState,
    events: Receiver<Event>,
    tables: Arc<Mutex<ResultTables>>,
    /// It has given its one message, and is disconnected when the engine ends.
    engine: Receiver<FrameSender>,
}

enum SearchState {
    /// It has no sender once the input is closed.
    Running(Option<FrameSender>, JoinHandle<Result<()>>),
    Ended(Result<(), Error>),
}

/// Sends frames to the engine. Dropping it ends the input.
struct FrameSender {
    pool: BufferPool,
    frames: Sender<(FrameMetadata, RawImage)>,
}

impl Search {
    fn start(pipeline: Pipeline) -> Result<Self, Error> {
        let plan = Arc::clone(&pipeline.plan);
        // A bound on the events would hold up the engine while the caller waits for it to take a frame.
        let ((ready, engine), (sender, events)) = (bounded(1), unbounded());
        let tables = Arc::<Mutex<ResultTables>>::default();
        let rows = pipeline.tables.then(|| Arc::clone(&tables));
        let thread = thread::Builder::new().name("search".to_owned()).spawn(move || {
            // A pool of its own, because the callers that wait for it may be all of the global one.
            let pool = rayon::ThreadPoolBuilder::new().num_threads(pipeline.threads.min(MAX_THREADS));
            let pool = pool.thread_name(|index| format!("pixels-{index}")).build();
            pool.context("can't start the threads")?
                .install(|| run_engine(&pipeline, &ready, &sender, rows.as_deref()))
        });
        let thread = thread.map_err(|error| Error::Device(format!("can't start a thread: {error}")))?;
        match engine.recv() {
            Ok(input) => {
                let state = SearchState::Running(Some(input), thread);
                Ok(Self { plan, checked_shape: None, state, events, tables, engine })
            }
            Err(_) => Err(Error::Device(join(thread).err().unwrap_or_default())),
        }
    }

    /// Hands in the next frame, and waits only while the search is a few frames behind. No frame is dropped.
    ///
    /// Frames are numbered from 0. After [`Error::Frame`] the search goes on; after [`Error::Ended`] it does not.
    pub fn push(&mut self, frame: Frame<'_>) -> Result<(), Error> {
        if let SearchState::Running(Some(input), _) = &self.state {
            let admit = || -> Result<_> {
                let shape = frame.shape()?;
                if self.checked_shape != Some(shape) {
                    self.plan.layouts(shape)?;
                }
                Ok((frame.metadata()?, frame.image(&input.pool)?))
            };
            let (metadata, image) = admit().map_err(|cause| Error::Frame(format!("{cause:#}")))?;
            self.checked_shape = Some(image.shape);
            if input.frames.send((metadata, image)).is_ok() {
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

    /// Takes the rows that are ready, if the pipeline [has tables](Pipeline::tables). Every table is there, and a
    /// track comes with all its points.
    pub fn tables(&mut self) -> Vec<Table> {
        mem::take(&mut *self.tables.lock()).0
    }

    /// Waits up to `timeout`, and tells whether [`push`](Self::push) would now return at once. After
    /// [`close`](Self::close), it tells that of [`finish`](Self::finish).
    pub fn wait(&self, timeout: Duration) -> bool {
        let mut changes = Select::new();
        changes.recv(&self.engine);
        if let SearchState::Running(Some(input), _) = &self.state {
            changes.send(&input.frames);
        }
        changes.ready_timeout(timeout).is_ok()
    }

    /// Ends the input, without waiting.
    pub fn close(&mut self) {
        if let SearchState::Running(input, _) = &mut self.state {
            *input = None;
        }
    }

    /// Ends the input, and waits until every frame is done and every track closed. Take the last events after it.
    pub fn finish(&mut self) -> Result<(), Error> {
        let outcome = match mem::replace(&mut self.state, SearchState::Ended(Ok(()))) {
            SearchState::Running(input, thread) => {
                drop(input);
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
        // A caller who wants the error calls `finish` first.
        let _ = self.finish();
    }
}

impl fmt::Debug for Search {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_running = matches!(self.state, SearchState::Running(..));
        formatter.debug_struct("Search").field("is_running", &is_running).finish_non_exhaustive()
    }
}

fn run_engine(
    pipeline: &Pipeline,
    ready: &Sender<FrameSender>,
    events: &Sender<Event>,
    tables: Option<&Mutex<ResultTables>>,
) -> Result<()> {
    struct UntilFinished;
    impl RunControl for UntilFinished {}

    let Pipeline { ref plan, device, images, .. } = *pipeline;
    let device = backend::Device::open(device)?;
    plan.ensure_runs_on(&device)?;
    let (mut feed, frames) = ChannelFeed::new(&plan.source, device.pool());
    ready.send(FrameSender { pool: device.pool(), frames }).ok().context("the search was dropped")?;
    let engine = Engine { images, ..Engine::new(plan, &device) };
    let forward = |event| match event {
        _ if let Some(tables) = tables => {
            tables.lock().add(&event);
            Ok(())
        }
        EngineEvent::Frame(record) => Ok(events.send(Event::Frame(FrameResult::of(&record)))?),
        EngineEvent::Track(track) => Ok(events.send(Event::Track(Track::of(&track)))?),
        EngineEvent::Rejection(rejected) => Ok(events.send(Event::Rejection(Rejection::of(&rejected)))?),
        EngineEvent::Survey(survey) => {
            survey.passes.iter().try_for_each(|pass| Ok(events.send(Event::KnownPass(KnownPass::of(pass)))?))
        }
        EngineEvent::Idle | EngineEvent::Progress(_) | EngineEvent::Snapshot(_) => Ok(()),
    };
    engine.run_from(&mut feed, &UntilFinished, StartPoint::default(), forward).map(drop)
}

fn join(thread: JoinHandle<Result<()>>) -> Result<(), String> {
    let outcome = thread.join().unwrap_or_else(|_| Err(anyhow!("a thread of the pipeline crashed")));
    outcome.map_err(|cause| format!("{cause:#}"))
}
